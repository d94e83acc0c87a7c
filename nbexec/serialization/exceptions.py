"""A job's exception as bytes, and as an exception again for the caller."""

from __future__ import annotations

import builtins
import contextlib
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from nbexec.errors import JobFailed
from nbexec.serialization.instances import rebuild_exception
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.namespace import main_namespace
from nbexec.store import Blobs, JobFolder, open_store

PackedError = tuple[bytes | None, dict[str, str]]  # from `pack`; and its type, message and traceback as text
_DEEPEST_CAUSE = 10
_JOB = "_nbexec_job"
E = TypeVar("E", bound=BaseException)


class RemoteTraceback(Exception):
    """The traceback that an exception had in its job. It stands at the end of the chain of causes."""


def blame(error: E, folder: JobFolder | None) -> E:
    """Note the job that an error came from, for `%debug`. An exception's own attributes stay as they are."""
    if folder:
        vars(_last_cause(error))[_JOB] = folder.store.root, folder.id
    return error


def blamed(error: BaseException) -> JobFolder | None:
    found = vars(_last_cause(error)).get(_JOB)
    return open_store(found[0]).folder(found[1]) if found else None


def _last_cause(error: BaseException) -> BaseException:
    for _ in range(2 * _DEEPEST_CAUSE):
        error = error if error.__cause__ is None else error.__cause__
    return error


def message_of(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"the job called sys.exit({'' if error.code is None else repr(error.code)})"
    try:
        return str(error)
    except FAULTS:
        return "<the exception's str() failed>"


def pack(error: BaseException, dumps: Callable[[Any], bytes]) -> bytes:
    """Pickle an exception and its causes, leaving out what cannot be pickled. This never fails."""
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
                "message": message_of(each),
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
    """Return pickles to try in turn. A plain one calls `__init__` with `args`, which few classes expect."""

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
    forms = (whole, parts) if custom else (parts, whole)
    return [form for form in forms if form]


def rebuild(data: bytes | None, loads: Callable[[bytes], Any], error: dict[str, str]) -> BaseException:
    """Return the exception in its own type if that loads here, else a stand-in with its name and text."""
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


def load_error(packed: PackedError, blobs: Blobs) -> BaseException:
    return rebuild(
        packed[0], lambda data: Loader(blobs, main_namespace()).load(pickle.loads(data)), packed[1]
    )


def _load(link: dict[str, Any], loads: Callable[[bytes], Any]) -> BaseException | None:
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
                if message_of(error) == link["message"]:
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
