"""Runs a function, or a batch of calls to one."""

from __future__ import annotations

import pickle
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from nbexec.configuration import secrets
from nbexec.errors import StoreError
from nbexec.functions.batch import Batch
from nbexec.functions.changed_arguments import ArgumentWatch
from nbexec.functions.messages import CallInput, CallResult
from nbexec.functions.packing import Call
from nbexec.job_context import context, randomness
from nbexec.job_context.state.applying import apply_attached
from nbexec.serialization.adapters import load_library_files
from nbexec.serialization.dumping import copy_of
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.kinds import ATOMS, FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.message import read_shared
from nbexec.serialization.namespace import fresh_main, main_namespace
from nbexec.serialization.pickling import trial
from nbexec.states import Cause
from nbexec.store import Blobs, Notes, Payload, current_store, gaps, job_kinds
from nbexec.worker import inspection, interrupts, job_api, provenance, shell, tracebacks
from nbexec.worker.attempt import Attempt, Finish
from nbexec.worker.values import ValuePacker

_REHEARSALS = 10  # Python then has specialised that code, and a fork need not copy its pages to do so
_LONGEST_ERROR = 2000
_WATCHED_ITEMS = 3  # of a batch, for changes to their arguments
_results: dict[str, Any] = {}
_upstream_globals: dict[str, Any] = {}


def warm() -> None:
    context.warm()
    load_library_files()
    for _ in range(_REHEARSALS):
        CallResult.loads(CallResult().dumps())
        copy_of([lambda: None, type("Rehearsal", (), {})])


def rebuild_result(job_id: str) -> Any:
    """Load the result that a `ResultOf` in the arguments stands for."""
    if Attempt.current is None:  # a client reads a sweep's parameters
        folder = current_store().folder(job_id)
        is_done = (outcome := folder.outcome()) and outcome.state == "done"
        return job_kinds.of(folder.record).load_result(folder, {}) if is_done else None
    if job_id not in _results:
        folder = Attempt.current.store.folder(job_id)
        needed: dict[str, Any] = {}
        _results[job_id] = None if folder.is_gap else job_kinds.of(folder.record).load_result(folder, needed)
        for name, value in needed.items():
            _upstream_globals.setdefault(name, value)
    return _results[job_id]


class Globals:
    """The namespace that a function runs in. A job has a fresh one, and a resident has its own."""

    def __init__(self, namespace: dict[str, Any], blobs: Blobs) -> None:
        self.namespace, self.blobs = namespace, blobs

    def run_everywhere(self) -> None:
        context.run_everywhere(self.blobs, self.namespace, shell.lend_shell)

    def load(self, packed: Sequence[Any]) -> tuple[Loader, Any]:
        """Load the call, and bind the globals that came with it."""
        loader = Loader(self.blobs, self.namespace, bind=self.namespace)
        return loader, loader.load_inputs(packed, apply_attached)


def read(attempt: Attempt) -> tuple[CallInput, Sequence[Any]]:
    """Apply the job's context. Return its input, and the packed part that it shares with other jobs."""
    blobs = attempt.store.blobs
    sent = CallInput.loads(attempt.folder.read_input().data)
    job_context, common = pickle.loads(read_shared(sent.shared, blobs))
    context.apply(job_context, blobs)
    return sent, common


def run(attempt: Attempt) -> Finish:
    inspection.start(attempt)
    sent, common = read(attempt)
    shell.capture_function_output(attempt)
    return run_in(Globals(fresh_main(), attempt.store.blobs), attempt, sent, common)


def run_in(home: Globals, attempt: Attempt, sent: CallInput, common: Sequence[Any]) -> Finish:
    blobs, namespace = home.blobs, home.namespace
    packer = ValuePacker(blobs, namespace)
    watch = attempt.record.cache_key is not None
    missing = gaps.warnings(map(attempt.store.folder, attempt.record.needs))

    def load(*, is_first: bool = False) -> tuple[Any, list[Call]]:
        _results.clear()
        if is_first:
            loader, (fn, paired, group) = home.load(common)
        else:
            loader = Loader(blobs, namespace)
            fn, paired, group = loader.load(common)
        if sent.calls:
            count, own = sent.calls
            group = loader.load(own, paired[:count])
        return fn, group

    cause: Cause | None = Cause.SETUP
    notes = Notes()
    try:
        home.run_everywhere()
        fn, group = load(is_first=True)
        context.link(namespace)
        while _upstream_globals:
            namespace.setdefault(*_upstream_globals.popitem())
        cause = None
        inspection.note_cells()
        notes = provenance.inputs_of_call(attempt, fn, group)
        if sent.first is None:
            randomness.seed(sent.stream, watch=watch)
            arguments = ArgumentWatch(fn, *group[0], _results.values(), with_self=True)
            values = [interrupts.run(attempt, lambda: _call(fn, *group[0]))]
            lost = arguments.warning(values[0])
            result = CallResult(_pack(packer, values[0]), warnings=[lost] if lost else None)
        else:
            isolated = attempt.record.meta.apart
            batch = Batch(fn, group, load if isolated else None)
            items = range(sent.first, sent.first + len(group))
            done = interrupts.run(attempt, lambda: _run_batch(attempt, batch, items, sent.stream, packer))
            result, values = _pack_batch(packer, *done), done[0]
            result.warnings = batch.warnings
            if result.errors and attempt.record.meta.notice:  # the job itself succeeds
                notes |= Notes(item_error=_item_error(attempt, result.errors[min(result.errors)][1]))
        result.warnings = [*missing, *(result.warnings or ())] or None
        notes |= provenance.outputs_of_call(attempt, values)
    except BaseException as error:
        packed = packer.pack_error(error)
        tracebacks.name_everywhere_cell(error, packed[1])
        frames = packer.pack_frames(error)
        payload = Payload(CallResult(error=packed, warnings=missing or None).dumps(), tuple(packer.blobs))
        shell.emit({"type": "error", "traceback": packed[1]["traceback"]})
        return Finish(payload, packed[1], tracebacks.exit_code(error), notes | frames, cause)
    finally:
        _results.clear()
        job_api.item = None
    return Finish(Payload(result.dumps(), tuple(packer.blobs)), notes=notes | Notes(drew=randomness.drawn()))


def _item_error(attempt: Attempt, error: dict[str, str]) -> str:
    known = secrets.here(secrets.named(attempt.folder.read_environment().notify))
    return known.in_code(tracebacks.last_line_of(error))[:_LONGEST_ERROR]


def _call(fn: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
    value = fn(*args, **named)
    if type(value) not in ATOMS and isinstance(value, Coroutine):
        import asyncio

        return asyncio.run(value)
    return value


def _pack(packer: ValuePacker, value: Any) -> tuple[Any, ...]:
    try:
        return packer.pack(value)
    except StoreError:
        raise
    except FAULTS as error:
        raise packer.unpicklable(value, error) from None


def _run_batch(
    attempt: Attempt, batch: Batch, items: range, stream: str, packer: ValuePacker
) -> tuple[list[Any], dict[int, PackedError]]:
    values: list[Any] = []
    errors = {}
    may_draw = not attempt.record.meta.plain  # seeding takes most of a quick item's time
    for position, item in enumerate(items):
        job_api.item = item
        if may_draw:
            randomness.seed(f"{stream}/{item}", watch=attempt.record.cache_key is not None)
        try:
            fn, (args, named) = batch.item(position)
            if position < _WATCHED_ITEMS and not batch.lost_change:
                spared = [*_results.values(), *batch.shared_on_purpose()]
                arguments = ArgumentWatch(fn, args, named, spared, with_self=False)
                batch.lost_change = arguments.warning(value := _call(fn, args, named))
            else:
                value = _call(fn, args, named)
            values.append(batch.keep(value))
        except BaseException as error:
            if tracebacks.is_interrupt(error) and interrupts.has_come(attempt):
                raise
            values.append(None)
            errors[position] = packer.pack_error(error)
    return values, errors


def _pack_batch(packer: ValuePacker, values: list[Any], errors: dict[int, PackedError]) -> CallResult:
    try:
        return CallResult(packer.pack(values), errors=errors)
    except StoreError:
        raise
    except FAULTS:
        for position, value in enumerate(values):
            try:
                trial(value, main_namespace())
            except FAULTS as error:
                values[position] = None
                errors[position] = packer.pack_error(packer.unpicklable(value, error))
        return CallResult(_pack(packer, values), errors=errors)
