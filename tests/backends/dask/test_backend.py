"""The `dask` backend, on real clusters that the tests start."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil
import pytest

import nbexec
from nbexec.client.watcher import watcher
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.pilot.helpers import in_another_process, runs
from tests.support.rigs import installed, require
from tests.support.suite import SuiteWithKernel

pytestmark = pytest.mark.dask

_CLUSTER = """
import asyncio, sys
from distributed import Scheduler, Security, Worker

async def main(threads, file, key=None):
    shared = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if key:
        names = ("ca_file", "client_cert", "scheduler_cert", "worker_cert")
        shared |= {"protocol": "tls", "security": Security(**{f"tls_{name}": key for name in names})}
    async with Scheduler(port=0, scheduler_file=file, **shared) as scheduler:
        async with Worker(scheduler.address, nthreads=int(threads), resources={"GPU": 1}, **shared):
            print(scheduler.address, flush=True)
            await scheduler.finished()

asyncio.run(main(*sys.argv[1:]))
"""


@contextlib.contextmanager
def cluster(folder, *, threads=4, key=None, prefix=()):
    argv = [
        *prefix,
        sys.executable,
        "-c",
        _CLUSTER,
        str(threads),
        folder / "scheduler.json",
        *filter(None, [key]),
    ]
    env = {**os.environ, "DASK_TEMPORARY_DIRECTORY": str(folder)}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, cwd=folder, env=env) as process:
        try:
            process.address = process.stdout.readline().strip()
            assert process.address, "the Dask cluster did not start"
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dask")


@pytest.fixture(scope="class")
def address(folder):
    with cluster(folder) as process:
        yield process.address


@pytest.mark.xdist_group("dask-backend")
class TestDask(SuiteWithKernel):
    @pytest.fixture
    def options(self, address, home):
        yield {"backend": "dask", "native": {"address": address}}
        watcher.close(str(home.resolve()))

    def test_jobs_outlive_their_submitter(self, ex, address, gate):
        in_another_process(
            "import nbexec, pathlib; from nbexec.testing.gate import Gate\n"
            f"ex = nbexec.Executor(backend='dask', name='left', native={{'address': {address!r}}})\n"
            f"ex.sweep(Gate(pathlib.Path({str(gate.folder)!r})).block, range(6))"
        )
        gate.open()
        gate.await_entered(6)
        assert nbexec.get_group("left").results(SOON) == list(range(6))

    def test_other_ways_to_name_the_cluster(self, ex, address, folder):
        from distributed import Client

        for native in ({"scheduler_file": folder / "scheduler.json"}, {"address": address[len("tcp://") :]}):
            assert nbexec.Executor(backend="dask", native=native).submit(abs, -1).result(SOON) == 1
        with Client(address):
            assert nbexec.Executor(backend="dask").submit(abs, -2).result(SOON) == 2

    def test_resources_are_dasks_own(self, ex, gate):
        jobs = [ex.options(native={"resources": f"GPU={n}"}).submit(gate.block, n) for n in (1, 1, 2)]
        until(lambda: jobs[2].reason == "no Dask worker can take it yet", "the reason")
        jobs[0].wait("running", SOON)
        assert jobs[1].state == "queued"
        gate.open()
        assert (jobs[1].result(SOON), jobs[2].cancel(), len(gate.entered)) == (1, True, 2)


def test_workers_that_cannot_see_the_store_refuse_the_submit(store_dir, tmp_path):
    require(os.geteuid() == 0 and installed("unshare", "mount"), "only root can hide a folder from a worker")
    store_dir.mkdir()
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', store_dir]
    with cluster(tmp_path, prefix=hide) as process:
        with pytest.raises(nbexec.SubmitError, match=r"cannot see the job store .* Set NBEXEC_HOME"):
            nbexec.Executor(backend="dask", native={"address": process.address}).submit(abs, 1)
        watcher.close(str(store_dir))
    assert nbexec.jobs() == []


def test_a_cluster_with_tls_that_dies_ends_its_jobs(store_dir, tmp_path, gate):
    from distributed import Client, Security

    from nbexec.pilot.dask_worker import new_key

    key = tmp_path / "key.pem"
    key.write_bytes(new_key())
    with cluster(tmp_path, threads=1, key=key) as process:
        ex = {"backend": "dask", "native": {"address": process.address}}
        with pytest.raises(nbexec.SubmitError, match="If it needs certificates"):
            nbexec.Executor(**ex)
        with Client(process.address, security=Security(tls_ca_file=str(key), tls_client_cert=str(key))):
            first, second = (nbexec.Executor(**ex).submit(gate.block) for _ in range(2))
        (pid,) = gate.await_entered()
        psutil.Process(process.pid).kill()
        with pytest.raises(nbexec.JobFailed, match="its Dask worker died"):
            first.result(SOON)
        with pytest.raises(nbexec.JobLost, match=r"cluster at tls://127\.0\.0\.1:\d+ is gone"):
            second.result(SOON)
    assert not runs(pid) and len(gate.entered) == 1


_INSIDE = """
import os, distributed, nbexec, pytest
with distributed.LocalCluster(n_workers=1, processes=False, dashboard_address="127.0.0.1:0") as inside:
    ex = nbexec.Executor(backend="dask", native={"address": inside.scheduler_address})
    assert inside.scheduler_address.startswith("inproc") and ex.submit(os.getpid).result(120) != os.getpid()
with pytest.raises(nbexec.SubmitError, match="Dask scheduler .*at inproc"):
    ex.submit(abs, 1)
assert not any(client.status == "connecting" for client in distributed.Client._instances)
"""


def test_a_cluster_of_threads_inside_the_kernel(store_dir):
    # Dask names such a cluster by asking for the route to a public address.
    require(os.geteuid() == 0 and installed("unshare", "ip"), "only root can make a network namespace")
    apart = ["unshare", "--net", "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh"]
    done = subprocess.run(
        [*apart, sys.executable, "-c", _INSIDE], capture_output=True, text=True, timeout=SOON
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "needs a cluster"),
        ({"native": {"adress": "x"}}, "Did you mean 'address'"),
        ({"native": {"address": "http://127.0.0.1:8787/status"}}, "not a Dask scheduler's address"),
        ({"native": {"scheduler_file": "none.json"}}, "no Dask scheduler file"),
        ({"native": {"resources": "GPU"}}, "Write them like"),
        ({"queue": "main"}, "cannot honour 'queue'"),
    ],
)
def test_bad_options(store_dir, options, said):
    with pytest.raises(nbexec.SubmitError, match=said):
        nbexec.Executor(backend="dask", **options)


def test_an_address_where_nothing_listens(store_dir):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(nbexec.SubmitError, match=f"No Dask scheduler listens at {address}"):
            nbexec.Executor(backend="dask", native={"address": address})
