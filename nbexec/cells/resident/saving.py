"""Writes all that a resident holds when it ends, and gives that to the next one.

The result has it in two forms, which share their large buffers. One is the answer to a fetch of everything,
for the kernel that it was paired with. The other stands alone, for any other process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.job_inputs import JobInputs
from nbexec.cells.messages import CellInput, CellResult, Holdings, RemoteValue, Saved, Update
from nbexec.cells.resident.namespace import ResidentNamespace
from nbexec.cells.resident.packing import ResidentPacker
from nbexec.errors import StoreError
from nbexec.objects.reach import Reach
from nbexec.serialization import find_unpicklable
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.references import Refer
from nbexec.store import JobFolder, Notes, Payload


class Loaded(NamedTuple):
    values: dict[str, Any]
    pairs: dict[int, Any]
    missing: dict[str, str]  # the names that cannot be loaded here, and why
    warnings: list[str]


def save(resident: ResidentNamespace, check: Callable[[bytes], object]) -> tuple[Payload, Notes]:
    """Return the resident's own result, and the notes of its outcome.

    `check` is given the result's data. If that or the save raises, the resident and the store are as before.
    """
    with resident.store.blobs.staging(), resident.restored_on_error():
        return _save(resident, check)


def _save(resident: ResidentNamespace, check: Callable[[bytes], object]) -> tuple[Payload, Notes]:
    namespace, twins = resident.namespace, resident.twins
    _find_all_changes(resident)
    values = {name: namespace[name] for name in sorted(resident.names) if name in namespace}
    pairs, only_here = dict(twins.objects), resident.variables()
    unsaved: dict[str, str] = {}
    try:
        dump = _dump(resident, values, pairs)
    except StoreError:
        raise
    except FAULTS:
        for name in find_unpicklable.failing(values, namespace):
            unsaved[name] = str(find_unpicklable.find(name, values.pop(name), namespace))
        for key in find_unpicklable.failing(pairs, namespace):
            del pairs[key]
        dump = _dump(resident, values, pairs)
    states = {key: tuple(twins.describe_state(pairs[key])) for key in resident.stale if key in pairs}
    remote = [name for name in resident.remote if name in values]
    saved = Saved(dump.finish(), remote, sorted(resident.of_functions.intersection(remote)), states)
    notes = Notes(
        saved={name: about for name, about in only_here.items() if name not in unsaved},
        unsaved={name: why for name, why in unsaved.items() if name in only_here},
        names=list(values),
        unpaired=sorted(twins.objects.keys() - pairs.keys()),
    )
    stale_names = sorted(resident.stale_names)
    packer = _fetch_of_everything(resident, remote, list(states))
    try:
        result, blobs = packer.pack(None)
        assert result.holdings
        result.holdings |= {"saved": saved.to_dict(), "stale_names": stale_names}
        check(data := result.dumps())
    except BaseException:
        packer.undo()
        raise
    return Payload(data, tuple(dict.fromkeys((*dump.blobs, *blobs)))), notes


def _find_all_changes(resident: ResidentNamespace) -> None:
    """Mark every changed pair as stale.

    A function or a thread may have changed an object that no cell has reached since.
    """
    twins = resident.twins
    changes = twins.changes_among(twins.objects.values(), skip=set(map(id, resident.stale_objects())))
    resident.stale |= {twins.keys[key]: "" for key in changes.ids}


def _dump(resident: ResidentNamespace, values: dict[str, Any], pairs: dict[int, Any]) -> Dump:
    arrays = {
        id(each): each for each in (*pairs.values(), *values.values()) if adapter_of(type(each)).has_memory
    }
    dump = Dump(
        resident.store.blobs,
        resident.namespace,
        with_globals=False,
        bases=Memory(arrays.values()),
        refer=Refer.TO_NAMED,
    )
    return dump.write((values, pairs)).hand_over()


def _fetch_of_everything(resident: ResidentNamespace, names: list[str], keys: list[int]) -> ResidentPacker:
    number = resident.applied + 1
    update = Update(resident.pairing, number, 0, [], (), [], [], [], {}, True, names, keys)
    sent = CellInput("", (), [], [], (), {}, None, (), [], None)
    return ResidentPacker(resident, JobInputs(resident.store, sent, resident.namespace), update, CellFacts())


def read(folder: JobFolder) -> tuple[Holdings, Saved]:
    payload = folder.read_result()
    assert payload
    holdings = Holdings.from_dict(CellResult.loads(payload.data).holdings or {})
    return holdings, Saved.from_dict(holdings.saved or {})


def load(folder: JobFolder, saved: Saved, namespace: dict[str, Any], *, takes_over: bool) -> Loaded:
    loader = Loader(folder.store.blobs, namespace, takes_over=takes_over)
    values, pairs = loader.load(saved.packed, tolerant=True)

    def why(value: Any) -> str | None:
        return loader.broken.among(Reach(namespace, {}).add([value]).seen) if loader.broken else None

    missing = {name: reason for name, value in values.items() if (reason := why(value))}
    values = {name: value for name, value in values.items() if name not in missing}
    return Loaded(
        values, {key: each for key, each in pairs.items() if not why(each)}, missing, loader.warnings
    )


def restore(resident: ResidentNamespace, folder: JobFolder) -> bool:
    """Go on where an earlier resident ended, also with its pairing. Return whether all could be loaded."""
    holdings, saved = read(folder)
    loaded = load(folder, saved, resident.namespace, takes_over=False)
    resident.pair_with(holdings.pairing)
    resident.applied = holdings.applied
    resident.bind(loaded.values)
    resident.twins.add(0, loaded.pairs)
    for key in saved.states.keys() & loaded.pairs.keys():
        resident.twins.restore_state(loaded.pairs[key], saved.states[key])  # type: ignore[arg-type]
        resident.stale[key] = ""
    resident.remote = {name: RemoteValue() for name in saved.remote if name in loaded.values}
    resident.of_functions = resident.remote.keys() & saved.of_functions
    resident.stale_names = set(holdings.stale_names)
    resident.measure_all(resident.remote)
    resident.warnings += [
        f"`{name}`, which the earlier resident saved, cannot be loaded on this one ({why}). "
        f"`%jobs attach {folder.id}` brings it into the kernel."
        for name, why in loaded.missing.items()
        if name in saved.remote
    ]
    return not loaded.missing
