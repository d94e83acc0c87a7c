"""Works out from a notebook's journal where each variable's last value is. It loads none.

One job's result is not always enough. Say job A makes `model` and `models = {"m": model}`, and job B fits
`model`. Then `models` is right only if B's change is made to A's objects. So a job has as `sources` the
jobs behind the inputs that its result holds or changes, and jobs that are linked in this way form a group.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from nbexec.cells.messages import CellResult
from nbexec.cells.outside import Outside
from nbexec.errors import NbexecError
from nbexec.store import JobFolder, Store
from nbexec.store.journal import Entry

#: Given the entry of a sweep that nobody has collected, it tells whether any item is unfinished.
IsRunning = Callable[[Entry], bool]


@dataclass(eq=False)
class Step:
    """One job or sweep of the journal, and the names that its result has."""

    entry: Entry
    folder: JobFolder  # of a sweep, its first item's
    position: int
    is_running: bool = False
    is_dropped: bool = False
    has_failed: bool = False
    sets: Sequence[str] = ()
    changes: Sequence[str] = ()
    deletes: Sequence[str] = ()
    holds: Sequence[str] = ()  # the inputs whose objects its result refers to
    reaches: Sequence[str] = ()  # other variables that held an object which it changed
    outside: Sequence[str] = ()  # its changes to modules and settings
    missing: Collection[str] = ()  # it has set these, but they could not be pickled
    overruled: set[str] = field(default_factory=set)  # while it runs: the names that later cells have set
    sources: dict[str, Step] = field(default_factory=dict)
    #: Nobody saw it merged, so the plain cells' objects in these may be ones that it changed.
    suspects: list[Step] = field(default_factory=list)
    group: list[Step] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.entry.sweep or self.entry.job

    @property
    def title(self) -> str:
        with contextlib.suppress(NbexecError):
            record = self.folder.record
            return (
                f"the sweep {record.group['name']!r}" if record.group else f"job {record.name!r} ({self.id})"
            )
        return f"job {self.id}"

    def join(self, other: Step) -> None:
        if other.group is not self.group:
            small, large = sorted((self.group, other.group), key=len)
            large += small
            for each in small:
                each.group = large


class Recollection:
    """Goes through the entries in order, as the notebook's namespace did."""

    def __init__(self, store: Store, entries: Sequence[Entry], is_running: IsRunning) -> None:
        self.makers: dict[str, Step] = {}  # the last job that has ended, and that set or changed the name
        self.coming: dict[str, Step] = {}  # a later one that may, and that runs or is a resident's
        self.definitions: dict[str, Step] = {}  # a job that was sent what plain cells defined
        self.imports: dict[str, Sequence[str]] = {}
        self.plain: dict[str, None] = {}  # plain cells were the last to set or change these
        self.steps: list[Step] = []
        self._carriers: dict[str, Step] = {}  # the last job whose result has the name's objects
        self._statements: dict[str, str] = {}
        self._running: list[Step] = []
        self._holders: list[Step] = []  # of objects that plain cells made
        reaches = {each.changed_by: each.changes for each in entries if each.changed_by}
        for entry in _that_count(entries):
            if not entry.job:
                self._add_plain(entry)
            else:
                step = _read(Step(entry, store.folder(entry.job), len(self.steps)), is_running)
                step.reaches = reaches.get(entry.job, ())
                self._add(step)

    def _add_plain(self, entry: Entry) -> None:
        # A cell that is run again defines the same, so what a job was sent of that still holds.
        same = {name for name, text in entry.statements.items() if self._statements.get(name) == text}
        same &= {*self.definitions, *self.imports}
        self._forget([name for name in (*entry.sets, *entry.deletes) if name not in same])
        self._statements |= dict.fromkeys((*entry.sets, *entry.changes), "") | dict(entry.statements)
        for name in entry.changes:
            self.definitions.pop(name, None)
        self.plain |= dict.fromkeys({*entry.sets, *entry.changes} - same - self.imports.keys())

    def _forget(self, names: Sequence[str]) -> None:
        for step in self._running:
            step.overruled.update(names)
        for known in (self.makers, self.coming, self.definitions, self.imports, self.plain, self._carriers):
            for name in names:
                known.pop(name, None)

    def _add(self, step: Step) -> None:
        entry, step.group = step.entry, [step]
        self.steps.append(step)
        for name in {*entry.imports, *entry.definitions} - self.makers.keys() - self.coming.keys():
            if name in entry.imports:
                self.imports[name] = entry.imports[name]
            elif step.is_dropped:
                continue
            else:
                self.definitions[name] = step
            self.plain.pop(name, None)
        if step.is_running or entry.resident:
            self.coming |= dict.fromkeys([*entry.sets, *entry.changes], step)
            self._running += [step] * step.is_running
            return
        self._link(step)
        self._forget([*step.sets, *step.changes, *step.deletes])
        self.makers |= dict.fromkeys([*step.sets, *step.changes], step)
        if not step.is_dropped:
            held = (name for name in step.holds if name not in step.deletes)
            self._carriers |= dict.fromkeys([*step.sets, *step.changes, *held], step)

    def _link(self, step: Step) -> None:
        used = {*step.holds, *step.changes}
        if step.is_dropped:  # what it changed through other variables is gone too
            step.changes = [*step.changes, *(name for name in step.reaches if name in self.makers)]
            return
        step.sources = {name: self._carriers[name] for name in used if name in self._carriers}
        step.sources |= {
            name: self.makers[name]
            for name in {*step.reaches} - used
            if name in self._carriers and name in self.makers
        }
        if step.changes and not step.folder.delivered:
            step.suspects = [*self._holders]
        if used - self.makers.keys():
            self._holders.append(step)
        for other in (*step.sources.values(), *step.suspects):
            step.join(other)


def _that_count(entries: Sequence[Entry]) -> list[Entry]:
    """Return each job's last entry, but none that its cell's next run replaced, and those of plain cells."""
    found, passed = [], set[str]()
    for entry in reversed(entries):
        if not entry.changed_by and entry.job not in passed:
            found.append(entry)
        passed.update(filter(None, [entry.job, *entry.replaces]))
    return found[::-1]


def _is_gone(folder: JobFolder) -> bool:
    return folder.dropped or not folder.exists()


def _read(step: Step, is_running: IsRunning) -> Step:
    """Fill a step in from its job's folder. Of a job that clean-up has dropped, only the claims are known."""
    entry, folder = step.entry, step.folder
    try:
        outcome = folder.outcome() if folder.record else None
        step.is_running = not outcome or bool(entry.sweep and not folder.delivered and is_running(entry))
        step.has_failed = bool(outcome and outcome.state != "done")
        if step.is_running or entry.resident:
            return step
        if payload := folder.read_result():
            result = CellResult.loads(payload.data)
            if (result.holds or result.changes) and any(
                map(_is_gone, map(folder.store.folder, folder.record.needs))
            ):
                step.is_dropped = True  # it cannot be loaded without its inputs
            step.sets = [*result.sets, *(entry.sets if entry.sweep else ())]
            step.sets += {name for of_rank in result.gathered or () for name in of_rank}
            step.changes, step.deletes, step.holds = result.changes, result.deleted, result.holds
            step.missing = result.missing.keys()
            step.outside = [*Outside.from_dict(result.outside or {}).labels.values()]
        elif entry.sweep:
            step.sets = entry.sets
    except NbexecError:
        step.is_dropped, step.is_running, step.sets, step.changes = True, False, entry.sets, entry.changes
    return step
