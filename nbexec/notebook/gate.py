"""Stands before every plain cell: merges what has arrived, and waits for what the cell needs.

It is an AST transformer because that is the one hook that can stop a cell cleanly. IPython drops a
transformer that raises anything but InputRejected.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import contextvars
import functools
import re
import threading
import time
import traceback
from typing import Any

from IPython.core.error import InputRejected

from nbexec.cells.analysis import outside_use, syntax
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.analysis.rules import effects_of
from nbexec.cells.kernel import outside_merge
from nbexec.cells.kernel.name_states import Failed
from nbexec.cells.kernel.plain_cell import PlainCell
from nbexec.client import submission
from nbexec.errors import NbexecError
from nbexec.job_context import context, randomness, seeded
from nbexec.job_context.state import hidden
from nbexec.job_context.tracking.tracker import tracker
from nbexec.notebook import everywhere, fetching, left_behind, waits
from nbexec.notebook.cell_files import CellFiles
from nbexec.notebook.session import Session, tell
from nbexec.notebook.set_order import SetOrders
from nbexec.notebook.widgets import frontend
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.exceptions import blame, blamed
from nbexec.serialization.kinds import quoted

_LAST_VALUE = re.compile(r"_\d*|Out")


def _rejection(error: BaseException) -> InputRejected:
    """Return the same error, under its own name, as one that stops the cell."""
    if isinstance(error, NbexecError):
        name = "NameError" if isinstance(error, NameError) else type(error).__name__
        bases: tuple[type, ...] = (type(error), InputRejected)
        text, lines = str(error), error._render_traceback_()
    else:
        name, bases = "KeyboardInterrupt", (InputRejected,)
        error = error if "_render_traceback_" in vars(error) else waits.stopped()
        text, lines = str(error), vars(error)["_render_traceback_"]()
    return blame(type(name, bases, {"_render_traceback_": lambda self: lines})(text), blamed(error))


class _RunningCell:
    def __init__(self, source: str) -> None:
        self.source = source
        self.checked = False
        self.facts: CellFacts | None = None  # of a plain cell
        self.guarded: PlainCell | None = None
        self.recording: everywhere.Recording | None = None
        self.files: CellFiles | None = None

    def finish(self, *, succeeded: bool) -> None:
        if self.files:
            self.files.stop()
        left_behind.stop_watching()
        if self.guarded:
            self.guarded.finish(succeeded=succeeded)
        if self.recording:
            self.recording.finish(succeeded=succeeded)


class CellGate(ast.NodeTransformer):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._cells: list[_RunningCell] = []
        self._request: Any = None
        self._last_submitted = -1  # that cell's number
        self._set_orders = SetOrders()
        self._everywhere = everywhere.EverywhereCells(session.shell)

    def before_cell(self, info: Any) -> None:
        if frontend.is_hidden():
            return
        session = self._session
        request = getattr(session.shell, "parent_header", None)
        if request is not self._request:  # an interrupt may have kept the last cell's end from us
            while self._cells:
                self._cells.pop().finish(succeeded=False)
            self._request = request
        self._cells.append(_RunningCell(info.raw_cell))
        session.depth = len(self._cells)
        if session.depth == 1:
            session.cell = getattr(info, "cell_id", None) or frontend.cell_id()
            session.run += 1
            session.attendance.cell_begins(request, is_headless=frontend.is_headless())
            self._everywhere.before_any_cell(session.cell, info.raw_cell)
            session.thread = threading.current_thread()
            session.loop = None
            with contextlib.suppress(RuntimeError):
                if hasattr(session.shell, "kernel") and not frontend.is_headless():
                    session.loop = asyncio.get_running_loop()

    def after_cell(self, result: Any) -> None:
        if frontend.is_hidden():
            return
        session, table = self._session, self._session.table
        if self._cells and (result is None or result.info.raw_cell.strip()):
            cell = self._cells.pop()
            cell.finish(succeeded=result is not None and result.success)
            if cell.facts:
                self._note_unseen_changes(cell.facts, is_everywhere=everywhere.is_one(cell.source))
                if result is not None and not result.error_before_exec:
                    session.memory.note_plain(cell.facts, is_everywhere=everywhere.is_one(cell.source))
            if result is not None and not result.success:
                session.last_error = id(result.error_before_exec or result.error_in_exec), time.time()
            error = getattr(result, "error_in_exec", None)
            if hint := fetching.explain_absence(table, error):
                tell(hint)
            if isinstance(error, FileNotFoundError) and table.pending and cell.guarded:
                tell(outside_merge.missing_file(each.title for each in table.pending[-5:]))
        session.depth, session.context = len(self._cells), contextvars.copy_context()
        session.attendance.cell_ends()
        table.makers.forget_rebound()
        session.collect_when_idle()
        context.note_imports()
        submission.warm_up()

    def _note_unseen_changes(self, facts: CellFacts, *, is_everywhere: bool) -> None:
        """Note what a plain cell has done that no comparison would show."""
        if facts.sets_attribute or any(map(hidden.MAY_SET.fullmatch, facts.called)):
            found = outside_use.read(facts, self._session.table.namespace, None)
            tracker.sent.assigned |= found.assigns
            hidden.note(found.hidden, is_everywhere=is_everywhere)
        if facts.called:
            seeded.note_code(facts.called)

    def visit(self, node: Any) -> Any:
        # Silent and hidden requests have no cell, and a magic's code was read with the cell that holds it.
        if not self._cells or frontend.is_hidden():
            return node
        if (cell := self._cells[-1]).checked:
            if cell.guarded and isinstance(node, ast.Module):
                cell.guarded.report_writes_in(node)
            return node
        cell.checked = True
        try:
            self._check(cell, node)
        except (NbexecError, KeyboardInterrupt) as error:
            raise _rejection(error) from None
        except Exception:
            text = f"Cannot tell whether this cell needs a job's result:\n{traceback.format_exc()}"
            raise _rejection(NbexecError(text)) from None
        finally:
            self._session.announce()
        return node

    def _check(self, cell: _RunningCell, tree: ast.Module) -> None:
        session, table = self._session, self._session.table
        session.collect()
        is_submitted = cell.source.lstrip().startswith("%%submit")
        session.is_plain_cell = not is_submitted
        facts = _of_submitted(tree) if is_submitted else syntax.of_tree(tree)
        if _reads_last_value(facts, session, self._last_submitted):
            tell("`_` and `Out` do not get the last value of a submitted cell. Give that value a name.")
        if is_submitted:
            self._last_submitted = session.shell.displayhook.prompt_count
        else:
            cell.facts, session.cell_reads = facts, facts.reads
            self._check_plain(cell, tree, facts)
        key = session.cell or cell.source
        for warning in self._set_orders.check(facts, key, table.namespace, is_job=is_submitted):
            tell(warning)

    def _check_plain(self, cell: _RunningCell, tree: ast.Module, facts: CellFacts) -> None:
        session, table = self._session, self._session.table
        if randomness.has_given_streams() and facts.called:
            randomness.reset_counter(outside_use.seeded_by(facts, table.namespace))
        if everywhere.is_nowait(cell.source):
            if re.match(r"%%(submit|everywhere)\b", cell.source.lstrip().partition("\n")[2].lstrip()):
                raise NbexecError("%%nowait goes on a plain cell. Leave it out, or the magic after it.")
            self._let_through(cell, tree)
            return
        if table.busy or any(isinstance(t, Failed) or n in facts.words for n, t in table.troubles.items()):
            self._guard(cell, tree)
        left_behind.bring_files(table, facts)
        if everywhere.is_one(cell.source):
            cell.recording = self._everywhere.begin(session.cell if session.depth == 1 else None, cell.source)
            for warning in cell.recording.warnings:
                tell(warning)
        if any("notices_copies" in effects_of(name) for name in facts.called):
            for name in sorted(table.namespace.keys() & facts.words):
                value = table.namespace[name]
                if caveat := adapter_of(type(value)).caveat(value, facts.called, is_sent=False):
                    tell(f"`{name}` {caveat}.")
        if session.unseen:
            session.first_use(facts.words)

    def _guard(self, cell: _RunningCell, tree: ast.Module) -> None:
        session = self._session
        plain = PlainCell(session.table, tree)
        left_there = functools.partial(fetching.only_for_calls, session.table, plain.usage)
        reach = waits.for_reach(session, plain.reach, skip=lambda name: name in left_there())
        waits.check_reads(session, plain.usage.needed - left_there(), reach.names)
        if session.table.pending and plain.usage.invisible:
            tell(
                f"Names reached through {min(plain.usage.invisible)} are not seen, so this cell did not wait "
                "for them. If it needs a job's variables, run `%jobs wait` first."
            )
        elif plain.usage.invisible and (remote := session.table.remote().keys() - reach.names):
            tell(
                f"Names reached through {min(plain.usage.invisible)} are not seen, so this cell did not "
                f"fetch {quoted(sorted(remote)[:5])}, which a resident or the store has. Name what it needs."
            )
        cell.guarded = plain
        plain.begin(_title(cell.source), reach)
        has_wait = any(each.line.startswith("wait") for each in plain.usage.magics.get("jobs", ()))
        if not has_wait:  # else it may use a file after that
            self._observe(cell, plain, reach.outside.reads)  # type: ignore[attr-defined]

    def _let_through(self, cell: _RunningCell, tree: ast.Module) -> None:
        """Let a `%%nowait` cell read what there is. What it writes still wins over a pending job's writes."""
        table = self._session.table
        cell.guarded = plain = PlainCell(table, tree)
        plain.begin(_title(cell.source), table.reach())
        self._observe(cell, plain, None)

    def _observe(self, cell: _RunningCell, plain: PlainCell, named: set[str] | None) -> None:
        table = self._session.table
        if plain.usage.calls and self._session.depth == 1 and any(e.may_use_files for e in table.pending):
            cell.files = CellFiles(table, _title(cell.source), named)


def _of_submitted(tree: ast.Module) -> CellFacts:
    """Return the facts of the code under `%%submit`. The magic says so if that cannot be read."""
    with contextlib.suppress(KeyError, SyntaxError, ValueError, RecursionError):
        return syntax.of_cell(syntax.of_tree(tree).magics["submit"][0].body)
    return CellFacts()


def _reads_last_value(facts: CellFacts, session: Session, submitted: int) -> bool:
    """Tell whether it reads `_` or the like, and no cell has had a value since the one that was submitted."""
    if not any(map(_LAST_VALUE.fullmatch, facts.words)):
        return False
    if submitted <= max(session.shell.user_ns.get("_oh", ()), default=-1):
        return False
    table, of_shell = session.table, session.shell.user_ns_hidden
    names = (name for name in facts.needed if _LAST_VALUE.fullmatch(name) and not table.is_unsettled(name))
    return any(table.namespace.get(name) is of_shell.get(name) for name in names)  # else it is a variable


def _title(source: str) -> str:
    line = source.strip().splitlines()[0]
    return f"the cell In[{frontend.cell_number()}] `{line if len(line) <= 40 else line[:37] + '...'}`"
