"""Connects to the user's Dask cluster, and runs each job's command line as a task there."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from nbexec.backends.base import Backend, Capability, JobSpec, Status
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError, suggest
from nbexec.states import Cause, JobState
from nbexec.store import Store, files
from nbexec.system import private_names
from nbexec.system.units import first_few

_NATIVE = ("address", "scheduler_file", "resources")
_CONNECT_S = 5.0
_ANSWER_S = 30.0
_RECHECK_S = 10.0  # workers come and go, so they are asked again
_ARRIVAL_S = 30.0
_WORKER_DIED = Status(JobState.FAILED, "its Dask worker died", Cause.NODE)


class DaskBackend(Backend):
    capabilities = frozenset({Capability.CANCEL, Capability.ARRAYS})
    options = frozenset({"native"})
    poll_interval = 2.0
    leaves_room = True
    node_hooks = "nbexec.backends.dask.hooks"

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._clusters: dict[str, Cluster] = {}
        self._futures: dict[str, Any] = {}  # by native id; only they can tell why a task failed

    def check(self, options: Options) -> None:
        super().check(options)
        for key in options.native:
            if key not in _NATIVE:
                raise OptionError(
                    f"The backend 'dask' has no native option {key!r}.{suggest(key, _NATIVE)} "
                    f"Choose from: {', '.join(_NATIVE)}."
                )
        _resources(options.native)
        with self._lock:
            cluster = self._cluster(address_of(options.native))
            cluster.check_workers(self.site.store)
            self.parallelism = sum(cluster.ask("ncores").values()) or Backend.parallelism

    def submit(self, spec: JobSpec) -> str:
        return self.submit_array([spec], None)[0]

    def submit_array(self, specs: Sequence[JobSpec], limit: int | None) -> Sequence[str]:
        specs = specs[:limit]  # the core offers the rest as these end
        with self._lock:
            cluster = self._cluster(address_of(specs[0].native))
            futures = {}
            for spec in specs:
                key = f"nbexec-{spec.id}-{os.urandom(3).hex()}"
                futures[f"{key}@{cluster.address}"] = cluster.client.submit(
                    _task(),
                    *(list(spec.argv), str(spec.log), str(spec.folder / key)),
                    key=key,
                    resources=_resources(spec.native),
                    priority=-time.time(),  # first in, first out
                )
            import_distributed().fire_and_forget(list(futures.values()))
            # All that must have arrived before this process may exit. The scheduler takes messages in order.
            last = cluster.client.submit(int, key=f"arrival-{os.urandom(8).hex()}")
            deadline = time.monotonic() + _ARRIVAL_S
            while cluster.ask("get_task_status", keys=[last.key])[last.key] is None:
                if time.monotonic() > deadline:
                    cluster.client.cancel(list(futures.values()), force=True)
                    raise SubmitError(f"The Dask scheduler at {cluster.address} does not take the task.")
                time.sleep(0.002)
            self._futures.update(futures)
            return list(futures)

    def poll(self, native_ids: Collection[str]) -> Mapping[str, Status]:
        statuses = {}
        with self._lock:
            for address, keys in _by_address(native_ids).items():
                try:
                    states = self._cluster(address).ask("get_task_status", keys=keys)
                except ClusterGone:
                    gone = Status(JobState.FAILED, f"the Dask cluster at {address} is gone", Cause.LOST)
                    statuses.update({f"{key}@{address}": gone for key in keys})
                    continue
                for key, state in states.items():
                    if state is not None:
                        statuses[f"{key}@{address}"] = self._status(f"{key}@{address}", state)
            for native_id, future in list(self._futures.items()):
                if native_id not in native_ids and future.done():
                    del self._futures[native_id]
        return statuses

    def _status(self, native_id: str, state: str) -> Status:
        if state == "no-worker":
            return Status(JobState.QUEUED, "no Dask worker can take it yet")
        future = self._futures.get(native_id)
        if state not in ("memory", "erred") or (future is not None and not future.done()):
            return Status(JobState.QUEUED)
        if future is None or future.cancelled():
            return Status(JobState.DONE if state == "memory" else JobState.FAILED)
        if error := future.exception(_ARRIVAL_S):
            if type(error).__name__ == "KilledWorker":
                return _WORKER_DIED
            return Status(JobState.FAILED, f"its Dask worker raised {error!r}", Cause.SETUP)
        if (code := future.result(_ARRIVAL_S)) is None:
            return _WORKER_DIED
        return Status(JobState.FAILED if code else JobState.DONE, exit_code=code)

    def cancel(self, native_id: str) -> None:
        self.cancel_many([native_id])

    def cancel_many(self, native_ids: Sequence[str]) -> None:
        """Drop queued tasks. Dask cannot stop one that runs, which ends on seeing its folder."""
        with self._lock:
            for address, keys in _by_address(native_ids).items():
                with contextlib.suppress(ClusterGone):
                    client = self._cluster(address).client
                    client.cancel([import_distributed().Future(key, client) for key in keys], force=True)

    def close(self) -> None:
        with self._lock:
            self._futures.clear()
            for cluster in self._clusters.values():
                cluster.close()

    def _cluster(self, address: str) -> Cluster:
        return self._clusters.setdefault(address, Cluster(address))


def _by_address(native_ids: Iterable[str]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for native_id in native_ids:
        key, _, address = native_id.partition("@")
        keys[address].append(key)
    return keys


def _resources(native: Mapping[str, Any]) -> dict[str, float] | None:
    if "resources" not in native:
        return None
    try:
        pairs = (part.split("=") for part in str(native["resources"]).replace(",", " ").split())
        return {name: float(amount) for name, amount in pairs}
    except ValueError:
        raise OptionError(
            f"Cannot read the Dask resources {native['resources']!r}. Write them like 'GPU=1,MEMORY=4e9'."
        ) from None


def _task() -> Callable[[list[str], str, str], int | None]:
    """Make the task's function. A local one travels by value, so the cluster need not import nbexec."""

    def nbexec_job(argv: list[str], log: str, marker: str) -> int | None:
        import contextlib
        import os
        import signal
        import subprocess

        try:
            os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return None  # Dask runs a task again when its worker has died
        # The pipe closes when this worker dies, and the job is then told to stop.
        guard = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -TERM $$) & exec "$@" 3<&-'
        command = ["sh", "-c", guard, "sh", *argv]
        with open(log, "ab") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        with process:
            process.wait()
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode

    return nbexec_job


# The connection


class ClusterGone(SubmitError):
    """Nothing listens at the scheduler's address."""


def import_distributed() -> Any:
    try:
        import distributed
    except ImportError as error:
        raise SubmitError(
            f"The backend 'dask' needs Dask distributed ({error}). Install nbexec with the extra [dask], "
            "from its folder or git URL."
        ) from None
    return distributed


def address_of(native: Mapping[str, Any]) -> str:
    distributed = import_distributed()
    if "address" in native:
        address = str(native["address"]).strip()
    elif "scheduler_file" in native:
        path = os.path.realpath(os.path.expanduser(str(native["scheduler_file"])))
        if not (address := (files.read_note(path) or {}).get("address", "")):
            raise OptionError(f"{path} is missing, or is no Dask scheduler file. Nothing was submitted.")
    else:
        try:
            address = distributed.default_client().scheduler.address
        except (ValueError, AttributeError):
            address = sys.modules["dask"].config.get("scheduler-address", None)
    if not address:
        raise OptionError(
            "The backend 'dask' needs a cluster. Nothing was submitted. Open a distributed.Client first, or "
            'give native={"address": "tcp://HOST:8786"} (in a cell: --native address=tcp://HOST:8786).'
        )
    try:
        address = distributed.comm.normalize_address(address)
        if not address.startswith("inproc:"):
            distributed.comm.get_address_host_port(address)
    except (ValueError, NotImplementedError):
        raise OptionError(
            f"{address!r} is not a Dask scheduler's address. Write it like tcp://HOST:8786; "
            "`cluster.scheduler_address` gives it."
        ) from None
    return address


class Cluster:
    def __init__(self, address: str) -> None:
        self.address = address
        self._client: Any = None
        self._security: Any = None
        self._checked = -_RECHECK_S

    @property
    def client(self) -> Any:
        if self._client is None or self._client.status != "running":
            self.close()
            self._client = self._connect()
        return self._client

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None and client.status == "running":  # one that lost its scheduler closes itself
            client.close()

    def _connect(self) -> Any:
        class Client(import_distributed().Client):  # type: ignore[misc]
            async def _reconnect(self) -> None:
                """Close at once. Dask would log an error to a user who has only closed a cluster."""
                await self._close()

            def __del__(self) -> None:
                """Do nothing. Dask's closes it, which deadlocks if Dask's lock is taken at the time."""

        # A client of the user's to the same cluster has the certificates, if it takes any.
        running = [each for each in private_names.dask_clients() if each.status == "running"]
        users = [each for each in running if "nbexec" not in each.id]
        security = next((each.security for each in users if each.scheduler.address == self.address), None)
        self._security = security or self._security
        if security is None and self._refuses():  # Dask itself would keep trying until the timeout
            raise ClusterGone(
                f"No Dask scheduler listens at {self.address}. Start the cluster, or correct the address."
            )
        client = Client.__new__(Client)  # so that one that fails to connect can be closed
        try:
            client.__init__(  # type: ignore[misc]
                self.address, security=self._security, name="nbexec", set_as_default=False, timeout=_CONNECT_S
            )
        except Exception as error:
            with contextlib.suppress(Exception):
                client.close()
            raise SubmitError(
                f"Cannot connect to the Dask scheduler at {self.address}: {error}. If it needs certificates, "
                "open a distributed.Client to it first, or name them in Dask's own configuration."
            ) from None
        return client

    def _refuses(self) -> bool:
        distributed = import_distributed()
        if self.address.startswith("inproc:"):
            try:
                location = self.address.partition("://")[2]
                return distributed.comm.inproc.global_manager.get_listener_for(location) is None
            except ValueError:  # it was another process's
                return True
        try:
            socket.create_connection(distributed.comm.get_address_host_port(self.address), _CONNECT_S).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def ask(self, handler: str, **arguments: Any) -> Any:
        client = self.client
        return client.sync(getattr(client.scheduler, handler), callback_timeout=_ANSWER_S, **arguments)

    def check_workers(self, store: Store) -> None:
        """Refuse workers that cannot use the store, which has each job's inputs, result and code."""
        client = self.client
        if time.monotonic() - self._checked < _RECHECK_S:
            return
        token = f"{store.run_path}/dask-{os.urandom(6).hex()}"
        files.append(token)
        try:
            answers = client.run(os.access, token, os.W_OK, on_error="ignore", callback_timeout=_ANSWER_S)
        finally:
            files.remove(token)
        if blind := [worker for worker, has_access in answers.items() if not has_access]:
            workers = first_few(blind)
            raise SubmitError(
                f"The Dask worker(s) {workers} cannot see the job store {store.root}, or cannot write "
                "there. Nothing was submitted. Set NBEXEC_HOME to a folder that they share with this "
                "kernel, and run them as the same user."
            )
        self._checked = time.monotonic()
