"""From raw values to codes: the sketch of the rows, the cuts, and binning itself."""
