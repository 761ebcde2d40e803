"""Running steps on the workers of a Dask cluster. Only these modules import `distributed`."""
