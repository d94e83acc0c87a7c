"""Backends start, poll and stop command lines. docs/add-a-backend.md shows how to write one."""

from nbexec.backends.base import Backend, Capability, JobSpec, QueueFull, Status, Unreachable
from nbexec.states import Cause

__all__ = ["Backend", "Capability", "Cause", "JobSpec", "QueueFull", "Status", "Unreachable"]
