"""Sets up where a job's code runs: an IPython shell for a cell, and next to nothing for a function.

IPython is imported only when a shell is asked for.
"""

from __future__ import annotations

import builtins
import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from nbexec.job_context.tracking.tracker import when_imported
from nbexec.libraries.matplotlib import use_job_backend
from nbexec.worker import tqdm_capture, watch

if TYPE_CHECKING:
    from nbexec.worker.attempt import Attempt
    from nbexec.worker.interactive import JobShell


_attempt: Attempt | None = None


@functools.cache
def _shell() -> JobShell:
    with watch.looking_aside():
        from nbexec.worker.interactive import JobShell

        return JobShell.dormant()


@functools.cache
def warm() -> None:
    """Make the shell in the fork server, and leave no sign of it for jobs that are functions."""
    _shell().rehearse()


def job_shell(attempt: Attempt) -> JobShell:
    """Make the shell the process's own: `get_ipython()` gives it, and its namespace is `__main__`."""
    capture_function_output(attempt)
    _shell().activate(emit, as_main=True)
    return _shell()


def lend_shell() -> None:
    """Let a function's job run magics, in the namespace that it has."""
    if not _shell().active:
        _shell().activate(emit, as_main=False)
        _shell().user_module, _shell().user_ns = sys.modules["__main__"], vars(sys.modules["__main__"])


def emit(event: dict[str, Any]) -> None:
    if _attempt is not None:
        _attempt.emit(event)


def capture_function_output(attempt: Attempt) -> None:
    """Send bars, figures and `display` to the job's card, make `input()` fail, and `breakpoint()` pause."""
    global _attempt
    first, _attempt = _attempt is None, attempt
    if not first:
        return
    builtins.input = _no_input
    when_imported("getpass", lambda module: setattr(module, "getpass", _no_input))
    sys.breakpointhook = _breakpoint
    when_imported("pdb", lambda module: setattr(module, "set_trace", _set_trace))
    when_imported("IPython.core.debugger", lambda module: setattr(module, "set_trace", _set_trace))
    vars(builtins).setdefault("display", _display)
    tqdm_capture.install()
    chosen = os.environ.get("MPLBACKEND", "")
    if not chosen or any(word in chosen for word in ("inline", "ipympl", "widget", "nbagg")):
        os.environ["MPLBACKEND"] = "agg"  # subprocesses have no notebook to draw in
        when_imported("matplotlib", use_job_backend)


def _no_input(prompt: object = "", stream: object = None) -> str:
    asked = f" ({str(prompt).strip()!r})" if prompt else ""
    raise EOFError(
        f"The job asked for input(){asked}, but a job has no keyboard. "
        "Ask in a plain cell first, and use the variable here."
    )


def _breakpoint(*_: Any, **__: Any) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        _set_trace(sys._getframe(1))


def _set_trace(frame: Any = None, **_: Any) -> None:
    from nbexec.worker import breakpoints

    assert _attempt
    breakpoints.pause(_attempt, frame or sys._getframe(1))


def _display(*objects: Any, **options: Any) -> Any:
    """Notebook functions use `display` without importing it."""
    _shell().activate(emit, as_main=False)
    from IPython.display import display

    return display(*objects, **options)
