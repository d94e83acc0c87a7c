"""Decides a job's state, and what to do about it. Nothing here touches a clock, a disk or a thread."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from nbexec.backends.base import Capability, Status
from nbexec.states import Cause, JobState
from nbexec.store import Outcome, Scan
from nbexec.system.processes import signal_name
from nbexec.worker.run import NOT_DONE

_WORDS = {
    Cause.TIMEOUT: "it reached its time limit",
    Cause.MEMORY: "it was killed for using too much memory",
    Cause.PREEMPTED: "it was preempted",
    Cause.NODE: "its node failed",
    Cause.CANCELLED: "it was cancelled outside nbexec",
    Cause.SIGNAL: "it was killed",
    Cause.LOST: "it left the backend with no result",
}
_ADVICE = {Cause.TIMEOUT: ". Ask for more `time`.", Cause.MEMORY: ". Ask for more `mem`."}


class Action(Enum):
    LAUNCH = "hand it to the backend"
    FORGET = "drop its place in the backend, so that it is launched again"
    CANCEL = "conclude it as cancelled"
    CONCLUDE = "publish the decision's outcome"
    CONCLUDE_LAUNCH = "conclude it with what its launch log says"


class Facts(NamedTuple):
    scan: Scan
    capabilities: frozenset[Capability] = frozenset()
    supervised: bool = False  # a process of ours launches it, so a client does not
    waits_for: str = ""  # names an unfinished upstream job
    backend_can_wait: bool = False  # for all of those
    broken: Outcome | None = None  # an upstream job did not succeed
    limit: int | None = None
    token: str | None = None  # of its launch
    status: Status | None = None
    gone_for: float | None = None  # seconds since the backend said that it ended, or kept missing it
    grace: float = 60.0
    trouble: str = ""  # with the backend itself
    last_state: JobState | None = None  # at the look before this one
    last_scan: Scan = Scan()
    notice: str = ""  # what the running job says of itself


class Decision(NamedTuple):
    state: JobState
    reason: str = ""
    action: Action | None = None
    outcome: Outcome | None = None
    passed: tuple[JobState, ...] = ()  # the states that went by since the last look, which come first


def decide(facts: Facts) -> Decision:
    decision = _decide_now(facts)
    return decision._replace(passed=_passed(facts, decision.state))


def _passed(facts: Facts, state: JobState) -> tuple[JobState, ...]:
    scan, last, passed = facts.scan, facts.last_scan, []
    if not scan.outcome and scan.attempt != last.attempt and facts.last_state:  # it is being retried
        passed = [JobState.QUEUED] * scan.started if last.started else [JobState.QUEUED, JobState.RUNNING]
    ran = scan.started and (state.final or state is JobState.RUNNING)
    if ran and [facts.last_state, *passed][-1] not in (JobState.RUNNING, JobState.SUSPENDED):
        passed += [JobState.QUEUED, JobState.RUNNING]
    return tuple(passed)


def _decide_now(facts: Facts) -> Decision:
    scan, status = facts.scan, facts.status or Status(None)
    if scan.outcome:
        return Decision(scan.outcome.state, scan.outcome.reason)
    if not scan.started:
        if scan.cancelling:
            return Decision(JobState.QUEUED, "cancelling", Action.CANCEL)
        if facts.broken:
            return Decision(JobState.WAITING, "", Action.CONCLUDE, facts.broken)
        if scan.submitted and (facts.token in scan.returned or status.cause is Cause.UPSTREAM):
            return Decision(JobState.WAITING, "", Action.FORGET)
    if facts.gone_for is not None:
        return _gone(facts, status, facts.gone_for)
    if scan.started:
        if status.state is JobState.SUSPENDED:
            return Decision(JobState.SUSPENDED, status.reason)
        if scan.cancelling and not facts.notice.startswith(("cancelling", "ending")):
            return Decision(JobState.RUNNING, "cancelling")
        return Decision(JobState.RUNNING, facts.trouble or facts.notice)
    state, reason = _before_start(facts, status)
    launch = not (scan.submitted or facts.supervised) and _may_launch(facts)
    reason = "; ".join(filter(None, [reason, facts.trouble]))
    return Decision(state, reason, Action.LAUNCH if launch else None)


def _before_start(facts: Facts, status: Status) -> tuple[JobState, str]:
    if facts.scan.held:
        return JobState.HELD, "held until it is released"
    if status.state is JobState.HELD:
        return JobState.HELD, status.reason or "held outside nbexec"
    if status.stuck:
        return JobState.QUEUED, f"it will never start as it is: {status.reason}"
    if facts.waits_for:
        return JobState.WAITING, f"waits for {facts.waits_for}"
    if status.state is JobState.WAITING:
        return JobState.WAITING, status.reason
    if not facts.scan.submitted and status.state is None:
        if facts.limit:
            return JobState.WAITING, f"waits for its turn: {facts.limit} may run at once"
        if not facts.supervised:
            return JobState.WAITING, "waits to be handed to the backend"
    return JobState.QUEUED, "starting" if status.state is JobState.RUNNING else status.reason


def _may_launch(facts: Facts) -> bool:
    # Under a limit, a job that cannot run yet must not take a place.
    if facts.scan.held and (facts.limit or Capability.HOLD not in facts.capabilities):
        return False
    return not facts.waits_for or (facts.backend_can_wait and not facts.limit)


def _gone(facts: Facts, status: Status, gone_for: float) -> Decision:
    """Decide on a job that the backend is done with, and whose folder has no outcome."""
    state = JobState.RUNNING if facts.scan.started else JobState.QUEUED
    if facts.scan.cancelling:
        return Decision(state, "cancelling", Action.CANCEL)
    cause = status.cause or (Cause.CANCELLED if status.state is JobState.CANCELLED else None)
    crashed = status.state is JobState.FAILED and status.exit_code not in (None, 0, NOT_DONE)
    if cause is None and not crashed and gone_for < facts.grace:
        return Decision(state, "finishing: waiting for its files to appear")
    if cause in (None, Cause.SETUP) and status.state is JobState.FAILED and not facts.scan.started:
        return Decision(state, status.reason, Action.CONCLUDE_LAUNCH)
    killed = crashed and (status.exit_code or 0) < 0
    cause = cause or (Cause.SIGNAL if killed else Cause.LOST)
    words = _WORDS.get(cause, "it failed")
    if cause is Cause.SIGNAL and killed:
        words += f" by {signal_name(-(status.exit_code or 0))}"
    reason = (f"{words} ({status.reason})" if status.reason else words) + _ADVICE.get(cause, "")
    return Decision(state, reason, Action.CONCLUDE, Outcome.stopped(cause, reason, status.exit_code))
