"""Several allocations on one host, each with a mount namespace of its own, and what a Mac does otherwise."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nbexec
from nbexec.store import current_store
from nbexec.supervisor import address
from nbexec.system import processes
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.worker import limits_monitor
from tests.support.clusters import client, outcome
from tests.support.programs import supervisor
from tests.support.rigs import installed, require


def namespace():
    return os.readlink("/proc/self/ns/mnt")


def test_each_allocation_runs_its_own_jobs_and_sees_the_others(store_dir, tmp_path, gate):
    """As with Slurm's job_container/tmpfs, no other process sees an allocation's temporary files."""
    require(os.geteuid() == 0 and installed("unshare", "taskset"), "only root can mount a private folder")
    (private := tmp_path / "t").mkdir()
    cpu = max(os.sched_getaffinity(0))
    script = f'mount -t tmpfs tmpfs {private} && TMPDIR={private} exec taskset -c {cpu} "$@"'
    allocation = ["unshare", "--mount", "sh", "-c", script, "sh"]
    code = f"""
        import os
        place = lambda: (os.readlink("/proc/self/ns/mnt"), os.sched_getaffinity(0))
        blocked = nbexec.submit(Gate(Path({str(gate.folder)!r})).block, 5)
        nested = nbexec.submit(lambda: nbexec.submit(place).result())
        print(nested.result(60) == place(), blocked.id, nbexec.Executor(hold=True).submit(place).id)
    """
    assert nbexec.submit(lambda: os.readlink("/proc/self/ns/mnt")).result(SOON) == namespace()
    (is_own, first, held), (is_own_too, second, _) = (client(code, under=allocation) for _ in range(2))
    assert is_own == is_own_too == "True"
    gate.await_entered(2)
    first, second, held = map(nbexec.get_job, (first, second, held))
    held.release()
    where, cpus = held.result(SOON)
    assert where != namespace() and cpus == {cpu}
    assert second.cancel() and outcome(second.id).state == "cancelled"
    gate.open()
    assert (first.result(SOON), first.attempts) == (5, 1)


def test_a_job_is_not_lost_whose_supervisor_has_an_address_from_before_confinements(store_dir, gate):
    code = f"""
        import os
        from nbexec.supervisor import address, backend
        from nbexec.client import submission
        for module in (address, backend, submission):
            module.CONFINEMENT = ""
        print(nbexec.submit(Gate(Path({str(gate.folder)!r})).block, 5).id)
    """
    (job_id,) = client(code)
    gate.await_entered()
    store = current_store()
    record = json.loads((path := Path(store.folder(job_id).file("job.json"))).read_text())
    assert not record.pop("confinement", "")
    path.write_text(json.dumps(record))
    job = nbexec.get_job(job_id)
    assert address.Address(store, job._folder).file.endswith(f"-{processes.HOST}-{store.origin}.json")
    assert nbexec.submit(abs, -1).result(SOON) == 1 and supervisor()
    assert address.runs_elsewhere(job._folder) and job.state == "running"
    gate.open()
    assert (job.result(SOON), job.attempts) == (5, 1)


def test_slurms_cgroups_part_supervisors_and_those_of_logins_do_not(monkeypatch):
    def named(group):
        monkeypatch.setattr(address, "open", lambda *_: io.BytesIO(f"0::{group}\n".encode()), raising=False)
        return address._confinement()

    step = "/system.slice/slurmstepd.scope/job_{}/step_batch/user/task_0"
    user = "/user.slice/user-1000.slice"
    logins = {named(f"{user}/session-3.scope"), named(f"{user}/user@1000.service/app.slice/vte-1.scope")}
    assert len(logins) == 1 and len({*logins, named(step.format(7)), named(step.format(8))}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("release", ["7.0", "7.1"])
def test_a_mac_knows_a_process_after_its_clock_was_set(monkeypatch, release):
    """From 7.1, psutil shifts a process's start by how far the boot time has moved since its import."""
    shift, platform = 0, type(psutil.Process()._proc)
    stand_ins = {
        "7.0": lambda self: 1000.0 + self.pid,
        "7.1": lambda self, monotonic=False: 1000.0 + self.pid + (0 if monotonic else shift),
    }
    monkeypatch.setattr(platform, "create_time", stand_ins[release])
    monkeypatch.setattr(processes, "_LINUX", False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        who = processes.identity(child.pid)
        shift = 2
        assert processes.alive(who) and not processes.alive(who | {"birth": 1.0})
    assert processes.alive(who) is False


@pytest.mark.slow
def test_a_mac_counts_the_memory_of_a_child_that_it_may_not_inspect(monkeypatch):
    def refuse(self):
        raise psutil.AccessDenied(self.pid)

    code = "data = b'x' * (60 << 20); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        with monkeypatch.context() as mac:
            mac.setattr(psutil.Process, "memory_full_info", refuse)
            mac.setattr(sys, "platform", "darwin")
            share = limits_monitor._share_of_memory(psutil.Process(child.pid))
        child.communicate(b"\n")
    assert 60 << 20 < share < 100 << 20
