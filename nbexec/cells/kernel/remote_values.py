"""What the kernel knows of the values, and the changes to its own objects, that only a resident has."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from nbexec.cells.analysis.guesses import Guess
from nbexec.cells.kernel.name_states import Failed, Lost, Trouble
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.messages import Holdings, RemoteValue
from nbexec.job_context.state import outgoing
from nbexec.objects.reach import Reach, StandIn
from nbexec.objects.twins import Twins
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.array_overlap import Memory


class RemoteValues:
    """Stands for a resident as a `Place`. All that it has is as of the resident's last answer."""

    is_part = False

    def __init__(self, table: NameTable, name: str) -> None:
        self.name, self.title = name, f"the resident {name!r}"
        self.where = f"on {self.title}"
        self.table, self.twins = table, Twins(table.namespace)
        self.remote: dict[str, RemoteValue] = {}
        self.guesses: dict[str, Guess] = {}  # of those
        self._stale: dict[int, str] = {}  # by key, with why the change cannot come, if that is known
        self._unloadable: dict[int, str] = {}  # those among them whose changes came, but did not load
        self._in_modules: list[int] = []  # those that any code may get at
        self._stale_names: Sequence[str] = ()
        self._stale_memory: Memory | None = None
        self._deeper: Sequence[int] = ()  # see `Holdings`, also for the next
        self._within = RemoteValue()
        self._stand_ins: dict[str, StandIn] = {}
        # Every stand-in has this one object, since any two remote values may share a part.
        self._everything: list[Any] = []
        table.holders.append(self)

    @property
    def has_stale(self) -> bool:
        return bool(self._stale)

    @property
    def has_deeper(self) -> bool:
        return bool(self._deeper)

    def names(self) -> set[str]:
        """Return all that the resident may have bound."""
        raise NotImplementedError

    def names_there(self) -> set[str]:
        """Return the names whose latest values only the resident has."""
        return {*self.table.remote(self), *self._stale_names}

    def _objects(self, keys: Iterable[int]) -> list[Any]:
        return [self.twins.objects[key] for key in keys if key in self.twins.objects]

    # For searches

    def stand_in(self, name: str) -> StandIn:
        if name not in self._stand_ins:
            # Nothing is known yet of a value from an earlier kernel, so it may use any name.
            unknown = () if name in self.remote else sorted(self.names() - self.table.remote(self).keys())
            self._stand_ins[name] = self._stand_in_for(self.remote.get(name) or RemoteValue(reads=unknown))
        return self._stand_ins[name]

    def describe(self, name: str) -> tuple[str, int]:
        return self.remote.get(name, RemoteValue())[:2]

    def within(self) -> StandIn:
        return self._stand_in_for(self._within)

    def _stand_in_for(self, value: RemoteValue) -> StandIn:
        return StandIn([self._everything, *self._objects(value.keys)], value.reads, value.writes)

    def objects_for(self, reach: Reach) -> dict[int, Any]:
        """Return by key the paired objects that the answers to code with this reach may refer to."""
        found = reach.seen.keys() | reach.objects.keys()
        pairs = self.twins.objects.items()
        return {
            key: each for key, each in pairs if id(each) in found or not adapter_of(type(each)).can_change
        }

    def leads_further(self, reach: Reach) -> bool:
        """Tell whether some of these objects hold more on the resident than here."""
        is_deeper = any(id(each) in reach.seen for each in self._objects(self._deeper))
        return is_deeper or bool(self.stale_in(reach))

    def stale_in(self, reach: Reach) -> list[Any]:
        if not self._stale:
            return []
        stale = self._objects(self._stale)
        if self._stale_memory is None:
            self._stale_memory = Memory(stale)
        found = [each for each in stale if id(each) in reach.seen] + self._objects(self._in_modules)
        found += [each for array in reach.arrays for each in self._stale_memory.sharing(array)]
        return list({id(each): each for each in found}.values())

    def why_stale(self, value: Any) -> str:
        return self._stale.get(self.twins.keys.get(id(value), 0), "")

    # Answers

    def newly_stale(self, holdings: Holdings) -> list[Any]:
        return self._objects(holdings.stale.keys() - self._stale.keys())

    def note_patches(self, applied: Iterable[Any], failed: Iterable[tuple[Any, str]]) -> None:
        keys = self.twins.keys
        for each in applied:
            self._unloadable.pop(keys.get(id(each), 0), None)
        self._unloadable |= {keys[id(each)]: why for each, why in failed if id(each) in keys}
        self._set_stale(self._stale | self._unloadable)

    def note_holdings(self, holdings: Holdings) -> None:
        self.remote = {name: RemoteValue(*each) for name, each in holdings.remote.items()}
        self._stale_names, self._deeper = holdings.stale_names, holdings.deeper
        self._within = RemoteValue(*holdings.within)
        self._unloadable = {key: why for key, why in self._unloadable.items() if key not in holdings.stale}
        self._set_stale(holdings.stale | self._unloadable)
        # They are made at once, since they keep their objects paired.
        self._stand_ins = {name: self._stand_in_for(each) for name, each in self.remote.items()}

    def _set_stale(self, stale: Mapping[int, str]) -> None:
        stale = {key: why for key, why in stale.items() if key in self.twins.objects}
        if stale.keys() - self._stale.keys():
            ids = outgoing.ids_in_modules()
            self._in_modules = [key for key in stale if id(self.twins.objects[key]) in ids]
        self._in_modules = [key for key in self._in_modules if key in stale and not stale[key]]
        self._stale, self._stale_memory = stale, None
        self._stale_names = self._stale_names if stale else ()

    def forget(self, keys: Collection[int]) -> None:
        self.twins.forget(keys)
        self._set_stale(self._stale)

    # Losses. Each method returns the names that are lost.

    def lose(self, reasons: Mapping[str, str]) -> list[str]:
        self.table.mark({n: Lost(f"`{n}` was lost with {self.title}: {why}.") for n, why in reasons.items()})
        return sorted(reasons)

    def lose_pairs(self, keys: Collection[int], why: str) -> list[str]:
        stale = {id(each): each for each in self._objects(self._stale.keys() & set(keys))}
        memory, namespace = Memory(stale.values()), self.table.namespace
        troubles: dict[str, Trouble] = {}
        if stale:
            for name, value in list(namespace.items()):
                reach = Reach(namespace, {}).add([value] if name[:1] != "_" and name != "Out" else ())
                if name in self._stale_names or id(value) in stale:
                    trouble: Trouble = Lost(f"The latest `{name}` was lost with {self.title}: {why}.")
                else:
                    trouble = Failed(
                        f"A part of `{name}` is out of date: its changes were lost with {self.title}."
                    )
                if not stale.keys().isdisjoint(reach.seen) or any(map(memory.sharing, reach.arrays)):
                    troubles[name] = trouble
        self.table.mark(troubles)
        self.forget(keys)
        return sorted(name for name, each in troubles.items() if isinstance(each, Lost))

    def close(self, why: str) -> list[str]:
        lost = self.lose(dict.fromkeys(self.table.remote(self), why))
        lost += self.lose_pairs(list(self._stale), why)
        self.table.holders.remove(self)
        return lost
