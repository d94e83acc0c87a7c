"""Lays out one job as text for a terminal."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from nbexec.cli.listing import plain
from nbexec.client.history import Write
from nbexec.objects.descriptions import in_words
from nbexec.store.sync import left
from nbexec.system import file_versions
from nbexec.system.units import first_few, first_lines, format_duration, format_size

_MOST_LISTED = 20  # --json has them all
_OF_A_WRITE = ("state", "ended", "notebook", "git_commit", "inputs", "files_read", "source")


def text(facts: dict[str, Any]) -> str:
    given = {key: value for key, value in facts.items() if value is not False and key != "source"}
    shown = {key: _lines(key, value) for key, value in given.items() if value not in (None, "", [], {})}
    width = max(map(len, shown))
    lines = [
        f"{'' if position else key.replace('_', ' '):{width}}  {plain(line)}"
        for key, each in shown.items()
        for position, line in enumerate(filter(None, each))
    ]
    return ("\n".join(lines) + "\n" + code(facts.get("source", ""))).removesuffix("\n")


def code(source: str) -> str:
    lines = source.expandtabs().strip("\n").splitlines()
    return "\n" + "".join(f"    {plain(line)}".rstrip() + "\n" for line in lines) if lines else ""


def _lines(key: str, value: Any) -> list[str]:
    if key in ("inputs", "outputs"):
        lines = [f"{name} = {in_words(each)}" for name, each in value.items()]
    elif key in ("files_read", "files_written"):
        lines = value
    elif key == "gpus_used":
        lines = [*map(_gpu, value)]
    else:
        return [_value(key, value)]
    return first_lines(lines, _MOST_LISTED, hint=", which --json lists")


def _gpu(used: dict[str, Any]) -> str:
    use, memory = used.get("mean_use"), used.get("peak_memory")
    busy = "use unknown" if use is None else f"{use:.0%} busy"
    return f"{used.get('name')}: {busy}" + ("" if memory is None else f", {format_size(memory)} at most")


def _value(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{k} {_value(k, v)}" for k, v in value.items() if v is not None)
    if key == "progress":
        return " of ".join(str(number) for number in value if number is not None)
    if key == "pinned":
        return "yes"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if key in ("mem", "peak_memory"):
        return format_size(value)
    if key in ("time", "elapsed") and not isinstance(value, str):
        return format_duration(value)
    if key in ("submitted", "started", "ended"):
        return datetime.fromisoformat(value).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    return str(value)


def of_write(name: str, path: str, writes: Sequence[Write], facts: dict[str, Any]) -> str:
    """Say which job last wrote a file, and what has become of that. `facts` are that job's."""
    last, earlier = writes[0], writes[1:]
    said = [f"{name} was {'last written' if last.version else 'removed'} by job {_title(last)}."]
    if not last.is_sure:
        said.append("A program did that while the job ran, and nbexec cannot tell if it was the job's own.")
    said.append(_since(path, last))
    if not last.is_intact(path) and (
        same := next((e for e in earlier if e.version and e.is_intact(path)), None)
    ):
        said.append(f"It is as job {_title(same)} left it.")
    elif earlier:
        said.append(f"Earlier jobs wrote it too: {first_few([*map(_title, earlier)])}.")
    return "\n".join([*map(plain, said), "", text({key: facts[key] for key in _OF_A_WRITE})])


def _title(write: Write) -> str:
    return f"{write.folder.record.name!r} ({write.folder.id})"


def _since(path: str, write: Write) -> str:
    folder, then, now = write.folder, write.version, file_versions.look(path)
    if not folder.outcome():
        return "That job has not ended, and may write it again."
    if (far := left.listed(folder.store).get(path)) and far.folder.id == folder.id and left.is_current(far):
        return (
            f"It is still on {folder.record.replica.host}. `nbexec fetch {folder.id} {far.name}` brings it."
        )
    if write.is_intact(path):
        return "It is unchanged since."
    if not os.path.lexists(path):
        return "It has been removed since."
    if then and now and not then.digest and then.size == now.size:  # the job had no time to read it
        return (
            "It has the same size, but has been rewritten, touched or copied since, so it may have changed."
        )
    return "It has changed since."
