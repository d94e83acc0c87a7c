"""What a kernel tells its notebook's journal, and what it asks of it.

Each name has an origin: the jobs that its value came from, directly or through plain cells. A job's entry
lists the origins of its inputs, so a later kernel can tell which finished jobs an unfinished one rests on.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import os
import re
import sys
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from nbexec.cells.analysis import effects, syntax
from nbexec.cells.analysis.facts import Binding, CellFacts
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.submissions import SubmittedCell
from nbexec.errors import NbexecError
from nbexec.notebook import kinship
from nbexec.objects.reach import Reach
from nbexec.serialization import code
from nbexec.store import JobFolder, current_store, digest, journal, notebooks
from nbexec.store import trace as traces
from nbexec.store.journal import Entry, Journal

_FILE_NAME = re.compile(r"[^/\n]{1,80}\.\w{1,10}")
_MOST_PATHS = 50


class _Origin(NamedTuple):
    jobs: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()  # the file names that plain cells spelt on the way


class _Deed(NamedTuple):
    how: str  # sets, changes or deletes
    statement: ast.stmt | None  # that set it, if running that again gives the same


class Memory:
    def __init__(self, table: NameTable) -> None:
        self._table = table
        #: An unchanged cell takes its earlier job, even one that has ended and been seen.
        self.is_resuming = os.environ.get("NBEXEC_RESUME") == "1"
        self.taken: dict[str, Entry] = {}  # by job: the entry of this kernel's cell that last took it
        self.resumed: dict[str, int] = {}  # the names that `%jobs resume` has bound, with the table's time
        self.recalled: set[str] = set()  # the jobs and sweeps that it has gone through
        self._id = os.urandom(4).hex()
        self._journal: Journal | None = None
        self._origins: dict[str, _Origin] = {}
        self._everywhere: set[str] = set()  # only running their %%everywhere cell brings these back
        self._made: set[str] = set()  # the names that jobs have set or changed
        self._unwritten: dict[str, _Deed] = {}  # what plain cells did to each name, since the last entry
        self._written: dict[str, _Deed] = {}  # likewise, what the journal knows
        self._runs: collections.Counter[str] = collections.Counter()
        self._ancestors: tuple[int, set[str]] = (0, set())

    @property
    def journal(self) -> Journal:
        store, notebook = current_store(), notebooks.this_notebook()
        if not (self._journal and self._journal.store is store and self._journal.notebook == notebook):
            self._journal = Journal(store, notebook)
            if store.check():
                kinship.inherit(self._journal)
        return self._journal

    @property
    def has_past(self) -> bool:
        """Tell whether an earlier kernel has submitted a cell of this notebook."""
        first = next((each for each in self.journal.entries() if each.job), None)
        return bool(first and not self.is_own(first))

    def is_own(self, entry: Entry) -> bool:
        """Tell whether this kernel wrote it."""
        return entry.turn.startswith(self._id)

    # Writing

    def begin_entry(self, source: str, cell: str | None, run: int, *, is_headless: bool) -> Entry:
        """Return the entry of a cell that is about to take a job.

        A run with no user has no ids for its cells, but runs each once, so equal cells are numbered.
        """
        own = kinship.code_of(source)
        if is_headless and not cell:
            self._runs[own] += 1
            cell = f"{own}-{self._runs[own]}"
        return Entry(cell=cell or "", turn=f"{self._id}-{run}", code=own)

    def note_job(
        self, entry: Entry, cell: SubmittedCell, needed: Iterable[str], reads: Iterable[str]
    ) -> None:
        """Complete a cell's entry and write it. Its functions read `needed`, and its flags `reads`."""
        namespace, facts = self._table.namespace, syntax.of_cell(cell.source)
        record = cell.folders()[0].record
        entry.job, entry.sweep = record.id, record.group["id"] if record.group else ""
        entry.sets, entry.changes, entry.reads = record.meta.sets, record.meta.changes, sorted(cell.inputs)
        entry.resident = "" if entry.sweep else record.options.get("on", "")
        entry.imports = {
            name: address
            for name in cell.inputs
            if (address := _address(namespace.get(name), facts.paths.get(name, ())))
        }
        definitions = {name for name in cell.inputs if _is_definition(namespace.get(name))}
        definitions.update(needed, syntax.of_definitions(cell.source).reads)
        if not cell.holder:  # a resident's job has only what the resident lacked
            entry.definitions = sorted(
                definitions.intersection(cell.inputs) - entry.imports.keys() - self._everywhere
            )
        origin = self._origin_of({*cell.names, *reads}, facts)
        entry.parents, entry.paths = sorted({*origin.jobs, *record.after[:_MOST_PATHS]}), sorted(origin.paths)
        self._write(entry)
        self.taken[entry.job] = entry
        self.note_made([*entry.sets, *entry.changes], entry.job)

    def note_made(self, names: Iterable[str], job: str) -> None:
        origin = _Origin(frozenset([job]))
        for name in names:
            self._origins[name] = origin
            self._made.add(name)
            self._written.pop(name, None)
            self._unwritten.pop(name, None)

    def note_changes(self, job: str, targets: set[int], known: Collection[str]) -> None:
        """Note the other variables of jobs that hold an object which this job has changed in place."""
        namespace = self._table.namespace
        values = {name: namespace[name] for name in self._made.difference(known) if name in namespace}

        def holds(some: Iterable[Any]) -> bool:
            reach = Reach(namespace).add(some)
            return not (targets.isdisjoint(reach.seen) and targets.isdisjoint(reach.objects))

        if holds(values.values()):
            self._write(Entry(changed_by=job, changes=[name for name in values if holds([values[name]])]))

    def note_plain(self, facts: CellFacts, *, has_run: bool = True, is_everywhere: bool = False) -> None:
        """Note what a plain cell has set, changed or deleted, as far as its text shows."""
        namespace = self._table.namespace
        done = dict.fromkeys(effects.mutated_roots([facts], {}, lambda _: True) & namespace.keys(), "changes")
        for name in facts.writes:
            is_update = name in facts.reads and name not in facts.guessed
            if name in namespace or not (has_run or name in facts.deletes):
                done[name] = "changes" if is_update else "sets"
            elif name in facts.deletes:
                done[name] = "deletes"
        self._everywhere = self._everywhere | done.keys() if is_everywhere else self._everywhere - facts.sure
        if not done:
            return
        origin, statements = self._origin_of(self._names_behind(facts), facts), _definitions_in(facts)
        for name, how in done.items():
            self._origins[name] = origin
            if how != "changes":
                self._made.discard(name)
            earlier = self._unwritten.get(name) or self._written.get(name)
            if how != "changes" or not earlier or earlier.statement:
                self._unwritten[name] = _Deed(how, statements.get(name) if how == "sets" else None)
        if self.taken or self.resumed:
            self._write()

    def _write(self, *entries: Entry) -> None:
        """Write what plain cells have done, and then these. A notebook with no job writes nothing."""
        plain: dict[str, Any] = collections.defaultdict(list)
        for name, deed in self._unwritten.items():
            if self._written.get(name) != deed:
                plain[deed.how].append(name)
                if deed.statement:
                    plain.setdefault("statements", {})[name] = digest(ast.dump(deed.statement).encode())[:8]
        self._written |= self._unwritten
        self._unwritten.clear()
        if plain or entries:
            with contextlib.suppress(NbexecError):
                self.journal.add([*([Entry(**plain)] if plain else ()), *entries])

    def _names_behind(self, facts: CellFacts) -> set[str]:
        """Return the names that a cell reads, with the globals of the notebook's functions among them."""
        namespace = self._table.namespace
        if not (self.taken or self.resumed):
            return set(facts.reads)
        reach = Reach(namespace, namespace, lambda name: type(namespace[name]) is not types.FunctionType)
        return reach.add_names(facts.reads).names

    def _origin_of(self, names: Iterable[str], facts: CellFacts) -> _Origin:
        origins = [self._origins[name] for name in names if name in self._origins]
        spelt = (text.rpartition("/")[2] for text in facts.strings)
        paths = {*map(_file_key, filter(_FILE_NAME.fullmatch, spelt))}.union(
            *(each.paths for each in origins)
        )
        jobs = frozenset().union(*(each.jobs for each in origins))
        return _Origin(jobs, frozenset(sorted(paths)[:_MOST_PATHS]))

    # Asking

    def is_built_on(self, entry: Entry) -> bool:
        """Tell whether an earlier kernel's job, which is unfinished or unseen, descends from this one."""
        if self.is_own(entry) or entry.job in self.taken:
            return False
        earlier = [each for each in self.journal.entries() if each.job and not self.is_own(each)]
        if self._ancestors[0] != len(earlier):
            self._ancestors = len(earlier), _ancestors_of_open_jobs(self.journal, earlier)
        return entry.job in self._ancestors[1]


def _file_key(name: str) -> str:
    """Return what stands for a file's name in the journal. A text that looks like one may be a secret."""
    return digest(name.encode(errors="replace"))[:6]


def _definitions_in(facts: CellFacts) -> dict[str, ast.stmt]:
    """Return the names that a cell binds once, by an import, a definition or a constant, with that."""
    found: dict[str, ast.stmt] = {}
    for node in getattr(facts.tree, "body", ()):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found |= {alias.asname or alias.name.partition(".")[0]: node for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            found |= {each.id: node for each in node.targets if isinstance(each, ast.Name)}
    bindings = collections.Counter(site.name for site, _ in facts.sites if isinstance(site, Binding))
    return {name: node for name, node in found.items() if bindings[name] == 1 or name in facts.imports}


def _is_definition(value: Any) -> bool:
    return type(value) is types.FunctionType or issubclass(type(value), type)


def _address(value: Any, paths: Iterable[tuple[str, ...]]) -> list[str]:
    """Return how to import a value: its module, its name there, and the submodules on these `paths`."""
    name = vars(value).get("__name__") if issubclass(type(value), types.ModuleType) else ""
    if name and sys.modules.get(name) is value:
        below = {".".join((name, *path[:end])) for path in paths for end in range(1, len(path) + 1)}
        return [name, "", *sorted(below & sys.modules.keys())]
    if not (type(value) is types.BuiltinFunctionType or (_is_definition(value) and not code.by_value(value))):
        return []
    home, own = str(value.__module__), value.__name__
    return [home, own] if getattr(sys.modules.get(home), "__dict__", {}).get(own) is value else []


# Descent


def _ancestors_of_open_jobs(own: Journal, entries: Sequence[Entry]) -> set[str]:
    """Return the jobs that an unfinished or unseen job descends from, through variables or files."""
    folder_of, positions = own.store.folder, {each.job: at for at, each in enumerate(entries)}
    latest = journal.latest(entries)
    waiting = [each for each in latest if _is_open(folder_of(each.job))]
    written = {each.job: files_of(folder_of(each.job))[1] for each in latest} if waiting else {}
    found: set[str] = set()
    for entry in waiting:  # grows as it goes
        read = files_of(folder_of(entry.job))[0]
        writers = (
            job
            for job, paths in written.items()
            if positions[job] < positions[entry.job]
            and any(path in read or _file_key(os.path.basename(path)) in entry.paths for path in paths)
        )
        new = {*entry.parents, *writers}.intersection(positions) - found
        found |= new
        waiting += (entries[positions[job]] for job in new)
    return found


def _is_open(folder: JobFolder) -> bool:
    """Tell whether a job is unfinished, or has a result that nobody has seen."""
    if folder.delivered or not folder.exists():
        return False
    return not (outcome := folder.outcome()) or bool(outcome.result or folder.record.group)


def files_of(folder: JobFolder) -> tuple[set[str], set[str]]:
    """Return the paths that a job is known to have used, and those that it has written."""
    with contextlib.suppress(NbexecError, OSError):
        if trace := traces.of(folder):
            return {*trace.read, *trace.looked_for, *trace.listed} - {*trace.appended}, {*trace.written}
    return set(), set()
