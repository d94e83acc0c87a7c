"""Makes a tensor whole of the shards that the ranks have, once their code has ended.

They meet in files, since by then the code has usually destroyed its process group. A tensor is known on
every rank by its path from a variable, such as `model._modules['head']._parameters['weight']`.
"""

from __future__ import annotations

import functools
import math
import pickle
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.serialization.adapters import kind_of
from nbexec.serialization.kinds import ATOMS, Kind
from nbexec.store import files, ranks, requests
from nbexec.store.attempt_files import LEFT, OUTCOME
from nbexec.store.ranks import SHARDS, RankFolder
from nbexec.system.units import format_size

WAY_OUT = "Call full_tensor() on every rank, or save it with torch.distributed.checkpoint"
_PATIENCE_S = 10.0  # once a rank has failed or been stopped, for one that may wait for it in compiled code


class Shard(NamedTuple):
    local: Any
    offset: Sequence[int]
    shape: Sequence[int]  # of the whole


def paths_to(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object in reach of these variables, with its first path from each."""
    torch = sys.modules["torch"]
    for root in roots.items():
        pending, seen = [root], set()
        while pending:
            path, value = pending.pop()
            if id(value) in seen or kind_of(type(value)) in (Kind.CONSTANT, Kind.CLASS, Kind.FUNCTION):
                continue
            seen.add(id(value))
            yield path, value
            if isinstance(value, torch.Tensor):
                parts: Any = [("grad", value.grad)] if isinstance(value, torch.nn.Parameter) else []
            elif isinstance(value, dict):
                items = enumerate(dict.items(value))
                parts = [(repr(key) if type(key) in ATOMS else at, each) for at, (key, each) in items]
                parts += enumerate(dict.keys(value), len(value))
            elif isinstance(value, list | tuple):
                parts = enumerate(value)
            else:
                parts = list(getattr(value, "__dict__", {}).items())
            pending += [(f"{path}/{key}", each) for key, each in parts if type(each) not in ATOMS]


class Exchange:
    """One rank's part in it. `shards` has this rank's, by each of their paths."""

    def __init__(self, folder: RankFolder, shards: Mapping[str, Shard], *, has_failed: bool) -> None:
        self._folder, self._own, self._has_failed = folder, shards, has_failed
        self._refusal = ""
        distinct = {id(each): each for each in shards.values()}.values()
        size = sum(math.prod(each.shape) * each.local.element_size() for each in distinct)
        # The store holds the shards and the result for a while.
        if 2 * size > (free := shutil.disk_usage(folder.path).free):
            self._refusal = (
                f"the sharded tensors are {format_size(size)}, and making them whole needs twice that in the "
                f"store, which has {format_size(free)} free"
            )
        with files.publishing(folder.file(SHARDS, folder.attempt)) as file:
            sys.modules["torch"].save({} if self._refusal else {k: tuple(v) for k, v in shards.items()}, file)

    def whole(self, paths: Sequence[str]) -> Any:
        """Return, on the CPU, the tensor that has these paths here."""
        for path in () if self._refusal else paths:
            own = self._own[path]
            theirs = (Shard(*each[path]) for each in self._of_others if path in each)
            # Replicas have the same offset, and this rank's own counts.
            shards = {tuple(each.offset): each for each in (*theirs, own) if each.local.numel()}.values()
            is_alike = all(each.shape == own.shape and each.local.dtype == own.local.dtype for each in shards)
            if is_alike and sum(each.local.numel() for each in shards) == math.prod(own.shape):
                whole = own.local.new_empty(own.shape, device="cpu")
                for local, offset, _ in shards:
                    whole[tuple(slice(at, at + n) for at, n in zip(offset, local.shape, strict=True))] = local
                return whole
        why = (
            self._refusal or "it is sharded, and some rank has no such variable, or was ended before it saved"
        )
        raise pickle.PicklingError(f"{why}. {WAY_OUT}")

    @functools.cached_property
    def _of_others(self) -> list[dict[str, Any]]:
        own, load = self._folder, sys.modules["torch"].load
        others = (each for each in ranks.folders(own.job, own.attempt) if each.rank != own.rank)
        paths = (each.file(SHARDS, own.attempt) for each in others if self._await(each))
        return [load(path, "cpu", mmap=True, weights_only=True) for path in paths if files.reveal(path)]

    def _await(self, other: RankFolder) -> bool:
        own, deadline = self._folder, math.inf
        while SHARDS not in (written := other.written()):
            if self._has_failed or requests.read_interrupt(own, own.attempt):
                deadline = min(deadline, time.monotonic() + _PATIENCE_S)
            if (
                OUTCOME in written
                or own.signs_of_the_end()
                or (LEFT not in written and time.monotonic() > deadline)
            ):
                return False
            time.sleep(requests.look_interval(own) / 4)
        return True
