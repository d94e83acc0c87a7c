"""Packs a function's value, or any job's exception."""

from __future__ import annotations

import pickle
from typing import Any

from nbexec.errors import JobFailed, StoreError
from nbexec.serialization import exceptions, find_unpicklable, frames
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import FAULTS, type_name
from nbexec.store import Blobs, Notes
from nbexec.worker import tracebacks


class ValuePacker:
    def __init__(self, blobs: Blobs, namespace: dict[str, Any]) -> None:
        self._blobs = blobs
        self._namespace = namespace
        self.blobs: dict[str, None] = {}  # those that the parts packed so far need

    def pack(self, value: Any, *, with_globals: bool = True) -> tuple[Any, ...]:
        # The globals are for a job that takes this result as an argument.
        try:
            dump = Dump(self._blobs, self._namespace, with_globals=with_globals).write(value)
            dump = dump.write_globals() if with_globals else dump
        except StoreError:
            raise
        except FAULTS:
            dump = Dump(self._blobs, self._namespace, with_globals=False).write(value)
        stored = (dump.hand_over() if with_globals else dump).finish()
        self.blobs.update(dict.fromkeys(dump.blobs))
        return stored

    def pack_error(self, error: BaseException) -> exceptions.PackedError:
        described = tracebacks.describe(error)
        return exceptions.pack(error, lambda value: pickle.dumps(self.pack(value), 5)), described

    def pack_frames(self, error: BaseException) -> Notes:
        """Store the error's frames for a debugger, and return the outcome's note of them."""
        tracebacks.tidy(error)
        try:
            data, needed = frames.pack(error.__traceback__, self._blobs)
            name = self._blobs.put(data)
        except FAULTS:  # the result matters more
            return Notes()
        self.blobs.update(dict.fromkeys((name, *needed)))
        return Notes(frames=name) if error.__traceback__ else Notes()

    def unpicklable(self, value: Any, error: BaseException) -> JobFailed:
        culprit = find_unpicklable.find("result", value, self._namespace)
        why = culprit or f"a {type_name(value)} cannot be pickled ({error})"
        advice = "Return plain data instead, or make that object in a cell that starts with %%everywhere."
        return JobFailed(f"The function ran, but its result cannot come back: {why}. {advice}")
