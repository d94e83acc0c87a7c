"""Runs a function in a resident's namespace.

The globals that come with a function stand only while it runs. What it does to one is kept apart from the
notebook's variables, for later calls that come with the same value. A global that it adds is kept.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from nbexec.cells.resident.namespace import ResidentNamespace
from nbexec.functions.messages import CallInput
from nbexec.job_context.state.applying import apply_attached
from nbexec.objects.snapshot import state_digest
from nbexec.resident import cells, takeover
from nbexec.serialization import classes
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.kinds import Kind
from nbexec.serialization.loading import Loader
from nbexec.serialization.message import read_shared
from nbexec.worker import call
from nbexec.worker.attempt import Attempt, Finish

_CHANGED = "the globals that its functions changed"  # it is kept like a variable, and so it is saved
_ABSENT = object()


class _LentGlobals(call.Globals):
    def __init__(self, resident: ResidentNamespace, restore: Callable[[], None]) -> None:
        super().__init__(resident.namespace, resident.store.blobs)
        cells.forget_look()
        self._resident, self._restore = resident, restore
        self._ids: dict[str, int] | None = None
        self._hidden: dict[str, Any] = {}
        self._digests: dict[str, Any] = {}

    def run_everywhere(self) -> None:
        cells.run_everywhere(self._resident)
        self._restore()

    def load(self, packed: Sequence[Any]) -> tuple[Loader, Any]:
        namespace, sent = self.namespace, dict[str, Any]()
        loader = Loader(self.blobs, namespace, bind=sent)
        loader.refills = lambda cls, outline: classes.outline(cls) != outline
        value = loader.load_inputs(packed, apply_attached)
        self._ids = {name: id(each) for name, each in namespace.items()}
        self._hidden = {name: namespace.get(name, _ABSENT) for name in sent}
        self._digests = {name: _digest(each) for name, each in sent.items()}
        for name, (digest, changed) in namespace.get(_CHANGED, {}).items():
            if digest and self._digests.get(name) == digest:
                sent[name] = changed
        namespace.update(sent)
        return loader, value

    def take_back(self) -> None:
        namespace, resident = self.namespace, self._resident
        if self._ids is None:
            return
        changed = namespace.get(_CHANGED, {})
        earlier, had_any = dict(changed), bool(changed)
        for name, hidden in self._hidden.items():
            now, digest = namespace.pop(name, _ABSENT), self._digests[name]
            changed.pop(name, None)
            is_kept = name in earlier and earlier[name][1] is now
            if digest and now is not _ABSENT and (is_kept or _digest(now) != digest):
                changed[name] = digest, now
            if hidden is not _ABSENT:
                namespace[name] = hidden
        if changed:
            namespace[_CHANGED] = changed
        resident.unbind(list(self._ids.keys() - namespace.keys()))
        if had_any and not changed:
            resident.unbind([_CHANGED])
        added = (
            n for n, each in namespace.items() if self._ids.get(n) != id(each) and not n.startswith("__")
        )
        resident.keep_for_functions(added)


def _digest(value: Any) -> Any:
    return kind_of(type(value)) not in (Kind.FUNCTION, Kind.CLASS) and state_digest(value)


def _read(attempt: Attempt) -> tuple[CallInput, Sequence[Any]]:
    def read_context() -> bytes:
        shared = CallInput.loads(attempt.folder.read_input().data).shared
        context: bytes = pickle.loads(read_shared(shared, attempt.store.blobs))[0]
        return context

    with takeover.following_kernel(attempt, read_context):
        return call.read(attempt)


def catch_up(attempt: Attempt, resident: ResidentNamespace, restore: Callable[[], None]) -> None:
    common, home = _read(attempt)[1], _LentGlobals(resident, restore)
    home.run_everywhere()
    home.load(common)
    home.take_back()


def run(attempt: Attempt, resident: ResidentNamespace, restore: Callable[[], None]) -> tuple[Finish, None]:
    home = _LentGlobals(resident, restore)
    try:
        return call.run_in(home, attempt, *_read(attempt)), None
    finally:
        home.take_back()
