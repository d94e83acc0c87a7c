"""Runs pilots. A pilot is an ordinary job whose allocation runs many other jobs.

    pilot -> that job is submitted, and runs `head`
    a job -> backend -> the inbox and the link -> head -> dask_engine -> dask_worker -> node

`radical_engine` is the other engine. `rules` and `files` hold what the head and its clients must agree on.
"""
