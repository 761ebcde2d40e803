"""Histograms of gradients: their fixed-point bins, the dense and sparse formats, and column bundling."""
