"""A RADICAL-Pilot pilot from start to end. `test_radical.py` runs this inside its namespaces."""

import contextlib
import importlib
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

import nbexec
from nbexec.testing import work
from nbexec.testing.gate import Gate, until
from nbexec.testing.suite import AWKWARD
from tests.pilot.helpers import runs
from tests.support.rigs import private_slurm

SOON = 120


def scenario(python, **where):
    pilot = nbexec.Pilot("rp", engine="radical", trust_network=True, python=python, **where)
    ex, gate, last_gate = (
        nbexec.Executor(backend="rp"),
        Gate(Path("gate").resolve()),
        Gate(Path("last").resolve()),
    )
    early = ex.submit(os.getenv, "NBEXEC_PILOT_SANDBOX")
    chained = ex.submit(lambda sandbox: (Path(sandbox, "data").read_text(), sys.prefix), early)
    Path("data").write_text(AWKWARD)
    pilot.stage_in("data")
    assert pilot.wait("running", 5 * SOON) == "running", f"{pilot!r}\n{pilot.stderr}"
    assert chained.result(SOON) == (AWKWARD, sys.prefix)

    def node():
        gate.block()
        return os.environ.get("SLURMD_NODENAME", socket.gethostname())

    cores = pilot.resources["cores"]
    assert cores == where["cpus"] * where.get("nodes", 1)
    jobs = [ex.submit(node) for _ in range(cores + 1)]
    gate.await_entered(cores)
    until(lambda: [job.state for job in jobs] == ["running"] * cores + ["queued"], "every core to be taken")
    gate.open()
    assert sorted({job.result(SOON) for job in jobs}) == pilot.resources["hosts"]
    assert len(gate.entered) == cores + 1

    with pytest.raises(ZeroDivisionError):
        ex.submit(work.invert, 0).result(SOON)
    with pytest.raises(nbexec.JobFailed, match="no such module"):
        ex.options(setup="echo no such module >&2; false").submit(abs, 1).result(SOON)
    assert ex.options(retries=1).submit(work.die_until, 2).result(SOON) == 2

    sys.path.insert(0, os.getcwd())
    for value in (1, 22):
        Path("reloaded.py").write_text(f"V = {value}\n")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("reloaded"))
        assert ex.submit(getattr, module, "V").result(SOON) == value

    cancelled = ex.submit(work.resist, last_gate)
    pids = last_gate.await_entered(2)
    assert cancelled.cancel()
    until(lambda: not any(map(runs, pids)), "the cancelled job's processes to end")
    left = ex.submit(last_gate.block)
    last_gate.await_entered(3)
    assert pilot.cancel() and left.state == "cancelled" and "its pilot 'rp'" in left.reason
    until(lambda: not any(map(runs, last_gate.entered)) and not of_radical(python), "its processes to end")
    assert not any(name.startswith("radical") for name in sys.modules)


def of_radical(python):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RADICAL_BASE") or process.name().startswith("rp."):
                found.append(process)
    return [process for process in found if runs(process.pid)]


def main(python, backend):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "RADICAL-Pilot must have no network"
    if backend == "local":
        scenario(python, cpus=2)
        return
    with private_slurm(nodes=2) as rig:
        os.environ.update(rig.env)
        scenario(python, backend="slurm", nodes=2, cpus=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
    print("passed")
