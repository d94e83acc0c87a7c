"""Has a scheduler's launcher, or mpiexec, start a job's ranks, and tells each rank where it stands."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from nbexec import boot
from nbexec.configuration import environment
from nbexec.errors import NbexecError
from nbexec.store import JobFolder, files
from nbexec.store.layout import RANK_VARIABLE, SECOND_PORT, Layout
from nbexec.system import processes
from nbexec.worker import launch_script
from nbexec.worker.hooks import Hooks

_PLAN = "ranks.json"
_MPI_RANK = "OMPI_COMM_WORLD_RANK,PMIX_RANK,PMI_RANK"
# The job's request has decided how many ranks run where, and their threads need more than one core.
_OPEN_MPI = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def find_mpiexec() -> str | None:
    """Find `mpiexec`, first beside this Python, where it belongs to the MPI that is installed there."""
    return shutil.which(
        "mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    )


class Launch:
    def __init__(
        self, folder: JobFolder, attempt: int, layout: Layout, hooks: Hooks, hooks_module: str
    ) -> None:
        self._folder, self._attempt, self._layout, self._hooks = folder, attempt, layout, hooks
        self._member = boot.command("nbexec.ranks.member", folder.path, str(attempt), hooks_module)
        self._is_here = layout.nodes == 1 or not hooks_module
        self._ports: list[socket.socket] = []
        self._launchers: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        layout, hosts = self._layout, self._hosts()
        sizes = [*Counter(hosts).values()] if hosts else [layout.per_node] * layout.nodes
        address = "127.0.0.1" if self._is_here else hosts[0] if hosts else processes.HOST
        plan = {"nodes": sizes, "address": address, "ports": [self._free_port() for _ in range(3)]}
        files.publish(self._folder.file(_PLAN, self._attempt), [files.encode(plan)])
        env = {**(_OPEN_MPI if layout.mpi else {}), **os.environ, environment.INHERITED: "1"}
        env |= {processes.HOST_VARIABLE: processes.HOST} if self._is_here else {}
        with open(files.open_append(self._folder.launch_log), "wb") as log:
            for argv in self._commands(self._script(), hosts):
                try:
                    self._launchers.append(
                        subprocess.Popen(
                            argv, env=env, stdout=log, stderr=log, preexec_fn=processes.set_apart
                        )
                    )
                except FileNotFoundError:
                    raise NbexecError(_missing(argv[0])) from None

    def _hosts(self) -> list[str]:
        """Return each rank's host, where the scheduler leaves it to us to start them there."""
        layout, options = self._layout, self._folder.record.options
        if layout.nodes == 1 or not (slots := self._hooks.slots()):
            return []
        cpus = options.get("cpus") or 1
        hosts = [host for host, count in slots.items() for _ in range(count // cpus)][: layout.ranks]
        if [*Counter(hosts).values()] != [layout.per_node] * layout.nodes:
            got = ", ".join(f"{count} on {host}" for host, count in slots.items())
            problem = (
                f"it asked for {layout.per_node * cpus} CPUs on each of {layout.nodes} nodes, and got {got}"
            )
            if len(hosts) < layout.ranks or options.get("gpus"):
                raise NbexecError(f"{problem}. Ask for a queue or environment that spreads a job evenly.")
            print(f"nbexec: {problem}. Its ranks are spread accordingly.", file=sys.stderr)
        return hosts

    def _script(self) -> list[str]:
        """Put the environment in a script's blob: few launchers pass it on, and it may hold secrets."""
        lines = ["#!/bin/bash", *launch_script.exports(os.environ), f'exec {shlex.join(self._member)} "$1"']
        blobs = self._folder.store.blobs
        name = blobs.put("\n".join([*lines, ""]).encode(errors="surrogateescape"))
        self._folder.note_script(name)
        return [launch_script.bash(), blobs.path(name)]

    def _commands(self, script: list[str], hosts: Sequence[str]) -> list[list[str]]:
        """Return what starts the ranks. The script takes a rank's number, or variables that may hold it."""
        layout = self._layout
        if whole := self._hooks.launcher(layout, script):
            return [whole]
        if layout.mpi:
            where = ",".join(f"{host}:{count}" for host, count in Counter(hosts).items())
            placing = ["-host", where] if where else []
            return [[find_mpiexec() or "mpiexec", "-n", str(layout.ranks), *placing, *script, _MPI_RANK]]
        return [
            [*(self._hooks.remote_shell(host) if host and host != hosts[0] else ()), *script, str(rank)]
            for rank, host in enumerate(hosts or [""] * layout.ranks)
        ]

    def _free_port(self) -> int:
        """Return a port that stays bound, so nothing else gets it. On Linux, a server can still listen."""
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("", 0))
        self._ports.append(bound)
        port: int = bound.getsockname()[1]
        if sys.platform != "linux":
            bound.close()
        return port

    @property
    def has_ended(self) -> bool:
        """Tell whether the launchers are done or have lost a rank. A rank's own failure is in its folder."""
        codes = [each.poll() for each in self._launchers]
        return None not in codes or any(codes)

    def end(self, patience: float) -> None:
        for last_resort in (subprocess.Popen.terminate, subprocess.Popen.kill):
            deadline, patience = time.monotonic() + patience, 1.0
            for launcher in self._launchers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(max(0.0, deadline - time.monotonic()))
            for launcher in self._launchers:
                last_resort(launcher)


def _missing(program: str) -> str:
    advice = "Install MPI, or load it with `setup`." if program == "mpiexec" else "Load it with `setup`."
    return f"there is no `{program}` on {processes.HOST} to start its ranks. {advice}"


def read_plan(folder: JobFolder, attempt: int) -> dict[str, Any]:
    """Return the number of ranks on each node, rank 0's address, and three ports that are free there."""
    plan: dict[str, Any] = files.read_json(folder.file(_PLAN, attempt))
    return plan


def variables(folder: JobFolder, attempt: int, plan: dict[str, Any], rank: int) -> dict[str, str]:
    """Return what torchrun would set."""
    sizes = plan["nodes"]
    firsts = [0, *itertools.accumulate(sizes)]
    node = max(node for node, first in enumerate(firsts) if first <= rank)
    found = {
        **dict.fromkeys(("RANK", "ROLE_RANK", RANK_VARIABLE), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), firsts[-1]),
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), node),
        "LOCAL_RANK": rank - firsts[node],
        "LOCAL_WORLD_SIZE": sizes[node],
        "GROUP_WORLD_SIZE": len(sizes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": plan["address"],
        "MASTER_PORT": plan["ports"][0],
        SECOND_PORT: plan["ports"][1],
        "TORCHELASTIC_RUN_ID": folder.id,
        "TORCHELASTIC_RESTART_COUNT": attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": folder.record.retries,
    }
    return {name: str(value) for name, value in found.items()}
