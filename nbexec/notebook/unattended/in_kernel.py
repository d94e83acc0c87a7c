"""What a run has its kernel do, before the first cell and after the last."""

from __future__ import annotations

from nbexec.client import control, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.notebook.waits import JobHeld
from nbexec.notebook.widgets import frontend, relayed
from nbexec.notebook.widgets.card import AllCards

_CANCEL_S = 15.0


def begin(config_files: list[str]) -> None:
    relayed.is_on = True
    config.carried_files[:] = config_files


def wait_for_jobs() -> None:
    """Do `%jobs wait`. A job that waits for a person is cancelled, so that the others can end."""
    while watcher.tracked or AllCards.session:
        try:
            frontend.shell().run_line_magic("jobs", "wait")
            return
        except JobHeld:
            own = (job for job in list(watcher.tracked.values()) if _is_ours(job))
            if not (stuck := [job for job in own if job.paused or job.folder.scan().held]):
                raise
            control.request_cancel(stuck, "it was held or at a breakpoint when the last cell had run")
            waiting.block(stuck, _CANCEL_S)


def _is_ours(job: JobHandle) -> bool:
    return job.record.client == job.folder.store.client_id
