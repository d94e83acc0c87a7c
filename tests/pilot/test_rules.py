"""Which jobs a pilot refuses, and what its end means for those that it has."""

import pytest

from nbexec.pilot import rules
from nbexec.states import Cause, JobState
from nbexec.store import JobRecord, Outcome

PILOT = JobRecord("id", "pilot", "p", "slurm", 0.0, options={"cpus": 4, "time": 3600})


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"cpus": 5}, "it asks for 5 CPU(s), and a node of the pilot 'p' has 4"),
        ({"gpus": 1}, "it asks for 1 GPU(s), and a node of the pilot 'p' has 0"),
        ({"time": 7200}, "it asks for a time of 2h, and the pilot 'p' lasts 1h"),
        ({"cpus": 4, "time": 3600, "mem": 2**50}, ""),
    ],
)
def test_before_it_starts_a_pilot_goes_by_its_request(options, why):
    assert rules.too_large(options, PILOT) == why


def test_once_it_has_nodes_the_largest_decides():
    nodes = [{"cpus": 2, "gpus": 0}, {"cpus": 8, "gpus": 0}]
    assert rules.too_large({"cpus": 8}, PILOT, nodes) == ""
    assert rules.too_large({"cpus": 9}, PILOT, nodes).endswith("has 8")


@pytest.mark.parametrize(
    ("cause", "state", "passed_on"),
    [
        (Cause.CANCELLED, JobState.CANCELLED, Cause.CANCELLED),
        (Cause.TIMEOUT, JobState.FAILED, Cause.TIMEOUT),
        (Cause.MEMORY, JobState.FAILED, Cause.LOST),
    ],
)
def test_its_jobs_end_with_it(cause, state, passed_on):
    outcome = rules.outcome_for_jobs(PILOT, Outcome.stopped(cause, "why"))
    assert (outcome.state, outcome.cause) == (state, passed_on)
    assert outcome.reason.startswith("its pilot 'p' (id)")
