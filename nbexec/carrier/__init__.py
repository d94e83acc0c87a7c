"""Holds what the supervisor, a pilot and a resident share. Each is a carrier: it stays, and runs other jobs.

    a client --- inbox: an entry for each job ---> the carrier, until its `idle` timer is up
        Bell <------ link: only hints ------> Door

The jobs that a carrier leaves unfinished are its `orphans`. Carriers differ in how they run a job: by a fork
(`supervisor`), on one of several nodes (`pilot`), or in their own process (`resident`).
"""
