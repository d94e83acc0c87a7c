"""A job's exception: as text for cards and logs, and as an exception again for the caller."""

from __future__ import annotations

import builtins
import contextlib
import linecache
import os
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, TracebackType
from typing import Any

from nbexec import boot
from nbexec.errors import JobFailed
from nbexec.serialization.kinds import FAULTS

_SHELL = tuple(os.path.join("IPython", "core", name) for name in ("interactiveshell.py", "async_helpers.py"))
_LONGEST_TEXT = 100_000
_DEEPEST_CAUSE = 10


class RemoteTraceback(Exception):
    """The traceback that an exception had in its job. It stands at the end of the chain of causes."""


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            yield each
            members = each.exceptions if type(each).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
            pending += [e for e in (each.__cause__, each.__context__, *members) if e is not None]


def users_frames(tb: TracebackType | None) -> TracebackType | None:
    """A traceback without our frames, nor those of the shell and the importer that we run code with."""
    kept: list[TracebackType] = []
    while tb:
        file = tb.tb_frame.f_code.co_filename
        if not file.startswith((boot.FOLDER, "<frozen importlib")) and (kept or not file.endswith(_SHELL)):
            kept.append(tb)
        tb = tb.tb_next
    for entry in reversed(kept):
        tb = TracebackType(tb, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return tb


def tidy(error: BaseException) -> None:
    """Drop our frames, and say of a missing package what the kernel has. Doing it twice changes nothing."""
    from nbexec.job_context.context import why_missing

    for each in _chain(error):
        BaseException.with_traceback(each, users_frames(each.__traceback__))
        if isinstance(each, ModuleNotFoundError) and each.name and isinstance(each.msg, str):
            why = why_missing(each.name)
            if why not in each.msg:
                each.msg = f"{each.msg}. {why}"
                each.args = (each.msg,)


def _message(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"the job called sys.exit({'' if error.code is None else repr(error.code)})"
    try:
        return str(error)
    except FAULTS:
        return "<the exception's str() failed>"


def _bounded(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def describe(error: BaseException) -> dict[str, str]:
    tidy(error)
    return {
        "type": type(error).__name__,
        "message": _bounded(_message(error)),
        "traceback": _bounded("".join(traceback.format_exception(error))),
    }


def exit_code(error: BaseException) -> int:
    """What a script that ended with this exception would exit with."""
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        return int(error.code or 0)
    return 1


def sources_of(filenames: Iterable[str]) -> dict[str, str]:
    """The text of those files that exist only in this process, as notebook cells do."""
    entries = {name: linecache.cache.get(name) for name in filenames}
    return {name: "".join(e[2]) for name, e in entries.items() if e and len(e) == 4 and e[1] is None}  # type: ignore[misc]


def install_sources(sources: dict[str, str]) -> None:
    """Let tracebacks and `inspect` find what `sources_of` gave."""
    for name, text in sources.items():
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)


def pack(error: BaseException, dumps: Callable[[Any], bytes]) -> bytes:
    """Never fails: what cannot be pickled is left out, down to the exception itself."""
    tidy(error)
    links: list[dict[str, Any]] = []
    each: BaseException | None = error
    while each is not None and len(links) < _DEEPEST_CAUSE:
        kind = type(each)
        links.append(
            {
                "forms": _forms(each, dumps),
                "name": kind.__name__,
                "module": kind.__module__,
                "base": next(c.__name__ for c in kind.__mro__ if c.__module__ == "builtins"),
                "message": _message(each),
            }
        )
        each = each.__cause__
    return pickle.dumps(links, 4)


class _AsItself:
    """Pickles an exception in its own way. Importing Dask registers another, which loses some of its text."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> Any:
        return self.error.__reduce__()


def _forms(error: BaseException, dumps: Callable[[Any], bytes]) -> list[bytes]:
    """Pickles to try in turn. Plain pickling calls `__init__` with `args`, which few classes expect."""

    def attempt(value: Any) -> bytes | None:
        try:
            return dumps(value)
        except FAULTS:
            return None

    kind = type(error)
    whole = attempt(_AsItself(error) if kind.__module__ == "builtins" else error)
    if whole and kind.__module__ == "builtins":
        return [whole]
    state = dict(vars(error))
    for slot in (
        s for c in kind.__mro__ for s, v in vars(c).items() if type(v).__name__ == "member_descriptor"
    ):
        if not slot.startswith("__") and getattr(error, slot, None) is not None:
            state[slot] = getattr(error, slot)
    parts = attempt((kind, error.args, state))
    if parts is None:
        args = tuple(arg if attempt(arg) else repr(arg) for arg in error.args)
        parts = attempt((kind, args, {key: value for key, value in state.items() if attempt(value)}))
    custom = any(isinstance(getattr(kind, name), FunctionType) for name in ("__reduce__", "__reduce_ex__"))
    return [form for form in ((whole, parts) if custom else (parts, whole)) if form]


def rebuild(data: bytes | None, loads: Callable[[bytes], Any], error: dict[str, str]) -> BaseException:
    """The exception in its own type if that loads here, else a stand-in with its name and text."""
    blank = {"forms": [], "name": error["type"], "module": "builtins", "base": error["type"]}
    links = pickle.loads(data) if data else [{**blank, "message": error["message"]}]
    cause: BaseException = RemoteTraceback("\n" + error["traceback"].rstrip())
    for link in reversed(links):
        rebuilt = _load(link, loads) or _stand_in(link)
        if link is links[0] and isinstance(rebuilt, SystemExit | KeyboardInterrupt):
            # Raised as they are, these would end the caller too.
            rebuilt = JobFailed(f"{link['name']}: {link['message'] or 'the job was interrupted'}")
        object.__setattr__(rebuilt, "__cause__", cause)  # a frozen dataclass refuses plain assignment
        cause = rebuilt
    return cause


def _load(link: dict[str, Any], loads: Callable[[bytes], Any]) -> BaseException | None:
    from nbexec.serialization.instances import rebuild_exception

    loaded = []
    for form in link["forms"]:
        with contextlib.suppress(*FAULTS):
            error = loads(form)
            if isinstance(error, tuple):
                kind, args, state = error
                error = rebuild_exception(kind, args)
                for key, value in state.items():
                    with contextlib.suppress(AttributeError):  # read-only, and set by __new__
                        object.__setattr__(error, key, value)
            if isinstance(error, BaseException):
                if _message(error) == link["message"]:
                    return error
                with contextlib.suppress(Exception):
                    str(error)
                    loaded.append(error)  # its text may hold an address, which differs here
    return loaded[0] if loaded else None


def _stand_in(link: dict[str, Any]) -> BaseException:
    members = {"__module__": link["module"], "__str__": lambda self: link["message"]}
    base = getattr(builtins, link["base"], None)
    if isinstance(base, type) and issubclass(base, Exception | SystemExit | KeyboardInterrupt):
        with contextlib.suppress(TypeError):  # it takes other arguments
            return type(link["name"], (base,), members)(link["message"])
    return type(link["name"], (Exception,), members)(link["message"])
