"""Dask pilots inside a real Slurm with two nodes."""

import contextlib
import json
import os
import random
import signal
import socket
import ssl
import subprocess
from collections import Counter

import psutil
import pytest

import nbexec
from nbexec.carrier import link
from nbexec.pilot.dask_worker import new_key
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import Gate, until
from tests.pilot.helpers import head_of, running, runs, shared_pilot
from tests.support.suite import SuiteWithKernel

pytestmark = [pytest.mark.slurm, pytest.mark.dask, pytest.mark.filterwarnings("ignore:The job store")]


def node_when_let_through(gate):
    def job():
        gate.block()
        return os.environ["SLURMD_NODENAME"]

    return job


def processes_of(pilot):
    """On both nodes."""
    found = []
    for process in psutil.process_iter():
        try:
            variables = process.environ()
        except psutil.Error:
            continue
        ours = variables.get("SLURM_CONF") == os.environ["SLURM_CONF"]
        if ours and variables.get("SLURM_JOB_ID") == pilot.native_id and runs(process.pid):
            found.append(process)
    return found


@pytest.fixture(scope="class")
def pilot(tmp_path_factory, slurm_rig):
    home = tmp_path_factory.mktemp("pilot") / "store"
    with shared_pilot(home, slurm_rig.env, name="p", backend="slurm", nodes=2, cpus=2, gpus=1) as pilot:
        yield pilot


@pytest.mark.xdist_group("pilot-on-slurm")
class TestPilotOnTwoNodes(SuiteWithKernel):
    @pytest.fixture
    def home(self, pilot):
        return pilot.sandbox.parents[2]

    @pytest.fixture
    def options(self, pilot):
        return {"backend": pilot}

    def test_it_uses_both_nodes_and_no_more_cores_than_it_has(self, pilot, ex, gate, slurm_rig):
        assert pilot.resources == {"hosts": ["node1", "node2"], "cores": 4, "gpus": 2}
        assert slurm_rig.field(pilot.native_id, "%D %C") == "2 4"
        jobs = [ex.submit(node_when_let_through(gate)) for _ in range(5)]
        gate.await_entered(4)
        until(lambda: [job.state for job in jobs] == ["running"] * 4 + ["queued"], "four jobs to run")
        gate.open()
        assert sorted(job.result(SOON) for job in jobs[:4]) == ["node1", "node1", "node2", "node2"]

    def test_a_job_takes_the_free_node_and_does_not_queue_behind_a_busy_one(self, ex, gate, scratch):
        wide, narrow = ex.options(cpus=2).submit(node_when_let_through(gate)), ex.submit(gate.block)
        gate.await_entered(2)
        elsewhere = set(ex.sweep(os.getenv, ["SLURMD_NODENAME"] * 6).results(SOON))
        gate.open()
        assert elsewhere == {"node1", "node2"} - {wide.result(SOON)} and narrow.result(SOON) is None

    def test_a_random_mix_runs_each_attempt_once(self, ex, scratch):
        def step(number, dies, *upstream):
            with (scratch / "runs").open("a") as file:
                file.write(f"{number} ")
            if dies and not nbexec.restore():
                nbexec.checkpoint(True)
                os.kill(os.getpid(), signal.SIGKILL)
            return number

        dice, jobs, cancelled = random.Random(0), [], set()
        for number in range(80):
            upstream = dice.sample(jobs, 1) if jobs and dice.random() < 0.3 else []
            options = {"cpus": dice.choice([1, 1, 2]), "retries": 1, "hold": dice.random() < 0.1}
            jobs.append(ex.options(**options).submit(step, number, dice.random() < 0.2, *upstream))
            if dice.random() < 0.1:
                cancelled.add(victim := dice.choice(jobs))
                victim.cancel()
        for job in jobs:
            job.release()
        states = [job.wait(timeout=SOON) for job in jobs]
        runs = Counter(map(int, (scratch / "runs").read_text().split()))
        for number, job in enumerate(jobs):
            if states[number] == "done":
                assert (job.result(), runs[number]) == (number, job.attempts)
            else:
                assert job.cancelled() and (job in cancelled or "waited for" in job.reason)
                assert runs[number] <= job.attempts
        assert states.count("done") > 50 and max(runs.values()) == 2

    def test_a_gpu_serves_one_job_at_a_time(self, ex, gate):
        def device():
            gate.block()
            return os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"]

        jobs = [ex.options(gpus=1).submit(device) for _ in range(3)]
        gate.await_entered(2)
        until(lambda: [job.state for job in jobs] == ["running", "running", "queued"], "two jobs to run")
        gate.open()
        assert sorted(job.result(SOON) for job in jobs[:2]) == [("node1", "0"), ("node2", "0")]
        with pytest.raises(nbexec.SubmitError, match=r"2 GPU\(s\), and a node of the pilot 'p' has 1"):
            ex.options(gpus=2)

    def test_it_listens_on_loopback_and_only_to_its_own_certificate(self, pilot, scratch):
        listening = {}
        for process in processes_of(pilot):
            with contextlib.suppress(psutil.NoSuchProcess):  # an earlier test's job
                for connection in process.net_connections("inet"):
                    if connection.status in (psutil.CONN_LISTEN, psutil.CONN_NONE):
                        listening[connection.laddr] = process.name()
        assert {address.ip for address in listening} == {"127.0.0.1"}
        ours = [address for address, name in listening.items() if name != "srun"]
        assert len(ours) == 4  # the scheduler, two workers, and the link for clients
        stranger = scratch / "stranger.pem"
        stranger.write_bytes(new_key())
        contact = pilot.sandbox.parent / link.CONTACT
        door = tuple(json.loads(contact.read_text())["socket"])
        assert door in ours and contact.stat().st_mode & 0o777 == 0o600
        for address in ours:
            assert handshake(address, pilot._files.key) == (address != door)  # which has a key of its own
            assert not handshake(address, stranger) and not handshake(address, None)
            with socket.create_connection(address, SOON) as plain:
                plain.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert not answer(plain).startswith(b"HTTP")
        assert os.stat(pilot._files.key).st_mode & 0o777 == 0o600


def answer(sock):
    try:
        return sock.recv(100)
    except ConnectionResetError:
        return b""


def handshake(address, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # in which a refusal is part of the handshake
    if certificate:
        context.load_cert_chain(certificate)
    try:
        with socket.create_connection(address, SOON) as plain, context.wrap_socket(plain):
            return True
    except OSError:
        return False


def test_a_lost_node_fails_its_jobs_and_scancel_ends_the_rest(slurm, start, gate, tmp_path):
    pilot = running(start(backend="slurm", nodes=2, cpus=2))
    ex = nbexec.Executor(backend="p")
    jobs = [ex.options(retries=n % 2).submit(gate.block) for n in range(4)]
    gate.await_entered(4)
    pids = {job: job._folder.start_of(1)["pid"] for job in jobs}
    local = {process.pid for process in head_of(pilot).children(recursive=True)}
    far = [job for job in jobs if pids[job] not in local]
    assert len(far) == 2
    worker = psutil.Process(pids[far[0]]).parent().parent()
    assert "nbexec.pilot.dask_worker" in worker.cmdline()
    worker.send_signal(signal.SIGKILL)
    until(lambda: pilot.resources["hosts"] == ["node1"], "the pilot to go on with one node")
    assert "lost the node node2" in [text for _, text in pilot.log]
    for job in far:
        until(lambda job=job: not runs(pids[job]), "the lost node's jobs to end")
        if not job._folder.record.retries:
            with pytest.raises(nbexec.JobFailed, match="node2 dropped out of the pilot 'p'"):
                job.result(SOON)
    gate.open()
    assert [job.wait(timeout=SOON) for job in jobs] == [
        "failed" if job in far and not job._folder.record.retries else "done" for job in jobs
    ]
    assert len(gate.entered) == 4 + sum(job._folder.record.retries for job in far)

    second = Gate(tmp_path / "second")
    left = [ex.options(cpus=2).submit(second.block) for _ in range(2)]
    second.await_entered()
    slurm.run("scancel", pilot.native_id)
    assert [each.wait(timeout=SOON) for each in (pilot, *left)] == ["cancelled"] * 3
    assert all("its pilot 'p'" in job.reason for job in left)
    until(lambda: not processes_of(pilot) and not runs(second.entered[0]), "every process to end")


# Dask gives a silent node up after five minutes.
SHORT_LEASE = """
import sys
if "nbexec.worker.shepherd" in sys.orig_argv:
    import dask.config
    real = dask.config.set
    dask.config.set = lambda *given, **more: (real(*given, **more), real({KEY: "5s"}))[0]
""".replace("KEY", repr("distributed.scheduler.worker-ttl"))


def test_a_node_that_pauses_is_given_up_and_what_it_finishes_later_cannot_win(slurm, start, gate, tmp_path):
    def attempt():
        if nbexec.restore():
            return "second"
        nbexec.checkpoint(True)
        return gate.block("first")

    (tmp_path / "sitecustomize.py").write_text(SHORT_LEASE)
    pilot = running(start(backend="slurm", nodes=2, cpus=1, env={"PYTHONPATH": tmp_path}))
    jobs = [nbexec.Executor(backend="p", retries=1).submit(attempt) for _ in range(2)]
    gate.await_entered(2)
    local = {process.pid for process in head_of(pilot).children(recursive=True)}
    near, far = sorted(jobs, key=lambda job: job._folder.start_of(1)["pid"] not in local)
    stale = psutil.Process(far._folder.start_of(1)["pid"])
    node = [stale.parent().parent(), stale.parent()]
    for process in (*node, stale):
        process.suspend()
    try:
        gate.open()
        assert (near.result(SOON), far.wait(timeout=SOON)) == ("first", "done")
        assert "lost the node node2" in [text for _, text in pilot.log]
        stale.resume()
        until((far.folder / "1.late.json").exists, "the stale attempt to finish")
    finally:
        for process in node:
            process.resume()
    assert (far.result(), far.attempts, far._folder.outcome_of(1).cause) == ("second", 2, "node")


def test_cancel_frees_the_allocation_and_ends_jobs_that_resist_on_both_nodes(slurm, start, gate):
    pilot = start(backend="slurm", nodes=2, cpus=1)
    jobs = [nbexec.Executor(backend="p").submit(work.resist, gate) for _ in range(2)]
    pids = gate.await_entered(4)
    assert pilot.cancel()
    assert [job.state for job in jobs] == ["cancelled"] * 2
    until(lambda: not slurm.queue() and not any(map(runs, pids)) and not processes_of(pilot), "its end")


def test_a_request_that_slurm_refuses_leaves_no_pilot(slurm, start):
    with pytest.raises(nbexec.SubmitError, match="partition"):
        start(backend="slurm", queue="nowhere")
    assert nbexec.pilots() == [] and subprocess.check_output(["squeue", "-h"]) == b""
