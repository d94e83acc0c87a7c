from __future__ import annotations

import dataclasses
import os
import socket
import sys

import psutil

from nbexec.configuration import environment
from nbexec.errors import NbexecError
from nbexec.pilot.files import PilotFiles
from nbexec.store import Environment, JobFolder, JobRecord
from nbexec.supervisor.job_queue import visible_gpus
from nbexec.system import processes

_NOT_FROM_SETUP = {"PWD", "OLDPWD", "SHLVL", "_", environment.JOB_VARIABLE, *environment.THREAD_VARIABLES}


def node_name(carrier: JobRecord) -> str:
    return (carrier.backend != "local" and os.environ.get("SLURMD_NODENAME")) or processes.HOST


def gpus(carrier: JobRecord) -> list[str]:
    asked = carrier.options.get("gpus", 0)
    return visible_gpus(os.environ)[:asked] if asked else []


def node_amounts(carrier: JobRecord) -> dict[str, int]:
    if carrier.backend == "local":
        given = processes.usable_cpus()
    else:
        given = int(os.environ.get("SLURM_CPUS_ON_NODE") or 1)
    memory = {"mem": carrier.options["mem"]} if "mem" in carrier.options else {}
    return {"cpus": carrier.options.get("cpus") or given, "gpus": len(gpus(carrier)), **memory}


def listen_address(carrier: JobRecord) -> str:
    if interface := carrier.meta.get("interface"):
        known = psutil.net_if_addrs()
        for entry in known.get(interface, []):
            if entry.family == socket.AF_INET:
                return entry.address
        raise NbexecError(
            f"{processes.HOST} has no network interface {interface!r} with an IPv4 address. "
            f"Choose `interface` from: {', '.join(known)}."
        )
    if carrier.backend == "local":
        return "127.0.0.1"
    try:
        return socket.gethostbyname(processes.HOST)
    except OSError as error:
        raise NbexecError(
            f"the node's name {processes.HOST!r} has no address ({error}). Give the pilot an `interface`."
        ) from None


class Inheritance:
    """Passes the pilot's `setup`, `env` and `python` on to its jobs."""

    def __init__(self, files: PilotFiles) -> None:
        self.store = files.carrier.store
        self.own = {"NBEXEC_PILOT_SANDBOX": files.sandbox, "NBEXEC_PILOT_NAME": files.carrier.record.name}
        self.variables: dict[str, str] = {}
        if files.carrier.record.custom_environment:
            given = files.carrier.read_environment()
            self.variables = {
                key: value
                for key, value in environment.outside_allocation(os.environ).items()
                if key in given.env or (key not in _NOT_FROM_SETUP and given.kernel.get(key) != value)
            }

    def folder(self, job_id: str) -> JobFolder:
        return _InheritingFolder(self, job_id)

    def apply_to(self, given: Environment) -> Environment:
        return given._replace(kernel={**given.kernel, **self.variables})

    @staticmethod
    def python(submitted_with: str) -> str:
        return submitted_with if os.path.exists(submitted_with) else sys.executable


class _InheritingFolder(JobFolder):
    def __init__(self, inheritance: Inheritance, job_id: str) -> None:
        record = inheritance.store.folder(job_id).record
        record = dataclasses.replace(record, python=inheritance.python(record.python))
        super().__init__(inheritance.store, job_id, record)
        self._inheritance = inheritance

    def read_environment(self) -> Environment:
        return self._inheritance.apply_to(super().read_environment())
