"""Finds a job that already does what a submitted cell asks for, or else says why there is none.

A cell may take an earlier job of its notebook if that is unfinished or unseen, if such a job descends from
it, or if the kernel is resuming. It does so only after comparing code, options, inputs and the job's trace.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbexec.cells.kernel.file_order import FileUse
from nbexec.cells.kernel.rejoining import Mismatch, outside_of, tables_for, unfollowed
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import Submission, SubmittedCell
from nbexec.cells.loaded_result import INPUT
from nbexec.cells.messages import CellInput, read_input
from nbexec.client import proofs
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.job import Job
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.notebook.memory import files_of
from nbexec.notebook.session import Session, target_of, title_of
from nbexec.notebook.widgets import frontend
from nbexec.states import JobState
from nbexec.store import JobFolder, Store, current_store, journal
from nbexec.store import trace as traces
from nbexec.store.journal import Entry
from nbexec.worker.reuse import Purpose

_MOST_CANDIDATES = 8
_DIFFERENCES = {
    "flags": "its --in, --out or --each has changed",
    "items": "its items have changed",
    "options": "its options have changed",
    "folder": "the working folder is another",
    "context": "a module's state, a setting, a shipped file or an %%everywhere cell has changed",
    "scheduling": "its options have changed",
}


class Verdict(NamedTuple):
    has_rejoined: bool = False
    note: str = ""
    awaited: Sequence[Submission] = ()  # once these are merged, an earlier job may fit


class _Candidate(NamedTuple):
    target: Job | JobGroup
    entry: Entry | None = None  # with none, its key has shown that code and options are equal
    older: Submission | None = None  # this kernel's pending run of the cell


class Rejoining:
    """Looks for the earlier job of one cell, whose snapshot has been taken."""

    def __init__(self, session: Session, cell: SubmittedCell, entry: Entry, options: Options) -> None:
        self._session, self._memory, self._store = session, session.memory, current_store()
        self._cell, self._entry, self._options = cell, entry, options

    def attempt(self, sent: CellInput) -> Verdict:
        """Have the cell take over an earlier job that does the same. If none does, say why not."""
        if self._options.refresh or self._options.on:
            why = "--refresh was given" if self._options.refresh else "it runs on a resident"
            return Verdict(note=f"Runs again, since {why}." * self._memory.is_resuming)
        note = ""
        for candidate in self.candidates():
            target = candidate.target
            folders = [job.folder for job in handles_of(target)]
            try:
                self._check_job(candidate, folders)
                if awaited := self._must_know(folders, sent):
                    return Verdict(awaited=awaited)
                tables = tables_for(folders, sent, self._cell.tables[INPUT])
                proof = proofs.for_submit(self._store, self._options)
                why = next(filter(None, (proof.objection(each, Purpose.REJOIN) for each in folders)), "")
            except Mismatch as mismatch:
                note = note or f"Runs again, and does not take {title_of(target)}: {mismatch}."
            except Exception as error:  # inputs that cannot be compared are not known to be equal
                why = f"its inputs cannot be compared ({type(error).__name__}: {error})"
                note = note or f"Runs again, and does not take {title_of(target)}: {why}."
            else:
                if not why:
                    self._cell.tables = tables
                    return Verdict(True, self._take(candidate, folders))
                note = (
                    note or f"Did not rejoin {title_of(target)}, which has the same code and inputs: {why}."
                )
            if folders[0].record.options.get("refresh"):
                break  # what a refresh has replaced must not come back
        return Verdict(note=note or self._why_none())

    def _take(self, candidate: _Candidate, folders: list[JobFolder]) -> str:
        session, cell = self._session, self._cell
        attached = session.submission_of(candidate.target)
        cell.unknown_files = FileUse.since_submit(folders[-1])
        is_free = attached and not session.table.downstream(attached)
        session.take_on(cell, candidate.target, attached if is_free else candidate.older)
        if self._was_overtaken(folders[0]):
            session.held_back[cell] = folders[0]
        for folder in folders:
            journal.renew(folder)
        return f"Rejoined {cell.title}, which has the same code and inputs. No new job.{_caveat(folders[0])}"

    def _was_overtaken(self, folder: JobFolder) -> bool:
        """Tell whether a finished job changes modules or generators, and a later cell did not wait for it."""
        if not ((outside := outside_of(folder)).labels or outside.generators):
            return False
        later = itertools.dropwhile(lambda each: each.job != folder.id, self._memory.journal.entries())
        return any(
            _came_before(self._store, each, folder) for each in later if each.job not in ("", folder.id)
        )

    # Which jobs it may take

    def candidates(self) -> Iterator[_Candidate]:
        """Yield this kernel's pending run of the cell, and then the notebook's earlier jobs, best first."""
        table, cell = self._session.table, self._cell
        for older in reversed(table.earlier_runs(cell.cell, cell.run)):
            if older.key == cell.key and table.is_pending(older) and _may_deliver(older.target):
                yield _Candidate(older.target, older=older)
        alike = {each.job: each for each in self._memory.journal.entries() if each.code == self._entry.code}
        found: dict[str, Entry | None] = {}
        for entry in reversed(self._memory.journal.entries() if alike else ()):
            if entry.job in alike:
                found.setdefault(entry.job, entry)
        if not found:  # an earlier release kept no journal
            found = dict.fromkeys(self._store.index.find(cell.key))
        busy = {each.folders()[0].id for each in table.pending if each.key} if found else set()
        jobs = sorted(found, key=lambda job: not ((its := found[job]) and its.place == self._entry.place))
        for job in jobs[:_MOST_CANDIDATES]:
            with contextlib.suppress(NbexecError):
                if job not in busy and self._may_take(folder := self._store.folder(job), found[job]):
                    target = target_of(folder)
                    if self._memory.is_resuming or _may_deliver(target):
                        yield _Candidate(target, found[job])

    def _may_take(self, folder: JobFolder, entry: Entry | None) -> bool:
        if entry is None and folder.record.meta.notebook:
            return False
        if taker := self._memory.taken.get(folder.id):
            return (
                self._memory.is_resuming
                and taker.place == self._entry.place
                and taker.turn != self._entry.turn
            )
        if self._memory.is_resuming:
            return True
        if self._store.client_alive(folder.record.client):
            return False
        return not folder.delivered or bool(entry and self._memory.is_built_on(entry))

    # Whether one fits

    def _check_job(self, candidate: _Candidate, folders: list[JobFolder]) -> None:
        """Raise `Mismatch` for what rules a job out, whatever its inputs were."""
        outcomes = [each.outcome() for each in folders]
        has_succeeded = all(
            end and end.state is JobState.DONE and not end.notes.disturbed for end in outcomes
        )
        was_seen = self._memory.is_resuming or folders[0].delivered
        if not _may_deliver(candidate.target) or (was_seen and all(outcomes) and not has_succeeded):
            raise Mismatch("that did not run to its end")
        if any(each.dropped for each in folders):
            raise Mismatch("clean-up has dropped its result")
        then, now = candidate.entry.basis if candidate.entry else self._entry.basis, self._entry.basis
        for key, why in _DIFFERENCES.items():
            if then.get(key) != now[key] and not (key == "scheduling" and has_succeeded):
                raise Mismatch(why)
        if late := {job.id for job in self._options.after} - set(folders[0].record.after):
            raise Mismatch(f"it comes after job {min(late)}, which that did not")
        if not all(outcomes) and _ran_elsewhere(folders[0]):
            raise Mismatch(f"that runs in {folders[0].record.cwd}")
        if has_succeeded and (old := _folder_in_values(folders[0])):
            raise Mismatch(f"its values may name {old}, where it ran")

    def _must_know(self, folders: list[JobFolder], sent: CellInput) -> list[Submission]:
        """Return what must be merged before the inputs can be compared. Raise if that is not worth a wait."""
        cell, first = self._cell, folders[0]
        ids = unfollowed(read_input(first)[0], sent)
        new = [
            each
            for each in cell.upstream
            if (each.part.id if isinstance(each, StoredPart) else each.folders()[0].id) in ids
        ]
        new += self._writers_for(folders)
        for each in new:
            if isinstance(each, StoredPart):
                is_in_reach = not each.part.absent_blobs()
            else:
                is_in_reach = _has_ended(each.target) or (not first.delivered and self._is_a_repeat(each))
            if not is_in_reach:
                raise Mismatch(f"it depends on {each.title}, which is new")
        return new

    def _is_a_repeat(self, job: Submission) -> bool:
        """Tell whether a pending job does what an earlier one did, and so may well give the same result."""
        is_held = any(each.state is JobState.HELD for each in handles_of(job.target))
        return not is_held and len(self._store.index.find(job.key)) > 1

    def _writers_for(self, folders: list[JobFolder]) -> list[Submission]:
        """Return the new jobs of cells whose earlier jobs wrote a file that this earlier job used."""
        memory, found = self._memory, []
        pending = (each for each in self._session.table.pending if each not in self._cell.upstream)
        for job in (each for each in pending if each.key and not each.superseded):
            entry = memory.taken.get(job.folders()[0].id)
            if entry and job.folders()[0].record.created > folders[0].record.created:
                earlier = self._last_of_cell(entry)
                written = files_of(self._store.folder(earlier.job))[1] if earlier else set()
                written |= {os.path.dirname(path) or "." for path in written}
                if written and any(written & files_of(each)[0] for each in folders):
                    found.append(job)
        return found

    # What the card says

    def _last_of_cell(self, own: Entry) -> Entry | None:
        """Return the entry of a cell's run before this one. With no id, a cell is known by what it sets."""
        entries = [each for each in self._memory.journal.entries() if each.job and each.job != own.job]
        sets = set(own.sets or self._cell.claims(self._session.table.namespace).names)
        for is_same in (
            lambda each: each.place == own.place,
            lambda each: each.code == own.code,
            lambda each: sets and sets == set(each.sets) and each.job not in self._memory.taken,
        ):
            if found := next(filter(is_same, reversed(entries)), None):
                return found
        return None

    def _why_none(self) -> str:
        memory = self._memory
        if not (last := self._last_of_cell(self._entry) if memory.is_resuming or memory.has_past else None):
            return "Runs, since its code is new: no earlier job of this notebook had it." * memory.is_resuming
        if not memory.is_resuming:
            if memory.is_own(last) or last.code != self._entry.code or frontend.is_headless():
                return ""
            return (
                f"Runs again, as a cell does in a new kernel, though job {last.sweep or last.job} had this "
                "code. After `%jobs resume`, an unchanged cell takes its earlier job."
            )
        if last.code != self._entry.code:
            return f"Runs again, since its code has changed after job {last.sweep or last.job}."
        if not self._store.folder(last.job).exists():
            return "Runs again, since its earlier job has been removed from the store."
        return "Runs, since its earlier job is in use for another run of the same code."

    def rival(self, work: str) -> Job | JobGroup | None:
        """Return an unfinished job that has this cell's code, or is from its last run, beside the new one.

        `work` is as in a `Basis`.
        """
        own, run = self._cell.folders()[0].id, self._memory.journal.notebook.run
        jobs = self._store.index.find(work)[:_MOST_CANDIDATES]
        entries = self._memory.journal.entries()
        alike = (each for each in reversed(entries) if each.job and each.place == self._entry.place)
        jobs += (each.job for each, _ in zip(alike, range(_MOST_CANDIDATES), strict=False))
        for folder in map(self._store.folder, dict.fromkeys(jobs)):
            taker = self._memory.taken.get(folder.id)
            if folder.id == own or (taker and taker.turn == self._entry.turn) or folder.delivered:
                continue
            with contextlib.suppress(NbexecError):
                may_run = folder.record.meta.run == run and (folder.record.group or not folder.outcome())
                if may_run and not _has_ended(it := target_of(folder)):
                    return it
        return None


def merge_as_before(session: Session, entry: Entry) -> None:
    """Merge those of the jobs that are held back which had been merged when this cell was last submitted.

    Modules and generators are compared as a whole, so the kernel must have just the changes that it had then.
    """
    alike = (each for each in reversed(session.memory.journal.entries()) if each.code == entry.code)
    last = next(alike, None) if session.held_back else None
    for job, folder in list(session.held_back.items()):
        if job in session.held_back and not (last and _came_before(folder.store, last, folder)):
            session.take_in(job)


def _came_before(store: Store, entry: Entry, other: JobFolder) -> bool:
    """Tell whether an entry's job was submitted while another one was pending."""
    with contextlib.suppress(NbexecError, OSError):
        record = store.folder(entry.job).record
        return other.id in record.after or other.record.created < record.created < other.ended_here_at()
    return False


def _has_ended(target: Job | JobGroup) -> bool:
    return all(job.ended for job in handles_of(target))


def _may_deliver(target: Job | JobGroup) -> bool:
    ended = (job for job in handles_of(target) if job.ended and not job.folder.is_gap)
    return all(job.outcome and job.outcome.result for job in ended)


def _ran_elsewhere(folder: JobFolder) -> bool:
    record = folder.record
    return bool(record.cwd and record.cwd != os.getcwd() and "workdir" not in record.options)


def _folder_in_values(folder: JobFolder) -> str:
    """Return the folder that a job ran in, if the project has moved since and its result spells that."""
    old, new = folder.record.cwd, os.getcwd()
    if not _ran_elsewhere(folder) or not (result := folder.read_result()):
        return ""
    words = [os.fsencode(word) for word in set(old.split("/")) - set(new.split("/"))]
    spellings = [os.fsencode(old), *(b"\x8c%c%s" % (len(word), word) for word in words)]  # a Path's parts
    return old if any(each in result.data for each in spellings) else ""


def _caveat(folder: JobFolder) -> str:
    trace = traces.of(folder)
    if not trace or trace.is_whole or not trace.all_variables:
        return ""
    return (
        " If its compiled code or a program would now find a new file, or a changed one outside this "
        "folder, add --refresh."
    )
