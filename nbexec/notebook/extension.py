"""Adds the magics and the gate to a shell, and takes them out again."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

from nbexec.cells.analysis import footprint, outside_use, rules, syntax
from nbexec.cells.kernel.submissions import FunctionValue
from nbexec.client import questions
from nbexec.client.group import jobs_of
from nbexec.client.job import Job
from nbexec.client.submission import warm_up
from nbexec.errors import NbexecError
from nbexec.job_context import seeded
from nbexec.job_context.state import hidden
from nbexec.job_context.tracking.tracker import tracker
from nbexec.notebook import attaching, debugging, everywhere, fetching, magics, peeking, picking_up, present
from nbexec.notebook.gate import CellGate
from nbexec.notebook.session import Session, tell
from nbexec.notebook.widgets import frontend
from nbexec.store import current_store, notebooks

_LISTING = ("who", "whos", "who_ls")  # the magics that list variables
_loaded: dict[int, tuple[Session, CellGate]] = {}  # by the shell's id
_paused: dict[int, Session] = {}
_noted: list[Any] = []  # the shells that have had the extension


def load(shell: Any) -> None:
    if id(shell) in _loaded:
        return
    session = _paused.pop(id(shell), None) or Session(shell)
    gate = CellGate(session)
    _loaded[id(shell)] = session, gate
    session.cell = frontend.cell_id()  # the gate has missed this cell's start
    session.attendance.cell_begins(getattr(shell, "parent_header", None), is_headless=frontend.is_headless())
    shell.register_magics(magics.JobMagics(session))
    shell.register_magic_function(magics.misplaced, "line", "%submit")
    for magic in ("submit", "jobs", "everywhere", "nowait"):
        shell.magics_manager.lazy_magics.pop(magic, None)
    shell.input_transformers_cleanup.append(everywhere.strip_magic)
    shell.ast_transformers.insert(0, gate)
    shell.events.register("pre_run_cell", gate.before_cell)
    shell.events.register("post_run_cell", gate.after_cell)
    shell.Completer.custom_matchers.append(_complete)
    present.install(shell, functools.partial(attaching.attach, session), session)
    questions.find_aliases = functools.partial(peeking.aliases, session.table)
    shell.debugger = functools.partial(debugging.debugger, session, shell.debugger)
    shell.showtraceback = functools.partial(attaching.show_traceback, session, shell.showtraceback)
    line_magics = shell.magics_manager.magics["line"]
    for magic in _LISTING:
        usual = shell.find_line_magic(magic)
        line_magics[magic] = functools.wraps(usual)(
            functools.partial(fetching.list_too, session.table, usual)
        )
    try:
        if not notebooks.this_notebook().run:
            _greet(session)
    except NbexecError as error:
        tell(str(error))
    _note_earlier_cells(session)
    warm_up()
    rules.patterns()  # it loads the libraries' files, which the first job would otherwise wait for


def _greet(session: Session) -> None:
    """Say what earlier kernels have left."""
    line, offer = attaching.mention(current_store()), picking_up.offer(session)
    if line or offer:
        print(" ".join(filter(None, [line or "nbexec:", offer])))


def _note_earlier_cells(session: Session) -> None:
    """Note what the cells before the extension may have changed. Nothing has watched those."""
    shell, cells = session.shell, []
    for text in shell.user_ns.get("_ih", ()):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            cells.append(syntax.of_tree(ast.parse(text)))
    seeded.start(maybe_seeded=any("seed" in word for facts in cells for word in facts.words))
    if not _noted:
        for facts in cells:
            found = outside_use.read(facts, shell.user_global_ns, None)
            tracker.sent.suspects.update(map(footprint.shown, found.changes))
            hidden.note(found.hidden)
            session.memory.note_plain(facts, has_run=facts is not cells[-1])
    _noted.append(shell)


def unload(shell: Any) -> None:
    """Take the extension out. Jobs go on, and loading it again takes up those that are unfinished."""
    if id(shell) not in _loaded:
        return
    session, gate = _loaded.pop(id(shell))
    session.loop = None
    session.collect()
    is_over = all(job.done() for submission in session.table.pending for job in jobs_of(submission.target))
    if not is_over or session.table.parts or session.table.remote() or session.pairings.are_in_use:
        _paused[id(shell)] = session
    shell.input_transformers_cleanup.remove(everywhere.strip_magic)
    shell.ast_transformers.remove(gate)
    shell.events.unregister("pre_run_cell", gate.before_cell)
    shell.events.unregister("post_run_cell", gate.after_cell)
    shell.Completer.custom_matchers.remove(_complete)
    for magic in ("submit", "everywhere", "nowait"):
        shell.magics_manager.magics["cell"].pop(magic, None)
    for magic in ("jobs", "%submit"):
        shell.magics_manager.magics["line"].pop(magic, None)
    for method in ("debugger", "showtraceback"):
        with contextlib.suppress(AttributeError):  # another extension has put its own in front
            setattr(shell, method, getattr(shell, method).args[-1])
    line_magics = shell.magics_manager.magics["line"]
    line_magics |= {name: getattr(line_magics[name], "__wrapped__", line_magics[name]) for name in _LISTING}
    questions.find_aliases = None
    present.uninstall(shell)


def claim_result(job: Job, name: str, card: Any) -> None:
    """Have a function's value go to `name`. Until then, cells that need the name wait."""
    shell = frontend.shell()
    if id(shell) not in _loaded:
        shell.extension_manager.load_extension("nbexec")
    session, _ = _loaded[id(shell)]
    session.cards[job.id] = card
    session.take_on(FunctionValue(name), job)
    session.collect_when_idle()


@context_matcher(identifier="nbexec")
def _complete(context: CompletionContext) -> Any:
    choices = None
    if context.text_until_cursor.lstrip().startswith(("%%submit ", "%jobs ")):
        with contextlib.suppress(NbexecError, OSError):
            choices = magics.completions(context.text_until_cursor)
    if choices is None:
        return {"completions": []}
    word = re.split(r"\s", context.text_until_cursor)[-1]
    found = [SimpleCompletion(choice, type="param") for choice in choices if choice.startswith(word)]
    return {"completions": found, "matched_fragment": word, "suppress": True}
