"""Keeps the earlier import paths of the public names working, such as `nbexec.execution.job.Job`."""

from nbexec import stored_names  # noqa: F401  (it puts those modules' stand-ins in place)

__path__: list[str] = []
