"""The state of every name in the notebook. Only this table changes one, and only on the kernel's thread.

    Present --a job claims it--> Pending --the job's result is committed--> Present, Failed, Lost or Remote
    Remote --its value is brought--> Present
    any state --a cell writes it--> Present

A pending job also claims objects, so a Present name may still have to wait: `blocks` tells both. Likewise a
resident or a stored part may have a newer state of a Present name's objects: `remote_in` tells both.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.cells.analysis import footprint, syntax
from nbexec.cells.analysis.footprint import Footprint
from nbexec.cells.analysis.guesses import Guess
from nbexec.cells.kernel.claims import Claims
from nbexec.cells.kernel.file_order import FileOrder
from nbexec.cells.kernel.makers import Makers
from nbexec.cells.kernel.name_states import Failed, Lost, Pending, Present, Remote, Trouble, Wanted
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import Submission, SubmittedCell
from nbexec.cells.loaded_result import Bindings, LoadedResult
from nbexec.cells.outside import Outside
from nbexec.objects.clock import Clock
from nbexec.objects.reach import Reach
from nbexec.system.units import first_few

_ABSENT = object()
_MOST_USES = 500
_MOST_TITLES = 5


class Block(NamedTuple):
    submission: Submission
    name: str
    guess: bool  # the job only uses that input, with no visible write
    only_reads: bool = False  # a file, which the other code is about to write


class Access(NamedTuple):
    """What one cell or job could reach while others were pending."""

    time: int
    title: str
    names: frozenset[str]
    ids: set[int]
    job: str  # the id of its submission, if it has one
    upstream: frozenset[str]  # the ids of those that it takes results from
    outside: Footprint


def titles_of(uses: Iterable[Access]) -> str:
    return first_few(list(dict.fromkeys(use.title for use in uses)), _MOST_TITLES)


class CellReach(Reach):
    """A search that also has what the cell may use outside its variables."""

    @functools.cached_property
    def outside(self) -> Footprint:
        return Footprint()

    wanted: list[Wanted] | None = None  # set it if the code needs the values of only a part


class MergePlan(NamedTuple):
    submission: Submission
    failed: bool
    result: LoadedResult  # with only the patches that stand, and all warnings
    bindings: Bindings
    troubles: dict[str, Trouble]
    fetched: Mapping[str, Any] = {}  # the values of Remote names, which count as no write
    parts: Sequence[StoredPart] = ()  # those of the result that stay in the store


def _outside(reach: Reach) -> Footprint:
    return reach.outside if isinstance(reach, CellReach) else Footprint()


def _ids(reach: Reach) -> set[int]:
    bases = (id(base) for array in reach.arrays if (base := getattr(array, "base", None)) is not None)
    return {*reach.objects, *reach.entries, *bases, *map(id, reach.classes)}


class NameTable:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.reported_writes: dict[str, bool] = {}  # a running cell's code adds to this
        self._pending: dict[Submission, None] = {}  # in the order of submission
        self._parts: dict[StoredPart, None] = {}  # each after those that it needs
        self._failures: list[Submission] = []
        self._troubles: dict[str, Trouble] = {}
        self._uses: list[Access] = []
        self.clock = Clock()
        self._watched: dict[str, Any] = {}
        self._all_claims: Claims | None = None
        #: Changes to modules that were merged, with their jobs. Some hold only in a cell's own context.
        self.arrived: list[tuple[Submission, Outside]] = []
        self.holders: list[Any] = []  # the pairings with residents
        self.files = FileOrder()
        self.makers = Makers(namespace)

    # What it knows

    @property
    def pending(self) -> Sequence[Submission]:
        return tuple(self._pending)

    @property
    def parts(self) -> Sequence[StoredPart]:
        """Return the parts of results that are still in the store."""
        return tuple(self._parts)

    @property
    def failures(self) -> Sequence[Submission]:
        """No cell has run into these yet, and their claims still hold."""
        return tuple(self._failures)

    @property
    def troubles(self) -> Mapping[str, Trouble]:
        """Return the names that a merge left Failed, Lost or Remote.

        A name here may have become Pending again. Ask `state`.
        """
        return self._troubles

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._failures or self._parts or self.remote()) or self.holds

    @property
    def holds(self) -> bool:
        """Tell whether only a resident has some value, or some object's latest state."""
        return any(each.has_stale or self.remote(each) for each in self.holders)

    def remote(self, holder: object = None) -> dict[str, Remote]:
        found = ((name, each) for name, each in self._troubles.items() if type(each) is Remote)
        return {name: each for name, each in found if holder in (None, each.holder)}

    def remote_in(self, reach: Reach) -> list[Wanted]:
        """Return what a search from this table has met of values and changes that are elsewhere."""
        if isinstance(reach, CellReach) and reach.wanted is not None:
            return reach.wanted
        names = collections.defaultdict(list)
        for name in sorted(reach.names & self._troubles.keys()):
            if (
                type(state := self._troubles[name]) is Remote
                and id(state.holder.stand_in(name)) in reach.seen
            ):
                names[state.holder].append(name)
        places = dict.fromkeys((*self._parts, *self.holders, *names))
        found = (Wanted(each, names[each], each.stale_in(reach)) for each in places)
        return [each for each in found if each.names or each.stale]

    def is_pending(self, submission: Submission) -> bool:
        """Tell whether a job or a part has yet to be merged."""
        return submission in self._pending or submission in self._parts

    def state(self, name: str) -> Present | Pending | Trouble:
        if name in self.all_claims.names:
            for each in self._newest_first():
                if name in each.claims(self.namespace).names and self.may_write(each, name):
                    return (
                        Pending(each) if each in self._pending else Failed(f"{each.title} did not succeed.")
                    )
        return self._troubles.get(name, Present())

    def is_unsettled(self, name: str) -> bool:
        return name in self.all_claims.names or name in self._troubles

    def may_write(self, submission: Submission, name: str) -> bool:
        if isinstance(submission, StoredPart):  # any other name that it binds has an object that it replaces
            trouble = self._troubles.get(name)
            return name not in submission.part.names or (
                type(trouble) is Remote and trouble.holder is submission
            )
        return self.clock.allows(name, submission.time)

    def overruled(self, submission: Submission) -> set[str]:
        """Return the names that a later write has taken from it."""
        if isinstance(submission, StoredPart):
            return {name for name in submission.part.names if not self.may_write(submission, name)}
        return self.clock.written_after(submission.time)

    def earlier_runs(self, cell: str | None, run: int) -> list[Submission]:
        return [e for e in (*self._pending, *self._failures) if self._gives_way(e, cell) and e.run != run]

    def _gives_way(self, submission: Submission, rerun: str | None) -> bool:
        """Tell whether a new run of a cell replaces this job.

        What a cell does on a resident cannot be taken back, so a new run of it comes after the old one.
        """
        is_under_way = submission.holder is not None and submission in self._pending
        return bool(rerun) and submission.cell == rerun and not is_under_way

    def coming(self, wanted: Iterable[str] | None = None) -> dict[str, Guess]:
        """Return the names that pending jobs may set, with what their text tells of the values."""
        claimed = self.all_claims.names if wanted is None else self.all_claims.names.intersection(wanted)
        found: dict[str, Guess] = {}
        if claimed:
            for each in self._pending:
                names = each.claims(self.namespace).names & claimed
                found |= {name: each.guesses.get(name, []) for name in names if self.may_write(each, name)}
        return found

    def uses_since(self, submission: Submission) -> list[Access]:
        if isinstance(submission, StoredPart):
            return list(submission.bystanders)
        return [use for use in self._uses if use.time > submission.time]

    def downstream(self, submission: Submission) -> list[Submission]:
        everything = (*self._parts, *self._pending)
        return [each for each in everything if submission in each.upstream or submission in each.excused]

    @property
    def all_claims(self) -> Claims:
        """Return all claims as one.

        With these as one, a cell that meets none costs the same however many jobs there are.
        """
        if self._all_claims is None:
            self._all_claims = Claims.joined(
                e.claims(self.namespace) for e in (*self._pending, *self._failures)
            )
        return self._all_claims

    def reach(self, rerun: str | None = None) -> CellReach:
        """Begin a search that skips the values which pending jobs are sure to replace.

        Here and below, `rerun` is a cell that is being run again, whose earlier jobs do not count.
        """
        stand_ins = {name: each.holder.stand_in(name) for name, each in self.remote().items()}
        values = collections.ChainMap(stand_ins, self.namespace) if stand_ins else self.namespace
        return CellReach(self.namespace, values, lambda name: self.will_set(name, rerun))

    def will_set(self, name: str, rerun: str | None = None) -> bool:
        others = (each for each in self._pending if not self._gives_way(each, rerun))
        return name in self.all_claims.sure and any(
            name in each.claims(self.namespace).sure and self.may_write(each, name) for each in others
        )

    def blocks(self, reach: Reach, rerun: str | None = None, *, only_firm: bool = False) -> list[Block]:
        """Return the jobs that code must wait for. A firm reason is none that rests on values to come."""
        whole = self.all_claims
        if whole.names.isdisjoint(reach.names) and not whole.open_ended and not whole.object_in(reach):
            outside = _outside(reach)
            if not (
                whole.outside
                and (outside.state_in(whole.outside.changes) or any(outside.files_in(whole.outside)))
            ):
                return []
        return list(self._blocks(reach, rerun, only_firm))[::-1]

    def _newest_first(self) -> list[Submission]:
        return sorted((*self._pending, *self._failures), key=lambda each: -each.time)

    def _blocks(self, reach: Reach, rerun: str | None, only_firm: bool) -> Iterator[Block]:
        names, outside = set(reach.names), _outside(reach)
        reset: set[str] = set()
        for each in self._newest_first():
            if self._gives_way(each, rerun):
                continue
            claims = each.claims(self.namespace)
            written = sorted(name for name in claims.names & names if self.may_write(each, name))
            if claims.open_ended and not written:
                written = sorted(names - self.namespace.keys() - vars(builtins).keys())
            if written:
                yield Block(each, written[0], False)
                names -= claims.sure.intersection(written)  # what earlier jobs set there no longer matters
            elif rerun and rerun in each.follows:
                continue
            elif not (only_firm and each.follows_fetch) and (holder := claims.object_in(reach)):
                yield Block(each, holder, holder in claims.guesses)
            elif not only_firm and (
                unsettled := [n for n in claims.provisional & names if self.may_write(each, n)]
            ):
                yield Block(each, min(unsettled), True)
            elif claims.outside:
                state = (
                    n for n in outside.state_in(claims.outside.changes) - reset if self.may_write(each, n)
                )
                if name := min(state, default=None) or next(outside.files_in(claims.outside), None):
                    is_read = os.path.isabs(name) and not any(
                        footprint.among([name], claims.outside.writes | claims.outside.makes)
                    )
                    yield Block(each, footprint.shown(name), False, is_read)
            reset |= claims.outside.resets

    # Writes

    def record_writes(self, names: Iterable[str], time: int | None = None) -> None:
        time = time or self.clock.tick()
        for name in names:
            self.clock.record(name, time)
            self._troubles.pop(name, None)
            if name in self._watched:
                self._watched[name] = self.namespace.get(name, _ABSENT)

    def watch(self, names: Iterable[str]) -> None:
        self._watched |= {n: self.namespace.get(n, _ABSENT) for n in names if n not in self._watched}

    def notice_writes(self) -> None:
        """Record the writes that code has reported, and any other that rebound a watched name."""
        get = self.namespace.get
        changed = [name for name, value in self._watched.items() if get(name, _ABSENT) is not value]
        if changed or self.reported_writes:
            self.record_writes([*changed, *self.reported_writes])
            self.reported_writes.clear()

    def note_use(self, title: str, reach: Reach, job: Submission | None = None) -> None:
        if self._pending:
            earlier = (
                e for e in self._pending if job and (e in job.upstream or (e.holder or e) is job.holder)
            )
            ids = job.id if job else "", frozenset(each.id for each in earlier)
            self._uses.append(
                Access(self.clock.tick(), title, frozenset(reach.names), _ids(reach), *ids, _outside(reach))
            )
            del self._uses[:-_MOST_USES]

    def mark(self, troubles: Mapping[str, Trouble]) -> None:
        """Put names in these states. This counts as no write, so a pending job may still set these names."""
        for name, trouble in troubles.items():
            if not isinstance(trouble, Failed):
                self.namespace.pop(name, None)
            self._troubles[name] = trouble
            self._watched[name] = self.namespace.get(name, _ABSENT)

    def caution(self, name: str, warning: str) -> None:
        """Have the first cell that reads this name's value give a warning."""
        failed, state = Failed(warning, is_said_once=True), self._troubles.get(name)
        if not isinstance(state, Lost):
            self.mark(
                {name: dataclasses.replace(state, failed=failed) if isinstance(state, Remote) else failed}
            )

    def note_warned(self, name: str) -> None:
        if isinstance(state := self._troubles.get(name), Failed) and state.is_said_once:
            del self._troubles[name]

    def deliver(self, values: Mapping[str, Any]) -> None:
        """Give Remote names their values."""
        for name, value in values.items():
            remote = self._troubles.pop(name)
            self.namespace[name] = self._watched[name] = value
            if isinstance(remote, Remote) and remote.failed:
                self._troubles[name] = remote.failed
        self.makers.note_arrival(values)

    # Jobs

    def add(self, submission: Submission, in_place_of: Submission | None = None) -> None:
        """Enter a job and its claims. If it rejoins a pending job, it takes over that job's dependents."""
        self.notice_writes()
        submission.time, submission.superseded = self.clock.tick(), False
        if in_place_of:
            for other in self.downstream(in_place_of):
                other.reinstate()
                other.excused.pop(in_place_of, None)
                other.upstream = {submission if k is in_place_of else k: v for k, v in other.upstream.items()}
            self._pending = {submission if each is in_place_of else each: None for each in self._pending}
        self.reopen(submission)

    def reopen(self, submission: Submission) -> None:
        """Make it pending, at the time that it has, as when a sweep's failed items are tried again."""
        self._failures = [each for each in self._failures if each is not submission]
        self._pending[submission] = None
        self.watch([*submission.claims(self.namespace).names, *submission.inputs])
        self._changed()

    def supersede(self, submission: Submission) -> None:
        """Have the job of a cell that was run again take over from the older ones."""
        for older in self.earlier_runs(submission.cell, submission.run):
            older.superseded = True
        self._failures = [each for each in self._failures if not each.superseded]
        for other in (*self._pending, *self._failures):
            follows_older = submission.cell in other.follows and other not in (
                submission,
                *submission.upstream,
            )
            if follows_older and isinstance(other, SubmittedCell):
                other.waive(submission.claims(self.namespace))
        self._changed()

    def acknowledge(self, failures: Sequence[Submission]) -> None:
        """Their failure has been raised, which happens once."""
        self._failures = [each for each in self._failures if each not in failures]
        self._changed()

    def commit(self, plan: MergePlan) -> None:
        """Bind the names as planned. The plan's patches have been applied."""
        submission = plan.submission
        self.record_writes(plan.bindings.write_to(self.namespace).names, submission.time)
        self.deliver(plan.fetched)
        self.mark(plan.troubles)
        for part in plan.parts:
            self._add_part(part)
        self._note_makers(plan)
        learned = dataclasses.replace(plan.result, values={**plan.result.values, **plan.fetched})
        for other in self.downstream(submission):
            other.reinstate()
            other.learn(submission, learned, plan.parts)
            self._widen_uses(other)
        if isinstance(submission, StoredPart):
            del self._parts[submission]
            for use in (use for use in self._uses if id(submission.token) in use.ids):
                use.ids.update(_ids(Reach(self.namespace).add(plan.result.values.values())))
        else:
            del self._pending[submission]
        if plan.failed and not submission.superseded:
            submission.claims(self.namespace)  # they can be worked out only while it has its inputs
            self._failures.append(submission)
        if not ((plan.failed and submission.sweep) or submission.has_gaps):  # that may yet be mended
            submission.release_values(keep_claims=submission in self._failures)
        self._changed()

    def _note_makers(self, plan: MergePlan) -> None:
        submission = plan.submission
        if submission.is_part or getattr(submission, "is_fetch", False):
            self.makers.note_arrival(plan.bindings.values)
        elif not submission.superseded:
            remote = (name for name, trouble in plan.troubles.items() if isinstance(trouble, Remote))
            later = (name for part in plan.parts for name in (*part.part.names, *part.part.changed))
            names = {*plan.bindings.values, *plan.result.changed, *remote, *later}
            self.makers.note((name for name in names if self.may_write(submission, name)), submission.id)

    def _widen_uses(self, job: Submission) -> None:
        """Note what a job uses of the values that have only now arrived."""
        if isinstance(job, SubmittedCell):
            for use in (use for use in self._uses if use.job == job.id):
                running = (each for each in job.upstream if not each.is_part)
                later = {name for each in running for name in syntax.of_cell(each.source).sure}
                reach = Reach(self.namespace, job.inputs, later.__contains__)
                use.ids.update(_ids(reach.add_names(job.reads)))

    def _add_part(self, part: StoredPart) -> None:
        """Leave a part in the store. The names that it sets lose their older values now."""
        self._parts[part] = None
        if not part.superseded:
            names = [name for name in part.part.names if self.clock.allows(name, part.time)]
            self.record_writes(names, part.time)
            self.mark(dict.fromkeys(names, Remote(part)))

    def drop_needless_upstream(self) -> dict[SubmittedCell, list[Submission]]:
        """Let pending cells off the jobs that they turn out not to need, and return those."""
        found = {}
        for cell in (each for each in self._pending if isinstance(each, SubmittedCell) and each.tentative):
            if dropped := cell.drop_needless_upstream(self.namespace):
                found[cell], ids = dropped, {each.id for each in dropped}
                self._uses = [
                    u._replace(upstream=u.upstream - ids) if u.job == cell.id else u for u in self._uses
                ]
                self._changed()
        return found

    def drop_unneeded_parts(self) -> None:
        """Forget the parts that no name, no object here and no job needs any more."""
        if not self._parts:
            return
        needed = {each.holder for each in self.remote().values()}
        needed.update(each for job in self._pending for each in (*job.upstream, *job.excused))
        tokens = {id(each.token): each for each in self._parts}
        changing = [each for each in self._parts if each.stale and not each.superseded]
        while True:
            more = {earlier for each in needed if each in self._parts for earlier in each.upstream}
            for part in changing:
                if any(id(each) not in tokens or tokens[id(each)] in needed for each in part.stale):
                    more.add(part)
            if more <= needed:
                break
            needed |= more
        self._parts = {each: None for each in self._parts if each in needed}

    @property
    def time(self) -> int:
        return self.clock.now

    def _changed(self) -> None:
        self._all_claims = None
        if not self._pending:
            self._uses.clear()
            self.files.clear()
            self._watched = {name: v for name, v in self._watched.items() if self.is_unsettled(name)}

    def check(self) -> None:
        """Assert what must hold between any two cells. Tests call this."""
        self.notice_writes()
        everyone, cached = [*self._pending, *self._failures], self.all_claims
        assert len({*everyone}) == len(everyone), "a job is both pending and failed"
        assert not any(each.superseded for each in self._failures), "a superseded job still blocks cells"
        assert not self.clock.written_after(self.clock.now) and all(
            each.time <= self.clock.now for each in everyone
        )
        for each in (*self._parts, *self._pending):
            assert all(map(self.is_pending, each.upstream)), f"{each.title} waits for a merged job"
        fresh = Claims.joined(each.claims(self.namespace) for each in everyone)
        assert (cached.names, cached.objects.keys()) == (fresh.names, fresh.objects.keys()), "stale claims"
        for name in {*self._troubles, *(n for each in everyone for n in each.claims(self.namespace).names)}:
            assert name in self._watched, f"a write to `{name}` would go unseen"
            bound = name in self.namespace
            assert not (bound and isinstance(self._troubles.get(name), Lost | Remote)), (
                f"`{name}` is elsewhere, yet bound"
            )
