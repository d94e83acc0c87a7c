"""Runs jobs on this machine under a detached supervisor, so that they outlive the kernel.

    backend (in the client) -> daemon -> job_queue -> process_pool -> fork_server -> the job's process

A client finds the daemon through `address`, and `preload` tells its fork server what to import. `prefault`
readies spare forks. Pilots reuse the queue and the pool; they and `ssh` also implement `base`.
"""
