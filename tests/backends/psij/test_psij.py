"""Each of PSI/J's habits that would lose a job, misreport it or disturb the kernel."""

import os
import re
import signal
import sys
import time

import psutil
import pytest

import nbexec
from nbexec.backends import commands
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.store import current_store
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support.clusters import Spy, client, failure
from tests.support.kernel import Kernel
from tests.support.programs import gone

pytestmark = [
    pytest.mark.usefixtures("psij_installed", "store_dir"),
    pytest.mark.filterwarnings("ignore:The job store"),
]


@pytest.fixture
def ex(slurm, store_dir, monkeypatch):
    monkeypatch.setenv("NBEXEC_POLL_INTERVAL", "0.2s")
    return nbexec.Executor(backend="psij:slurm")


def backend():
    return watcher.driver(current_store(), config.resolve({"backend": "psij:local"})).backend


def test_a_kernel_is_untouched_and_its_interrupt_and_restart_spare_the_job(tmp_path, gate):
    (home := tmp_path / "home").mkdir()
    with Kernel(tmp_path, env={"HOME": str(home)}) as kernel:
        kernel.run("import os, signal, sys, time; from pathlib import Path; import nbexec.testing.gate as g")
        state = "repr((signal.getsignal(signal.SIGCHLD), os.fork, 'psij' in sys.modules))"
        before = kernel.value(state)
        kernel.run(f"%%submit -b psij:local -n kept\nv = g.Gate(Path({str(gate.folder)!r})).block(42)")
        gate.await_entered()
        assert kernel.value(state) == before
        kernel.interrupt()
        kernel.restart(kill=True)
        gate.open()
        kernel.run("%jobs attach kept")
        assert kernel.value("v") == 42 and len(gate.entered) == 1
    assert not {".psij", ".radical"} & set(os.listdir(home))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"backend": "psij"}, "psij:slurm"),
        ({"backend": "psij:sge"}, "No such executor"),
        ({"backend": "psij:flux"}, "Unable to load executor flux: No module named 'flux'"),
        ({"backend": "psij:rp"}, "Pilot"),
        ({"backend": "psij:lsf"}, "no `bsub`"),
        ({"backend": "psij:local", "mem": "1G"}, "cannot honour 'mem'"),
        ({"backend": "psij:cobalt", "gpus": 1}, "cannot honour 'gpus'"),
        ({"backend": "psij:pbs", "queue": "$(x)"}, "cannot pass '$(x)'"),
        ({"backend": "psij:pbs", "native": ["h"]}, "no value"),
        ({"backend": "psij:pbs", "native": {"slurm.qos": "hi"}}, "would ignore 'slurm.qos'"),
    ],
)
def test_what_would_be_dropped_or_mangled_is_refused(options, said):
    with pytest.raises(nbexec.SubmitError, match=re.escape(said)):
        nbexec.Executor(**options).submit(abs, 1)
    assert not nbexec.jobs()


def test_psij_opens_no_network_port(gate):
    nbexec.Executor(backend="psij:local").submit(gate.block)
    gate.await_entered()
    brokers = [
        p for p in psutil.Process().children() if not gone(p) and "nbexec.backends.psij.broker" in p.cmdline()
    ]
    open_ports = {connection.pid for connection in psutil.net_connections("inet")}
    assert brokers and not open_ports & {broker.pid for broker in brokers}


def test_without_the_library_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "psij", None)
    with pytest.raises(nbexec.SubmitError, match="pip install psij-python"):
        nbexec.Executor(backend="psij:local").submit(abs, 1)


def test_the_script_for_cobalt(tmp_path, monkeypatch):
    (tmp_path / "qsub").write_text(
        '#!/bin/sh\ncat "$1" >&2; exit 1\n'
    )  # it refuses, quoting what it was given
    (tmp_path / "qsub").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(nbexec.SubmitError, match=r"(?s)--time=1:0:0.*--project=lab"):
        nbexec.Executor(backend="psij:cobalt", time="1h", account="lab").submit(abs, 1)


def test_a_reused_process_id_is_neither_followed_nor_killed():
    with psutil.Popen(["sleep", "600"]) as stranger:
        try:
            assert backend().poll([str(stranger.pid), "4194999"]) == {}
            backend().cancel(str(stranger.pid))
            with pytest.raises(psutil.TimeoutExpired):
                stranger.wait(0.3)
        finally:
            stranger.kill()


def test_jobs_outlive_psijs_process_when_it_dies_or_hangs(gate, monkeypatch):
    ex = nbexec.Executor(backend="psij:local")
    kept, cancelled = ex.submit(gate.block, 1), ex.submit(time.sleep, 600)
    gate.await_entered()
    monkeypatch.setattr(commands, "TIMEOUT_S", 1.0)
    backend()._broker.send_signal(signal.SIGSTOP)
    until(lambda: "no answer" in kept.reason, "a poll to give up")
    monkeypatch.setattr(commands, "TIMEOUT_S", SOON)
    until(lambda: not kept.reason, "a new process")
    assert cancelled.cancel()
    gate.open()
    assert kept.result(SOON) == 1


@pytest.mark.slurm
class TestOnSlurm:
    def test_resources_name_and_no_ten_minute_limit(self, ex, slurm, monkeypatch):
        monkeypatch.setenv("SBATCH_PARTITION", "main")
        ex, name = ex.options(native={"slurm.begin": "now+1hour", "contiguous": True}), "a 'b' \"c\" $(d) é"
        job = ex.options(name=name, cpus=2, mem="1G", gpus=1, time="5m", queue="debug", account="lab")
        job, plain = job.submit(abs, 1), ex.submit(abs, 1)
        assert slurm.field(job.native_id, "%j|%C|%m|%l|%P|%a|%O") == f"{name}|2|1G|5:00|debug|lab|1"
        shown = slurm.run("scontrol", "show", "job", job.native_id)
        assert "Requeue=0" in shown and "gpu:1" in shown
        assert slurm.field(plain.native_id, "%l") in ("UNLIMITED", "NOT_SET")

    def test_a_refusal_has_slurms_words(self, ex):
        with pytest.raises(nbexec.SubmitError, match="invalid partition specified: nowhere"):
            ex.options(queue="nowhere").submit(abs, 1)

    def test_ends_are_told_apart_beside_a_reason_of_many_words(self, ex, slurm, gate, tmp_path, monkeypatch):
        Spy(tmp_path / "spy", monkeypatch).fault(
            "squeue", '"$real" "$@" | sed "s/BeginTime/All is DOWN/"; exit'
        )
        wordy = ex.options(native={"begin": "now+1hour"}).submit(abs, 1)
        stuck, cancelled = ex.options(cpus=99).submit(abs, 1), ex.submit(gate.block)
        swollen = ex.options(mem="100M").submit(lambda: time.sleep(len(_ := b"x" * (200 << 20))))
        until(lambda: "All is DOWN" in wordy.reason and "never start" in stuck.reason, "the reasons")
        gate.await_entered()
        slurm.run("scancel", cancelled.native_id)
        assert cancelled.wait(timeout=SOON) == "cancelled" and "too much memory" in failure(swollen)

    def test_failing_queries_fail_no_job(self, ex, gate, tmp_path, monkeypatch):
        spy = Spy(tmp_path / "spy", monkeypatch)
        spy.fault("squeue", "exit 1")
        job = ex.submit(gate.block, 1)
        spy.await_calls("squeue", 4)
        gate.open()
        assert job.result(SOON) == 1

    def test_every_later_client_sees_a_failure_that_slurm_calls_complete(self, ex, slurm):
        code = 'print(nbexec.Executor(backend="psij:slurm", setup="echo oh; false").submit(abs, 1).native_id)'
        (native_id,) = client(code)
        until(lambda: slurm.field(native_id, "%T") == "COMPLETED", "its end")
        for _ in range(2):
            assert client(f"print(nbexec.get_job({native_id!r}).wait(timeout=50))") == ["failed"]
        assert "could not start: oh" in failure(nbexec.get_job(native_id))

    def test_a_store_in_an_awkward_folder(self, ex, tmp_path, monkeypatch):
        folder = tmp_path / "work" / 'run 2 (lr="5%j") é $(touch x)'
        folder.mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("NBEXEC_HOME", str(folder / ".nbexec"))
        monkeypatch.setenv("HOME", str(tmp_path))
        job = ex.submit(work.surroundings)
        assert job.result(SOON) == (str(folder),)
        assert os.listdir(folder) == [".nbexec"] and not list(tmp_path.rglob("x"))
