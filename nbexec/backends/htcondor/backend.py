from __future__ import annotations

import contextlib
import functools
import logging
import os
import pwd
import re
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from nbexec.backends import commands
from nbexec.backends.base import Backend, Capability, JobSpec, QueueFull, Status, Unreachable
from nbexec.backends.htcondor import description, events, launches, pool
from nbexec.backends.htcondor.launches import Launch, Transfer
from nbexec.backends.this_machine import warn_if_unshared
from nbexec.configuration import config
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, SubmitError, warn
from nbexec.states import Cause, JobState
from nbexec.system.threads import start_thread

_LARGEST_CLUSTER = 2000
_IDS_PER_CALL = 2000
_OUTSIDE = "/tmp"  # for the sandboxes of jobs that run as another user
_RECEIVE_S = 0.25
_FULL = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED|PER_SUBMISSION)")
_DOWN = re.compile(r"Can't find address|Failed to connect")


class HTCondorBackend(Backend):
    capabilities = frozenset({Capability.CANCEL, Capability.HOLD, Capability.ARRAYS})
    options = frozenset({"gpus", "account", "native"})
    parallelism = 32
    leaves_room = True

    def __init__(self) -> None:
        self._launches: dict[str, Launch] = {}
        self._transfers: dict[str, Transfer] = {}  # not over yet
        self._receiving = False
        self._lock = threading.Lock()
        self._machines = pool.Machines()
        self._checked: Mapping[str, object] = {}
        self._queried = -float("inf")
        self._failure: Exception | None = None
        # What the log said at the last query, and what the queue said. None: it knew no such job.
        self._answers: dict[str, tuple[Status, Status | None]] = {}

    @functools.cached_property
    def _owner(self) -> pwd.struct_passwd | None:
        if owner := pool.other_owner():
            launches.remove_remnants(_OUTSIDE, owner)
            warn(
                f"HTCondor runs root's jobs as {owner.pw_name}, who cannot enter the store, so they go by "
                "file transfer. A result can run code in this process, so that user must be one you trust."
            )
        return owner

    def check(self, options: Options) -> None:
        super().check(options)
        commands.require("condor_submit")
        description.check(options)
        description.literal(self.site.store.jobs_path)
        if options.native and options.native != self._checked:
            pool.refuse_unknown(options.native)
            self._checked = dict(options.native)
        if not (self._owner or description.transfers_files(options.native)):
            warn_if_unshared(self.site.store.root, pool.only_here)

    # Submitting

    def submit(self, spec: JobSpec) -> str:
        return self.submit_array([spec], None)[0]

    def submit_array(self, specs: Sequence[JobSpec], limit: int | None) -> Sequence[str]:
        specs = specs[: min(limit or _LARGEST_CLUSTER, _LARGEST_CLUSTER)]
        name = f"htcondor-{os.urandom(6).hex()}"
        prepared: list[Launch] = []
        native_ids: list[str] = []
        try:
            for spec in specs:
                self._prepare(spec, name, prepared)
            native_ids = self._queue(specs, prepared)
        finally:
            for launch in prepared[len(native_ids) :]:
                launch.finish()
        for native_id, launch in zip(native_ids, prepared, strict=False):
            self._remember(native_id, launch)
        return native_ids

    def _prepare(self, spec: JobSpec, name: str, prepared: list[Launch]) -> None:
        folder = self.site.store.folder(spec.id)
        if self._owner or description.transfers_files(spec.native):
            prepared.append(transfer := Transfer(folder, name, _OUTSIDE if self._owner else None))
            transfer.prepare(spec, self._owner)
        else:
            prepared.append(Launch(folder, name))
            prepared[-1].prepare(spec)

    def _queue(self, specs: Sequence[JobSpec], prepared: Sequence[Launch]) -> list[str]:
        try:
            text = description.text(specs, prepared[0].commands())
            said = pool.run("condor_submit", "-terse", "-", stdin=text)
        except commands.CommandTimeout:
            if all(logged := [list(launch.events()) for launch in prepared[: len(specs)]]):
                return [ids[0] for ids in logged]
            raise
        except commands.CommandFailed as error:
            if not _FULL.search(error.said):
                raise Unreachable(str(error)) if _DOWN.search(error.said) else error from None
            if len(specs) == 1:
                raise QueueFull(str(error)) from None
            return self._queue(specs[: len(specs) // 2], prepared)
        if not (found := re.search(r"^(\d+)\.0 - ", said.stdout, re.MULTILINE)):
            raise SubmitError(f"condor_submit named no job: {said.stdout.strip()} {said.stderr.strip()}")
        return [f"{found[1]}.{process}" for process in range(len(specs))]

    def _remember(self, native_id: str, launch: Launch) -> None:
        self._follow(native_id, launch)
        with contextlib.suppress(OSError):
            self.site.store.index.add(f"htcondor:{native_id}", launch.folder.id)

    def find(self, job_id: str) -> str | None:
        folder = self.site.store.folder(job_id)
        if (launch := launches.latest(folder)) is None:
            return None
        earlier = {(folder.submission(n) or {}).get("native_id") for n in range(1, folder.scan().attempt)}
        for native_id in list(launch.events()) or pool.queued_as(job_id):
            if native_id not in earlier:
                self._remember(native_id, launch)
                return native_id
        return None

    def _launch_of(self, native_id: str) -> Launch | None:
        if native_id not in self._launches:
            for folder in map(self.site.store.folder, self.site.store.index.find(f"htcondor:{native_id}")):
                submission = folder.submission(folder.scan().attempt) or {}
                if submission.get("native_id") == native_id and (launch := launches.latest(folder)):
                    self._follow(native_id, launch)
                    break
        return self._launches.get(native_id)

    # Following

    def poll(self, native_ids: Collection[str]) -> Mapping[str, Status]:
        logged = {native_id: self._logged(native_id) for native_id in native_ids}
        unfinished = {native_id: status for native_id, status in logged.items() if not _final(status)}
        interval = config.settings().poll_interval
        new = any(s.state is JobState.QUEUED and i not in self._answers for i, s in unfinished.items())
        # A worker that was stopped has the core poll quickly, and then the logs answer.
        if unfinished and time.monotonic() - self._queried >= interval * (0.3 if new else 0.9):
            self._query(unfinished)
        if self._failure and len(unfinished) == len(logged):
            raise self._failure
        statuses = {}
        for native_id, status in logged.items():
            then, answer = self._answers.get(native_id, (None, None))
            if latest := answer if then == status else status:
                statuses[native_id] = latest
        return self._finish_ended(statuses)

    def _logged(self, native_id: str) -> Status:
        launch = self._launch_of(native_id)
        return launch.status(native_id) if launch else Status(None)

    def _query(self, logged: Mapping[str, Status]) -> None:
        self._queried = time.monotonic()
        try:
            ads = pool.queued(logged)
            if missing := [i for i in logged if i not in ads and not _final(self._logged(i))]:
                ads.update(pool.finished(missing[:_IDS_PER_CALL]))
        except (SubmitError, ValueError) as error:
            self._failure = error
            return
        self._failure, self._answers = None, {}
        for native_id, status in logged.items():
            launch, ad = self._launches.get(native_id), ads.get(native_id)
            if ad and launch and ad.get("NbexecJob") != launch.folder.id:
                ad = None  # another pool's job, with the same number
            answer = events.of_ad(ad) if ad else None
            if (answer is None or _final(answer)) and _final(now := self._logged(native_id)):
                answer = now  # the log knows more
            elif ad and launch and answer and answer.state is JobState.QUEUED:
                native = launch.folder.record.options.get("native", {})
                if obstacle := self._machines.obstacle(ad, description.setting(native, "requirements")):
                    answer = Status(JobState.QUEUED, obstacle, stuck=True)
            self._answers[native_id] = status, answer

    def _finish_ended(self, statuses: dict[str, Status]) -> dict[str, Status]:
        """Take failed jobs off the queue, and queue again those evicted before their code began."""
        failed = []
        for native_id, status in statuses.items():
            if _final(status) and (launch := self._launches.pop(native_id, None)):
                launch.finish()
                if status.cause and not status.reason.startswith("via condor_rm"):
                    failed.append(native_id)
                if status.cause in (Cause.PREEMPTED, Cause.NODE) and not launch.may_have_run():
                    statuses[native_id] = Status(JobState.FAILED, status.reason, Cause.UPSTREAM)
        with contextlib.suppress(SubmitError):  # each job's periodic_remove does the same in time
            self._run_on_jobs("condor_rm", failed)
        return statuses

    def _follow(self, native_id: str, launch: Launch) -> None:
        with self._lock:
            self._launches[native_id] = launch
            if isinstance(launch, Transfer):
                self._transfers[native_id] = launch
                if not self._receiving:
                    self._receiving = True
                    start_thread("nbexec-htcondor-transfer", self._receive)

    def _receive(self) -> None:
        """Output and results that come by file transfer are in the job's folder within a second."""
        while True:
            began = time.monotonic()
            with self._lock:
                if not (transfers := dict(self._transfers)):
                    self._receiving = False
                    return
            for native_id, transfer in transfers.items():
                try:
                    if _final(transfer.status(native_id)) or not os.path.isdir(transfer.sandbox):
                        self._transfers.pop(native_id, None)
                        self._announce_end(native_id, transfer)
                except (OSError, NbexecError) as error:  # a poll meets the same, and says so
                    logging.getLogger("nbexec").debug("Cannot read %s: %s", transfer.sandbox, error)
            time.sleep(max(_RECEIVE_S, 4 * (time.monotonic() - began)))

    def _announce_end(self, native_id: str, transfer: Transfer) -> None:
        folder, scan = transfer.folder, transfer.folder.scan()
        if not scan.outcome and (folder.submission(scan.attempt) or {}).get("native_id") == native_id:
            folder.set_interrupted(True)  # so that the core asks why
        self.site.changed([folder.id])

    def close(self) -> None:
        self._transfers.clear()

    # Cancelling, holding and releasing

    def cancel_many(self, native_ids: Sequence[str]) -> None:
        self._run_on_jobs("condor_rm", native_ids)
        for launch in filter(None, map(self._launch_of, native_ids)):
            if launch.folder.outcome() or not launch.folder.exists():  # no poll will come for it
                launch.finish()

    def release_many(self, native_ids: Sequence[str]) -> None:
        self._run_on_jobs("condor_release", native_ids)

    def hold(self, native_id: str) -> None:
        cluster, process = map(int, native_id.split("."))
        # A hold would kill a running job.
        idle = f"ClusterId == {cluster} && ProcId == {process} && JobStatus == 1"
        self._answers.pop(native_id, None)
        pool.act("condor_hold", "-constraint", idle)

    def _run_on_jobs(self, program: str, native_ids: Sequence[str]) -> None:
        for native_id in native_ids:
            self._answers.pop(native_id, None)
        for start in range(0, len(native_ids), _IDS_PER_CALL):
            pool.act(program, *native_ids[start : start + _IDS_PER_CALL])


def _final(status: Status) -> bool:
    return status.state is not None and status.state.final
