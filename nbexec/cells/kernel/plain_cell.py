"""What a plain cell must wait for, and how the table of names learns what it wrote.

A later write wins over a pending job's. Comparing identities finds most writes, but not `x = 1` where `x`
was 1 already. So a statement that binds a claimed name is followed by one that reports it. Where none can be
added, as in a function with `global x`, the cell waits for the job.
"""

from __future__ import annotations

import ast
import builtins
from typing import Any

from nbexec.cells.analysis import ipython_syntax, outside_use, syntax
from nbexec.cells.analysis.footprint import Footprint
from nbexec.cells.kernel.name_states import Lost, Pending, Remote
from nbexec.cells.kernel.name_table import NameTable
from nbexec.objects.reach import Reach

_REPORTS = "__nbexec_written__"  # among the builtins, so that the notebook's namespace stays as it is
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)  # these always bind a new object
_PLACEHOLDER = object()
_LONGEST_TEXT = 10_000


class PlainCell:
    """Wait until nothing blocks `reach()`. Then call `begin`, run the tree, and call `finish`."""

    def __init__(self, table: NameTable, tree: ast.Module) -> None:
        self._table, self._tree = table, tree
        table.notice_writes()
        self.usage = syntax.of_tree(tree)
        self._contested: set[str] = set()
        self._may_act = table.busy and not self.usage.is_inert
        self._outside = Footprint()
        self._resets = not {"reset", "reset_selective"}.isdisjoint(self.usage.magics)
        self._placeholders: list[str] = []

    def reach(self) -> Reach:
        table, usage = self._table, self.usage
        reach, unsettled = table.reach(), set(table.coming(usage.reads))
        entries = (
            usage.entries(table.namespace, unsettled) if table.all_claims.objects and not table.holds else {}
        )
        reach.add_names(usage.reads, entries)
        if usage.invisible:
            self._add_what_it_may_find(reach)
        reach.wanted = table.remote_in(reach)  # a value that is only deleted need not be brought
        reach.add_names(usage.deletes)
        if self._may_act:
            reach.outside = self._outside = outside_use.read(
                usage, table.namespace, reach, {n: [] for n in unsettled}
            )
        unreported = (usage.indirect | reach.writes) - usage.sure
        bound = unreported & table.all_claims.names & table.namespace.keys()
        reach.names |= {name for name in bound if isinstance(table.state(name), Pending)}
        if self._resets:  # or a job's variables would arrive after it
            reach.names |= {
                name for each in table.pending for name in each.claims(table.namespace).names
            } & table.coming().keys()
        return reach

    def _add_what_it_may_find(self, reach: Reach) -> None:
        """Add, for `eval` and the like, the names that its texts spell, and the stale objects of the store.

        Any other name that is elsewhere raises an error, but a stale object would pass for the right one.
        """
        table = self._table
        values = map(table.namespace.get, reach.names)
        texts = " ".join(each[:_LONGEST_TEXT] for each in values if type(each) is str)
        reach.add_names(self.usage.words.union(ipython_syntax.WORD.findall(texts)) & table.remote().keys())
        tokens = {id(part.token) for part in table.parts}
        reach.add(
            each for part in table.parts if not part.host for each in part.stale if id(each) not in tokens
        )

    def begin(self, title: str, reach: Reach) -> None:
        table, usage = self._table, self.usage
        table.note_use(title, reach)
        for name in usage.deletes.union(table.remote()) if self._resets else usage.deletes:
            if isinstance(table.state(name), Lost | Remote):  # so that deleting it works as it would have
                table.namespace.setdefault(name, _PLACEHOLDER)
                self._placeholders.append(name)
        table.watch(usage.writes if table.pending else ())
        self._contested = {name for name in usage.writes if table.is_unsettled(name)}
        if self._contested:
            setattr(builtins, _REPORTS, table.reported_writes)
            last = self._tree.body[-1]  # it stays last, since IPython may show its value
            self._tree.body = self._reporting(self._tree.body)
            del self._tree.body[self._tree.body.index(last) + 1 :]

    def report_writes_in(self, tree: ast.Module) -> None:
        """Have the code that a magic is about to run report its writes too."""
        if self._contested and ast.dump(tree) in self.usage.timed:
            tree.body = self._reporting(tree.body)

    def finish(self, *, succeeded: bool) -> None:
        table = self._table
        for name in self._placeholders:
            if table.namespace.get(name) is _PLACEHOLDER:
                del table.namespace[name]
            else:
                table.record_writes([name])
        table.notice_writes()
        table.record_writes({*self.usage.sure, *self._outside.resets} if succeeded else ())

    def _reporting(self, block: list[Any]) -> list[ast.stmt]:
        statements = []
        for node in block:
            parts = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
            if not isinstance(node, _DEFINITIONS):
                for part in parts:
                    for field in {"body", "orelse", "finalbody"} & vars(part).keys():
                        setattr(part, field, self._reporting(getattr(part, field)))
            names = sorted(self._contested & _bound_by(node))
            reports = [_at(node, f"{_REPORTS}[{name!r}] = True") for name in names]
            statements.append(node)
            if hasattr(node, "body"):  # a loop or a `with`
                node.body[:0] = reports
            else:
                statements += reports
        return statements


def _bound_by(node: Any) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.AnnAssign) and node.value is None:
        return set()
    targets = [*getattr(node, "targets", ()), getattr(node, "target", None)]
    targets += [item.optional_vars for item in getattr(node, "items", ())]
    for target in targets:  # grows as it goes
        targets += [target.value] if isinstance(target, ast.Starred) else getattr(target, "elts", ())
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _at(place: ast.stmt, source: str) -> ast.stmt:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
