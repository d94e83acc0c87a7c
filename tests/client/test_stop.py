"""Stop and the time limit, for functions and programs."""

import concurrent.futures
import os
import signal
import sys
import time

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from nbexec.worker.time_limit import Allocation, TimeLimit

pytestmark = pytest.mark.usefixtures("store_dir")


def test_a_stop_that_lands_in_a_destructor_is_not_lost(gate):
    class Slow:
        def __del__(self):
            gate.block()

    def work():
        Slow()
        time.sleep(600)

    job = nbexec.submit(work)
    gate.await_entered()
    job.stop()
    assert job.wait(timeout=SOON) == "cancelled"


def test_a_failure_before_a_dropped_interrupt_has_come_again_is_the_stops(gate):
    """A DataLoader fails in this way, since its workers have had the interrupt too."""

    class Slow:
        def __del__(self):
            gate.block()

    def work():
        Slow()
        raise RuntimeError("a worker has exited")

    job = nbexec.submit(work)
    gate.await_entered()
    job.stop()
    assert job.wait(timeout=SOON) == "cancelled"


def test_each_stop_raises_once_and_a_function_may_return_what_it_has(gate):
    def stubborn():
        for caught in range(2):
            try:
                print(caught)
                gate.block()
            except KeyboardInterrupt:
                continue
        return "what it had"

    job = nbexec.submit(stubborn)
    for count in (1, 2):
        gate.await_entered(count)
        nbexec.client.control.request_stop([job._handle])
    assert (job.result(SOON), job.stdout) == ("what it had", "0\n1\n")


def test_a_library_that_answers_with_exit_counts_as_stopped_and_a_bug_in_clean_up_does_not(gate):
    def answer(error):
        try:
            gate.block()
        except KeyboardInterrupt:
            raise error  # noqa: B904

    for count, (error, state) in enumerate([(SystemExit(1), "cancelled"), (KeyError("bug"), "failed")], 1):
        job = nbexec.submit(answer, error)
        gate.await_entered(count)
        job.stop()
        assert job.wait(timeout=SOON) == state


def test_a_stop_never_spoils_loading_or_saving(gate):
    class Slow:
        def __reduce__(self):
            return (gate.block, (5,)) if self.at_load else (int, (gate.block(6),))

    def make():
        slow = Slow()
        slow.at_load = False
        return slow

    argument = Slow()
    argument.at_load = True
    for count, (call, state) in enumerate([((print, argument), "cancelled"), ((make,), "done")], 1):
        (gate.folder / "open").unlink(missing_ok=True)
        job = nbexec.submit(*call)
        gate.await_entered(count)
        nbexec.client.control.request_stop([job._handle])
        until((job.folder / "1.interrupt.json").exists)
        gate.open()
        assert (job.wait(timeout=SOON), job.stdout) == (state, "")
    assert job.result() == 6


def test_a_stop_ends_a_whole_batch_and_reaches_child_processes(gate):
    results = nbexec.Executor().map(gate.block, range(4), chunksize=4)
    waiter = nbexec.submit(os.system, "echo in; sleep 600")
    gate.await_entered()
    until(lambda: waiter.stdout)
    for job in nbexec.jobs():
        job.stop()
    with pytest.raises(concurrent.futures.CancelledError, match="stopped"):
        next(results)
    assert len(gate.entered) == 1 and waiter.wait(timeout=SOON).final


@pytest.mark.parametrize(("answer", "state"), [("raise", "cancelled"), ("print('saved')", "done")])
def test_a_program_decides_for_itself(answer, state):
    code = f"import time\ntry: print('in', flush=True); time.sleep(600)\nexcept KeyboardInterrupt: {answer}"
    job = nbexec.Executor().command([sys.executable, "-c", code])
    until(lambda: job.stdout)
    with pytest.raises(nbexec.NbexecError, match="not Python code"):
        job.stack()
    job.stop()
    assert job.wait(timeout=SOON) == state


def test_a_job_that_has_not_started_is_cancelled_and_cannot_be_looked_into():
    job = nbexec.Executor(hold=True).submit(print)
    with pytest.raises(nbexec.NbexecError, match="is held, and has not started"):
        job.peek("1")
    assert job.stop() and (job.state, job.attempts) == ("cancelled", 0)


def test_a_job_that_ignores_its_time_limit_is_killed():
    def deaf():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        time.sleep(600)

    with pytest.raises(nbexec.JobTimeout):
        nbexec.Executor(time="1s").submit(deaf).result(SOON)


@pytest.mark.parametrize(
    ("limit", "whole", "interrupted_at"),
    [(7200, 7200, 7140), (420, 480, 420), (60, 60, 54), (None, 3600, 3540), (7200, 600, 540)],
)
def test_with_no_room_the_interrupt_comes_early(limit, whole, interrupted_at):
    asked = []

    def allocation():
        asked.append(now)
        return Allocation(whole - now, whole)

    clock = TimeLimit(limit, allocation)
    for now in range(whole):
        if clock.is_up(now):
            break
    assert now == interrupted_at and now + clock.room < whole and len(asked) <= 2
