"""What a cell's job changes outside its variables: modules, settings and seeded generators."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.cells.analysis import footprint
from nbexec.job_context import settings
from nbexec.job_context.seeded import GeneratorWatch
from nbexec.job_context.state import applying, extent, packing, rule, selection
from nbexec.job_context.state.observing import CellWatch
from nbexec.job_context.state.selection import Chosen
from nbexec.job_context.tracking.baseline import Extent
from nbexec.job_context.tracking.tracker import tracker
from nbexec.objects.clock import Clock
from nbexec.serialization.kinds import FAULTS, quoted
from nbexec.serialization.message import Message
from nbexec.serialization.owned import Origin, package_of
from nbexec.serialization.pickling import plain_dumps


@dataclass
class Outside(Message):
    parcels: list[tuple[Any, ...]] = field(default_factory=list)
    settings: list[tuple[str, str, bytes]] = field(default_factory=list)  # see `settings.apply_change`
    labels: dict[str, str] = field(default_factory=dict)  # a change that is meant, by its name in a Footprint
    generators: dict[str, tuple[str | None, tuple[str, bytes]]] = field(default_factory=dict)
    resets: list[str] = field(default_factory=list)  # as in a Footprint
    changes: Sequence[Any] | None = None  # they are pickled with the variables, and put here once loaded

    def follows(self, generator: str, position: str | None) -> bool:
        """Tell whether the job's state of this generator comes after the one at `position`."""
        before = self.generators[generator][0]
        return (
            before in (None, position) or position is None or footprint.of_generator(generator) in self.resets
        )

    def apply_state(self, clock: Clock, time: int) -> None:
        applying.apply(self.changes or (), self.parcels, (clock, time))
        for name, key, data in self.settings:
            try:
                settings.apply_change(name, key, data, clock, time)
            except FAULTS as error:
                applying.say(f"A job's {name} setting {key!r} cannot be made here: {error}.")


class OutsideWatch:
    """Finds a cell's changes to modules, settings and generators.

    Make it in a job, just before the cell runs. Then call `stop`, and `pack`.
    """

    def __init__(
        self,
        within: Extent,
        generators: GeneratorWatch | None,
        *,
        has_starts: bool = False,
    ) -> None:
        self._generators = generators
        is_plain = within == extent.PLAIN
        self._settings = None if is_plain else settings.SettingsWatch(within)
        self._modules = None if is_plain else CellWatch(within, has_starts=has_starts)
        self.found = Outside()
        self.chosen: list[Chosen] = []
        self.warnings: list[str] = []

    def stop(self, words: set[str], resets: Iterable[str], *, is_elsewhere: bool) -> None:
        found = self.found
        if self._generators and (moved := self._generators.changes(words)):
            found.generators, found.resets = moved, sorted(resets)
        if self._modules:
            self.chosen, refused, _ = selection.choose(self._modules.changes())
            self.warnings += [
                f"The job changed {label}, but {why}, so here it is as it was. Make that change in a "
                "cell that starts with %%everywhere."
                for label, why in refused.items()
            ]
            self._modules.close()
        if self._settings:
            self._settings.close()
            for name, key, before, after in self._settings.changes():
                stays = name in ("working folder", "sys.path") and is_elsewhere
                if not stays and not (name == "environment" and key in tracker.imports.variables_set):
                    self._add_setting(name, key, before, after)

    def _add_setting(self, name: str, key: str, before: Any, after: Any) -> None:
        try:
            self.found.settings.append((name, key, plain_dumps((before, after))))
        except FAULTS as error:
            self.warnings.append(f"The job's {name} setting {key!r} cannot come back: {error}.")
            return
        if name == "environment":
            self.found.labels[footprint.of_variable(key)] = f"os.environ[{key!r}]"
        elif name == "working folder":
            self.found.labels[footprint.FOLDER] = "The working folder"
        elif settings.bears_on_values(name, key):
            self.found.labels[footprint.of_package(settings.package_of(name))] = f"The {name} setting {key!r}"

    def keep_only(self, ids: Container[int]) -> list[str]:
        """Drop the changes to all but these objects. Return those dropped in the user's modules."""
        dropped = [each for each in self.chosen if id(each.change.place.value) not in ids]
        self.chosen = [each for each in self.chosen if id(each.change.place.value) in ids]
        self.found.settings, self.found.labels, self.warnings = [], {}, []
        users = (each.change for each in dropped if each.change.place.root.origin is Origin.USER)
        return sorted(set(map(str, users)))

    def pack(
        self, objects: Callable[[], Container[int]]
    ) -> tuple[list[tuple[Any, ...]], dict[str, Any] | None]:
        """Return the changes that must be pickled with the variables, which have `objects`, and the rest."""
        shared = objects() if any(each.ids for each in self.chosen) else ()
        together, apart = packing.divide(self.chosen, shared, with_users=True)
        self.found.parcels = packing.parcels(apart)
        for each in self.chosen:
            if each.holds_notebook_code or rule.is_an_option(each.change):
                name = footprint.of_package(package_of(each.change.place.root.name))
                self.found.labels.setdefault(name, quoted([str(each.change)]))
        changes = [each.change.as_patch() for each in together]
        stored = {key: value for key, value in self.found.to_dict().items() if value}
        return changes, stored if stored or changes else None
