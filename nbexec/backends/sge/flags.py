"""Turns options into qsub's flags. Each site has its own names for GPUs and parallel environments."""

from __future__ import annotations

import functools
import math
import re
import shlex
from typing import Any

from nbexec.backends.base import JobSpec, refuse_more_gpus, warn_of_tasks
from nbexec.backends.sge.queue import ask
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, warn
from nbexec.store import layout

_GPUS = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")
_MEMORY = ("m_mem_free", "mem_free", "h_rss", "virtual_free", "h_vmem")
_OURS = {
    **{"N": "use `name`", "h": "use `hold`", "r": "use `retries`", "hold_jid": "use `after`"},
    **dict.fromkeys(("t", "tc"), "use `--each` or `sweep`, with `limit`"),
    **dict.fromkeys(("wd", "cwd"), "use `workdir`"),
    **dict.fromkeys(("o", "e", "i", "j"), "nbexec keeps a job's output itself: see `job.stdout`"),
    **dict.fromkeys(("b", "S", "C", "sync", "terse", "verify", "clear"), "nbexec could not follow the job"),
}


def _native(asked: Options | JobSpec) -> dict[str, Any]:
    native = {key.strip().lstrip("-"): value for key, value in asked.native.items() if value is not False}
    for key in native.keys() & _OURS.keys():
        raise OptionError(f"Grid Engine's option {key!r} cannot go through `native`: {_OURS[key]}.")
    for key, same in {"q": "queue", "h_rt": "time"}.items():
        if getattr(asked, same) and (key in native or f"{key}=" in str(native.get("l"))):
            raise OptionError(f"Grid Engine's {key!r} and `{same}` are both set. Give only one of them.")
    return native


class Cell:
    """It asks Grid Engine about its configuration once."""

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
