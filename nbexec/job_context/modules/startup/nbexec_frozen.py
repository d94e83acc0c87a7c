"""Imports modules from an archive made at submit, under their original paths.

The archive is a pickled dict of plain values:

    files     path -> source, as it was on disk at submit
    modules   name -> (path or None, package path or None), for what the kernel had imported
    imported  name -> source or (marshalled code,), where the kernel had imported an older version
    values    name -> {attribute: value}, to set after the import; only some stored jobs have it
    settled   paths older than the kernel, whose cached bytecode is as good as their source
"""

from __future__ import annotations

import marshal
import os
import pickle
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "NBEXEC_FROZEN"


class FrozenLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, frozen: Any, values: dict[str, Any], settled: bool) -> None:
        super().__init__(name, path)
        self.nbexec_frozen = frozen
        self._values = values
        self._settled = settled

    def _on_disk(self) -> bytes | None:
        try:
            return super().get_data(self.path)
        except OSError:
            return None

    def get_data(self, path: Any) -> bytes:
        if path == self.path and isinstance(self.nbexec_frozen, bytes):
            return self.nbexec_frozen
        return super().get_data(path)

    def get_code(self, fullname: Any) -> Any:
        if isinstance(self.nbexec_frozen, tuple):
            return marshal.loads(self.nbexec_frozen[0])
        if self._on_disk() != self.nbexec_frozen:
            import linecache

            # With no time in the entry, tracebacks never look at the file again.
            lines = (self.get_source(fullname) or "").splitlines(keepends=True)
            linecache.cache[self.path] = (len(self.nbexec_frozen), None, lines, self.path)
        elif self._settled:
            return super().get_code(fullname)
        return compile(self.nbexec_frozen, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        vars(module).update(self._values)


class Finder:
    """Finds the frozen modules: in the job as the kernel had them, in a subprocess by its own path."""

    nbexec_finder = True

    def __init__(self, data: bytes, *, in_job: bool) -> None:
        self._archive = pickle.loads(data)
        self._files = self._archive["files"]
        self._folders = {os.path.dirname(path) for path in self._files}
        self._words = {word for path in self._files for word in path[: -len(".py")].split(os.sep)}
        self._in_job = in_job
        self._started = time.time()
        self.names = list(self._archive["modules"])

    def version_of(self, name: str) -> Any:
        return self._archive["imported"].get(name) or self._files.get(self._archive["modules"][name][0])

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        known = self._archive["modules"].get(name)
        if known and self._in_job and target is None:
            return self._spec(name, known[0], known[1], as_imported=True)
        tail = name.rpartition(".")[2]
        if not known and tail not in self._words:
            return None
        namespace = []
        if path is None:
            path = sys.path
        for entry in path:
            base = os.path.join(os.path.abspath(entry), tail)
            for file, package in ((os.path.join(base, "__init__.py"), [base]), (base + ".py", None)):
                if file in self._files:
                    if target is not None and self._rewritten(file):
                        return None  # the job wrote the file and reloads it
                    return self._spec(name, file, package)
            found = PathFinder.find_spec(name, [entry])
            if found and found.loader:
                return None
            if found or any(f == base or f.startswith(base + os.sep) for f in self._folders):
                namespace.append(base)
        if known:
            return self._spec(name, *known)
        return self._spec(name, None, namespace) if not all(map(os.path.isdir, namespace)) else None

    def _rewritten(self, file: str) -> bool:
        # File times come from a coarser clock than time.time().
        return os.path.exists(file) and os.path.getmtime(file) > self._started - 0.02

    def _spec(self, name: str, file: str | None, package: Any, as_imported: bool = False) -> ModuleSpec:
        spec = ModuleSpec(name, None, origin=file)
        spec.submodule_search_locations = None if package is None else list(package)
        if file is not None:
            frozen = self._archive["imported"].get(name) if as_imported or file not in self._files else None
            values = self._archive.get("values", {}).get(name, {}) if as_imported else {}
            source = self._files[file] if frozen is None else frozen
            spec.loader = FrozenLoader(name, file, source, values, file in self._archive["settled"])
            spec.has_location = True
        return spec
