"""Stands before every plain cell: merges what has arrived, and waits for what the cell needs.

It is an AST transformer because that is the one hook that can stop a cell cleanly. IPython drops a
transformer that raises anything but InputRejected.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import threading
import traceback
from typing import Any

from IPython.core.error import InputRejected

from nbexec.cells.analysis import ipython_syntax, seeding, syntax
from nbexec.cells.analysis.usage import Usage
from nbexec.client import submission
from nbexec.errors import NbexecError
from nbexec.job_context import context, randomness
from nbexec.notebook import present, waits
from nbexec.notebook.session import Session, tell


def _rejection(error: BaseException) -> InputRejected:
    """The same error, under its own name, as one that stops the cell."""
    if isinstance(error, NbexecError):
        name = "NameError" if isinstance(error, NameError) else type(error).__name__
        bases: tuple[type, ...] = (type(error), InputRejected)
        text, lines = str(error), error._render_traceback_()
    else:
        name, bases, error = "KeyboardInterrupt", (InputRejected,), waits.stopped()
        text, lines = str(error), vars(error)["_render_traceback_"]()
    return type(name, bases, {"_render_traceback_": lambda self: lines})(text)


class _Running:
    """What the gate knows of a cell from its start to its end."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.checked = False
        self.sure: set[str] = set()
        self.seeding: dict[str, ast.Call] = {}


class CellGate(ast.NodeTransformer):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._cells: list[_Running] = []
        self._request: Any = None

    def before_cell(self, info: Any) -> None:
        session = self._session
        request = getattr(session.shell, "parent_header", None)
        if request is not self._request:  # an interrupt may have kept the last cell's end from us
            self._request, self._cells = request, []
            session.name_table.put_back()
        self._cells.append(_Running(info.raw_cell))
        session.depth = len(self._cells)
        if session.depth == 1:
            session.cell = getattr(info, "cell_id", None) or self._colab_cell()
            session.run += 1
            session.thread = threading.current_thread()
            session.loop = None
            with contextlib.suppress(RuntimeError):
                if hasattr(session.shell, "kernel") and not present.is_headless():
                    session.loop = asyncio.get_running_loop()

    def _colab_cell(self) -> str | None:
        return ((self._request or {}).get("metadata") or {}).get("colab", {}).get("cell_id")

    def after_cell(self, result: Any) -> None:
        session, name_table = self._session, self._session.name_table
        if self._cells and (result is None or result.info.raw_cell.strip()):
            cell = self._cells.pop()
            name_table.put_back()
            if cell.sure and result is not None and result.success:
                name_table.wrote(cell.sure)
            for generator, call in cell.seeding.items():
                session.seeds[generator] = seeding.describe(call, name_table.namespace)
            error = getattr(result, "error_in_exec", None)
            if type(error) is NameError and error.name in name_table.missing:
                tell(name_table.missing[str(error.name)])
        session.depth = len(self._cells)
        session.collect_when_idle()
        context.note_imports()
        submission.warm_up()

    def visit(self, node: Any) -> Any:
        # Silent requests have no cell, and a magic's own code was read with the cell that holds it.
        if not self._cells or self._cells[-1].checked:
            return node
        cell = self._cells[-1]
        cell.checked = True
        try:
            self._check(cell, node)
        except (NbexecError, KeyboardInterrupt) as error:
            raise _rejection(error) from None
        except Exception:
            stop = NbexecError(
                f"Cannot tell whether this cell needs a job's result:\n{traceback.format_exc()}"
            )
            raise _rejection(stop) from None
        finally:
            self._session.announce()
        return node

    def _check(self, cell: _Running, tree: ast.Module) -> None:
        session, name_table = self._session, self._session.name_table
        session.collect()
        if cell.source.lstrip().startswith("%%submit"):
            return
        if seeding.may_seed(cell.source, name_table.namespace):
            cell.seeding = seeding.seeded_by(tree, name_table.namespace)
            randomness.reset_counter(cell.seeding)
            cell.seeding |= seeding.calls_that_seed(tree, name_table.namespace)
        if (
            name_table.busy
            or name_table.unset
            or (name_table.missing and any(n in cell.source for n in name_table.missing))
        ):
            self._guard(cell, tree)
        if session.unseen:
            session.first_use(set(ipython_syntax.WORD.findall(cell.source)))

    def _guard(self, cell: _Running, tree: ast.Module) -> None:
        session, name_table = self._session, self._session.name_table
        name_table.notice_writes()
        try:
            usage = syntax.of_tree(tree)
        except RecursionError:  # too deep to follow, so every word may be a name that it reads
            usage = Usage(dict.fromkeys(ipython_syntax.WORD.findall(cell.source), 0))
        reach = waits.for_names(session, [*usage.reads, *usage.deletes])
        waits.check_reads(session, usage.needed, reach.names)
        if name_table.pending:
            name_table.note_use(f"the cell In[{_number(session.shell)}] `{_first_line(cell.source)}`", reach)
            if usage.invisible:
                tell(
                    f"Names reached through {min(usage.invisible)} are not seen, so this cell did not wait "
                    "for them. If it needs a job's variables, run `%jobs wait` first."
                )
        for name in name_table.missing.keys() & usage.deletes:
            name_table.namespace.setdefault(name, None)  # so that deleting it works as it would have
        contested = (usage.writes | reach.writes) & {*name_table.everything.names, *name_table.unset}
        name_table.watch(usage.writes if name_table.pending else ())
        if not usage.invisible:
            name_table.set_aside(contested - reach.names)
        cell.sure = usage.sure


def _number(shell: Any) -> int:
    history = shell.history_manager
    return len(history.input_hist_raw) - 1 if history else shell.execution_count


def _first_line(source: str) -> str:
    line = source.strip().splitlines()[0]
    return line if len(line) <= 40 else f"{line[:37]}..."
