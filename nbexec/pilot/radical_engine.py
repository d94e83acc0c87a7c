"""Runs a pilot's jobs with RADICAL-Pilot: its client is in the head, and its agent takes the allocation.

Importing it alters the process and its sockets take no password, so only a head imports this module.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nbexec.errors import NbexecError
from nbexec.pilot import node, rules
from nbexec.pilot.head import Engine, Head
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, files
from nbexec.worker.launch_script import Launcher
from nbexec.worker.run import NOT_DONE

_PLAIN_PATH = re.compile(r"[\w./+@-]+", re.ASCII)  # RADICAL-Pilot puts paths into shell scripts as they are
_RUNTIME_MIN = 365 * 24 * 60  # the carrier keeps the time limit
_OF_ITS_AGENT = ("PYTHONPATH", "PYTHONHOME", "PYTHONNOUSERSITE", "VIRTUAL_ENV", "RADICAL_BASE")


@dataclass
class _Task:
    folder: JobFolder
    attempt: int
    wanted: rules.Amounts
    gpus: list[str]


class RadicalEngine(Engine):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._inheritance = node.Inheritance(self.files)
        self._launcher = Launcher()
        self._node = node.node_amounts(self.record)
        self._multi_node = self.record.meta.nodes > 1
        self._free_gpus = [] if self._multi_node else node.node_gpus(self.record)  # else srun hands them out
        self._free: Counter[str] = Counter()
        self._tasks: dict[str, _Task] = {}
        self._serials = itertools.count()
        self._prepare_process()
        import radical.pilot

        self._rp = radical.pilot

    def _prepare_process(self) -> None:
        scratch = self.files.scratch
        if not _PLAIN_PATH.fullmatch(scratch):
            raise NbexecError(
                f"RADICAL-Pilot cannot work in {scratch}. Set NBEXEC_HOME to a folder whose path has only "
                "letters, digits and . _ - + @."
            )
        self.files.prepare()
        configs = f"{scratch}/.radical/pilot/configs"
        os.makedirs(configs, 0o700, exist_ok=True)
        files.publish(f"{configs}/resource_nbexec.json", [json.dumps({"here": self._resource()}).encode()])
        # It starts its helpers by bare name, and its agent looks for the environment in VIRTUAL_ENV.
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        os.environ.update(RADICAL_BASE=scratch, RADICAL_CONFIG_USER_DIR=scratch)
        os.environ.setdefault("RADICAL_REPORT", "False")
        os.environ.setdefault("RADICAL_PROFILE", "False")
        is_conda = os.path.isdir(f"{sys.prefix}/conda-meta")
        os.environ.pop("VIRTUAL_ENV", None)
        os.environ["CONDA_PREFIX" if is_conda else "VIRTUAL_ENV"] = sys.prefix
        os.chdir(scratch)

    def _resource(self) -> dict[str, Any]:
        method = "SRUN" if self._multi_node else "FORK"
        endpoints = {"job_manager_endpoint": "fork://localhost/", "filesystem_endpoint": "file://localhost/"}
        return {
            "default_schema": "local",
            "schemas": {"local": endpoints},
            "default_remote_workdir": self.files.scratch,
            "resource_manager": "SLURM" if self._multi_node else "FORK",
            "agent_config": "default",
            "agent_scheduler": "CONTINUOUS",
            "agent_spawner": "POPEN",
            "launch_methods": {"order": [method], method: {}},
            "rp_version": "installed",
            "virtenv_mode": "local",
            "cores_per_node": self._node["cpus"],
            "gpus_per_node": self._node["gpus"] if self._multi_node else 0,
            "mem_per_node": self._memory_share(self._node["cpus"]),
            "fake_resources": not self._multi_node,  # the allocation says how many cores, not the machine
            "system_architecture": {"exclusive": self._multi_node},  # for `srun --exact`
        }

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        names = self._node_names()
        await asyncio.to_thread(self._start_agent)
        for name in names:
            self.nodes[name] = self._node
            self._free.update(self._node)

    def _node_names(self) -> list[str]:
        if not self._multi_node:
            return [node.node_name(self.record)]
        return subprocess.check_output(["scontrol", "show", "hostnames"], text=True, timeout=60).split()

    def _start_agent(self) -> None:
        rp = self._rp
        session = rp.Session(cfg={"base": self.files.scratch})
        self._manager = rp.TaskManager(session=session)
        self._manager.register_callback(self._task_changed)
        description = {
            "resource": "nbexec.here",
            "nodes": self.record.meta.nodes,
            "runtime": _RUNTIME_MIN,
            "exit_on_error": False,
        }
        pilot = rp.PilotManager(session=session).submit_pilots(rp.PilotDescription(description))
        self._manager.add_pilots(pilot)
        pilot.register_callback(lambda *_: self._agent_changed(pilot))
        pilot.wait([rp.PMGR_ACTIVE, *rp.FINAL])
        if pilot.state != rp.PMGR_ACTIVE:
            raise NbexecError(self._agent_ended(pilot))

    def _agent_ended(self, pilot: Any) -> str:
        return f"RADICAL-Pilot's agent ended as {pilot.state}. Its logs are in {self.files.scratch}"

    def has_room(self, folder: JobFolder) -> bool:
        return rules.fits(rules.demand(folder), self._free)

    def launch(self, folder: JobFolder, backlog: bool) -> None:
        uid, asked = f"job.{folder.id}.{next(self._serials)}", rules.demand(folder)
        wanted, count = {key: n for key, n in asked.items() if key in self._node}, asked.get("gpus", 0)
        gpus, self._free_gpus = self._free_gpus[:count], self._free_gpus[count:]
        self._tasks[uid] = _Task(folder, folder.scan().attempt, wanted, gpus)
        self._free.subtract(wanted)
        try:
            description = {
                "uid": uid,
                "executable": "/bin/sh",
                "arguments": [self._script(uid, folder, gpus)],
                "cores_per_rank": wanted["cpus"],
                "gpus_per_rank": count if self._multi_node else 0,
                "mem_per_rank": self._memory_share(wanted["cpus"]) if self._multi_node else 0,
            }
            self._manager.submit_tasks(self._rp.TaskDescription(description))
        except Exception as error:
            self._loop.call_soon(self._ended, uid, None, str(error))

    def _memory_share(self, cpus: int) -> int:
        """Return the MiB for so many CPUs. A step that names none takes all of a node's, and others wait."""
        if per_node := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
            return per_node * cpus // self._node["cpus"]
        return cpus * int(os.environ.get("SLURM_MEM_PER_CPU", 0))

    def _script(self, uid: str, folder: JobFolder, gpus: list[str]) -> str:
        """Write the script that starts a job, since RADICAL-Pilot lets a shell expand arguments."""
        argv, _ = self._launcher.prepare(self._inheritance.folder(folder.id), [])
        variables = {**self._inheritance.own, **({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})}
        lines = [
            f"unset {' '.join(_OF_ITS_AGENT)}",
            *(f"export {key}={shlex.quote(value)}" for key, value in variables.items()),
            f"exec {shlex.join(argv)} >>{shlex.quote(folder.launch_log)} 2>&1\n",
        ]
        files.publish(path := f"{self.files.scratch}/{uid}.sh", ["\n".join(lines).encode()])
        return path

    # On RADICAL-Pilot's threads

    def _task_changed(self, task: Any, state: str) -> None:
        if state in self._rp.FINAL:
            said = str(task.exception or task.stderr or "")
            self._loop.call_soon_threadsafe(self._ended, task.uid, task.exit_code, said)

    def _agent_changed(self, pilot: Any) -> None:
        if pilot.state in self._rp.FINAL:
            self._loop.call_soon_threadsafe(self.head.fail, self._agent_ended(pilot))

    # Back on the loop

    def _ended(self, uid: str, exit_code: int | None, said: str) -> None:
        if self.halted or (task := self._tasks.pop(uid, None)) is None:
            return
        self._free.update(task.wanted)
        self._free_gpus += task.gpus
        folder, fallback = task.folder, None
        if exit_code not in (0, NOT_DONE) and not folder.outcome_of(task.attempt):
            if folder.start_of(task.attempt):
                fallback = Outcome.stopped(Cause.LOST, f"RADICAL-Pilot lost it: {said or exit_code}")
            else:
                fallback = folder.failed_launch(exit_code, said)
        elif folder.scan().interrupted:
            folder.set_interrupted(False)
            fallback = Outcome.stopped(Cause.SIGNAL, "it was stopped from outside the pilot")
        self.head.stopped(folder.id, fallback)


ENGINE = RadicalEngine
