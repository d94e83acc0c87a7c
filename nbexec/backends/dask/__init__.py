"""Jobs on a Dask cluster that the user already has."""
