from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nbexec.backends.base import refuse
from nbexec.client.watcher import watcher
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, SubmitError
from nbexec.pilot import rules
from nbexec.pilot.files import PilotFiles
from nbexec.pilot.link import HeadLink
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome, layout
from nbexec.supervisor.base import SupervisedBackend
from nbexec.supervisor.preload import Imports
from nbexec.system import processes
from nbexec.worker.process_tree import ProcessTree


def refuse_if_ended(carrier: JobFolder, options: Options) -> None:
    if not carrier.exists():
        raise SubmitError(f"The pilot {options.backend!r} has ended, and is gone from the store.")
    if ended := carrier.outcome():
        name = carrier.record.name
        raise SubmitError(
            f"The pilot {name!r} has ended ({ended.state}: {ended.reason.rstrip('.')}). Nothing was "
            f"submitted. Start another with nbexec.Pilot(name={name!r}, ...)."
        )


class PilotBackend(SupervisedBackend):
    options = frozenset({"gpus"})
    poll_interval = 0.5

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._imports = Imports()
        self._nodes: list[rules.Amounts] = []
        self._followed: Any = None
        self._unfinished: Callable[[], Sequence[JobFolder]] = list

    @functools.cached_property
    def _files(self) -> PilotFiles:
        return PilotFiles(self.site.store.folder(self.site.variant))

    @functools.cached_property
    def _link(self) -> HeadLink:
        return HeadLink(self._files, self.site.changed, self._link_closed)

    @property
    def parallelism(self) -> int:  # type: ignore[override]
        record = self._files.carrier.record
        asked = record.meta["nodes"] * record.options.get("cpus", 1)
        return sum(node["cpus"] for node in self._node_sizes()) or asked

    def check(self, options: Options) -> None:
        carrier = self._files.carrier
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
        if not self._node_sizes():
            self._explain_wait(folders)
        self.nudge(folders)
        for folder in folders:
            # Under a limit, a job counts as waiting until the head gives it its id.
            if not folder.record.limit_key and not (scan := folder.scan()).submitted:
                with contextlib.suppress(OSError):
                    folder.note_submitted(scan.attempt, rules.native_id(folder.id))

    def nudge(self, folders: Sequence[JobFolder]) -> None:
        with contextlib.suppress(FileNotFoundError):  # the pilot is gone from the store
            self._post({"jobs": [folder.id for folder in folders]})
        self._end_with_pilot(lambda: folders)

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        self._unfinished = folders
        if self._end_with_pilot(folders):
            return
        self._link.open()
        if self._followed is None:  # only a client that follows the carrier learns of its sudden end
            self._followed = watcher.follow(self._files.carrier)

    def warm_up(self) -> None:
        with contextlib.suppress(NbexecError, OSError):  # a submit will meet the same, and say so
            if self._imports.changed:
                self._post({})
            self._link.open()

    def close(self) -> None:
        self._link.close()

    def _node_sizes(self) -> list[rules.Amounts]:
        self._nodes = self._nodes or list((self._files.nodes() or {}).values())
        return self._nodes

    def _post(self, message: dict[str, Any]) -> None:
        with self._lock:
            if news := self._imports.news(self.site.store):
                message.update(client=self.site.store.client_id, warm=news)
            if message:
                self._files.post(message)
        self._link.wake_head()

    def _explain_wait(self, folders: Sequence[JobFolder]) -> None:
        carrier = self._files.carrier
        if carrier.exists():
            reason = f"waits for the pilot {carrier.record.name!r} to start"
            for folder in folders:
                folder.note_status(folder.scan().attempt, {"state": JobState.QUEUED, "reason": reason})

    def _link_closed(self) -> None:
        with contextlib.suppress(NbexecError, OSError):  # `tend` tries again
            self._end_with_pilot(self._unfinished)

    def _end_with_pilot(self, folders: Callable[[], Sequence[JobFolder]]) -> bool:
        """If the pilot has ended, end the jobs that its head did not."""
        carrier = self._files.carrier
        scan = carrier.scan()
        if scan.outcome:
            outcome = rules.outcome_for_jobs(carrier.record, scan.outcome)
        elif scan.empty and os.path.isdir(self.site.store.jobs_path):
            outcome = Outcome.stopped(Cause.LOST, f"its pilot ({carrier.id}) is gone from the store")
        else:
            return False
        left = folders()
        for folder in left:
            scan = folder.scan()
            running = scan.started and not scan.outcome
            if running and processes.alive(who := folder.start_of(scan.attempt) or {}):
                tree = ProcessTree(who["pid"])
                tree.send(signal.SIGKILL)
                tree.await_end()
            rules.give_up(folder, outcome)
        self.site.changed([folder.id for folder in left])
        return True
