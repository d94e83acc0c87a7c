import os
import re
import subprocess

import pytest

import nbexec
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support.clusters import Spy, client, failure, outcome
from tests.support.programs import cli

pytestmark = pytest.mark.usefixtures("cached_store")


@pytest.fixture
def ex():
    executor = nbexec.Executor(backend="sge")
    yield executor
    executor.shutdown(cancel_futures=True)


def details(job):
    said = subprocess.check_output(["qstat", "-j", job.native_id.partition(".")[0]], text=True)
    return {key: value.strip() for key, value in re.findall(r"^([\w ]+): +(.*)", said, re.MULTILINE)}


def test_resources_reach_the_scheduler(ex):
    asked = {"cpus": 3, "mem": "300M", "gpus": 1, "time": "90s", "queue": "all.q", "account": "lab"}
    job = ex.options(**asked, name="7 up", hold=True, native={"h_stack": "16M", "p": -5}).submit(
        os.getenv, "NSLOTS"
    )
    found = details(job)
    assert set(found["hard resource_list"].split(",")) == {
        "h_rt=120",
        "mem_free=300M",
        "gpu=1",
        "h_stack=16M",
    }
    assert (found["parallel environment"], found["hard_queue_list"]) == ("smp range: 3", "all.q")
    assert (found["account"], found["job_name"], found["priority"]) == ("lab", f"_7_up.{job.id}", "-5")
    job.release()
    assert job.result(SOON) == "3"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"queue": "nope"}, 'unknown queue "nope"'),
        ({"native": {"N": "x"}}, "use `name`"),
        ({"time": "1h", "native": {"l": "h_rt=5"}}, "Give only one"),
        ({"cpus": 2, "native": {"pe": "smp 3"}}, "needs 2 slots, not 3"),
    ],
)
def test_refusals(ex, options, said):
    with pytest.raises(nbexec.SubmitError, match=re.escape(said)):
        ex.options(**options).submit(abs, 1)
    assert not nbexec.jobs()


def test_reasons_and_what_is_done_outside_nbexec(ex, gate):
    with pytest.warns(UserWarning, match="pe=mpi 2 asks for several tasks.*--ranks"):
        running = ex.options(native={"pe": "mpi 2"}).submit(gate.block)
    large = ex.options(cpus=99).submit(abs, 1)
    until(lambda: "never start" in large.reason, "a reason")
    assert 'cannot run in PE "smp"' in large.reason
    subprocess.run(["qhold", large.native_id], check=True)
    until(lambda: large.state == "held", "the hold")
    gate.await_entered()
    for flag, state in (("-sj", "suspended"), ("-usj", "running")):
        subprocess.run(["qmod", flag, running.native_id], check=True)
        until(lambda state=state: running.state == state, state)
    subprocess.run(["qdel", running.native_id], check=True)
    assert running.wait(timeout=SOON) == "cancelled" and "deleted outside nbexec" in running.reason
    assert large.cancel()
    until(lambda: subprocess.run(["qstat", "-j", large.native_id], capture_output=True).returncode, "qdel")


def test_the_memory_limit_holds(ex, gate):
    job = ex.options(mem="100M").submit(lambda: gate.block(b"x" * (300 << 20)))
    assert "over its limit of 100" in failure(job)


def test_arrays_chains_and_retries_need_no_client(gate):
    ids = client(f"""
        from pathlib import Path
        ex = nbexec.Executor(backend="sge")
        group = ex.options(limit=1).sweep(Gate(Path({str(gate.folder)!r})).block, [1, 2])
        retried = ex.options(retries=1).submit(work.die_until, 2)
        print(retried.id, ex.submit(sum, group).id, group[1].native_id)
    """)
    assert re.fullmatch(r"\d+\.2", ids[2])
    gate.open()
    assert (outcome(ids[0]).attempt, outcome(ids[1]).state) == (2, "done")
    assert nbexec.get_job(ids[1]).result(SOON) == 3


def test_an_item_takes_its_next_step_with_no_client(gate):
    total, *items = client(f"""
        import time

        def hold(megabytes):
            nbexec.checkpoint(attempt := nbexec.restore(0) + 1)
            taken = b"x" * (megabytes << 20)
            time.sleep(600 if megabytes > 150 and attempt == 1 else 0)
            return attempt

        ex = nbexec.Executor(backend="sge")
        start = ex.submit(Gate(Path({str(gate.folder)!r})).block)
        group = ex.options(mem="150M,500M", after=start).sweep(hold, [1, 200])
        print(ex.submit(sum, group).id, *(f"{{job.id}}:{{job.native_id}}" for job in group))
    """)
    gate.open()
    assert outcome(total).state == "done" and nbexec.get_job(total).result(SOON) == 3
    small, large = (each.split(":") for each in items)
    assert nbexec.get_job(small[0]).native_id == small[1] and nbexec.get_job(large[0]).native_id != large[1]


def test_a_full_queue_and_a_master_that_is_away_fail_no_job(ex, tmp_path, monkeypatch):
    spy = Spy(tmp_path / "spy", monkeypatch, ("qsub", "qstat"))
    spy.fault("qsub", "echo 'Unable to run job: job rejected: only 5 jobs are allowed per user' >&2; exit 25")
    job = ex.submit(work.invert, 2)
    until(lambda: "takes no more jobs" in job.reason, "the reason")
    spy.fault("qstat", "export SGE_QMASTER_PORT=1")
    spy.fault("qsub")
    assert job.result(SOON) == 0.5
    spy.fault("qsub", "export SGE_QMASTER_PORT=1")
    with pytest.raises(nbexec.SubmitError, match="qmaster"):
        ex.submit(abs, 1)


def test_doctor():
    assert "Everything works." in cli("doctor", "-b", "sge").stdout
