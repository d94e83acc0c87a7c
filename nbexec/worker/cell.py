"""Runs a notebook cell, or one item of a sweep over one."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbexec.cells import cache_key, loaded_result
from nbexec.cells.analysis import syntax
from nbexec.cells.job_inputs import JobInputs
from nbexec.cells.job_namespace import JobNamespace
from nbexec.cells.messages import CellInput, CellResult, read_input
from nbexec.cells.outside import OutsideWatch
from nbexec.cells.pack_result import ResultPacker
from nbexec.cells.stored_result import StoredResult, with_parts
from nbexec.errors import JobFailed, StoreError
from nbexec.job_context import context, randomness, seeded
from nbexec.job_context.seeded import GeneratorWatch
from nbexec.job_context.state import applying, extent
from nbexec.job_context.tracking.tracker import tracker
from nbexec.objects.fingerprint import Fingerprint
from nbexec.serialization import cell_sources, find_unpicklable
from nbexec.serialization.find_unpicklable import WAY_OUT
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.states import Cause
from nbexec.store import JobFolder, Notes, Outcome, Payload, gaps
from nbexec.store import trace as traces
from nbexec.worker import inspection, interrupts, provenance, reuse, shell, tracebacks
from nbexec.worker import watch as observer
from nbexec.worker.attempt import Attempt, Finish
from nbexec.worker.values import ValuePacker

if TYPE_CHECKING:
    from nbexec.worker.interactive import JobShell


def warm() -> None:
    context.warm()
    shell.warm()
    syntax.in_job("y = f(x.a)[0] + 1")


def run(attempt: Attempt) -> Finish:
    inspection.start(attempt)
    sent, own = read_input(attempt.folder)
    context.apply(sent.context, attempt.store.blobs)
    job_shell = shell.job_shell(attempt)
    job_shell.compile.flags |= sent.futures
    namespace = job_shell.user_ns
    try:
        before = dict(namespace)
        context.run_everywhere(attempt.store.blobs, namespace, lambda: None)
        for name in namespace.keys() - before.keys() & set(
            sent.names
        ):  # the kernel may have deleted it since
            del namespace[name]
        job = JobNamespace(attempt.store, sent, namespace, namespace, take_changes=applying.apply_attached)
        context.link(namespace)
        for time, outside in enumerate(job.apply_upstream(attempt.folder.waived(), frees=True).outside, 1):
            outside.apply_state(tracker.received.clock, time)
        for name, stored in own.item.items():
            namespace[name] = Loader(job.blobs, namespace).load(stored)
    except FAULTS as fault:
        return not_loaded(fault)

    inspection.paired = job.tables
    if attempt.folder.rank:
        return _run_other_rank(attempt, job_shell, job, own.stream)
    notes = provenance.inputs_of_cell(attempt, sent, namespace)
    canonical, earlier = None, None
    if sent.canonical is not None:
        objects = job.tables[loaded_result.INPUT].objects
        canonical = [objects.get(key) for key in sent.canonical]
    elif sent.cache:  # the inputs were still pending at submit
        canonical, notes.cache_key = _cache_key(attempt, job, own.digest)
        if attempt.folder.rank is None:  # the other ranks are running the cell by now
            proof = reuse.Proof(
                attempt.store, attempt.folder.workdir, attempt.folder.read_environment().kernel
            )
            with observer.looking_aside():
                earlier, notes.miss = reuse.find(attempt.store, notes.cache_key, attempt.record, proof)

    outputs = ResultPacker(job, syntax.in_job(sent.source), canonical)
    watch, trace = watch_outside(job, own.stream), None
    if earlier and canonical is not None and _reuse(earlier, job, canonical, outputs):
        error, notes.cached_from = None, earlier[0].id
        notes.drew, trace = earlier[1].notes.drew, traces.of(earlier[0])
    else:
        error = run_body(attempt, job_shell, sent)
        notes |= Notes(exits=job_shell.exits).trimmed()
        notes.drew = randomness.drawn()
    is_elsewhere = context.is_elsewhere() or "workdir" in attempt.record.options
    watch.stop(syntax.in_job(sent.source).words, sent.resets, is_elsewhere=is_elsewhere)

    packer = ValuePacker(job.blobs, namespace)
    packed = None if error is None else packer.pack_error(explained(error, job))
    gathered = _gathered(sent, packer, namespace)
    result = outputs.pack(packed, watch, gathered)
    notes |= provenance.outputs_of_cell(attempt, outputs.described, sent.gather or ())
    needed_at_once = {*packer.blobs, *result.blobs} - {*outputs.later}
    notes |= packer.pack_frames(error) if error is not None else Notes()
    payload = Payload(result.data, tuple(dict.fromkeys((*result.blobs, *packer.blobs))))
    if sent.is_far:  # only a debugger reads the frames
        notes.later = [name for name in (*outputs.later, *packer.blobs) if name not in needed_at_once]
    if error is not None and packed is not None:
        return Finish(payload, packed[1], tracebacks.exit_code(error), notes)
    if notes.cache_key:
        with contextlib.suppress(OSError):
            attempt.store.index.add(notes.cache_key, attempt.folder.id)
    return Finish(payload, notes=notes, trace=trace)


def _run_other_rank(attempt: Attempt, job_shell: JobShell, job: JobNamespace, stream: str) -> Finish:
    """Run the cell on a rank other than 0.

    Only its exception and the names in --gather come back, so nothing is compared.
    """
    sent = job.sent
    _start_generators(job, stream)
    error = run_body(attempt, job_shell, sent)
    notes = Notes(drew=randomness.drawn())
    packer = ValuePacker(job.blobs, job.namespace)
    packed = None if error is None else packer.pack_error(explained(error, job))
    result = CellResult(error=packed, gathered=_gathered(sent, packer, job.namespace))
    if error is None or packed is None:
        return Finish(Payload(result.dumps(), tuple(packer.blobs)), notes=notes)
    frames = packer.pack_frames(error)
    return Finish(
        Payload(result.dumps(), tuple(packer.blobs)), packed[1], tracebacks.exit_code(error), frames
    )


def _gathered(sent: CellInput, packer: ValuePacker, namespace: dict[str, Any]) -> list[dict[str, Any]] | None:
    found: dict[str, Any] = {}
    for name in filter(namespace.__contains__, sent.gather or ()):
        try:
            found[name] = packer.pack(namespace[name], with_globals=False)
        except StoreError:
            raise
        except FAULTS as error:
            found[name] = str(find_unpicklable.find(name, namespace[name], namespace) or error)
    return [found] if sent.gather else None


def not_loaded(fault: BaseException) -> Finish:
    described = tracebacks.describe(fault)
    if not tracebacks.name_everywhere_cell(fault, described):
        described["message"] = f"The cell's inputs cannot be loaded in the job: {described['message']}"
    shell.emit({"type": "error", "traceback": described["traceback"]})
    return Finish(None, described, 1, cause=Cause.SETUP)


def run_body(attempt: Attempt, job_shell: JobShell, sent: CellInput) -> BaseException | None:
    if sent.number:
        cell_sources.name(sent.filename, sent.number)
    inspection.note_cells()
    sweeps = (link for link in sent.upstream if link.sweep and not (link.is_borrowed or link.superseded))
    items = dict.fromkeys(job_id for link in sweeps for job_id in link.ids)
    for warning in gaps.warnings(map(attempt.store.folder, items)):
        print(f"nbexec: {warning}", file=sys.stderr)
    try:
        return interrupts.run(attempt, lambda: job_shell.run_body(sent.source, sent.filename))
    except KeyboardInterrupt as error:  # it came just before the cell's code, or just after
        return error


def _start_generators(job: JobInputs, stream: str) -> GeneratorWatch | None:
    if job.sent.swept or job.sent.generators is None:
        randomness.seed(stream, watch=job.sent.cache)
        return None
    return GeneratorWatch(stream, job.generators, watch=job.sent.cache)


def watch_outside(job: JobInputs, stream: str, *, has_starts: bool = False) -> OutsideWatch:
    sent, within, generators = job.sent, context.job_extent(), _start_generators(job, stream)
    if (
        sent.swept and not tracker.baselines.users_roots
    ):  # nothing would come back, and nothing be said of that
        within = extent.PLAIN
    return OutsideWatch(within, generators, has_starts=has_starts)


def explained(error: BaseException, job: JobInputs) -> BaseException:
    """Add to a NameError why the job lacks a name that the notebook has."""
    name = getattr(error, "name", None) if isinstance(error, NameError) else None
    if not name:
        return error
    if name in job.missing:
        why = f"`{name}` could not come from an earlier job: {job.missing[name]}."
    elif name in job.sent.left_out:
        why = f"`{name}` was not sent: {job.sent.left_out[name]}. {WAY_OUT}."
    elif name not in job.sent.names:
        why = f"If the notebook has `{name}`, the cell's code does not show that it is needed: add -i {name}."
    else:
        return error
    print(why, file=sys.stderr)
    error.args = (f"{error}. {why}",)
    return error


def _cache_key(attempt: Attempt, job: JobNamespace, of_item: str) -> tuple[list[Any], str]:
    fingerprint = cache_key.fingerprint(job.sent, job.namespace, job.values)
    given = attempt.folder.read_environment()
    # The key was to have the state that the job starts from, which its upstream jobs have changed.
    meant = (each for each in job.outside if each.labels or each.generators)
    outside = [(each.settings, each.parcels, each.changes, each.generators) for each in meant]
    if outside:
        of_item += Fingerprint(job.namespace).add(outside).digest()
    key = reuse.cache_key(
        cache_key.item_key(fingerprint.digest(), of_item), attempt.record, given.env, given.setup
    )
    return fingerprint.objects, key


def _reuse(
    earlier: tuple[JobFolder, Outcome],
    job: JobNamespace,
    canonical: Sequence[Any],
    outputs: ResultPacker,
) -> bool:
    """Do to the inputs what an earlier job did to equal ones, and show what it showed."""
    folder, outcome = earlier
    tables = {loaded_result.CANONICAL: ObjectPairs(dict(enumerate(canonical)))}
    try:
        if not (stored := StoredResult([folder])).messages:
            return False
        result = with_parts(stored.load(tables, job.loader, portable=True), stored.parts, job.loader)
    except JobFailed:
        return False
    result.apply(job.namespace)
    tracker.received.is_watched = False  # these count as the cell's own changes
    result.outside.apply_state(tracker.received.clock, len(job.outside) + 1)
    for name, (_, state) in result.outside.generators.items():
        seeded.restore(name, seeded.State(*state))
    outputs.warnings += result.warnings
    outputs.missing |= result.missing
    logs = {name: folder.read_log(name, outcome.attempt).encode() for name in ("stdout", "stderr")}
    written = dict.fromkeys(logs, 0)
    events = []
    with contextlib.suppress(OSError, ValueError), open(folder.events_path(outcome.attempt), "rb") as file:
        events = [json.loads(line) for line in file]
    for event in (*events, None):
        for fd, name in enumerate(logs, 1):
            stop = event.pop(name, 0) if event else len(logs[name])
            os.write(fd, logs[name][written[name] : stop])
            written[name] = max(stop, written[name])
        if event:
            shell.emit(event)
    return True
