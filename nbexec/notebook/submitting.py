"""Turns a `%%submit` cell into a job, or rejoins the job that already does the same."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

from nbexec.cells.analysis import ipython_syntax, syntax
from nbexec.cells.kernel import interrupts
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import Submission
from nbexec.client import residents
from nbexec.client.group import JobGroup, handles_of, jobs_of
from nbexec.client.job import Job, job_for
from nbexec.client.submission import prepare
from nbexec.client.watcher import redirect_notification
from nbexec.configuration import config
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError, suggest
from nbexec.notebook import debugging, everywhere, picking_up, present, preview, waits
from nbexec.notebook import flags as line_flags
from nbexec.notebook.flags import Flags
from nbexec.notebook.packed_cell import PackedCell, PackedForResident
from nbexec.notebook.rejoining import Rejoining, merge_as_before
from nbexec.notebook.session import Session, stopped_among, title_of
from nbexec.notebook.sweeps import Items
from nbexec.notebook.waits import showing_progress
from nbexec.notebook.widgets import frontend, relayed
from nbexec.serialization import cell_sources
from nbexec.serialization.exceptions import PackedError, blame, load_error
from nbexec.states import Cause
from nbexec.store import JobFolder, current_store, layout
from nbexec.store.journal import Entry

_QUICK_S = 0.005  # a cell on a resident may end sooner than its card's widgets are made, and then needs none


def submit_cell(session: Session, line: str, source: str) -> None:
    table = session.table
    table.notice_writes()
    with contextlib.suppress(SyntaxError, ValueError):  # which is reported below
        picking_up.make_room(session, source)
    rerun = session.cell if table.earlier_runs(session.cell, session.run) else None
    if expanded := line_flags.names_expanded(line):
        waits.for_names(session, expanded, rerun)
    flags = line_flags.parse(line, table.namespace)
    if everywhere.is_one(source):
        raise SubmitError(everywhere.NOT_BOTH)
    if everywhere.is_nowait(source):
        raise SubmitError(
            "A cell cannot have both %%nowait and %%submit, which waits for no job. Leave one out."
        )
    _check_syntax(source)
    _submit(session, source, flags, rerun, frontend.cell_number())


def _run_again(
    session: Session, source: str, flags: Flags, job: Submission, number: int, limits: dict[str, Any]
) -> None:
    """Do what running the cell again would do, so that the job has the kernel's present objects."""
    flags = dataclasses.replace(flags, options={**flags.options, **limits, "hold": False}, wait=False)
    session.cell, session.run = job.cell, session.run + 1
    session.table.notice_writes()
    session.table.acknowledge([job])
    _submit(session, source, flags, job.cell, number)


def _submit(session: Session, source: str, flags: Flags, rerun: str | None, number: int) -> None:
    table = session.table
    options, notes = line_flags.options_of(flags.options, source)
    options = prepare(options)
    if options.on:
        residents.check(options)
    wait = _will_wait(flags, options)
    if flags.limits.gather and (options.on or not layout.of(vars(options))):
        raise OptionError("--gather takes a value from each rank. Add --ranks N, or leave it out.")
    _check_names(session, flags, source)
    items = Items(session, flags.each, rerun)
    if flags.dry_run:
        preview.show(session, source, flags, options, items, rerun)
        return
    entry = session.memory.begin_entry(source, session.cell, session.run, is_headless=frontend.is_headless())
    merge_as_before(session, entry)
    packed, rival = _start_or_rejoin(session, source, flags, options, items, rerun, number, entry)
    packed.notes += notes
    submission = packed.submission
    older = [each for each in table.earlier_runs(session.cell, session.run) if each.id != submission.id]
    running = next((each.target for each in older if table.is_pending(each) and not each.superseded), None)
    if rival and not running:
        packed.notes.append(
            f"This is a second copy: {title_of(rival)} has not ended. `%jobs cancel {rival.id}` ends that."
        )
    entry.replaces = [each.folders()[0].id for each in older if table.is_pending(each)]
    swept = [name for text in flags.each.values() for name in syntax.of_cell(text).reads]
    session.memory.note_job(entry, submission, packed.needed, swept)
    table.supersede(submission)
    cell_sources.name(packed.sent.filename, number)
    if not submission.sweep:
        session.again[submission.id] = functools.partial(
            _run_again, session, source, flags, submission, number
        )
    imports = preview.loaded_imports(submission)
    table.namespace.update(imports)
    table.record_writes(list(imports))
    is_first = isinstance(packed, PackedForResident) and packed.starts_resident
    if is_first and (carrier := session.pairings.carrier(submission.holder)):
        packed.notes += present.show_resident(job_for(carrier))
    elif submission.holder and not submission.sweep and len(submission.holder.pending()) == 1:
        submission.target.wait(timeout=_QUICK_S)
    if relayed.is_on and not wait:
        session.cards[submission.id] = relayed.show(submission.target, packed.notes)
    else:
        card = present.show(submission.target, notes=packed.notes, superseded=running, wait=wait)
        session.cards[submission.id] = card
    if wait:
        _follow(session, submission)


def _start_or_rejoin(
    session: Session,
    source: str,
    flags: Flags,
    options: Options,
    items: Items,
    rerun: str | None,
    number: int,
    entry: Entry,
) -> tuple[PackedCell, Job | JobGroup | None]:
    """Give the cell its job. If that is a new one, also return any other that still does the same work."""
    pack, blobs = PackedForResident if options.on else PackedCell, current_store().blobs
    has_waited = False
    while True:
        with (
            contextlib.ExitStack() as rest,
            showing_progress() as on_write,
            blobs.staging(on_write),
            residents.visit(options) as visit,
        ):
            # A cell that a resident may have seen must be merged.
            visit.on_ready = functools.partial(rest.enter_context, interrupts.deferred())
            packed = pack(session, source, flags, visit, items, rerun)
            if not (wait := packed.wait_first):
                packed.sent.number, entry.basis = number, packed.entry_basis
                rejoining = Rejoining(session, packed.submission, entry, options)
                # An earlier job's inputs can be compared only with values that are here.
                may_rejoin = not (has_waited or options.on) and packed.residents
                if (may_rejoin and any(rejoining.candidates())) or not packed.ask_residents():
                    wait, has_waited = functools.partial(packed.wait_for_inputs, rerun), True
                elif (verdict := rejoining.attempt(packed.sent)).awaited:
                    wait = functools.partial(_await_repeats, session, verdict.awaited)
                else:
                    packed.notes[:0] = filter(None, [verdict.note])
                    if verdict.has_rejoined:
                        packed.skip_streams()
                        if options.notify:
                            redirect_notification(handles_of(packed.submission.target), options.notify)
                        return packed, None
                    packed.start()
                    return packed, None if options.on else rejoining.rival(packed.work)
        try:
            wait()
        except KeyboardInterrupt as error:
            if "_render_traceback_" in vars(error):  # a job that it waited for was stopped
                raise
            raise waits.stopped("Stopped waiting. This cell was not submitted.") from None


def _check_syntax(source: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the job shows them
            for statement in ipython_syntax.parse(source).body:
                tree = ast.Module([statement], [])
                compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        number, lines = getattr(error, "lineno", None) or 0, source.lstrip("\n").splitlines()
        shown = f"\n    {lines[number - 1].strip()}" if 0 < number <= len(lines) else ""
        raise SubmitError(
            f"{type(error).__name__} on line {number}: {getattr(error, 'msg', error)}{shown}\n"
            "Nothing was submitted."
        ) from None


def _will_wait(flags: Flags, options: Options) -> bool:
    wait = config.wait_default() if flags.wait is None else flags.wait
    wait = frontend.is_headless() and not relayed.is_on if wait is None else wait
    if wait and options.hold and not flags.dry_run:
        why = "Leave one out" if flags.wait else "Waiting is the default here, so add --no-wait"
        raise OptionError(f"--hold and --wait together would wait for ever. {why}.")
    return wait


def _check_names(session: Session, flags: Flags, source: str) -> None:
    table, usage = session.table, syntax.of_cell(source)
    known = {*table.namespace, *table.remote(), *table.all_claims.names, *flags.swept}
    for flag, names in (("--in", flags.limits.also), ("--readonly", flags.limits.readonly)):
        for name in set(names) - known:
            raise OptionError(f"{flag} names `{name}`, which is not defined.{suggest(name, known)}")
    if usage.invisible or usage.stars:
        return  # it may set any name out of sight
    for flag, wanted in (("--out", flags.limits.out), ("--gather", flags.limits.gather)):
        for name in set(wanted or ()) - known - usage.writes:
            if name not in usage.words and not _set_by_functions(session, name):
                raise OptionError(
                    f"{flag} names `{name}`, which the cell never sets.{suggest(name, usage.writes)}"
                )


def _set_by_functions(session: Session, name: str) -> bool:
    table = session.table
    pending = (syntax.of_definitions(submission.source).writes for submission in table.pending)
    return name in table.reach().add_names(table.namespace).writes.union(*pending)


def _await_repeats(session: Session, repeats: Sequence[Submission]) -> None:
    session.bring(each for each in repeats if isinstance(each, StoredPart))
    for other in (each for each in repeats if not each.is_part):
        text = f"Waiting for {other.title}, to see if this cell can rejoin its job from an earlier kernel."
        waits.until_done(jobs_of(other.target), "This cell waits", text)
        session.take_in(other)


def _follow(session: Session, submission: Submission) -> None:
    jobs = jobs_of(submission.target)
    waits.refuse_if_held(jobs, "This cell waits for its job", may_pause={job.id for job in jobs})
    try:
        with waits.interruptible():
            present.follow(submission.target, _at_breakpoint)
    except KeyboardInterrupt:
        raise waits.stopped() from None
    report = session.take_in(submission)[submission]
    session.first_use(set(report.returned))
    session.announce()
    if submission.has_succeeded():
        return
    session.table.acknowledge([submission])
    first = handles_of(submission.target)[0]
    if stopped := stopped_among(handles_of(submission.target)):
        raise blame(waits.halted(first.folder.store.folder(min(stopped))), first.folder)
    if report.error and not submission.sweep and first.outcome and first.outcome.cause is not Cause.TIMEOUT:
        _raise_own(report.error, first.folder)
    raise waits.failure(submission)


def _at_breakpoint(job: Job) -> None:
    if frontend.is_headless() or not debugging.join(job):
        waits.refuse_if_held([job], "This cell waits for its job")


def _raise_own(packed: PackedError, folder: JobFolder) -> None:
    """Raise the cell's exception as a plain cell would, with the job's traceback and none of ours."""
    error = load_error(packed, current_store().blobs)
    is_group = hasattr(error, "exceptions")
    if isinstance(error, Exception) and not isinstance(error, SyntaxError) and not is_group:
        error.__cause__ = None
        with contextlib.suppress(AttributeError):
            vars(error)["_render_traceback_"] = lambda: packed[1]["traceback"].splitlines()
        raise blame(error, folder)
