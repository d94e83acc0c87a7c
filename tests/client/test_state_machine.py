"""Races as lists of facts."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbexec.backends import Capability, Cause, Status
from nbexec.client.state_machine import Action, Facts, decide
from nbexec.states import JobState
from nbexec.store import Outcome, Scan

pytestmark = pytest.mark.quick

QUEUED = Scan(submitted=True)
RUNNING = Scan(submitted=True, started=True)
HOLDS = frozenset({Capability.HOLD})
BROKEN = Outcome.stopped(Cause.UPSTREAM, "upstream failed")


@pytest.mark.parametrize(
    ("facts", "state", "action", "cause"),
    [
        (Facts(Scan()), "waiting", Action.LAUNCH, None),
        (Facts(Scan(held=True)), "held", None, None),
        (Facts(Scan(held=True), HOLDS), "held", Action.LAUNCH, None),
        (Facts(Scan(held=True), HOLDS, limit=2), "held", None, None),
        (Facts(Scan(), waits_for="a"), "waiting", None, None),
        (Facts(Scan(), waits_for="a", backend_can_wait=True), "waiting", Action.LAUNCH, None),
        (Facts(QUEUED, broken=BROKEN), "waiting", Action.CONCLUDE, Cause.UPSTREAM),
        (Facts(QUEUED._replace(cancelling=True)), "queued", Action.CANCEL, None),
        (Facts(RUNNING._replace(cancelling=True)), "running", None, None),
        (Facts(QUEUED._replace(returned=("t",)), token="t"), "waiting", Action.FORGET, None),
        (Facts(QUEUED._replace(returned=("old",)), token="t"), "queued", None, None),
        (
            Facts(QUEUED, status=Status("cancelled", cause=Cause.UPSTREAM), gone_for=0),
            "waiting",
            Action.FORGET,
            None,
        ),
        (Facts(RUNNING, status=Status("queued")), "running", None, None),
        (Facts(RUNNING, status=Status("suspended")), "suspended", None, None),
        (Facts(RUNNING, status=Status("done"), gone_for=59), "running", None, None),
        (Facts(RUNNING, status=Status("done"), gone_for=61), "running", Action.CONCLUDE, Cause.LOST),
        (Facts(RUNNING, status=Status("failed", exit_code=70), gone_for=1), "running", None, None),
        (
            Facts(RUNNING, status=Status("failed", exit_code=-9), gone_for=0),
            "running",
            Action.CONCLUDE,
            Cause.SIGNAL,
        ),
        (
            Facts(RUNNING, status=Status("failed", cause=Cause.NODE), gone_for=0),
            "running",
            Action.CONCLUDE,
            Cause.NODE,
        ),
        (Facts(RUNNING, status=Status("cancelled"), gone_for=0), "running", Action.CONCLUDE, Cause.CANCELLED),
        (
            Facts(QUEUED, status=Status("failed", exit_code=127), gone_for=0),
            "queued",
            Action.CONCLUDE_LAUNCH,
            None,
        ),
    ],
)
def test_decisions(facts, state, action, cause):
    decision = decide(facts)
    assert (decision.state, decision.action, decision.outcome and decision.outcome.cause) == (
        state,
        action,
        cause,
    )


@pytest.mark.parametrize(
    ("last_state", "last_scan", "scan", "passed"),
    [
        ("waiting", Scan(), RUNNING._replace(outcome=Outcome(JobState.DONE)), "queued running"),
        ("waiting", Scan(), Scan(outcome=BROKEN), ""),
        ("running", RUNNING, RUNNING._replace(outcome=Outcome(JobState.DONE)), ""),
        ("suspended", RUNNING, RUNNING, ""),
        ("running", RUNNING, RUNNING._replace(attempt=2), "queued running"),
        ("running", RUNNING, QUEUED._replace(attempt=2), ""),
        ("queued", QUEUED, QUEUED._replace(attempt=2), "queued running"),
    ],
)
def test_states_that_went_by_between_two_looks(last_state, last_scan, scan, passed):
    decision = decide(Facts(scan, last_state=JobState(last_state), last_scan=last_scan))
    assert [state.value for state, _ in itertools.groupby(decision.passed)] == passed.split()


any_facts = st.builds(
    Facts,
    st.builds(
        Scan,
        started=st.booleans(),
        submitted=st.booleans(),
        held=st.booleans(),
        cancelling=st.booleans(),
        outcome=st.sampled_from([None, None, None, Outcome(JobState.DONE), BROKEN]),
    ),
    st.frozensets(st.sampled_from(Capability)),
    waits_for=st.sampled_from(["", "a"]),
    broken=st.sampled_from([None, BROKEN]),
    status=st.none()
    | st.builds(Status, st.none() | st.sampled_from(JobState), cause=st.none() | st.sampled_from(Cause)),
    gone_for=st.sampled_from([None, 0.0, 100.0]),
    trouble=st.sampled_from(["", "stale"]),
    last_state=st.none() | st.sampled_from([state for state in JobState if not state.final]),
    last_scan=st.builds(Scan, attempt=st.just(1), started=st.booleans(), outcome=st.none()),
)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(any_facts)
def test_only_the_folder_ends_a_job_and_nothing_is_launched_twice(facts):
    decision = decide(facts)
    if facts.scan.outcome:
        assert (decision.state, decision.action) == (facts.scan.outcome.state, None)
    else:
        assert not decision.state.final
    assert decision.outcome is None or decision.outcome.state is not JobState.DONE
    if facts.scan.started or facts.scan.submitted or facts.scan.cancelling:
        assert decision.action is not Action.LAUNCH
    if facts.scan.started and facts.gone_for is None:
        assert decision.action is None
