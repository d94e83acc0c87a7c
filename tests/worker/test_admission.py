"""Which of the processes that were started for a job may run it."""

import pytest

from nbexec.states import Cause, JobState
from nbexec.store import Outcome, files
from nbexec.worker.admission import admit
from tests.support.folders import done, new_job, raised

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _own_store(store_dir, monkeypatch):
    monkeypatch.setattr(files, "patience_s", files.patience_s)  # `admit` sets it for the process


def test_only_one_launch_gets_an_attempt():
    job = new_job(options={"retries": 1})
    assert [admit(job, token) for token in ("one", "one", "two")] == [1, None, None]
    job.conclude(1, Outcome.stopped(Cause.NODE, "its node failed"))
    assert [admit(job, token) for token in ("three", "four")] == [2, None]


def test_a_cancelled_job_never_starts():
    job = new_job()
    job.request_cancel("no longer wanted")
    assert admit(job) is None
    assert job.outcome().state is JobState.CANCELLED and not job.start_of(1)


def test_a_job_starts_only_after_a_success_upstream():
    good, bad = new_job(), new_job()
    after_good, after_bad = new_job(after=[good.id]), new_job(after=[bad.id])
    assert admit(after_good) is None and not after_good.outcome()
    good.conclude(1, done())
    bad.conclude(1, raised("ValueError", "no"))
    assert [admit(after_good), admit(after_bad)] == [1, None]
    assert after_bad.outcome().cause is Cause.UPSTREAM
