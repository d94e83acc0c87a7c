"""Executor and Job keep the standard library's contracts."""

import asyncio
import concurrent.futures as cf
import gc
import itertools
import os
import random
import subprocess
import sys
import threading
import weakref

import pytest

import nbexec
from nbexec.testing.gate import until
from tests.support.programs import script


def test_import_is_light():
    heavy = ("ipywidgets", "IPython", "cloudpickle", "numpy", "psutil")
    assert script(f"import sys; print([m for m in {heavy} if m in sys.modules])") == "[]"


def test_a_plain_script_needs_no_guard_and_keeps_its_classes():
    said = script("""
        import dataclasses
        print("top")
        SCALE = 3
        @dataclasses.dataclass
        class Point:
            x: int
        def make(n): return Point(n * SCALE)
        with nbexec.Executor() as ex:
            print(ex.submit(make, 2).result() == Point(6), [p.x for p in ex.map(make, range(3))])
    """)
    assert said == "top\nTrue [0, 3, 6]"


def test_the_standard_helpers_take_jobs(gate):
    slow, bad = nbexec.submit(gate.block, 1), nbexec.submit(int, "x")
    assert isinstance(slow, cf.Future) and isinstance(nbexec.Executor(), cf.Executor)
    assert cf.wait([slow, bad], return_when=cf.FIRST_EXCEPTION).done == {bad}
    with pytest.raises(cf.TimeoutError):
        slow.result(0.01)
    assert slow.wait("running") == "running" and slow.running() and not slow.done()
    gate.open()
    assert list(cf.as_completed([slow])) == [slow]
    assert isinstance(bad.exception(), ValueError) and slow.exception() is None
    assert not slow.cancel() and slow.result() == 1


def test_wait_sees_a_cancelled_job(gate):
    job = nbexec.submit(gate.block)
    threading.Thread(target=job.cancel).start()
    assert cf.wait([job], timeout=60).done == {job}


def test_await_and_a_timed_out_await_leaves_the_job_running(gate):
    async def main():
        job = nbexec.submit(gate.block, 5)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(job, 0.05)
        gate.open()
        with pytest.raises(ValueError):
            await nbexec.submit(int, "x")
        return await job, await asyncio.wrap_future(nbexec.submit(abs, -2))

    assert asyncio.run(main()) == (5, 2)


def test_keywords_named_like_ours_reach_the_function():
    assert nbexec.submit(dict, fn=1, name=2, self=3).result() == {"fn": 1, "name": 2, "self": 3}


def test_map_batches_keeps_order_and_raises_in_place():
    with nbexec.Executor() as ex:
        assert list(ex.map(pow, range(2000), itertools.repeat(2))) == [n * n for n in range(2000)]
        assert len(nbexec.jobs()) < 2000 / 4
        assert list(ex.map(abs, [])) == []
        values = ex.map(lambda n: 1 // n, [1, 1, 0, 1], chunksize=4)
        assert [next(values), next(values)] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            next(values)


def test_map_times_out(gate):
    with pytest.raises(cf.TimeoutError):
        next(nbexec.Executor().map(gate.block, [1], timeout=0.05))


def test_map_items_draw_different_numbers_and_see_no_other_checkpoint():
    def draw(n):
        before = nbexec.restore()
        nbexec.checkpoint(n)
        return random.random(), before

    numbers, restored = zip(*nbexec.Executor().map(draw, range(8), chunksize=4), strict=True)
    assert len(set(numbers)) == 8 and set(restored) == {None}


def test_leaving_the_block_waits_for_jobs_of_derived_executors_too():
    with nbexec.Executor() as ex:
        derived = ex.options(name="derived")
        job = derived.submit(abs, -1)
    assert job.done()
    for closed in (ex, derived):
        with pytest.raises(RuntimeError, match="after shutdown"):
            closed.submit(abs, 1)


def test_shutdown_cancels(gate):
    ex = nbexec.Executor(limit=1)
    jobs = [ex.submit(gate.block) for _ in range(3)]
    gate.await_entered()
    ex.shutdown(cancel_futures=True)
    assert [job.state for job in jobs] == ["cancelled"] * 3 and len(gate.entered) == 1


def test_an_executor_does_not_keep_results_alive():
    ex = nbexec.Executor()
    value = weakref.ref(ex.submit(set).result())
    until(lambda: gc.collect() >= 0 and value() is None, "the result to be freed")


def test_each_job_gets_a_fresh_process():
    def mark():
        seen = hasattr(sys, "left_behind")
        sys.left_behind = True
        return os.getpid(), seen

    results = [nbexec.submit(mark).result() for _ in range(3)]
    assert len({pid for pid, _ in results}) == 3 and not any(seen for _, seen in results)


def test_the_environment_and_folder_are_those_at_submit(monkeypatch, tmp_path):
    nbexec.submit(abs, 1).result()
    monkeypatch.setenv("SETTING", "early")
    job = nbexec.Executor(hold=True).submit(lambda: (os.environ.get("SETTING"), os.getcwd()))
    here = os.getcwd()
    monkeypatch.delenv("SETTING")
    monkeypatch.chdir(tmp_path)
    assert nbexec.submit(os.getenv, "SETTING").result() is None
    job.release()
    assert job.result() == ("early", here)


def test_cpus_sets_the_threads_of_libraries_that_are_already_loaded():
    said = script(
        """
        import numpy, sklearn.ensemble, threadpoolctl
        def threads():
            import sklearn.ensemble
            return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        for _ in range(2):
            print([nbexec.Executor(cpus=n).submit(threads).result() for n in (1, 2, None)])
    """,
        env={k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")},
    )
    assert said.splitlines() == ["[{1}, {2}, {1}]"] * 2


def test_jobs_that_fill_every_slot_can_still_submit_and_wait(monkeypatch):
    monkeypatch.setenv("NBEXEC_LOCAL_CPUS", "1")
    group = nbexec.Executor().sweep(lambda n: nbexec.submit(abs, -n).result(), range(3))
    assert group.results(120) == [0, 1, 2]


def test_a_command_that_is_there_but_cannot_run(tmp_path):
    (tmp_path / "script").touch()
    error = nbexec.Executor().command([tmp_path / "script"]).exception()
    assert error.returncode == 126 and "Permission denied" in error.stderr


def test_commands(tmp_path):
    ex = nbexec.Executor()
    assert ex.command("echo 'a  b' c").result().stdout == "a  b c\n"
    assert (
        ex.submit(lambda done: done.stdout, ex.command(["echo", tmp_path, 3])).result() == f"{tmp_path} 3\n"
    )
    with pytest.raises(subprocess.CalledProcessError) as caught:
        ex.command(["no-such-program"]).result()
    assert caught.value.returncode == 127 and "no-such-program" in caught.value.stderr
    with pytest.raises(nbexec.SubmitError, match="bash"):
        ex.command("ls | wc")


def test_a_command_streams(gate):
    waits = f"echo early; until [ -e '{gate.folder}/open' ]; do sleep 0.05; done"
    job = nbexec.Executor().command(["sh", "-c", waits])
    until(lambda: job.stdout == "early\n", "its output")
    assert not job.done()


@pytest.mark.parametrize(
    ("submit", "says"),
    [
        (lambda: nbexec.submit(3), "not a function"),
        (lambda: nbexec.submit(id, {"guard": threading.Lock()}), "guard"),
        (lambda: nbexec.Executor(backend="slurn"), "Did you mean 'slurm'"),
        (lambda: nbexec.Executor(queue="gpu"), "cannot honour 'queue'"),
        (lambda: nbexec.Executor(gpus=99), "99 GPU"),
        (lambda: nbexec.Executor(workdir="nowhere"), "does not exist"),
        (lambda: nbexec.Executor(python="/no/python"), "no program"),
        (lambda: nbexec.Executor(after="nobody"), "No job 'nobody'"),
        (lambda: nbexec.Executor(after=[3]), "expected jobs"),
        (lambda: nbexec.Executor().sweep(abs, itertools.count()), "at most 100,000"),
        (lambda: nbexec.Executor().map(abs, itertools.repeat(0)), "at most 10,000,000"),
        (lambda: nbexec.Executor().command([]), "program's name"),
    ],
)
def test_bad_input_queues_nothing(submit, says):
    with pytest.raises(nbexec.SubmitError, match=says):
        submit()
    assert nbexec.jobs() == []


def test_local_jobs_get_gpus_of_their_own(monkeypatch, gate):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setenv("NBEXEC_LOCAL_CPUS", "8")
    group = nbexec.Executor(gpus=1).sweep(lambda _: gate.block(os.environ["CUDA_VISIBLE_DEVICES"]), range(3))
    gate.await_entered(2)
    assert group[2].attempts == 0
    gate.open()
    assert group.results()[:2] == ["4", "7"]


def test_the_helpers_do_nothing_outside_a_job(store_dir):
    nbexec.progress(1, 2)
    nbexec.checkpoint(threading.Lock())
    assert nbexec.restore("default") == "default" and not store_dir.exists()


def test_windows_gets_a_clear_refusal():
    said = script("""
        import sys
        sys.platform = "win32"
        try: nbexec.submit(abs, 1)
        except nbexec.NbexecError as error: print(error)
    """)
    assert "inside WSL" in said
