"""What the user should hear of a job that has ended, besides its result."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterable, Mapping

from nbexec.job_context.tracking.origins import MACHINERY, attributes
from nbexec.states import JobState
from nbexec.store import JobFolder, JobRecord, Outcome
from nbexec.store import trace as traces
from nbexec.system import processes

# A job imports these for its shell.
_OF_IPYTHON = {"decorator", "wcwidth", "ptyprocess", "pexpect", "pure_eval", "asttokens", "platformdirs"}
_NOT_COMPARED = (
    MACHINERY | _OF_IPYTHON | {"python", "packaging", "colorama", "six", "exceptiongroup", "tomli"}
)
_MOST_NAMED = 12

_told: set[tuple[str, str, str]] = set()


def of(folders: Iterable[JobFolder]) -> list[str]:
    """Return the remarks on these jobs. A difference in a library's version is told once in this process."""
    found: list[str] = []
    for folder in folders:
        options, outcome = folder.record.options, folder.outcome()
        if host := folder.record.replica.host:
            found += folder.remarks()
        if not outcome:
            continue
        if (folder.record.cached_from or outcome.notes.cached_from) and (trace := traces.of(folder)):
            found += (
                f"The result came from the cache, so nothing was added to {name} this time. To run the job "
                "anyway, add --refresh."
                for name in trace.appended[:1]
            )
        found += _of_unused_gpus(folder.record, outcome)
        is_foreign = bool(
            host
            or options.keys() & {"python", "container", "pilot", "resident"}
            or outcome.host != processes.HOST
        )
        differing = differences(outcome.versions, look_further=is_foreign or folder.record.custom_environment)
        if new := [each for each in differing if each not in _told]:
            _told.update(new)
            may_sync = host and "container" not in options
            advice = "Add --sync to get the same" if may_sync else "Install the same versions"
            found.append(f"The job used other versions, so its results may differ: {listed(new)}. {advice}.")
    return list(dict.fromkeys(found))


def _of_unused_gpus(record: JobRecord, outcome: Outcome) -> list[str]:
    gpus, has_run = outcome.notes.gpus, not (record.cached_from or outcome.notes.cached_from)
    unused = sum(each["peak_memory"] == 0 for each in gpus)
    if not (unused and has_run and outcome.state is JobState.DONE):
        return []
    which = f"{unused} of its {len(gpus)} GPUs" if gpus[1:] else "its GPU"
    return [f"The job did not use {which}. Move the model and its data there, or ask for fewer with --gpus."]


def listed(differing: list[tuple[str, str, str]], most: int = _MOST_NAMED) -> str:
    shown = [f"{name} {theirs} there, {ours} here" for name, theirs, ours in differing[:most]]
    return "; ".join(shown) + f"; and {len(differing) - most} more" * (len(differing) > most)


def differences(versions: Mapping[str, str], *, look_further: bool) -> list[tuple[str, str, str]]:
    """List the versions that differ. With `look_further`, also of libraries that are not imported here."""
    found = []
    for name, theirs in versions.items():
        if name not in _NOT_COMPARED:
            ours = attributes(sys.modules.get(name)).get("__version__")
            if ours is None and look_further and name not in sys.modules:
                ours = _installed(name, theirs)
            if isinstance(ours, str) and not is_same(theirs, ours):
                found.append((name, theirs, str(ours)))
    return sorted(found)


def is_same(one: str, other: str) -> bool:
    """Compare two versions. A CPU build and a CUDA build of one release count as the same."""
    return one.partition("+")[0] == other.partition("+")[0]


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


@functools.cache
def _installed(module: str, theirs: str) -> str | None:
    """Return the version here. A module may spell it otherwise than its distribution: 4.9.0 for 4.9.0.80."""
    try:
        version = importlib.metadata.version(module)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        names = _distributions().get(module, [])
        if len(set(names)) != 1:
            return None
        version = importlib.metadata.version(names[0])
    pairs = zip(
        *(map(int, re.findall(r"\d+", each.partition("+")[0])) for each in (version, theirs)), strict=False
    )
    return theirs if all(ours == other for ours, other in pairs) else version
