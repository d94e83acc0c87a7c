"""Runs a Dask worker on a node of a pilot. Its tasks start jobs, and last while those need their cores."""

from __future__ import annotations

import asyncio
import datetime
import logging
import os
import signal
import types
from collections.abc import Sequence
from typing import Any, NoReturn

import dask
import distributed

from nbexec.pilot.files import PilotFiles
from nbexec.pilot.node import Node, listen_address, node_amounts, node_name
from nbexec.system import processes
from nbexec.worker.admission import open_folder
from nbexec.worker.process_tree import end_descendants

TOPIC = "nbexec"
_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.allowed-failures": 0,  # Dask must not run a job again
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.scheduler.worker-ttl": "5 minutes",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.lifetime.duration": None,
    "distributed.worker.resources": {},
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1 minute",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.diagnostics.computations.nframes": 0,
}

_node: Node  # this process's


class WithoutHttp:
    """Leaves out the status pages, which Dask serves with no authentication even with the dashboard off."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        self.http_application = types.SimpleNamespace(applications=[])


class _Worker(WithoutHttp, distributed.Worker):
    pass


def configure() -> None:
    dask.config.set(_SETTINGS)
    logging.getLogger("distributed").setLevel(logging.WARNING)


def new_key() -> bytes:
    """Make a private key and a certificate that signs itself, which every end shows and trusts."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"nbexec-pilot-{os.urandom(8).hex()}")])
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # nodes' clocks differ
        .not_valid_after(now + datetime.timedelta(days=366))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)


def security(files: PilotFiles) -> distributed.Security:
    roles = ("client", "scheduler", "worker")
    return distributed.Security(
        require_encryption=True,
        tls_ca_file=files.key,
        **{f"tls_{role}_{part}": files.key for role in roles for part in ("cert", "key")},
    )


async def start(files: PilotFiles, node: Node, scheduler: str, host: str) -> distributed.Worker:
    global _node
    _node = node
    record = files.carrier.record
    amounts = node_amounts(record)
    return await _Worker(
        scheduler,
        name=node_name(record),
        host=host,
        protocol="tls",
        security=security(files),
        nthreads=amounts["cpus"],
        resources={**amounts},
        memory_limit=0,
        local_directory=f"{files.scratch}/{os.urandom(4).hex()}",
        dashboard=False,
        death_timeout=120,
    )


# Tasks and calls. They are coroutines, so they run on the loop that the node lives in.


async def run_job(job_id: str, attempt: int, backlog: bool) -> None:
    await _node.run(job_id, attempt, backlog)


async def tell_node(method: str, *args: Any) -> None:
    getattr(_node, method)(*args)


# On every node but the head's


def main(argv: Sequence[str]) -> NoReturn:
    """Run a worker under a guard. Either ends the jobs if the other dies, as a scheduler may lose them."""
    files, scheduler = PilotFiles(open_folder(argv[0])), argv[1]
    parent_gone, parent_lives = os.pipe()
    processes.adopt_orphans()
    if (child := os.fork()) == 0:
        os.close(parent_lives)
        os.setsid()
        processes.adopt_orphans()
        asyncio.run(_serve(files, scheduler, parent_gone))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    end_descendants(signal.SIGKILL)  # on SIGTERM, a job might pass half its work off as a result
    os._exit(0 if code == 0 else 1)


async def _serve(files: PilotFiles, scheduler: str, parent_gone: int) -> NoReturn:
    configure()
    node = Node(files, lambda event, job_id: worker.log_event(TOPIC, [event, job_id]))

    def leave(*_: Any) -> NoReturn:
        node.halt()
        end_descendants()
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    asyncio.get_running_loop().add_reader(parent_gone, leave)
    worker = await start(files, node, scheduler, listen_address(files.carrier.record))
    await worker.finished()
    leave()
