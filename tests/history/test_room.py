"""Pins, `rm`, `ls`, and the order of clean-up."""

import json
import os
import time

import numpy as np
import pytest

import nbexec
from nbexec.client import housekeeping
from nbexec.store import Payload, cleanup, current_store
from nbexec.store.journal import Entry, Journal
from nbexec.store.notebooks import Notebook
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.disks import size_of
from tests.support.folders import done, new_job, raised

pytestmark = pytest.mark.usefixtures("store_dir")
MIB = 1 << 20


def delivered(name, ago, **fields):
    """Add a job with a result of 1 MiB that was last used so many seconds ago."""
    folder, outcome, then = new_job(name, **fields), done(), time.time() - ago
    blob = folder.store.blobs.put(os.urandom(MIB))
    outcome.ended = then
    folder.conclude(1, outcome, Payload(b"result", (blob,)))
    folder.mark_delivered()
    for path in (folder.file("delivered"), folder.store.blobs.path(blob)):
        os.utime(path, (then, then))
    return folder


def test_a_pinned_result_loads_after_any_clean_up_and_rm_frees_its_room(store_dir, command):
    first = nbexec.Executor(name="first").submit(np.arange, 300_000)
    best = nbexec.Executor(name="best").submit(np.negative, first)
    other = nbexec.Executor(name="other").submit(abs, -1)
    other.result(SOON), first.wait(timeout=SOON), best.wait(timeout=SOON)
    held = nbexec.Executor(name="held", hold=True).submit(abs, -1)
    assert "the only copy of its result" in command("rm", "other", "best", code=1) and other.folder.exists()
    assert "has not ended" in command("rm", "held", "--force", code=1) and held.cancel()
    assert "No job 'absent'" in command("rm", "other", "absent", code=2)
    best.pin()
    first._folder.mark_delivered(), best._folder.mark_delivered()

    cleanup.trim(current_store(), 0, 0)
    with pytest.warns(UserWarning, match="already dropped"):
        other.pin()
    command("unpin", "other")
    assert "Kept 1 pinned, 1 needed" in command("gc", "--older-than", "0s", "--uncollected")
    assert nbexec.jobs() == [first, best] and "pinned" in command("ls", "--name", "best")
    assert "it is pinned" in command("rm", "best", code=1)
    assert f"job 'best' ({best.id}) needs it" in command("rm", "first", code=1)
    assert best.resubmit().wait(timeout=SOON) == "done" and best._folder.read_result()
    assert all(map(current_store().blobs.keep, best._folder.blobs()))

    best.unpin()
    assert "Removed 3 job(s)" in command("rm", "first", "best", best.id, "--force")
    assert size_of(store_dir / "blobs") < MIB and "No jobs" in command("ls")


@pytest.mark.quick
def test_clean_up_drops_last_what_a_notebook_could_resume_and_says_so_once():
    store = current_store()
    base, pinned = delivered("base", 500), delivered("pinned", 600)
    model = delivered("model", 400, kind="cell", needs=[base.id])
    outdated, call, fresh = delivered("outdated", 300), delivered("call", 200), delivered("fresh", 0)
    pinned.set_pinned(True)
    Journal(store, Notebook(os.path.abspath("a.ipynb"))).add(
        [Entry(job=outdated.id, cell="c", turn="1"), Entry(job=model.id, cell="c", turn="2")]
    )

    def dropped_at(size):
        cleanup.trim(store, 1000, int(size * MIB))
        housekeeping._asked_for_losses.clear()  # as its own clean-up does
        return [each.record.name for each in (pinned, base, model, outdated, call, fresh) if each.dropped]

    assert dropped_at(4.5) == ["outdated"]
    assert dropped_at(2.5) == ["outdated", "call"]  # `fresh` is to go next, so the older ones can stay
    assert housekeeping.take_warnings(store) == []
    assert dropped_at(1.5) == ["base", "outdated", "call"]
    (warning,) = housekeeping.take_warnings(store)
    assert "could still resume: 'base'" in warning and "nbexec pin" in warning
    assert "model" in dropped_at(0) and not pinned.dropped and housekeeping.take_warnings(store) == []


@pytest.mark.quick
def test_ls_filters_folds_sweeps_and_gives_sizes(command, monkeypatch):
    def listed(*flags):
        return [line.split(None, 1)[1] for line in command("ls", *flags).splitlines()[1:]]

    def item(index, outcome):
        group = {"id": "a" * 12, "name": "grid", "index": index, "size": 3}
        folder = new_job(f"grid[{index}]", payload=Payload(b"", (shared,)), group=group)
        folder.conclude(1, outcome)
        return folder

    monkeypatch.setattr("nbexec.client.history._WORTH_KEEPING", 1)
    monkeypatch.setattr("nbexec.client.history._SETTLED_NS", 0)
    old = delivered("fit", 5000)
    shared = current_store().blobs.put(bytes(3 * MIB))
    first, *_ = item(0, raised("KeyError", "old")), item(1, done()), item(2, raised("ValueError", "no"))
    first.mark_replaced(item(0, done()).id)

    fit, grid = listed()
    assert " 1 MiB" in fit and grid.split()[:2] == ["grid", "failed"]
    assert grid.endswith(" 3 MiB  3 items: 2 done, 1 failed. ValueError: no")
    assert [row.split()[0] for row in listed("--items", "--name", "g*")] == [
        f"grid[{i}]" for i in (0, 1, 2, 0)
    ]
    assert [row.split()[0] for row in listed("--state", "failed")] == ["grid[2]"]
    assert "2 of 3 items" in listed("--state", "done", "--name", "grid")[0]
    assert len(json.loads(command("ls", "--json"))) == 5
    assert [each["name"] for each in json.loads(command("ls", "--json", "--name", "f?t"))] == ["fit"]
    assert "No such jobs" in command("ls", "--since", "2d") and len(listed("--since", "9999w")) == 2

    cleanup.trim(current_store(), 1000, 1 << 40)
    assert old.dropped and "values dropped" in listed()[0] and "MiB" not in listed()[0]
    assert "Removed 4 job(s) and freed 3 MiB" in command("rm", "grid") and len(listed("--items")) == 1
