"""Tests what every backend must do, whether by itself or through the core."""

from __future__ import annotations

import concurrent.futures
import functools
import json
import operator
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest

import nbexec
from nbexec.backends import Backend
from nbexec.client import control, registry
from nbexec.client.handle import handle_of
from nbexec.store import requests
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import Gate, until

AWKWARD = "a b 'q' \"d\" %j $(x) `y` \\ é,;"


class BackendSuite:
    """Subclass it as `TestMine`. Set `backend` to your class, or override the `options` fixture."""

    backend: type[Backend] | None = None

    @pytest.fixture
    def options(self) -> dict[str, Any]:
        """Return the keywords for `nbexec.Executor`."""
        assert self.backend, "Set `backend` to a Backend subclass, or override the `options` fixture."
        name = f"tested-{self.backend.__name__.lower()}"
        registry.register(name, self.backend)
        return {"backend": name}

    @pytest.fixture
    def scratch(self, tmp_path: Path) -> Path:
        """Return an empty folder that both the test and its jobs can write."""
        return tmp_path

    @pytest.fixture
    def home(self, scratch: Path) -> Path:
        """Return the store's folder."""
        return scratch / "store"

    @pytest.fixture(autouse=True)
    def _isolated(self, home: Path, scratch: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("NBEXEC_HOME", str(home))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(scratch / "config"))
        monkeypatch.chdir(scratch)

    @pytest.fixture
    def gate(self, scratch: Path) -> Iterator[Gate]:
        gate = Gate(_open_folder(scratch / "gate"))
        yield gate
        gate.open()

    @pytest.fixture
    def ex(self, _isolated: None, options: dict[str, Any]) -> Iterator[nbexec.Executor]:
        executor = nbexec.Executor(**options)
        yield executor
        executor.shutdown(cancel_futures=True)

    def is_running(self, job: nbexec.Job, pid: int) -> bool:
        """Tell whether a job's process is alive. Override it where jobs run on other machines."""
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def test_value_output_states_and_record(self, ex: nbexec.Executor, gate: Gate) -> None:
        job = ex.options(name="chatter", hold=True).submit(work.chatter, gate)
        seen: list[str] = []
        job.add_state_callback(lambda _, state: seen.append(state))
        job.release()
        assert job.wait("running", SOON) == "running"
        until(lambda: job.stdout == "out\nshell\n" and job.progress == (1, 4), "live output")
        gate.open()
        assert job.result(SOON) == "said"
        until(lambda: "done" in seen, "the last callback")
        assert seen[-3:] == ["queued", "running", "done"]
        assert job.stderr.endswith("err\n")
        facts = json.loads(json.dumps(job.as_dict()))
        ending = [facts[key] for key in ("state", "exit_code", "attempts", "progress")]
        assert ending == ["done", 0, 1, [4, 4]]
        assert facts["host"] and facts["peak_memory"] > 1 << 20 and facts["started"] < facts["ended"]
        assert job.native_id and nbexec.get_job(job.native_id) is nbexec.get_job("chatter") is job

    def test_exception_keeps_its_type_and_source(self, ex: nbexec.Executor) -> None:
        job = ex.submit(statistics.mean, [])
        with pytest.raises(statistics.StatisticsError) as caught:
            job.result(SOON)
        assert "raise StatisticsError(" in str(caught.getrepr())
        assert (job.state, job.attempts) == ("failed", 1)

    def test_sudden_death_is_a_failure_with_its_output(self, ex: nbexec.Executor) -> None:
        jobs = {"SIGSEGV": ex.submit(work.crash, "segfault"), "code 0": ex.submit(work.crash, "exit")}
        for said, job in jobs.items():
            with pytest.raises(nbexec.JobFailed, match=said):
                job.result(SOON)
            assert job.stdout == "before\n"

    def test_large_value_goes_there_and_back(self, ex: nbexec.Executor) -> None:
        value = bytearray(range(256)) * 20_000
        assert ex.submit(operator.add, value, b"!").result(SOON) == value + b"!"

    def test_cancel_ends_the_process_tree_and_what_waits(self, ex: nbexec.Executor, gate: Gate) -> None:
        job = ex.submit(work.resist, gate)
        follower = ex.submit(repr, job)
        pids = gate.await_entered(2)
        job.wait("running", SOON)
        assert job.cancel() and job.cancelled() and job.cancel()
        until(lambda: not any(self.is_running(job, pid) for pid in pids), "its processes to end")
        with pytest.raises(concurrent.futures.CancelledError):
            follower.result(SOON)
        assert job.id in follower.reason

    def test_a_held_job_waits_and_a_cancelled_one_never_runs(self, ex: nbexec.Executor, gate: Gate) -> None:
        held, dropped = (ex.options(hold=True).submit(gate.block, n) for n in (1, 2))
        assert ex.submit(abs, -1).result(SOON) == 1
        assert (held.state, dropped.state, gate.entered) == ("held", "held", [])
        assert dropped.cancel()
        gate.open()
        held.release()
        assert held.result(SOON) == 1
        assert (len(gate.entered), dropped.attempts) == (1, 0)

    def test_results_flow_down_a_chain_that_can_be_held(self, ex: nbexec.Executor, gate: Gate) -> None:
        first = ex.submit(gate.block, 2)
        second = ex.submit(sum, [first, first, 1])
        assert second.state == "waiting" and first.id in second.reason
        second.hold()
        gate.open()
        assert first.result(SOON) == 2
        assert second.state == "held"
        second.release()
        assert second.result(SOON) == 5

    def test_a_failure_cancels_the_rest_of_its_chain(self, ex: nbexec.Executor, gate: Gate) -> None:
        bad = ex.options(name="culprit", hold=True).submit(work.invert, 0)
        middle = ex.submit(gate.block, bad)
        last = ex.options(after=[middle]).submit(gate.block)
        bad.release()
        assert (last.wait(timeout=SOON), middle.wait(timeout=SOON)) == ("cancelled", "cancelled")
        assert "culprit" in middle.reason and "culprit" in last.reason
        late = ex.submit(gate.block, bad)
        assert late.wait(timeout=SOON) == "cancelled" and not gate.entered

    def test_a_waived_job_neither_holds_up_nor_cancels(self, ex: nbexec.Executor) -> None:
        first = ex.options(hold=True).submit(work.invert, 0)
        free, held = (ex.options(after=[first], hold=hold).submit(abs, -1) for hold in (False, True))
        last = ex.submit(operator.neg, free)
        for job in (free, held):
            control.waive(handle_of(job), [first.id])
        assert (last.result(SOON), first.state) == (-1, "held")
        first.release()
        assert first.wait(timeout=SOON) == "failed"
        held.release()
        assert held.result(SOON) == 1 and handle_of(held).folder.waived() == {first.id}

    def test_one_bad_item_spoils_no_other_and_can_be_retried(self, ex: nbexec.Executor) -> None:
        group = ex.sweep(functools.partial(work.fail_without, "MENDED"), range(3))
        assert group.wait(SOON)
        assert group.counts() == {"done": 2, "failed": 1}
        group.retry_failed(env={"MENDED": "1"})
        assert group.results(SOON) == [0, 10, 20]

    def test_limit(self, ex: nbexec.Executor, scratch: Path) -> None:
        room = _open_folder(scratch / "room")
        assert ex.options(limit=1).sweep(work.alone, [room] * 3).results(SOON) == [True] * 3

    def test_map(self, ex: nbexec.Executor) -> None:
        assert list(ex.map(operator.neg, range(50), chunksize=25, timeout=SOON)) == [-n for n in range(50)]

    def test_command(self, ex: nbexec.Executor) -> None:
        good, bad = ex.command(["printf", "%s", AWKWARD]), ex.command(["sh", "-c", "echo why >&2; exit 3"])
        assert good.result(SOON).stdout == AWKWARD
        with pytest.raises(subprocess.CalledProcessError) as caught:
            bad.result(SOON)
        assert (caught.value.returncode, caught.value.stderr, bad.exit_code) == (3, "why\n", 3)

    def test_surroundings_arrive_as_typed(
        self, ex: nbexec.Executor, scratch: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        for name in "ABC":
            monkeypatch.setenv(f"SUITE_{name}", "kernel")
        folder = _open_folder(scratch / AWKWARD)
        setup, env = "export SUITE_B=setup SUITE_C=setup", {"SUITE_C": AWKWARD + "\nline"}
        job = ex.options(name=AWKWARD, workdir=folder, setup=setup, env=env, cpus=1).submit(
            work.surroundings, "SUITE_A", "SUITE_B", "SUITE_C", "OMP_NUM_THREADS"
        )
        assert job.result(SOON) == (str(folder.resolve()), "kernel", "setup", env["SUITE_C"], "1")
        assert job.name == AWKWARD

    def test_a_failing_setup_says_why(self, ex: nbexec.Executor) -> None:
        with pytest.raises(nbexec.JobFailed, match="no such module"):
            ex.options(setup="echo no such module >&2; false").submit(abs, 1).result(SOON)

    def test_time_limit(self, ex: nbexec.Executor, gate: Gate) -> None:
        with pytest.raises(nbexec.JobTimeout, match="time limit"):
            ex.options(time="2s").submit(gate.block).result(SOON)

    def test_peek_stack_and_stop(self, ex: nbexec.Executor, gate: Gate) -> None:
        job = ex.options(retries=1).submit(work.count_and_clean_up, gate)
        follower = ex.submit(repr, job)
        gate.await_entered()
        job.wait("running", SOON)
        if requests.is_reachable(handle_of(job).folder, 1) is False:  # its node has a copy of the job
            for request in (job.stop, job.stack, lambda: job.peek("steps")):
                with pytest.raises(nbexec.NbexecError, match="can only be cancelled"):
                    request()
            return
        assert job.peek("steps[-2:]", SOON) == [1, 2]
        with pytest.raises(IndexError):
            job.peek("steps[9]", SOON)
        assert "in count_and_clean_up\n    gate.block()" in job.stack()
        job.stop()
        assert (job.wait(timeout=SOON), job.attempts, job.stdout) == ("cancelled", 1, "cleaned up\n")
        assert follower.wait(timeout=SOON) == "cancelled" and "was stopped" in follower.reason

    def test_retries_and_steps_go_on_from_the_checkpoint(self, ex: nbexec.Executor) -> None:
        killed = ex.options(retries=1).submit(work.die_until, 2)
        slow = ex.options(time="4s,5s,6s").submit(work.outstay_once)
        raised = ex.options(retries=1).submit(work.invert, 0)
        assert (killed.result(SOON), killed.attempts, killed.stdout) == (2, 2, "step 2\n")
        assert slow.result(SOON) == "resumed" and slow.as_dict()["resources"]["time"] > 4
        assert isinstance(raised.exception(SOON), ZeroDivisionError) and raised.attempts == 1

    def test_another_process_collects_the_result(self, ex: nbexec.Executor, gate: Gate) -> None:
        job = ex.options(name="found-again").submit(gate.block, 42)
        job.wait("running", SOON)
        code = "import nbexec; job = nbexec.get_job('found-again'); print(job.state); print(job.result(120))"
        with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE, text=True) as other:
            assert other.stdout and other.stdout.readline() == "running\n"
            gate.open()
            assert other.stdout.read() == "42\n"
        assert (job.result(SOON), len(gate.entered)) == (42, 1)


def _open_folder(path: Path) -> Path:
    """Make a folder that anyone may write in, since jobs may run as another user."""
    path.mkdir(exist_ok=True)
    path.chmod(0o777)
    return path
