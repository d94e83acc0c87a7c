"""Runs jobs on a Dask cluster that the user already has.

    backend -> a Dask task -> the job's command line, with `hooks`

Only the command line goes through Dask. Inputs and results go through the store.
"""
