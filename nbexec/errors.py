"""Defines the errors that nbexec raises, and how it warns."""

from __future__ import annotations

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class NbexecError(Exception):
    """Every error of nbexec derives from this one."""

    def _render_traceback_(self) -> list[str]:
        # IPython prints this instead of frames, which would only be ours.
        name = next(c.__name__ for c in type(self).__mro__ if c in _PUBLIC)
        return [f"\x1b[31m{name}\x1b[0m: {self}"]


class SubmitError(NbexecError):
    """Nothing was queued."""


class JobFailed(NbexecError):
    """The job died with no exception of its own, or a cell needs a failed job's variable."""


class JobTimeout(JobFailed):
    """The job ran into its time limit."""


class JobLost(JobFailed):
    """The job vanished and left no outcome."""


class OptionError(SubmitError, ValueError):
    """An option or a configuration key is wrong."""


class StoreError(SubmitError):
    """The store, or a job in it, cannot be used."""


class UnknownJob(NbexecError, LookupError):
    """No job, or more than one, answers to a name."""


_PUBLIC = (NbexecError, SubmitError, JobFailed, JobTimeout, JobLost)


def suggest(word: str, choices: Iterable[str], count: int = 1, cutoff: float = 0.5) -> str:
    """Offer the nearest choices in a sentence that starts with a space, or return "" if none is near."""
    near = difflib.get_close_matches(word, sorted(set(choices)), n=count, cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def warn(text: str) -> None:
    """Say it in one line under a cell, once. A script gets a warning that points at the user's own line."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("nbexec.", "IPython.", "runpy")):
        frame = frame.f_back
    file, line, names = (frame.f_code.co_filename, frame.f_lineno, frame.f_globals) if frame else ("", 0, {})
    registry = names.setdefault("__warningregistry__", {})  # IPython empties it before each cell
    in_shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not (in_shell or file.startswith("<cell ")):
        warnings.warn_explicit(text, UserWarning, file or "nbexec", line, names.get("__name__", ""), registry)
    elif text not in registry:
        registry[text] = True
        print(f"nbexec: {text}", file=sys.stderr, flush=True)
