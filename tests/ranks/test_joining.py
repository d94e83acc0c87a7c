"""Where each rank stands, and what the leader makes of the ranks' outcomes."""

import pytest

from nbexec.ranks import joining, launching
from nbexec.states import JobState
from nbexec.store import ranks
from nbexec.worker.attempt import Attempt
from tests.support.folders import done, new_job, raised

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("store_dir")]


def joined(*ends):
    job = new_job(options={"ranks": len(ends)})
    for number, end in enumerate(ends):
        end.host, end.ended, end.peak_memory = f"node{number}", float(number), 100
    return joining.join(Attempt(job, 1), ranks.folders(job, 1), dict(enumerate(ends)), None).outcome


def test_the_job_is_done_when_every_rank_is():
    outcome = joined(done(), done(), done())
    assert (outcome.state, outcome.peak_memory) == (JobState.DONE, 300)


def test_the_first_fault_is_blamed_and_not_the_broken_connections_that_it_causes():
    echo = raised("RuntimeError", "Connection reset by peer")
    outcome = joined(echo, raised("ValueError", "bad batch"), raised("KeyError", "later"))
    assert (outcome.state, outcome.reason) == (JobState.FAILED, "rank 1: ValueError: bad batch")
    assert outcome.error["traceback"].startswith("On rank 1 (node1), which failed first")


def test_each_rank_is_told_its_node_and_its_place_there():
    job, plan = new_job(), {"nodes": [2, 3], "address": "node0", "ports": [1, 2, 3]}
    names = "NODE_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"
    told = [launching.variables(job, 1, plan, rank) for rank in range(5)]
    places = [" ".join(each[name] for name in names) for each in told]
    assert places == ["0 0 2 5", "0 1 2 5", "1 0 3 5", "1 1 3 5", "1 2 3 5"]
