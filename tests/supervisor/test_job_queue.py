"""The order in which the supervisor would start jobs."""

import pytest

from nbexec.states import Cause
from nbexec.supervisor.job_queue import JobQueue
from tests.support.folders import done, new_job, raised

pytestmark = pytest.mark.quick


def queue_of(*folders, cpus=8):
    queue = JobQueue(lambda job_id: None)
    queue.cpus = cpus
    for folder in folders:
        queue.add(folder)
        queue.review(folder.id)
    return queue


def start_all(queue):
    return [job.folder.record.name for job in iter(queue.next, None)]


def end(queue, folder, outcome):
    folder.conclude(1, outcome)
    queue.stopped(queue.running[folder.id])


def test_a_job_starts_once_all_that_it_follows_are_done():
    a, b = new_job("a"), new_job("b")
    queue = queue_of(a, b, new_job("c", after=[a.id, b.id]))
    assert start_all(queue) == ["a", "b"]
    end(queue, a, done())
    assert start_all(queue) == []
    end(queue, b, done())
    assert start_all(queue) == ["c"]


def test_a_failure_cancels_the_whole_chain_after_it():
    a = new_job("a")
    b = new_job("b", after=[a.id])
    c = new_job("c", after=[b.id])
    queue = queue_of(a, b, c)
    assert start_all(queue) == ["a"]
    end(queue, a, raised("ValueError", "no"))
    assert [b.outcome().cause, c.outcome().cause] == [Cause.UPSTREAM] * 2
    assert not queue.jobs and not queue.busy


def test_jobs_share_the_cpus_but_two_always_run():
    folders = [new_job(name, options={"cpus": 3}) for name in "abc"]
    queue = queue_of(*folders, cpus=4)
    assert start_all(queue) == ["a", "b"]
    end(queue, folders[0], done())
    assert start_all(queue) == ["c"]


def test_a_limit_holds_up_only_the_jobs_that_share_it():
    a, b = (new_job(name, limit_key="key", options={"limit": 1}) for name in "ab")
    queue = queue_of(a, b, new_job("free"))
    assert start_all(queue) == ["a", "free"]
    end(queue, a, done())
    assert start_all(queue) == ["b"]


def test_notebooks_go_last_and_leave_room_for_the_jobs_of_earlier_runs():
    runs = [new_job(name, kind="notebook") for name in ("first", "second", "third")]
    queue = queue_of(*runs, lone := new_job("lone"), cpus=2)
    assert start_all(queue) == ["lone", "first"]
    end(queue, lone, done())
    assert start_all(queue) == ["second"]
    queue.review(queue.add(new_job("taken", parent=new_job("ended", kind="notebook").id)).folder.id)
    assert start_all(queue) == ["taken"]
