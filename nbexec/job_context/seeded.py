"""Once a global generator has been seeded, its exact state goes to a cell's job and comes back.

Seeding leaves a trace in each generator, so the route by which it was done does not matter.
"""

from __future__ import annotations

import contextlib
import linecache
import marshal
import random
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nbexec.job_context import on_import, randomness
from nbexec.job_context.modules import submodules
from nbexec.job_context.on_import import when_imported
from nbexec.job_context.randomness import GENERATORS
from nbexec.serialization.adapters import library_file

_known: set[str] = set()
_arriving: dict[str, State] = {}  # from a job, for a library that this process has not imported
#: The position that each was last given by a job.
restored: dict[str, str] = {}


class State(NamedTuple):
    """A generator's exact state. It is stored as a plain tuple."""

    position: str  # as in `randomness.positions`
    data: bytes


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
        return "gauss_next" in vars(random.seed.__self__)  # type: ignore[attr-defined]

    @staticmethod
    def start_unseeded(_: Any, number: int | None) -> None:
        """Clear the attribute that `seed` and `setstate` both set, so that it shows when one has run."""
        if number is not None:
            random.seed(number)
        type.__setattr__(random.Random, "gauss_next", None)
        if vars(instance := random.seed.__self__).get("gauss_next") is None:  # type: ignore[attr-defined]
            vars(instance).pop("gauss_next", None)


def _access(name: str) -> Any:
    return _Standard if name == "random" else library_file(name)


def start(*, maybe_seeded: bool) -> None:
    """Begin to watch `random` in the kernel. Whether it was seeded before that cannot be seen."""
    if not maybe_seeded and not hasattr(random.Random, "gauss_next"):
        _Standard.start_unseeded(random, None)


def names() -> set[str]:
    for name, generator in GENERATORS.items():
        if name not in _known and (module := sys.modules.get(generator.module)) is not None:
            try:
                if _access(name).is_seeded(module):
                    _known.add(name)
            except AttributeError:  # half imported, or another module of that name
                continue
    return _known | _arriving.keys()


def names_for_ranks() -> list[str]:
    """Return the seeded generators. In a script nothing has watched `random`, so its text has to tell."""
    found = names()
    if not hasattr(random.Random, "gauss_next"):
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if script and "seed" not in "".join(linecache.getlines(script)):
            found = found - {"random"}
    return sorted(found)


def note_code(words: Collection[str]) -> None:
    """Note the names in code that has run. Some functions put a state in place, and leave no trace."""
    for name, generator in GENERATORS.items():
        if generator.module in sys.modules and name not in _known:
            restorers = getattr(_access(name), "RESTORES_GENERATOR", ())
            if any(word in words for word in restorers) and randomness.positions([name]):
                _known.add(name)


def states(*, unseeded_too: bool = False) -> dict[str, tuple[str, bytes]]:
    now = randomness.positions((GENERATORS.keys() if unseeded_too else names()) - _arriving.keys())
    found = {n: (at, _access(n).save_generator(sys.modules[GENERATORS[n].module])) for n, at in now.items()}
    return found | {name: (state.position, state.data) for name, state in _arriving.items()}


def position(name: str) -> str | None:
    """Return a hash of a generator's state, or None if it has not been seeded."""
    if name in _arriving:
        return _arriving[name].position
    return randomness.positions(names() & {name}).get(name)


def restore(name: str, state: State) -> None:
    def load(module: Any) -> None:
        if name in _arriving:
            _access(name).load_generator(module, _arriving.pop(name).data)
            _known.add(name)

    _arriving[name], restored[name] = state, state.position
    when_imported(GENERATORS[name].module, load)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Keep the generators as they are over imports that a plain run lacks. Some modules draw or seed."""
    before = {name: state for name, state in states().items() if name not in _arriving}
    try:
        yield
    finally:
        for name, (at, data) in before.items():
            if position(name) != at:
                _access(name).load_generator(sys.modules[GENERATORS[name].module], data)


def cancel_restores() -> None:
    _arriving.clear()


def seeded_again(names: Collection[str]) -> None:
    """Note that code is about to seed these, since seeding as before leaves nothing to see."""
    randomness.reset_counter(names)
    for name in names:
        getattr(_access(name), "forget_generator", tuple)()


class GeneratorWatch:
    """Starts a cell's generators in its job: from `states` where they are seeded, else on `stream`."""

    def __init__(self, stream: str, states: Mapping[str, Iterable[Any]], *, watch: bool) -> None:
        self._states = {name: State(*state) for name, state in states.items()}
        _known.clear()
        self._is_repeating = False
        on_import.around.append(self._importing)
        randomness.seed(stream, watch=watch, start=self._start)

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
            _known.add(name)
        else:
            _access(name).start_unseeded(module, number)

    def changes(self, words: Collection[str]) -> dict[str, tuple[str | None, tuple[str, bytes]]]:
        """Return, for each seeded generator that has moved, its position before and its state now."""
        note_code(words)
        on_import.around.remove(self._importing)
        before = {name: state.position for name, state in self._states.items()}
        return {name: (before.get(name), now) for name, now in states().items() if now[0] != before.get(name)}
