"""Runs an `%%everywhere` cell as a plain one, and records it for later jobs.

A cell that starts with `%%nowait` runs as a plain one too, at once, on the variables and files as they stand.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from nbexec.cells import cache_key
from nbexec.cells.analysis import syntax
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.planning import Plan
from nbexec.errors import SubmitError
from nbexec.job_context import everywhere, seeded, settings
from nbexec.job_context.everywhere import EverywhereCell, Ran
from nbexec.job_context.randomness import GENERATORS
from nbexec.job_context.tracking.tracker import tracker, when_imported
from nbexec.notebook.widgets import frontend
from nbexec.serialization import find_unpicklable, owned
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.kinds import Kind
from nbexec.store import current_store, digest

_FIRST_LINE = re.compile(r"\s*%%everywhere[ \t]*(#.*)?(\n|$)")
_NOWAIT = re.compile(r"\s*%%nowait[ \t]*(#.*)?(\r?\n|$)")
_MARK = "__nbexec_everywhere__"  # `%reset` takes it from the namespace
NOT_BOTH = "A cell cannot have both %%everywhere and %%submit. Leave one out."
_UNSET = object()


def is_one(source: str) -> bool:
    return bool(_FIRST_LINE.match(source))


def is_nowait(source: str) -> bool:
    return bool(_NOWAIT.match(source))


def strip_magic(lines: list[str]) -> list[str]:
    """Take off `%%everywhere` or `%%nowait`. The rest runs as any cell does, and keeps its line numbers."""
    if not (lines and (is_one(lines[0]) or is_nowait(lines[0]))):
        return lines
    return lines[1:] if "".join(lines[1:]).lstrip().startswith("%%") else ["\n", *lines[1:]]


def _is_version_of(earlier: Ran, cell_id: str | None, code: str, facts: CellFacts) -> bool:
    """Tell whether it is the same cell. Where there are no ids, that is one which sets the same variables."""
    if earlier.cell.code == code or cell_id:
        return earlier.cell.code == code or earlier.cell_id == cell_id
    variables = syntax.of_cell(earlier.cell.code).variables
    return bool(variables) and variables == facts.variables and variables.isdisjoint(facts.reads)


class EverywhereCells:
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def before_any_cell(self, cell_id: str | None, source: str) -> None:
        """Drop all cells after a reset, and the earlier version of this one if it has lost the magic."""
        if not everywhere.ran:
            return
        was_reset = _MARK not in self._shell.user_ns
        for each in list(everywhere.ran):
            if was_reset or (cell_id and cell_id == each.cell_id and not is_one(source)):
                everywhere.drop(each)

    def begin(self, cell_id: str | None, source: str) -> Recording:
        body = source[_FIRST_LINE.match(source).end() :]  # type: ignore[union-attr]
        if body.lstrip().startswith("%%submit"):
            raise SubmitError(NOT_BOTH)
        code = self._shell.transform_cell(source)
        older = [each for each in everywhere.ran if _is_version_of(each, cell_id, code, syntax.of_cell(body))]
        position = everywhere.ran.index(older[0]) if older else len(everywhere.ran)
        taken = {each.cell.name.rpartition(" ")[0] for each in everywhere.ran}
        names = (f"{owned.EVERYWHERE} {number}" for number in range(1, len(taken) + 2))
        name = older[0].cell.name.rpartition(" ")[0] if older else next(n for n in names if n not in taken)
        for each in older:
            everywhere.drop(each)
        self._shell.user_ns[_MARK] = self._shell.user_ns_hidden[_MARK] = True
        return Recording(
            self._shell.user_global_ns, body, code, f"{name} #{os.urandom(4).hex()}", position, cell_id
        )


class Recording:
    """Records one such cell. It takes the snapshot of its inputs at once. Call `finish` when it has run."""

    def __init__(
        self, namespace: dict[str, Any], body: str, code: str, name: str, position: int, cell_id: str | None
    ) -> None:
        self._namespace, self._before, self._facts = namespace, dict(namespace), syntax.of_cell(body)
        store = current_store()
        plan = Plan(NameTable(namespace), body, Limits(), None)
        try:
            sent, blobs = plan.snapshot(store.blobs, with_modules=True)
        except SubmitError as error:
            raise SubmitError(str(error).replace("Nothing was submitted.", "The cell did not run.")) from None
        for blob in blobs:
            store.clients.pin(blob)
        self._inputs, self.warnings = plan.cell.inputs, plan.state.warnings
        self._changed = {*plan.cell.claims(namespace).holders.values()} - plan.cell.claims(namespace).guesses
        later = {each.cell.name for each in everywhere.ran[position:]}
        places = (owned.places.get(id(value)) for value in self._inputs.values())
        self._position = len(everywhere.ran) if any(p and p.root.name in later for p in places) else position
        packed, _, bearing = settings.capture(plan.state.extent)
        drawn = {each: seeded.position(each) for each in plan.cell.outside.draws}
        key = (
            cache_key.fingerprint(sent, namespace, namespace).digest(),
            plan.state.fingerprint,
            bearing,
            drawn,
        )
        cell = EverywhereCell(
            name=name,
            code=code,
            packed=sent.packed,
            parcels=plan.state.parcels,
            settings=packed,
            generators=seeded.states(unseeded_too=True),
            folder=os.getcwd(),
            blobs=list(blobs),
            key=digest(ascii(key).encode()),
            needs=sorted({*syntax.of_definitions(body).reads, *plan.needed}),
            number=frontend.cell_number(),
            packages=sorted({*(plan.state.packages or ())}),
            uses_shell="get_ipython" in self._facts.words,
        )
        self._ran = Ran(cell, store.blobs, plan.state.changes, cell_id=cell_id)
        if not self._facts.words.isdisjoint(("environ", "getenv")):
            cell.variables = {name: os.environ[name] for name in os.environ.keys() & self._facts.strings}
        self._is_running = True
        for name in GENERATORS.keys() - cell.generators.keys():
            when_imported(GENERATORS[name].module, functools.partial(self._note_generator, name))
        self._watching = tracker.imports.absorbing(self._ran.made)
        self._watching.__enter__()

    def _note_generator(self, name: str, _module: Any) -> None:
        if self._is_running and (state := seeded.states(unseeded_too=True).get(name)):
            self._ran.cell.generators[name] = state

    def finish(self, *, succeeded: bool) -> None:
        self._is_running = False
        self._watching.__exit__(None, None, None)
        if not succeeded:
            tracker.imports.undo(self._ran.made)
            return
        namespace, cell = self._namespace, self._ran.cell
        bound = (n for n, v in namespace.items() if self._before.get(n, _UNSET) is not v and type(n) is str)
        made = {name for name in bound if name[:1] != "_" or name in self._facts.writes}
        # It may also have put what it made into one of its inputs.
        holders = {*self._changed, *find_unpicklable.failing(self._inputs, namespace)} & self._inputs.keys()
        cell.owns = sorted(made | holders)
        cell.makes_objects = any(adapter_of(type(namespace[name])).kind is not Kind.CONSTANT for name in made)
        everywhere.own(cell, namespace)
        everywhere.ran.insert(self._position, self._ran)
