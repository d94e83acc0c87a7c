"""The agent is a client of the store on the other machine, and does there what comes over the link."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from typing import IO, Any

from nbexec.client import callbacks, carriers, control, submission
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, job_for, open_job
from nbexec.client.watcher import watcher
from nbexec.configuration import config, environment
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, SubmitError
from nbexec.ssh.reporter import Reporter
from nbexec.states import JobState
from nbexec.store import JobRecord, Payload, Store, cleanup, files, job_kinds, open_store, requests
from nbexec.store.notifications import Notification
from nbexec.store.resident_files import ResidentFiles
from nbexec.store.sync import fetch, mirror, needs, outputs, replicas
from nbexec.store.sync.manifest import Manifest
from nbexec.store.sync.mirror import Receiver
from nbexec.system import processes
from nbexec.system.file_versions import Version, digest_of_start
from nbexec.system.threads import start_thread
from nbexec.worker import reuse

_CLEAN_EVERY_S = 3600.0
_STALLED_S = 60.0
_REQUESTS = ("cancel", "over", "stops", "questions", "waived")
_ACTIVE = (JobState.QUEUED, JobState.RUNNING, JobState.SUSPENDED)
_NEWEST_KEPT = 3
_SHORTEST_S, _LONGEST_S = 86400.0, 30 * 86400.0  # since its last use


class Agent:
    """A message `do: NAME` calls the method `_NAME`. If it has a number, it gets a reply."""

    def __init__(self, store: Store, out: mirror.Writer) -> None:
        self.store = store
        self.out = out
        self.reporter = Reporter(out)
        self._receiver = Receiver(store)
        self._drafts: list[tuple[mirror.Header, bytes]] = []
        self._failure: Exception | None = None  # of the upload under way
        self._cleaner: threading.Thread | None = None

    def serve(self, stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError):
            while message := mirror.read_message(stream):
                self._handle(*message)
        self._receiver.close()
        self.reporter.stop()

    def _handle(self, header: mirror.Header, body: bytes) -> None:
        reply: dict[str, Any] = {}
        try:
            if header["do"] == "draft":
                self._drafts.append((header, body))
            elif header["do"] not in Receiver.KINDS:
                reply["value"] = getattr(self, "_" + header["do"])(**header["arguments"])
            elif not self._failure:
                self._receiver.apply(header, body)
        except Exception as error:
            if not isinstance(error, NbexecError | FileNotFoundError):
                callbacks.log.exception("The request %r failed", header["do"])
            if header["do"] in ("begin", *Receiver.KINDS):
                self._failure = error
            text = str(error) if isinstance(error, NbexecError) else f"{type(error).__name__}: {error}"
            reply = {"error": text, "option": isinstance(error, OptionError)}
        if type(reply.get("value")) is bytes:
            self.out.send({"do": "reply", "number": header["number"], "raw": True}, reply["value"])
        elif "number" in header:
            self.out.send({"do": "reply", "number": header["number"], **reply})

    def _configure(self, settings: dict[str, float]) -> None:
        config.configure(**{k: f"{v}B" if k == "keep_size" else f"{v:f}s" for k, v in settings.items()})
        self._cleaner = start_thread("nbexec-tidy", self._clean_up)

    def finish_cleaning(self) -> None:
        """Wait for clean-up. A large store's only clients may be short scripts, gone before that ends."""
        if self._cleaner:
            self._cleaner.join()

    def _clean_up(self) -> None:
        with contextlib.suppress(OSError, NbexecError):
            folders = map(self.store.folder, self.store.ids())
            self.out.send({"do": "undelivered", "jobs": [f.id for f in folders if not f.delivered]})
        with contextlib.suppress(OSError, NbexecError):
            settings = config.settings()
            remove_unused_environments(self.store)
            if cleanup.since_last(self.store) > min(_CLEAN_EVERY_S, settings.keep_for):
                cleanup.trim(self.store, settings.keep_for, settings.keep_size)
                cleanup.collect(self.store, settings.keep_for)

    def _options(self, backend: str, kept: dict[str, Any], setup: Sequence[str]) -> Options:
        # With no `setup`, the job's Python is this one, and `local` can start it warm.
        here = {k: v for k, v in kept.items() if k not in ("host", "sync") and (k != "python" or setup)}
        if workdir := here.get("workdir"):
            os.makedirs(os.path.expanduser(workdir), exist_ok=True)
        return submission.prepare(Options.from_record(backend, here, setup=tuple(setup)))

    def _check(self, backend: str, options: dict[str, Any], setup: list[str], program: str) -> dict[str, Any]:
        if program and not shutil.which(program):
            raise SubmitError(
                f"There is no `{program}` on the PATH. Nothing was submitted. "
                "Add the line that provides it, such as `module load`, to `setup`."
            )
        with warnings.catch_warnings(record=True) as caught:
            driver = watcher.driver(self.store, self._options(backend, options, setup))
        return {"parallelism": driver.backend.parallelism, "warnings": [str(w.message) for w in caught]}

    def _lacking_blobs(self, names: list[str]) -> list[str]:
        return [name for name in names if not self.store.blobs.keep(name)]

    def _lacking_jobs(self, ids: list[str]) -> list[str]:
        return [job_id for job_id in ids if not replicas.retain(self.store.folder(job_id))]

    def _begin(self, copy_ids: list[str]) -> None:
        self._drafts, self._failure = [], None
        self._receiver.close()
        self.store.prepare()
        for job_id in copy_ids:
            replicas.prepare_folder(self.store.folder(job_id))

    def _start(self, held: bool) -> None:
        sent, self._drafts = self._drafts, []
        if self._failure:
            self._receiver.close()
            raise SubmitError(f"Cannot write to the store {self.store.root}: {self._failure}.")
        first = JobRecord.from_json(sent[0][0]["record"])
        theirs = self.store.read_environment(first.environment)
        options = dataclasses.replace(self._options(first.backend, first.options, theirs.setup), hold=held)
        kernel = self._variables(theirs.kernel, own_python=self._has_own_python(first))
        shared = {
            **submission.submitter(self.store),
            "options": options.for_record(),
            "cwd": options.workdir or "",
            "python": sys.executable,
            "environment": self.store.put_environment(theirs._replace(kernel=kernel)),
        }
        drafts = []
        for header, data in sent:
            record = JobRecord.from_json({**header["record"], **shared})
            if job_kinds.of(record).is_service:
                record.meta.own_python = os.sep in first.options.get("python", "")
            if self.store.folder(record.id).exists():  # another kernel of the same user was quicker
                self.reporter.add(open_job(self.store.folder(record.id)), {})
                continue
            checkpoint = header["checkpoint"] and self.store.blobs.path(header["checkpoint"])
            payload = Payload(data, tuple(record.blobs))
            drafts.append(submission.Draft(record, payload, None, checkpoint, header["waived"]))
        _refuse_clashes(self.store, [draft.record for draft in drafts])
        for record in (each.record for each in drafts if each.record.meta.remote.turns_from is not None):
            self.store.index.add(f"turns:{record.limit_key}", record.id)
        for handle in submission.start(drafts, options, self.store):
            if job_kinds.of(handle.record).is_service:
                carriers.index_name(handle.folder)
            self.reporter.add(job_for(handle), {})
        self.reporter.report()

    def _variables(self, changed: dict[str, str], *, own_python: bool) -> dict[str, str]:
        found = {**environment.travelling(os.environ), **changed, "NBEXEC_HOME": self.store.root}
        if own_python:
            found["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), found.get("PATH", os.defpath)])
        return found

    def _has_own_python(self, record: JobRecord) -> bool:
        """Tell whether a path named the job's Python. A pilot's jobs run with the pilot's."""
        carrier = self.store.folder(record.options.get("pilot", record.id))
        return os.sep in record.options.get("python", "") or (
            carrier.exists() and carrier.record.meta.own_python
        )

    def _knock(self, job_id: str) -> bool:
        """Tell whether a resident is ending. If it is not, it stays for the job that is about to come."""
        resident = ResidentFiles(self.store.folder(job_id))
        with contextlib.suppress(FileNotFoundError):
            resident.knock()
        return resident.carrier.exists() and resident.is_ending

    def _hand_over(self, name: str) -> dict[str, Any] | None:
        watcher.notifier.watch(self.store)
        return Notification(self.store, name).hand_over()

    def _read(self, path: str, at: int, size: int) -> bytes:
        with open(path, "rb") as file:
            return os.pread(file.fileno(), size, at)

    def _describe(self, path: str, job_id: str, name: str) -> outputs.Written:
        folder = self.store.folder(job_id)
        reuse.current_trace(folder)  # which tells whether it only adds to the file
        return outputs.describe(folder, name, path)

    def _supplied(self, job_id: str, token: str, answer: dict[str, Any] | None) -> None:
        for name, each in (answer or {}).items():
            if not isinstance(each, str) and not self.store.blobs.keep(Version(*each).digest):
                answer[name] = f"it cannot be stored on {processes.HOST} ({self._failure})"  # type: ignore[index]
        needs.reply(self.store.folder(job_id), token, answer)

    def _lacking_paths(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not os.access(path, os.R_OK)]

    def _lacking_modules(self, names: list[str]) -> list[str]:
        importlib.invalidate_caches()
        return [name for name in names if not importlib.util.find_spec(name)]

    def _objection(self, job_id: str, purpose: str, changed: dict[str, str]) -> tuple[Any, str]:
        """Say why a job cannot be reused. The client itself compares the variables that it has `changed`."""
        if not (folder := self.store.folder(job_id)).exists() or folder.dropped:
            return None, "it has been cleaned up on its machine"
        own_python = self._has_own_python(folder.record)
        proof = reuse.Proof(self.store, folder.workdir, self._variables(changed, own_python=own_python))
        trace, why = proof.objection_there(folder, reuse.Purpose[purpose])
        return trace and trace.to_json(), why

    def _digest(self, path: str, size: int) -> str:
        return digest_of_start(path, size)

    def _find(self, job_id: str, patterns: list[str]) -> dict[str, tuple[str, int]]:
        folder = self.store.folder(job_id)
        found, missing = fetch.find(folder, patterns)
        if missing:
            raise NbexecError(f"Nothing matches {missing[0]} in {outputs.root_of(folder)}.")
        return {name: (path, os.path.getsize(path)) for name, path in found.items()}

    def _follow(self, jobs: list[dict[str, Any]]) -> list[str]:
        """Report on these jobs from now on, and return the ids of those that are not here."""
        missing, present = [], []
        for asked in jobs:
            folder = self.store.folder(asked["id"])
            if not folder.exists():
                missing.append(folder.id)
                continue
            replicas.note_follower(folder)
            self.reporter.add(open_job(folder), asked["logs"])
            # A hold that came from outside stays.
            if asked["held"] != folder.scan().held or any(map(asked.get, _REQUESTS)):
                present.append(asked)
        with contextlib.suppress(NbexecError):  # a failed release shows in the job's state
            self._nudge(present)
        return missing

    def _nudge(self, jobs: list[dict[str, Any]]) -> None:
        found = [(open_job(f), asked) for asked in jobs if (f := self.store.folder(asked["id"])).exists()]
        try:
            over = [(job.id, asked["kept"]) for job, asked in found if asked["over"]]
            self._forget([job_id for job_id, _ in over], [job_id for job_id, is_kept in over if is_kept])
            for job, asked in found:
                self._relay(job, asked)
            control.request_cancel(handle_of(job) for job, asked in found if asked["cancel"])
            live = [(job, asked["held"]) for job, asked in found if not (asked["cancel"] or asked["over"])]
            for job, held in live:
                with contextlib.suppress(NbexecError):  # it has started, as the client is about to see
                    if held:
                        job.hold()
            control.release(handle_of(job) for job, held in live if not held)
        finally:
            self.reporter.report()

    def _relay(self, job: Job, asked: dict[str, Any]) -> None:
        handle = handle_of(job)
        if (more := asked["stops"] - requests.stops(handle.folder)) > 0:
            with contextlib.suppress(NbexecError):  # the client refuses the same
                control.request_stop([handle], times=more)
        control.waive(handle, asked["waived"])
        self.reporter.relay(job.id, asked["questions"])

    def _collect(self, job_id: str, blobs: list[str]) -> None:
        self.reporter.collect(job_id, blobs)

    def _forget(self, ids: list[str], kept: Sequence[str] = ()) -> None:
        """Let go of jobs. The client may yet come for what those in `kept` have left here."""
        folders = [folder for folder in map(self.store.folder, ids) if folder.exists()]
        for folder in folders:
            self.reporter.drop(folder.id)
            if folder.outcome():
                outputs.drop_given(folder)
            if folder.id not in kept:
                files.remove(folder.file(outputs.ONLY_COPIES))
                folder.mark_delivered()
        control.request_cancel([watcher.follow(folder) for folder in folders if not folder.outcome()])

    def finish_submitting(self) -> None:
        """Feed the scheduler once the client is gone, until all is queued or another agent takes over."""
        jobs, last_active = self.reporter.jobs(), time.monotonic()
        while any(map(_needs_client, jobs)) and time.monotonic() - last_active < _STALLED_S:
            if any(job.state in _ACTIVE for job in list(watcher.tracked.values())):
                last_active = time.monotonic()
            time.sleep(1.0)


def _needs_client(job: Job) -> bool:
    handle = handle_of(job)
    if job.done() or handle.driver is None or handle.driver.supervised:
        return False
    may_retry = handle.scan.attempt <= handle.folder.record.retries
    return (not handle.scan.submitted or may_retry) and replicas.follows(handle.folder)


def main(argv: Sequence[str]) -> int:
    root, marker = argv
    os.environ["NBEXEC_HOME"] = root
    os.environ.pop("SSH_CLIENT", None)  # with it, a job's every `bash -c` would run ~/.bashrc, and its noise
    store = open_store(root)
    store.prepare()
    store.code.keep_own()
    signal.signal(signal.SIGHUP, lambda *_: None)
    # From here on, nothing that is printed can get between the messages, and no child holds the link open.
    incoming, outgoing = os.dup(0), os.dup(1)
    log = files.open_append(f"{store.run_path}/agent-{processes.HOST}.log")
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    files.write_all(outgoing, f"\n{marker}{{}}\n".encode())
    out = mirror.Writer(outgoing)
    agent = Agent(store, out)
    with open(incoming, "rb") as stream:
        agent.serve(stream)
    out.detach()
    os.close(outgoing)
    agent.finish_submitting()
    agent.finish_cleaning()
    return 0


def _refuse_clashes(store: Store, records: Sequence[JobRecord]) -> None:
    """Refuse jobs that would ship other files to a `workdir` than one that has not ended there.

    The jobs are alike. One that they wait for has ended before their files are put in place.
    """
    if not (records and (first := records[0]).cwd and (own := _shipped(store, first))):
        return
    for other in map(store.folder, store.index.find(f"workdir:{first.cwd}")):
        if other.exists() and not other.outcome() and other.id not in first.after:
            in_turn = first.options.get("resident", first.id) == other.record.options.get("resident")
            differing = [
                name for name, blob in _shipped(store, other.record).items() if own.get(name, blob) != blob
            ]
            if differing and not in_turn:
                raise SubmitError(
                    f"Job {other.record.name!r} ({other.id}) has not ended, and has another version of "
                    f"{differing[0]} in {first.cwd}. Nothing was submitted. Add --after {other.id}, or "
                    "choose another --workdir, or leave that out, so that each job has a folder of its own."
                )
    for record in records:
        store.index.add(f"workdir:{first.cwd}", record.id)


def _shipped(store: Store, record: JobRecord) -> dict[str, str]:
    sent = Manifest.read(store.blobs, record.meta.files)
    return {file.relative: file.blob for file in sent.files} | sent.left_by


def remove_unused_environments(store: Store) -> None:
    """Remove those that `sync` has built, once they are out of use."""
    if os.path.dirname(sys.prefix) == f"{store.root}/envs":
        os.utime(sys.prefix)
    paths = [f"{store.root}/envs/{name}" for name in files.names_in(f"{store.root}/envs")]
    folders = sorted((path for path in paths if not os.path.islink(path)), key=os.path.getmtime, reverse=True)
    unfinished = (folder.record for folder in store.folders([]) if not folder.outcome()) if folders else ()
    in_use = {os.path.dirname(os.path.dirname(record.python)) for record in unfinished}
    for rank, folder in enumerate(folders):
        is_old = time.time() - os.path.getmtime(folder) > (_LONGEST_S if rank < _NEWEST_KEPT else _SHORTEST_S)
        if is_old and folder not in in_use:
            for link in (path for path in paths if path != folder and os.path.realpath(path) == folder):
                files.remove(link)
            shutil.rmtree(folder, ignore_errors=True)
