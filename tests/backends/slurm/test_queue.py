"""Following jobs: polls that fail, and what people do to a job behind nbexec's back."""

import os
import warnings

import pytest

import nbexec
from nbexec.backends import commands
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support.clusters import client, failure, outcome

pytestmark = pytest.mark.slurm
FORGOTTEN = 'echo "slurm_load_jobs error: Invalid job id specified" >&2; exit 1'


def test_results_come_from_files_and_cost_no_query(ex, spy, monkeypatch):
    monkeypatch.delenv("NBEXEC_POLL_INTERVAL")
    spy.fault("squeue", "exit 1")
    with warnings.catch_warnings(record=True) as caught:
        good, bad = ex.submit(abs, -1), ex.submit(work.crash, "segfault")
        assert good.result(SOON) == 1 and "SIGSEGV" in failure(bad)
    assert not caught and spy.calls("sacct") == 0 and spy.calls("squeue") <= 1


def test_hold_release_and_cancel_despite_the_users_filters(ex, slurm, monkeypatch):
    for key in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
        monkeypatch.setenv(key, "debug")
    monkeypatch.setenv("SQUEUE_FORMAT", "%j")
    job = ex.options(native={"begin": "now+1hour"}).submit(abs, 1)
    until(lambda: "BeginTime" in job.reason, "the queue's reason")
    job.hold()
    assert slurm.field(job.native_id, "%r") == "JobHeldUser"
    job.release()
    assert slurm.field(job.native_id, "%r") != "JobHeldUser"
    assert job.cancel()
    until(lambda: slurm.field(job.native_id, "%T") == "CANCELLED", "scancel")


def test_holds_and_releases_from_outside(ex, slurm):
    job = ex.options(native={"begin": "now+1hour"}).submit(abs, -1)
    slurm.run("scontrol", "hold", job.native_id)
    assert job.wait("held", SOON) == "held" and "JobHeldAdmin" in job.reason
    held = ex.options(hold=True).submit(abs, -2)
    slurm.run("scontrol", "release", held.native_id)
    assert held.result(SOON) == 2


def test_suspended_and_resumed(ex, slurm, gate):
    job = ex.submit(gate.block, 1)
    gate.await_entered()
    slurm.run("scontrol", "suspend", job.native_id)
    assert job.wait("suspended", SOON) == "suspended"
    slurm.run("scontrol", "resume", job.native_id)
    until(lambda: job.state == "running", "it to resume")
    gate.open()
    assert job.result(SOON) == 1


def test_a_cancel_from_outside_is_no_failure_and_is_not_retried(ex, slurm, gate):
    ex = ex.options(retries=2)
    running, queued = ex.submit(gate.block), ex.options(hold=True).submit(gate.block)
    group = ex.options(hold=True).sweep(gate.block, range(3))
    gate.await_entered()
    doomed = [running, queued, group[1]]
    slurm.run("scancel", *(job.native_id for job in doomed))
    assert [job.wait(timeout=SOON) for job in doomed] == ["cancelled"] * 3
    assert all("outside nbexec" in job.reason for job in doomed)
    assert group.counts() == {"held": 2, "cancelled": 1}
    slurm.run("scancel", group[0].native_id.partition("_")[0])
    assert group.wait(SOON) and group.counts() == {"cancelled": 3} and len(gate.entered) == 1


def test_a_memory_kill_is_named(ex, gate):
    def swell(_=None):
        return gate.block(b"x" * (200 << 20))

    job, group = ex.options(mem="100M").submit(swell), ex.options(mem="100M").sweep(swell, [1, 2])
    assert all("too much memory" in failure(one) for one in (job, *group))


@pytest.mark.parametrize(
    "fault",
    [
        "echo 'slurm_load_jobs error: Socket timed out' >&2; exit 1",
        "sleep 600",
        '"$real" "$@" | sed s/PENDING/PONDERING/; exit',
        "echo 'Please do not poll so often'; exit",
    ],
    ids=["fails", "hangs", "unknown state", "nonsense"],
)
def test_a_bad_answer_fails_no_job(ex, spy, slurm, monkeypatch, fault):
    monkeypatch.setenv("NBEXEC_GRACE", "0.1s")
    monkeypatch.setenv("NBEXEC_POLL_INTERVAL", "0.1s")
    job = ex.options(native={"begin": "now+1hour"}).submit(abs, -1)
    monkeypatch.setattr(commands, "TIMEOUT_S", 0.5)
    spy.fault("squeue", fault)
    spy.await_calls("squeue", 4)
    assert job.state == "queued" and ("stale" in job.reason or "PONDERING" in job.reason)
    slurm.run("scontrol", "update", f"JobId={job.native_id}", "StartTime=now")
    assert job.result(SOON) == 1


def test_a_job_that_slurm_forgot_gets_a_grace_period(ex, spy, slurm, monkeypatch):
    late = ex.options(native={"begin": "now+1hour"}).submit(abs, -1)
    spy.fault("squeue", FORGOTTEN)
    until(lambda: "waiting for its files" in late.reason, "the grace period")
    spy.await_calls("squeue", 2)
    slurm.run("scontrol", "update", f"JobId={late.native_id}", "StartTime=now")
    assert late.result(SOON) == 1
    monkeypatch.setenv("NBEXEC_GRACE", "0.5s")
    failure(ex.options(native={"begin": "now+1hour"}).submit(abs, -1), nbexec.JobLost)
    assert spy.calls("sacct") == 1  # it said that there is no accounting


def test_a_chain_runs_on_with_no_client(ex, slurm, gate):
    code = f"""
        ex = nbexec.Executor(backend="slurm")
        first = ex.submit(Gate(Path({str(gate.folder)!r})).block, 0)
        group = ex.sweep(abs, [first, first])
        good, bad = ex.submit(sum, [*group, 5]), ex.submit(work.invert, first)
        print(good.id, good.native_id, ex.submit(abs, ex.submit(abs, bad)).id)
    """
    good, native_id, doomed = client(code)
    assert "afterok" in slurm.field(native_id, "%E")
    gate.open()
    assert outcome(good).state == "done"
    until(lambda: not slurm.queue(), "Slurm to drop what can never run")
    assert nbexec.get_job(native_id).result(SOON) == 5
    assert nbexec.get_job(doomed).wait(timeout=SOON) == "cancelled"
    assert "ZeroDivisionError" in nbexec.get_job(doomed).reason


def test_a_dependency_that_slurm_wrongly_counts_as_met_runs_nothing(ex, slurm, gate):
    code = f"""
        ex = nbexec.Executor(backend="slurm")
        bad = ex.options(hold=True).submit(work.invert, 0)
        child = ex.options(after=[bad]).submit(Gate(Path({str(gate.folder)!r})).block)
        print(bad.native_id, child.native_id, child.id)
    """
    bad, child, child_id = client(code)
    # As for a parent that the controller has forgotten.
    slurm.run("scontrol", "update", f"JobId={child}", "Dependency=")
    slurm.run("scontrol", "release", bad)
    assert outcome(child_id).state == "cancelled" and not gate.entered


def test_a_timed_out_job_runs_again_with_no_client(ex, slurm, gate):
    code = f"""
        ex = nbexec.Executor(backend="slurm", retries=1)
        start = ex.submit(Gate(Path({str(gate.folder)!r})).block)
        slow = ex.options(after=[start], time="3s").submit(work.outstay_once)
        group = ex.options(after=[start]).sweep(work.die_until, [1, 3, 2])
        print(ex.submit(str.upper, slow).id, *(job.id for job in group))
    """
    follower, *items = client(code)
    gate.open()
    assert outcome(follower).state == "done"
    ends = [(end.state, end.attempt) for end in map(outcome, items)]
    assert ends == [("done", 1), ("failed", 2), ("done", 2)]
    assert nbexec.get_job(follower).result(SOON) == "RESUMED"


def test_a_retry_keeps_its_id_and_a_live_client_adds_no_second_job(ex, spy):
    job = ex.options(retries=1).submit(work.die_until, 2)
    native_id = job.native_id
    assert job.result(SOON) == 2 and job.native_id == native_id and spy.calls("sbatch") == 1


def test_the_client_retries_where_nodes_may_not_requeue(ex, spy):
    spy.fault("scontrol", "echo Access/permission denied >&2; exit 1")
    job = ex.options(retries=1).submit(work.die_until, 2)
    assert ex.submit(abs, job).result(SOON) == 2 and job.attempts == 2


def test_a_sweep_of_1000_costs_a_handful_of_calls(ex, spy, slurm, monkeypatch):
    monkeypatch.delenv("NBEXEC_POLL_INTERVAL")
    group = ex.options(name="wide", native={"begin": "now+1hour"}).sweep(abs, range(1000))
    until(lambda: "BeginTime" in group[999].reason, "a poll")
    assert slurm.field(group[999].native_id, "%j %K") == "wide 999"
    group.cancel()
    until(lambda: not slurm.queue(), "the queue to empty")
    assert spy.calls("sbatch") == 1 and spy.calls() <= 7


def test_old_arrays_leave_nothing_in_the_store(ex, store_dir):
    ex.options(hold=True).sweep(abs, [1, 2])
    (live,) = (store_dir / "run/slurm").iterdir()
    (dead := store_dir / "run/slurm/array-dead").mkdir()
    (dead / "0").symlink_to(store_dir / "jobs/gone/launch.log")
    for folder in (live, dead):
        os.utime(folder, (0, 0))
    ex.options(hold=True).sweep(abs, [1, 2])
    assert live.exists() and not dead.exists()


def test_a_reused_id_is_neither_believed_nor_acted_on(ex, slurm, monkeypatch):
    monkeypatch.setenv("NBEXEC_GRACE", "0.1s")
    wait = ["--begin=now+1hour", "--output=/dev/null", "--wrap=true"]
    stranger = slurm.run("sbatch", "--parsable", *wait)
    sibling = ex.options(native={"begin": "now+1hour"}).submit(abs, 1).native_id
    # What a controller leaves behind when it crashes before it has saved its last jobs.
    code = f"""
        for native_id in [{stranger!r}, {sibling!r}] * 2:
            job = nbexec.Executor(backend="slurm", native={{"begin": "now+1hour"}}).submit(abs, 1)
            os.system(f"scancel {{job.native_id}}")
            job._folder.note_submitted(1, native_id)
            print(job.id)
    """
    monkeypatch.setenv("NBEXEC_POLL_INTERVAL", "1h")
    *cancelled, first, second = client(code)
    monkeypatch.setenv("NBEXEC_POLL_INTERVAL", "0.3s")
    for job_id in cancelled:
        job = nbexec.get_job(job_id)
        job.hold()
        assert job.cancel()
    for job_id in (first, second):
        failure(nbexec.get_job(job_id), nbexec.JobLost)
    assert slurm.field(f"{stranger},{sibling}", "%T/%r").split() == ["PENDING/BeginTime"] * 2
