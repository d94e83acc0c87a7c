import json

import pytest

from nbexec.states import JobState
from nbexec.store import JobRecord, Meta, Notes, Outcome, files

pytestmark = pytest.mark.quick


def test_keys_of_a_later_release_survive_a_round_trip():
    meta = {"plain": True, "new": [1], "remote": {"folder": "/home", "newer": 2}}
    data = {"id": "0" * 12, "kind": "call", "name": "f", "backend": "local", "created": 1.0, "meta": meta}
    record = JobRecord.from_json(data)
    assert (record.meta.plain, record.meta.remote.folder, record.meta.sets) == (True, "/home", ())
    record.meta |= Meta(miss="why")
    assert json.loads(files.encode(vars(record)))["meta"] == meta | {"miss": "why"}

    outcome = Outcome.from_json({"state": "done", "notes": {"drew": ["random"], "new": 1}})
    assert outcome.notes.drew == ["random"] and outcome.notes.later is None
    assert json.loads(files.encode(vars(outcome)))["notes"] == {"drew": ["random"], "new": 1}


def test_only_what_was_set_is_stored():
    outcome = Outcome(JobState.DONE, notes=Notes(rank=0))
    assert json.loads(files.encode(vars(outcome)))["notes"] == {"rank": 0}


def test_no_other_object_is_taken_for_a_section():
    with pytest.raises(TypeError, match="Outcome is not JSON serializable"):
        files.encode({"value": Outcome(JobState.DONE)})
