"""A thousand jobs with dependencies, while the processes around them are killed and the disk fills.

NBEXEC_SOAK_JOBS=20000 makes it long, and NBEXEC_SOAK_SEED changes the plan.
"""

import collections
import contextlib
import functools
import json
import operator
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import nbexec
from nbexec.client.watcher import watcher
from nbexec.store import current_store
from nbexec.system import processes
from nbexec.testing.gate import until
from tests.support import disks
from tests.support.programs import gone, supervisor
from tests.support.rigs import private_slurm

JOBS = int(os.environ.get("NBEXEC_SOAK_JOBS", 1000))
SEED = int(os.environ.get("NBEXEC_SOAK_SEED", 1))
STALLED_S = 120
ON_SLURM = 25  # one job in so many
AHEAD = 100  # the jobs that may be submitted past the newest that the test has seen start

CLIENT = """
import os, psutil, random, sys, threading, time, nbexec

def step(number, runs, *upstream):
    with open(runs, "a") as file:
        file.write(f"{number}\\n")
    time.sleep(0.02 if number % 7 == 0 else 0)
    return (number + 3 * sum(upstream)) % 1_000_003

count, seed, runs, on_slurm = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
nbexec.configure(poll_interval="1s", grace="2s")
known = {job.name: job for job in nbexec.jobs()}
for number in range(count):
    plan = random.Random(f"{seed}/{number}")
    upstream = [known[str(n)] for n in plan.sample(range(number - number % 10, number), min(number % 10, 2))]
    backend = "slurm" if on_slurm and number % on_slurm == 3 else "local"
    while number >= os.path.getsize(f"{runs}.allowed"):
        time.sleep(0.01)
    while str(number) not in known:
        try:
            ex = nbexec.Executor(name=str(number), backend=backend, retries=number % 3)
            known[str(number)] = ex.submit(step, number, runs, *upstream)
        except nbexec.SubmitError:
            time.sleep(0.05)  # the disk is full, or the controller is down
for job in known.values():
    job.wait()
held = threading.active_count(), psutil.Process().num_fds()
assert held[0] <= 8 and held[1] <= 20, f"threads and descriptors: {held}"
"""


@pytest.fixture
def small_disk(store_dir):
    with disks.mounted(store_dir, 40 + JOBS // 20):
        yield store_dir


def workers(store):
    """The id of each job that runs, with that of its process."""
    for folder in map(store.folder, store.ids()):
        scan = folder.scan()
        start = folder.start_of(scan.attempt) if scan.started and not scan.outcome else None
        if start and processes.alive(start):
            yield folder.id, start["pid"]


def killed(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, 9)
        return True
    return False


def unfinished(store):
    """What a soak that stalls leaves to go by."""
    waiting = sorted((f for f in store.folders() if not f.outcome()), key=lambda f: f.record.created)
    logs = [path.read_text()[-3000:] for path in Path(store.run_path).glob("*.log")]
    jobs = [
        (
            f.record.name,
            os.listdir(f.path),
            f.read_status(f.scan().attempt),
            f.outcome_of(1),
            f.read_launch_log(),
        )
        for f in waiting[:12]
    ]
    return "\n".join([*map(str, jobs), *logs])


def mend(rig):
    """Do as the admin of a controller that was killed before it had saved its state.

    It reuses job ids and then drains the node, and it counts jobs that have ended as running.
    """
    commands = [["scontrol", "update", "node=node1", "state=resume"]]
    steps = " ".join(word for step in rig.daemons() for word in step.info["cmdline"] or ())
    for row in rig.run("squeue", "-h", "-o", "%i %T %M %r").splitlines():
        job, state, elapsed, reason = row.split(maxsplit=3)
        if "held" in reason or "BeginTime" in reason:
            commands += [["scontrol", "release", job], ["scontrol", "update", f"job={job}", "starttime=now"]]
        elif state == "RUNNING" and not elapsed.startswith("0:0") and f"[{job}.batch]" not in steps:
            commands.append(["scancel", job])
    for command in commands:
        subprocess.run(command, capture_output=True)


def soak(runs, disk, rig):
    """Gives the id of a job for each time that its worker was killed."""
    chance, store = random.Random(SEED), current_store()
    command = [sys.executable, "-Wignore", "-c", CLIENT, str(JOBS), str(SEED), runs, str(ON_SLURM)]
    faults = ["client", "supervisor", "worker", "worker", "disk", "controller"]
    (allowed := Path(f"{runs}.allowed")).touch()
    dealt, clients, mended = set(), [subprocess.Popen(command)], [time.monotonic()]

    victims = []

    def allow_more():
        """Or the client could finish while one slow fault is dealt, and leave no work for the others."""
        newest = max(map(int, runs.read_text().split()), default=0)
        os.truncate(allowed, newest + AHEAD)  # the file's size is the limit, so it is never half written

    def kill_a_worker():
        allow_more()
        victim = next((job_id for job_id, pid in workers(store) if killed(pid)), None)
        victims.extend(filter(None, [victim]))
        return victim

    def started():
        return len(runs.read_text().split())

    def reached(mark):
        allow_more()
        if started() >= mark or clients[-1].poll() is not None:
            return True
        if time.monotonic() > mended[-1] + 2:
            mend(rig)
            mended.append(time.monotonic())
        return False

    def inject(fault):
        if fault == "client":
            clients[-1].kill()
            clients[-1].wait()
            clients.append(subprocess.Popen(command))
        elif fault == "supervisor":
            until(supervisor, "a supervisor").kill()
        elif fault == "worker":
            until(lambda: kill_a_worker() or clients[-1].poll() is not None, "a worker")
        elif fault == "controller":
            rig.kill("slurmctld")
            rig.up()
        else:
            with disks.full(disk):
                time.sleep(1.0)  # the length of the fault

    try:
        # Faults follow the work done, not the clock, so a slow machine and a fast one both get each kind.
        for fault in [f for _ in range(max(3, JOBS // 400)) for f in chance.sample(faults, len(faults))]:
            until(functools.partial(reached, started() + chance.randint(10, 35)), "progress", STALLED_S)
            if started() > 0.8 * JOBS:
                break
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                inject(fault)
                dealt.add(fault)
        while clients[-1].poll() is None:
            until(functools.partial(reached, started() + 1), "the end", STALLED_S)
    except AssertionError as error:
        raise AssertionError(
            f"{error}\n{unfinished(store)}\n{rig.run('squeue')}\n{rig.run('sinfo', '-R')}"
        ) from None
    finally:
        clients[-1].kill()
    assert clients[-1].wait() == 0 and dealt == set(faults) and victims
    return victims


def check(runs, victims):
    jobs = {int(job.name): job for job in nbexec.jobs()}
    assert sorted(jobs) == list(range(JOBS)) and len(current_store().ids()) <= JOBS + 10
    ran = collections.Counter(map(int, runs.read_text().split()))
    by_id = {job.id: job for job in jobs.values()}
    for number, job in jobs.items():
        facts = job.as_dict()
        upstream = [by_id[job_id] for job_id in facts["after"]]
        assert ran[number] <= job.attempts <= 1 + number % 3, json.dumps(facts)
        if job.backend == "local":  # no fault but the kill of its own worker costs a job an attempt
            spent = job.attempts - (job.state == "done")
            assert spent <= victims.count(job.id), f"{facts}\n{job._folder.outcome_of(1)}"
        if job.state == "done":
            assert (
                ran[number] and job.result() == (number + 3 * sum(j.result() for j in upstream)) % 1_000_003
            )
        elif facts["cause"] == "upstream":
            assert not ran[number] and any(j.state != "done" for j in upstream), json.dumps(facts)
        elif job.backend == "slurm" and facts["cause"] in ("setup", "cancelled"):
            # A controller that has forgotten its last jobs refuses to launch some, and kills others.
            assert facts["cause"] == "cancelled" or not job._folder.scan().started, json.dumps(facts)
        else:  # only a kill may fail a job, and only one that is out of retries
            kills = ("signal", "lost", "node", "preempted") if job.backend == "slurm" else ("signal", "lost")
            assert facts["cause"] in kills and job._folder.outcome().attempt == 1 + number % 3, json.dumps(
                facts
            )
    assert sum(job.state == "done" for job in jobs.values()) > 0.9 * JOBS


def leftovers(root):
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if root in " ".join(p.info["cmdline"] or ()) and not gone(p)
    ]


@pytest.mark.timeout(240 + JOBS // 4)
@pytest.mark.slurm
def test_soak(tmp_path, small_disk, monkeypatch):
    (runs := tmp_path / "runs").touch()
    with private_slurm() as rig:
        rig.use(monkeypatch)
        check(runs, soak(runs, small_disk, rig))
        until(lambda: not leftovers(str(small_disk)), "every process to exit")


def test_neither_client_nor_supervisor_leaks_a_thread_or_descriptor(backend, store_dir):
    def work(count):
        ex = nbexec.Executor(backend=backend)
        assert ex.sweep(len, [os.urandom(2 << 20) for _ in range(count)]).results(120) == [2 << 20] * count
        for _ in range(count // 2):
            ex.options(hold=True).submit(abs, 1).cancel()
            assert ex.submit(os._exit, 1).wait() == "failed"

    def threads():
        return {t for t in threading.enumerate() if t.name not in ("nbexec-clean-up", "nbexec-warm-up")}

    def descriptors():
        return [process.num_fds() for process in (psutil.Process(), supervisor()) if process]

    work(2)
    threads_before, descriptors_before = threads(), descriptors()
    work(10)
    until(lambda: threads() <= threads_before, "threads to end", 30)
    until(lambda: all(map(operator.le, descriptors(), descriptors_before)), "descriptors to be closed", 30)
    watcher.close(current_store().root)
    until(lambda: not leftovers(str(Path(store_dir).resolve())), "every process to exit")


def test_an_input_larger_than_a_real_disk_is_refused_and_leaves_it_free(small_disk):
    free = shutil.disk_usage(small_disk).free
    with pytest.raises(nbexec.SubmitError, match=r"does not fit in the .* free"):
        nbexec.submit(len, bytes(free + (1 << 20)))
    assert shutil.disk_usage(small_disk).free > 0.99 * free and nbexec.jobs() == []
