"""The histogram method on sparse data, where a histogram is a list of the cells that have rows."""
