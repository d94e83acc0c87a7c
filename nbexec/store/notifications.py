"""Keeps the notifications that `notify` has asked for, until some process has sent each.

The jobs of one submit share a notification, and the last of them is its lead. It is a ticket in the store's
`notify` folder, which lists those jobs. Once they have all ended, any process may try to send it. Try N is a
file in the lead's folder that only one process can create, and only when try N-1 is over. It says which
addresses are settled, so none is told twice. The ticket goes when all are.
"""

from __future__ import annotations

import dataclasses
import os
import re
import time
from collections.abc import Sequence
from typing import Any

from nbexec.store import files
from nbexec.store.blobs import digest
from nbexec.store.dependencies import readiness
from nbexec.store.folder import JobFolder, Store
from nbexec.store.records import Environment, JobRecord, Outcome
from nbexec.store.sections import Meta
from nbexec.system import processes

LONGEST_TRY_S = 60
_MOST_TRIES = 10
_TICKET = re.compile(r"[0-9a-f]{12}\.[0-9a-f]{12}")  # the id of the job or sweep, and that of the lead
_TRY = re.compile(r"notify\.(\d+)\.json")


@dataclasses.dataclass
class Try:
    number: int = 0
    sender: dict[str, Any] = dataclasses.field(
        default_factory=dict
    )  # its identity and time, until the try is over
    #: By the digest of each address that needs no other try: why it may not have been told, or nothing.
    settled: dict[str, str] = dataclasses.field(default_factory=dict)
    problem: str = ""  # with the other addresses
    is_handed_over: bool = False  # behind `host`: the client has taken the notification home

    @property
    def is_under_way(self) -> bool:
        if not self.sender or processes.alive(self.sender) is False:
            return False
        return time.time() - self.sender["time"] < 2 * LONGEST_TRY_S


class Notification:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.lead = store.folder(name.partition(".")[2])
        self._path = f"{store.root}/notify/{name}"
        self._jobs: list[str] = []
        self._unended: list[str] = []

    @classmethod
    def of(cls, records: Sequence[JobRecord], store: Store) -> Notification:
        """Return the latest one of a job, or of a sweep's jobs. Nobody may have asked for it."""
        told = [record for record in records if record.meta.notice]
        last = max(told, key=lambda record: record.created) if told else records[-1]
        return cls(store, f"{last.group['id'] if last.group else last.id}.{last.meta.notice or last.id}")

    # Its ticket

    @property
    def is_pending(self) -> bool:
        return os.path.exists(self._path)

    def _ticket(self) -> dict[str, Any]:
        return files.read_note(self._path) or {}

    def add(self, job_ids: Sequence[str], **more: str) -> None:
        ticket = self._ticket()
        ticket |= {"jobs": [*dict.fromkeys([*ticket.get("jobs", ()), *job_ids])], **more}
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        files.publish(self._path, [files.encode(ticket)])

    def close(self) -> None:
        files.remove(self._path)

    def jobs(self) -> list[JobFolder]:
        return [*map(self.store.folder, self._ticket().get("jobs", ()))]

    def unsettled(self, last: Try) -> dict[str, str]:
        """Return the addresses that are still to be told, by digest."""
        blob = self._ticket().get("environment") or self.lead.record.environment
        addresses = {digest(each.encode())[:8]: each for each in self.store.read_environment(blob).notify}
        return {key: address for key, address in addresses.items() if key not in last.settled}

    def is_due(self, hopeful: set[str]) -> bool:
        """Tell whether its jobs have all ended. `hopeful` is as in `ending_of`."""
        if not self._unended:
            self._jobs = self._ticket().get("jobs", [])
            self._unended = list(self._jobs)
        while self._unended:
            folder = self.store.folder(self._unended[-1])  # the last is the likeliest not to have ended
            if folder.exists() and not ending_of(folder, hopeful):
                return False
            self._unended.pop()
        if not self.lead.exists():  # it was removed, or has yet to come to this side of `host`
            if not any(map(JobFolder.exists, self.jobs())):
                self.close()
            return False
        return len(self._jobs) >= max(1, self.lead.record.meta.notice_size)

    # The tries

    def last_try(self) -> Try:
        numbers = (int(found[1]) for found in map(_TRY.fullmatch, files.names_in(self.lead.path)) if found)
        if not (number := max(numbers, default=0)):
            return Try()
        kept = files.read_note(self._file(number)) or {}
        known = {key: kept[key] for key in kept.keys() & vars(Try())}
        return dataclasses.replace(Try(**known), number=number)

    def _file(self, number: int) -> str:
        return self.lead.file(f"notify.{number}.json")

    def begin(self, last: Try) -> Try | None:
        """Return the try that follows `last`, unless another process has it or the last is not over."""
        if last.is_under_way or last.is_handed_over:
            return None
        sender = {**processes.identity(), "time": time.time()}
        own = Try(last.number + 1, sender, dict(last.settled), last.problem)
        return own if files.publish_once(self._file(own.number), files.encode(vars(own))) else None

    def save(self, own: Try) -> None:
        files.publish(self._file(own.number), [files.encode(vars(own))])

    def end(self, own: Try, *, is_last: bool) -> None:
        own.sender = {}
        self.save(own)
        if is_last or own.number >= _MOST_TRIES:
            self.close()

    def hand_over(self) -> dict[str, Any] | None:
        """Give it up to the client across `host`, with what was sent from here. None means to ask again."""
        last = self.last_try()
        if self.lead.exists() and not last.is_handed_over:
            if not last.number and self.is_due(set()):  # this side tries first
                return None
            if not (own := self.begin(last)):
                return None
            own.is_handed_over = True
            self.end(own, is_last=True)
        self.close()
        return {"settled": last.settled, "problem": last.problem}

    def take_over(self, settled: dict[str, str], problem: str) -> None:
        own = Try(1, {}, settled, problem)
        files.publish_once(self._file(1), files.encode(vars(own)))
        if not self.unsettled(own):
            self.close()

    def troubles(self) -> list[str]:
        """Say what has gone wrong, in words that hold no address."""
        last = self.last_try()
        doubts = [] if last.is_under_way else [*filter(None, last.settled.values())]
        again = " It will be tried again." if self.is_pending else ""
        return doubts + [last.problem + again] * bool(last.problem)


def pending(store: Store) -> list[str]:
    return [name for name in files.names_in(f"{store.root}/notify") if _TICKET.fullmatch(name)]


def share(records: Sequence[JobRecord]) -> None:
    """Have jobs that are about to be created share a notification."""
    for record in records:
        record.meta = record.meta | Meta(notice=records[-1].id, notice_size=len(records))


def expect(folders: Sequence[JobFolder]) -> bool:
    """Enter new jobs in their tickets, and return whether any has one."""
    by_lead: dict[str, list[JobRecord]] = {}
    for folder in folders:
        if folder.record.meta.notice:
            by_lead.setdefault(folder.record.meta.notice, []).append(folder.record)
    for records in by_lead.values():
        Notification.of(records[:1], folders[0].store).add([record.id for record in records])
    return bool(by_lead)


def redirect(folders: Sequence[JobFolder], addresses: Sequence[str]) -> None:
    """Have a job or a sweep that was submitted earlier tell these addresses, in place of any others."""
    store = folders[0].store
    found = Notification.of([folder.record for folder in folders], store)
    blob = store.put_environment(Environment({}, [], {}, addresses))
    found.lead.note_script(blob)  # so that clean-up keeps it with the job
    found.add([] if found.is_pending else [folder.id for folder in folders], environment=blob)


def ending_of(folder: JobFolder, hopeful: set[str]) -> Outcome | None:
    """Return how a job has ended, or must end since a job upstream has failed.

    A scheduler drops such a job unrun, and only a client would write its outcome. `hopeful` gathers the ids
    of the jobs that were found to have no failure upstream, so that a long chain is walked once.
    """
    if outcome := folder.outcome():
        return outcome
    chain, seen = [folder], {folder.id}
    for link in chain:  # grows as it goes
        if link.id in hopeful or link.scan().started:
            continue
        for upstream in link.awaited():
            if upstream.id in seen:
                continue
            seen.add(upstream.id)
            if isinstance(ready := readiness(upstream), Outcome):
                return ready
            if not ready:
                chain.append(upstream)
    hopeful |= seen
    return None
