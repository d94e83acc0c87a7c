"""A function's value or exception as a job's result, and back."""

from __future__ import annotations

import pickle
from typing import Any

from nbexec.errors import JobFailed, StoreError, warn
from nbexec.serialization import exceptions, find_unpicklable
from nbexec.serialization.kinds import FAULTS, type_name
from nbexec.serialization.loading import Loader
from nbexec.serialization.pickling import Dump, main_namespace
from nbexec.store import Blobs, JobFolder


class Packer:
    """Packs the parts of one result, and keeps track of the blobs that they need."""

    def __init__(self, blobs: Blobs, namespace: dict[str, Any]) -> None:
        self._blobs = blobs
        self._namespace = namespace
        self.blobs: dict[str, None] = {}

    def pack(self, value: Any) -> tuple[Any, ...]:
        # The globals are for a job that takes this result as an argument.
        try:
            dump = Dump(self._blobs, self._namespace, with_globals=True).write(value).write_globals()
        except StoreError:
            raise
        except FAULTS:
            dump = Dump(self._blobs, self._namespace, with_globals=False).write(value)
        stored = dump.finish()
        self.blobs.update(dict.fromkeys(dump.blobs))
        return stored

    def pack_error(self, error: BaseException) -> tuple[bytes, dict[str, str]]:
        return exceptions.pack(error, lambda value: pickle.dumps(self.pack(value), 5)), exceptions.describe(
            error
        )

    def unpicklable(self, value: Any, error: BaseException) -> JobFailed:
        culprit = find_unpicklable.find("result", value, self._namespace)
        why = culprit or f"a {type_name(value)} cannot be pickled ({error})"
        return JobFailed(
            f"The function ran, but its result cannot come back: {why}. Return plain data instead."
        )


def load_error(packed: tuple[bytes | None, dict[str, str]], blobs: Blobs) -> BaseException:
    def loads(data: bytes) -> Any:
        return Loader(blobs, main_namespace()).load(pickle.loads(data))

    return exceptions.rebuild(packed[0], loads, packed[1])


def load_result(folder: JobFolder, bind: dict[str, Any] | None = None) -> Any:
    """The value of a call that has ended, or its exception raised. `bind` gets its functions' globals."""
    outcome, payload = folder.outcome(), folder.read_result()
    blobs = folder.store.blobs
    if payload is None:
        if outcome and outcome.error:
            raise load_error((None, outcome.error), blobs)
        raise JobFailed(
            f"Job {folder.id} left no result: {outcome.reason if outcome else 'it has not ended'}."
        )
    result = pickle.loads(payload.data)
    for warning in result.get("warnings", ()):
        warn(warning)
    if "error" in result:
        raise load_error(result["error"], blobs)
    try:
        value = Loader(blobs, main_namespace(), bind=bind).load(result["value"])
    except StoreError:
        raise
    except FAULTS as error:
        if "errors" in result:
            return _salvage_batch(folder, result)
        raise _unloadable(folder, f"{type(error).__name__}: {error}") from error
    return _batch([(True, item) for item in value], result, blobs) if "errors" in result else value


def _unloadable(folder: JobFolder, why: str) -> JobFailed:
    return JobFailed(f"Job {folder.id} succeeded, but its result cannot be loaded here ({why}). It is kept.")


def _batch(items: list[tuple[bool, Any]], result: dict[str, Any], blobs: Blobs) -> list[tuple[bool, Any]]:
    for position, error in result["errors"].items():
        items[position] = (False, load_error(error, blobs))
    return items


def _salvage_batch(folder: JobFolder, result: dict[str, Any]) -> list[tuple[bool, Any]]:
    loader = Loader(folder.store.blobs, main_namespace())
    items = [
        (False, _unloadable(folder, why)) if (why := loader.broken.inside(item, 50)) else (True, item)
        for item in loader.load(result["value"], tolerant=True)
    ]
    return _batch(items, result, folder.store.blobs)
