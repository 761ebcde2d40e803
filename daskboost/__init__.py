"""Gradient-boosted trees for data in Dask."""
