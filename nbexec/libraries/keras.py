"""Keras: a model pickles as a saved file, so it is compared and updated by its variables instead."""

from __future__ import annotations

import sys
from typing import Any

from nbexec.serialization.instances import ByOwnPickling
from nbexec.serialization.kinds import Comparison, Snapshot
from nbexec.store import digest


def _values(owner: Any) -> list[Any]:
    convert = sys.modules["keras"].ops.convert_to_numpy
    return [convert(each).copy() for each in getattr(owner, "variables", ())]


def _form(value: Any) -> tuple[Any, ...]:
    """Return what a patch cannot change."""
    layers = value._flatten_layers()
    return tuple(
        (each.name, each.built, len(each._layers)) for each in layers if not each.name.startswith("compile")
    )


class _Layers(ByOwnPickling):
    def snapshot(self, value: Any) -> Snapshot:
        optimizer = getattr(value, "optimizer", None)
        flags = [each.trainable for each in value._flatten_layers()]
        digests = [digest(each.tobytes()) for each in (*_values(value), *_values(optimizer))]
        return Snapshot((), repr(_form(value)), repr((digests, flags, optimizer and optimizer.get_config())))

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        if not change.same_arguments:
            return None
        optimizer = getattr(value, "optimizer", None)
        training = optimizer and (value.get_compile_config(), optimizer.built, _values(optimizer))
        history = getattr(value, "history", None)
        flags = [each.trainable for each in value._flatten_layers()]
        return "layer", (value.get_weights(), flags, training, history and (history.history, history.epoch))

    def apply(self, target: Any, how: str, content: Any) -> None:
        weights, flags, training, history = content
        for layer, is_trainable in zip(target._flatten_layers(), flags, strict=True):
            layer.trainable = is_trainable
        target.set_weights(weights)
        if training:
            config, is_built, values = training
            if not target.compiled or target.get_compile_config() != config:
                target.compile_from_config(config)
            if is_built and not target.optimizer.built:
                target.optimizer.build(target.trainable_variables)
            for variable, value in zip(target.optimizer.variables, values, strict=False):
                variable.assign(value)
        if history:
            target.history = sys.modules["keras"].callbacks.History()
            target.history.history, target.history.epoch = history
            target.history.set_model(target)


ADAPTERS = {"Layer": _Layers()}
