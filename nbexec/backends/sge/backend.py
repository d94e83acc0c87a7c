from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence

from nbexec.backends import arrays, commands
from nbexec.backends.base import Backend, Capability, JobSpec, QueueFull, Status, Unreachable
from nbexec.backends.sge import flags, queue
from nbexec.backends.shared_disk import warn_if_unshared
from nbexec.configuration.options import Options
from nbexec.errors import SubmitError
from nbexec.store import files

_FULL = re.compile(r"only \d+ jobs are allowed", re.IGNORECASE)
_LARGEST_ARRAY = 2000  # its script holds a line for each task
# With -notify, SIGUSR1 comes ahead of a suspension and must end nothing. SIGUSR2 comes ahead of a kill.
_PRELUDE = "#!/bin/bash\ntrap '' USR1\n"


class GridEngineBackend(Backend):
    capabilities = frozenset(Capability)
    options = frozenset({"gpus", "queue", "account", "native", "ranks"})
    node_hooks = "nbexec.backends.sge.node"

    def __init__(self) -> None:
        self._cell = flags.Cell()

    def check(self, options: Options) -> None:
        for program in ("qsub", "qconf"):  # PBS has a qsub too
            commands.require(program)
        self._cell.check(options)
        warn_if_unshared(self.site.store.root)

    def submit(self, spec: JobSpec) -> str:
        script = f"exec >>{shlex.quote(str(spec.log))} 2>&1\nexec {shlex.join(spec.argv)}\n"
        return self._qsub(spec, str(spec.folder), script, [])

    def submit_array(self, specs: Sequence[JobSpec], limit: int | None) -> Sequence[str]:
        home, size = self._arrays, min(_LARGEST_ARRAY, self._cell.largest_array)
        arrays.prune(home)

        def submit_part(rest: Sequence[JobSpec], previous: str | None) -> list[str]:
            part = rest[:size]
            folder = arrays.create(home, part, first=1)
            own = ["-t", f"1-{len(part)}", *(["-tc", str(limit)] if limit else [])]
            try:
                script = arrays.script(folder, part, "SGE_TASK_ID", first=1)
                array = self._qsub(part[0], folder, script, own, [previous] if limit and previous else [])
            except SubmitError:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            return [f"{array}.{task}" for task in range(1, len(part) + 1)]

        return arrays.submit_in_parts(specs, submit_part, self.cancel_many)

    def _qsub(
        self, spec: JobSpec, folder: str, script: str, own: list[str], waits: Sequence[str] = ()
    ) -> str:
        files.publish(path := f"{folder}/qsub.sh", [os.fsencode(_PRELUDE + script)])
        name = queue.job_name(spec.name, folder)
        # A dependency only says that a job has ended. The worker checks how.
        after = ",".join(dict.fromkeys(each.partition(".")[0] for each in (*spec.after, *waits)))
        argv = ["-terse", "-N", name, *own, *(["-hold_jid", after] if after else []), *self._cell.flags(spec)]
        try:
            said = queue.ask("qsub", *argv, path).stdout
        except commands.Unanswered as error:
            with contextlib.suppress(SubmitError):
                if found := self.find(spec.id):
                    return found.partition(".")[0]
            raise Unreachable(str(error)) from None
        except commands.CommandFailed as error:
            if full := _FULL.search(error.said):
                raise QueueFull(f"Grid Engine takes no more jobs for now ({full[0]})") from None
            raise
        if not (ids := re.findall(r"^(\d+)(?:\.[-\d:]+)?\s*$", said, re.MULTILINE)):
            raise SubmitError(f"qsub gave no job id: {said.strip()}")
        return str(ids[-1])

    @property
    def _arrays(self) -> str:
        return f"{self.site.store.run_path}/sge"

    def poll(self, native_ids: Collection[str]) -> Mapping[str, Status]:
        return queue.poll(native_ids, self._arrays)

    def find(self, job_id: str) -> str | None:
        rows = sorted(queue.listing(self._arrays).items(), key=lambda each: "r" in each[1].state)
        return {row.owner: native_id for native_id, row in rows}.get(job_id)

    def cancel(self, native_id: str) -> None:
        self.cancel_many([native_id])

    def cancel_many(self, native_ids: Sequence[str]) -> None:
        queue.act("qdel", native_ids)

    def hold(self, native_id: str) -> None:
        queue.act("qhold", [native_id])

    def release(self, native_id: str) -> None:
        self.release_many([native_id])

    def release_many(self, native_ids: Sequence[str]) -> None:
        queue.act("qrls", native_ids)
