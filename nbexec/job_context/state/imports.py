"""Takes each module's baseline as its import ends, and keeps what imports do apart from what the user does.

An import may also change older modules, as by filling a registry. A job's own import does the same, so that
becomes part of their baseline. To tell which changes those are, everything is compared before and after.

Say a cell sets `a.LIMIT = 5` and then imports `b`, which adds an entry to `a.REGISTRY`. Before the import,
`a` differs from its baseline by the limit, and after it by the entry too. So the entry is absorbed, and only
the limit goes to a job.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

from nbexec.job_context import on_import
from nbexec.job_context.modules import origins
from nbexec.job_context.state import baseline, constants, differences, first_use
from nbexec.job_context.state.baseline import package_of
from nbexec.job_context.state.differences import Difference
from nbexec.serialization import owned
from nbexec.serialization.owned import Origin, Root
from nbexec.system import private_names

# What these keep belongs to the process, or is one of the settings.
_OF_THE_PROCESS = frozenset(
    """
    abc asyncio atexit bdb codeop collections concurrent contextvars ctypes dataclasses decimal dis encodings
    enum faulthandler fnmatch importlib inspect linecache multiprocessing pdb pkgutil platform pydoc queue
    random re runpy selectors signal site subprocess sysconfig threading tokenize traceback types typing
    typing_extensions uuid warnings weakref zipimport zoneinfo opcode ast
    """.split()  # noqa: SIM905
)
# These are not watched themselves, but their imports change modules that are, such as `copyreg`.
_CHANGES_OTHERS = ("distributed",)

#: Each is called when the baseline of new modules has been taken, with the module that is importing them.
listeners: list[Callable[[str | None], object]] = []
#: By module that was asked for: what its import changed in other modules.
effects: dict[str, list[Difference]] = {}
#: Variables of the environment that imports have set.
variables_set: set[str] = set()
#: What the latest comparison around an import found.
last_absorbed: list[Difference] = []
compares = True  # off while nothing but imports can change a module
_thread = threading.local()
_modules_seen = 0
_ended: list[tuple[Root, Any]] = []
_environment: dict[Any, Any] = {}


def start() -> None:
    if _following not in on_import.around:
        on_import.around.append(_following)
        add_unseen(predate_us=True)


def add_unseen(*, predate_us: bool = False) -> None:
    """Take the baseline of modules that came before us, or that were put into `sys.modules` by hand."""
    global _modules_seen
    with baseline.lock:
        modules = sys.modules.copy() if len(sys.modules) != _modules_seen else {}
        _modules_seen = len(modules) or _modules_seen
        for name, module in modules.items():
            if name not in owned.roots and id(module) not in owned.places and (root := _root(name, module)):
                root.predates_us = predate_us
                _ended.append((root, module))
        _take_baselines()
        baseline.add_loggers(lambda name: predate_us and name.lower().partition(".")[0] in sys.modules)


def _is_watched(name: str) -> bool:
    package = package_of(name)
    is_private = package[:1] == "_" and package in sys.stdlib_module_names
    return not (is_private or package in baseline.MACHINERY or package in _OF_THE_PROCESS)


def _root(name: str, module: Any) -> Root | None:
    global _environment
    names = origins.attributes(module)
    if not _is_watched(name) or names.get("__name__") != name:
        return None
    if private_names.is_being_imported(names.get("__spec__")):
        return None
    origin = Origin.USER if origins.is_local(name, module) else Origin.INSTALLED
    if origin is Origin.INSTALLED and package_of(name) in sys.stdlib_module_names:
        origin = Origin.BUILTINS if name == "builtins" else Origin.STANDARD
    root = Root(name, origin, next(baseline.clock))
    if _environment != private_names.raw_environment():
        _environment = dict(private_names.raw_environment())
    root.environment = _environment
    return root


def _take_baselines(importing: Container[str] = ()) -> None:
    """Take the baselines that are due. A package's modules set each other up, so wait while `importing`."""
    with baseline.lock:
        waits = [root.origin is not Origin.USER and package_of(root.name) in importing for root, _ in _ended]
        ended = [each for each, waiting in zip(_ended, waits, strict=True) if not waiting]
        _ended[:] = itertools.compress(_ended, waits)
        baseline.add(ended)
        for root, _ in ended:
            if root.origin is Origin.USER and root.places:
                constants.note_at_import(root)


@contextlib.contextmanager
def _following(spec: Any) -> Iterator[None]:
    name, stack = spec.name, vars(_thread).setdefault("stack", [])
    if not _is_watched(name) and name not in _CHANGES_OTHERS:
        yield
        return
    importer = stack[-1] if stack else None
    is_standard = package_of(name) in sys.stdlib_module_names
    with contextlib.ExitStack() as around:
        if not importer and not is_standard and compares:
            found: list[Difference] = []
            around.enter_context(absorbing(found))
            if is_asked_for():
                effects[name] = found
        elif not importer:
            baseline.add_loggers(lambda name: not compares)
        if name in owned.roots:  # it is being reloaded
            first_use.forget()
        stack.append(name)
        try:
            yield
        finally:
            stack.pop()
        root = _root(name, module := sys.modules.get(name))
        if root and root.origin is Origin.USER:  # not while the lock is held, which another import may await
            importlib.import_module("nbexec.serialization.adapters")
        if root:
            with baseline.lock:
                _ended.append((root, module))
        importing, is_users = set(map(package_of, stack)), root and root.origin is Origin.USER
        if importer and not is_users and (is_standard or package_of(name) in importing):
            return
        _take_baselines(importing)
        baseline.add_loggers(lambda name: True)
    for listener in listeners:
        listener(importer)


def is_asked_for() -> bool:
    """Tell whether the import statement is the user's, and no library's."""
    frame: Any = sys._getframe()
    while frame and package_of(name := frame.f_globals.get("__name__")) in (
        "nbexec",
        "importlib",
        "contextlib",
    ):
        if name == f"{__package__}.applying":  # the module adds to one that the job uses
            return False
        frame = frame.f_back
    root = owned.roots.get(name)
    return name == "__main__" or bool(root and root.origin is Origin.USER)


@contextlib.contextmanager
def absorbing(found: list[Difference]) -> Iterator[None]:
    """Make what the block does to modules part of their baseline, and add it to `found`."""
    before, environment = baseline.changed(), dict(private_names.raw_environment())
    before = {place: baseline.copy(contents) for place, contents in before.items()}
    try:
        yield
    finally:
        new = private_names.raw_environment().items() - environment.items()
        variables_set.update(os.fsdecode(key) for key, _ in new)
        found += absorb_all(before)
        last_absorbed[:] = found


def absorb_all(before: dict[owned.Place, owned.Contents] | None = None) -> list[Difference]:
    touched, found = [], []
    for place, now in baseline.changed().items():
        old = (before or {}).get(place, place.baseline)
        if not baseline.same(old, now):
            touched.append(place)
            with contextlib.suppress(Exception):  # a key no longer hashes
                found += [_absorb(each, now) for each in list(differences.between(place, old, now))]
    baseline.watch_again(touched)
    return found


def undo(changes: list[Difference]) -> None:
    """Undo `absorbing`, so that these count as changes again."""
    for change in reversed(changes):
        if change.step is not None or type(change.old) is list:
            baseline.absorb(change.place, change.step, change.old)
            baseline.poll(change.place)


def _absorb(change: Difference, now: owned.Contents) -> Difference:
    """Return the change with what the baseline had, so that it can be taken back."""
    place = change.place
    if change.step is not None:
        change = change._replace(old=owned.entry(place.baseline, change.step))
        baseline.absorb(place, change.step, change.value)
    elif type(now[1]) is list:
        old = list(place.baseline[1])
        front, back = change.value if change.how == differences.EXTEND else ((), ())
        baseline.absorb(place, None, [*front, *old, *back] if front or back else now[1])
        change = change._replace(old=old)
    else:
        for key, value in change.value:
            baseline.absorb(place, (key,), value)
    return change
