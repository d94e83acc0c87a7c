"""The inbox, and the ending of jobs that a carrier has left."""

import os

import pytest

from nbexec.carrier import orphans
from nbexec.carrier.inbox import Inbox
from nbexec.states import Cause, JobState
from nbexec.store import JobRecord, Outcome, Payload, current_store

LOST = Outcome.stopped(Cause.LOST, "its carrier is gone")


def stored(created=1.0, **options):
    store = current_store()
    store.prepare()
    record = JobRecord(store.new_id(), "call", "j", "local", created, options=options)
    return store.create(record, Payload(b""))


def test_jobs_are_listed_once_and_in_order_apart_from_messages():
    carrier, late, early = stored(), stored(10.0), stored(9.5)
    Inbox.of(carrier).add([late, early, late])
    Inbox.of(carrier).post({"first": 1})
    Inbox.of(carrier).post({"second": 2})
    inbox = Inbox.of(carrier)
    assert inbox.job_ids() == [early.id, late.id]
    assert (inbox.collect(), inbox.collect()) == ([{"first": 1}, {"second": 2}], [])
    Inbox.of(carrier).remove([early.id, carrier.id])
    assert inbox.job_ids() == [late.id]


def test_a_residents_queue_from_an_earlier_release_is_its_inbox():
    carrier = stored()
    os.mkdir(carrier.file("queue"))
    open(carrier.file("queue/0001798914893.123456-0123456789ab"), "x").close()
    assert Inbox.of(carrier).job_ids() == ["0123456789ab"]


def test_the_inbox_of_a_deleted_carrier_does_not_bring_its_folder_back():
    job = stored()
    gone = job.store.folder(job.store.new_id())
    Inbox.of(gone).add([job])
    Inbox.of(gone).post({})
    assert not os.path.exists(gone.path)


def test_an_orphan_gets_no_retry_and_a_cancelled_one_stays_cancelled():
    retried, cancelled = stored(retries=2), stored()
    cancelled.request_cancel()
    for job in (retried, cancelled):
        orphans.give_up(job, LOST)
    assert (retried.outcome().reason, cancelled.outcome().state) == (LOST.reason, "cancelled")
    assert not retried.delivered


@pytest.mark.parametrize("has_result", [False, True])
def test_a_residents_orphan_may_be_cleaned_up_unless_it_has_a_result(has_result):
    job = stored(resident="0123456789ab")
    if has_result:
        job.conclude(1, Outcome(JobState.DONE), Payload(b"value"))
    orphans.give_up(job, LOST)
    assert job.delivered != has_result
