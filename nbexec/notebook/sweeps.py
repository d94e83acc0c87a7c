"""Evaluates and packs the items of `--each`."""

from __future__ import annotations

import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from nbexec.cells.analysis import syntax
from nbexec.cells.kernel.submissions import Submission
from nbexec.client.submission import MAX_SWEEP_ITEMS
from nbexec.errors import OptionError, StoreError, SubmitError
from nbexec.job_context import randomness
from nbexec.job_context.state import extent
from nbexec.notebook import waits
from nbexec.notebook.session import Session
from nbexec.objects.fingerprint import Fingerprint
from nbexec.objects.reach import Reach
from nbexec.serialization import find_unpicklable
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import FAULTS
from nbexec.store import Blobs, digest


class _Packed(NamedTuple):
    name: str
    data: Any
    blobs: tuple[str, ...]
    digest: str


class Items:
    """The items of a cell. With no `--each` there is one, which binds nothing."""

    def __init__(self, session: Session, each: dict[tuple[str, ...], str], rerun: str | None) -> None:
        self._namespace = session.table.namespace
        self.values = {names: _evaluate(session, names, text, rerun) for names, text in each.items()}
        self.needed: set[str] = set()  # by the functions among them
        self.packages: set[str] = set()  # that they are from
        self._stored: list[list[list[_Packed]]] = []  # by flag, item and name
        if len(self) > MAX_SWEEP_ITEMS:
            raise SubmitError(
                f"A sweep takes at most {MAX_SWEEP_ITEMS:,} items, and this has more. Nothing was submitted. "
                "Let each item do more, or use Executor.map."
            )

    def __len__(self) -> int:
        return math.prod(map(len, self.values.values()))

    def pack(self, blobs: Blobs) -> None:
        self._stored = [
            [
                [self._pack(n, i, v, blobs) for n, v in zip(names, row, strict=True)]
                for i, row in enumerate(rows)
            ]
            for names, rows in self.values.items()
        ]

    def _pack(self, name: str, position: int, value: Any, blobs: Blobs) -> _Packed:
        try:
            dump = Dump(blobs, self._namespace, with_globals=False).write(value)
        except StoreError:
            raise
        except FAULTS as error:
            why = find_unpicklable.find(name, value, self._namespace) or error
            raise SubmitError(
                f"Cannot send item {position} of --each {name}: {why}.\nNothing was submitted. "
                f"{find_unpicklable.WAY_OUT}."
            ) from None
        self.needed.update(dump.pickler.needed)
        self.packages |= extent.packages_in(dump.pickler)
        # Their globals are among the cell's inputs, and count there.
        return _Packed(name, dump.finish(), dump.blobs, Fingerprint(self._namespace, {}).add(value).digest())

    def digest(self) -> str:
        return digest(repr([[part.digest for row in rows for part in row] for rows in self._stored]).encode())

    def __iter__(self) -> Iterator[tuple[dict[str, Any], list[str], str]]:
        for rows in itertools.product(*self._stored):
            parts = [part for row in rows for part in row]
            blobs = [blob for part in parts for blob in part.blobs]
            yield {part.name: part.data for part in parts}, blobs, "".join(part.digest for part in parts)


def _evaluate(
    session: Session, names: tuple[str, ...], expression: str, rerun: str | None
) -> list[tuple[Any, ...]]:
    flag = f"--each {','.join(names)}={expression}"
    try:
        code, reads = compile(expression, "<--each>", "eval"), syntax.of_cell(expression).reads
    except SyntaxError as error:
        raise OptionError(f"{flag} is not a Python expression: {error.msg}.") from None
    waits.check_reads(session, reads, waits.for_names(session, reads, rerun).names)
    try:
        value = eval(code, session.table.namespace)
        items = list(itertools.islice(value, MAX_SWEEP_ITEMS + 1))
    except FAULTS as error:
        raise OptionError(f"{flag} gives no items: {type(error).__name__}: {error}.") from None
    if not items:
        raise OptionError(f"{flag} has no items, so there is nothing to run.")
    return [_unpack(flag, len(names), *each) if names[1:] else each[1:] for each in enumerate(items)]


def _unpack(flag: str, count: int, position: int, item: Any) -> tuple[Any, ...]:
    try:
        parts = tuple(itertools.islice(item, count + 1))
    except TypeError:
        parts = (item,)
    if len(parts) != count or isinstance(item, Mapping | Set):  # those would give keys, or no order
        raise OptionError(
            f"{flag} needs {count} values in each item, in a tuple or a list, but item {position} is "
            f"{reprlib.repr(item)}. Nothing was submitted."
        )
    return parts


def generator_warnings(submission: Submission, namespace: dict[str, Any]) -> list[str]:
    names = []
    for name, value in submission.inputs.items():
        classes = set(map(type, Reach(namespace).add([value]).objects.values()))
        if any(adapter_of(cls).is_random_generator for cls in classes):
            names.append(name)
    return [randomness.copied_generator(names)] if names else []
