"""A pilot's life, with its allocation on `local`."""

import concurrent.futures
import json
import os
import pickle
import shutil
import sys
import time
from pathlib import Path

import pytest

import nbexec
from nbexec.carrier.link import Bell
from nbexec.client import callbacks
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import Gate, until
from tests.pilot.helpers import head_of, in_another_process, running, runs
from tests.support.programs import outcome_on_disk

pytestmark = pytest.mark.dask


def test_from_the_queue_to_the_end(start, gate, tmp_path):
    pilot = start(cpus=1, after=nbexec.submit(gate.block))
    seen, removed = [], []
    pilot.add_state_callback(lambda pilot, state: seen.append((state, pilot.resources["cores"])))
    pilot.add_state_callback(unwanted := lambda pilot, state: removed.append(state))
    pilot.remove_state_callback(unwanted)
    order = tmp_path / "order"

    def sign(number):
        with order.open("a") as file:
            file.write(f"{number} ")
        return os.getpid(), os.getppid()

    ex = nbexec.Executor(backend="p")
    early = [ex.submit(sign, number) for number in range(10)]
    assert {(job.state, job.reason) for job in early} == {("queued", "waits for the pilot 'p' to start")}
    assert early[3].cancel()
    assert (pilot.wait("running", 0.1), pilot.resources) == ("waiting", {"hosts": [], "cores": 0, "gpus": 0})
    gate.open()
    running(pilot)
    late = [ex.submit(sign, number) for number in range(10, 30)]
    pids, parents = zip(*(job.result(SOON) for job in early + late if not job.cancelled()), strict=True)
    assert order.read_text().split() == [str(number) for number in range(30) if number != 3]
    assert (len(set(pids)), len(set(parents))) == (29, 1)  # each a fresh fork of one warm template

    assert nbexec.pilots() == nbexec.pilots("running") == [pilot] and pilot._job not in nbexec.jobs()
    for key in ("p", pilot.id, pilot.id[:6], pilot.native_id):
        assert nbexec.get_pilot(key) is pilot
    assert pickle.loads(pickle.dumps(pilot)) is pilot
    facts = json.loads(json.dumps(pilot.as_dict()))
    assert (facts["state"], facts["engine"], facts["idle_timeout"]) == ("running", "dask", 1800)
    assert facts["resources"]["hosts"] == [os.uname().nodename]

    head = head_of(pilot)
    below = [process.pid for process in head.children(recursive=True)]
    assert pilot.cancel() and pilot.cancel()
    callbacks.drain()
    assert seen == [("queued", 0), ("running", 1), ("cancelled", 1)] and removed == []
    assert not any(map(runs, [head.pid, *below])) and not os.path.exists(pilot._files.key)
    times, texts = zip(*pilot.log, strict=True)
    assert [text.split()[0] for text in texts] == ["submitted", "got", "takes", "cancelled:"]
    assert list(times) == sorted(times) and pilot.stderr == ""
    with pytest.raises(nbexec.SubmitError, match=r"pilot 'p' has ended \(cancelled"):
        ex.submit(abs, 1)


def test_it_outlives_its_client_and_runs_chains_without_one(store_dir, gate, tmp_path):
    in_another_process(
        "import nbexec, os, pathlib; from nbexec.testing.gate import Gate\n"
        "nbexec.Pilot(name='p', cpus=1, idle_timeout='2m')\n"
        f"gate = Gate(pathlib.Path({str(gate.folder)!r}))\n"
        "ex = nbexec.Executor(backend='p'); first = ex.submit(gate.block, 'end')\n"
        "ex.options(name='last').submit(os.mkdir, first); os._exit(0)"
    )
    gate.await_entered()
    gate.open()
    until(Path("end").exists, "the chain to end with no client")
    with nbexec.get_pilot("p") as pilot:
        assert nbexec.get_job("last").result(SOON) is None
        last = nbexec.Executor(backend="p").submit(time.sleep, 0.3)
        held = nbexec.Executor(backend="p", hold=True).submit(abs, 1)
    assert (last.state, held.state, pilot.state) == ("done", "cancelled", "cancelled")


def test_it_runs_the_jobs_that_an_earlier_release_left_in_its_inbox(start, gate):
    pilot = start(cpus=1, after=nbexec.submit(gate.block))
    job_id = in_another_process(
        "import nbexec, os; from nbexec.carrier.inbox import Inbox\n"
        "Inbox.add = lambda self, jobs: None\n"
        "print(nbexec.Executor(backend='p').submit(abs, -1).id, flush=True); os._exit(0)"
    )
    (inbox := pilot.sandbox.with_name("inbox")).mkdir()
    (inbox / "01798914893123456789-0a1b2c3d.json").write_text(json.dumps({"jobs": [job_id, "0" * 12]}))
    gate.open()
    assert outcome_on_disk(job_id).state == "done"


def test_jobs_get_its_sandbox_and_setup_and_may_submit_to_it(start, monkeypatch):
    monkeypatch.setattr(Bell, "connect_soon", lambda self, contact: None)  # as behind a firewall
    monkeypatch.setenv("LAYERED", "kernel")
    Path("data.csv").write_text("1,2")
    pilot = start(cpus=1, mem="2G", time="1h", setup="export LAYERED=pilot", env={"GIVEN": "too"})
    assert pilot.stage_in("data.csv") == pilot.sandbox / "data.csv"

    def double():
        sandbox = Path(os.environ["NBEXEC_PILOT_SANDBOX"])
        (sandbox / "out.csv").write_text((sandbox / "data.csv").read_text() * 2)
        return os.environ["LAYERED"], os.environ["GIVEN"]

    ex = nbexec.Executor(backend="p")
    assert ex.submit(double).result(SOON) == ("pilot", "too")
    assert ex.options(env={"GIVEN": "own"}).submit(double).result(SOON) == ("pilot", "own")
    nested = ex.submit(lambda: nbexec.Executor(backend="p").submit(abs, -7).result())
    assert nested.result(SOON) == 7  # on the one core
    with pytest.raises(nbexec.JobFailed, match="over its limit of 50 MiB"):
        ex.options(mem="50M").submit(lambda: (b"x" * (300 << 20), time.sleep(60))).result(SOON)
    pilot.cancel()
    assert pilot.stage_out("out.csv").read_text() == Path("out.csv").read_text() == "1,21,2"


def test_a_job_that_turns_out_too_large_fails_and_blocks_no_other(start, gate):
    pilot = start(after=nbexec.submit(gate.block))
    huge, small = (nbexec.Executor(backend="p", cpus=n, retries=2).submit(abs, -n) for n in (10_000, 1))
    gate.open()
    assert small.result(SOON) == 1
    with pytest.raises(nbexec.JobFailed, match=r"too large: it asks for 10000 CPU\(s\)"):
        huge.result(SOON)
    with pytest.raises(nbexec.SubmitError, match=f"has {pilot.resources['cores']}. Nothing was submitted"):
        nbexec.Executor(backend="p", cpus=10_000)


def test_when_it_is_killed_its_jobs_are_lost_and_their_processes_end(start, gate):
    pilot = start(cpus=1)
    ex = nbexec.Executor(backend="p", retries=3)
    jobs = [ex.submit(work.resist, gate), ex.submit(abs, 1), ex.options(hold=True).submit(abs, 1)]
    pids = gate.await_entered(2)
    head_of(pilot).kill()
    for job in jobs:
        with pytest.raises(nbexec.JobLost, match=r"\) failed: its pilot 'p' .* killed by SIGKILL"):
            job.result(SOON)
    assert (pilot.state, [job.attempts for job in jobs]) == ("failed", [1, 0, 0])
    until(lambda: not any(map(runs, pids)), "the job's processes to end")


def test_when_it_runs_out_of_time_its_jobs_say_so(start, gate):
    pilot = start(cpus=1, time="8s")
    jobs = [nbexec.Executor(backend="p", retries=1).submit(gate.block) for _ in range(2)]
    for job in jobs:
        with pytest.raises(nbexec.JobTimeout, match=r"its pilot 'p' .* reached its time limit of 8s"):
            job.result(SOON)
    assert pilot.wait(timeout=SOON) == "failed" and "time limit" in pilot.reason
    assert not any(map(runs, gate.entered))


def test_it_ends_when_idle_but_not_while_a_job_runs_or_waits(start, gate, tmp_path):
    other = Gate(tmp_path / "other")
    upstream = nbexec.submit(other.block, -1)
    starter = nbexec.Executor(hold=True).submit(abs, 1)
    pilot = start(cpus=1, idle_timeout="0.5s", after=starter)
    ex = nbexec.Executor(backend="p")
    job, waiting = ex.submit(gate.block, 1), ex.submit(abs, upstream)
    starter.release()
    gate.await_entered()
    assert pilot.wait(timeout=1.0) == "running"
    gate.open()
    assert job.result(SOON) == 1 and pilot.wait(timeout=1.0) == "running"
    other.open()
    assert waiting.result(SOON) == 1
    assert pilot.wait(timeout=SOON) == "done" and not pilot.cancel()
    assert pilot.reason == "it was idle for 0.5s, and gave its allocation back"
    assert start(after=nbexec.Executor(hold=True).submit(abs, 1)) is nbexec.get_pilot("p")  # the name is free


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"setup": "echo no such module >&2; false"}, "no such module"),
        ({"interface": "nowhere0"}, "no network interface 'nowhere0'"),
        (
            {"setup": "echo 'raise ImportError(\"broken\")' > dask.py; export PYTHONPATH=$PWD"},
            r"extra \[dask\]",
        ),
    ],
)
def test_when_it_cannot_start_its_jobs_say_why(start, gate, options, said):
    pilot = start(after=nbexec.submit(gate.block), **options)
    states = []
    pilot.add_state_callback(lambda _, state: states.append(state))
    job = nbexec.Executor(backend="p").submit(abs, 1)
    gate.open()
    with pytest.raises(nbexec.JobFailed, match=said):
        job.result(SOON)
    assert pilot.wait("running", SOON) == "failed"
    callbacks.drain()
    assert states[-1] == "failed" and "running" not in states


@pytest.fixture
def queued(start):
    """A pilot that never starts."""
    return start(cpus=2, mem="1G", time="1h", after=nbexec.Executor(hold=True).submit(abs, 1))


def test_cancelling_it_in_the_queue_cancels_its_jobs(queued):
    job = nbexec.Executor(backend="p").submit(abs, 1)
    with pytest.raises(ZeroDivisionError), queued:
        raise ZeroDivisionError
    with pytest.raises(concurrent.futures.CancelledError, match=r"its pilot 'p' .* was cancelled"):
        job.result(0)


def test_a_copy_of_the_store_cannot_use_it(queued, store_dir, start, monkeypatch):
    monkeypatch.setenv("NBEXEC_HOME", str(shutil.copytree(store_dir, store_dir.with_name("copy"))))
    with pytest.raises(nbexec.SubmitError, match="was copied from"):
        nbexec.Executor(backend="p")
    assert start(after=nbexec.jobs()).id != queued.id


def test_a_job_and_an_executor_follow_the_name_to_a_newer_pilot(queued, start):
    ex = nbexec.Executor(backend="p")
    job = ex.submit(abs, -1)
    queued.cancel()
    start()
    assert (job.state, job.resubmit().result(SOON), ex.submit(abs, -2).result(SOON)) == ("cancelled", 1, 2)


def test_jobs_of_a_pilot_that_is_deleted_do_not_hang(queued):
    job = nbexec.Executor(backend="p").submit(abs, 1)
    shutil.rmtree(queued.sandbox.parent)
    with pytest.raises(nbexec.JobLost, match="its pilot"):
        job.result(SOON)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cpus": 3}, r"asks for 3 CPU\(s\), and a node of the pilot 'p' has 2"),
        ({"mem": "2G"}, "asks for 2 GiB of memory, and a node of the pilot 'p' has 1 GiB"),
        ({"gpus": 1}, "has 0"),
        ({"time": "2h"}, "lasts 1h"),
        ({"queue": "gpu"}, "Give that option to nbexec.Pilot"),
        ({"host": "cluster"}, "(?i)pilot.*host|host.*pilot"),
    ],
)
def test_jobs_that_it_refuses(queued, options, said):
    with pytest.raises(nbexec.SubmitError, match=said):
        nbexec.Executor(backend="p", **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": "p"}, r"in use by a pilot that is waiting.*get_pilot\('p'\)"),
        ({"name": "slurm"}, "in use by a backend"),
        ({"name": "big"}, "in use by a profile"),
        ({"backend": "p"}, "cannot run inside another"),
        ({"nodes": 2}, "only 'slurm'"),
        ({"nodes": 0}, "Bad value for 'nodes'"),
        ({"node": 2}, "Did you mean 'nodes'"),
        ({"idle_timeout": 30}, "has no unit"),
        ({"retries": 1}, "Give it to the jobs"),
        ({"engine": "desk"}, "Did you mean 'dask'"),
        ({"engine": "radical"}, "no authentication.*trust_network=True"),
    ],
)
def test_pilots_that_are_refused(queued, options, said):
    Path("nbexec.toml").write_text('[profiles.big]\nbackend = "slurm"\nhost = "cluster"\n')
    with pytest.raises(nbexec.SubmitError, match=said):
        nbexec.Pilot(**options)
    assert nbexec.pilots() == [queued] and "radical.pilot" not in sys.modules


def test_names(queued, start):
    nbexec.configure(retries=2, cache=True)  # for jobs; a pilot takes neither
    after = nbexec.jobs()
    assert [start(None, after=after).name for _ in range(2)] == ["pilot", "pilot-2"]
    with pytest.raises(LookupError, match="Did you mean 'pilot'"):
        nbexec.get_pilot("pilto")


def test_staging(queued, monkeypatch):
    Path("set/deep").mkdir(parents=True)
    Path("set/deep/a b.txt").write_text("a")
    Path("b.txt").write_text("b")
    box = queued.sandbox
    assert queued.stage_in(["set", Path("b.txt")]) == [box / "set", box / "b.txt"]
    assert queued.stage_in("b.txt", "new/c.txt").read_text() == "b"
    assert queued.stage_in("b.txt", "folder/") == box / "folder/b.txt"
    assert queued.stage_in("b.txt", "set") == box / "set/b.txt"
    for _ in range(2):
        assert queued.stage_out("set", "back") == Path("back").resolve()
    assert sorted(str(path) for path in Path("back").rglob("*.txt")) == ["back/b.txt", "back/deep/a b.txt"]
    whole = queued.stage_in("..", "all")  # which holds the store
    assert [path.name for path in whole.iterdir()] == ["work"]
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'b\.txt'"):
        queued.stage_out("bb.txt")
    with pytest.raises(ValueError, match="one name"):
        queued.stage_in(["b.txt", "back/b.txt"])
    for way_out in ("../job.json", box.parent / "job.json"):
        with pytest.raises(ValueError, match="outside the sandbox"):
            queued.stage_in("b.txt", way_out)
