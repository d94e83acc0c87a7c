from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbexec.backends import arrays, commands
from nbexec.backends.base import Backend, Capability, JobSpec, QueueFull, Status, Unreachable
from nbexec.backends.slurm import flags, parse_output, queue
from nbexec.backends.slurm.parse_output import Id
from nbexec.configuration.options import Options
from nbexec.errors import SubmitError, warn
from nbexec.store import files, layout, steps

_OF_ONE_USER = re.compile(r"AssocMax|PerUser")
_TABLE_FULL = "temporarily unable to accept job"  # sbatch says so, and tries again for two minutes
_TOO_LARGE = re.compile(
    r"Requested (node configuration is not available|time limit is invalid)"
    r"|\w*Max(Wall|Mem)\w*Per(Job|Node)\w*"
)
_LARGEST_ARRAY = 2000  # its script holds a line for each task


class SlurmBackend(Backend):
    capabilities = frozenset(Capability)
    options = frozenset({"gpus", "queue", "account", "native", "ranks"})
    node_hooks = "nbexec.backends.slurm.node"

    def __init__(self) -> None:
        self._largest: dict[str, int] = {}  # array, by cluster
        self._array_size = _LARGEST_ARRAY  # how many tasks the submit limits are likely to let in
        self._allowed: set[tuple[object, ...]] = set()  # accounts and queues that have taken a job
        self._tried: set[tuple[str, ...]] = set()  # the requests of last steps

    @functools.cached_property
    def _queue(self) -> queue.Queue:
        return queue.Queue(self.site.store)

    def check(self, options: Options) -> None:
        queue.check(self.site.store)
        flags.check(options)
        if options.steps:
            self._check_last_step(options)

    def _check_last_step(self, options: Options) -> None:
        """Warn now of what Slurm would refuse only once the job has run out of all the other steps."""
        most = steps.at_last_step(vars(options))
        sizes = {key: most[key] for key in ("cpus", "mem", "gpus", "time", "queue", "account", "native")}
        spec = JobSpec("", "", (), {}, Path(), Path(), layout=layout.of(most), **sizes)
        if (asked := tuple(flags.spell(flags.resources(spec, [])))) not in self._tried:
            self._tried.add(asked)
            with contextlib.suppress(SubmitError):  # the submit will say what is wrong with Slurm itself
                said = queue.ask("sbatch", "--test-only", "--wrap=true", *asked, check=False).stderr
                if why := _TOO_LARGE.search(said):
                    warn(f"Slurm would refuse this job with its last step of `mem` or `time`: {why[0]}.")

    def submit(self, spec: JobSpec) -> str:
        return str(self._submit_one(spec, []))

    def submit_array(self, specs: Sequence[JobSpec], limit: int | None) -> Sequence[str]:
        arrays.prune(queue.array_home(self.site.store))

        def submit_part(rest: Sequence[JobSpec], previous: str | None) -> list[str]:
            waits = [f"afterany:{Id.parse(previous).job}"] if limit and previous else []
            return [str(one) for one in self._submit_part(rest, limit, waits)]

        return arrays.submit_in_parts(specs, submit_part, lambda ids: queue.act("scancel", on=ids))

    def poll(self, native_ids: Collection[str]) -> Mapping[str, Status]:
        return self._queue.poll(native_ids)

    def find(self, job_id: str) -> str | None:
        return self._queue.find(job_id)

    def cancel_many(self, native_ids: Sequence[str]) -> None:
        self._queue.cancel(native_ids)

    def hold(self, native_id: str) -> None:
        self._queue.set_held([native_id], True)

    def release_many(self, native_ids: Sequence[str]) -> None:
        self._queue.set_held(native_ids, False)

    def _submit_one(self, spec: JobSpec, waits: list[str]) -> Id:
        # With `exec`, Slurm's signals reach the worker, and no shell exits ahead of it.
        script = f"#!/bin/bash\nexec {shlex.join(spec.argv)}\n"
        own = {"job-name": spec.name, "output": flags.literal(str(spec.log))}
        return self._sbatch(spec, str(spec.folder), script, own, waits)

    def _submit_part(self, specs: Sequence[JobSpec], limit: int | None, waits: list[str]) -> list[Id]:
        """Submit one array, halving it until it fits the submit limits."""
        first = specs[0]
        cluster = str(flags.native_options(first).get("clusters", "")).partition(",")[0]
        if cluster not in self._largest:
            self._largest[cluster] = queue.largest_array(cluster)
        if not self._largest[cluster]:
            return [self._submit_one(first, waits)]
        size = wanted = min(len(specs), self._largest[cluster], self._array_size)
        folder = arrays.create(queue.array_home(self.site.store), specs[:size])
        while True:
            own = {
                "job-name": re.sub(r"\[\d+\]$", "", first.name),
                # A backslash turns patterns off. Then only the script's own redirection is left.
                "output": os.devnull if "\\" in folder else f"{flags.literal(folder)}/%a",
                "array": f"0-{size - 1}" + (f"%{limit}" if limit else ""),
            }
            script = "#!/bin/bash\n" + arrays.script(folder, specs[:size], "SLURM_ARRAY_TASK_ID")
            try:
                array = self._sbatch(first, folder, script, own, waits, size)
            except SubmitError as error:
                if isinstance(error, QueueFull):
                    self._array_size = max(1, size // 2)
                if size == 1 or not isinstance(error, QueueFull):
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                arrays.shorten(folder, size, self._array_size)
                size = self._array_size
            else:
                if size == wanted:
                    self._array_size = min(self._array_size * 2, _LARGEST_ARRAY)
                return [array._replace(task=index) for index in range(size)]

    def _sbatch(
        self, spec: JobSpec, folder: str, script: str, own: dict[str, Any], waits: list[str], size: int = 1
    ) -> Id:
        path = f"{folder}/sbatch.sh"
        files.publish(path, [os.fsencode(script)])
        own = {"parsable": True, "chdir": folder, "open-mode": "append", **own}
        account = (spec.account, spec.queue, str(spec.native))
        after, was_idle = flags.dependencies(spec.after, spec.may_fail), False
        while True:
            argv = ["sbatch", *flags.spell({**own, **flags.resources(spec, [*after, *waits])}), path]
            try:
                accepted = self._run_sbatch(argv, spec, folder)
            except commands.CommandFailed as error:
                if after and "Job dependency problem" in error.said:
                    after = []  # Slurm has forgotten one of them; the worker checks them all
                    continue
                full = parse_output.SUBMIT_LIMIT.search(error.said)
                if not full and _TABLE_FULL not in error.said:
                    if spec.gpus and parse_output.NO_SUCH_NODE.search(error.said):
                        queue.check_gpus(spec.gpus, spec.queue)
                    raise
                # A limit of zero is how sites close an account, and waiting would not help.
                untried = size == 1 and account not in self._allowed
                if full and _OF_ONE_USER.search(full[0]) and untried and not queue.has_jobs():
                    if was_idle:
                        raise
                    was_idle = True  # the last job may have ended just now
                    continue
                why = full[0] if full else "MaxJobCount"
                raise QueueFull(f"Slurm takes no more jobs for now ({why})") from None
            self._allowed.add(account)
            return accepted

    def _run_sbatch(self, argv: list[str], spec: JobSpec, folder: str) -> Id:
        try:
            with queue.outages():
                done = commands.run(argv, env=queue.for_sbatch(spec.env), cwd=folder, abort_on=_TABLE_FULL)
            if (accepted := parse_output.submitted(done.stdout)) is None:
                raise commands.Unanswered(f"sbatch gave no job id: {(done.stdout + done.stderr).strip()}")
        except commands.Unanswered as error:
            with contextlib.suppress(SubmitError):
                if found := self._queue.find(spec.id, fresh=True):
                    return Id.parse(found)._replace(task=None)
            raise Unreachable(str(error)) from None
        for line in done.stderr.splitlines():
            if "warning" in line.lower():
                warn(line)
        return accepted
