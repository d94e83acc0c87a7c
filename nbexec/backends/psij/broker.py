"""PSI/J lives in this process, which answers lines of JSON and ends with its client.

Importing psij replaces the SIGCHLD handler, its commands have no timeout and take the process's own
environment, and its local jobs share the process group. None of that may touch a kernel.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

from nbexec.backends import commands
from nbexec.configuration import environment

_STATES = {
    "QUEUED": "queued",
    "ACTIVE": "running",
    "COMPLETED": "done",
    "FAILED": "failed",
    "CANCELED": "cancelled",
}
_NEVER_S = 10**9
_KEEP_FILES_S = 30 * 86400


class Broker:
    def __init__(self, name: str, folder: str) -> None:
        import psij
        from psij.executors.batch import batch_scheduler_executor as batch

        self._psij, self._name, self._folder = psij, name, folder
        self._jobs: dict[str, Any] = {}
        self._extra: list[str] = []
        self._timed = False
        # Its poller stays asleep: it calls a missing job a success, and fails all after three bad queries.
        config = batch.BatchSchedulerExecutorConfig(
            work_directory=Path(folder), initial_queue_polling_delay=_NEVER_S, keep_files=True
        )
        self._executor: Any = psij.JobExecutor.get_instance(name, config=config)
        self._batch = isinstance(self._executor, batch.BatchSchedulerExecutor)
        if self._batch:
            self._adapt(self._executor)

    def _adapt(self, executor: Any) -> None:
        generate, command = executor.generate_submit_script, executor.get_submit_command

        def generate_submit_script(job: Any, context: dict[str, Any], file: Any) -> None:
            if self._timed:
                context["duration"] = context["formatted_job_duration"]  # Cobalt's template reads this
            else:
                context["formatted_job_duration"] = None  # the queue's default, not PSI/J's ten minutes
            # No shell may end at SIGTERM, or the scheduler kills the worker before it has cleaned up.
            line = shlex.join([job.spec.executable, *job.spec.arguments])
            context["psij"]["launch_command"] = ["eval", f"trap : TERM; {line}"]
            if self._extra:  # else it would ask for its default resources
                job.spec.resources = None
            generate(job, context, file)

        def get_submit_command(job: Any, path: Path) -> list[str]:
            program, *rest = command(job, path)
            commands.require(program)
            if self._name == "lsf":  # it reads a script's #BSUB lines only from its standard input
                return ["sh", "-c", 'exec "$@" <"$0"', *rest, program, *self._extra]
            return [program, *self._extra, *rest]

        executor.generate_submit_script = generate_submit_script
        executor.get_submit_command = get_submit_command

    def ready(self) -> None:
        """Answer, which shows that the executor loads."""

    def submit(
        self, argv: list[str], name: str, env: dict[str, str], extra: list[str] | None, **asked: Any
    ) -> str:
        """Queue a job. With `extra` flags for the scheduler, PSI/J asks for no CPUs, memory or GPUs."""
        psij, prefix = self._psij, self._name.removesuffix("_classic")
        spec = psij.JobSpec(name=name, executable=argv[0], arguments=argv[1:], directory=Path(self._folder))
        if extra is None:
            spec.resources = psij.ResourceSpecV1(
                process_count=1,
                cpu_cores_per_process=asked["cpus"] or (1 if self._name == "flux" else None),
                gpu_cores_per_process=asked["gpus"] or None,
                memory=asked["mem"],
            )
        spec.attributes = psij.JobAttributes(
            duration=timedelta(minutes=asked["minutes"] or 0),  # to Flux, zero is no limit
            queue_name=asked["queue"],
            account=asked["account"],
            custom_attributes={f"{prefix}.{key}": value for key, value in asked["native"].items()},
        )
        job = psij.Job(spec)
        self._extra, self._timed = extra or [], bool(asked["minutes"])
        environment.replace(env)
        self._executor.submit(job)
        if job.native_id is None:  # Flux answers later
            status = job.wait(target_states=[psij.JobState.QUEUED])
            if job.native_id is None:
                raise RuntimeError(status.message)
        if not self._batch:
            self._jobs[str(job.native_id)] = job
        return str(job.native_id)

    def poll(self, native_ids: list[str]) -> dict[str, dict[str, Any]]:
        if self._batch:
            done = commands.run(self._executor.get_status_command(native_ids), check=False)
            said = done.stdout + done.stderr if done.returncode else done.stdout
            # Cobalt's reader knows "no such jobs" only by these words.
            said = said or ("PSIJ: Unknown error" if done.returncode else "")
            statuses = self._executor.parse_status_output(done.returncode, said)
        else:
            jobs = {native_id: self._job(native_id) for native_id in native_ids}
            statuses = {native_id: job.status for native_id, job in jobs.items() if job}
        return {
            native_id: {
                "state": _STATES.get(str(status.state)),
                "reason": (status.message or "").strip()[-300:],
                "exit_code": status.exit_code,
            }
            for native_id, status in statuses.items()
            if native_id in native_ids
        }

    def cancel(self, native_id: str) -> None:
        if self._batch:
            commands.run(self._executor.get_cancel_command(native_id))
        elif (job := self._job(native_id)) and not job.status.state.final:
            self._executor.cancel(job)

    def _job(self, native_id: str) -> Any:
        if native_id not in self._jobs:
            if self._name == "local" and not self._is_ours(int(native_id)):
                return None
            job = self._psij.Job()
            # Flux prints an id in base 58, and wants it back as a number.
            number = sys.modules["flux.job"].JobID(native_id) if self._name == "flux" else None
            self._executor.attach(job, number or native_id)
            self._jobs[native_id] = job
        return self._jobs[native_id]

    def _is_ours(self, pid: int) -> bool:
        """PSI/J would attach to whatever process has that id now, and kill it on a cancel."""
        try:
            return any(word.startswith(f"{self._folder}/") for word in psutil.Process(pid).cmdline()[1:2])
        except psutil.Error:
            return False


def _prune(folder: str) -> None:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if time.time() - entry.stat().st_mtime > _KEEP_FILES_S:
                os.unlink(entry.path)


def _describe(error: BaseException) -> str:
    cause = getattr(error, "exception", None) or error.__cause__
    return (str(error).strip() or repr(error)) + (f": {cause}" if cause else "")


def main(argv: Sequence[str]) -> int:
    name, folder, library = argv
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if library not in sys.path:
        sys.path.append(library)
    # PSI/J would import RADICAL-Pilot, which takes seconds and writes to the home folder.
    sys.modules["radical.pilot"] = sys.modules["radical"] = None  # type: ignore[assignment]
    _prune(f"{folder}/{name}")
    broker = None
    for line in requests:
        verb, arguments = json.loads(line)
        try:
            broker = broker or Broker(name, folder)
            answer = [True, getattr(broker, verb)(**arguments)]
        except Exception as error:
            answer = [False, _describe(error)]
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # an executor's threads may not be daemons
