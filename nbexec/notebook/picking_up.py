"""`%jobs resume` binds what a notebook's jobs have made, and follows those that still run."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Collection, Iterable, Sequence

from nbexec.cells.analysis import syntax
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_states import Remote
from nbexec.cells.kernel.recollection import Recollection, Step
from nbexec.cells.kernel.remembered import Definitions, Followed, Imported, Remembered, Results
from nbexec.cells.messages import read_input
from nbexec.client.group import handles_of
from nbexec.errors import NbexecError
from nbexec.notebook import attaching, kinship, present, waits
from nbexec.notebook.session import Session, target_of
from nbexec.store import JobFolder, current_store, journal
from nbexec.store.journal import Entry
from nbexec.system.units import first_few

_MOST_NAMED = 30
_MOST_JOBS = 5


def offer(session: Session) -> str:
    """Return a sentence if the notebook has a job that `%jobs resume` could take."""
    for entry in reversed(journal.latest(session.memory.journal.entries())):
        folder = current_store().folder(entry.job)
        if folder.exists() and not folder.dropped and not session.memory.is_own(entry):
            outcome = folder.outcome()
            if not outcome or outcome.result:
                return "`%jobs resume` brings back what this notebook's jobs have made."
    return ""


def resume(session: Session) -> None:
    memory, store = session.memory, current_store()
    memory.is_resuming = True
    session.collect()
    session.table.notice_writes()
    found = Recollection(store, memory.journal.entries(), _is_running)
    if not found.steps:
        print(f"Nothing to resume: no cell of {memory.journal.notebook.path} has a job in {store.root}.")
        return
    _Resumption(session, found).run()
    # The gate has passed the rest of this cell, which could not know these names.
    if session.is_plain_cell and (used := session.cell_reads.keys() & memory.resumed.keys()):
        waits.check_reads(session, used, waits.for_names(session, used).names)


def _is_running(entry: Entry) -> bool:
    return not all(job.ended for job in handles_of(target_of(current_store().folder(entry.job))))


def _folders_of(step: Step) -> list[JobFolder]:
    return [job.folder for job in handles_of(target_of(step.folder))] if step.entry.sweep else [step.folder]


class _Resumption:
    def __init__(self, session: Session, found: Recollection) -> None:
        self._session, self._table, self._memory, self._found = session, session.table, session.memory, found
        self._before = set(session.table.namespace)
        new = {name: step for name, step in found.makers.items() if not self._has(name, step)}
        self._made = {name: step for name, step in new.items() if not step.is_dropped}
        self._dropped = new.keys() - self._made.keys()
        self._needs: list[str] = []  # the imports and definitions
        self._running: list[Step] = []
        self._of_residents: list[str] = []

    def _has(self, name: str, step: Step) -> bool:
        """Tell whether this kernel has had the name from that job already."""
        return self._is_bound(name) and (self._memory.is_own(step.entry) or step.id in self._memory.recalled)

    def _is_bound(self, name: str) -> bool:
        return name in self._table.namespace or self._table.is_unsettled(name)

    def run(self) -> None:
        self._bind_needs()
        self._bind_results()
        self._attach_residents()
        steps = [each for each in self._found.steps if each.is_running and not each.entry.resident]
        self._running = [each for each in steps if not self._session.submission_of(target_of(each.folder))]
        print(self._report(), flush=True)
        for step in self._running:
            self._follow(step)
        self._session.widen_claims()
        self._memory.recalled.update(each.id for each in self._found.steps)

    def _bind(self, place: Remembered, names: Collection[str]) -> None:
        place.time = self._table.clock.tick()
        self._table.record_writes(names, place.time)
        self._table.mark(dict.fromkeys(names, Remote(place)))
        self._memory.resumed |= dict.fromkeys(names, place.time)

    def _bind_needs(self) -> None:
        by_step = collections.defaultdict(list)
        for name, step in self._found.definitions.items():
            if not self._is_bound(name):
                by_step[step].append(name)
        for step, names in by_step.items():
            self._bind(Definitions(folder=step.folder, title=step.title), names)
            self._needs += names
        for name, address in self._found.imports.items():
            if not self._is_bound(name):
                self._bind(Imported(address=address, title="an earlier kernel"), [name])
                self._needs.append(name)

    def _bind_results(self) -> None:
        table, groups = self._table, collections.defaultdict[int, dict[str, Step]](dict)
        for name, step in self._made.items():
            groups[id(step.group)][name] = step
        places = sorted(map(self._place_of, groups.values()), key=lambda each: each.steps[-1].position)
        for place in places:
            self._bind(place, place.makers)
        for name, step in self._made.items():
            table.makers.note([name], step.id)
            self._memory.note_made([name], step.entry.job)
        # A large value must not bind a name that a later cell has taken or deleted.
        others = {name for place in places for name in place.steps[-1].sets} - self._made.keys()
        for name in others - table.remote().keys():
            table.clock.record(name, table.clock.tick())

    def _place_of(self, makers: dict[str, Step]) -> Results:
        first = min(makers.values(), key=lambda each: each.position)
        steps = sorted(
            (each for each in first.group if each.position >= first.position), key=lambda e: e.position
        )
        last = steps[-1]
        for step in steps:
            journal.renew(step.folder)
        folders_of = functools.cache(_folders_of)
        place = Results(steps=steps, makers=makers, folders_of=folders_of, id=last.id, title=last.title)
        place.folders, place.extent = functools.partial(folders_of, last), None
        place.limits = Limits(swept=tuple(last.folder.record.meta.swept))
        place.altered = makers.keys() & self._found.plain.keys()
        return place

    def _attach_residents(self) -> None:
        wanted: dict[str, dict[str, Step]] = collections.defaultdict(dict)
        for name, step in self._found.coming.items():
            if step.entry.resident and not self._has(name, step):
                wanted[step.entry.resident][name] = step
        for steps in wanted.values():
            last, given = max(steps.values(), key=lambda each: each.position), []
            with contextlib.suppress(NbexecError):
                if carrier := attaching.lasting_resident(last.folder):
                    given = attaching.attach_resident(self._session, carrier, steps.keys())
            if not given:  # an earlier job's value would lack what the resident did to it
                self._table.record_writes(steps.keys() & self._made.keys())
                self._dropped |= steps.keys()
            self._made = {name: step for name, step in self._made.items() if name not in (given or steps)}
            self._of_residents += given
            self._memory.resumed |= dict.fromkeys(given, self._table.time)

    def _follow(self, step: Step) -> None:
        """Claim a running job's names, and show its card."""
        session, entry, target = self._session, step.entry, target_of(step.folder)
        claimed = {*entry.sets, *entry.changes}
        own = claimed - step.overruled
        cell = Followed(
            own,
            source=read_input(step.folder)[0].source,
            limits=Limits(swept=tuple(step.folder.record.meta.swept)),
            cell=entry.place,
            run=session.run,
        )
        cell.sources = {*entry.reads, *entry.changes} & {*self._found.makers, *self._found.coming}
        cell.changes, cell.overruled = entry.changes, claimed & step.overruled
        cell.after = [
            each for each in self._table.pending if each.folders()[0].id in step.folder.record.after
        ]
        session.take_on(cell, target)
        self._memory.resumed |= dict.fromkeys(own, cell.time)
        self._memory.note_made(own, entry.job)
        session.cards[target.id] = present.show(target)

    def _report(self) -> str:
        found, made = self._found, self._made
        coming = {
            name for name, step in found.coming.items() if step.is_running or name in self._of_residents
        }
        plain = [n for n in found.plain if n not in coming and n not in self._before and n not in made]
        latest = set(journal.latest([each.entry for each in found.steps]))
        failed = [each for each in found.steps if each.has_failed and each.entry in latest]
        outside = [label for each in found.steps if each.entry in latest for label in each.outside]
        lost = {name for name, step in made.items() if name in step.missing}
        lines = {
            "Brought back, to be loaded on first use": _listed(made.keys() - lost),
            "Could not come back from their jobs": _listed(lost),
            "Brought back from residents": _listed(self._of_residents),
            "With the imports and definitions": _listed(self._needs),
            "In place of this kernel's": _listed(made.keys() & self._before),
            "Still running": _titles(self._running),
            "Did not succeed": _titles(failed),
            "Dropped by clean-up, so run their cells again": _listed(self._dropped - coming),
            "From plain cells, so run those again": _listed(plain),
            "Changed by plain cells afterwards, so run those again": _listed(
                made.keys() & found.plain.keys()
            ),
            "Changed by jobs, which only running their cells brings": ", ".join(dict.fromkeys(outside)),
        }
        said = [f"{heading}: {text}." for heading, text in lines.items() if text]
        return "\n".join([*said, "From now on, an unchanged cell takes its earlier job."])


def _listed(names: Iterable[str]) -> str:
    shown = sorted(names, key=lambda name: (name.startswith("_"), name))
    return first_few([f"`{name}`" for name in shown], _MOST_NAMED)


def _titles(steps: Sequence[Step]) -> str:
    return first_few([each.title for each in steps[:_MOST_JOBS]], _MOST_JOBS, total=len(steps))


def make_room(session: Session, source: str) -> None:
    """Take out of a submitted cell's way what `%jobs resume` has brought from that very cell's future.

    That is its own running job, and the variables which it sets in a loop or a branch. Those would count as
    inputs, which its earlier job did not have.
    """
    table, memory = session.table, session.memory
    if not memory.resumed:
        return
    code, facts = kinship.code_of(source), syntax.of_cell(source)
    for job in table.pending:
        is_own = (
            isinstance(job, Followed) and job.cell != session.cell and kinship.code_of(job.source) == code
        )
        if is_own and not any(each.cell == session.cell for each in table.pending if session.cell):
            session.cell = job.cell = session.cell or job.cell
            break
    last = next((each for each in reversed(memory.journal.entries()) if each.code == code), None)
    if last:
        optional = (facts.guessed & facts.writes & memory.resumed.keys()) - {*last.reads}
        brought = [name for name in optional if table.clock.allows(name, memory.resumed[name])]
        for name in brought:
            table.namespace.pop(name, None)
        table.record_writes(brought)
