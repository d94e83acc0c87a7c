"""Admits a job, runs it in a child, and records how that ended. A backend's command line starts this.

So a crash, a time limit and a cancel are handled on the node, on every backend.
"""

from __future__ import annotations

import functools
import itertools
import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from nbexec.states import JobState
from nbexec.store import JobFolder, Outcome, job_kinds
from nbexec.system import processes
from nbexec.worker import interrupts, run, streams
from nbexec.worker.admission import admit, open_folder
from nbexec.worker.hooks import Hooks, hooks_of

if TYPE_CHECKING:
    from nbexec.worker.notifier import Notifier

_UPSTREAM_PATIENCE_S = 60.0
_SUSPENDED_S = 2.0


def main(argv: Sequence[str]) -> int:
    """Run a job's next attempt. A client of any release may launch it, so the arguments only grow.

    They are FOLDER, and then any of these:

    --token TEXT    names this launch
    --hooks MODULE
    --released      it was queued held, so a start is a release
    --room          the scheduler lets it outlast its time limit
    --bare          run in this process; the caller watches it
    """
    folder, following = open_folder(argv[0]), dict(itertools.pairwise(argv[1:]))
    bare, module = "--bare" in argv[1:], following.get("--hooks", "")
    streams.prepare()
    interrupts.defer()
    if "--released" in argv[1:]:
        folder.set_held(False)
    attempt = admit(folder, following.get("--token", ""), 0 if bare else _UPSTREAM_PATIENCE_S)
    if attempt is not None:
        if bare:
            run.leave(run.execute(folder, attempt))
        supervise(
            folder,
            attempt,
            lambda: run.leave(run.execute(folder, attempt, module)),
            lambda: hooks_of(module, folder),
            has_room="--room" in argv[1:],
        )
    if module and not folder.outcome():
        hooks_of(module, folder).after_launch()
    if not bare:
        _notifier().finish_on_node(folder)
    outcome = folder.outcome()
    return 0 if outcome and outcome.state is JobState.DONE else run.NOT_DONE


@functools.cache
def _notifier() -> Notifier:
    from nbexec.worker.notifier import Notifier  # only now: the job need not wait for it

    return Notifier()


def supervise(
    folder: JobFolder,
    attempt: int,
    work: Callable[[], NoReturn],
    make_hooks: Callable[[], Hooks],
    *,
    has_room: bool = True,
) -> None:
    """Do the `work` of an admitted attempt in a child, and see that the attempt gets an outcome."""
    stops: list[int] = []
    wake_read, wake_write = os.pipe()
    os.set_blocking(wake_write, False)
    handled = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
    for signum in handled:
        signal.signal(signum, lambda got, _: stops.append(got) if got != signal.SIGCHLD else None)
    processes.adopt_orphans()
    # The child stays in this process group, where a scheduler looks for it.
    if (pid := os.fork()) == 0:
        for signum in handled:
            if signum != signal.SIGINT:
                signal.signal(signum, signal.SIG_DFL)
        interrupts.defer()
        processes.die_with_parent()
        work()
    signal.set_wakeup_fd(wake_write)
    for signum in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warnings are for the job's own code
        signal.signal(signum, lambda got, _: os.kill(pid, got))
    from nbexec.worker.process_tree import end_descendants  # only now: the job need not wait for psutil
    from nbexec.worker.resident_monitor import monitor_for

    hooks = make_hooks()
    monitor = monitor_for(folder, attempt, pid, allocation=(lambda: None) if has_room else hooks.allocation)
    if hooks.limits_memory:
        monitor.memory_limit, monitor.schedulers_memory_limit = None, hooks.memory_limit()
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if stops:
            monitor.on_termination()
        monitor.tick()
        if job_kinds.of(folder.record).is_service:  # the jobs that it runs have no shepherd
            _notifier().watch(folder.store)
        asleep = time.monotonic()
        if select.select([wake_read], [], [], 0.25)[0]:
            os.read(wake_read, 4096)
        if (gap := time.monotonic() - asleep) > _SUSPENDED_S:
            monitor.exclude_from_time_limit(gap)  # as a scheduler does with the time that a job is suspended
    exit_code = os.waitstatus_to_exitcode(ended[1])
    if exit_code == -signal.SIGTERM and not stops and not monitor.verdict:
        select.select([], [], [], 0.2)  # a scheduler signals one process after another
    end_descendants(signal.SIGKILL, [*monitor.daemons(), *_notifier().sessions()])
    outcome: Outcome | None = monitor.finish(exit_code)
    if folder.outcome_of(attempt):
        return
    if stops and not monitor.verdict and not folder.cancelling:
        outcome = hooks.explain_stop(monitor)
    if outcome:
        hooks.conclude(attempt, hooks.explain_death(outcome))
    else:
        folder.set_interrupted(True)
