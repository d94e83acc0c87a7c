"""The runner of each kind of job is given an `Attempt`, and hands back a `Finish`."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import json
import os
import stat
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from nbexec.states import Cause
from nbexec.store import JobFolder, Notes, Outcome, Payload, files, logs
from nbexec.store.trace import Trace

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_ARCHIVES = ("gzip", "bz2", "lzma", "zipfile", "tarfile")  # these are whole only once closed


@dataclass
class Finish:
    payload: Payload | None = None
    error: dict[str, str] | None = None  # type, message and traceback; set only if the job failed
    exit_code: int = 0
    notes: Notes = field(default_factory=Notes)
    cause: Cause | None = None  # of the error, if it is not an exception of the code
    outcome: Outcome | None = None  # a resident gives its own, and has a result even if it was cancelled
    trace: Trace | None = None  # of the earlier job whose result it has taken


class Attempt:
    current: Attempt | None = None

    def __init__(self, folder: JobFolder, number: int, hooks_module: str = "") -> None:
        self.hooks_module = hooks_module
        self.folder = folder
        self.store = folder.store
        self.record = folder.record
        self.number = number
        self.store.blobs.submitted = dict.fromkeys(self.record.blobs, self.record.created)
        self._lock = threading.Lock()

    def emit(self, event: dict[str, Any]) -> None:
        """Append an event, with how far each stream had got, so that a reader can keep the order."""
        flush_streams()
        with self._lock:
            offsets = {s: logs.size(self.folder.log_path(s, self.number)) for s in ("stdout", "stderr")}
            line = json.dumps({**event, **offsets}, default=repr) + "\n"
            files.append(self.folder.events_path(self.number), line.encode())
            logs.trim(self.folder.events_path(self.number))


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def finish_files(*, closes_archives: bool = True) -> None:
    """Write out the files that the code left open, since the process ends with no teardown."""
    objects = gc.get_objects()
    classes = list(map(type, objects))
    keys = list(map(id, classes))  # a class need not be hashable
    kinds = dict(zip(keys, classes, strict=True)).items()
    buffered, archives = set(), set()
    for key, cls in kinds:
        with contextlib.suppress(Exception):
            if issubclass(cls, _BUFFERED):
                buffered.add(key)
            if closes_archives and str(cls.__module__) in _ARCHIVES and hasattr(cls, "close"):
                archives.add(key)
    # An archive is closed twice, since it refuses while one of its members is open.
    for wanted in (buffered, archives, archives, buffered) if archives else (buffered,):
        for file in itertools.compress(objects, map(wanted.__contains__, keys)):
            with contextlib.suppress(Exception):
                if wanted is archives:
                    file.close()
                elif stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe may never take it
                    file.flush()
