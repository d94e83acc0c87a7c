"""Checks jobs against one pilot, hands them to it, and ends those that it left."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

from nbexec.backends.base import refuse
from nbexec.carrier.inbox import Inbox
from nbexec.client.carriers import CarrierBackend
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, SubmitError
from nbexec.pilot import rules
from nbexec.pilot.files import PilotFiles
from nbexec.states import JobState
from nbexec.store import JobFolder, Outcome, layout
from nbexec.supervisor.preload import Imports


def refuse_if_ended(carrier: JobFolder, options: Options) -> None:
    if not carrier.exists():
        raise SubmitError(f"The pilot {options.backend!r} has ended, and is gone from the store.")
    if ended := carrier.outcome():
        name = carrier.record.name
        raise SubmitError(
            f"The pilot {name!r} has ended ({ended.state}: {ended.reason.rstrip('.')}). Nothing was "
            f"submitted. Start another with nbexec.Pilot(name={name!r}, ...)."
        )


class PilotBackend(CarrierBackend):
    options = frozenset({"gpus"})
    poll_interval = 0.5

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._imports = Imports()
        self._nodes: list[rules.Amounts] = []

    @property
    def parallelism(self) -> int:  # type: ignore[override]
        record = self._carrier.record
        asked = record.meta.nodes * record.options.get("cpus", 1)
        return sum(node["cpus"] for node in self._node_sizes()) or asked

    def check(self, options: Options) -> None:
        carrier = self._carrier
        refuse_if_ended(carrier, options)
        name = carrier.record.name
        if carrier.record.origin != self.site.store.origin:
            raise SubmitError(
                f"The pilot {name!r} serves the store that {self.site.store.root} was copied from. Nothing "
                f"was submitted. Start one here with nbexec.Pilot(name={name!r}, ...)."
            )
        refuse(name, options, layout.OPTIONS)
        for key in ("queue", "account", "native"):
            if getattr(options, key):
                raise OptionError(
                    f"A job in the pilot {name!r} cannot have {key!r}: the pilot has its allocation "
                    "already. Nothing was submitted. Give that option to nbexec.Pilot instead."
                )
        if why := rules.too_large(options.for_record(), carrier.record, self._node_sizes()):
            raise OptionError(
                f"The job is too large: {why}. Nothing was submitted. Ask for less, or start a larger pilot."
            )

    def hand_over(self, folders: Sequence[JobFolder]) -> None:
        if not self._node_sizes() and self._carrier.exists():
            reason = f"waits for the pilot {self._carrier.record.name!r} to start"
            for folder in folders:
                folder.note_status(folder.scan().attempt, {"state": JobState.QUEUED, "reason": reason})
        self.nudge(folders)
        for folder in folders:
            # Under a limit, a job counts as waiting until the head gives it its id.
            if not folder.record.limit_key and not (scan := folder.scan()).submitted:
                with contextlib.suppress(OSError):
                    folder.note_submitted(scan.attempt, rules.native_id(folder.id))

    def nudge(self, folders: Sequence[JobFolder]) -> None:
        self._post_imports()
        super().hand_over(folders)
        self._end_orphans(lambda: folders)

    def warm_up(self) -> None:
        with contextlib.suppress(NbexecError, OSError):  # a submit will meet the same, and say so
            self._post_imports()
            self._ring()

    def _node_sizes(self) -> list[rules.Amounts]:
        self._nodes = self._nodes or list((PilotFiles(self._carrier).nodes() or {}).values())
        return self._nodes

    def _post_imports(self) -> None:
        with self._lock:
            if news := self._imports.news(self.site.store):
                Inbox.of(self._carrier).post({"client": self.site.store.client_id, "warm": news})

    def _outcome_for(self, job: JobFolder, ended: Outcome) -> Outcome:
        return rules.outcome_for_jobs(self._carrier.record, ended)
