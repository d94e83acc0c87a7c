"""Packs calls of a function as the inputs of jobs."""

from __future__ import annotations

import builtins
import collections
import importlib
import itertools
import operator
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.configuration.options import Options
from nbexec.errors import StoreError, SubmitError, warn
from nbexec.functions.messages import CallInput
from nbexec.job_context import context, randomness
from nbexec.job_context.shipping import Named
from nbexec.job_context.state import extent
from nbexec.job_context.state.known import KnownState
from nbexec.job_context.state.outgoing import Outgoing
from nbexec.objects.fingerprint import Fingerprint
from nbexec.serialization import find_unpicklable
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.code import global_names
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.pickling import trial
from nbexec.serialization.references import Refer
from nbexec.store import Blobs, Meta, Payload, Store

Call = tuple[Sequence[Any], Mapping[str, Any]]
_LONG_TEXT = 1000
_FEW = 64  # shared arguments are also looked for in containers up to this long
_MOST_SHARED = 256


class ResultOf:
    """Stands for a job's result, anywhere in the arguments."""

    def __init__(self, job_id: str, *, is_plain: bool = False) -> None:
        self.job_id, self.is_plain = job_id, is_plain

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module("nbexec.worker.call").rebuild_result, (self.job_id,)


class PackedCall(NamedTuple):
    payload: Payload
    cache_key: str | None
    stream: str
    cleaners: list[Any]  # arguments that remove something when they are dropped, so they must outlive the job
    meta: Meta
    context: str  # the fingerprint of its modules and settings
    pickles: list[bytes]


def capture_context(
    blobs: Blobs,
    options: Options,
    imports: Iterable[str],
    state: Outgoing,
    known: KnownState | None = None,
    named: Named | None = None,
) -> context.Context:
    return context.capture(
        blobs,
        workdir=options.workdir,
        ship=options.ship,
        foreign=bool(options.host or options.python or options.container),
        host=options.host,
        named=named,
        imports=sorted(imports),
        state=state,
        known=known,
    )


def pack_calls(
    fn: Any,
    calls: Sequence[Call],
    store: Store,
    options: Options,
    *,
    batches: Sequence[int] | None = None,
    known: KnownState | None = None,
    files: Named | None = None,
) -> list[PackedCall]:
    """Pack one job's input for each call or, given the sizes of `batches`, for each batch."""
    stops = list(itertools.accumulate([1] * len(calls) if batches is None else batches))
    spans = list(zip([0, *stops], stops, strict=False))
    groups = [list(calls[start:stop]) for start, stop in spans]
    namespace = main_namespace()
    try:
        common, parts, imports, state = _dump(
            fn, groups, store.blobs, namespace, known, batched=batches is not None
        )
        keys = _keys(fn, groups, store, batches is not None) if options.cache else []
    except StoreError:
        raise
    except FAULTS as error:
        raise _refusal(fn, calls, namespace, error) from None
    job_context = capture_context(store.blobs, options, imports, state, known, files)
    for warning in job_context.warnings:
        warn(warning)
    whole = pickle.dumps((job_context.payload.data, common.data), 5)
    shared: bytes | str = whole
    needed = (*job_context.payload.blobs, *common.blobs)
    if len(groups) > 1:
        shared = store.blobs.put(shared)
        needed += (shared,)
    if batches is None:
        streams = randomness.next_streams(len(groups))
    else:  # an item's numbers do not depend on how the items were batched
        streams = randomness.next_streams(1) * len(groups)
    packed = []
    for number, (part, stream) in enumerate(zip(parts, streams, strict=True)):
        first = None if batches is None else spans[number][0]
        data = CallInput(shared, part.data, stream, first).dumps()
        payload = Payload(data, tuple(dict.fromkeys((*needed, *part.blobs))))
        label = stream if first is None else f"{stream}/{first}"
        packed.append(
            PackedCall(
                payload,
                keys[number] + job_context.fingerprint if keys else None,
                label,
                [*common.cleaners, *part.cleaners],
                job_context.meta,
                job_context.fingerprint,
                [data, whole],
            )
        )
    return packed


class _Part(NamedTuple):
    data: Any
    blobs: tuple[str, ...]
    cleaners: Sequence[Any] = ()


def _dump(
    fn: Any,
    groups: list[list[Any]],
    blobs: Blobs,
    namespace: dict[str, Any],
    known: KnownState | None,
    *,
    batched: bool,
) -> tuple[_Part, list[_Part], set[str], Outgoing]:
    """Pickle what all jobs share, and then what each has alone, which refers to that."""
    # The items of a batch must not share an argument, as they would share a module's own object.
    refer = Refer.TO_SINGLETONS if batched else Refer.TO_NAMED
    common = Dump(blobs, namespace, with_globals=True, refer=refer)
    parts, packages = [], set()
    if len(groups) == 1:
        common.write((fn, [], groups[0]))
        parts.append(_Part(None, ()))
    else:
        shared = {id(value): value for value in (fn, *_repeated(groups))}
        for group in groups:
            dump = Dump(blobs, namespace, with_globals=True, paired=list(shared.values()), refer=refer)
            packages |= _packages(dump.write(group))
            parts.append(_Part((len(shared), dump.finish()), dump.blobs, dump.pickler.cleaners))
            common.pickler.needed.update(dump.pickler.needed)
            common.pickler.imports |= dump.pickler.imports
            if len(parts) == 1:  # the others are likely to have the same classes
                shared.update((id(each), each) for each in dump.pickler.definitions if isinstance(each, type))
        common.write((fn, list(shared.values()), None))
    if known:
        common.pickler.needed.update(dict.fromkeys(_written_globals(common, namespace)))
    common.refer = Refer.TO_NAMED
    common.write_globals()
    if common.pickler.holds_generator and len(groups) > 1:
        names = [name for name, value in common.globals.items() if trial(value, namespace)[0].holds_generator]
        warn(randomness.copied_generator(names))
    # A global that the kernel lacks may be a value that the resident holds, of any library.
    beyond = None if known and _reads_unbound(common, namespace) else extent.PLAIN
    state = context.add_state(common, packages | _packages(common), alone=False, upstream=beyond, known=known)
    return _Part(common.finish(), common.blobs, common.pickler.cleaners), parts, common.pickler.imports, state


def _own_code(dump: Dump, namespace: dict[str, Any]) -> list[Any]:
    return [e.__code__ for e in dump.pickler.definitions if getattr(e, "__globals__", None) is namespace]


def _written_globals(dump: Dump, namespace: dict[str, Any]) -> list[str]:
    """List the globals that the functions set, and that can be sent.

    A resident keeps a function's value for a global only as long as the caller's stays the same.
    """
    names = {name for code in _own_code(dump, namespace) for name in global_names(code)[1]} & namespace.keys()
    return sorted(
        names.difference(find_unpicklable.failing({name: namespace[name] for name in names}, namespace))
    )


def _reads_unbound(dump: Dump, namespace: dict[str, Any]) -> bool:
    names = {name for code in _own_code(dump, namespace) for name in global_names(code)[0]}
    return bool(names - namespace.keys() - vars(builtins).keys())


def _packages(dump: Dump) -> set[str]:
    """Return the packages in a dump. Another job's result may be of any, unless that job used none."""
    packages = extent.packages_in(dump.pickler)
    if id(ResultOf) in dump.pickler.types:
        results = (each for _, each in dump.pickler.memo.copy().values() if type(each) is ResultOf)
        packages.update(() if all(each.is_plain for each in results) else ["pickle"])
    return packages


def arguments_of(calls: Sequence[Call]) -> list[Any]:
    """Return those of all the calls. There may be millions, so compiled code does the work."""
    named = (each.values() for each in filter(None, map(operator.itemgetter(1), calls)))
    return [*itertools.chain.from_iterable(itertools.chain(map(operator.itemgetter(0), calls), named))]


def _repeated(groups: list[list[Any]]) -> list[Any]:
    """Find the arguments, and the items of small arguments, that several jobs have."""
    counts: collections.Counter[int] = collections.Counter()
    found: dict[int, Any] = {}
    for group in groups:
        arguments = arguments_of(group)
        are_numbers = set(map(type, arguments)) <= ATOMS - {str, bytes}
        own = {} if are_numbers else {id(value): value for value in _sharable(arguments, 2)}
        counts.update(own.keys())
        found.update(own)
    return [found[key] for key, count in counts.most_common(_MOST_SHARED) if count > 1]


def _sharable(values: Iterable[Any], depth: int) -> Iterable[Any]:
    for value in values:
        cls = type(value)
        if cls in ATOMS:
            if cls in (str, bytes) and len(value) > _LONG_TEXT:
                yield value
        elif cls is not ResultOf and kind_of(cls) is not Kind.CONSTANT:
            small = cls in (list, tuple, dict) and len(value) <= _FEW
            if not (small and cls is tuple and depth):
                yield value
            if small and depth:
                yield from _sharable(value.values() if cls is dict else value, depth - 1)


def _keys(fn: Any, groups: list[list[Any]], store: Store, batched: bool) -> list[str]:
    def stand_in(value: Any) -> Any:
        if type(value) is not ResultOf:
            return None
        return ("result of", store.folder(value.job_id).record.cached_from or value.job_id)

    keys = []
    for group in groups:
        fingerprint = Fingerprint(main_namespace(), stand_in=stand_in)
        calls = tuple((args, tuple(named.items())) for args, named in group)
        keys.append(fingerprint.add(("call", batched, fn, calls)).digest())
    return keys


def _named_values(fn: Any, calls: Sequence[Call]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the function, and then each call's arguments by name, with words that say which call it is."""
    yield "", {getattr(fn, "__name__", "fn"): fn}
    for number, call in enumerate(calls):
        yield f" (item {number})" if len(calls) > 1 else "", named_arguments(fn, *call)


def named_arguments(fn: Any, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    code = getattr(fn, "__code__", None)
    parameters = code.co_varnames[hasattr(fn, "__self__") : code.co_argcount] if code else ()
    return {
        **{parameters[i] if i < len(parameters) else f"args[{i}]": a for i, a in enumerate(args)},
        **named,
    }


def _refusal(fn: Any, calls: Sequence[Call], namespace: dict[str, Any], error: BaseException) -> SubmitError:
    for where, values in _named_values(fn, calls):
        for culprit in find_unpicklable.find_with_globals(values, namespace):
            why = f" (read by {culprit.needed_by})" if culprit.needed_by else where
            return SubmitError(
                f"Cannot send `{culprit.name}`{why}: {culprit}.\n"
                "Nothing was submitted. Create that object inside the function, or in a cell that starts "
                "with %%everywhere."
            )
    name, why = getattr(fn, "__name__", "fn"), f"{type(error).__name__}: {error}"
    return SubmitError(f"Cannot send the call to {name}: {why}\nNothing was submitted.")
