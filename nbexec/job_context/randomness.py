"""A stream of its own, for each job, from each global generator: `random`, NumPy's and PyTorch's.

A stream is text like `random=3fa1.0 numpy=9c2e.4 torch=3fa1.0`: for each generator, a hash of its state in
the kernel and a count of the streams taken from that state. Each part stands alone, so that seeding NumPy
repeats NumPy's numbers although `random` was never seeded. Anything after a slash names a substream.
"""

from __future__ import annotations

import functools
import marshal
import pickle
import random
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import xxhash

from nbexec.job_context.tracking.tracker import tracker, when_imported
from nbexec.serialization.adapters import library_file
from nbexec.serialization.kinds import quoted


class _Generator(NamedTuple):
    module: str
    state: Callable[[Any], bytes]
    seed: Callable[[Any, int], object]


def _numpy_state(module: Any) -> bytes:
    state = module.get_state(legacy=False)
    inner = state["state"]
    if state["bit_generator"] != "MT19937":
        return pickle.dumps(state, 4)
    return inner["key"].tobytes() + repr((inner["pos"], state["has_gauss"])).encode()


def _seed_numpy(module: Any, number: int) -> None:
    module.seed([number >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)])


def _of_torch(name: str) -> Callable[..., Any]:
    return lambda *arguments: getattr(library_file("torch"), name)(*arguments)


GENERATORS = {
    "random": _Generator(
        "random", lambda _: marshal.dumps(random.getstate(), 2), lambda _, n: random.seed(n)
    ),
    "numpy": _Generator("numpy.random", _numpy_state, _seed_numpy),
    "torch": _Generator("torch", _of_torch("generator_state"), _of_torch("seed_generator")),
}

_own = tracker.generators


def _state(name: str) -> bytes | None:
    generator = GENERATORS[name]
    try:
        return generator.state(sys.modules[generator.module])
    except (KeyError, AttributeError):  # not imported, or only half
        return None


def positions(names: Iterable[str] = GENERATORS) -> dict[str, str]:
    return {name: xxhash.xxh3_64_hexdigest(state) for name in names if (state := _state(name))}


def next_streams(count: int, exact: Container[str] = ()) -> list[str]:
    """Return streams for `count` jobs. The kernel's generators do not advance.

    A job gets the very state of each generator in `exact`, so its part of the stream only names that.
    """
    firsts = []
    with tracker.lock:
        now = positions()
        for name in GENERATORS:
            key = now.get(name) or now["random"]
            if name in exact:
                firsts.append((f"{name}={key}=", 0))
                continue
            last, first = tracker.sent.streams.get(name, ("", 0))
            first = first if last == key else 0
            tracker.sent.streams[name] = (key, first + count)
            firsts.append((f"{name}={key}.", first))
    return [" ".join(f"{prefix}{first + i}" for prefix, first in firsts) for i in range(count)]


def has_given_streams() -> bool:
    return bool(tracker.sent.streams)


def reset_counter(generators: Iterable[str]) -> None:
    with tracker.lock:
        keys = {tracker.sent.streams[name][0] for name in generators if name in tracker.sent.streams}
        for name in [name for name, (key, _) in tracker.sent.streams.items() if key in keys]:
            del tracker.sent.streams[
                name
            ]  # also a library that is not imported, whose streams come from `random`


def _part(stream: str, name: str) -> str:
    parts, _, substream = stream.partition("/")
    own = next((part for part in parts.split() if part.startswith(f"{name}=")), f"{name}={parts}")
    return f"{own}/{substream}"


def set_rank(rank: int, seeded: Container[str]) -> None:
    """Give a rank its own streams. What the submitter had seeded starts alike on all, as under torchrun."""
    _own.of_rank.update({name: f"#{rank}" for name in GENERATORS if rank and name not in seeded})


def seed(stream: str, *, watch: bool = True, start: Callable[[str, Any, int], object] | None = None) -> None:
    """Start a job, or an item of a batch, on its stream. A library that is imported later is seeded then.

    Without `watch`, which takes most of the time, `drawn` says that nothing was drawn. `start` takes the
    place of seeding a generator with its number.
    """
    drawn()
    first, _own.stream, _own.is_watched, _own.start = _own.stream is None, stream, watch, start
    for name, generator in GENERATORS.items():
        if generator.module in sys.modules:
            _seed(name, sys.modules[generator.module])
        elif first:
            when_imported(generator.module, functools.partial(_seed, name))


def _seed(name: str, module: Any) -> None:
    try:
        number = xxhash.xxh3_128_intdigest(
            (_part(_own.stream or "", name) + _own.of_rank.get(name, "")).encode()
        )
        if _own.start:
            _own.start(name, module, number)
        else:
            GENERATORS[name].seed(module, number)
    except AttributeError:
        return  # another module of that name
    if _own.is_watched and name not in _own.drawn:
        _own.first[name] = _state(name) or b""


def drawn() -> list[str]:
    _own.drawn.update(
        [name for name, state in _own.first.items() if name not in _own.drawn and _state(name) != state]
    )
    return sorted(_own.drawn)


def same_numbers(one: str | None, other: str | None, drew: bool | Iterable[str]) -> bool:
    names = (GENERATORS if drew else ()) if isinstance(drew, bool) else drew
    return all(_part(one or "", name) == _part(other or "", name) for name in names)


def copied_generator(names: Iterable[str]) -> str:
    where = quoted(names) or "the function or its arguments"
    return (
        f"Every job gets a copy of the same random generator in {where}, and so the same numbers. "
        "Make one from the item, or sweep over `rng.spawn(n)`."
    )
