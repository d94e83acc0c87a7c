"""A session holds the jobs that one agent looks after, and makes its link again whenever that drops."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from nbexec.backends.base import Site
from nbexec.configuration import config
from nbexec.errors import NbexecError, SubmitError
from nbexec.ssh import openssh, upload
from nbexec.ssh.endings import Endings, is_over
from nbexec.ssh.link import AgentLink
from nbexec.ssh.login import Login, RemotePython
from nbexec.ssh.upload import Supplier
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, requests
from nbexec.store.attempt_files import START
from nbexec.store.resident_files import HOLDINGS
from nbexec.store.sync import left, mirror, replicas
from nbexec.system.threads import start_thread

_TICK_S = 0.25
_RETRY_S = (1.0, 30.0)
_RETRY_REFUSED_S = 900.0
_LOGIN_CHECK_S = 3.0
_IDLE_S = 600.0

log = logging.getLogger("nbexec")


class AgentSession:
    def __init__(self, site: Site, remote: RemotePython) -> None:
        self.site = site
        self.host = str(site.host)
        self.remote = remote
        self.used = time.monotonic()
        self._link: AgentLink | None = None
        self._failure: Exception | None = None
        self._pause = _RETRY_S[0]
        self._retry_at = 0.0
        self._login_check_at = 0.0
        self._connecting = threading.RLock()
        self._sending = threading.Lock()
        self._unsent: dict[str, JobFolder] = {}  # they wait for a job elsewhere, or for the link
        self._followed: dict[str, JobFolder] = {}
        self._endings = Endings(site.store, self._on_published)
        self._supplier = Supplier(self._sending)
        self._users = 0  # downloads under way
        self._closed = threading.Event()
        start_thread(f"nbexec-{self.host}", self._serve)
        atexit.register(self._warn_of_unsent)

    @property
    def idle(self) -> bool:
        is_transferring = self._sending.locked() or self._endings.is_busy or self._users
        return not (self._followed or self._unsent or is_transferring)

    @property
    def problem(self) -> str:
        link = self._link
        if self.idle or (link and not link.down):
            return ""
        if link and link.no_room and str(self._failure or link.no_room) == link.no_room:
            return link.no_room
        why = self._failure or (link.down if link else "")
        return f"the link to {self.host} is down, and jobs there go on: {why}" if why else ""

    def connect(self) -> AgentLink:
        with self._connecting:
            self.used = time.monotonic()
            if self._link and not self._link.down:
                return self._link
            try:
                login = Login(self.host, self.remote)
                list(login.steps())
                link = AgentLink(login.shell, login.root, self.site.store, self._on_message)
                try:
                    link.ask("configure", settings=vars(config.settings()))
                    self._follow(link, list(self._followed.values()))
                except BaseException as error:
                    link.close(str(error) or "interrupted")
                    self._link = link
                    raise
            except (NbexecError, OSError) as error:
                refused = isinstance(error, openssh.LoginRefused)
                self._retry_at = time.monotonic() + (_RETRY_REFUSED_S if refused else self._pause)
                self._failure, self._pause = error, min(2 * self._pause, _RETRY_S[1])
                raise
            self._link, self._failure = link, None
            self._retry_at = time.monotonic() + self._pause  # in case it drops at once
            return link

    @contextlib.contextmanager
    def in_use(self) -> Iterator[AgentLink]:
        self._users += 1
        try:
            yield self.connect()
        finally:
            self._users -= 1

    def disconnect(self) -> None:
        if self._link:
            self._link.close("it was not in use")

    def close(self) -> None:
        atexit.unregister(self._warn_of_unsent)
        self._closed.set()
        self.disconnect()

    def _warn_of_unsent(self) -> None:
        store, unsent = self.site.store, list(self._unsent.values())
        if count := sum(f.record.client == store.client_id and not is_over(f) for f in unsent):
            print(
                f"nbexec: {count} job(s) are not on {self.host} yet. They go on while a kernel or "
                f"`nbexec wait` is running on {store.root}.",
                file=sys.stderr,
            )

    # Jobs

    def submit(self, folders: Sequence[JobFolder]) -> None:
        """Send jobs that are new, and all alike. If this raises, none of them was started."""
        link = self.connect()
        with self._sending:
            ready = [folder for folder in folders if self._ready(folder, link)]
            if len(ready) < len(folders) and "resident" in folders[0].record.options:
                raise SubmitError(
                    f"A job on a resident on {self.host} can wait only for jobs on that machine that may "
                    "still succeed. Nothing was submitted. Wait for the others first, as with `%jobs wait`."
                )
            if ready:
                self._start(link, ready, waiting=True)
            started = {folder.id for folder in ready}
            self._unsent.update({folder.id: folder for folder in folders if folder.id not in started})

    def adopt(self, folders: Sequence[JobFolder]) -> None:
        """Take over an earlier client's jobs. Return once their folders are current, or the link fails."""
        new = [f for f in folders if f.id not in self._followed and f.id not in self._unsent]
        with self._connecting, contextlib.suppress(NbexecError, OSError):
            self._followed.update({folder.id: folder for folder in new})
            if self._link and not self._link.down:
                self._follow(self._link, new)
            elif self._due():
                self.connect()

    def nudge(self, folders: Sequence[JobFolder]) -> None:
        """Tell the agent of new requests. With the link down, the next one carries them."""
        if not (self._link or self._failure):
            self.adopt(folders)
        if (link := self._link) and not link.down:
            with contextlib.suppress(openssh.LinkDown):
                link.ask("nudge", jobs=[_wanted_state(folder) for folder in folders])
                self._drop_ended(folders)

    def bring_wanted(self, folder: JobFolder) -> None:
        """Download in the background what is wanted of an ended job. A link that is down is awaited."""
        self._endings.bring_wanted(folder, self._link)

    def _drop_ended(self, folders: Sequence[JobFolder]) -> None:
        for folder in folders:
            if is_over(folder):
                self._followed.pop(folder.id, None)

    def _follow(self, link: AgentLink, folders: Sequence[JobFolder]) -> None:
        if not folders:
            return
        wanted = [{**_wanted_state(folder), "logs": mirror.log_sizes(folder)} for folder in folders]
        for job_id in link.ask("follow", jobs=wanted):
            if (folder := self._followed.pop(job_id, None)) is None or is_over(folder):
                continue
            if place := replicas.sent_to(folder):
                reason = f"it was sent to {place}, and is not in {link.place} now"
                self._conclude(folder, Outcome.stopped(Cause.LOST, reason))
            else:
                self._unsent[job_id] = folder
        self._drop_ended(folders)

    def _conclude(self, folder: JobFolder, outcome: Outcome) -> None:
        while not folder.outcome():  # there is nothing to retry it with
            folder.conclude(folder.scan().attempt, Outcome(**vars(outcome)))
        self.site.changed([folder.id])

    def _ready(self, folder: JobFolder, link: AgentLink) -> bool:
        """Tell whether all that the job waits for has succeeded, or is in the same store over there."""
        store, options = self.site.store, folder.record.options
        carrier = store.folder(options["pilot"]) if "pilot" in options else None
        if carrier and carrier.id in self._unsent:
            return False
        for job in folder.awaited():
            if job.outcome() is None:
                if replicas.sent_to(job) != link.place:
                    return False
            elif not job.lets_others_go or self._awaits_values(folder, job):
                return False
        return True

    def _awaits_values(self, folder: JobFolder, upstream: JobFolder) -> bool:
        """Tell whether they have yet to come from a third machine. A resident's job cannot stay unsent."""
        may_wait = upstream.id in folder.record.needs and "resident" not in folder.record.options
        return may_wait and bool(left.values_of(upstream)) and upstream.record.replica.host != self.host

    def _start(self, link: AgentLink, folders: Sequence[JobFolder], *, waiting: bool) -> None:
        upload.send(link, folders, waiting=waiting)
        held = folders[0].scan().held
        self._followed.update({folder.id: folder for folder in folders})
        try:
            link.ask("start", held=held)
        except openssh.LinkDown:
            return  # the next link tells whether they were started
        except NbexecError:
            for folder in folders:
                self._followed.pop(folder.id, None)
            raise
        for folder in folders:
            with contextlib.suppress(OSError):
                replicas.note_sent(folder, link.place)
        if not waiting and (changed := [f for f in folders if is_over(f) or f.scan().held != held]):
            self.nudge(changed)

    # On its own thread

    def _serve(self) -> None:
        while not self._closed.wait(4 * _TICK_S if self.idle else _TICK_S):
            try:
                self._work()
            except (NbexecError, OSError) as error:  # `problem` tells the user
                log.debug("The link to %s: %s", self.host, error)
            except Exception:
                log.exception("nbexec met an error with its link to %s, and carries on", self.host)
                self._closed.wait(_RETRY_S[1])

    def _work(self) -> None:
        self._supplier.reassure()
        self._endings.publish(self._link)
        if self.idle:
            if time.monotonic() - self.used > _IDLE_S:
                self.disconnect()
        elif self._link and not self._link.down:
            if time.monotonic() > self._retry_at:
                self._pause = _RETRY_S[0]
            self.used = time.monotonic()
            began = time.thread_time()
            self._send_unsent(self._link)
            self._closed.wait(min(2.0, 10 * (time.thread_time() - began)))  # a large sweep may wait for long
        elif self._due():
            try:
                self.connect()
            finally:
                self._endings.explain_wait(self.problem)

    def _due(self) -> bool:
        now = time.monotonic()
        if isinstance(self._failure, openssh.LoginRefused) and self._login_check_at <= now < self._retry_at:
            self._login_check_at = now + _LOGIN_CHECK_S
            return openssh.has_shared_connection(self.host)
        return now >= self._retry_at

    def _send_unsent(self, link: AgentLink) -> None:
        verdicts: dict[tuple[str, ...], bool] = {}  # the items of a sweep wait for the same jobs
        store, ready, sent = self.site.store, [], []
        for folder in list(self._unsent.values()):
            record = folder.record
            if (key := (record.client, *record.after, "", *folder.waived())) not in verdicts:
                # A live submitter may be in the middle of sending it.
                theirs = record.client != store.client_id and store.client_alive(record.client)
                verdicts[key] = not theirs and self._ready(folder, link)
            if is_over(folder):
                del self._unsent[folder.id]
            elif replicas.sent_to(folder):
                sent.append(self._unsent.pop(folder.id))
            elif verdicts[key]:
                ready.append(folder)
        if sent:
            self.adopt(sent)
        for _, alike in itertools.groupby(sorted(ready, key=lambda f: f.record.created), _batch_key):
            batch = list(alike)
            with self._sending:
                live = [folder for folder in batch if not (is_over(folder) or folder.cancelling)]
                try:
                    if live:
                        self._start(link, live, waiting=False)
                except openssh.LinkDown:
                    raise
                except NbexecError as error:
                    for folder in live:
                        self._conclude(folder, Outcome.stopped(Cause.SETUP, f"it was refused: {error}"))
                for folder in batch:
                    del self._unsent[folder.id]

    # On the link's thread

    def _on_message(self, link: AgentLink, header: mirror.Header, body: bytes) -> None:
        kind, store = header["do"], self.site.store
        if kind == "outcome":
            self._endings.add(header["job"], body)
            self._endings.publish(link)
        elif kind in link.receiver.KINDS:
            link.receiver.apply(header, body)
            if header["name"].endswith(START):
                self.site.changed([header["job"]])
            elif header["name"] == HOLDINGS and (save := store.folder(header["job"]).record.meta.restores):
                store.folder(save).mark_delivered()
        elif kind == "status":
            self._note_status(link, store.folder(header["job"]), header)
        elif kind == "need":
            self._supplier.answer(link, store.folder(header["job"]), header["token"], header["names"])
        elif kind == "offer":
            lacking = [name for name in header["blobs"] if not store.blobs.keep(name)]
            link.tell("collect", job_id=header["job"], blobs=lacking)
        elif kind == "undelivered":  # say, cancelled here while no link was up
            folders = map(store.folder, header["jobs"])
            link.tell(
                "forget",
                ids=[f.id for f in folders if left.was_released(f) or (f.outcome() and not _is_kept(f))],
            )

    def _note_status(self, link: AgentLink, folder: JobFolder, header: mirror.Header) -> None:
        with contextlib.suppress(FileNotFoundError):
            attempt, native_id = header["attempt"], header["native_id"]
            if not replicas.sent_to(folder):
                replicas.note_sent(folder, link.place)
            if native_id and native_id != (folder.submission(attempt) or {}).get("native_id"):
                folder.note_submitted(attempt, native_id)
            if header["status"]:
                folder.note_status(attempt, header["status"])
                self.site.changed([folder.id])

    def _on_published(self, folders: Collection[JobFolder]) -> None:
        ended = [folder for folder in folders if is_over(folder)]
        for folder in ended:
            self._followed.pop(folder.id, None)
        if ended and self._link:
            self._link.tell("forget", ids=[f.id for f in ended], kept=[f.id for f in ended if _is_kept(f)])
        self.site.changed([folder.id for folder in folders])


def _is_kept(folder: JobFolder) -> bool:
    return folder.exists() and left.is_needed_there(folder)


def _wanted_state(folder: JobFolder) -> dict[str, Any]:
    scan = folder.scan()
    wanted = {"id": folder.id, "held": scan.held, "cancel": scan.cancelling, "over": is_over(folder)}
    wanted["kept"] = wanted["over"] and _is_kept(folder)
    stops = requests.stops(folder) if scan.stop_asked else 0
    wanted["waived"] = sorted(folder.waived())
    return wanted | {"stops": stops, "questions": requests.questions(folder) if scan.started else {}}


def _batch_key(folder: JobFolder) -> tuple[object, ...]:
    return folder.record.options, folder.record.environment, folder.scan().held
