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

from nbexec.job_context.tracking import baseline, differences, origins
from nbexec.job_context.tracking.differences import Difference
from nbexec.serialization import owned
from nbexec.serialization.object_pairs import collector_paused
from nbexec.serialization.owned import Origin, Root, package_of
from nbexec.system import private_names

# The objects in these standard modules run the process, or are settings. Only patches to them are looked for.
_SHALLOW = frozenset(
    """
    abc asyncio atexit bdb codeop collections concurrent contextvars ctypes dataclasses decimal dis encodings
    enum faulthandler fnmatch importlib inspect linecache multiprocessing pdb pkgutil platform pydoc queue
    random re runpy selectors signal site subprocess sysconfig threading tokenize traceback types typing
    typing_extensions uuid warnings weakref zipimport zoneinfo opcode ast
    """.split()  # noqa: SIM905
)
# These are not watched themselves, but their imports change modules that are, such as `copyreg`.
_CHANGES_OTHERS = ("distributed",)


def _is_watched(name: str) -> bool:
    """Tell whether a module that is not the user's is watched."""
    package = package_of(name)
    return not (package in origins.MACHINERY or (package[:1] == "_" and package in sys.stdlib_module_names))


def is_asked_for() -> bool:
    """Tell whether the import statement is the user's, and no library's."""
    frame: Any = sys._getframe()
    name = __name__
    while frame and package_of(name) in ("nbexec", "importlib", "contextlib"):
        if name == "nbexec.job_context.state.applying":  # the module adds to one that the job uses
            return False
        frame = frame.f_back
        name = frame and frame.f_globals.get("__name__")
    return owned.is_users(name)


def _running_modules() -> set[int]:
    """Return the ids of the namespaces of the modules whose own code is still running, in any thread."""
    found = set()
    frame: Any
    for frame in sys._current_frames().values():  # noqa: SLF001
        while frame:
            if frame.f_code.co_name == "<module>":
                found.add(id(frame.f_globals))
            frame = frame.f_back
    return found


class ImportWatch:
    def __init__(self, baselines: baseline.Baselines, on_import: Callable[[Root], object]) -> None:
        self._baselines, self._on_import = baselines, on_import
        #: Each is called once new modules have their baselines, with the module that is importing them.
        self.listeners: list[Callable[[str | None], object]] = []
        self.awaited: set[str] = set()  # the modules that a listener waits for
        self.effects: dict[str, list[Difference]] = {}  # by module that was asked for: on other modules
        self.variables_set: set[str] = set()  # of the environment, by imports
        self.last_absorbed: list[Difference] = []  # what the latest comparison around an import found
        self.compares = True  # off while nothing but imports can change a module
        self._thread = threading.local()
        self._modules_seen = 0, ""  # their number, and the last
        self._ended: list[tuple[Root, Any]] = []
        self._environment: dict[Any, Any] = {}

    def add_unseen(self, *, predate_us: bool = False, is_fresh: bool = False) -> None:
        """Take the baseline of modules that came before us, or that were put into `sys.modules` by hand."""
        with self._baselines.lock:
            modules = sys.modules.copy()
            seen, self._modules_seen = self._modules_seen, (len(modules), next(reversed(modules)))
            modules = {} if seen == self._modules_seen else modules
            running = _running_modules() if modules else ()
            for name, module in modules.items():
                is_new = name not in owned.roots and id(module) not in owned.places
                root = self._root(name, module) if is_new else None
                if not root:
                    continue
                names = origins.attributes(module)
                if private_names.is_being_imported(spec := names.get("__spec__")):
                    if predate_us and root.origin is Origin.USER:  # it is importing nbexec
                        private_names.when_import_ends(spec, self._add_late)
                elif id(names) not in running:
                    root.predates_us = predate_us or (root.origin is Origin.USER and not is_fresh)
                    self._ended.append((root, module))
            self._take_baselines()
            self._baselines.add_loggers(lambda name: predate_us and package_of(name.lower()) in sys.modules)

    def _add_late(self) -> None:
        self._modules_seen = 0, ""
        self.add_unseen(is_fresh=True)

    def _root(self, name: str, module: Any) -> Root | None:
        if origins.attributes(module).get("__name__") != name:
            return None
        if origins.is_local(name, module):
            origin = Origin.USER
        elif not _is_watched(name):
            return None
        elif package_of(name) in sys.stdlib_module_names:
            origin = Origin.BUILTINS if name == "builtins" else Origin.STANDARD
        else:
            origin = Origin.INSTALLED
        root = Root(name, origin, next(self._baselines.clock))
        root.is_shallow = origin is not Origin.USER and package_of(name) in _SHALLOW
        if self._environment != private_names.raw_environment():
            self._environment = dict(private_names.raw_environment())
        root.environment = self._environment
        return root

    def _take_baselines(self, importing: Container[str] = ()) -> None:
        """Take those that are due. A package's modules set each other up, so they wait while `importing`."""
        with self._baselines.lock:
            roots = (root for root, _ in self._ended)
            waits = [root.origin is not Origin.USER and package_of(root.name) in importing for root in roots]
            ended = [each for each, waiting in zip(self._ended, waits, strict=True) if not waiting]
            self._ended[:] = itertools.compress(self._ended, waits)
            self._baselines.add(ended)
            for root, _ in ended:
                if root.places:
                    self._on_import(root)

    @contextlib.contextmanager
    def following(self, spec: Any) -> Iterator[None]:
        """Stand around the import of one module."""
        name, stack = spec.name, vars(self._thread).setdefault("stack", [])
        is_users = origins.will_be_local(spec)
        if not (is_users or _is_watched(name) or name in _CHANGES_OTHERS):
            yield
            return
        importer = stack[-1] if stack else None
        is_standard = not is_users and package_of(name) in sys.stdlib_module_names
        is_compared = not importer and not is_standard and self.compares
        found: list[Difference] = []
        if is_compared and is_asked_for():
            self.effects[name] = found
        elif not importer and not is_compared:
            self._baselines.add_loggers(lambda name: not self.compares)
        # A library's import makes little garbage, and each collection would also walk all the baselines.
        pause = collector_paused() if is_compared and not is_users else contextlib.nullcontext()
        with pause, self.absorbing(found) if is_compared else contextlib.nullcontext():
            stack.append(name)
            try:
                yield
            finally:
                stack.pop()
            if is_users:  # not while the lock is held, which another import may await
                importlib.import_module("nbexec.objects.snapshot")
            if root := self._root(name, module := sys.modules.get(name)):
                with self._baselines.lock:
                    self._ended.append((root, module))
            can_wait = is_standard and name not in self.awaited
            if importer and not is_users and (can_wait or package_of(name) in map(package_of, stack)):
                return
            self._take_baselines(set(map(package_of, stack)))
            self._baselines.add_loggers(lambda name: True)
        for listener in self.listeners:
            listener(importer)

    @contextlib.contextmanager
    def absorbing(self, found: list[Difference]) -> Iterator[None]:
        """Make what the block does to modules part of their baseline, and add it to `found`."""
        before = {place: baseline.copy(contents) for place, contents in self._baselines.changed().items()}
        environment = dict(private_names.raw_environment())
        outer, self._thread.before = self.before_this_import(), before
        try:
            yield
        finally:
            self._thread.before = outer
            new = private_names.raw_environment().items() - environment.items()
            self.variables_set.update(os.fsdecode(key) for key, _ in new)
            found += self.absorb_all(before)
            self.last_absorbed[:] = found

    def before_this_import(self) -> dict[owned.Place, owned.Contents] | None:
        """Return what `absorbing` will compare with, for the places where that is not the baseline."""
        return vars(self._thread).get("before")

    def under_way(self) -> set[str]:
        """Return the packages that this thread is importing."""
        return set(map(package_of, vars(self._thread).get("stack", ())))

    def absorb_all(self, before: dict[owned.Place, owned.Contents] | None = None) -> list[Difference]:
        touched, found = [], []
        for place, now in self._baselines.changed().items():
            old = (before or {}).get(place, place.baseline)
            if not baseline.same(old, now):
                touched.append(place)
                with contextlib.suppress(Exception):  # a key no longer hashes
                    found += [self._absorb(each, now) for each in list(differences.between(place, old, now))]
        self._baselines.watch_again(touched)
        return found

    def undo(self, changes: list[Difference]) -> None:
        """Undo `absorbing`, so that these count as changes again."""
        for change in reversed(changes):
            if change.step is not None or type(change.old) is list:
                self._baselines.absorb(change.place, change.step, change.old)
                self._baselines.poll(change.place)

    def _absorb(self, change: Difference, now: owned.Contents) -> Difference:
        """Return the change with what the baseline had, so that it can be taken back."""
        place, absorb = change.place, self._baselines.absorb
        if change.step is not None:
            change = change._replace(old=owned.entry(place.baseline, change.step))
            absorb(place, change.step, change.value)
        elif type(now[1]) is list:
            old = list(place.baseline[1])
            front, back = change.value if change.how == differences.EXTEND else ((), ())
            absorb(place, None, [*front, *old, *back] if front or back else now[1])
            change = change._replace(old=old)
        else:
            for key, value in change.value:
                absorb(place, (key,), value)
        return change
