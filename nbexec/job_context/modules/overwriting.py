"""Makes a module's object in a job like the copy that came from the kernel."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

from nbexec.serialization import frames, instances
from nbexec.serialization.kinds import Kind, kind_of


class Overwriting:
    """Parts are replaced, since the one that is there now may have been a different object all along.

    With `deep` they are overwritten too, as a model's must be for its optimizer, unless they are `named`.
    """

    def __init__(self, named: Iterable[Any], twins: dict[int, Any], *, deep: bool) -> None:
        """`twins` has the named object that each copy stands for, by the copy's id."""
        self._named, self._twins, self._deep = set(map(id, named)), twins, deep
        self._targets: dict[int, Any] = {}  # by the id of the source, and by their own

    def overwrite(self, target: Any, source: Any) -> bool:
        """False if that cannot be done."""
        cls, targets = type(target), self._targets
        if cls is not type(source) or target is source or id(source) in targets:
            return target is source or targets.get(id(source)) is target
        if id(target) in targets:  # one object here, two there
            return False
        targets[id(source)] = targets[id(target)] = target
        if not self._fill(target, source):
            del targets[id(source)], targets[id(target)]
        return id(source) in targets

    def _fill(self, target: Any, source: Any) -> bool:
        cls = type(target)
        kind, base = kind_of(cls), instances.base_of(cls)
        if base:
            (items, attributes), (old, own) = instances.content_of(source), instances.content_of(target)
            if base is list:
                old = tuple(enumerate(old)) if len(old) == len(items) else ()
                items = tuple(item for _, item in self._merged(dict(old), enumerate(items)))
            else:
                items = self._merged(dict(old), items)
            instances.fill_container(
                target, (items, attributes and self._merged(dict(own or ()), attributes))
            )
        elif cls is set:
            target.clear()
            target.update(source)
        elif kind is Kind.TENSOR and (target.shape, target.dtype) == (source.shape, source.dtype):
            target.data.copy_(source.data)
            if target.is_leaf:
                target.requires_grad_(source.requires_grad)
        elif kind is Kind.ARRAY and (target.shape, target.dtype) == (source.shape, source.dtype):
            target[...] = source
        elif kind is Kind.FRAME:
            frames.fill_frame(target, source)
        elif kind is Kind.OBJECT and (instances.has_only_attributes(cls) or cls is types.SimpleNamespace):
            merged = self._merged(vars(target), vars(source).items())
            if instances.is_plain(cls):  # else what the copy lacks may only have been left out
                vars(target).clear()
            vars(target).update(merged)
        else:
            return False
        return True

    def _merged(self, old: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> tuple[Any, ...]:
        merged = []
        for key, new in items:
            if id(new) in self._twins:
                self.overwrite(self._twins[id(new)], new)
            elif self._deep and key in old and id(old[key]) not in self._named:
                self.overwrite(old[key], new)
            merged.append((key, self._targets.get(id(new), new)))
        return tuple(merged)
