"""Tells listeners what Python code in this process does to files. Compiled code and children are not seen.

An audit hook cannot be removed, and is called for much besides files, so all listeners share one. Python has
no event for asking whether a file exists, or for reading the environment, so a job wraps those functions.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib
import itertools
import os
import re
import sys
import threading
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from nbexec import boot
from nbexec.observing.crowds import Crowds
from nbexec.observing.ledger import is_library, normalized
from nbexec.observing.uses import REPLACING, Use
from nbexec.system import private_names

#: It gets the use, the absolute path, and the patterns that a listing looks for.
Listener = Callable[[Use, str, Collection[str]], object]
_ALL = ("*",)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

#: Called before a subprocess starts, with the words of its command if it has any.
on_subprocess: Callable[[list[str]], object] | None = None
#: Where it is set, no listener hears of a read or a look in a crowded folder.
crowds: Crowds | None = None
variables_read: set[str] = set()
EVERY_VARIABLE = "="  # no variable has this name

_listeners: dict[str, Listener] = {}
_patterns: set[str] = set()  # each part of each pattern that the code has expanded
_is_hooked = False


class _Thread(threading.local):
    is_unseen = False


_thread = _Thread()


def listen(name: str, listener: Listener) -> None:
    """Add a listener, in place of any of that name. It is called before a use, which fails if it raises."""
    global _is_hooked
    if not _is_hooked:
        _is_hooked = True
        sys.addaudithook(_hook)
    _listeners[name] = listener


def stop(name: str) -> None:
    _listeners.pop(name, None)
    if not _listeners:
        _patterns.clear()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide from all listeners what this thread does meanwhile, which is nbexec's own doing."""
    was_unseen, _thread.is_unseen = _thread.is_unseen, True
    try:
        yield
    finally:
        _thread.is_unseen = was_unseen


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if event in _HANDLERS and _listeners and not _thread.is_unseen:
        is_read = event == "open" and args[1] and not args[2] & _WRITING and type(args[0]) is str
        if is_read and crowds and crowds.queues_read(args[0]):
            return
        _thread.is_unseen = True
        try:
            _HANDLERS[event](*args)
        finally:
            _thread.is_unseen = False


def _tell(use: Use, given: Any, folder: int | None = -1, patterns: Collection[str] = _ALL) -> None:
    """Tell the listeners of a use. `given` is the code's path, which may be relative to the fd `folder`."""
    try:
        path = given if type(given) is str else os.fsdecode(given)
        if path[:1] != "/":
            start = os.getcwd() if folder is None or folder < 0 else os.readlink(f"/proc/self/fd/{folder}")
            path = f"{start}/{path}"
        path = normalized(path)
    except (TypeError, ValueError, OSError):  # it is a descriptor, or the working folder is gone
        return
    if use is not Use.READ and use is not Use.LOOK:
        _hand_over()
    for listener in tuple(_listeners.values()):
        listener(use, path, patterns)


def _on_open(path: Any, mode: str | None, flags: int) -> None:
    # The event of `os.open` does not say which folder a name is in, so one that is not here is left out.
    if mode or flags & os.O_CREAT or isinstance(path, int) or os.path.lexists(path):
        _tell(use := Use.of_flags(flags), path)
        if use is Use.UPDATE and flags & os.O_CREAT and not os.path.exists(path):
            _tell(Use.CREATE, path)


def _on_listing(path: Any) -> None:
    """Tell of a listing with what it is for: an import wants no name, and a glob only some."""
    frame: FrameType | None = sys._getframe(1).f_back
    owners = set()
    while frame and (name := str(frame.f_globals.get("__name__")).partition(".")[0]) in _LISTERS:
        owners.add("walk" if frame.f_code.co_name in ("iterdir", "walk") else name)
        frame = frame.f_back
    patterns: Collection[str] = _ALL
    if owners - {"pathlib", "glob", "walk"}:
        patterns = ()
    elif owners and "walk" not in owners and _patterns:
        patterns = set(_patterns)
    if isinstance(path, int):
        _tell(Use.LIST, ".", path, patterns)
    else:
        _tell(Use.LIST, "." if path is None else path, patterns=patterns)


_LISTERS = {"glob", "pathlib", "importlib", "_frozen_importlib_external", "importlib_metadata", "pkgutil"}


def _on_glob(pattern: Any, *_: object) -> None:
    parts = os.fsdecode(pattern).rstrip("/").split("/")
    _patterns.update(parts, _ALL if parts[-1] == "**" else ())


def _on_rename(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    _tell(Use.MOVE, source, source_folder)
    _tell(Use.DISCARD, target, target_folder)


def _on_link(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    _tell(Use.READ, source, source_folder)
    _tell(Use.DISCARD, target, target_folder)


def _on_database(name: Any) -> None:
    path = os.fsdecode(name)
    if path.startswith("file:"):
        path = urllib.parse.unquote(urllib.parse.urlsplit(path).path)
    if path and path != ":memory:":
        for suffix in ("", "-wal", "-journal"):
            _tell(Use.UPDATE, path + suffix)


def _hand_over(*_: object) -> None:
    if crowds:
        crowds.hand_over()


def _on_command(*words: Any) -> None:
    _hand_over()
    if on_subprocess:
        flat = itertools.chain(*(word if isinstance(word, list | tuple) else [word] for word in words))
        with contextlib.suppress(FileNotFoundError):  # the working folder is gone
            on_subprocess([os.fsdecode(each) for each in flat if isinstance(each, str | bytes | os.PathLike)])


def paths_in(words: Iterable[str]) -> set[str]:
    """Return each path that the words of a command may name. One of them may be a line for a shell."""
    parts = {part for word in words for part in (word, *re.split(r"""[\s'"<>=|;&()]+""", word))}
    return {
        os.path.abspath(part)
        for part in parts
        if part[:1] not in "-" and "\0" not in part and len(part) < 1000
    }


_HANDLERS: dict[str, Callable[..., object]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "glob.glob": _on_glob,
    "pathlib.Path.glob": lambda folder, pattern: _on_glob(pattern),
    "pathlib.Path.rglob": lambda folder, pattern: _on_glob(f"**/{pattern}"),
    "os.rename": _on_rename,
    "os.link": _on_link,
    "os.symlink": lambda source, target, folder: _tell(Use.DISCARD, target, folder),
    "os.remove": lambda path, folder: _tell(Use.DISCARD, path, folder),
    "os.rmdir": lambda path, folder: _tell(Use.DISCARD, path, folder),
    "os.mkdir": lambda path, mode, folder: _tell(Use.MAKE, path, folder),
    "os.truncate": lambda path, length: _tell(Use.UPDATE, path),
    "os.chmod": lambda path, mode, folder: _tell(Use.UPDATE, path, folder),
    "os.chdir": _hand_over,
    "sqlite3.connect": _on_database,
    "ctypes.dlopen": lambda name: variables_read.add(EVERY_VARIABLE),
    "ctypes.dlsym": lambda library, name: variables_read.add(EVERY_VARIABLE),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.spawn"), _on_command),
    **dict.fromkeys(("os.fork", "os.forkpty", "pty.spawn"), _on_command),
}


# What has no event


@functools.cache
def wrap_looks() -> None:
    """Have it heard when code asks whether a file exists, or for its size."""
    importlib.import_module("pathlib")  # in Python 3.10 it would take the wrappers for methods
    for name in ("stat", "lstat", "access"):
        original = getattr(os, name)
        setattr(os, name, wrapper := _looking(original))
        for able in (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if original in able:
                able.add(wrapper)
    private_names.renew_pathlib_stat()


@functools.cache
def wrap_functions() -> None:
    """Have looks at files and reads of the environment heard. Only a job's process calls it."""
    wrap_looks()
    private_names.wrap_process_start(functools.partial(_hook, "os.fork", ()))
    environ: Any = type(os.environ)
    get, walk = environ.__getitem__, environ.__iter__

    def __getitem__(self: Any, name: Any) -> Any:
        if isinstance(name, str | bytes):
            _note_variable(os.fsdecode(name))
        return get(self, name)

    def __iter__(self: Any) -> Any:
        _note_variable(EVERY_VARIABLE)
        return walk(self)

    environ.__getitem__, environ.__iter__ = __getitem__, __iter__


def _looking(original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(path: Any, *args: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        if _listeners and not _thread.is_unseen:
            text = path if type(path) is str or not isinstance(path, os.PathLike) else os.fspath(path)
            if crowds and type(text) is str and "dir_fd" not in named and crowds.queues_look(text):
                return original(path, *args, **named)
            _thread.is_unseen = True
            try:
                _tell(Use.LOOK, path, named.get("dir_fd"))
            finally:
                _thread.is_unseen = False
        return original(path, *args, **named)

    functools.update_wrapper(wrapper, original)
    wrapper.__module__ = "os"  # where a pickle finds it
    return wrapper


def _note_variable(name: str) -> None:
    if _listeners and name not in variables_read and not _thread.is_unseen:
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
            frame = frame.f_back
        if not (frame and frame.f_code.co_filename.startswith(boot.FOLDER)):
            variables_read.add(name)


# From events to a ledger

# A library often looks at a path and then writes it in the same call, as pandas does before it writes
# Parquet. The user's code never learns the answer, so that look is no reason to run the job again once the
# file exists. And where one line asks again and again, as code does that waits for a file, its last answer
# counts.

Step = tuple[CodeType, int]  # one call in the user's code
_PASSED_ON_BY = ("nbexec", "genericpath", "posixpath", "pathlib", "glob")


class Book(Protocol):
    """A `Ledger`, or what stands for one that another process keeps."""

    def note(self, use: Use, path: str, patterns: Collection[str]) -> None: ...

    def forget_look(self, path: str) -> None: ...

    def excuse_look(self, path: str) -> None: ...

    def blame_look(self, path: str) -> None: ...


class Recorder:
    """A listener that passes uses on to a ledger, with what only the code's frames tell of a look."""

    def __init__(self, book: Book) -> None:
        self._book = book
        self._steps: dict[str, Step | None] = {}  # the one step that has looked at a path

    def __call__(self, use: Use, path: str, patterns: Collection[str]) -> None:
        if use is Use.LOOK:
            if not is_library(path.rpartition("/")[0]):
                self._look(path)
        elif path in self._steps and use in REPLACING:
            step = self._steps.pop(path)
            if step and step == caller()[0]:
                self._book.excuse_look(path)
        self._book.note(use, path, patterns)

    def _look(self, path: str) -> None:
        step, is_direct = caller()
        if path in self._steps and not _is_same_line(step, self._steps[path]):
            self._steps[path] = None
            self._book.blame_look(path)
            return
        if path in self._steps:
            self._book.forget_look(path)
        self._steps[path] = step
        if step and not is_direct and _drops_its_value(step):  # compiled code may be the one that writes
            self._book.excuse_look(path)


def caller() -> tuple[Step | None, bool]:
    """Return where the user's code stands in this thread, and whether it asks with no library in between."""
    frame: FrameType | None = sys._getframe(1)
    is_direct = True
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith("<frozen") and not is_library(file.rpartition("/")[0]):
            return (frame.f_code, frame.f_lasti), is_direct
        is_direct &= str(frame.f_globals.get("__name__")).partition(".")[0] in _PASSED_ON_BY
        frame = frame.f_back
    return None, False


def _is_same_line(one: Step | None, other: Step | None) -> bool:
    """Tell whether two steps are on one line, as the two copies of a `while`'s test are."""
    return bool(one and other and one[0] is other[0] and _line_of(one) == _line_of(other))


@functools.lru_cache(1024)
def _line_of(step: Step) -> int | None:
    return next((line for start, end, line in step[0].co_lines() if start <= step[1] < end), None)


@functools.lru_cache(1024)
def _drops_its_value(step: Step) -> bool:
    """Tell whether a call is a statement by itself. A cell's last one only shows its value."""
    following = next((each for each in dis.get_instructions(step[0]) if each.offset > step[1]), None)
    return bool(
        following and (following.opname == "POP_TOP" or "PRINT" in following.opname + following.argrepr)
    )
