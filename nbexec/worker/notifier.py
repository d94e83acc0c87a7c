"""Looks out for notifications that are due, and starts a process to send them.

Whatever outlives jobs has a notifier: the supervisor, a shepherd, a client, and the agent behind `host`. It
has a thread only while the store has a ticket. Apprise is never imported here, since a kernel's modules are
part of what its jobs are sent.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nbexec import boot
from nbexec.errors import NbexecError, OptionError
from nbexec.serialization import cell_sources
from nbexec.store import JobFolder, Store, job_kinds, notifications
from nbexec.store.notifications import Notification
from nbexec.system import processes
from nbexec.system.threads import start_thread

_SENDER = "nbexec.worker.send_notification"
_MOST_SENDERS, _MOST_FOR_A_SENDER = 2, 2000
_LOOK_S = 0.5
_TIME_SHARE = 0.01  # of this process's time that looking may take
_FIRST_PAUSE_S = 30.0  # before this process tries again; it doubles
_FOR_A_CLIENT_S = 3.0
_NODE_WAIT_S = 20.0

#: Asks the other side of `host` for `Notification.hand_over`, or raises `NotLinked`.
AskThere = Callable[[Notification], dict[str, Any] | None]

_checked: set[str] = set()


class NotLinked(Exception):
    """This process has no link to a job's machine."""


def check(addresses: Sequence[str]) -> None:
    """Refuse an address that Apprise does not take. Nothing is sent."""
    if _checked.issuperset(addresses):
        return
    asked = json.dumps(list(addresses))
    ran = subprocess.run(boot.command(_SENDER), input=asked, capture_output=True, text=True, check=False)
    if ran.returncode:
        raise OptionError(
            f"{ran.stdout.strip() or 'Apprise could not check `notify`.'} Nothing was submitted."
        )
    _checked.update(addresses)
    cell_sources.withheld.update(addresses)


@dataclass
class _Watched:
    notification: Notification
    due_since: float = 0.0
    next_try: float = 0.0
    pause: float = _FIRST_PAUSE_S


class Notifier:
    def __init__(self, patience_s: float = 0.0, ask_there: AskThere | None = None) -> None:
        """Make one that leaves the notification of a local job to the supervisor for `patience_s`."""
        self._patience_s, self._ask_there = patience_s, ask_there
        self._watched: dict[Store, dict[str, _Watched]] = {}
        self._senders: list[subprocess.Popen[bytes]] = []
        self._thread: threading.Thread | None = None
        self._lock, self._looking = threading.Lock(), threading.Lock()

    def watch(self, store: Store) -> None:
        """See to the store's notifications from now on, if it has any."""
        with contextlib.suppress(OSError), self._lock:
            if store not in self._watched and notifications.pending(store):
                self._watched[store] = {}
                self._thread = self._thread or start_thread("nbexec-notifier", self._serve)

    def forget(self, root: str) -> None:
        with self._lock:
            self._watched = {store: found for store, found in self._watched.items() if store.root != root}

    def sessions(self) -> list[int]:
        return [sender.pid for sender in self._senders]

    def finish(self, timeout: float) -> None:
        """Start a sender for all that is due, since this process is about to end. The senders live on."""
        deadline = time.monotonic() + timeout
        while self._watched and self._look(is_last=True, timeout=timeout) and time.monotonic() < deadline:
            time.sleep(_LOOK_S)

    def finish_on_node(self, job: JobFolder) -> None:
        """Send what the end of this job has made due, and wait for that, since all here ends with the job.

        That keeps the allocation, and the jobs that wait for it. So a client that is alive goes first.
        """
        with contextlib.suppress(OSError, NbexecError):
            if names := notifications.pending(job.store):
                self._send_from_node(job, names)
        deadline = time.monotonic() + _NODE_WAIT_S
        for sender in list(self._senders):
            with contextlib.suppress(subprocess.TimeoutExpired):
                sender.wait(max(0.0, deadline - time.monotonic()))

    def _send_from_node(self, job: JobFolder, names: list[str]) -> None:
        store, record = job.store, job.record
        outcome, own = job.outcome(), record.group["id"] if record.group else record.id
        ends_others = job_kinds.of(record).is_service or not (outcome and outcome.state == "done")
        names = [name for name in names if ends_others or name.startswith(own)]
        hopeful: set[str] = set()
        due = [each for name in names if _is_untried(each := Notification(store, name), hopeful)]
        deadline = time.monotonic() + (_FOR_A_CLIENT_S if due and store.client_alive(record.client) else 0)
        while due and time.monotonic() < deadline:
            time.sleep(_LOOK_S / 4)
            due = [each for each in due if not each.last_try().number]
        self._send(store, due)

    def _serve(self) -> None:
        while True:
            began = time.thread_time()
            self._look()
            with self._lock:
                for store in [each for each, found in self._watched.items() if not found]:
                    with contextlib.suppress(OSError):
                        if not notifications.pending(store):
                            del self._watched[store]
                if not self._watched:
                    self._thread = None
                    break
            time.sleep(max(_LOOK_S, (time.thread_time() - began) / _TIME_SHARE))
        for sender in list(self._senders):
            sender.wait()

    def _look(self, *, is_last: bool = False, timeout: float = -1) -> bool:
        """Send what is due. Return whether a notification waits for the other side of `host`."""
        if not self._looking.acquire(timeout=timeout):
            return False
        try:
            self._senders = [sender for sender in self._senders if sender.poll() is None]
            if len(self._senders) >= _MOST_SENDERS and not is_last:
                return False
            waits = [self._look_at(*each, is_last=is_last) for each in list(self._watched.items())]
            return any(waits)
        finally:
            self._looking.release()

    def _look_at(self, store: Store, watched: dict[str, _Watched], *, is_last: bool) -> bool:
        due, waits, hopeful = [], False, set[str]()
        for each in _refreshed(store, watched):
            try:
                if not _is_due(each, hopeful):
                    continue
                if not self._is_at_home(each.notification):
                    waits = True
                elif is_last or self._has_waited(each):
                    due.append(each.notification)
                    _postpone(each)
            except NotLinked:
                continue
            except Exception:  # a link that is down, or a damaged file, must not hold up the others
                _postpone(each)
        self._send(store, [each for each in due if each.is_pending])
        return waits

    def _is_at_home(self, notification: Notification) -> bool:
        """Tell whether it is this store's to send. Behind `host`, ask for it."""
        record = notification.lead.record
        if not record.replica.host or record.cached_from or notification.last_try().number:
            return True
        if not self._ask_there:
            raise NotLinked
        if sent_there := self._ask_there(notification):
            notification.take_over(**sent_there)
        return bool(sent_there)

    def _has_waited(self, watched: _Watched) -> bool:
        is_local = watched.notification.lead.record.backend == "local"
        is_early = is_local and time.monotonic() < watched.due_since + self._patience_s
        return not (is_early or watched.notification.last_try().is_under_way)

    def _send(self, store: Store, due: Sequence[Notification]) -> None:
        for start in range(0, len(due), _MOST_FOR_A_SENDER):
            some = due[start : start + _MOST_FOR_A_SENDER]
            try:
                self._senders.append(_start_sender(store, some))
            except OSError as error:
                for each in some:
                    with contextlib.suppress(OSError):
                        if own := each.begin(each.last_try()):
                            own.problem = (
                                f"The notification was not sent from {processes.HOST}: {error.strerror}."
                            )
                            each.end(own, is_last=False)


def _start_sender(store: Store, due: Sequence[Notification]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        boot.command(_SENDER, store.root, *(each.name for each in due)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={**os.environ, processes.HOST_VARIABLE: processes.HOST},
        start_new_session=True,
    )


def _is_due(watched: _Watched, hopeful: set[str]) -> bool:
    notification, now = watched.notification, time.monotonic()
    if not watched.due_since and now >= watched.next_try and notification.is_due(hopeful):
        watched.due_since, store = now, notification.store
        if not (store.check() and notification.lead.record.origin == store.origin):
            watched.next_try = math.inf  # a copy of a store tells nobody
    return bool(watched.due_since) and now >= watched.next_try


def _refreshed(store: Store, watched: dict[str, _Watched]) -> list[_Watched]:
    with contextlib.suppress(OSError):
        names = set(notifications.pending(store))
        for name in watched.keys() - names:
            del watched[name]
        watched |= {name: _Watched(Notification(store, name)) for name in names - watched.keys()}
    return list(watched.values())


def _postpone(watched: _Watched) -> None:
    watched.next_try, watched.pause = time.monotonic() + watched.pause, 2 * watched.pause


def _is_untried(notification: Notification, hopeful: set[str]) -> bool:
    try:
        is_due = notification.is_due(hopeful)
        return is_due and not (notification.lead.record.replica.host or notification.last_try().number)
    except (OSError, NbexecError):
        return False
