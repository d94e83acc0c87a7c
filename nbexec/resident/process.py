"""Runs a resident: it takes its jobs in order, and saves its variables when it ends."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from nbexec.carrier import link, orphans
from nbexec.carrier.idle import IdleTimer
from nbexec.carrier.inbox import Inbox
from nbexec.cells.resident import saving
from nbexec.cells.resident.namespace import ResidentNamespace
from nbexec.configuration import environment
from nbexec.errors import NbexecError
from nbexec.resident import calls, cells, takeover
from nbexec.serialization.buffers import mapped_blobs
from nbexec.serialization.kinds import FAULTS, quoted
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome, files, job_kinds, requests
from nbexec.store.requests import Phase
from nbexec.store.resident_files import ResidentFiles
from nbexec.system import processes
from nbexec.worker import inspection, interrupts, job_api, own_folder, shell, tqdm_capture, watch
from nbexec.worker import run as attempts
from nbexec.worker.admission import admit
from nbexec.worker.attempt import Attempt, Finish, flush_streams

_LOOK_S = 0.1
_QUIET_S = 0.02  # a job that comes sooner finds no note of idleness in between


def run(attempt: Attempt) -> Finish:
    if not attempt.record.replica.has_link:
        raise NbexecError(
            "a resident needs a disk that its node shares with the notebook, and this one was sent by file "
            "transfer. Put the notebook or NBEXEC_HOME on a shared disk, or leave out --on"
        )
    return _Process(attempt).serve()


def _open_door(own: JobFolder) -> link.Door:
    door = link.Door(own.file(link.CONTACT), selectors.PollSelector())
    if not own.record.replica.home:  # behind `host`, nothing listens
        with contextlib.suppress(OSError):  # the node's name has no address
            is_here = own.record.host == processes.HOST
            door.listen(link.LOOPBACK if is_here else socket.gethostbyname(processes.HOST))
    return door


class _Process:
    def __init__(self, own: Attempt) -> None:
        self._own, self._pid = own, os.getpid()
        self._files = ResidentFiles(own.folder)
        self._root = os.getcwd()
        self._is_terminated = False
        self._catch_termination()
        self._inbox, self._door = Inbox.of(own.folder), _open_door(own.folder)
        self._variables = ResidentNamespace(own.store, shell.job_shell(own).user_ns)
        takeover.start()
        self._restores = own.record.meta.restores
        self._published: dict[str, Any] | None = None
        self._listed: dict[str, tuple[int, Any]] = {}  # by name: the id and the facts of what only it has had
        self._finished: set[str] = set()
        self._idle, self._knocks = IdleTimer(own.record.meta.idle), self._files.knocks()
        self._refusals = 0
        self._files.reserve_room()

    def _catch_termination(self) -> None:
        """Only note a SIGTERM, which a scheduler sends to every process. The monitor acts on it."""

        def note(*_: object) -> None:
            self._is_terminated = True

        def restore_default() -> None:
            if signal.getsignal(signal.SIGTERM) is note:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

        signal.signal(signal.SIGTERM, note)
        os.register_at_fork(after_in_child=restore_default)

    def serve(self) -> Finish:
        is_noted_idle = False
        while not (ending := self._ending()):
            if self._own.folder.cancelling:
                if finish := self._release():
                    return finish
                is_noted_idle = False
            if self._work_through_inbox():
                self._idle.restart()
                is_noted_idle = False
                self._door.wait(_QUIET_S)
                continue
            if not is_noted_idle:
                self._files.set_activity(idle_since=time.time())
                cells.look_ahead()
                is_noted_idle = True
            if idle := self._idle_ending():
                try:
                    return self._try_to_end(idle)
                except FAULTS as error:
                    self._stay(f"it stays although it is idle, since it cannot save its variables: {error}")
                    is_noted_idle = False
            self._door.wait(_LOOK_S)
        return self._end(ending)

    # Ending

    def _ending(self) -> Outcome | None:
        """Return its outcome if it has to end, whether or not it can save its variables."""
        folder = self._own.folder
        if not ((asked := requests.read_interrupt(folder, self._own.number)) or self._is_terminated):
            return None
        if folder.cancelling:
            return folder.cancellation()
        if asked and asked.timeout:
            return Outcome(JobState.DONE, reason=asked.timeout)
        return Outcome.stopped(Cause.CANCELLED, "it was told to end from outside nbexec")

    def _idle_ending(self) -> Outcome | None:
        """Return its outcome if it has been idle for long enough, and no client is about to submit."""
        if not self._idle.is_up:
            return None
        folder, number = self._own.folder, self._own.number
        if (knocks := self._files.knocks()) == self._knocks:
            requests.write_notice(folder, number, Phase.ENDING, "ending")
            if (knocks := self._files.knocks()) == self._knocks and not self._inbox.job_ids():
                return self._idle.outcome()
            requests.clear_notice(folder, number)
        self._idle.restart()
        self._knocks = knocks
        return None

    def _release(self) -> Finish | None:
        """End it on a cancel. Return None if it stays, since it cannot save its variables."""
        folder = self._own.folder
        outcome = folder.cancellation()
        try:
            return self._try_to_end(outcome)
        except FAULTS as error:
            why = str(error).rstrip(".")
        if not self._files.is_forced:
            self._refusals += 1
            self._stay(
                f"it stays, since it cannot save its variables: {why}. To end it and lose them, call "
                f"`nbexec.get_resident({folder.record.name!r}).cancel(force=True)`."
            )
            folder.withdraw_cancel()
        if not self._files.is_forced:  # a client forces first, and cancels second
            return None
        self._files.free_room()
        outcome.reason += f". It could not save its variables: {why}"
        return Finish(outcome=outcome)

    def _try_to_end(self, outcome: Outcome) -> Finish:
        """Save its variables, or else raise and leave them as they are."""
        with files.impatient():
            return self._end(outcome, self._files.check_room)

    def _stay(self, why: str) -> None:
        folder, number = self._own.folder, self._own.number
        requests.clear_notice(folder, number)
        requests.write_notice(folder, number, Phase.STAYING, why, refusals=self._refusals)
        with files.impatient():
            self._files.reserve_room()
        self._idle.restart()

    def _end(self, outcome: Outcome, check: Callable[[bytes], object] = len) -> Finish:
        folder = self._own.folder
        self._files.free_room()
        requests.write_notice(folder, self._own.number, Phase.ENDING, "ending: saving its variables")
        self._files.set_activity()
        left = f"its resident {folder.record.name!r} ended first: {outcome.reason}"
        for job in map(folder.store.folder, self._inbox.job_ids()):
            with contextlib.suppress(OSError, NbexecError):
                orphans.give_up(job, Outcome.stopped(Cause.CANCELLED, left))
        if self._published is None:  # it never took what it was to start from
            return Finish(outcome=outcome)
        payload, outcome.notes = saving.save(self._variables, check)
        if saved := sorted({*outcome.notes.saved, *self._published["shared"].keys() & outcome.notes.names}):
            outcome.reason += f". It saved {quoted(saved)}"
        if unsaved := outcome.notes.unsaved:
            outcome.reason += f". It could not save {quoted(unsaved)}"
        return Finish(payload, outcome=outcome)

    # Jobs

    def _work_through_inbox(self) -> bool:
        """Run its jobs in order, and return whether any ended. One that must wait holds up the later ones."""
        has_worked = False
        for job_id in self._inbox.job_ids():
            if has_worked:
                self._door.wait(0)  # a new client is let in only between jobs
                if self._ending() or self._own.folder.cancelling:
                    break
            if job_id not in self._finished and not self._finish_job(self._own.store.folder(job_id)):
                break
            self._finished.add(job_id)
            self._inbox.remove([job_id])
            has_worked = True
        if has_worked:
            self._knocks = self._files.knocks()
        return has_worked

    def _finish_job(self, folder: JobFolder) -> bool:
        """Run a job, or catch up with one that was cancelled. Return False if it is held or waiting."""
        try:
            runner = cells if job_kinds.of(folder.record).has_variables else calls
        except NbexecError:  # its submit was taken back
            return True
        if admit(folder) is not None:
            self._run(Attempt(folder, 1), runner)
        elif not (outcome := folder.outcome()):
            return not folder.exists()
        elif not outcome.started:
            # Later jobs were sent only what this one was not.
            with contextlib.suppress(*FAULTS):
                runner.catch_up(Attempt(folder, 1), self._variables, self._restore)
            self._publish()
            folder.mark_delivered()
        return True

    def _run(self, attempt: Attempt, runner: Any) -> None:
        folder, undo = attempt.folder, None
        Attempt.current = attempt
        interrupts.reset()
        self._files.set_activity(job=folder.id)
        try:
            self._enter(attempt)
            finish, undo = runner.run(attempt, self._variables, self._restore)
            outcome = attempts.outcome_of(attempt, finish)
        except BaseException as error:
            finish, outcome = Finish(), attempts.own_failure(error)
        if os.getpid() != self._pid:  # a fork of the job has fallen off the end of its code
            os._exit(0)
        flush_streams()
        watch.end()
        with contextlib.suppress(OSError):
            own_folder.leave(folder)
        job_api.flush_progress()
        if outcome.stopped_job and not requests.stops(folder):
            outcome.stopped_job = None
            outcome.reason = folder.cancellation().reason if folder.cancelling else "its resident was ending"
        self._publish()
        with contextlib.suppress(OSError):  # its folder is gone
            if attempts.conclude(attempt, outcome, finish.payload):
                undo = None
        self._door.announce(folder.id)
        if undo:
            undo()
        self._leave()

    def _enter(self, attempt: Attempt) -> None:
        attempts.write_to_logs(attempt)
        os.environ[environment.JOB_VARIABLE] = attempt.folder.id
        attempts.prepare_files(attempt, self._root)
        inspection.start(attempt)
        shell.capture_function_output(attempt)

    def _leave(self) -> None:
        """Let go of the job. What its threads print from now on goes to the resident's own logs."""
        Attempt.current = None
        shell.capture_function_output(self._own)
        with contextlib.suppress(OSError):
            attempts.write_to_logs(self._own)
        tqdm_capture.forget_bars()
        for name in ("last_exc", "last_type", "last_value", "last_traceback"):  # they keep its frames alive
            vars(sys).pop(name, None)

    def _restore(self) -> None:
        """Load the save that it starts from, once a job has brought the user's modules for its values."""
        if self._restores:
            earlier, self._restores = self._own.store.folder(self._restores), ""
            if saving.restore(self._variables, earlier):
                earlier.mark_delivered()
            values, shared = self._variables.namespace, ResidentFiles(earlier).shared()
            self._listed = {name: (id(values.get(name)), about) for name, about in shared.items()}

    def _publish(self) -> None:
        if self._restores:
            return
        values, only_here = self._variables.namespace, self._variables.variables()
        self._listed = {
            n: each for n, each in self._listed.items() if n in values and id(values[n]) == each[0]
        }
        self._listed |= {name: (id(values.get(name)), about) for name, about in only_here.items()}
        facts = {
            "names": sorted(self._variables.names),
            "variables": only_here,
            "shared": {name: about for name, (_, about) in self._listed.items() if name not in only_here},
            "blobs": mapped_blobs(),
        }
        if facts != self._published:
            with contextlib.suppress(OSError):
                self._files.set_holdings(facts)
            self._published = facts
