"""Where the results of functions and commands came from."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nbexec
from nbexec.store import cleanup, current_store
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.disks import holding
from tests.support.folders import done, new_job
from tests.support.programs import cli
from tests.upgrade.archives import move_in, same_python

pytestmark = pytest.mark.usefixtures("store_dir")
KEYS = ("source", "notebook", "inputs", "outputs", "files_read", "files_written", "git_commit")


def fitter():
    def fit(rate, rows, token=None):
        loss = rate * float(Path("scale.txt").read_text())
        Path("fit.txt").write_text(str(rate))
        return {"loss": loss, "weights": np.ones(100), "echo": token, "state": "fine"}

    return fit


def in_json(store, text):
    return holding(store, text, "*.json*")


def test_a_job_remembers_its_code_values_and_files_after_clean_up(store_dir, command, monkeypatch):
    monkeypatch.setenv("TOKEN", secret := os.urandom(8).hex())
    subprocess.run(
        "git init -q && git -c user.name=A -c user.email=a@b commit -qm 1 --allow-empty", shell=True
    )
    Path("scale.txt").write_text("4")
    rate = nbexec.Executor(hold=True).submit(abs, -0.5)
    job = nbexec.Executor(name="fit", cache=True).submit(fitter(), rate, np.zeros(10), token=secret)
    assert job.as_dict()["inputs"]["rate"] == {"type": None, "size": None} and job.as_dict()["outputs"] == {}
    rate.release()
    assert job.result(SOON)["echo"] == secret
    copy = nbexec.Executor(name="copy").command(["sh", "-c", "cp fit.txt copy.txt", f"--token={secret}"])
    copy.result(SOON)

    facts, hidden = job.as_dict(), {"type": "str", "size": 16, "withheld": True}
    assert {key: facts[key] for key in KEYS[2:]} == {
        "inputs": {"rate": 0.5, "rows": {"type": "numpy.ndarray", "size": 80}, "token": hidden},
        "outputs": {
            **{"loss": 2.0, "weights": {"type": "numpy.ndarray", "size": 800}},
            **{"echo": hidden, "state": "fine"},
        },
        "files_read": ["scale.txt"],
        "files_written": ["fit.txt"],
        "git_commit": subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip(),
    }
    assert job.source == facts["source"] and job.source.startswith(
        "def fit(rate, rows, token=None):\n    loss"
    )
    assert copy.source == "sh -c 'cp fit.txt copy.txt' '--token=<$TOKEN>'"
    assert facts["gpus_used"] == [] and not in_json(store_dir, secret)

    cleanup.trim(current_store(), 0, 0)
    assert not (job.folder / "input").exists()
    assert json.loads(cli("show", "fit", "--json").stdout) == facts
    shown = command("show", "fit")
    assert all(part in shown for part in ("rate = 0.5", "weights = <numpy.ndarray, 800 B>", "\n    def fit("))
    assert f"copy.txt was last written by job 'copy' ({copy.id})" in command("which", "copy.txt")
    assert f"job 'fit' ({job.id}).\nIt is unchanged since." in command("which", "./fit.txt")
    assert "known to have written scale.txt" in command("which", "scale.txt", code=1)
    assert "There is no file absent.txt" in command("which", "absent.txt", code=2)
    Path("fit.txt").write_text("edited")
    assert json.loads(command("which", "fit.txt", "--json"))["changed"]

    shutil.copytree(store_dir, Path("../moved/.nbexec"), ignore=shutil.ignore_patterns("code", "run"))
    Path("../moved/fit.txt").write_text("0.5")
    monkeypatch.setenv("NBEXEC_HOME", os.path.abspath("../moved/.nbexec"))
    assert f"({job.id}).\nIt is unchanged since." in command("which", "../moved/fit.txt")


def test_the_history_has_a_row_for_each_job_with_the_columns_of_to_frame(command, monkeypatch):
    assert list(nbexec.history().columns) == ["id", "name", "submitted", "state", "run_time"]
    Path("scale.txt").write_text("4")
    cached = nbexec.Executor(name="grid", cache=True, limit=1)
    grid = cached.sweep(fitter(), [0.25, 0.5, "bad"], [[1]] * 3)
    grid.wait(SOON)
    hit = cached.options(name="again").sweep(fitter(), [0.5], [[1]])[0]
    assert list(nbexec.Executor(name="batch").map(abs, [-1, -2, -3], chunksize=2)) == [1, 2, 3]
    ranks = nbexec.Executor(name="ranks", ranks=2).submit(lambda n: n + int(os.environ["RANK"]), 5)
    kept = nbexec.Executor(name="kept", on="warm").submit(lambda word: {"nan": float("nan"), "w": word}, "up")
    assert ranks.results(SOON) == [5, 6] and kept.result(SOON)["w"] == "up"
    held = nbexec.Executor(name="held", hold=True).submit(fitter(), 9, None)

    monkeypatch.setattr("nbexec.client.history._WORTH_KEEPING", 1)
    monkeypatch.setattr("nbexec.client.history._SETTLED_NS", 0)
    frame = nbexec.history()
    assert frame.equals(nbexec.history()) and list(frame.id) == [job.id for job in nbexec.jobs()]
    assert frame.submitted.is_monotonic_increasing and frame.submitted.dt.tz
    own, theirs = nbexec.history("grid"), grid.to_frame()
    for column in ("rate", "loss", "state", "state_result", "run_time"):
        assert own[column].equals(theirs[column].reset_index(drop=True))
    rows = frame.set_index("name")
    assert hit.as_dict()["cached_from"] and rows.loss["again[0]"] == 2.0
    assert list(rows.result[["batch[1]", "ranks"]]) == [3, 5] and rows.w["kept"] == "up"
    assert nbexec.get_job("batch[0]").as_dict()["inputs"]["x"]["type"] == "list"
    assert (rows.state["held"], rows.rate["held"]) == ("held", 9)
    assert [len(nbexec.history(each)) for each in ("gr*", "grid[1]", "nothing")] == [3, 1, 0]
    assert f"job 'grid[1]' ({grid[1].id})" in command("which", "fit.txt")
    held.cancel()
    assert list(nbexec.history("held").state) == ["cancelled"]
    nbexec.get_resident("warm").cancel()


@pytest.mark.quick
def test_show_prints_the_gpus_and_sends_the_terminal_no_orders(command):
    outcome = done()
    outcome.notes.gpus = [
        {"name": "H100", "mean_use": 0.825, "peak_memory": 3 << 30},
        {"name": "MIG", "mean_use": None, "peak_memory": None},
    ]
    outcome.notes.outputs = {"\x1b[2J": 1}
    new_job("train", meta=nbexec.store.Meta(source="x = '\x1b[2J'")).conclude(1, outcome)
    shown = command("show", "train")
    assert "H100: 82% busy, 3 GiB at most" in shown and "MIG: use unknown\n" in shown and "\x1b" not in shown
    assert nbexec.get_job("train").as_dict()["gpus_used"] == outcome.notes.gpus


@same_python
@pytest.mark.parametrize("release", ["4b74432", "d620c92"])
def test_the_jobs_of_earlier_releases_tell_what_they_can(release, store_dir, command):
    move_in(release, store_dir)
    assert "twice" in nbexec.get_job("swept[1]").source and "hello" in command("show", "command")
    assert set(KEYS) <= nbexec.get_job("value").as_dict().keys()
    assert list(nbexec.history("grid").state) == ["done", "done"] and "2 items: 2 done" in command("ls")
    command("pin", "value")
    assert "Removed 2 job(s)" in command("rm", "grid", "--force")
