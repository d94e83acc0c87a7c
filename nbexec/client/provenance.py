"""What a job remembers of where its result came from. It is all JSON, so it outlives the job's values.

The submitter records the code, the inputs and the commit. The job adds its outputs, and the inputs that other
jobs had yet to make (`worker.provenance`). Its files are those of its trace.
"""

from __future__ import annotations

import contextlib
import copy
import io
import json
import os
import pickle
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.configuration import secrets
from nbexec.errors import NbexecError
from nbexec.functions import describing
from nbexec.functions.packing import Call
from nbexec.observing import python_events
from nbexec.store import JobFolder, JobRecord, Meta, Outcome, job_kinds
from nbexec.store import trace as traces
from nbexec.store.notebooks import this_notebook
from nbexec.store.trace import Trace, Versions
from nbexec.system import git

# Each item of a sweep has the code in its record. These are the characters for all, and for one at least.
_MOST_CODE, _LEAST_CODE = 20_000_000, 2000
_OF_THE_SYSTEM = re.compile(r"/.*(\.so(\.\d+)*|\.dylib|/share/(zoneinfo|fonts|locale)/.*)")


class Origin(NamedTuple):
    source: str | list[str] = ""  # a command has its words
    inputs: Mapping[str, Any] = {}  # see `objects.descriptions`
    made_by: Mapping[str, str] = {}  # the job or the sweep that each input came from, where one did


def origins_of_calls(fn: Any, calls: Sequence[Call], batches: Sequence[int] | None) -> Iterator[Origin]:
    """Yield the origin of each call's job or, given the sizes of `batches`, of each batch's."""
    arguments = describing.Arguments(fn, is_sweep=len(calls) > 1 and not batches)
    source, start = describing.source_of(fn), 0
    for size in batches or [1] * len(calls):
        own, start = calls[start : start + size], start + size
        yield Origin(source, arguments.of(own), arguments.made_by(own))


class Recorder:
    """Makes this part of the records of the jobs of one submit."""

    def __init__(self, env: Mapping[str, str], count: int) -> None:
        self._secrets = secrets.here(env)
        self._room = max(_MOST_CODE // max(count, 1), _LEAST_CODE)
        with python_events.unseen():  # the submitter may be a job
            notebook, commit = this_notebook(), git.commit_of(os.getcwd())
        self._shared = {"notebook": notebook.path, "run": notebook.run, "git_commit": commit}

    def meta(self, origin: Origin) -> Meta:
        if isinstance(origin.source, str):
            given, source = origin.source, self._secrets.in_code(origin.source)
        else:
            given, source = shlex.join(origin.source), _command_line(origin.source, self._secrets)
        inputs = self._secrets.in_descriptions(origin.inputs)
        has_secret = source != given or inputs != origin.inputs
        if len(source) > self._room:
            source = f"{source[: self._room]}\n# [{len(source) - self._room:,} more characters are left out]"
        own = Meta(source=source, inputs=inputs, made_by=origin.made_by, has_secret=has_secret)
        vars(own).update(self._shared)
        return own.trimmed()


def _command_line(words: list[str], known: secrets.Secrets) -> str:
    return shlex.join(map(known.in_word, words))


def inputs_of(record: JobRecord, outcome: Outcome | None) -> dict[str, Any]:
    return {**record.meta.inputs, **(outcome.notes.inputs if outcome else {})}


def makers_of(record: JobRecord, outcome: Outcome | None) -> dict[str, str]:
    return {**record.meta.made_by, **(outcome.notes.made_by if outcome else {})}


def source_of(folder: JobFolder) -> str:
    """Return a job's code. That of an earlier release's job is only in its input, while that lasts."""
    record, kind = folder.record, job_kinds.of(folder.record)
    if record.meta.source or kind.is_service:
        return record.meta.source
    with contextlib.suppress(NbexecError, OSError, pickle.UnpicklingError, ValueError, KeyError, TypeError):
        if kind is job_kinds.COMMAND:
            return _command_line(json.loads(folder.read_input().data), _secrets_of(folder))
        if kind.has_variables:
            shared = _OnlyData(io.BytesIO(folder.read_input().data)).load()["shared"]
            data = shared if isinstance(shared, bytes) else folder.store.blobs.read(shared)
            return _secrets_of(folder).in_code(_OnlyData(io.BytesIO(data)).load()["source"])
    return ""


def _secrets_of(folder: JobFolder) -> secrets.Secrets:
    given = folder.read_environment()
    return secrets.here(given.kernel, given.env)


class _OnlyData(pickle.Unpickler):
    """Reads dicts, lists and texts. It runs no code, since it knows no class or function."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is no plain data")


def files_among(versions: Versions, trace: Trace) -> list[str]:
    """List the paths that were data files. A use of a notebook by some other process was Jupyter's."""
    found = {path for path, version in versions.items() if version and version.is_file}
    found.difference_update([*filter(_OF_THE_SYSTEM.fullmatch, found)])
    return sorted(found.difference(path for path in trace.doubtful if path.endswith(".ipynb")))


def facts(folder: JobFolder, outcome: Outcome | None) -> dict[str, Any]:
    """Return this part of `Job.as_dict`."""
    meta = folder.record.meta
    trace = traces.of(folder, folder.scan().attempts or 1) or Trace()
    return {
        "source": source_of(folder),
        "notebook": meta.notebook or None,
        "git_commit": meta.git_commit or None,
        "inputs": copy.deepcopy(inputs_of(folder.record, outcome)),
        "outputs": copy.deepcopy(dict(outcome.notes.outputs)) if outcome else {},
        "files_read": files_among(trace.read, trace),
        "files_written": files_among(trace.written, trace),
        "pinned": folder.pinned,
    } | ({"output": meta.output} if meta.output else {})
