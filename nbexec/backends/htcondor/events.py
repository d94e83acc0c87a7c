"""These functions turn HTCondor's event logs and job ads into statuses, with no I/O."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.backends.base import Status
from nbexec.states import Cause, JobState

# A header that is cut short in its time must not swallow the start of the next.
_HEADER = re.compile(r"(\d{3}) \((\d+)\.(\d+)\.\d+\) [\d/-]+[ T]\d\d:\d\d:\d\d\S* (?!\(\d+\.\d+\.\d+\))")
_CODE = re.compile(r"Code (\d+) Subcode -?\d+")
_EXIT = re.compile(r"termination \((return value|signal) (\d+)\)")
_EXECUTING, _EVICTED, _TERMINATED, _SHADOW_DIED, _REMOVED = 1, 4, 5, 7, 9
_SUSPENDED, _RESUMED, _HELD, _RELEASED, _UNREACHABLE = 10, 11, 12, 13, 24

HARMLESS_HOLDS = (1, 15, 16)  # condor_hold, submitted on hold, spooling
_CANNOT_START = (6, 7, 8, 9, 10, 13, 14)
_OUT_OF_TIME = (46, 47)
_OUT_OF_RESOURCES = 34
_FIRST_VACATE_CODE = 1000  # the codes of evictions that are not holds
_BY_OUR_POLICY = "attribute PeriodicRemove"  # which takes evicted and failed jobs off the queue
_IDLE = Status(JobState.QUEUED, "idle: it waits for a slot")
_EVICTION = Status(JobState.FAILED, "evicted", Cause.PREEMPTED)
_SUSPENSION = Status(JobState.SUSPENDED, "suspended by HTCondor")


class Event(NamedTuple):
    kind: int
    text: str

    @property
    def code(self) -> int | None:
        return int(found[1]) if (found := _CODE.search(self.text)) else None

    @property
    def reason(self) -> str:
        lines = [line.strip() for line in self.text.splitlines()]
        if self.kind == _EVICTED:
            return next((line[8:] for line in lines if line.startswith("Reason: ")), "")
        return lines[1] if len(lines) > 1 else ""


def parse(log: str) -> dict[str, list[Event]]:
    """Return each job's events. A record that is cut short, at the end or by the next one, is left out."""
    jobs = defaultdict(list)
    for record in log.split("\n...\n")[:-1]:
        if headers := list(_HEADER.finditer(record)):
            kind, cluster, process = map(int, headers[-1].groups())
            jobs[f"{cluster}.{process}"].append(Event(kind, record[headers[-1].end() :]))
    return jobs


def replay(events: Sequence[Event]) -> Status:
    """How a job ended does not depend on the order of its events, nor on their repeats."""
    if ending := _ending(sorted(set(events))):
        return ending
    status = _IDLE
    for event in events:
        if event.kind in (_EXECUTING, _RESUMED):
            status = Status(JobState.RUNNING)
        elif event.kind == _SUSPENDED:
            status = _SUSPENSION
        elif event.kind == _HELD:
            status = _hold(event.code, event.reason)
        elif event.kind in (_EVICTED, _RELEASED):
            status = _IDLE
    return status


def _ending(events: Sequence[Event]) -> Status | None:
    """Return how a job ended. The first cause counts: a removal follows every error hold and eviction."""
    for event in events:
        if event.kind == _TERMINATED and (found := _EXIT.search(event.text)):
            return _exit(-int(found[2]) if found[1] == "signal" else int(found[2]))
    for event in reversed(events):
        by_hold = event.kind == _EVICTED and 0 < (event.code or 0) < _FIRST_VACATE_CODE
        if (event.kind == _HELD or by_hold) and (status := _hold(event.code, event.reason)).cause:
            return status
    # A job starts only once, so that whatever stops it ends it.
    if any(event.kind == _EXECUTING for event in events):
        stops = [status for status in map(_stop, events) if status]
        for cause in (Cause.NODE, Cause.PREEMPTED, Cause.CANCELLED):
            if found_stop := next((status for status in stops if status.cause is cause), None):
                return found_stop
    return next((_removal(event.reason) for event in events if event.kind == _REMOVED), None)


def _stop(event: Event) -> Status | None:
    if event.kind in (_SHADOW_DIED, _UNREACHABLE):
        return Status(JobState.FAILED, event.reason, Cause.NODE)
    if event.kind == _REMOVED and _BY_OUR_POLICY in event.reason:  # it may be logged ahead of the eviction
        return _EVICTION
    if event.kind != _EVICTED or "was requeued" in event.text:
        return None
    if "condor_rm" in event.reason or event.code == 1:
        return _removal(event.reason)
    return Status(JobState.FAILED, event.reason or "evicted", Cause.PREEMPTED)


def _removal(reason: str) -> Status:
    return Status(JobState.CANCELLED, reason, Cause.CANCELLED)


def _exit(code: int) -> Status:
    return Status(JobState.FAILED if code else JobState.DONE, exit_code=code)


def _hold(code: int | None, reason: str) -> Status:
    """HTCondor reports most failures as holds."""
    if code == 16:
        return Status(JobState.QUEUED, reason)
    if code is None or code in HARMLESS_HOLDS:
        return Status(JobState.HELD, reason)
    if code in _OUT_OF_TIME:
        cause = Cause.TIMEOUT
    elif code in _CANNOT_START:
        cause = Cause.SETUP
    elif code != 12 and ("memory" in reason.lower() or (code == _OUT_OF_RESOURCES and "disk" not in reason)):
        cause = Cause.MEMORY
    else:
        cause = Cause.EXIT
    return Status(JobState.FAILED, f"HTCondor held it: {reason}", cause)


def of_ad(ad: Mapping[str, Any]) -> Status:
    state = ad.get("JobStatus")
    removed_by_us = state == 3 and _BY_OUR_POLICY in ad.get("RemoveReason", "")
    if removed_by_us:
        code, reason = (ad.get(key, ad.get(f"Last{key}")) for key in ("HoldReasonCode", "HoldReason"))
        if (held := _hold(code, reason or "")).cause:
            return held
    if (state == 1 or removed_by_us) and ad.get("NumJobStarts"):
        return _EVICTION
    if state == 1:
        why = str(ad.get("LastRejMatchReason", "")).strip()
        return Status(JobState.QUEUED, f"idle: {why}") if why else _IDLE
    if state in (2, 6):
        return Status(JobState.RUNNING)
    if state == 3:
        return _removal(ad.get("RemoveReason", ""))
    if state == 4:  # this says only that it exited
        return _exit(-ad.get("ExitSignal", 0) if ad.get("ExitBySignal") else ad.get("ExitCode", 0))
    if state == 5:
        return _hold(ad.get("HoldReasonCode"), ad.get("HoldReason", ""))
    return _SUSPENSION if state == 7 else Status(None, f"HTCondor's status {state}")
