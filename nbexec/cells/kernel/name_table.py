"""Who has claimed what, and who wrote each name last. It belongs to the kernel's thread."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nbexec.cells.kernel.claims import Claims
from nbexec.cells.kernel.submissions import Entry
from nbexec.objects.reach import Reach

_ABSENT = object()
_MOST_USES = 500


class Block(NamedTuple):
    entry: Entry
    name: str
    guess: bool


class Use(NamedTuple):
    """What one cell or job could reach while others were pending."""

    time: int
    title: str
    names: frozenset[str]
    ids: set[int]
    job: Entry | None
    upstream: frozenset[Entry]  # that it takes results from


def _ids(reach: Reach) -> set[int]:
    bases = (id(base) for array in reach.arrays if (base := getattr(array, "base", None)) is not None)
    return {*reach.objects, *bases}


class NameTable:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.pending: list[Entry] = []  # in the order of submission
        self.failures: list[Entry] = []  # that no cell has run into yet
        self.missing: dict[str, str] = {}  # names that could not come back, and why
        self.unset: dict[str, str] = {}  # names that a failed job never got to set, and a warning
        self.uses: list[Use] = []
        self._clock = 0
        self._written: dict[str, int] = {}
        self._watched: dict[str, Any] = {}
        self._aside: dict[str, Any] = {}
        self._everything: Claims | None = None

    @property
    def busy(self) -> bool:
        return bool(self.pending or self.failures)

    # Writes

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def wrote(self, names: Iterable[str], time: int | None = None) -> None:
        time = time or self.tick()
        for name in names:
            self._written[name] = time
            self.missing.pop(name, None)
            self.unset.pop(name, None)
            if name in self._watched:
                self._watched[name] = self.namespace.get(name, _ABSENT)

    def watch(self, names: Iterable[str]) -> None:
        self._watched |= {n: self.namespace.get(n, _ABSENT) for n in names if n not in self._watched}

    def notice_writes(self) -> None:
        """Those that no cell's text showed: from a widget's callback, say."""
        self.put_back()
        get = self.namespace.get
        if changed := [name for name, value in self._watched.items() if get(name, _ABSENT) is not value]:
            self.wrote(changed)

    def set_aside(self, names: Iterable[str]) -> None:
        """Unbind names that a cell may set but does not read, so that a write of the same value shows."""
        self._aside |= {name: self.namespace.pop(name, _ABSENT) for name in names}

    def put_back(self) -> None:
        if self._aside:
            aside, self._aside = self._aside, {}
            self.wrote([name for name in aside if name in self.namespace])
            for name, value in aside.items():
                if value is not _ABSENT:
                    self.namespace.setdefault(name, value)

    def may_write(self, entry: Entry, name: str) -> bool:
        return self._written.get(name, 0) <= entry.time

    def overruled(self, entry: Entry) -> set[str]:
        return {name for name, time in self._written.items() if time > entry.time}

    # Entries

    def add(self, entry: Entry) -> None:
        self.notice_writes()
        entry.time = self.tick()
        if entry not in self.pending:
            self.pending.append(entry)
        self.watch([*entry.claims(self.namespace).names, *entry.inputs])
        self.changed()

    def changed(self) -> None:
        self._everything = None
        if not self.pending:
            self.uses.clear()
            kept = {*self.missing, *self.unset, *self.everything.names}
            self._watched = {name: value for name, value in self._watched.items() if name in kept}

    def of_cell(self, cell: str | None, run: int) -> list[Entry]:
        """From the earlier runs of a cell."""
        return [e for e in (*self.pending, *self.failures) if cell and e.cell == cell and e.run != run]

    def supersede(self, entry: Entry) -> None:
        """A cell was run again: its new job takes over from the older ones."""
        claims = entry.claims(self.namespace)
        for older in self.of_cell(entry.cell, entry.run):
            older.superseded = True
        self.failures = [each for each in self.failures if not each.superseded]
        for other in (*self.pending, *self.failures):
            if entry.cell in other.follows and other is not entry and other not in entry.upstream:
                other.waived.objects |= claims.objects
                other.waived.names |= claims.names
                other.claims(self.namespace).release(claims.objects)
                other.claims(self.namespace).provisional -= claims.names
        self.changed()

    def note_use(self, title: str, reach: Reach, job: Entry | None = None) -> None:
        upstream = frozenset(job.upstream if job else ())
        self.uses.append(Use(self.tick(), title, frozenset(reach.names), _ids(reach), job, upstream))
        del self.uses[:-_MOST_USES]

    def note_inputs(self, job: Entry) -> None:
        """Some of what the job uses has only now come from upstream."""
        for use in self.uses:
            if use.job is job:
                use.ids.update(_ids(Reach(self.namespace, job.inputs).add_names(job.reads)))

    # Claims

    @property
    def everything(self) -> Claims:
        """All claims as one, so that a cell which meets none costs the same however many jobs there are."""
        if self._everything is None:
            whole = Claims()
            for entry in (*self.pending, *self.failures):
                claims = entry.claims(self.namespace)
                whole.names |= claims.names | claims.provisional
                whole.sure |= claims.sure
                whole.objects |= claims.objects
                whole.holders |= claims.holders
                whole.open_ended |= claims.open_ended
            self._everything = whole
        return self._everything

    def reach(self, again: str | None = None) -> Reach:
        """It does not look into values that a pending job is sure to replace, unless that is from `again`."""

        def doomed(name: str) -> bool:
            return name in self.everything.sure and self.will_set(name, again)

        return Reach(self.namespace, self.namespace, doomed)

    def will_set(self, name: str, again: str | None = None) -> bool:
        entries = (entry for entry in self.pending if not again or entry.cell != again)
        return any(name in e.claims(self.namespace).sure and self.may_write(e, name) for e in entries)

    def blocks(self, reach: Reach, again: str | None = None) -> list[Block]:
        """The pending and failed jobs in the way, oldest first. `again` is a cell that is being run again."""
        whole = self.everything
        if whole.names.isdisjoint(reach.names) and not whole.open_ended and not whole.object_in(reach):
            return []
        return list(self._blocks(reach, again))[::-1]

    def _blocks(self, reach: Reach, again: str | None) -> Iterator[Block]:
        names = set(reach.names)
        for entry in sorted((*self.pending, *self.failures), key=lambda each: -each.time):
            if again and entry.cell == again:
                continue
            claims = entry.claims(self.namespace)
            written = sorted(name for name in claims.names & names if self.may_write(entry, name))
            if claims.open_ended and not written:
                written = sorted(names - self.namespace.keys() - vars(builtins).keys())
            if written:
                yield Block(entry, written[0], False)
                names -= claims.sure.intersection(written)  # what earlier jobs set there no longer matters
            elif again and again in entry.follows:
                continue
            elif holder := claims.object_in(reach):
                yield Block(entry, holder, holder in claims.guesses)
            elif unsettled := [name for name in claims.provisional & names if self.may_write(entry, name)]:
                yield Block(entry, min(unsettled), True)
