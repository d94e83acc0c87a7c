"""Updates objects in place. A cell's inputs and a module's objects are both updated through here."""

from __future__ import annotations

import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.instances import set_items
from nbexec.serialization.kinds import ATOMS, FAULTS


class Patch(NamedTuple):
    """A change to one object, as data that makes the same change to its twin."""

    target: Any  # the twin; in a stored result, its position among the paired objects
    how: str  # a word of its adapter's
    content: Any
    before: str = ""  # the signature of the state that the change started from


def apply(patches: Sequence[Patch], containers: Iterable[Any] = ()) -> list[tuple[Any, BaseException]]:
    """Apply each patch that can be, and return the targets of the others with their errors.

    `containers` are other objects that may have a target as a key.
    """
    refused: list[tuple[Any, BaseException]] = []
    for target, how, content, _ in patches:
        try:
            adapter_of(type(target)).apply(target, how, content)
        except FAULTS as error:
            refused.append((target, error))
    if any(may_change_hash(patch.target, patch.how) for patch in patches):
        for each in (*(patch.target for patch in patches), *containers):
            if type(each) in (dict, set) and not set(map(type, each)) <= ATOMS:
                set_items(each, tuple(each.items() if type(each) is dict else each))
    return refused


def may_change_hash(target: Any, how: str) -> bool:
    """Tell whether a patch may change its target's hash.

    If so, the dicts and sets that hold it have it under its old hash.
    """
    return how in ("attributes", "state") and type(type(target).__hash__) is types.FunctionType
