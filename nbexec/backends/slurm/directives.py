"""Reads the `#SBATCH` lines at the top of a cell as options."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from nbexec.backends.slurm.flags import LETTERS, SAME_AS, TASKS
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


def _ours(key: str, value: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return nothing where only Slurm's own option can say it."""
    if key in _PLAIN:
        return {_PLAIN[key]: value}
    if key == "time" and (seconds := _seconds(str(value))):
        return {"time": f"{seconds}s"}
    if key == "mem" and (size := re.fullmatch(r"0*([1-9]\d*)([KMGT]?)B?", str(value).upper())):
        return {"mem": f"{int(size[1]) * _UNITS[size[2] or 'M']}B"}
    is_per_node = key == "gpus-per-node" or (key == "gpus" and given.get("nodes", "1") == "1")
    if count := re.fullmatch(
        r"gpu:(\d+)" if key == "gres" else r"(\d+)" if is_per_node else "(?!)", str(value)
    ):
        return {"gpus": count[1]}
    return {}


def options(found: list[str], flags: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the options that these lines ask for, unless the `flags` say otherwise, and some notes."""
    given, notes = dict(_pairs(found)), []
    asked: dict[str, Any] = {"native": {}}
    for key, value in given.items():
        same = "gpus" if key == "gres" and "gpu" in str(value) else SAME_AS.get(key)
        if key == "array":
            raise OptionError(
                "#SBATCH --array has no index to give a cell. Write --each i=range(N) after %%submit."
            )
        if key in _UNUSED:
            notes.append(f"#SBATCH --{key} is unused: {_UNUSED[key]}.")
        elif same in flags or (key in TASKS and flags.keys() & {"ranks", "nodes"}):
            continue
        elif ours := _ours(key, value, given):
            asked |= ours
        else:
            asked["native"][key] = value
            asked |= {same: None} if same and same not in asked else {}  # it outranks a default too
    return asked, notes
