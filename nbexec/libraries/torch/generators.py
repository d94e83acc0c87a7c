"""PyTorch's global generator is one for the CPU and one for each GPU, which travel as one state.

PyTorch puts off seeding a GPU until CUDA starts. Until then, and in a process that has no GPU, that
queued call is the GPUs' state. So no generator ever starts CUDA.
"""

from __future__ import annotations

import ctypes
import inspect
import os
import pickle
import struct
import sys
from typing import Any, NamedTuple

from nbexec.serialization.instances import RandomGenerator

_GPU_STATE = struct.Struct("=QQ")  # a seed, and how far it has got
_unseeded: dict[int, int] = {}  # by process


class _Gpus(NamedTuple):
    seed: int
    states: list[bytes]  # of the first ones. Any other has just been given `seed`

    def __call__(self) -> None:
        """Set the generators. As CUDA starts, `torch.cuda`'s own functions for that would wait for ever."""
        generators = sys.modules["torch"].cuda.default_generators
        for generator in generators:
            generator.manual_seed(self.seed)
        for generator, state in zip(generators, self.states, strict=False):
            generator.set_state(_tensor_of(state))


def _bytes_of(state: Any) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def _tensor_of(state: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _gpus(torch: Any) -> _Gpus:
    if torch.cuda.is_initialized():
        generators = torch.cuda.default_generators
        seed, states = generators[-1].initial_seed(), [_bytes_of(each.get_state()) for each in generators]
    else:
        seed, states = _queued(torch)
    while states and states[-1] == _GPU_STATE.pack(seed, 0):
        states = states[:-1]
    return _Gpus(seed, states)


def _queued(torch: Any) -> _Gpus:
    found, queue = _Gpus(torch.initial_seed(), []), torch.cuda._lazy_seed_tracker
    for entry in filter(None, queue.get_calls()):
        if isinstance(call := entry[0], _Gpus):
            found = call
        elif (seed := inspect.getclosurevars(call).nonlocals.get("seed")) is not None:
            seed %= 1 << 64
            of_first = _Gpus(found.seed, [_GPU_STATE.pack(seed, 0), *found.states[1:]])
            found = of_first if entry is queue.manual_seed_cb else _Gpus(seed, [])
    return found


def _set_gpus(torch: Any, gpus: _Gpus) -> None:
    if torch.cuda.is_initialized():
        gpus()
    else:
        torch.cuda._lazy_seed_tracker.queue_seed_all(gpus, [])


def generator_state(torch: Any) -> bytes:
    gpus = _gpus(torch)
    of_gpus = b"" if gpus == (torch.initial_seed(), []) else repr(tuple(gpus)).encode()
    return _bytes_of(torch.get_rng_state()) + of_gpus


def seed_generator(torch: Any, number: int) -> None:
    # torch.manual_seed records a stack trace for each kind of device, which takes a millisecond.
    only_cpu = torch.__version__.endswith("+cpu") and sys.platform != "darwin"
    (torch.default_generator if only_cpu else torch).manual_seed(number >> 65)
    _set_gpus(torch, _Gpus(number >> 65, []))


def save_generator(torch: Any) -> bytes:
    gpus = _gpus(torch)
    return pickle.dumps((torch.initial_seed(), _bytes_of(torch.get_rng_state()), gpus.states, gpus.seed), 5)


def load_generator(torch: Any, data: bytes) -> None:
    seed, of_cpu, of_gpus, *gpu_seed = pickle.loads(data)  # some stored states lack the last
    seed_generator(torch, seed << 65)
    torch.set_rng_state(_tensor_of(of_cpu))
    _set_gpus(torch, _Gpus(gpu_seed[0] if gpu_seed else seed, of_gpus))


def is_seeded(torch: Any) -> bool:
    """Tell whether a seed differs from those of over 50 random bits that PyTorch starts from."""
    seed, gpus = torch.initial_seed(), _gpus(torch)
    seeds = (seed, gpus.seed, *(_GPU_STATE.unpack_from(each)[0] for each in gpus.states))
    return min(seeds) < 1 << 32 or _unseeded.setdefault(os.getpid(), seed) != seed


def start_unseeded(torch: Any, number: int) -> None:
    seed_generator(torch, number)
    _unseeded[os.getpid()] = torch.initial_seed()


class Generators(RandomGenerator):
    def state(self, value: Any) -> Any:
        return value.get_state().tolist()

    def set_state(self, value: Any, state: Any) -> None:
        value.set_state(sys.modules["torch"].ByteTensor(state))

    def is_seeded(self, value: Any) -> bool:
        return True  # a new one always starts from the same seed
