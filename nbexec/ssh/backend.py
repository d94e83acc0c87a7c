from __future__ import annotations

import dataclasses
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from nbexec.carrier.inbox import Inbox
from nbexec.client.downloads import OnPiece, RemoteLink
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, warn
from nbexec.pilot.backend import refuse_if_ended
from nbexec.ssh import download, sync
from nbexec.ssh.link import AgentLink
from nbexec.ssh.login import Login, RemotePython
from nbexec.ssh.openssh import LinkDown
from nbexec.ssh.session import AgentSession
from nbexec.store import JobFolder, Store
from nbexec.store.notifications import Notification
from nbexec.store.sync import fetch, replicas
from nbexec.store.sync.left import LeftFile
from nbexec.store.trace import Trace
from nbexec.supervisor.base import SupervisedBackend
from nbexec.worker.reuse import Purpose

_PROGRAMS = {"local": "", "slurm": "sbatch", "sge": "qsub", "htcondor": "condor_submit", "psij": ""}
_CARRIERS = ("pilot", "resident")
_IDLE_LINKS = 2  # sshd serves ten commands on one connection


_lock = threading.Lock()
_sessions: dict[tuple[Store, str | None], dict[RemotePython, AgentSession]] = defaultdict(dict)
os.register_at_fork(after_in_child=_sessions.clear)


class RemoteBackend(SupervisedBackend, RemoteLink):
    """The backends of one host share its sessions, and so a carrier's jobs go through the carrier's agent."""

    unreachable = LinkDown

    def __init__(self) -> None:
        self._remote_pythons: dict[tuple[str | None, str], RemotePython] = {}
        self._checked: object = None
        self._used: set[AgentSession] = set()

    @property
    def _carrier(self) -> JobFolder | None:
        is_carried = self.site.name.partition(":")[0] in _CARRIERS
        return self.site.store.folder(self.site.variant) if is_carried else None

    def synced_python(self, options: Options) -> str:
        self._check_supported(options)
        return sync.python_for(str(self.site.host), options)

    def check(self, options: Options) -> None:
        self._check_supported(options)
        if carrier := self._carrier:
            refuse_if_ended(carrier, options)
            if not replicas.sent_to(carrier):  # it waits for a job elsewhere
                return
        link = self._session_for(options).connect()
        if self._checked != (asked := (link, options.for_record())):
            self._check_remotely(link, options)
            self._checked = asked

    def _check_supported(self, options: Options) -> None:
        if self.site.name.partition(":")[0] not in (*_PROGRAMS, *_CARRIERS):
            raise OptionError(
                f"The backend {self.site.name!r} cannot be used together with `host`. Nothing was "
                f"submitted. Choose from: {', '.join(_PROGRAMS)}."
            )

    def _check_remotely(self, link: AgentLink, options: Options) -> None:
        name = options.backend
        asked, program = options.for_record(), "" if self._carrier else _PROGRAMS[name.partition(":")[0]]
        reply = link.ask("check", backend=name, options=asked, setup=options.setup, program=program)
        self.parallelism = reply["parallelism"]
        for text in reply["warnings"]:
            warn(f"On {self.site.host}: {text}")

    def hand_over(self, folders: Sequence[JobFolder]) -> None:
        for session, its_folders in self._by_session(folders).items():
            new: list[JobFolder] = []
            old: list[JobFolder] = []
            for folder in its_folders:
                ours = folder.record.client == self.site.store.client_id
                (new if ours and fetch.note_destination(folder, os.getcwd()) else old).append(folder)
            if new:
                self._submit(session, new)
            if old:
                session.adopt(old)

    def _submit(self, session: AgentSession, folders: Sequence[JobFolder]) -> None:
        """Send new jobs. A resident's queue is copied here, so that clients see the order of its jobs."""
        if not (self._carrier and "on" in folders[0].record.options):
            return session.submit(folders)
        inbox = Inbox.of(self._carrier)
        inbox.add(folders)
        try:
            return session.submit(folders)
        except BaseException:
            inbox.remove(folder.id for folder in folders)
            raise

    def knock(self, carrier: JobFolder) -> bool:
        """Tell whether a resident is ending."""
        with self._link_to(carrier) as link:
            return link.ask("knock", job_id=carrier.id)

    def take_notification(self, notification: Notification) -> dict[str, Any] | None:
        """Return what `Notification.hand_over` gives on that machine."""
        with self._link_to(notification.lead) as link:
            return link.ask("hand_over", name=notification.name)

    def ask_of_reuse(self, folder: JobFolder, purpose: Purpose) -> tuple[Trace | None, str]:
        """Return a job's trace, and why its machine would not have it stand in for a run, if it would not."""
        maker = folder.record.cached_from or folder.id
        if not (folder.record.cached_from or replicas.sent_to(folder)):
            return None, ""
        with self._link_to(folder) as link:
            changed = folder.read_environment().kernel
            trace, why = link.ask("objection", job_id=maker, purpose=purpose.name, changed=changed)
        return trace and Trace.from_json(trace), why

    def lacking_paths(self, options: Options, paths: Sequence[str]) -> list[str]:
        with self._session_for(options).in_use() as link:
            return link.ask("lacking_paths", paths=list(paths))

    def lacking_modules(self, options: Options, names: Sequence[str]) -> list[str]:
        with self._session_for(options).in_use() as link:
            return link.ask("lacking_modules", names=list(names))

    def bring_wanted(self, folder: JobFolder) -> None:
        self._session(self._remote_python(self._carrier or folder)).bring_wanted(folder)

    def download_value(self, folder: JobFolder, name: str, on_piece: OnPiece) -> None:
        with self._link_to(folder) as link:
            download.value(link, folder.store.blobs, name, on_piece)

    def download_file(self, wanted: LeftFile, on_piece: OnPiece, *, is_final: bool) -> str:
        with self._link_to(wanted.folder) as link:
            return download.file(link, wanted, on_piece, is_final=is_final)

    def find_files(self, folder: JobFolder, patterns: Sequence[str]) -> list[LeftFile]:
        with self._link_to(folder) as link:
            return download.matching(link, folder, patterns)

    def _link_to(self, folder: JobFolder) -> AbstractContextManager[AgentLink]:
        return self._session(self._remote_python(self._carrier or folder)).in_use()

    def nudge(self, folders: Sequence[JobFolder]) -> None:
        for session, its_folders in self._by_session(folders).items():
            session.nudge(its_folders)

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        for session in list(self._used):
            if problem := session.problem:
                raise LinkDown(problem)

    def close(self) -> None:
        with _lock:
            for session in _sessions.pop((self.site.store, self.site.host), {}).values():
                session.close()

    def diagnose(self, options: Options) -> Iterator[tuple[str, bool, str]]:
        """Yield each step for `nbexec doctor`, whether it works, and what was found or how to mend it."""
        if self._carrier:
            return
        if options.sync:
            try:
                options = dataclasses.replace(options, python=self.synced_python(options))
            except NbexecError as error:
                yield "sync", False, str(error)
                return
            yield "sync", True, f"{options.python} has this Python's packages"
        login = Login(str(self.site.host), RemotePython.of(options.python, options.setup, options.env))
        try:
            self._check_supported(options)
            for found in login.steps():
                yield login.step, True, found
            login.step = self.site.name
            link = AgentLink(login.shell, "", self.site.store, lambda *_: None)
            try:
                self._check_remotely(link, options)
            finally:
                link.close("the check is over")
            yield login.step, True, f"{self.site.host} takes jobs with these options"
        except NbexecError as error:
            yield login.step, False, str(error)

    def _session_for(self, options: Options) -> AgentSession:
        if carrier := self._carrier:
            return self._session(self._remote_python(carrier))
        return self._session(RemotePython.of(options.python, options.setup, options.env))

    def _session(self, remote: RemotePython) -> AgentSession:
        with _lock:
            sessions = _sessions[self.site.store, self.site.host]
            if remote not in sessions:
                idle = sorted((s for s in sessions.values() if s.idle), key=lambda s: -s.used)
                for session in idle[_IDLE_LINKS:]:
                    session.disconnect()
                sessions[remote] = AgentSession(self.site, remote)
            self._used.add(sessions[remote])
            return sessions[remote]

    def _remote_python(self, folder: JobFolder) -> RemotePython:
        python, _ = key = (folder.record.options.get("python"), folder.record.environment)
        if key not in self._remote_pythons:
            env = folder.read_login()
            self._remote_pythons[key] = RemotePython.of(python, env.setup, env.env)
        return self._remote_pythons[key]

    def _by_session(self, folders: Sequence[JobFolder]) -> dict[AgentSession, list[JobFolder]]:
        groups, carrier = defaultdict(list), self._carrier
        for folder in folders:
            groups[self._session(self._remote_python(carrier or folder))].append(folder)
        return groups
