"""Says where a job on another machine saw other files, or left other ones, than a plain run would have."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from nbexec.store import JobFolder, Outcome
from nbexec.store import trace as traces
from nbexec.store.sync import fetch, left, manifest
from nbexec.store.trace import Trace

_REFUSED = re.compile(r"(?i)permission denied|no such device|(can ?not|can't|unable to|failed to) open")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def of(folder: JobFolder, outcome: Outcome) -> Iterator[str]:
    notes, host = outcome.notes, str(folder.record.replica.host)
    yield from notes.problems
    with contextlib.suppress(FileNotFoundError):
        here, trace = fetch.destination_of(folder), traces.read(folder, outcome.attempt) or Trace()
        if path := _own_path_in(outcome, here, trace):
            yield (
                f"The job used {path}, which is a path on this machine. An object that was made here may "
                "hold the notebook's folder as an absolute path: make it in the submitted cell."
            )
        elif missed := sorted(set(_missed(folder, trace, notes.root, here))):
            advice = "Send what it needs with --ship, as in --ship 'data/*.csv'"
            if all(map(os.path.isabs, missed)):
                advice = "Use a path that is relative to the notebook's folder, or one on that machine"
            verb = "exist" if missed[1:] else "exists"
            yield f"The job looked for {_some(missed)}, which {verb} here but not on {host}. {advice}."
        if not trace.is_whole and not notes.problems and (unsent := _unsent(folder, outcome)):
            yield (
                f"On {host}, compiled code and other programs cannot open a file that was not sent ahead, "
                f"such as {_some(unsent)}. Send what the job needs with --ship, as in --ship {unsent[0]}."
            )
        elsewhere = left.listed(folder.store)
        paths = {name: os.path.join(here, name) for name in notes.removed}
        if removed := [name for name, path in paths.items() if os.path.lexists(path) or path in elsewhere]:
            yield f"The job removed {_some(removed)} on {host}. Nothing was removed here."
        yield from _of_left_files(folder, outcome, host)


def _of_left_files(folder: JobFolder, outcome: Outcome, host: str) -> Iterator[str]:
    awaited = [
        each for each in left.files_of(folder, outcome) if os.path.exists(each.target) and each.is_awaited
    ]
    how = f"`nbexec fetch {folder.id} PATTERN`"
    if older := [each.name for each in awaited if left.is_current(each)]:
        yield (
            f"The job's {_some(older)} stayed on {host}, so what is here is older. A cell that names "
            f"it fetches it, and so does {how}."
        )
    if changed := [each.name for each in awaited if each.name not in older]:
        yield (
            f"{_some(changed)} was changed here while the job ran, and is kept. The job's version stays on "
            f"{host}, and {how} puts it beside yours."
        )
    if unlisted := outcome.notes.unlisted:
        yield (
            f"The job wrote {unlisted:,} more files than nbexec follows. They stay in "
            f"{outcome.notes.root} on {host}, and {how} brings them."
        )


def _own_path_in(outcome: Outcome, here: str, trace: Trace) -> str | None:
    """Return the path in the job's error that could not be made there, if it leads to or into this folder."""
    if not outcome.error or outcome.error["type"] not in ("PermissionError", "OSError"):
        return None
    paths = (path for path in re.findall(r"'(/[^'\n]+)'", outcome.error["message"]) if path not in trace.read)
    return next((path for path in paths if os.path.commonpath([path, here]) in (path, here)), None)


def _missed(folder: JobFolder, trace: Trace, there: str, here: str) -> Iterator[str]:
    """Yield the files here that the job sought in vain: beside its own folder, or by their paths here."""
    absent = [name for name, found in (trace.looked_for | trace.read).items() if found is None]
    absent += [name for name, (_, digest) in trace.listed.items() if not digest]
    for name in absent:
        if not os.path.isabs(name):
            is_at_stake = bool(folder.record.cwd)  # with no `workdir`, it has them all
        elif name.startswith(f"{here}/"):
            is_at_stake = not name.endswith(".py")  # those come frozen
        else:
            is_at_stake = bool(there) and name.startswith(os.path.normpath(f"{there}/../../.."))
            name = os.path.relpath(name, there) if is_at_stake else name
        path = os.path.join(here, name)
        if not is_at_stake or name in trace.written or not os.path.exists(path):
            continue
        if os.path.isdir(path) or os.path.getmtime(path) < folder.record.created:
            yield name


def _unsent(folder: JobFolder, outcome: Outcome) -> list[str]:
    """Where system calls are not observed, a program tells only in words that it could not open a file."""
    said = (outcome.error or {}).get("message", "") + folder.read_log("stderr", outcome.attempt, 10_000)
    if not _REFUSED.search(said := said + folder.read_log("stdout", outcome.attempt, 10_000)):
        return []
    sent = manifest.Manifest.of(folder)
    unsent = sent.entries.keys() - {each.relative for each in sent.files} - set(manifest.supplied(folder))
    named = [name for name in unsent if os.path.basename(name) in said]
    return sorted(
        named or (unsent if outcome.error else ()), key=lambda name: (manifest.is_hidden(name), name)
    )
