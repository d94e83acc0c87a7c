"""What a pending job may set or change, and so what later cells must wait for."""

from __future__ import annotations

import builtins
import inspect
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.cells.analysis import effects, rules, syntax
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.analysis.footprint import Footprint
from nbexec.objects.reach import Reach
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.kinds import Kind

_ABSENT = object()


@dataclass
class Claims:
    names: set[str] = field(default_factory=set)  # that it may set or delete
    sure: set[str] = field(default_factory=set)  # that it sets if it succeeds
    provisional: set[str] = field(default_factory=set)  # still to come from upstream, and maybe mutable
    objects: dict[int, Any] = field(default_factory=dict)
    holders: dict[int, str] = field(default_factory=dict)  # the name that each object is claimed through
    guesses: set[str] = field(default_factory=set)  # holders that it uses, with no visible write
    open_ended: bool = False  # it may also set names that nothing tells beforehand
    entries: dict[int, set[Any]] = field(
        default_factory=dict
    )  # of the dicts among `objects` that it has in part
    outside: Footprint = field(default_factory=Footprint)
    _memory: Memory | None = None

    @classmethod
    def joined(cls, many: Iterable[Claims]) -> Claims:
        whole = cls()
        for each in many:
            whole.names |= each.names | each.provisional
            whole.sure |= each.sure
            whole.objects |= each.objects
            whole.holders |= each.holders
            whole.open_ended |= each.open_ended
            whole.outside.add(each.outside)
        return whole

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory(self.objects.values())
        return self._memory

    def hold(self, name: str, reach: Reach, *, guess: bool) -> None:
        self.objects |= reach.objects
        self.holders = dict.fromkeys(reach.objects, name) | self.holders
        if guess and reach.objects:
            self.guesses.add(name)

    def release(self, ids: Iterable[int]) -> None:
        for key in self.objects.keys() & ids:
            del self.objects[key], self.holders[key]
        self._memory = None

    def object_in(self, reach: Reach) -> str | None:
        if not self.objects:
            return None
        for key, keys in reach.entries.items():
            if key in self.objects and not self.entries.get(key, keys).isdisjoint(keys):
                return self.holders[key]
        for key in self.objects.keys() & (reach.objects.keys() | map(id, reach.classes)):
            return self.holders[key]
        shared = (other for array in reach.arrays for other in self.memory.sharing(array))
        return next((self.holders[id(other)] for other in shared), None)


@dataclass(frozen=True)
class Limits:
    also: tuple[str, ...] = ()  # --in
    out: tuple[str, ...] | None = None
    readonly: tuple[str, ...] = ()
    swept: tuple[str, ...] = ()
    gather: tuple[str, ...] = field(default=(), repr=False)  # the repr is in the keys of stored jobs


@dataclass
class Upstream:
    """What is known of the jobs that a job waits for, until they end."""

    claims: Sequence[Claims] = ()
    usages: Sequence[CellFacts] = ()  # of the functions that they define
    unsettled: Collection[str] = ()  # the names that they give values which may be mutable
    inputs: Sequence[Any] = ()  # which those values may hold


class CellInputs(NamedTuple):
    values: Mapping[str, Any]
    namespace: dict[str, Any]
    definitions: Sequence[Any]  # the notebook's functions and classes that the cell reaches through those
    only_data: bool  # they are known to hold nothing else, which saves a look
    entries: Mapping[str, list[Any]]  # see `Reach.add_names`


def of_cell(usage: CellFacts, limits: Limits, inputs: CellInputs, upstream: Upstream) -> Claims:
    values, namespace, definitions, *_ = inputs
    functions = [each for each in definitions if getattr(each, "__globals__", None) is namespace]
    usages = [usage, *map(syntax.of_function, functions), *upstream.usages]
    claims = Claims({name for each in usages for name in each.writes})
    claims.open_ended = bool(usage.stars) and limits.out is None and not limits.swept
    if limits.out is not None:
        claims.names = set(limits.out)
    elif limits.swept:
        given = {name for each in usages for name in each.reads} & {*values, *upstream.unsettled}
        claims.names -= {*(given - usage.guessed), *limits.swept, *(usage.writes - usage.variables)}
    claims.names.update(limits.gather)
    claims.sure = usage.sure & claims.names
    if limits.swept:
        return claims
    if limits.out is None:
        _hold_inputs(claims, usages, limits, inputs, upstream)
    else:
        for name in limits.out:
            claims.hold(name, Reach(namespace).add([values.get(name)]), guess=False)
    for name in limits.readonly:
        claims.release(Reach(namespace).add([values.get(name)]).objects)
    claims.provisional -= set(limits.readonly)
    claims.names -= set(limits.readonly) - usage.writes - set(limits.gather)
    return claims


def _hold_inputs(
    claims: Claims, usages: list[CellFacts], limits: Limits, inputs: CellInputs, upstream: Upstream
) -> None:
    values, namespace, definitions, only_data, entries = inputs

    def is_library(name: str) -> bool:
        value = values.get(name, getattr(builtins, name, _ABSENT))
        if value is _ABSENT:
            return name in usages[0].writes - usages[0].variables
        return isinstance(value, type | types.BuiltinFunctionType) or not _holds_own_code(value, namespace)

    aliases = {
        name: [s for signatures in syntax.of_function(value).functions.values() for s in signatures]
        for name, value in values.items()
        if type(value) is types.FunctionType and value.__globals__ is namespace and name != value.__name__
    }
    mutated = effects.mutated_roots(usages, aliases, is_library)
    used = {name for each in usages for name in each.used} | set(limits.also)
    results_written = {call.name for each in usages for call in each.calls if call.result in mutated}
    read = {name for each in usages for name in each.reads} | used
    for name in sorted(read - set(limits.readonly)):
        value = values.get(name)
        written = name in mutated or _is_bound_mutator(value)
        pending = name in upstream.unsettled
        written = written or (pending and name in results_written)
        if not pending and name not in used and _only_scalars(value, name, usages):
            continue
        kind = kind_of(type(value))
        if kind in (Kind.CLASS, Kind.FUNCTION) and not pending:  # not for being passed to what writes
            written = any(name in each.mutated for each in usages)
        if name in entries and type(value) is dict:
            whole, value = value, tuple(value.get(key) for key in entries[name])
            if written or not Reach(namespace).add([value]).only_data:
                claims.hold(name, _only_itself(whole), guess=not written)
                claims.entries[id(whole)] = set(entries[name])
        elif kind is Kind.CLASS and written:
            claims.hold(name, _only_itself(value), guess=False)
            value = [member for key, member in vars(value).items() if not key.startswith("__")]
        elif (kind is Kind.FUNCTION and not written) or (only_data and not written):
            value = None
        reach = Reach(namespace).add([value])
        pending = pending or any(each.object_in(reach) for each in upstream.claims)
        if written or pending or not reach.only_data:
            claims.hold(name, reach, guess=not written)
        if kind is Kind.FUNCTION and written:
            claims.hold(name, _only_itself(value), guess=False)
        if pending:
            # Until upstream ends, nothing tells which of its values hold which others.
            claims.provisional.update(upstream.unsettled)
            if written:
                claims.hold(name, Reach(namespace).add(upstream.inputs), guess=False)
    attributes = {name for each in usages for name in each.mutated_attributes}
    for definition in definitions:
        if isinstance(definition, type) and _sets_own_attributes(definition, namespace):
            claims.hold(definition.__name__, _only_itself(definition), guess=False)
        for value, written in _state_of(definition, namespace, mutated, attributes):
            reach = Reach(namespace).add([value])
            if written or not reach.only_data:
                claims.hold(definition.__name__, reach, guess=not written)


def _sets_own_attributes(cls: type, namespace: dict[str, Any]) -> bool:
    """Tell whether a method has a statement such as `Model.count += 1` or `cls.cache = ...`."""
    methods = (
        each.__func__ if type(each) in (classmethod, staticmethod) else each for each in vars(cls).values()
    )
    own = (each for each in methods if type(each) is types.FunctionType and each.__globals__ is namespace)
    itself = {"cls", cls.__name__, "type(self)", "self.__class__"}
    return any(itself & syntax.of_function(each).assigned_to for each in own)


def _only_itself(value: Any) -> Reach:
    reach = Reach({})
    reach.objects[id(value)] = value
    return reach


def _holds_own_code(value: Any, namespace: dict[str, Any]) -> bool:
    return kind_of(type(value)) is not Kind.CONSTANT and bool(Reach(namespace, {}).add([value]).functions)


def _is_bound_mutator(value: Any) -> bool:
    return type(value) is types.BuiltinFunctionType and "writes" in rules.effects_of(value.__name__)


def _only_scalars(value: Any, name: str, usages: list[CellFacts]) -> bool:
    """Tell whether each attribute read gives a stored constant. Nothing is called to find out."""
    for path in (path for usage in usages for path in usage.paths.get(name, ())):
        at = value
        for attribute in path:
            if kind_of(type(at)) is Kind.CONSTANT:
                break
            owner, at = at, inspect.getattr_static(at, attribute, _ABSENT)
            if type(at) is types.MemberDescriptorType and not isinstance(owner, type):
                at = getattr(owner, attribute, _ABSENT)
            if at is _ABSENT or hasattr(type(at), "__get__"):
                return False
        items = at if type(at) is tuple else [at]
        if any(kind_of(type(item)) is not Kind.CONSTANT for item in items):
            return False
    return True


def _state_of(
    definition: Any, namespace: dict[str, Any], mutated: set[str], attributes: set[str]
) -> Iterable[tuple[Any, bool]]:
    """Return what a function or class keeps between calls, and whether each part is visibly written to."""
    if isinstance(definition, type):
        yield from ((vars(definition)[name], True) for name in attributes & vars(definition).keys())
    elif definition.__globals__ is namespace:
        usage = syntax.of_function(definition)
        for name, cell in zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True):
            yield cell, name in mutated or name in usage.writes
        parameters = {root for many in usage.functions.values() for s in many for root in s.named.values()}
        defaults = (definition.__defaults__, definition.__kwdefaults__)
        if any(defaults):
            yield defaults, not mutated.isdisjoint(parameters)
