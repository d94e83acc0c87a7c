"""No local job depends on one message, or one write, that a kill or a full disk can lose."""

import errno
import itertools

import pytest

import nbexec
from nbexec.client import lookup
from nbexec.errors import StoreError
from nbexec.states import JobState
from nbexec.store import JobFolder, JobRecord, Outcome, Payload, current_store
from nbexec.supervisor.address import Address
from nbexec.supervisor.backend import LocalBackend
from nbexec.supervisor.job_queue import JobQueue
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support.programs import kill, outcome_on_disk, script, supervisor


def stored_but_never_handed_over():
    """Leave a job as a submitter does that is killed just after it has stored it."""
    return script("""
        import os
        from nbexec.supervisor.backend import LocalBackend
        LocalBackend.hand_over = lambda self, folders, **_: print(folders[0].id, flush=True) or os._exit(0)
        nbexec.submit(abs, -1)
    """)


def test_the_next_clients_first_hand_over_meets_a_full_disk(monkeypatch):
    """The soak stalled on this order of events. The later submit made the link look up to date."""
    job_id, refused = stored_but_never_handed_over(), []

    def full_disk(self, message):
        refused.append(message)
        raise StoreError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "_send", full_disk)
        orphan = lookup.get_job(job_id)
        until(lambda: any(refused), "the hand-over to fail")
    assert nbexec.submit(lambda value: value + 1, orphan).result(30) == 2


def test_a_hand_over_that_was_sent_but_never_taken(monkeypatch):
    assert nbexec.submit(abs, -1).result(SOON) == 1
    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "_send", lambda self, message: None)
        job = nbexec.submit(abs, -2)
    assert job.result(30) == 2


@pytest.mark.parametrize("failing_write", range(4))
def test_the_queue_takes_a_step_again_that_a_full_disk_cut_short(monkeypatch, failing_write):
    store, queue, jobs = current_store(), JobQueue(lambda job_id: None), {}
    store.prepare()
    for name, after in {"first": [], "a": ["first"], "b": ["first"], "c": ["a"], "d": ["b", "c"]}.items():
        record = JobRecord(store.new_id(), "call", name, "local", 1.0, after=[jobs[n].id for n in after])
        jobs[name] = store.create(record, Payload(b""))
        queue.add(jobs[name])
        queue.review(jobs[name].id)
    running = queue.next()
    jobs["first"].conclude(1, Outcome(JobState.FAILED))
    writes, conclude = itertools.count(), JobFolder.conclude

    def sometimes_full(*args):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")
        return conclude(*args)

    monkeypatch.setattr(JobFolder, "conclude", sometimes_full)
    with pytest.raises(OSError):
        queue.stopped(running)
    queue.recheck()
    assert [jobs[name].outcome().state for name in "abcd"] == ["cancelled"] * 4
    assert not queue.jobs and not queue.busy


def test_the_next_supervisor_finds_a_killed_ones_jobs_with_no_client_following_them(gate):
    job_id = script(f"""
        import pathlib
        from nbexec.testing.gate import Gate
        first = nbexec.submit(Gate(pathlib.Path({str(gate.folder)!r})).block, -1)
        print(nbexec.submit(abs, first).id)
    """)
    current_store().check()
    inbox = Address(current_store()).inbox
    until(lambda: job_id in inbox.job_ids(), "the supervisor to note the job")
    gate.await_entered()
    kill(supervisor())
    gate.open()
    assert script("print(nbexec.submit(abs, -2).result())") == "2"
    assert outcome_on_disk(job_id).state == "done"
    until(lambda: not inbox.job_ids(), "the inbox to empty")
