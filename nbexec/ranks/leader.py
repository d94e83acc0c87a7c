"""The process of a job that has ranks. It starts them, follows them, and ends them together."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import signal
import time

from nbexec.errors import NbexecError
from nbexec.ranks import joining, launching, liveness
from nbexec.ranks.member import LINGER_S
from nbexec.ranks.relay import Relay
from nbexec.states import Cause, JobState
from nbexec.store import Outcome, files, layout, rank_checkpoints, ranks, requests
from nbexec.store.attempt_files import LEFT, OUTCOME, OVER, START
from nbexec.store.requests import NOTICE, Phase
from nbexec.system import processes
from nbexec.system.threads import start_thread
from nbexec.worker import run as worker
from nbexec.worker import shepherd
from nbexec.worker.attempt import Attempt, Finish
from nbexec.worker.limits_monitor import LONGEST_SAVE_S

_LEAVE_S = 3.0  # for a rank to leave its code, once the job is sure to end
_HEAD_START_S = 2.5
_FILES_APPEAR_S = 2.0
_SAME_INTERRUPT_S = 1.0


def run(attempt: Attempt) -> Finish:
    folder, number = attempt.folder, attempt.number
    folder.last_checkpoint(number - 1)  # which makes one file of the ranks' checkpoints
    spread, module = layout.of(attempt.record.options), attempt.hooks_module
    assert spread
    hooks = shepherd.hooks_of(module, folder)
    launch = launching.Launch(folder, number, spread, hooks, module)
    team = _Team(attempt, launch)
    try:
        launch.start()
        team.follow_to_the_end()
    finally:
        if team.has_failed or len(team.ends) < spread.ranks:
            with contextlib.suppress(OSError):
                files.append(folder.file(OVER, number))
            launch.end(_LEAVE_S)
    atexit.register(launch.end, LINGER_S)
    finish = joining.join(attempt, team.folders, team.ends, team.interrupt)
    assert finish.outcome
    if finish.outcome.cause is not Cause.TIMEOUT and finish.outcome.cause and finish.outcome.cause.retryable:
        folder.leave_verdict(number, finish.outcome)  # only the shepherd can have it tried again
        worker.leave(worker.NOT_DONE)
    return finish


class _Team:
    def __init__(self, attempt: Attempt, launch: launching.Launch) -> None:
        self._job, self._attempt, self._launch = attempt.folder, attempt.number, launch
        self.folders = ranks.folders(self._job, self._attempt)
        for folder in self.folders:
            folder.create()
        self.ends: dict[int, Outcome] = {}
        self.interrupt: requests.Interrupt | None = None  # the job's, if it came before any failure
        self._relay = Relay(self._job, self._attempt, self.folders)
        self._hosts: dict[int, str] = {}
        self._answering: set[str] = set()  # the other nodes, unless a firewall hides them
        self._dead: set[str] = set()
        self._left: set[int] = set()
        self._interval = requests.look_interval(self._job)
        self._told_first = self._give_up_at = self._launcher_ended = math.inf
        self._interrupted_at = -math.inf
        signal.signal(signal.SIGINT, self._on_signal)
        self._is_signalled = requests.read_interrupt(self._job, self._attempt) is not None

    def _on_signal(self, *_: object) -> None:
        self._is_signalled = True

    @property
    def has_failed(self) -> bool:
        return any(end.state is not JobState.DONE for end in self.ends.values())

    def follow_to_the_end(self) -> None:
        began, next_relay, next_trim = time.monotonic(), 0.0, 0.0
        while True:
            now = time.monotonic()
            with contextlib.suppress(OSError):  # the disk may be away for a while
                noticed = self._look()
                if self._is_over(now):
                    break
                self._pass_interrupts(now)
                if now >= next_relay:
                    next_relay = now + self._interval / 4
                    with contextlib.suppress(NbexecError):
                        self._relay.tick(noticed, set(self.ends))
                if now >= next_trim:
                    next_trim = now + self._interval
                    rank_checkpoints.trim(self._job.file("ranks", self._attempt))
            # A short job is seen to end at once, and a large one does not keep the disk busy.
            pause = min(0.01 + (now - began) / 200, self._interval / 2)
            time.sleep(max(pause, 4 * (time.monotonic() - now)) if self._give_up_at == math.inf else 0.05)
        self._check_nodes_now()
        with contextlib.suppress(OSError):
            self._relay.sum_usage(set(self.ends))
            rank_checkpoints.trim(self._job.file("ranks", self._attempt))

    def _look(self) -> list[ranks.RankFolder]:
        """Take in what the ranks have written. Return those that have a notice."""
        noticed, attempt = [], self._attempt
        for folder in self.folders:
            if (rank := folder.rank) in self.ends:
                continue
            names = folder.written()
            if rank not in self._hosts and START in names:
                self._note_start(folder)
            if LEFT in names:
                self._left.add(rank)
            if OUTCOME in names and (end := folder.outcome_of(attempt)):
                self.ends[rank] = end
            elif self._hosts.get(rank) in self._dead:
                self._lose(rank)
            elif NOTICE in names:
                noticed.append(folder)
        return noticed

    def _lose(self, rank: int) -> None:
        self.ends[rank] = Outcome.stopped(Cause.NODE, f"its node {self._hosts[rank]} stopped answering")

    def _note_start(self, folder: ranks.RankFolder) -> None:
        if (host := (folder.start_of(self._attempt) or {}).get("host")) is None:
            return
        if host != processes.HOST and host not in self._hosts.values():
            start_thread("nbexec-node", functools.partial(self._watch_node, host))
        self._hosts[folder.rank] = host

    def _running_on(self, host: str) -> list[ranks.RankFolder]:
        return [
            each for each in self.folders if self._hosts.get(each.rank) == host and each.rank not in self.ends
        ]

    @functools.cached_property
    def _port(self) -> int:
        port: int = launching.read_plan(self._job, self._attempt)["ports"][2]
        return port

    def _watch_node(self, host: str) -> None:
        def heartbeat() -> object:
            return [each.read_usage(self._attempt) for each in self._running_on(host)[:1]]

        if liveness.answers(host, self._port):
            self._answering.add(host)
            liveness.await_death(host, self._port, heartbeat)
            self._dead.add(host)

    def _check_nodes_now(self) -> None:
        """Look for a dead node at once: the others' connections break before it has been silent long."""
        if any(joining.is_own_fault(end) for end in self.ends.values()) or not self.has_failed:
            return
        for host in list(self._answering):
            if (running := self._running_on(host)) and not liveness.answers(host, self._port):
                for each in running:
                    self._lose(each.rank)
                return

    def _pass_interrupts(self, now: float) -> None:
        """Interrupt rank 0 first. Else it might wait for ever, in compiled code, for a rank that has left."""
        if self._is_signalled:
            self._is_signalled = False
            asked = requests.read_interrupt(self._job, self._attempt)
            if asked and not self.has_failed:
                self.interrupt = asked
            if asked and now > self._interrupted_at + _SAME_INTERRUPT_S:
                self._interrupted_at = self._told_first = now
                requests.request_stop(self.folders[0])
        if self._told_first < math.inf:
            has_it = requests.read_notice(self.folders[0], self._attempt).phase == Phase.INTERRUPTED
            if has_it or 0 in self._left or 0 in self.ends or now > self._told_first + _HEAD_START_S:
                self._told_first = math.inf
                for folder in self.folders[1:]:
                    requests.request_stop(folder)

    def _is_over(self, now: float) -> bool:
        running = [each for each in self.folders if each.rank not in self.ends]
        if not running:
            return True
        if self._launch.has_ended:
            self._launcher_ended = min(self._launcher_ended, now)
            if now > self._launcher_ended + _FILES_APPEAR_S:
                self.ends |= joining.vanished(running, self.ends)
                return True
        # After a stop, rank 0 may clean up for as long as it likes.
        is_doomed = self.has_failed if self.interrupt is None else 0 in self.ends or self._has_lost_one
        if is_doomed and self._give_up_at == math.inf:
            self._give_up_at = now + _LEAVE_S + self._interval
            if not self.interrupt:
                for folder in running:
                    requests.request_stop(folder)
        is_saving = any(each.rank in self._left for each in running)
        return now > self._give_up_at + (LONGEST_SAVE_S if is_saving else 0)

    @property
    def _has_lost_one(self) -> bool:
        return any(end.result is None and end.error is None and end.cause for end in self.ends.values())
