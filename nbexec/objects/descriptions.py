"""Describes a job's inputs and outputs as plain JSON, which outlives the values.

    7, 0.5, "adam", None     a small scalar stands for itself
    numpy.ones(100)          {"type": "numpy.ndarray", "size": 800}
    float("nan"), a date     its type and size, and its "text", since JSON has no such value
    {"lr": 0.1, "n": [1]}    its type and size, and its "scalars": {"lr": 0.1}

A table of jobs gets its columns from the same names, whether from descriptions or from values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import enum
import itertools
import math
import numbers
import pathlib
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.kinds import FAULTS, Kind, type_name
from nbexec.system.units import first_few, format_size

SCALARS = (numbers.Number, str, type(None), datetime.date, datetime.timedelta)
#: It stands for an input that another job has yet to make.
PENDING: Mapping[str, Any] = {"type": None, "size": None}
MOST_NAMES = 500

_TOLD_AS_TEXT = (*SCALARS, pathlib.PurePath, enum.Enum)
_LONGEST_TEXT = 200
_LARGEST_INT_BITS = 512
_SMALL_MAPPING = 50
_SAMPLE, _UNSAMPLED, _MOST_OPENED = 20, 100, 2000
_CONTAINERS = (list, tuple, dict, set, frozenset, bytearray)


def describe_all(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Describe each value by its name. Modules are left out."""
    wanted = ((name, each) for name, each in values.items() if not issubclass(type(each), types.ModuleType))
    return {str(name): describe(each) for name, each in itertools.islice(wanted, MOST_NAMES)}


def describe(value: Any) -> Any:
    """Describe one value. This changes nothing, takes a bounded time, and never fails."""
    cls = type(value)
    if value is None or cls is bool or (cls is int and value.bit_length() <= _LARGEST_INT_BITS):
        return value
    if (cls is float and math.isfinite(value)) or (cls is str and _is_short_text(value)):
        return value
    described: dict[str, Any] = {"type": type_name(value), "size": None}
    with contextlib.suppress(*FAULTS):
        if type(item := _item_of(value)) is not cls:
            return describe(item)
        described["size"], is_whole = _size_of(value)
        if issubclass(cls, _TOLD_AS_TEXT):
            text = str(value) if not (cls is str or cls is int) else ""
            described |= {"text": text} if text and _is_short_text(text) else {}
        elif not is_whole:
            described["may_be_larger"] = True
        if issubclass(cls, dict) and len(value) <= _SMALL_MAPPING:
            inner = (pair for pair in flattened(value, dict) if issubclass(type(pair[1]), _TOLD_AS_TEXT))
            if scalars := {name: describe(each) for name, each in itertools.islice(inner, MOST_NAMES)}:
                described["scalars"] = scalars
    return described


def describe_swept(value: Any) -> Any:
    """Describe a value that tells an item of a sweep from the others, so with a `text` where it can."""
    described = describe(value)
    if isinstance(described, dict) and (text := _spelling(value)) and _is_short_text(text):
        return described | {"text": text}
    return described


def _spelling(value: Any, depth: int = 2) -> str:
    """Write a function, a class, or a few numbers and words, as code would. Return "" for all else."""
    cls = type(value)
    if cls in (types.FunctionType, types.BuiltinFunctionType) or issubclass(cls, type):
        return str(value.__name__)
    if cls in (tuple, list) and depth and len(value) <= _SAMPLE:
        parts = [_spelling(each, depth - 1) for each in value]
        frame = "[{}]" if cls is list else "({},)" if len(parts) == 1 else "({})"
        return frame.format(", ".join(parts)) if all(parts) else ""
    # A secret would not be found in a text that has escapes.
    is_plain = cls in (type(None), bool, int, float, str) and describe(value) is value
    return repr(value) if is_plain and "\\" not in repr(value) else ""


def _is_short_text(text: str) -> bool:
    """A text with half of a character, as from a badly named file, would make a table of jobs fail."""
    return len(text) <= _LONGEST_TEXT and text.encode(errors="ignore").decode() == text


def _item_of(value: Any) -> Any:
    """Return Python's own number for one of NumPy, PyTorch or JAX, and anything else as it is."""
    is_array = hasattr(type(value), "item") and getattr(value, "shape", None) == ()
    return value.item() if is_array else value


def _size_of(value: Any) -> tuple[int, bool]:
    """Estimate a value's bytes from a sample of each container. Also tell whether all of it was seen."""
    total, seen, is_whole = 0.0, set[int](), True
    waiting = [(value, 1.0)]  # each with the number of objects that it stands for
    for each, weight in waiting:  # grows as it goes
        if id(each) in seen:
            continue
        if len(seen) == _MOST_OPENED:
            return int(total), False
        seen.add(id(each))
        cls = type(each)
        adapter = adapter_of(cls)
        if adapter.kind is Kind.CLASS:
            continue
        total += weight * ((own := adapter.size(each)) or object.__sizeof__(each))
        if adapter.kind in (Kind.CONSTANT, Kind.FUNCTION) or adapter.has_memory or adapter.holds_only_data:
            continue
        sample, step = _sample_of(each)
        if not own and all(part is cls for part in sample):  # compiled code has its content
            is_whole = False
        ids = [*map(id, sample)]
        for part in sample:
            if type(part) in _CONTAINERS and not part:  # a model's layers have thousands of those
                total += weight * step * sys.getsizeof(part)
            else:
                waiting.append((part, weight if step == 1 or ids.count(id(part)) > 1 else weight * step))
    return int(total), is_whole


def _sample_of(value: Any) -> tuple[Sequence[Any], float]:
    """Return some of an object's parts, and how many each stands for."""
    cls = type(value)
    if (cls is dict or cls is set) and len(value) > _UNSAMPLED:  # those have no quick way to the middle
        keys = list(itertools.islice(value, _SAMPLE))
        return keys + ([*map(value.get, keys)] if cls is dict else []), len(value) / _SAMPLE
    parts = value if cls is list or cls is tuple else list(adapter_of(cls).children(value))
    if len(parts) <= _UNSAMPLED:
        return parts, 1
    sample = parts[:: len(parts) // _SAMPLE | 1]  # odd, since keys and values may take turns
    return sample, len(parts) / len(sample)


# The columns of a table


def named_results(value: Any) -> Any:
    """Return a function's result as values by name."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or [f"result_{i}" for i in range(len(value))]
        return dict(zip(names, value, strict=True))
    if isinstance(value, Mapping) or (getattr(value, "ndim", 0) == 1 and hasattr(value, "items")):
        return value
    return {"result": value}


def flattened(values: Any, opened: type, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield each name and value. A small mapping of the class `opened` gives its own, as `name.key`."""
    for key, value in values.items():
        if issubclass(type(value), opened) and depth and len(value) <= _SMALL_MAPPING:
            yield from flattened(value, opened, f"{prefix}{key}.", depth - 1)
        else:
            yield f"{prefix}{key}", _item_of(value)


def scalars_in(described: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalars among some descriptions, named as `flattened` names them."""
    found = {}
    for name, each in described.items():
        if not isinstance(each, dict):
            found[name] = each
        elif "text" in each:
            found[name] = float(each["text"]) if each["type"] == "float" else each["text"]
        elif "scalars" in each:
            found |= {f"{name}.{key}": inner for key, inner in scalars_in(each["scalars"]).items()}
    return found


def in_words(described: Any) -> str:
    """Return a description as it is shown to a person."""
    if not isinstance(described, dict):
        return repr(described)
    if not described.get("type"):
        return "<not made yet>"
    if described.get("withheld"):
        return f"<{described['type']}, left out since it may be a secret>"
    if "text" in described:
        return str(described["text"])
    size = (
        ""
        if not described.get("size") or described["type"] == "function"
        else f", {format_size(described['size'])}"
    )
    size += " or more" if described.get("may_be_larger") else ""
    scalars = [f"{name}={in_words(each)}" for name, each in described.get("scalars", {}).items()]
    return f"<{described['type']}{size}>" + (f" with {first_few(scalars, 8)}" if scalars else "")
