"""Drives Slurm through its commands.

    submit:  backend -> flags, and arrays for a sweep -> sbatch
    poll:    backend -> queue (squeue, sacct) -> parse_output -> a Status

Beside the job, `node` finds out why Slurm is ending it, and requeues it for a retry with no client alive.
"""
