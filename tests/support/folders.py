"""Jobs that exist only as folders, for tests of the code that reads them."""

import itertools

from nbexec.states import Cause, JobState
from nbexec.store import JobRecord, Outcome, Payload, current_store

_moments = itertools.count(1_700_000_000)


def new_job(name="job", kind="call", payload=None, **fields):
    """Add a job to the current store. Nothing launches it."""
    store = current_store()
    store.prepare()
    record = JobRecord(store.new_id(), kind, name, "local", float(next(_moments)), **fields)
    return store.create(record, payload or Payload(b""))


def done():
    return Outcome(JobState.DONE)


def raised(kind, message):
    text = f"{kind}: {message}"
    error = {"type": kind, "message": message, "traceback": f"Traceback\n{text}\n"}
    return Outcome(JobState.FAILED, Cause.EXCEPTION, text, error=error)
