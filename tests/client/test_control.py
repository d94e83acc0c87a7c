"""Holds, limits, callbacks, retries and resubmits."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import nbexec
from nbexec.client import callbacks
from nbexec.testing import work
from nbexec.testing.gate import until
from nbexec.worker.process_tree import ProcessTree
from tests.support.disks import size_of
from tests.support.programs import gone


def test_a_queued_job_can_be_held_and_others_pass_it(monkeypatch, gate):
    monkeypatch.setenv("NBEXEC_LOCAL_CPUS", "1")
    busy = [nbexec.submit(gate.block) for _ in range(2)]
    gate.await_entered(2)
    held, other = nbexec.submit(abs, -1), nbexec.submit(abs, -2)
    assert held.state == "queued"
    held.hold()
    with pytest.raises(nbexec.NbexecError, match="not started"):
        busy[0].hold()
    gate.open()
    assert other.result() == 2 and (held.state, held.attempts) == ("held", 0)
    held.release()
    assert held.result() == 1


def test_an_executors_limit_covers_its_derived_executors(backend, tmp_path):
    ex = nbexec.Executor(backend=backend, limit=1)
    jobs = [ex.options(name=f"n{n}").submit(work.alone, tmp_path) for n in range(3)]
    assert jobs[2].state == "waiting"
    assert all(job.result(60) for job in jobs)


def test_cancelling_jobs_that_wait_under_a_limit_stalls_none(backend, gate):
    group = nbexec.Executor(backend=backend, limit=1).sweep(gate.block, range(4))
    gate.await_entered()
    assert group[1].cancel() and group[2].cancel()
    gate.open()
    assert group[3].result(60) == 3


def test_memory_is_watched_and_the_template_is_not_counted(gate, monkeypatch):
    import pandas  # noqa: F401  (makes the template large)

    monkeypatch.setattr("nbexec.supervisor.preload._FORK_SAFE", ("numpy", "pandas"))
    assert nbexec.Executor(mem="30M").submit(lambda: __import__("time").sleep(0.7)).result() is None
    job = nbexec.Executor(mem="100M").submit(lambda: gate.block(b"x" * (300 << 20)))
    with pytest.raises(nbexec.JobFailed, match="over its limit of 100 MiB"):
        job.result(60)
    assert job.as_dict()["cause"] == "memory"


def test_what_a_job_returns_after_its_time_is_up_is_no_result(backend, gate):
    def graceful():
        signal.signal(signal.SIGTERM, lambda *_: gate.open())
        return gate.block("half done")

    with pytest.raises(nbexec.JobTimeout):
        nbexec.Executor(backend=backend, time="3s").submit(graceful).result(60)


def test_cancel_finds_a_daemon_that_lost_its_parent(backend, gate):
    def spawn():
        pid = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
        print(int(pid))
        gate.block()

    job = nbexec.Executor(backend=backend).submit(spawn)
    gate.await_entered()
    daemon = psutil.Process(int(job.stdout))
    assert job.cancel()
    until(lambda: gone(daemon), "the daemon to end")


def test_wait_returns_for_a_state_that_has_passed_or_at_the_timeout():
    job = nbexec.Executor(hold=True).submit(abs, 1)
    assert job.wait("running", timeout=0.01) == "held"
    job.release()
    assert job.wait() == "done" and job.wait(["queued"]) == nbexec.JobState.DONE
    with pytest.raises(ValueError, match="Did you mean 'running'"):
        job.wait("runing")


def test_callbacks_run_in_order_on_one_thread_and_do_no_harm():
    job = nbexec.Executor(hold=True).submit(abs, -1)
    seen, followers = [], []

    def removed(*_):
        seen.append("removed")

    job.add_state_callback(lambda *_: 1 / 0)
    job.add_state_callback(lambda *_: sys.exit(1))
    job.add_state_callback(removed)
    job.add_state_callback(lambda _, state: seen.append((state, threading.current_thread().name)))
    job.remove_state_callback(removed)
    job.add_done_callback(lambda done: followers.append(nbexec.submit(abs, -done.result() - 1).result()))
    job.release()
    assert until(lambda: followers) == [2]
    assert seen == [(state, "nbexec-callbacks") for state in ("queued", "running", "done")]
    job.add_state_callback(lambda _, state: seen.append(state))
    callbacks.drain()
    assert seen[-1] == "done"


def test_a_callback_that_blocks_holds_up_no_result():
    release = threading.Event()
    callbacks.call_soon(release.wait)
    try:
        assert nbexec.submit(abs, -1).result(60) == 1
    finally:
        release.set()


def test_retries_run_out_and_each_attempt_keeps_its_log(backend):
    job = nbexec.Executor(backend=backend, retries=1).submit(work.die_until, 3)
    with pytest.raises(nbexec.JobFailed, match=r"after 2 attempts.*SIGKILL"):
        job.result(60)
    assert [(job.folder / f"{n}.stdout").read_text() for n in (1, 2)] == ["step 1\n", "step 2\n"]
    again = job.resubmit(mem="1G")
    assert again.result(60) == 3 and again.attempts == 1
    assert again.id != job.id and again.as_dict()["resources"]["mem"] == 1 << 30


def test_a_checkpoint_keeps_arrays_and_classes_and_replaces_the_last(store_dir):
    import numpy as np

    class State:
        def __init__(self, step):
            self.step, self.weights, self.history = step, np.full(1 << 18, step), list(range(50_000))

    def train():
        if (state := nbexec.restore()) is None:
            for step in range(3):
                nbexec.checkpoint(State(step))
            os.kill(os.getpid(), signal.SIGKILL)
        state.weights += 1
        return type(state) is State, int(state.weights.sum()), len(state.history)

    assert nbexec.Executor(retries=1).submit(train).result(60) == (True, 3 << 18, 50_000)
    assert size_of(store_dir) < 2 * (8 << 18)


def test_resubmit_keeps_inputs_and_environment_and_may_move():
    data = [1]
    job = nbexec.Executor(env={"A": "1"}).submit(lambda: (sum(data), os.getenv("A"), os.getenv("B")))
    data.append(5)
    assert job.result() == (1, "1", None)
    moved = job.resubmit(backend="minimal", env={"B": "2"})
    assert (moved.result(60), moved.backend) == ((1, "1", "2"), "minimal")


def test_progress_in_a_tight_loop_ends_on_its_last_value(gate):
    def count():
        for n in range(100_000):
            nbexec.progress(n + 1, 100_000)
        gate.block()

    job = nbexec.submit(count)
    until(lambda: job.progress == (100_000, 100_000), "the last value")


def test_a_dead_leaders_tree_includes_what_its_orphans_started_since_the_last_look():
    inner = "echo ready; read go; setsid sleep 600 & echo $!; wait"
    command = ["sh", "-c", f"setsid sh -c '{inner}'; true"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as leader:
        assert leader.stdout.readline() == "ready\n"
        tree = ProcessTree(leader.pid)
        tree.members()
        print("go", file=leader.stdin, flush=True)
        late = psutil.Process(int(leader.stdout.readline()))
        leader.kill()
        leader.wait()
        tree.send(signal.SIGKILL, search=False)
        until(lambda: gone(late), "the late process to end", 30)
