"""Finding the best split of a node in its histogram."""
