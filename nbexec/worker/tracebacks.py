"""Turns a job's exception into text, for its card and its outcome."""

from __future__ import annotations

import errno
import os
import traceback
from collections.abc import Iterator
from types import TracebackType

from nbexec import boot
from nbexec.configuration import images
from nbexec.job_context import everywhere
from nbexec.job_context.context import why_locked, why_missing
from nbexec.serialization import cell_sources
from nbexec.serialization.exceptions import message_of
from nbexec.system import mounts
from nbexec.worker.stacks import SHELL

_LONGEST_TEXT = 100_000


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            yield each
            members = each.exceptions if type(each).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
            pending += [e for e in (each.__cause__, each.__context__, *members) if e is not None]


def users_frames(tb: TracebackType | None) -> TracebackType | None:
    """Drop our frames, and those of the shell and the importer that we run code with."""
    kept: list[TracebackType] = []
    while tb:
        file = tb.tb_frame.f_code.co_filename
        if not file.startswith((boot.FOLDER, "<frozen importlib")) and (kept or not file.endswith(SHELL)):
            kept.append(tb)
        tb = tb.tb_next
    for entry in reversed(kept):
        tb = TracebackType(tb, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return tb


def tidy(error: BaseException) -> None:
    """Drop our frames, and say of a missing package what the kernel has. Doing it twice changes nothing."""
    for each in _chain(error):
        BaseException.with_traceback(each, users_frames(each.__traceback__))
        if isinstance(each, ModuleNotFoundError) and each.name and isinstance(each.msg, str):
            why = why_missing(each.name)
            if why not in each.msg:
                each.msg = f"{each.msg}. {why}"
                each.args = (each.msg,)


def _bounded(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _why_hidden(error: BaseException) -> str:
    """Say so if a file error in a container is about a folder that is not mounted there."""
    is_about_a_path = isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.EROFS)
    if not (is_about_a_path and images.VARIABLE in os.environ):
        return ""
    path = str(getattr(error, "filename", ""))
    is_in_the_image = path.count("/") > 1 and path[0] == "/" and mounts.is_in_the_image(path)
    return images.not_mounted(path) if is_in_the_image else ""


def describe(error: BaseException) -> dict[str, str]:
    tidy(error)
    message, lines = message_of(error), traceback.format_exception(error)
    if why := why_locked(message) or _why_hidden(error):
        message, lines = f"{message}. {why}", [*lines, f"{why}\n"]
    return {
        "type": type(error).__name__,
        "message": _bounded(message),
        "traceback": _bounded(cell_sources.name_cells_in("".join(lines))),
    } | ({"interrupted": "yes"} if is_interrupt(error) else {})


def last_line_of(error: dict[str, str]) -> str:
    return ": ".join([error["type"], *error["message"].strip().splitlines()[-1:]])


def is_interrupt(error: BaseException) -> bool:
    """Tell whether an interrupt is behind the error."""
    # A library may answer an interrupt with `sys.exit`, as Lightning does, or with an error of its own.
    reason = error.__context__ if isinstance(error, SystemExit) else error.__cause__
    return isinstance(error, KeyboardInterrupt) or isinstance(reason, KeyboardInterrupt)


def name_everywhere_cell(error: BaseException, described: dict[str, str]) -> bool:
    if line := everywhere.line_of(error):
        described["message"] += f" (in an %%everywhere cell, {line}, which runs at the start of each job)"
    return bool(line)


def exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        return int(error.code or 0)
    return 1
