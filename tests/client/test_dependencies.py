import collections
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

import nbexec
from nbexec.client import submission
from nbexec.client.handle import handle_of
from nbexec.client.job import job_for
from nbexec.configuration import config
from nbexec.store import Payload, cleanup, current_store, job_kinds
from nbexec.testing.gate import Gate
from tests.support.programs import cli, outcome_on_disk, script

Pair = collections.namedtuple("Pair", "left right")


def test_jobs_inside_containers_become_their_results():
    job = nbexec.submit(abs, -2)
    group = nbexec.Executor().sweep(abs, [-3, -4])
    nested = {"list": [job, (job, 1)], "pair": Pair(job, 0), "sweep": group, "plain": [9]}
    got = nbexec.submit(lambda given, named: (given, named), nested, named=job).result()
    assert got == ({"list": [2, (2, 1)], "pair": Pair(2, 0), "sweep": [3, 4], "plain": [9]}, 2)
    assert nested["list"][0] is job


def test_each_item_of_a_sweep_waits_only_for_its_own_job(gate):
    slow, quick = nbexec.submit(gate.block, -1), nbexec.submit(abs, 2)
    group = nbexec.Executor().sweep(abs, [slow, quick])
    assert group[1].result(60) == 2 and group[0].state == "waiting"
    gate.open()
    assert group.results() == [1, 2]
    assert list(nbexec.Executor().map(abs, [slow, -5, quick], chunksize=2)) == [1, 5, 2]


def test_a_job_that_a_function_closes_over_stays_a_job():
    job = nbexec.submit(abs, -2)
    assert nbexec.submit(lambda: job.result() + 1).result(60) == 3


def test_after_takes_names_at_the_time_of_the_call(gate):
    first = nbexec.Executor(name="prepare").submit(gate.block)
    ex = nbexec.Executor(after="prepare")
    nbexec.Executor(name="prepare").submit(abs, 1).result()
    job = ex.submit(abs, -1)
    assert job.as_dict()["after"] == [first.id] and job.state == "waiting"


@pytest.mark.parametrize(("upper", "lower"), [("local", "minimal"), ("minimal", "local")])
def test_a_chain_crosses_backends(upper, lower, gate):
    job = nbexec.Executor(backend=lower).submit(abs, nbexec.Executor(backend=upper).submit(gate.block, -4))
    gate.open()
    assert job.result(60) == 4


def test_a_cancel_runs_down_a_chain_of_thousands(backend):
    # This process has hundreds of test modules, and each submit would look at them all.
    ids = script(f"""
        import sys
        sys.path.append({str(Path(__file__).parents[2])!r})
        from tests.support.minimal import Minimal
        from nbexec.client import registry
        registry.register("minimal", Minimal)
        ex = nbexec.Executor(backend={backend!r})
        head = last = ex.options(hold=True, name="head").submit(abs, 1)
        for _ in range(2000):
            last = ex.submit(abs, last)
        print(head.id, last.id)
    """)
    head, last = map(nbexec.get_job, ids.split())
    assert cli("show", last.id).returncode == 0  # another process follows the whole chain
    head.cancel()
    with pytest.raises(CancelledError, match="'head'"):
        last.result(120)
    assert len(last.reason) < 300


def test_a_chain_a_limit_and_retries_go_on_with_no_client(tmp_path):
    gate = Gate(tmp_path / "gate")
    ids = script(f"""
        import pathlib
        from nbexec.testing import work
        from nbexec.testing.gate import Gate
        first = nbexec.submit(Gate(pathlib.Path({str(gate.folder)!r})).block, 2)
        again = nbexec.Executor(retries=1).submit(work.die_until, first)
        sweep = nbexec.Executor(limit=1).sweep(lambda n: n + 1, [again] * 3)
        print(nbexec.submit(sum, sweep).id)
    """)
    gate.open()
    assert outcome_on_disk(ids).state == "done"
    assert nbexec.get_job(ids).result() == 9


def test_a_held_chain_outlives_its_supervisor():
    from nbexec.testing.gate import until
    from tests.support.programs import supervisor

    last = script("print(nbexec.submit(abs, nbexec.Executor(hold=True, name='head').submit(int, '-3')).id)")
    until(lambda: supervisor() is None, "the idle supervisor to exit")
    assert cli("release", "head").returncode == 0
    assert outcome_on_disk(last).state == "done"
    assert nbexec.get_job(last).result() == 3


def test_a_job_that_is_read_but_not_awaited_may_have_failed_and_is_spared():
    failed = nbexec.submit(divmod, 1, 0)
    assert isinstance(failed.exception(60), ZeroDivisionError)
    task = submission.Task(
        job_kinds.COMMAND, Payload(b'["true"]'), "true", needs=[handle_of(failed)], unawaited=[failed.id]
    )
    job = job_for(submission.submit([task], submission.prepare(config.resolve({"hold": True})))[0])
    assert cleanup.collect(current_store(), 0).needed == 1 and failed.folder.exists()
    job.release()
    assert job.wait(timeout=60) == "done"
    again = job.resubmit()
    assert again.wait(timeout=60) == "done"
    assert (handle_of(again).record.needs, handle_of(again).record.after) == ([failed.id], [])


def test_a_waiver_that_comes_after_the_start_does_not_count(gate):
    first = nbexec.submit(int)
    job = nbexec.submit(gate.block, first)
    gate.await_entered()
    handle_of(job).folder.waive([first.id])
    assert handle_of(job).folder.waived() == set()
