"""Backends start, poll and stop command lines. docs/reference/add-a-backend.md shows how to write one.

    the client -> base.JobSpec -> slurm, sge, htcondor, psij or dask -> the scheduler -> base.Status

They run a scheduler's programs through `commands`, and lay sweeps out with `arrays`.
`this_machine` warns if its nodes will not see the store.
"""

from nbexec.backends.base import Backend, Capability, JobSpec, QueueFull, Status, Unreachable
from nbexec.states import Cause

__all__ = ["Backend", "Capability", "Cause", "JobSpec", "QueueFull", "Status", "Unreachable"]
