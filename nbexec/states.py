"""Defines the words for where a job is and why it ended."""

from __future__ import annotations

from enum import Enum


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class JobState(_Word):
    """A state says where a job is. Each member equals its lower-case name."""

    WAITING = "waiting"
    HELD = "held"
    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self in _FINAL


class Cause(_Word):
    EXCEPTION = "exception"  # the code raised, or a command exited with an error
    EXIT = "exit"  # the process left without a result, as with os._exit
    SIGNAL = "signal"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    PREEMPTED = "preempted"
    NODE = "node"
    LOST = "lost"
    SETUP = "setup"  # the code never began
    CANCELLED = "cancelled"
    UPSTREAM = "upstream"

    @property
    def retryable(self) -> bool:
        return self in _RETRYABLE


_FINAL = frozenset({JobState.DONE, JobState.FAILED, JobState.CANCELLED})
_RETRYABLE = frozenset({Cause.SIGNAL, Cause.TIMEOUT, Cause.MEMORY, Cause.PREEMPTED, Cause.NODE, Cause.LOST})
