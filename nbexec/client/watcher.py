"""One thread reads the folders of all unfinished jobs, and carries out the state machine's decisions."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from nbexec.backends.base import Site, Status
from nbexec.client import callbacks, housekeeping, registry
from nbexec.client.callbacks import log
from nbexec.client.handle import Driver, JobHandle
from nbexec.client.scheduler_driver import SchedulerDriver
from nbexec.client.state_machine import Action, Decision, Facts, decide
from nbexec.client.supervisor_driver import SupervisorDriver
from nbexec.configuration import config
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome, Scan, Store, notifications, requests, revealing
from nbexec.store.clients import HEARTBEAT_S
from nbexec.store.dependencies import readiness
from nbexec.store.notifications import Notification
from nbexec.store.resident_files import ResidentFiles
from nbexec.store.sync import left
from nbexec.supervisor.base import SupervisedBackend
from nbexec.system.threads import start_thread
from nbexec.worker.notifier import Notifier, NotLinked

_QUICK_TICK_S, _HURRY_S = 0.02, 2.0  # just after a change that only the files can tell us of
_TICK_S = 0.1
_EAGER_S = 10.0  # after any change, look this often for a while; then at the slower pace
_SLOW_TICK_S = 0.5
_IDLE_LOOKS_PER_S = 100  # at jobs that have not started, unless that leaves some unseen for long
_IDLE_ROUND_S = 10.0
_NOTIFY_AFTER_S = 1.0  # the supervisor goes first, since a kernel's child briefly shares its open files
_ANNOUNCED_ROUNDS = 10  # jobs whose changes we are told of are in one round of so many


class Watcher:
    #: In Jupyter's server, others' jobs get no driver: it launches, concludes, downloads and cleans nothing.
    only_reads = False

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tracked: dict[str, JobHandle] = {}  # the handles of unfinished jobs, by folder
        self.drivers: dict[tuple[Store, str, str | None], Driver] = {}
        self.notifier = Notifier(_NOTIFY_AFTER_S, self._ask_there)
        self._disks: dict[Store, int] = {}
        self._unusable: dict[str, str] = {}  # backends, and why; looking for one is slow
        self._active: dict[JobHandle, None] = {}  # these are read at every tick, and the others in turn
        self._round: deque[JobHandle] = deque()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._rounds = 0
        self._last_change = 0.0
        self._hurry_until = 0.0

    def driver(self, store: Store, options: Options) -> Driver:
        name = options.carrier or options.backend
        key = (store, name, options.host)
        if key not in self.drivers:
            config.settings()  # a bad one is for the user to hear of, not for a thread of ours
            site = Site(name, store, options.host, partial(self._changed, store))
            backend: Any = registry.create(site, is_carrier=bool(options.carrier))
            make = SupervisorDriver if isinstance(backend, SupervisedBackend) else SchedulerDriver
            self.drivers.setdefault(key, make(backend, self.lock, self.refresh))
            self._unusable.pop(options.backend, None)
            self._start()
            self.notifier.watch(store)
        return self.drivers[key]

    def _ask_there(self, notification: Notification) -> dict[str, Any] | None:
        """Take a notification over from its machine, but reach none that this process has no use for."""
        store, record = notification.store, notification.lead.record
        if not any(key[::2] == (store, record.replica.host) for key in list(self.drivers)):
            raise NotLinked
        backend: Any = self.driver(store, Options.from_record(record.backend, record.options)).backend
        return backend.take_notification(notification)

    def follow(self, folder: JobFolder, *, driver: Driver | None = None) -> JobHandle:
        """Track a job and all that it waits for. Give `driver` only for a job just created."""
        with self.lock:
            if folder.path in self.tracked:
                return self.tracked[folder.path]
            if driver is None and (scan := folder.scan()).outcome:
                job, decision = JobHandle(folder), decide(Facts(scan))
                job.scan, job.reason = scan, decision.reason
                job.enter([*decision.passed, decision.state])
                return job
            found = [self._add(folder, driver)]
            for job in found:  # grows as it goes, since a chain may be thousands long
                found += self._link(job)
            if driver is None:
                self.refresh(reversed(found))
            self._start()
            return found[0]

    def _add(self, folder: JobFolder, driver: Driver | None) -> JobHandle:
        job, record = JobHandle(folder), folder.record
        job.driver = driver
        if folder.store not in self._disks:
            with contextlib.suppress(OSError):
                self._disks[folder.store] = os.stat(folder.store.root).st_dev
        if driver is None and self.only_reads:
            job.only_read, job.driven = True, False
            return self.tracked.setdefault(folder.path, job)
        if driver is None and record.backend not in self._unusable:
            try:
                job.driver = self.driver(folder.store, Options.from_record(record.backend, record.options))
            except (NbexecError, ImportError) as error:
                self._unusable[record.backend] = f"its backend cannot be used here: {error}"
        job.trouble = self._unusable.get(record.backend, "")
        if driver is None and record.meta.notice:
            self.notifier.watch(folder.store)
        job.driven = record.origin == folder.store.origin
        self.tracked[folder.path] = job
        if job.driver and job.driven:
            job.driver.take(job, new=driver is not None)
        return job

    def _link(self, job: JobHandle) -> list[JobHandle]:
        added = []
        for folder in job.folder.awaited():
            if (upstream := self.tracked.get(folder.path)) is None:
                if folder.lets_others_go:
                    self._await_download(job, folder)
                    continue
                if isinstance(ready := readiness(folder), Outcome):
                    job.broken = ready
                    continue
                try:
                    upstream = self._add(folder, None)
                except NbexecError as error:
                    job.broken = Outcome.stopped(Cause.UPSTREAM, str(error))
                    continue
                added.append(upstream)
            job.upstream[upstream] = None
            upstream.dependents.append(job)
        return added

    def _await_download(self, job: JobHandle, upstream: JobFolder) -> None:
        """Have what a job needs brought from another machine, where its upstream job is done."""
        outcome, host = upstream.outcome(), job.record.replica.host
        if job.only_read or job.scan.started:
            return
        if not (outcome and (outcome.notes.deferred or outcome.notes.left)):
            return
        try:
            if (record := upstream.record).replica.host in (None, host):
                return
            if host and upstream.id in job.record.needs and left.values_of(upstream):
                left.want(upstream, [left.VALUES])  # they go on from here
            if readiness(upstream) is not True:
                job.fetching.append(upstream)
                backend = self.driver(
                    upstream.store, Options.from_record(record.backend, record.options)
                ).backend
                if isinstance(backend, SupervisedBackend):
                    backend.bring_wanted(upstream)
        except (NbexecError, OSError) as error:
            job.broken = Outcome.stopped(
                Cause.UPSTREAM, f"it cannot get what job {upstream.id} made: {error}"
            )

    def _update_waits(self, job: JobHandle) -> None:
        """Drop the upstream jobs that were waived, and the downloads that are over."""
        waived = job.folder.waived()
        for upstream in [each for each in job.upstream if each.id in waived]:
            del job.upstream[upstream]
            upstream.dependents.remove(job)
        ready = {each: readiness(each) for each in job.fetching if each.id not in waived}
        job.fetching = [each for each in ready if ready[each] is False]
        job.broken = job.broken or next((each for each in ready.values() if isinstance(each, Outcome)), None)

    def drive(self, job: JobHandle) -> None:
        """Let a job of a copied store start, since the user has asked for it."""
        with self.lock:
            chain = [job]
            for link in chain:
                if not link.driven and link.driver:
                    link.driven = True
                    link.driver.take(link, new=False)
                    chain += link.upstream
            self.refresh(chain)

    def forget(self, job: JobHandle) -> None:
        with self.lock:
            self._active.pop(job, None)
            if job.driver:
                job.driver.drop(job)
            self.tracked.pop(job.folder.path, None)

    def _changed(self, store: Store, job_ids: Collection[str]) -> None:
        with self.lock:
            self.refresh(filter(None, (self.tracked.get(f"{store.jobs_path}/{i}") for i in job_ids)))

    def refresh(self, jobs: Iterable[JobHandle]) -> None:
        """Read these jobs' folders now, and those of the jobs that this affects."""
        with self.lock:
            work = deque(jobs)
            while work:
                job = work.popleft()
                if self.tracked.get(job.folder.path) is job:
                    try:
                        work += self._step(job)
                    except (OSError, NbexecError) as error:  # say, a full disk; the next look tries again
                        job.reason = f"its folder cannot be used: {error}"
                        self._active[job] = None

    def _step(self, job: JobHandle) -> list[JobHandle]:
        """Return the jobs to look at next."""
        known, last_scan = job.native_id, job.scan
        self._read(job)
        if job.scan.waived or job.fetching:
            self._update_waits(job)
        decision = decide(self._facts(job, last_scan))
        is_news = decision.state is not job.state or not job.been or decision.state.final
        job.reason = decision.reason
        job.enter(decision.passed)
        if job.driven and decision.action not in (None, Action.LAUNCH):
            self._act(job, decision)
            return [job]
        if job.driver and job.driven:
            job.driver.note(job, ready=decision.action is Action.LAUNCH)
        if is_news:
            self._speed_up(unannounced=not job.supervised)
        if decision.state.final:  # before anything that has waited for it goes on
            revealing.written_by(job.folder, job.outcome)
        job.enter([decision.state])
        if decision.state.final:
            return self._retire(job)
        starting = job.status and job.status.state is JobState.RUNNING
        if job.scan.started or starting or job.fetching or job.gone_since is not None:
            self._active[job] = None
        else:
            self._active.pop(job, None)
        return job.dependents if job.native_id != known else []

    def _read(self, job: JobHandle) -> None:
        folder, scan = job.folder, job.folder.scan()
        if scan.empty and not os.path.lexists(folder.path) and self._is_mounted(folder.store):
            why = (
                f"its folder {folder.path} was deleted or moved. A job cannot follow a folder that is renamed"
            )
            scan = scan._replace(outcome=Outcome.stopped(Cause.LOST, why))
        if scan.outcome is None and (scan.attempt != job.scan.attempt or (job.token and not scan.submitted)):
            job.leave_backend()
        job.scan = scan
        has_notice = scan.noticed and not scan.outcome
        job.notice = requests.read_notice(folder, scan.attempt) if has_notice else requests.Notice()
        if job.notice.phase == "staying" and job.record.replica.host and not job.only_read:
            ResidentFiles(folder).follow_refusal()
        if scan.outcome:
            return
        if scan.submitted and job.native_id is None and (submission := folder.submission(scan.attempt)):
            job.native_id, job.token = submission.get("native_id"), submission.get("token")
        if scan.noted and (job.status is None or job.supervised):
            note = folder.read_status(scan.attempt) or {}
            if note.get("token", job.token) == job.token:
                state, reason = note.get("state"), note.get("reason", "")
                with contextlib.suppress(ValueError):
                    job.status = Status(state, reason, stuck=note.get("stuck", False))

    def _is_mounted(self, store: Store) -> bool:
        """Tell whether the store's disk is there."""
        # A disk that is unmounted for a while takes the store's parents with it, up to another disk.
        path = os.path.dirname(store.root)
        if os.path.isdir(path):
            return True
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return os.stat(path).st_dev == self._disks.get(store)

    def _facts(self, job: JobHandle, last_scan: Scan) -> Facts:
        driver, last_state = job.driver, job.state if job.been else None
        if job.outcome:
            return Facts(job.scan, last_state=last_state)
        facts = Facts(
            job.scan._replace(cancelling=job.scan.started)
            if job.scan.cancelling and job.ends_only_there
            else job.scan,
            driver.capabilities if driver else frozenset(),
            job.supervised,
            job.waits_for(),
            bool(job.upstream) and not job.scan.submitted and job.backend_can_wait(),
            job.broken,
            job.record.options.get("limit"),
            job.token,
            job.status,
            trouble=driver.trouble_for(job) if driver else job.trouble,
            last_state=last_state,
            last_scan=last_scan,
            notice=job.notice.text,
        )
        if job.gone_since is None or driver is None:
            return facts
        # A worker that died on this very host has no files on their way.
        grace = 0.0 if job.worker_is_dead() else driver.grace
        return facts._replace(gone_for=time.monotonic() - job.gone_since, grace=grace)

    def _act(self, job: JobHandle, decision: Decision) -> None:
        folder, attempt = job.folder, job.scan.attempt
        if decision.action is Action.FORGET:
            if (folder.submission(attempt) or {}).get("token") == job.token:
                folder.withdraw(attempt)
            job.leave_backend()
            for upstream in filter(JobFolder.outcome, folder.awaited()):  # a download may have become due
                self._await_download(job, upstream)
            return
        if decision.action is Action.CONCLUDE_LAUNCH:
            outcome = folder.failed_launch(job.status.exit_code if job.status else None, decision.reason)
        else:
            outcome = decision.outcome or folder.cancellation()
        folder.conclude(attempt, Outcome(**{**vars(outcome), "ended": time.time()}))
        if job.driver:
            job.driver.stop(job)
        if folder.outcome_of(attempt) is None:
            raise OSError("its outcome is not visible yet")

    def _retire(self, job: JobHandle) -> list[JobHandle]:
        breaks = job.dependents and job.state is not JobState.DONE and not job.folder.is_gap
        broken = job.folder.broken_dependency() if breaks else None
        for dependent in job.dependents:
            dependent.upstream.pop(job, None)
            if broken is None:
                self._await_download(dependent, job.folder)
            elif job.id not in dependent.folder.waived():
                dependent.broken = dependent.broken or broken
        self.forget(job)
        dependents, job.dependents, job.upstream, job.listener = job.dependents, [], {}, None
        if not job.only_read:
            housekeeping.note_finished(job.folder)
        return dependents

    def _speed_up(self, *, unannounced: bool) -> None:
        now = time.monotonic()
        if now - self._last_change > _EAGER_S:
            self._wake.set()
        if unannounced:
            self._hurry_until = now + _HURRY_S
        self._last_change = now

    def _start(self) -> None:
        self._thread = self._thread or start_thread("nbexec-watcher", self._serve)

    def _serve(self) -> None:
        last_heartbeat = time.monotonic()
        while True:
            began = time.monotonic()
            eager = began - self._last_change < _EAGER_S
            pause = _TICK_S if eager else _SLOW_TICK_S if self.tracked else HEARTBEAT_S
            if began < self._hurry_until and self.tracked:
                pause = _QUICK_TICK_S
            try:
                self._look(pause)
                if began - last_heartbeat >= HEARTBEAT_S:
                    last_heartbeat = began
                    for store in {key[0] for key in list(self.drivers)}:
                        with contextlib.suppress(OSError):
                            store.clients.announce()
            except Exception:
                log.exception("nbexec's watcher met an error, and carries on")
            if self._wake.wait(max(pause, 4 * (time.monotonic() - began))):
                self._wake.clear()

    def _look(self, pause: float) -> None:
        with self.lock:
            if not self._round:
                self._rounds += 1
                everyone = self._rounds % _ANNOUNCED_ROUNDS == 0
                self._round.extend(job for job in self.tracked.values() if everyone or not _announced(job))
            rate = max(_IDLE_LOOKS_PER_S, len(self.tracked) / _IDLE_ROUND_S)
            count = min(len(self._round), int(rate * pause))
            # Queues are mostly served in order, so the oldest jobs are the next to start.
            jobs = {**self._active, **dict.fromkeys(itertools.islice(self.tracked.values(), 8))}
            jobs.update(dict.fromkeys(self._round.popleft() for _ in range(count)))
        for job in jobs:
            noted = job.scan.noted and job.supervised
            if job in self._active or noted or job.scan.interrupted or job.folder.scan() != job.scan:
                self.refresh([job])

    def close(self, root: str) -> None:
        """Let go of a store, as if this process had ended. Its jobs are not affected."""
        self.settle(10.0)
        with self.lock:
            for job in [job for job in self.tracked.values() if job.folder.store.root == root]:
                self.forget(job)
            self.notifier.forget(root)
            closing = [self.drivers.pop(key) for key in list(self.drivers) if key[0].root == root]
        for driver in closing:
            driver.close()

    def settle(self, timeout: float) -> None:
        """Wait until the backends have been told, and asked, all that is due."""
        deadline = time.monotonic() + timeout
        for driver in list(self.drivers.values()):
            driver.settle(deadline)


def _announced(job: JobHandle) -> bool:
    return bool(job.driver and job.driver.announces(job))


watcher = Watcher()
os.register_at_fork(after_in_child=watcher.__init__)  # type: ignore[misc]


def redirect_notification(jobs: Sequence[JobHandle], addresses: Sequence[str]) -> None:
    """Have a job or a sweep that was submitted earlier tell these addresses, if it has not ended."""
    if not all(job.ended for job in jobs):
        notifications.redirect([job.folder for job in jobs], addresses)
        watcher.notifier.watch(jobs[0].folder.store)


@atexit.register
def _before_exit() -> None:
    watcher.settle(10.0)
    watcher.notifier.finish(10.0)
    callbacks.drain(2.0)
    unsent = [
        job
        for job in list(watcher.tracked.values())
        if job.state is JobState.WAITING and job.driver and not job.scan.submitted
        if not job.supervised and job.record.client == job.folder.store.client_id
    ]
    if unsent:
        print(
            f"nbexec: {len(unsent)} job(s) are not in their backend's queue yet. They go on while a kernel "
            f"or `nbexec wait` is running on {unsent[0].folder.store.root}.",
            file=sys.stderr,
        )
