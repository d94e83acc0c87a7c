"""Keeps this kernel's pairings in step with their residents: as one starts, ends, or is taken over."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbexec.carrier.inbox import Inbox
from nbexec.cells.kernel import interrupts, merging
from nbexec.cells.kernel.name_states import Lost
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.pairing import Pairing
from nbexec.cells.kernel.resident_cell import ResidentCell
from nbexec.cells.resident import saving
from nbexec.client import downloads
from nbexec.client.handle import JobHandle
from nbexec.client.residents import ResidentVisit
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.serialization.kinds import FAULTS, quoted
from nbexec.store import JobFolder, Notes, job_kinds
from nbexec.store.resident_files import ResidentFiles

_MARK = "__nbexec_elsewhere__"  # `%reset` takes it from the namespace
_DEFINITIONS = (types.ModuleType, types.FunctionType, type)


class Pairings:
    def __init__(self, shell: Any, table: NameTable, warn: Callable[[str], object]) -> None:
        self._shell, self._table, self._warn = shell, table, warn
        self._was_reset = False  # and no resident has been used since
        self._is_marked = False
        self._by_name: dict[str, Pairing] = {}
        self._carriers: dict[Pairing, JobHandle] = {}
        self._noted: set[tuple[str, str]] = set()  # the pairings and carriers whose ends have been taken in
        self._left: dict[str, dict[str, Lost]] = {}  # by resident: the saved names that did not load here
        self._known: dict[str, set[str]] = {}  # by resident: the names that an earlier pairing of ours had

    @property
    def are_in_use(self) -> bool:
        is_alive = any(not carrier.state.final for carrier in self._carriers.values())
        return is_alive or (self._table.holds and not self._was_reset)

    def has_used(self, name: str) -> bool:
        """Tell whether this kernel has had the variables of its resident of that name."""
        return name in self._by_name or name in self._known

    def carrier(self, pairing: Pairing) -> JobHandle | None:
        return self._carriers.get(pairing)

    def for_visit(self, visit: ResidentVisit) -> Pairing:
        """Return the pairing that the visit's job goes on with. Call `started` once that is submitted."""
        self._was_reset = False
        self.follow()
        pairing = self._by_name.get(visit.name)
        carrier = self._carriers.get(pairing) if pairing else None
        if pairing and carrier and not (visit.newest and visit.newest.id == carrier.id):
            self.bring_home(pairing)  # another kernel has used the name since
        elif pairing and pairing in self._table.holders and not (carrier and visit.goes_on):
            self._close(pairing, "its save is no longer in the store")  # or nothing was submitted to it
        if (pairing := self._by_name.get(visit.name)) is None or pairing not in self._table.holders:
            pairing = self._by_name[visit.name] = Pairing(self._table, visit.name)
            self._mark()
            if visit.newest and visit.goes_on:
                names, table = _names_of(visit.newest), self._table
                taken = {*self._known.get(visit.name, ()), *table.namespace}
                left = [
                    n for n, lost in self._left.get(visit.name, {}).items() if table.troubles.get(n) is lost
                ]
                pairing.take_over(names, [*left, *(n for n in names - taken if not table.is_unsettled(n))])
                self._carriers[pairing] = watcher.follow(visit.newest)
        pairing.is_restoring |= not visit.is_alive and visit.newest is not None
        return pairing

    def started(self, pairing: Pairing, visit: ResidentVisit) -> None:
        assert visit.newest
        self._carriers[pairing] = watcher.follow(visit.newest)

    def claim(self, pairing: Pairing, visit: ResidentVisit, only: Collection[str] | None) -> list[str]:
        """Have the resident's values stand for its names, but for those that this kernel has given it."""
        assert visit.newest
        namespace, there = self._table.namespace, _names_of(visit.newest)
        names = there - pairing.settled - self._known.get(visit.name, set())
        names &= there if only is None else set(only)
        remote = sorted(name for name in names if not isinstance(namespace.get(name), _DEFINITIONS))
        with interrupts.deferred():
            self._table.record_writes(remote)
            pairing.take_over(there, remote)
        return remote

    def take_ended(self, carrier: JobFolder) -> list[str]:
        """Bind what a resident held that no pairing goes on from. Return the names that have values."""
        table, outcome = self._table, carrier.outcome()
        assert outcome
        if not outcome.result:
            holdings = ResidentFiles(carrier).holdings() or {}
            remote = set(holdings.get("variables", ())) - table.namespace.keys()
            lead, why = f"was lost with the resident {carrier.record.name!r}", outcome.reason.rstrip(".")
            table.mark({name: Lost(f"`{name}` {lead}: {why}.") for name in remote})
            return []
        downloads.values([carrier])
        saved = saving.read(carrier)[1]
        loaded = saving.load(carrier, saved, table.namespace, takes_over=True)
        lacking = {n for n in loaded.values.keys() - table.namespace.keys() if not table.is_unsettled(n)}
        names = loaded.values.keys() & outcome.notes.saved | set(filter(str.isidentifier, lacking))
        table.namespace.update({name: loaded.values[name] for name in names})
        table.record_writes(names)
        return sorted(names)

    def forget_if_reset(self) -> None:
        """Give up the values that are elsewhere, if the namespace has been reset since the last call."""
        if self._is_marked and _MARK not in self._shell.user_ns:
            self._table.record_writes(list(self._table.remote()))
            for part in self._table.parts:
                part.superseded = True
            self._was_reset, self._is_marked = True, False
        if self._table.holders or self._table.remote() or self._table.parts:
            self._mark()

    def _mark(self) -> None:
        self._shell.user_ns[_MARK] = self._shell.user_ns_hidden[_MARK] = self._is_marked = True

    # Ends

    def follow(self) -> None:
        """Take in the end of each resident whose jobs have all been merged."""
        for pairing, carrier in list(self._carriers.items()):
            if pairing not in self._table.holders:
                self._drop(pairing)
            elif carrier.state.final and not pairing.pending():
                with interrupts.deferred():
                    self._follow_end(pairing, carrier.folder)

    def _follow_end(self, pairing: Pairing, carrier: JobFolder) -> None:
        source = ResidentFiles(carrier).last_state()
        if (pairing.id, carrier.id) not in self._noted:
            self._noted.add((pairing.id, carrier.id))
            if not self._take_save(pairing, source):
                return
        if successor := _successor(source, carrier):  # a function has started it
            self._carriers[pairing] = watcher.follow(successor)
            self.follow()

    def _take_save(self, pairing: Pairing, source: JobFolder) -> bool:
        outcome = source.outcome()
        why = outcome.reason.rstrip(".") if outcome else "it is gone from the store"
        if outcome and outcome.result:
            try:
                holdings, saved = saving.read(source)
                if pairing.roll_back(holdings):
                    is_ours = holdings.pairing == pairing.id
                    notes = outcome.notes | (Notes() if is_ours else Notes(unpaired=()))
                    if lost := pairing.take_save(holdings, saved.states if is_ours else (), notes):
                        self._warn(f"Lost with {pairing.title}, which could not save them: {quoted(lost)}.")
                    return True
            except NbexecError as error:
                why = str(error).rstrip(".")
        self._close(pairing, why)
        return False

    def _close(self, pairing: Pairing, why: str) -> None:
        if lost := pairing.close(why):
            self._warn(f"Lost with {pairing.title}, since {why}: {quoted(lost)}.")
        self._drop(pairing)

    def _drop(self, pairing: Pairing) -> None:
        self._known.setdefault(pairing.name, set()).update(pairing.names(), pairing.settled)
        self._carriers.pop(pairing, None)
        if self._by_name.get(pairing.name) is pairing:
            del self._by_name[pairing.name]

    def bring_home(self, pairing: Pairing) -> None:
        """Load all that a resident saved when it ended. That is the end of the pairing."""
        source = ResidentFiles(self._carriers[pairing].folder).last_state()
        downloads.values([source], f"What {pairing.title} saved")
        with interrupts.deferred():
            self._end_with_save(pairing, source)

    def _end_with_save(self, pairing: Pairing, source: JobFolder) -> None:
        try:
            unloadable = self._load_save(pairing, source)
        except FAULTS as error:
            why = f"its save cannot be loaded here ({type(error).__name__}: {error})"
            unloadable = dict.fromkeys(self._table.remote(pairing), why)
        advice = f"Use it in a cell that starts with `%%submit --on {pairing.name}`."
        left = {
            n: Lost(f"`{n}` is in the save of {pairing.title}, but {why}. {advice}")
            for n, why in unloadable.items()
        }
        self._left[pairing.name] = left
        self._table.mark(left)
        self._close(pairing, "that could not be loaded from its save")

    def _load_save(self, pairing: Pairing, source: JobFolder) -> dict[str, str]:
        """Return the remote names that cannot be loaded here, and why."""
        table, (holdings, saved) = self._table, saving.read(source)
        if holdings.pairing == pairing.id:
            number, names = holdings.applied + 1, list(table.remote(pairing))
            answer = ResidentCell(
                holder=pairing, number=number, is_fetch=True, wanted=names, title=pairing.title
            )
            answer.folders = lambda: [source]
            table.add(answer)
            report = merging.merge(table, answer, failed=False)
            warnings, is_whole = report.warnings, report.whole
            unloadable = {name: each.why for name, each in table.remote(pairing).items() if each.why}
        else:
            loaded, remote = (
                saving.load(source, saved, table.namespace, takes_over=True),
                table.remote(pairing),
            )
            table.deliver({name: value for name, value in loaded.values.items() if name in remote})
            warnings, is_whole = loaded.warnings, not loaded.missing
            unloadable = {
                n: f"it cannot be loaded here ({why})" for n, why in loaded.missing.items() if n in remote
            }
        for warning in warnings:
            self._warn(warning)
        if is_whole:
            source.mark_delivered()
        return unloadable


def _names_of(carrier: JobFolder) -> set[str]:
    files = ResidentFiles(carrier)
    names = files.names()
    for folder in map(carrier.store.folder, () if carrier.outcome() else Inbox.of(carrier).job_ids()):
        with contextlib.suppress(NbexecError):
            if job_kinds.of(folder.record).has_variables:
                names.update(folder.record.meta.sets)
    return {name for name in names if name.isidentifier()}


def _successor(source: JobFolder, carrier: JobFolder) -> JobFolder | None:
    """Return the resident that this process has started from that one's save, if there is one."""
    store = source.store
    ids: Sequence[str] = store.index.find(f"resident:{carrier.record.name}")
    for folder in map(store.folder, ids[: ids.index(carrier.id)][::-1] if carrier.id in ids else ()):
        if folder.exists() and folder.record.meta.restores == source.id:
            return folder if folder.record.client == store.client_id else None
    return None
