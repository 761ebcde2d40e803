"""What a table's columns hold, and how any input is matched to those of a model."""
