"""Observes what code really does to files, and which variables of the environment it reads.

    python_events   Python's own calls, in this process          every job, and plain cells beside a job
    notices         any open or write under the job's folder     every job on Linux
    system_calls    every call with a path, by any subprocess    Linux 5.8, with `cache` or behind `host`

Each tells a `Ledger`, which keeps the version that a path had when the code first used it. `crowds` does that
in bulk.
"""
