"""Loads the value of a finished function or command, or raises its exception."""

from __future__ import annotations

import functools
import pickle
import subprocess
from collections.abc import Sequence
from typing import Any

from nbexec.errors import JobFailed, StoreError, warn
from nbexec.functions.describing import parameter_names
from nbexec.functions.messages import CallInput, CallResult
from nbexec.serialization.exceptions import load_error
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.message import read_shared
from nbexec.serialization.namespace import main_namespace
from nbexec.store import Blobs, JobFolder, logs

_told: set[tuple[str, str]] = set()


def load_completed_process(folder: JobFolder, bind: Any = None) -> subprocess.CompletedProcess[str]:
    completed = folder.completed_process()
    if logs.was_cut(folder.log_path("stdout", folder.scan().attempt)):
        warn(f"The middle of the output of job {folder.id} is left out, since it would have filled the disk.")
    completed.check_returncode()
    return completed


def load_result(folder: JobFolder, bind: dict[str, Any] | None = None) -> Any:
    """Return a function's value, or raise. `bind` gets the globals that the functions in it need."""
    outcome, payload = folder.outcome(), folder.read_result()
    blobs = folder.store.blobs
    if payload is None:
        if outcome and outcome.error:
            raise load_error((None, outcome.error), blobs)
        why = outcome.reason if outcome else "it has not ended"
        raise JobFailed(f"Job {folder.id} left no result: {why}.")
    result = CallResult.loads(payload.data)
    for warning in result.warnings or ():
        if bind is None and (folder.store.root, warning) not in _told:  # each item of a sweep has it
            _told.add((folder.store.root, warning))
            warn(warning)
    if result.error:
        raise load_error(result.error, blobs)
    try:
        loader = Loader(blobs, main_namespace(), bind=bind, takes_over=bind is None)
        value = loader.load(result.value or ())
    except StoreError:
        raise
    except FAULTS as error:
        if result.errors is not None:
            return _salvage_batch(folder, result)
        raise _unloadable(folder, f"{type(error).__name__}: {error}") from error
    for warning in loader.warnings:
        warn(warning)
    return _batch([(True, item) for item in value], result, blobs) if result.errors is not None else value


def load_other_ranks(folder: JobFolder) -> list[Any]:
    payload = folder.read_result()
    others = CallResult.loads(payload.data).others if payload else None
    values = []
    for rank, packed in enumerate(others or (), 1):
        try:
            values.append(Loader(folder.store.blobs, main_namespace()).load(packed or ()))
        except StoreError:
            raise
        except FAULTS as error:
            raise _unloadable(folder, f"rank {rank}: {type(error).__name__}: {error}") from error
    return values


def _unloadable(folder: JobFolder, why: str) -> JobFailed:
    return JobFailed(f"Job {folder.id} succeeded, but its result cannot be loaded here ({why}). It is kept.")


def _batch(items: list[tuple[bool, Any]], result: CallResult, blobs: Blobs) -> list[tuple[bool, Any]]:
    for position, error in (result.errors or {}).items():
        items[position] = (False, load_error(error, blobs))
    return items


def _salvage_batch(folder: JobFolder, result: CallResult) -> list[tuple[bool, Any]]:
    loader = Loader(folder.store.blobs, main_namespace())
    items = [
        (False, _unloadable(folder, why)) if (why := loader.broken.inside(item, 50)) else (True, item)
        for item in loader.load(result.value or (), tolerant=True)
    ]
    return _batch(items, result, folder.store.blobs)


def load_arguments(folders: Sequence[JobFolder]) -> list[dict[str, Any]]:
    """Return the arguments of each job of a sweep, by their parameters' names."""
    blobs, namespace = folders[0].store.blobs, main_namespace()

    @functools.cache
    def common(shared: bytes | str) -> Any:
        return Loader(blobs, namespace).load(pickle.loads(read_shared(shared, blobs))[1])

    rows = []
    for folder in folders:
        sent = CallInput.loads(folder.read_input().data)
        fn, paired, calls = common(sent.shared)
        if sent.calls:
            calls = Loader(blobs, namespace).load(sent.calls[1], paired[: sent.calls[0]])
        rows.append(dict(zip(parameter_names(fn), calls[0][0], strict=False)) | calls[0][1])
    return rows
