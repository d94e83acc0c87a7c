"""What can go wrong between a submit and its result, and the one true state that each case ends in."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

import psutil
import pytest

import nbexec
from nbexec.backends import Capability, QueueFull, Status
from nbexec.client import control, registry
from nbexec.client.watcher import watcher
from nbexec.states import Cause
from nbexec.store import Outcome, current_store, files
from nbexec.system import processes
from nbexec.testing import work
from nbexec.testing.gate import until
from tests.support.minimal import Minimal
from tests.support.programs import cli, gone, kill, outcome_on_disk, script, supervisor


def faulty(**methods):
    """An executor on the minimal backend with some of its methods replaced."""
    registry.register("faulty", type("Faulty", (Minimal,), methods))
    return nbexec.Executor(backend="faulty")


def explode(how):
    if how == "raises":
        raise OSError("boom")
    raise SystemExit(4)


class BadPickle:
    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        explode(self.how)


class BadLoad(BadPickle):
    def __reduce__(self):
        return explode, (self.how,)


@pytest.mark.parametrize("how", ["raises", "exits"])
class TestValuesThatMisbehave:
    def test_an_input_while_it_is_pickled(self, how):
        with pytest.raises(nbexec.SubmitError, match="culprit"):
            nbexec.submit(lambda culprit: None, BadPickle(how))
        assert nbexec.jobs() == []

    def test_an_input_while_it_is_loaded(self, how):
        job = nbexec.submit(id, BadLoad(how))
        assert job.wait() == "failed" and isinstance(job.exception(), Exception)

    def test_a_result_while_it_is_pickled(self, how):
        job = nbexec.submit(BadPickle, how)
        assert job.wait() == "failed" and isinstance(job.exception(), Exception)

    def test_a_result_while_it_is_loaded(self, how):
        job = nbexec.submit(BadLoad, how)
        assert job.wait() == "done"
        with pytest.raises(nbexec.JobFailed, match="kept"):
            job.result()
        assert not job._folder.delivered and nbexec.submit(abs, -1).result() == 1


def test_an_exception_that_cannot_travel_arrives_as_text():
    class Stubborn(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.lock = threading.Lock()

    def fail():
        raise Stubborn("this", "that")

    job = nbexec.submit(fail)
    error = job.exception()
    assert "Stubborn" in repr(error) and "this and that" in str(error)
    assert 'raise Stubborn("this", "that")' in cli("show", job.id).stdout


@pytest.mark.parametrize("code", [0, 3])
def test_sys_exit_is_no_success(code, backend):
    job = nbexec.Executor(backend=backend).submit(sys.exit, code)
    with pytest.raises(nbexec.JobFailed):
        job.result(60)
    assert job.exit_code == code


def test_another_minor_version_is_named_with_ours(tmp_path):
    pretender = tmp_path / "python"  # runs our own boot file, under another version's number
    run = "import sys, runpy; sys.version_info = (3, 99, 0); sys.argv.pop(0); "
    run += "runpy.run_path(sys.argv[0], run_name='__main__')"
    pretender.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{run}" "$@"\n')
    pretender.chmod(0o700)
    with pytest.raises(nbexec.JobFailed, match=rf"Python 3\.99\.0.*Python 3\.{sys.version_info.minor}\."):
        nbexec.Executor(python=pretender).submit(abs, 1).result(60)


def test_a_python_without_our_dependencies_says_which(tmp_path, backend):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with pytest.raises(nbexec.JobFailed, match=r"bare/bin/python.*No module named.*Install nbexec"):
        nbexec.Executor(backend=backend, python=tmp_path / "bare/bin/python").submit(abs, 1).result(60)


def test_a_working_folder_that_vanished_fails_the_job(tmp_path):
    (tmp_path / "here").mkdir()
    job = nbexec.Executor(workdir=tmp_path / "here", hold=True).submit(os.getcwd)
    (tmp_path / "here").rmdir()
    job.release()
    with pytest.raises(nbexec.JobFailed, match="working folder"):
        job.result()


class TestDeaths:
    def test_jobs_outlive_the_supervisor_and_run_once(self, gate, monkeypatch):
        monkeypatch.setenv("NBEXEC_LOCAL_CPUS", "1")
        group = nbexec.Executor().sweep(gate.block, range(4))
        gate.await_entered(2)
        kill(old := supervisor())
        until(lambda: supervisor() not in (None, old), "a new supervisor")
        assert group[0].cancel()
        gate.await_entered(3)
        gate.open()
        assert [job.result(60) for job in group[1:]] == [1, 2, 3] and len(gate.entered) == 4

    def test_a_job_outlives_its_template(self, gate):
        job = nbexec.submit(gate.block, 1)
        kill(psutil.Process(gate.await_entered()[0]).parent())
        assert nbexec.submit(abs, -2).result(60) == 2
        gate.open()
        assert job.result(60) == 1

    def test_after_a_reboot_a_job_is_lost_and_the_queue_goes_on(self, gate):
        first, second = script(f"""
            import pathlib
            from nbexec.testing.gate import Gate
            gate = Gate(pathlib.Path({str(gate.folder)!r}))
            print(*(job.id for job in nbexec.Executor(limit=1).sweep(gate.block, [0, 1])))
        """).split()
        worker = psutil.Process(gate.await_entered()[0])
        kill(supervisor())
        kill(worker)
        gate.open()
        assert json.loads(cli("ls", "--json").stdout)[0]["cause"] == "lost"
        with pytest.raises(nbexec.JobLost):
            nbexec.get_job(first).result()
        assert outcome_on_disk(second).state == "done"

    @pytest.mark.parametrize("differs", [{"birth": 1}, {"host": "another-host"}], ids=["birth", "host"])
    def test_a_reused_process_id_is_never_signalled(self, differs):
        job = nbexec.Executor(hold=True).submit(abs, 1)
        with subprocess.Popen(["sleep", "600"], start_new_session=True) as bystander:
            start = {**processes.identity(bystander.pid), **differs, "time": 1.0}
            kill(supervisor())
            files.publish(job._folder.file("start.json", 1), [files.encode(start)])
            job._folder.set_held(False)
            job.cancel()
            assert job.done() and bystander.poll() is None
            bystander.kill()

    def test_a_worker_killed_with_its_watcher_is_noticed(self, gate):
        job = nbexec.Executor(backend="minimal").submit(gate.block)
        worker = psutil.Process(gate.await_entered()[0])
        os.kill(int(job.native_id), signal.SIGKILL)
        with pytest.raises(nbexec.JobFailed, match="SIGKILL"):
            job.result(60)
        until(lambda: gone(worker), "the job's own process to end")

    def test_a_submitter_that_died_after_the_backend_accepted(self, gate, store_dir):
        code = f"""
            import os, pathlib, sys
            sys.path[:0] = {sys.path!r}
            from nbexec.client import registry
            from nbexec.testing.gate import Gate
            from tests.support.minimal import Minimal
            class Dying(Minimal):
                def submit(self, spec):
                    print(super().submit(spec), flush=True)
                    os._exit(0)
            registry.register("faulty", Dying)
            gate = Gate(pathlib.Path({str(gate.folder)!r}))
            nbexec.Executor(backend="faulty", name="orphan").submit(gate.block, 7)
        """
        native_id, submits = script(code), []
        faulty(
            submit=lambda self, spec: submits.append(spec),
            find=lambda self, job_id: native_id,
            poll=lambda self, ids: dict.fromkeys(ids, Status("running")),
        )
        job = nbexec.get_job("orphan")
        until(lambda: job.native_id == native_id, "the job to be found")
        gate.open()
        assert (job.result(60), submits, len(gate.entered)) == (7, [], 1)


class TestBackendsThatMisbehave:
    def test_a_refusal_leaves_nothing(self):
        offered = []

        def refuse(self, spec):
            offered.append(spec)
            raise nbexec.SubmitError("invalid partition")

        with pytest.raises(nbexec.SubmitError, match="invalid partition"):
            faulty(submit=refuse).sweep(abs, range(3))
        watcher.settle(10)
        assert len(offered) == 1
        assert current_store().ids() == [] and not [
            j for j in watcher.tracked.values() if not j.folder.exists()
        ]

    def test_a_later_refusal_fails_that_job(self):
        job = faulty(submit=lambda self, spec: 1 / 0).options(hold=True).submit(abs, 1)
        job.release()
        with pytest.raises(nbexec.JobFailed, match="refused it: ZeroDivisionError"):
            job.result(60)

    def test_a_full_queue_is_fed_later(self):
        answers = iter([QueueFull("full")])

        def submit(self, spec):
            for error in answers:
                raise error
            return Minimal.submit(self, spec)

        assert faulty(submit=submit).sweep(abs, [-1, -2]).results(60) == [1, 2]

    def test_a_poll_that_fails_or_hangs_fails_no_job(self, gate):
        calls, stuck = itertools.count(), threading.Event()

        def poll(self, ids):
            if next(calls) == 0:
                raise TimeoutError("controller is down")
            stuck.wait()
            return {}

        job = faulty(poll=poll).submit(gate.block, 1)
        until(lambda: "controller is down" in job.reason, "the state to be marked stale")
        gate.open()
        assert job.result(60) == 1
        stuck.set()

    def test_a_poll_that_keeps_failing_is_tried_less_and_less_often(self):
        times = []
        ex = faulty(
            poll_interval=0.05, submit=lambda *_: "1", poll=lambda *_: times.append(monotonic()) or 1 / 0
        )
        job = ex.submit(abs, 1)
        until(lambda: len(times) > 3, "four polls")
        assert all(times[n] - times[n - 1] >= 0.05 * 2**n for n in range(1, 4))
        assert job.state == "queued" and "stale" in job.reason

    def test_an_unknown_word_keeps_the_state_and_one_query_serves_all(self, gate):
        asked = []
        ex = faulty(
            submit=lambda self, spec: spec.id,
            poll=lambda self, ids: asked.append(len(ids)) or dict.fromkeys(ids, Status(None, "FROBNICATING")),
        )
        group = ex.sweep(abs, range(1000))
        until(lambda: asked.count(1000) >= 2 and group[-1].reason == "FROBNICATING", "two whole polls")
        assert group.counts() == {"queued": 1000}

    def test_a_job_that_can_never_start_says_so_to_whoever_waits(self):
        stuck = Status("queued", "PartitionTimeLimit", stuck=True)
        job = faulty(submit=lambda self, spec: "1", poll=lambda self, ids: {"1": stuck}).submit(abs, 1)
        until(lambda: "never start" in job.reason, "the reason")
        with pytest.warns(UserWarning, match="PartitionTimeLimit"):
            job.wait(timeout=1)

    def test_files_that_come_late_win_in_the_grace_period(self):
        specs = []
        ex = faulty(
            submit=lambda self, spec: specs.append(spec) or "1", poll=lambda self, ids: {"1": Status("done")}
        )
        job = ex.submit(abs, -1)
        until(lambda: job.reason.startswith("finishing"), "the grace period")
        subprocess.run(specs[0].argv, check=True)
        assert job.result(60) == 1

    def test_a_result_that_comes_after_the_grace_period_can_be_recovered(self, gate):
        nbexec.configure(grace="0.1s")
        job = nbexec.Executor(backend="minimal").submit(gate.block, 5)
        gate.await_entered()
        job._folder.conclude(1, Outcome.stopped(Cause.LOST, "given up"))
        with pytest.raises(nbexec.JobLost):
            job.result(60)
        gate.open()
        until(job._folder.late_outcome, "the late result")
        assert (job.state, job.resubmit().result(60), len(gate.entered)) == ("failed", 5, 1)

    def test_a_job_that_vanishes_is_lost(self):
        nbexec.configure(grace="0.1s")
        with pytest.raises(nbexec.JobLost):
            faulty(submit=lambda self, spec: "1", poll=lambda self, ids: {}).submit(abs, 1).result(60)

    def test_a_late_result_of_an_older_attempt_cannot_win(self, gate):
        def first_is_slow():
            if nbexec.restore():
                return "second"
            nbexec.checkpoint(True)
            return gate.block("first")

        job = nbexec.Executor(backend="minimal", retries=1).submit(first_is_slow)
        stale = psutil.Process(gate.await_entered()[0])
        job._folder.conclude(1, Outcome.stopped(Cause.PREEMPTED, "evicted"))
        job.wait(timeout=60)
        gate.open()
        until(lambda: gone(stale), "the older attempt to finish")
        assert (job.result(), job.attempts) == ("second", 2)
        assert script(f"print(nbexec.get_job({job.id!r}).result())") == "second"

    def test_a_command_line_that_is_started_twice_runs_once(self, gate):
        def twice(self, spec):
            Minimal.submit(self, spec)
            return Minimal.submit(self, spec)

        job = faulty(submit=twice, poll=lambda self, ids: dict.fromkeys(ids, Status("running"))).submit(
            gate.block, 1
        )
        gate.await_entered()
        processes_ = job._handle.driver.backend.processes.values()
        until(
            lambda: any(process.poll() is not None for process in processes_), "the second start to give way"
        )
        gate.open()
        assert (job.result(60), len(gate.entered)) == (1, 1)

    def test_a_job_queued_on_a_backend_with_no_hold_can_still_be_held(self):
        specs = []
        ex = faulty(
            submit=lambda self, spec: specs.append(spec) or str(len(specs)),
            poll=lambda self, ids: dict.fromkeys(ids, Status("queued")),
        )
        job = ex.submit(abs, -1)
        job.hold()
        subprocess.run(specs[0].argv)
        assert (job.state, job.attempts) == ("held", 0)
        job.release()
        subprocess.run(until(lambda: specs[1:], "a second launch")[0].argv, check=True)
        assert job.result(60) == 1

    def test_arrays_are_split_as_the_backend_says(self):
        sizes = []

        def submit_array(self, specs, limit):
            sizes.append(len(specs))
            return [self.submit(spec) for spec in specs[:2]]

        ex = faulty(capabilities=frozenset({Capability.ARRAYS}), submit_array=submit_array)
        assert ex.sweep(abs, range(5)).results(60) == [0, 1, 2, 3, 4] and sizes == [5, 3]


class TestTheDisk:
    @pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT], ids=errno.errorcode.get)
    def test_a_full_disk_at_each_write_of_a_submit(self, monkeypatch, store_dir, code):
        nbexec.submit(abs, 1).result()
        real, mine = files.write_all, threading.current_thread()
        for failing in itertools.count():
            writes = itertools.count()

            def write_all(fd, chunk, writes=writes, failing=failing):
                if threading.current_thread() is mine and next(writes) == failing:
                    real(fd, bytes(chunk)[:3])
                    raise OSError(code, os.strerror(code))
                real(fd, chunk)

            with monkeypatch.context() as patch:
                patch.setattr(files, "write_all", write_all)
                try:
                    job = nbexec.submit(len, os.urandom(2 << 20))
                    break
                except nbexec.SubmitError as error:
                    assert os.strerror(code) in str(error) and "nbexec gc" in str(error)
            assert len(current_store().ids()) == 1 and not list(store_dir.rglob("*.tmp"))
            assert not list(store_dir.glob("blobs/*-20?????"))
        assert failing >= 3 and job.result() == 2 << 20

    def test_a_cancel_on_a_full_disk_says_so_and_works_once_there_is_room(self, monkeypatch, gate):
        job = nbexec.submit(gate.block)
        gate.await_entered()

        def write_new(path, chunks):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(files, "write_new", write_new)
            with pytest.raises(nbexec.NbexecError, match=r"No space left.*nbexec gc"):
                job.cancel()
        assert not job.done() and job.cancel() and job.state == "cancelled"

    def test_a_result_that_cannot_be_stored_is_a_failure_that_says_so(self):
        def too_large():
            import resource

            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
            return os.urandom(2 << 20)

        job = nbexec.submit(too_large)
        assert job.wait() == "failed" and "too large" in job.reason

    def test_an_input_larger_than_the_free_disk_is_refused_at_once(self, monkeypatch):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 1 << 20))
        with pytest.raises(nbexec.SubmitError, match="does not fit"):
            nbexec.submit(len, bytearray(64 << 20))

    @pytest.mark.parametrize("name", ["job.json", "1.outcome.json", "1.result"])
    @pytest.mark.parametrize("damage", [b"", b'{"format": 1, "sta', b"[]", b"\xff\xfe"])
    def test_a_damaged_job_harms_no_other(self, name, damage, recwarn):
        damaged, whole = script(
            "[print(j.id) for j in nbexec.Executor().sweep(abs, [-1, -2]) if j.wait()]"
        ).split()
        Path(current_store().folder(damaged).file(name)).write_bytes(damage)
        assert whole in [job.as_dict()["id"] for job in nbexec.jobs()] and nbexec.get_job(whole).result() == 2
        with pytest.raises(nbexec.NbexecError, match="damaged"):
            nbexec.get_job(damaged).result()

    def test_deleting_the_store_ends_its_jobs_and_the_next_submit_makes_another(self, gate, store_dir):
        job = nbexec.submit(gate.block)
        worker = psutil.Process(gate.await_entered()[0])
        shutil.rmtree(store_dir)
        with pytest.raises(nbexec.JobLost, match="deleted"):
            job.result(60)
        assert nbexec.submit(abs, -1).result(60) == 1
        until(lambda: gone(worker), "the old job to end")


def test_cancel_racing_with_the_start_and_the_end_gives_one_outcome(backend):
    ex = nbexec.Executor(backend=backend)
    for n in range(40 if backend == "local" else 4):
        job = ex.submit(abs, -n)
        job.wait(timeout=n / 4000)
        cancelled = job.cancel()
        assert cancelled == job.cancel() == (current_store().folder(job.id).outcome().state == "cancelled")
        assert cancelled or job.result() == n


def test_a_job_is_cancelling_until_its_process_has_ended(gate):
    job = nbexec.submit(work.resist, gate)
    workers = list(map(psutil.Process, gate.await_entered(2)))
    (worker,) = (process for process in workers if process.parent() not in workers)
    (template := worker.parent()).suspend()
    (paused := supervisor()).suspend()  # so that nobody can end it yet
    try:
        control.request_cancel([job._handle])
        until(lambda: job.reason == "cancelling", "the reason")
        assert job.state == "running" and not job.cancelled()
    finally:
        paused.resume(), template.resume()
    assert job.wait(timeout=60) == "cancelled" and gone(worker)


def test_many_threads_and_two_processes_share_a_store():
    code = "from nbexec import *; print(sum(Executor().sweep(abs, range(60)).results()), len(jobs()) >= 60)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as other:
        with ThreadPoolExecutor(8) as threads:
            values = list(
                threads.map(lambda n: nbexec.submit(abs, nbexec.submit(int, -n)).result(120), range(40))
            )
        assert (values, other.stdout.read()) == (list(range(40)), "1770 True\n")
    assert [job.state for job in nbexec.jobs()] == ["done"] * 140


def test_an_awkward_folder(tmp_path, monkeypatch, backend):
    folder = tmp_path / ('run 2 (lr="5%j") é $(x) \' \\ \n' + "long" * 30)
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NBEXEC_HOME", str(folder / ".nbexec"))
    job = nbexec.Executor(backend=backend).submit(work.surroundings)
    assert job.result(60) == (str(folder),) and os.listdir(folder) == [".nbexec"]
    watcher.close(current_store().root)
