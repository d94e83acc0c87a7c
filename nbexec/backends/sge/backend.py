"""Drives Grid Engine through its commands. A native id is `29`, or `29.3` for a task of an array."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from nbexec.backends import arrays, commands
from nbexec.backends.base import (
    Backend,
    Capability,
    JobSpec,
    Status,
    Unreachable,
    refuse_more_gpus,
    warn_of_tasks,
)
from nbexec.backends.this_machine import warn_if_unshared
from nbexec.configuration import environment
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError, warn
from nbexec.states import Cause, JobState
from nbexec.store import files, layout
from nbexec.store.records import JOB_ID

_FULL = re.compile(r"only \d+ jobs are allowed", re.IGNORECASE)
_LARGEST_ARRAY = 2000  # its script holds a line for each task
# With -notify, SIGUSR1 comes ahead of a suspension and must end nothing. SIGUSR2 comes ahead of a kill.
_PRELUDE = "#!/bin/bash\ntrap '' USR1\n"
_GPUS = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")
_MEMORY = ("m_mem_free", "mem_free", "h_rss", "virtual_free", "h_vmem")
_OURS = {
    **{"N": "use `name`", "h": "use `hold`", "r": "use `retries`", "hold_jid": "use `after`"},
    **dict.fromkeys(("t", "tc"), "use `--each` or `sweep`, with `limit`"),
    **dict.fromkeys(("wd", "cwd"), "use `workdir`"),
    **dict.fromkeys(("o", "e", "i", "j"), "nbexec keeps a job's output itself: see `job.stdout`"),
    **dict.fromkeys(("b", "S", "C", "sync", "terse", "verify", "clear"), "nbexec could not follow the job"),
}
_DOWN = re.compile(r"unable to (contact|send message to) qmaster")
_UNANSWERED = re.compile(r"failed receiving gdi request")
_OVER = re.compile(r"does not exist|already in deletion")
_MOST_EXPLAINED = 10  # each costs a call, and the next poll goes on


class GridEngineBackend(Backend):
    capabilities = frozenset(Capability)
    options = frozenset({"gpus", "queue", "account", "native", "ranks"})
    node_hooks = "nbexec.backends.sge.node"

    def __init__(self) -> None:
        self._cell = Cell()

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
        name = job_name(spec.name, folder)
        # A dependency only says that a job has ended. The worker checks how.
        after = ",".join(dict.fromkeys(each.partition(".")[0] for each in (*spec.after, *waits)))
        argv = ["-terse", "-N", name, *own, *(["-hold_jid", after] if after else []), *self._cell.flags(spec)]
        try:
            said = ask("qsub", *argv, path).stdout
        except commands.Unanswered as error:
            with contextlib.suppress(SubmitError):
                if found := self.find(spec.id):
                    return found.partition(".")[0]
            raise Unreachable(str(error)) from None
        if not (ids := re.findall(r"^(\d+)(?:\.[-\d:]+)?\s*$", said, re.MULTILINE)):
            raise SubmitError(f"qsub gave no job id: {said.strip()}")
        return str(ids[-1])

    @property
    def _arrays(self) -> str:
        return f"{self.site.store.run_path}/sge"

    def poll(self, native_ids: Collection[str]) -> Mapping[str, Status]:
        return poll(native_ids, self._arrays)

    def find(self, job_id: str) -> str | None:
        rows = sorted(listing(self._arrays).items(), key=lambda each: "r" in each[1].state)
        return {row.owner: native_id for native_id, row in rows}.get(job_id)

    def cancel_many(self, native_ids: Sequence[str]) -> None:
        act("qdel", native_ids)

    def hold(self, native_id: str) -> None:
        act("qhold", [native_id])

    def release_many(self, native_ids: Sequence[str]) -> None:
        act("qrls", native_ids)


# Asking for resources. Each site has its own names for GPUs and parallel environments.


def _native(asked: Options | JobSpec) -> dict[str, Any]:
    native = {key.strip().lstrip("-"): value for key, value in asked.native.items() if value is not False}
    for key in native.keys() & _OURS.keys():
        raise OptionError(f"Grid Engine's option {key!r} cannot go through `native`: {_OURS[key]}.")
    for key, same in {"q": "queue", "h_rt": "time"}.items():
        if getattr(asked, same) and (key in native or f"{key}=" in str(native.get("l"))):
            raise OptionError(f"Grid Engine's {key!r} and `{same}` are both set. Give only one of them.")
    return native


class Cell:
    """Asks Grid Engine about its configuration, once."""

    def __init__(self) -> None:
        self._gpus_fit: set[tuple[object, ...]] = set()

    @functools.cached_property
    def _resources(self) -> dict[str, str]:
        """Say how each is consumed: YES is for each slot."""
        rows = (line.split() for line in ask("qconf", "-sc").stdout.splitlines() if line[:1] != "#")
        return {row[0]: row[5] for row in rows if row[5:]}

    @functools.cached_property
    def _environments(self) -> dict[str, dict[str, str]]:
        names = ask("qconf", "-spl", check=False).stdout.split()
        return {
            n: dict(re.findall(r"^(\w+) +(\S+)", ask("qconf", "-sp", n).stdout, re.MULTILINE)) for n in names
        }

    @functools.cached_property
    def largest_array(self) -> int:
        found = re.search(r"^max_aj_tasks +([1-9]\d*)", ask("qconf", "-sconf").stdout, re.MULTILINE)
        return int(found[1]) if found else 10**9

    def check(self, options: Options) -> None:
        native, spread = _native(options), layout.of(vars(options))
        slots = self._slots(options, spread)
        if own := str(native.get("pe", "")).split()[1:]:
            is_spread = (
                self._environments.get(native["pe"].split()[0], {}).get("allocation_rule") != "$pe_slots"
            )
            warn_of_tasks(options, f"pe={native['pe']}" if is_spread and own != ["1"] else "")
        if options.gpus and (key := (options.gpus, options.queue, *slots)) not in self._gpus_fit:
            name, where = self._gpu_name(), ["-q", options.queue] if options.queue else []
            done = ask(
                "qsub", "-w", "v", *where, "-l", f"{name}={options.gpus}", "-b", "y", "true", check=False
            )
            offers = re.findall(rf"offers only \w+:{name}=(\d+)", done.stdout + done.stderr)
            if done.returncode and offers:
                refuse_more_gpus(options.gpus, max(map(int, offers)), options.queue)
            if spread and spread.nodes > 1 and self._resources[name] == "JOB":
                warn(
                    f"Grid Engine counts `{name}` once for a job, so it reserves GPUs only on the first node."
                )
            self._gpus_fit.add(key)

    def _gpu_name(self) -> str:
        if name := next(filter(self._resources.__contains__, _GPUS), None):
            return name
        raise OptionError(
            f"This Grid Engine has no resource named {' or '.join(_GPUS)}. Nothing was submitted. "
            "Leave `gpus` out, and give the site's name for them, as in --native l=NAME=1."
        )

    def _slots(self, asked: Options | JobSpec, spread: layout.Layout | None) -> list[str]:
        spread, chosen = spread or layout.Layout(1, 1), str(_native(asked).get("pe", "")).split()
        total = spread.ranks * (asked.cpus or 1)
        if chosen[1:] and total > 1 and chosen[1:] != [str(total)]:
            raise OptionError(f"The job needs {total} slots, not {chosen[1]}. Write --native pe={chosen[0]}.")
        if chosen or total == 1:
            return chosen and ["-pe", chosen[0], *(chosen[1:] or [str(total)])]
        rules = (
            ["$pe_slots", str(total)] if spread.nodes == 1 else [str(total // spread.nodes), "$round_robin"]
        )
        usable = sorted(self._environments.items(), key=lambda each: each[0] not in ("smp", "mpi"))
        for rule in rules:
            for name, each in usable:
                if each["allocation_rule"] == rule and (
                    spread.nodes == 1 or each["control_slaves"] == "TRUE"
                ):
                    return ["-pe", name, str(total)]
        raise OptionError(
            f"No parallel environment gives {total} slots on {spread.nodes} node(s). Nothing was submitted. "
            f"Choose one with --native pe=NAME. There are: {', '.join(self._environments) or 'none'}."
        )

    def _requests(self, spec: JobSpec) -> dict[str, object]:
        slots = (spec.layout.per_node if spec.layout else 1) * (spec.cpus or 1)
        requests: dict[str, object] = {"h_rt": math.ceil(spec.time / 60) * 60} if spec.time else {}
        if spec.mem:
            name = next((each for each in _MEMORY if self._resources.get(each, "NO") != "NO"), "mem_free")
            share = slots if self._resources.get(name) == "YES" else 1
            requests[name] = f"{math.ceil(spec.mem / share / 2**20)}M"
        if spec.gpus:
            share = slots if self._resources[name := self._gpu_name()] == "YES" else 1
            if spec.gpus % share:
                raise OptionError(
                    f"This Grid Engine counts `{name}` for each slot, and {spec.gpus} GPU(s) do not divide "
                    f"among {slots} slots. Ask for as many CPUs as GPUs."
                )
            requests[name] = spec.gpus // share
        return requests

    def flags(self, spec: JobSpec) -> list[str]:
        argv = ["-S", "/bin/bash", "-b", "n", "-C", "", "-wd", "/", "-j", "y", "-o", "/dev/null", "-notify"]
        argv += [
            "-r",
            "y" if spec.retries else "n",
            *(["-h"] if spec.hold else []),
            *self._slots(spec, spec.layout),
        ]
        argv += [word for name, amount in self._requests(spec).items() for word in ("-l", f"{name}={amount}")]
        argv += ["-q", spec.queue] if spec.queue else []
        if spec.account:
            is_project = spec.account in ask("qconf", "-sprjl", check=False).stdout.split()
            argv += ["-P" if is_project else "-A", spec.account]
        for key, value in _native(spec).items():
            if key in self._resources and len(key) > 2:  # as in h_vmem=4G
                argv += ["-l", key if value is True else f"{key}={value}"]
            elif key != "pe":
                argv += [f"-{key}", *(() if value is True else shlex.split(str(value)))]
        return argv


# Asking about jobs


class Row(NamedTuple):
    state: str
    owner: str | None


def ask(*argv: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    with commands.outages(_DOWN, _UNANSWERED, _FULL):
        done = commands.run(argv, env=environment.outside_allocation(os.environ), cwd="/", check=check)
        if _DOWN.search(done.stderr):
            raise commands.CommandFailed(argv[0], done.stderr.strip())
    return done


def act(program: str, native_ids: Sequence[str]) -> None:
    """Run a command on jobs. That one is over already is no error."""
    done = ask(program, *native_ids, check=False)
    lines = (done.stdout + done.stderr).splitlines()
    if done.returncode and not any(map(_OVER.search, lines)):
        raise commands.CommandFailed(program, "\n".join(lines))


def job_name(name: str, folder: str) -> str:
    """Return a name that ends with the folder's, since a listing shows no more of a job than that."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", re.sub(r"\[\d+\]$", "", name))[:40]
    return f"{'' if plain[:1].isalpha() else '_'}{plain}.{os.path.basename(folder)}"


def _owner(name: str, task: str, array_home: str) -> str | None:
    folder = name.rpartition(".")[2]
    found = arrays.job_id(f"{array_home}/{folder}", int(task)) if task.isdecimal() else folder
    return found if JOB_ID.fullmatch(found or "") else "another job"


def listing(array_home: str, *more: str) -> dict[str, Row]:
    rows = {}
    for job in ElementTree.fromstring(ask("qstat", "-xml", "-g", "d", *more).stdout).iter("job_list"):
        number, task, name, state = (
            job.findtext(tag, "") for tag in ("JB_job_number", "tasks", "JB_name", "state")
        )
        rows[f"{number}.{task}" if task else number] = Row(state, _owner(name, task, array_home))
    return rows


def poll(native_ids: Collection[str], array_home: str) -> dict[str, Status]:
    rows = listing(array_home)
    listed = {each: rows[each] for each in native_ids if each in rows}
    is_running = any("r" in row.state for row in listed.values())
    unheard = listing(array_home, "-f", "-qs", "u", "-s", "r") if is_running else {}
    waiting = dict.fromkeys(each.partition(".")[0] for each, row in listed.items() if "q" in row.state)
    reasons = _reasons(list(waiting)) if waiting else {}
    # A job that waits for another has an `h` too, and its wait may have ended since the listing.
    unexplained = (each for each, row in listed.items() if "h" in row.state)
    is_unclear = any(
        "dependency" not in reasons.get(each.partition(".")[0], ("",))[0] for each in unexplained
    )
    held = {each for who in ("hu", "ho", "hs") * is_unclear for each in listing(array_home, "-s", who)}
    statuses = {}
    for native_id, (letters, owner) in listed.items():
        why, is_stuck = reasons.get(native_id.partition(".")[0], ("", False))
        if native_id in unheard:
            state, why = JobState.SUSPENDED, "Grid Engine has not heard from its node"
        elif "q" in letters:
            state = JobState.HELD if native_id in held else JobState.QUEUED
        else:
            state, why = (
                (JobState.SUSPENDED, "Grid Engine suspended it")
                if {*letters} & {*"sST"}
                else (JobState.RUNNING, "")
            )
        statuses[native_id] = Status(state, why, stuck=is_stuck and state is JobState.QUEUED, owner=owner)
    gone = [each for each in native_ids if each not in rows]
    for job in dict.fromkeys(each.partition(".")[0] for each in gone):
        statuses |= {each: status for each, status in _history(job, array_home).items() if each in gone}
    return statuses


def _reasons(jobs: list[str]) -> dict[str, tuple[str, bool]]:
    """Say why each waits, and whether it will for ever."""
    reasons = {}
    for position, text in enumerate(
        ask("qstat", "-j", ",".join(jobs), check=False).stdout.split("\njob_number:")[1:]
    ):
        job = text.split()[0]
        said = re.search(r"^error reason +\d+: +(.*)", text, re.MULTILINE)
        is_stuck = bool(said)
        said = said or re.search(r"^scheduling info: +(.*)", text, re.MULTILINE | re.DOTALL)
        why = " ".join(said[1].strip("=\n").split())[:300] if said and "turned off" not in said[1] else ""
        if re.search(r"^jid_predecessor_list:", text, re.MULTILINE):
            why = "it has a dependency"
        elif not is_stuck and position < _MOST_EXPLAINED and "mem_free" not in text:  # that it cannot verify
            verdict = ask("qalter", "-w", "v", job, check=False)
            lines = (verdict.stdout + verdict.stderr).splitlines()
            if is_stuck := any("no suitable queues" in line for line in lines):
                why = lines[0].removeprefix(f"Job {job} ")
        reasons[job] = (why and f"Grid Engine: {why}", is_stuck)
    return reasons


def _history(job: str, array_home: str) -> dict[str, Status]:
    """Ask the accounting how a job's tasks ended. One that was deleted while it waited is not there."""
    statuses = {}
    for text in re.split(r"^=+$", ask("qacct", "-j", job, check=False).stdout, flags=re.MULTILINE)[1:]:
        record = {key: value.strip() for key, value in re.findall(r"^(\w+) +(.*)", text, re.MULTILINE)}
        task, failed, code = record["taskid"], record["failed"], int(record["exit_status"].split()[0])
        if code == 99:
            continue  # it ran again
        cause = Cause.TIMEOUT if failed.startswith("37") else None
        state = JobState.FAILED if code or failed != "0" else JobState.DONE
        why = "" if failed == "0" else f"Grid Engine: {failed.partition(':')[2].strip()}"
        owner, code = _owner(record["jobname"], task, array_home), 128 - code if 128 < code < 160 else code
        statuses[f"{job}.{task}" if task.isdecimal() else job] = Status(state, why, cause, code, owner=owner)
    return statuses
