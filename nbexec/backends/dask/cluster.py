from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any

from nbexec.errors import OptionError, SubmitError
from nbexec.store import Store, files
from nbexec.system import private_names

_CONNECT_S = 5.0
_ANSWER_S = 30.0
_RECHECK_S = 10.0  # workers come and go, so they are asked again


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
                """Dask would try for a while, and then log an error to a user who only closed a cluster."""
                await self._close()

            def __del__(self) -> None:
                """Dask's would close it, which deadlocks if the collector runs while Dask holds its lock."""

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
            workers = ", ".join(blind[:3]) + (f" and {len(blind) - 3} more" if len(blind) > 3 else "")
            raise SubmitError(
                f"The Dask worker(s) {workers} cannot see the job store {store.root}, or cannot write "
                "there. Nothing was submitted. Set NBEXEC_HOME to a folder that they share with this "
                "kernel, and run them as the same user."
            )
        self._checked = time.monotonic()
