"""The user's arguments as aligned rows, in memory or in a Dask graph."""
