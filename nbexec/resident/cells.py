"""Runs a cell, or a fetch, in a resident's namespace."""

from __future__ import annotations

from collections.abc import Callable

from nbexec.cells.analysis import syntax
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.job_inputs import JobInputs
from nbexec.cells.job_namespace import Undefined
from nbexec.cells.messages import PAIRS, CellInput, Update, read_input
from nbexec.cells.resident.namespace import ResidentNamespace
from nbexec.cells.resident.packing import ResidentPacker
from nbexec.job_context import context
from nbexec.job_context.state import applying, observing
from nbexec.job_context.tracking.tracker import tracker
from nbexec.resident import takeover
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import Notes, Payload
from nbexec.worker import cell, inspection, job_api, provenance, shell, tracebacks
from nbexec.worker.attempt import Attempt, Finish
from nbexec.worker.values import ValuePacker

Undo = Callable[[], object] | None


class _Ahead:
    """A cell that uses a library begins with a look at all modules. An idle resident takes that ahead."""

    context = b""  # of the last job, if that was such a cell
    is_taken = False


def look_ahead() -> None:
    if _Ahead.context and not _Ahead.is_taken:
        observing.note_starts(None)
        _Ahead.is_taken = True


def forget_look() -> None:
    _Ahead.context, _Ahead.is_taken = b"", False


def catch_up(attempt: Attempt, resident: ResidentNamespace, restore: Callable[[], None]) -> None:
    forget_look()
    _apply_inputs(attempt, read_input(attempt.folder)[0], resident, restore)


def run_everywhere(resident: ResidentNamespace) -> None:
    """Run the new `%%everywhere` cells.

    What those cells make stays theirs. The names are the kernel's to bind, as for any other value.
    """
    namespace = resident.namespace
    before = dict(namespace)
    try:
        context.run_everywhere(resident.store.blobs, namespace, lambda: None)
    finally:
        for name in namespace.keys() - before.keys():
            del namespace[name]
        namespace.update(before)


def _apply_inputs(
    attempt: Attempt, sent: CellInput, resident: ResidentNamespace, restore: Callable[[], None]
) -> tuple[Update, JobInputs]:
    """Apply all that a job brings: its context, its update, and the results that it follows."""
    update = Update.from_dict(sent.update or {})
    if sent.context:
        with takeover.following_kernel(attempt, lambda: sent.context):
            context.apply(sent.context, resident.store.blobs)
        run_everywhere(resident)
    restore()
    resident.apply(update, applying.apply_attached)
    job = resident.inputs(sent, update, attempt.folder.waived())
    for outside in job.new_outside:
        outside.apply_state(tracker.received.clock, 0)
    return update, job


def run(attempt: Attempt, resident: ResidentNamespace, restore: Callable[[], None]) -> tuple[Finish, Undo]:
    """Also return what to call if the result cannot be stored."""
    sent, own = read_input(attempt.folder)
    has_starts = _Ahead.is_taken and sent.context == _Ahead.context and not own.item
    forget_look()
    try:
        update, job = _apply_inputs(attempt, sent, resident, restore)
    except FAULTS as fault:
        finish = cell.not_loaded(fault)
        finish.notes = Notes(refusal=resident.refusal().to_dict())
        return finish, None
    if update.is_fetch:
        return _fetch(resident, job, update)
    namespace, job_shell = resident.namespace, shell.job_shell(attempt)
    job_shell.compile.flags |= sent.futures
    try:
        items = {name: Loader(job.blobs, namespace).load(stored) for name, stored in own.item.items()}
    except FAULTS as fault:
        return cell.not_loaded(fault), None
    namespace.update({name: Undefined() for name in sent.only_deleted if name not in namespace})
    hidden = {name: namespace[name] for name in items if name in namespace}
    namespace.update(items)
    inspection.paired = {PAIRS: ObjectPairs(resident.twins.objects)}
    outputs = ResidentPacker(resident, job, update, syntax.in_job(sent.source))
    try:
        finish = _run(attempt, job, outputs, own.stream, has_starts=has_starts and resident.took_only_atoms)
        _Ahead.context = sent.context if context.job_extent() is None else b""
        return finish, outputs.undo
    except BaseException:
        outputs.undo()
        raise
    finally:
        for name in items:
            namespace.pop(name, None)
        namespace.update(hidden)


def _run(
    attempt: Attempt, job: JobInputs, outputs: ResidentPacker, stream: str, *, has_starts: bool
) -> Finish:
    sent, job_shell = job.sent, shell.job_shell(attempt)
    notes = provenance.inputs_of_cell(attempt, sent, job.namespace)
    watch = cell.watch_outside(job, stream, has_starts=has_starts)
    error = cell.run_body(attempt, job_shell, sent)
    notes |= Notes(exits=job_shell.exits).trimmed()
    is_elsewhere = context.is_elsewhere() or "workdir" in attempt.record.options
    watch.stop(syntax.in_job(sent.source).words, sent.resets, is_elsewhere=is_elsewhere)
    for each in watch.chosen:
        if each.change.sets and each.is_setting:
            applying.follow(each.change._replace(old=each.change.value))
    packer = ValuePacker(job.blobs, job.namespace)
    packed = None if error is None else packer.pack_error(cell.explained(error, job))
    result, blobs = outputs.pack(packed, watch)
    notes |= provenance.outputs_of_cell(attempt, outputs.described)
    notes |= packer.pack_frames(error) if error is not None else Notes()
    payload = Payload(result.dumps(), tuple(dict.fromkeys((*blobs, *packer.blobs))))
    if error is None or packed is None:
        return Finish(payload, notes=notes)
    return Finish(payload, packed[1], tracebacks.exit_code(error), notes)


def _fetch(resident: ResidentNamespace, job: JobInputs, update: Update) -> tuple[Finish, Undo]:
    outputs, written = ResidentPacker(resident, job, update, CellFacts()), 0

    def wrote(length: int) -> None:
        nonlocal written
        job_api.progress(written := written + length)

    with job.blobs.staging(wrote):
        result, blobs = outputs.pack(None)
    return Finish(Payload(result.dumps(), blobs)), outputs.undo
