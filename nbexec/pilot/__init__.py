"""A pilot is one allocation with many jobs inside it. An ordinary job, its carrier, holds the allocation.

    pilot -> pilot_options -> the carrier is submitted, and runs `head`
    a job -> backend -> files (the carrier's inbox) -> head -> dask_engine -> dask_worker -> node

`radical_engine` is the other `engine`. `link` wakes the head and its clients, `rules` holds what both must
agree on, and `allocation` reads what a node offers. `staging` copies the user's files.
"""
