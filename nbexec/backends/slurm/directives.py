"""Reads the `#SBATCH` lines at the top of a cell as options."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from nbexec.backends.slurm.flags import LETTERS, SAME_AS, TASKS
from nbexec.configuration import config, gres
from nbexec.errors import OptionError

_PLAIN = {"job-name": "name", "partition": "queue", "account": "account", "cpus-per-task": "cpus"}
_PLAIN |= {"chdir": "workdir", "hold": "hold"}
_UNUSED = {
    **dict.fromkeys(["output", "error", "open-mode"], "the card and `%jobs logs` have the output"),
    **dict.fromkeys(["export", "get-user-env"], "use --env and --setup"),
    **dict.fromkeys(["requeue", "no-requeue"], "use --retries"),
}
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def lines(source: str) -> list[str]:
    """Return a cell's #SBATCH lines. As in a script, those after the first line of code do not count."""
    top = itertools.takewhile(lambda line: line[:1] in ("", "#"), map(str.strip, source.splitlines()))
    return [line[7:] for line in top if re.match(r"#SBATCH\s", line)]


def _pairs(found: list[str]) -> Iterator[tuple[str, Any]]:
    for line in found:
        try:
            words = shlex.split(line, comments=True)[::-1]
        except ValueError as error:
            raise OptionError(f"Cannot read the line #SBATCH{line}: {error}.") from None
        while words:
            if not (word := words.pop()).startswith("-"):
                raise OptionError(
                    f"Unexpected {word!r} in the line #SBATCH{line}. An option starts with a dash."
                )
            key, _, value = word[2:].partition("=") if word[:2] == "--" else (word[1:2], "", word[2:])
            if not value and words and (words[-1][:1] != "-" or words[-1][1:].isdecimal()):
                value = words.pop()
            yield LETTERS.get(key, key), value.removeprefix("=") or True


def _seconds(text: str) -> int | None:
    """Read a time. A bare number is minutes, as are the first of two. After days, hours come first."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [*map(int, match[2].split(":"))]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _ours(key: str, value: Any) -> dict[str, Any]:
    """Return nothing where only Slurm's own option can say it."""
    if key in _PLAIN:
        return {_PLAIN[key]: value}
    if key == "time" and (seconds := _seconds(str(value))):
        return {"time": f"{seconds}s"}
    if key == "mem" and (size := re.fullmatch(r"0*([1-9]\d*)([KMGT]?)B?", str(value).upper())):
        return {"mem": f"{int(size[1]) * _UNITS[size[2] or 'M']}B"}
    return {}


def _take_layout(given: dict[str, Any], flags: Mapping[str, Any], notes: list[str]) -> dict[str, int]:
    """Take the lines on tasks and nodes out of `given`, and return the `ranks` and `nodes` that they mean.

    That is only for a job with ranks. Any other runs once, whatever its allocation.
    """
    counts = {}
    for key in (key for key in TASKS if key in given):
        value = str(given.pop(key))
        if {"nodes": "nodes", "ntasks": "ranks"}.get(key) in flags:
            continue
        if key not in ("nodes", "ntasks", "ntasks-per-node"):
            notes.append(f"#SBATCH --{key} is unused: use --ranks and --nodes.")
        elif count := re.fullmatch(r"0*([1-9]\d*)(?:-\1)?", value):
            counts[key] = int(count[1])
        else:
            raise OptionError(f"#SBATCH --{key}={value} must be one number from 1 up, for a job with ranks.")
    asked = {ours: counts[key] for key, ours in (("ntasks", "ranks"), ("nodes", "nodes")) if key in counts}
    if per_node := counts.get("ntasks-per-node"):
        known = config.resolve({**asked, **flags})
        if not (known.ranks and known.nodes):
            asked["nodes"] = known.nodes or -(-(known.ranks or 1) // per_node)
            asked["ranks"] = known.ranks or asked["nodes"] * per_node
        elif known.ranks != known.nodes * per_node:
            notes.append(f"#SBATCH --ntasks-per-node is unused: {known.ranks} ranks are spread evenly.")
    return asked


def _take_gpus(given: dict[str, Any], count: int | None, nodes: int | None) -> dict[str, Any]:
    """Leave in `given` what only Slurm can say of GPUs and other resources, and return our `gpus`.

    `count` is that of the flag. sbatch's own `--gpus` is for the whole job, and ours for each node.
    """
    asked: dict[str, Any] = {}
    is_one_node = str(nodes or given.get("nodes", 1)) == "1"
    for key in (key for key in ("gres", "gpus-per-node", "gpus") if key in given):
        gpus, others = gres.split(key, given[key])
        if not gpus:
            continue
        asked["gpus"] = None  # it outranks a default too
        if count is not None:  # the flag gives the number, and the line still gives the type
            number = count * (nodes or 1) if key == "gpus" else count
            gpus = [gpus[0]._replace(number=number)] if count and gpus[0].kind and not gpus[1:] else []
        elif not (gpus[0].kind or gpus[1:]) and (key != "gpus" or is_one_node):
            asked["gpus"], gpus = gpus[0].number, []
        given[key] = ",".join([*(f"gpu:{each}" if key == "gres" else str(each) for each in gpus), *others])
        if not given[key]:
            del given[key]
    return asked


def options(found: list[str], flags: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the options that these lines ask for, unless the `flags` say otherwise, and some notes."""
    given, without = dict(_pairs(found)), config.resolve(flags)
    notes: list[str] = []
    asked: dict[str, Any] = _take_layout(given, flags, notes) if without.ranks or without.nodes else {}
    count = (without.gpus or 0) if "gpus" in flags else None
    asked |= {**_take_gpus(given, count, asked.get("nodes", without.nodes)), "native": {}}
    for key, value in given.items():
        same = None if key in ("gpus", "gpus-per-node") else SAME_AS.get(key)
        if key == "array":
            raise OptionError(
                "#SBATCH --array has no index to give a cell. Write --each i=range(N) after %%submit."
            )
        if key in _UNUSED:
            notes.append(f"#SBATCH --{key} is unused: {_UNUSED[key]}.")
        elif same in flags:
            continue
        elif ours := _ours(key, value):
            asked |= ours
        else:
            asked["native"][key] = value
            asked |= {same: None} if same and same not in asked else {}  # it outranks a default too
    if "ranks" in asked and "ranks" not in flags:  # a script for torchrun asks for one task on each node
        nodes = asked.get("nodes") or without.nodes or 1
        gpus = count or asked.get("gpus", without.gpus) or gres.on_each_node(asked["native"], nodes)
        if asked["ranks"] < gpus * nodes:
            notes.append(
                f"The #SBATCH lines ask for {asked['ranks']} rank(s) on {gpus * nodes} GPUs. For one on "
                f"each, add --ranks {gpus * nodes}."
            )
    return asked, notes
