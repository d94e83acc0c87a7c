"""Turns what a cell's jobs leave in their folders into the messages that a plain cell would send."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from nbexec.notebook.widgets.subjects import RankOutputs, item_name
from nbexec.notebook.widgets.transcript import Event, Reader
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome

Message = tuple[str, dict[str, Any]]  # the type and the content, as in Jupyter's protocol


def stream(text: str, name: str = "stderr") -> Message:
    return "stream", {"name": name, "text": text}


def error(name: str, value: str, traceback: str = "") -> Message:
    lines = traceback.splitlines() or [f"\x1b[31m{name}\x1b[0m: {value}"]
    return "error", {"ename": name, "evalue": value, "traceback": lines}


class JobOutputs:
    """Follows one job, or the items of a sweep one after the other, as a loop would run them."""

    def __init__(self, folders: Sequence[JobFolder], *, is_sweep: bool) -> None:
        self.folders, self._is_sweep = folders, is_sweep
        self.failure: Outcome | None = None  # of the first that did not succeed
        self._at = 0
        self._reader: Reader | None = None
        self._traceback = ""  # the last that the job has shown. Only its end tells what that was
        self._has_heading = False

    @property
    def is_over(self) -> bool:
        return self._at == len(self.folders)

    def read(self) -> Iterator[Message]:
        """Yield what is new."""
        while not self.is_over:
            folder = self.folders[self._at]
            scan = folder.scan()  # first, so that no output comes after the end
            for message in self._of_attempts(folder, scan.attempt):
                yield from self._under_heading(message)
            if not scan.outcome:
                return
            for message in self._of_end(folder, scan.outcome):
                yield from self._under_heading(message)
            self._at, self._reader, self._traceback, self._has_heading = self._at + 1, None, "", False

    def _under_heading(self, message: Message) -> Iterator[Message]:
        if self._is_sweep and not self._has_heading:
            self._has_heading = True
            yield stream(f"[{item_name(self._at, self.folders[self._at].record)}]\n", "stdout")
        yield message

    def _of_attempts(self, folder: JobFolder, last: int) -> Iterator[Message]:
        self._reader = self._reader or Reader(folder, last)
        while True:
            for event in self._reader.read(None):
                yield from self._of_event(event, folder.id)
            if self._reader.behind:
                continue
            if self._reader.attempt == last:
                return
            self._reader, self._traceback = Reader(folder, self._reader.attempt + 1), ""
            yield stream(f"nbexec: attempt {self._reader.attempt} of {folder.record.name}\n")

    def _of_event(self, event: Event, job_id: str) -> Iterator[Message]:
        kind = event.get("type")
        if kind == "stream":
            gap = "\n[Some output is left out, since the job's log was cut.]\n" if event["skipped"] else ""
            yield stream(gap + event["text"], event["name"])
        elif kind == "display":
            content = {"data": event["data"], "metadata": event["metadata"]}
            if event.get("id"):
                content["transient"] = {"display_id": f"{job_id}-{event['id']}"}
            if event.get("is_value"):
                yield "execute_result", content
            else:
                yield "update_display_data" if event.get("update") else "display_data", content
        elif kind == "clear":
            yield "clear_output", {"wait": event["wait"]}
        elif kind == "error":
            if self._traceback and not event.get("replaces"):
                yield stream(f"{self._traceback}\n")
            self._traceback = event["traceback"]

    def _of_end(self, folder: JobFolder, outcome: Outcome) -> Iterator[Message]:
        for item in RankOutputs(folder).folded(outcome.attempt):
            yield "display_data", {"data": item.data, "metadata": item.metadata}
        if outcome.state is JobState.DONE:
            if self._traceback:  # the code has caught the error, and shown it
                yield stream(f"{self._traceback}\n")
            return
        if folder.is_gap:  # an error among the outputs would fail the run
            said = self._traceback or (outcome.error or {}).get("traceback") or outcome.reason
            yield stream(f"{said.rstrip()}\n")
            return
        self.failure = self.failure or outcome
        if outcome.error and outcome.cause is not Cause.TIMEOUT:
            own = outcome.error
            yield error(own["type"], own["message"], self._traceback or own["traceback"])
            return
        if self._traceback:
            yield stream(f"{self._traceback}\n")
        how = "was cancelled" if outcome.state is JobState.CANCELLED else "failed"
        name = "JobTimeout" if outcome.cause is Cause.TIMEOUT else "JobFailed"
        yield error(name, f"Job {folder.record.name!r} ({folder.id}) {how}: {outcome.reason.rstrip('.')}.")
