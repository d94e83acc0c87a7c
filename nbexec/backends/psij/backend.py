from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import json
import math
import os
import re
import select
import shlex
import subprocess
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbexec.backends import commands, this_machine
from nbexec.backends.base import Backend, Capability, JobSpec, QueueFull, Status, Unreachable, refuse
from nbexec.backends.psij import lsf, pbs
from nbexec.backends.slurm import flags as slurm_flags
from nbexec.backends.slurm import queue as slurm_queue
from nbexec.backends.slurm.parse_output import NO_SUCH_NODE, SUBMIT_LIMIT
from nbexec.backends.this_machine import warn_if_unshared
from nbexec.configuration import environment
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError
from nbexec.states import JobState
from nbexec.store import files, layout
from nbexec.system.processes import usable_cpus

#: What PSI/J would drop without a word, by executor.
_DROPPED = {
    "local": ("mem", "gpus", "queue", "account", "native"),
    "cobalt": ("cpus", "mem", "gpus"),
    "flux": ("mem", "queue", "account", "native"),
}
#: For these, PSI/J only writes the script and submits it. They ask for resources, and poll.
_OWN: dict[str, Any] = {"pbs": pbs, "pbs_classic": pbs, "lsf": lsf}


class PsijBackend(Backend):
    capabilities = frozenset({Capability.CANCEL})
    options = frozenset({"gpus", "queue", "account", "native", "ranks"})

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._broker: subprocess.Popen[bytes] | None = None

    @functools.cached_property
    def _executor(self) -> str:
        return self.site.variant.lower()

    @functools.cached_property
    def poll_interval(self) -> float | None:  # type: ignore[override]
        return 1.0 if self._executor == "local" else None

    @functools.cached_property
    def _slurm(self) -> slurm_queue.Queue | None:
        """PSI/J's own reader knows no reasons, and stops for good at one of several words."""
        return slurm_queue.Queue(self.site.store) if self._executor == "slurm" else None

    @functools.cached_property
    def node_hooks(self) -> str:  # type: ignore[override]
        return "nbexec.backends.slurm.node" if self._slurm else self._own.__name__ if self._own else ""

    @functools.cached_property
    def _own(self) -> Any:
        return _OWN.get(self._executor)

    @functools.cached_property
    def _work_folder(self) -> str:
        """PSI/J quotes this path wrongly, so it must need no quoting. The nodes write there."""
        places = [f"{self.site.store.run_path}/psij", os.path.expanduser("~/.psij/nbexec")]
        if not (plain := next(filter(_needs_no_quoting, places), None)):
            raise SubmitError(
                f"PSI/J cannot work in {places[0]}. Set NBEXEC_HOME to a path of ASCII letters and digits."
            )
        os.makedirs(plain, 0o700, exist_ok=True)
        files.check_private(plain, os.stat(plain))
        return plain

    def check(self, options: Options) -> None:
        name = self.site.name
        if not self._executor:
            raise OptionError("Name PSI/J's executor too, as in psij:slurm, psij:pbs or psij:local.")
        if self._executor == "rp":
            raise OptionError(f"nbexec cannot use {name!r}. Use nbexec.Pilot(engine='radical').")
        refuse(name, options, _DROPPED.get(self._executor, ()))
        native = self._native(options)
        self._check_ranks(options)
        if self._own:
            self._own.check(options, native)
        if self._slurm:
            slurm_queue.check(self.site.store)
            slurm_flags.check(dataclasses.replace(options, native=native))
        if self._slurm and "clusters" in native:
            raise OptionError(f"{name!r} cannot follow a job to another cluster. Use the backend 'slurm'.")
        in_script = [options.queue, options.account, *(() if self._slurm else (*native, *native.values()))]
        for value in in_script:
            if value is True or not (value is None or _needs_no_quoting(str(value))):
                what = "an option with no value" if value is True else repr(value)
                raise OptionError(
                    f"The backend {name!r} cannot pass {what} on as it is. Nothing was submitted. "
                    "PSI/J takes only values made of ASCII letters, digits and @%+=:,./_-"
                )
        if self._executor != "local":
            warn_if_unshared(self.site.store.root)
        self._ask("ready")

    def _check_ranks(self, options: Options) -> None:
        spread = layout.of(vars(options))
        if self._executor == "local":
            this_machine.check(options, usable_cpus())
        elif spread and spread.nodes > 1 and not self.node_hooks:
            raise OptionError(
                f"On {self.site.name!r}, a job's ranks must share one node, not {spread.nodes}. "
                "Nothing was submitted. Leave `nodes` out."
            )

    def submit(self, spec: JobSpec) -> str:
        name, native = re.sub(r"[^A-Za-z0-9_.-]+", "_", spec.name)[:64], self._native(spec)
        asked: dict[str, Any] = {key: getattr(spec, key) for key in ("mem", "gpus", "queue", "account")}
        asked["cpus"] = (spec.cpus or 1) * spec.layout.ranks if spec.layout else spec.cpus
        asked["minutes"] = spec.time and math.ceil(spec.time / 60)
        env, extra = environment.outside_allocation(spec.env), None
        if self._slurm:
            # PSI/J takes no bare flags, misquotes names and paths, and its #SBATCH lines lose to SBATCH_*.
            own = {"job-name": spec.name, "chdir": spec.folder, "output": slurm_flags.literal(str(spec.log))}
            own |= {"error": own["output"], "open-mode": "append"}
            extra = slurm_flags.spell(
                own | slurm_flags.resources(dataclasses.replace(spec, native=native), [])
            )
            env, native, asked = slurm_queue.for_sbatch(env), {}, dict.fromkeys(asked)
        elif self._own:
            extra = self._own.flags(spec, name, native, is_torque=self._executor == "pbs_classic")
            asked["account"] = None if self._own is lsf else spec.account  # PSI/J takes it for a group too
        # PSI/J's own redirection fails on a space, and truncates.
        argv = [spec.argv[0], "-c", 'exec "${@:2}" >>"$1" 2>&1', "nbexec", str(spec.log), *spec.argv]
        try:
            return self._ask("submit", argv=argv, name=name, env=env, native=native, extra=extra, **asked)
        except commands.CommandFailed as error:
            self._explain_refusal(spec, error)
            raise

    def _explain_refusal(self, spec: JobSpec, error: commands.CommandFailed) -> None:
        if self._slurm:
            if (full := SUBMIT_LIMIT.search(error.said)) and slurm_queue.has_jobs():
                raise QueueFull(f"Slurm takes no more jobs for now ({full[0]})") from None
            if spec.gpus and NO_SUCH_NODE.search(error.said):
                slurm_queue.check_gpus(spec.gpus, spec.queue)
            with slurm_queue.outages():
                raise error
        if self._own:
            with commands.outages(self._own.DOWN, full=self._own.FULL):
                raise error

    def poll(self, native_ids: Collection[str]) -> Mapping[str, Status]:
        if self._slurm:
            statuses = self._slurm.poll(native_ids)
        elif self._own:
            statuses = self._own.poll(native_ids)
        else:
            heard = self._ask("poll", native_ids=list(native_ids))
            statuses = {native_id: Status(**fields) for native_id, fields in heard.items()}
        # PSI/J's script always succeeds, and leaves the command's exit code in a file.
        for native_id in native_ids:
            status = statuses.get(native_id, Status(JobState.DONE))
            if status.state is JobState.DONE and (code := self._exit_code(native_id)):
                statuses[native_id] = dataclasses.replace(status, state=JobState.FAILED, exit_code=code)
        return {native_id: _with_signal(status) for native_id, status in statuses.items()}

    def find(self, job_id: str) -> str | None:
        return self._slurm.find(job_id) if self._slurm else None

    def cancel(self, native_id: str) -> None:
        self._ask("cancel", native_id=native_id)

    def cancel_many(self, native_ids: Sequence[str]) -> None:
        if self._slurm:
            self._slurm.cancel(native_ids)
        else:
            super().cancel_many(native_ids)

    def close(self) -> None:
        with self._lock:
            self._end_broker()

    def _native(self, asked: Options | JobSpec) -> dict[str, Any]:
        """Keys may carry PSI/J's prefix, as in `slurm.qos`."""
        prefix = self._executor.removesuffix("_classic") + "."
        native = {key.removeprefix(prefix): value for key, value in asked.native.items()}
        if foreign := next((key for key in native if "." in key), None):
            raise OptionError(f"{self.site.name!r} would ignore {foreign!r}, which is another executor's.")
        if self._slurm:
            return slurm_flags.native_options(dataclasses.replace(asked, native=native))
        return {key.lstrip("-"): value for key, value in native.items() if value is not False}

    def _exit_code(self, native_id: str) -> int:
        text = files.read_text(f"{self._work_folder}/{self._executor}/{native_id}.ec").strip()
        return int(text) if text.isdecimal() else 0

    def _ask(self, verb: str, **arguments: Any) -> Any:
        with self._lock:
            if self._broker is None or self._broker.poll() is not None:
                self._end_broker()
                self._broker = self._start_broker()
            broker = self._broker
            assert broker.stdin and broker.stdout
            try:
                broker.stdin.write(json.dumps([verb, arguments]).encode() + b"\n")
                broker.stdin.flush()
                if not select.select([broker.stdout], [], [], commands.TIMEOUT_S)[0]:
                    raise Unreachable(f"PSI/J gave no answer within {commands.TIMEOUT_S:g} s.")
                worked, answer = json.loads(broker.stdout.readline())
            except BaseException as error:
                self._end_broker()  # its late answer would be taken for the next one
                if isinstance(error, OSError | ValueError):
                    raise Unreachable(f"PSI/J's process ended. See {self._work_folder}/psij.log.") from None
                raise
        if not worked:
            raise commands.CommandFailed(f"PSI/J ({self._executor})", answer)
        return answer

    def _start_broker(self) -> subprocess.Popen[bytes]:
        found = importlib.util.find_spec("psij")
        if not (found and found.origin):
            raise SubmitError(
                f"The backend {self.site.name!r} needs PSI/J. Install it with `pip install psij-python`."
            )
        library = os.path.dirname(os.path.dirname(found.origin))
        arguments = self._executor, self._work_folder, library
        with open(f"{self._work_folder}/psij.log", "ab") as log:
            return subprocess.Popen(
                self.site.store.code.command("nbexec.backends.psij.broker", *arguments),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._work_folder,
                start_new_session=True,  # psij:local's jobs join its process group
            )

    def _end_broker(self) -> None:
        broker, self._broker = self._broker, None
        if broker:
            with contextlib.suppress(OSError), broker:
                broker.kill()


def _needs_no_quoting(text: str) -> bool:
    return shlex.quote(text) == text


def _with_signal(status: Status) -> Status:
    """Undo a shell's way of reporting death by a signal, as 128 and its number."""
    code = status.exit_code or 0
    return dataclasses.replace(status, exit_code=128 - code) if 128 < code < 160 else status
