"""Once a global generator has been seeded, its exact state goes to a cell's job and comes back.

Those are the generators of `random`, NumPy and PyTorch, and each generator object that a library's module
owns, which is named as in "faker.generator:random". Seeding leaves a trace in each, so the route by which it
was done does not matter.
"""

from __future__ import annotations

import contextlib
import linecache
import marshal
import pickle
import random
import sys
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nbexec.job_context import randomness
from nbexec.job_context.modules import submodules
from nbexec.job_context.randomness import GENERATORS
from nbexec.job_context.tracking.tracker import tracker, when_imported
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of, library_file
from nbexec.serialization.instances import RandomGenerator
from nbexec.serialization.kinds import shared_objects
from nbexec.store import digest

_own = tracker.generators
_RANDOM: Any = random.seed.__self__  # type: ignore[attr-defined]


class State(NamedTuple):
    """A generator's exact state. It is stored as a plain tuple."""

    position: str  # as in `randomness.positions`
    data: bytes


class _SeedTrace:
    """Stands among the bases of `random.Random`, whose methods of these names call on to it."""

    __slots__ = ()

    def seed(self: Any, number: Any = None) -> None:
        super().seed(number)  # type: ignore[misc]
        self._is_seeded_ = number is not None

    def setstate(self: Any, state: Any) -> None:
        super().setstate(state)  # type: ignore[misc]
        self._is_seeded_ = True


class _Standard:
    """Has the functions that a library's file has for its generator."""

    @staticmethod
    def save_generator(_: Any) -> bytes:
        return marshal.dumps(random.getstate(), 2)

    @staticmethod
    def load_generator(_: Any, data: bytes) -> None:
        random.setstate(marshal.loads(data))

    @staticmethod
    def is_seeded(_: Any) -> bool:
        return bool(getattr(_RANDOM, "_is_seeded_", True))

    @staticmethod
    def start_unseeded(_: Any, number: int) -> None:
        random.seed(number)
        _RANDOM._is_seeded_ = False


class _Owned:
    """Has those functions for a generator object of a library's."""

    def __init__(self, value: Any) -> None:
        self.value, self.adapter = value, typing.cast(RandomGenerator, adapter_of(type(value)))
        self.first = digest(self.save_generator(None))
        self.is_fixed = self.adapter.is_seeded(value)  # every import gives it that state

    def save_generator(self, _: Any) -> bytes:
        return pickle.dumps(self.adapter.state(self.value), 5)

    def load_generator(self, _: Any, data: bytes) -> None:
        self.adapter.set_state(self.value, pickle.loads(data))

    def is_seeded(self, _: Any) -> bool:
        """Tell whether it has a seed, and has left the state that every import gives it."""
        return self.adapter.is_seeded(self.value) and digest(self.save_generator(None)) != self.first


def _access(name: str) -> Any:
    if name not in GENERATORS and name not in _own.owned:  # its import has only just ended
        module, _, path = name.partition(":")
        _own.owned[name] = _Owned(owned.find((module, tuple(path.split(".")))))
    return _Standard if name == "random" else _own.owned.get(name) or library_file(name)


def _module_of(name: str) -> str:
    return GENERATORS[name].module if name in GENERATORS else name.partition(":")[0]


def _save(name: str) -> bytes:
    return _access(name).save_generator(sys.modules[_module_of(name)])  # type: ignore[no-any-return]


def _positions(names: Collection[str]) -> dict[str, str]:
    of_objects = {name: digest(_save(name)) for name in names if name in _own.owned}
    return randomness.positions(name for name in names if name in GENERATORS) | of_objects


def start(*, maybe_seeded: bool) -> None:
    """Begin to watch for seeding. Whether a `random.Random` was seeded before that cannot be seen."""
    if _SeedTrace in random.Random.__bases__:
        return
    random.Random.__bases__ = (_SeedTrace, *random.Random.__bases__)
    _RANDOM._is_seeded_ = maybe_seeded
    tracker.imports.listeners.insert(0, note_owned)
    note_owned()
    for each in _own.owned.values():
        if maybe_seeded and isinstance(each.value, random.Random):
            each.value._is_seeded_, each.first = True, ""  # type: ignore[attr-defined]


def note_owned(_importer: str | None = None) -> None:
    """Find the generators among the objects of newly imported libraries."""
    leaves = tracker.baselines.libraries_leaves
    while leaves:
        place = leaves.pop()
        cls, name = type(place.value), f"{place.root.name}:{'.'.join(map(str, place.path))}"
        may_draw = hasattr(cls, "seed") or hasattr(cls, "random")  # this is quicker to ask than its adapter
        if may_draw and adapter_of(cls).is_random_generator and id(place.value) not in shared_objects():
            with contextlib.suppress(NotImplementedError):  # it has no state
                _own.owned.setdefault(name, _Owned(place.value))


def renew_owned() -> None:
    """Keep a fork from repeating the numbers of the others."""
    for each in _own.owned.values():
        if not each.adapter.is_seeded(each.value):
            each.adapter.seed_by_chance(each.value)


def names() -> set[str]:
    for name in (GENERATORS.keys() | _own.owned.keys()) - _own.seeded:
        if (module := sys.modules.get(_module_of(name))) is not None:
            with contextlib.suppress(AttributeError):  # half imported, or another module of that name
                if _access(name).is_seeded(module):
                    _own.seeded.add(name)
    return _own.seeded | _own.arriving.keys()


def names_for_ranks() -> list[str]:
    """Return the seeded generators. In a script nothing has watched `random`, so its text has to tell."""
    found = names() & GENERATORS.keys()
    if _SeedTrace not in random.Random.__bases__:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if script and "seed" not in "".join(linecache.getlines(script)):
            found = found - {"random"}
    return sorted(found)


def note_code(words: Collection[str]) -> None:
    """Note the names in code that has run. Some functions put a state in place, and leave no trace."""
    for name, generator in GENERATORS.items():
        if generator.module in sys.modules and name not in _own.seeded:
            restorers = getattr(_access(name), "RESTORES_GENERATOR", ())
            if any(word in words for word in restorers) and randomness.positions([name]):
                _own.seeded.add(name)


def states(*, unseeded_too: bool = False) -> dict[str, tuple[str, bytes]]:
    now = _positions((names() | (GENERATORS.keys() if unseeded_too else set())) - _own.arriving.keys())
    found = {name: (at, _save(name)) for name, at in now.items()}
    return found | {name: (state.position, state.data) for name, state in _own.arriving.items()}


def position(name: str) -> str | None:
    """Return a hash of a generator's state, or None if it has not been seeded."""
    if name in _own.arriving:
        return _own.arriving[name].position  # type: ignore[no-any-return]
    return _positions(names() & {name}).get(name)


def restore(name: str, state: State) -> None:
    def load(module: Any) -> None:
        if name in _own.arriving:
            _access(name).load_generator(module, _own.arriving.pop(name).data)
            _own.seeded.add(name)

    _own.arriving[name], _own.restored[name] = state, state.position
    when_imported(_module_of(name), load)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Keep the generators as they are over imports that a plain run lacks. Some modules draw or seed."""
    before = {name: state for name, state in states().items() if name not in _own.arriving}
    try:
        yield
    finally:
        for name, (at, data) in before.items():
            if position(name) != at:
                _access(name).load_generator(sys.modules[_module_of(name)], data)


def cancel_restores() -> None:
    _own.arriving.clear()


class GeneratorWatch:
    """Starts a cell's generators in its job: from `states` where they are seeded, else on `stream`."""

    def __init__(self, stream: str, states: Mapping[str, Iterable[Any]], *, watch: bool) -> None:
        self._states = {name: State(*state) for name, state in states.items()}
        start(maybe_seeded=False)
        _own.seeded.clear()
        self._is_repeating = False
        tracker.hook.surround(self._importing)
        randomness.seed(stream, watch=watch, start=self._start)
        for name in self._states.keys() - GENERATORS.keys():
            restore(name, self._states[name])

    @contextlib.contextmanager
    def _importing(self, spec: Any) -> Iterator[None]:
        if self._is_repeating or not (self._states and submodules.kernel_has(spec.name)):
            yield
            return
        self._is_repeating = True
        try:
            with undisturbed():
                yield
        finally:
            self._is_repeating = False

    def _start(self, name: str, module: Any, number: int) -> None:
        if name in self._states:
            _access(name).load_generator(module, self._states[name].data)
            _own.seeded.add(name)
        else:
            _access(name).start_unseeded(module, number)

    def changes(self, words: Collection[str]) -> dict[str, tuple[str | None, tuple[str, bytes]]]:
        """Return, for each seeded generator that has moved, its position before and its state now."""
        note_code(words)
        tracker.hook.around.remove(self._importing)
        before = {name: each.first for name, each in _own.owned.items() if each.is_fixed}
        before |= {name: state.position for name, state in self._states.items()}
        return {name: (before.get(name), now) for name, now in states().items() if now[0] != before.get(name)}
