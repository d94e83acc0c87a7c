"""Runs a job that is a notebook: starts its kernel, passes on stops, and ends what the notebook leaves."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import nbformat
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpec, KernelSpecManager, NoSuchKernel
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from nbexec.carrier import link
from nbexec.client import control, runs, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.job import job_for
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.notebook.unattended.cell_loop import CellLoop
from nbexec.notebook.unattended.output_file import OutputFile
from nbexec.notebook.waits import JobHeld, refuse_if_held
from nbexec.notebook.widgets.markup import strip_ansi
from nbexec.states import Cause
from nbexec.store import Outcome, job_kinds
from nbexec.supervisor import allocations
from nbexec.system import processes
from nbexec.worker import interrupts, watch
from nbexec.worker import run as worker
from nbexec.worker.attempt import Attempt, Finish
from nbexec.worker.hooks import hooks_of

_PATIENCE_S = 600  # with a kernel's start and its messages. A shared disk or a busy node can be very slow
_LOOK_S = 0.3
_SIGNALS_APART_S = 0.3  # a scheduler signals one process after another
_GOES_ON = "`nbexec run --resume` does not repeat its finished jobs."


class _Terminated(Exception):
    """The run has got SIGTERM, and has two seconds left."""


class _Manager(AsyncKernelManager):
    async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:  # type: ignore[override]
        """Only ask it to end. Jupyter interrupts it first, which a kernel may log as an error."""
        if not now:
            await self.request_shutdown()
            await self.finish_shutdown()
        await super().shutdown_kernel(now=True)


class _Kernels(KernelSpecManager):
    """Python's default name stands for the job's own Python, wherever a file of that name may point."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        if kernel_name != NATIVE_KERNEL_NAME:
            return super().get_kernel_spec(kernel_name)
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


def run(attempt: Attempt) -> Finish:
    watch.tick_from_a_thread(attempt.folder)
    return _Run(attempt).to_the_end()


def _cancel(jobs: list[JobHandle]) -> None:
    try:
        control.request_cancel(jobs, control.WITH_ITS_RUN)
        control.cancel(jobs)
    except NbexecError as error:  # as from a resident that cannot save
        print(f"nbexec: {error}", file=sys.stderr)


class _Run:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._folder, self._meta = attempt, attempt.folder, attempt.record.meta
        self._asked: dict[str, Any] = json.loads(attempt.folder.read_input().data)
        notebook = nbformat.from_dict(self._asked["notebook"])
        self._file = OutputFile(notebook, self._meta.output_name or self._meta.output)
        self._loop = CellLoop(self._file, attempt.store, self._follow_signals)
        self._loop.startup_timeout = self._loop.iopub_timeout = _PATIENCE_S
        self._loop.config_files = [*map(attempt.store.blobs.path, self._asked["config"])]
        self._is_terminated = self._has_new_stop = False
        self._stopped: set[str] = set()  # the ids of the jobs that have been told of the last stop

    def to_the_end(self) -> Finish:
        signal.signal(signal.SIGTERM, self._on_signal)
        self._end_strays()
        self._file.notebook_start()
        try:
            self._file.write(self._file.path)
        except OSError as error:
            raise NbexecError(f"it cannot write {self._file.path}: {error.strerror}.") from None
        cut_short = None
        try:
            interrupts.run(self._attempt, self._run_cells)
        except KeyboardInterrupt:  # the stop came first
            self._loop.is_stopped = True
        except Exception as error:
            cut_short = self._explain(error)
        if self._is_terminated:
            self._end_by_signal()
        if cut_short:
            self._loop.end_early("JobFailed", f"The run ended, since {cut_short.reason}")
        elif self._loop.is_stopped:
            self._loop.end_early("KeyboardInterrupt", "The run was stopped.")
        try:
            self._write_last()
        finally:
            self._end_jobs(cut_short.cause if cut_short else None)
        return self._finish(cut_short)

    def _end_strays(self) -> None:
        """End what killed runs and attempts have left, where a cell that took it would wait in vain."""
        store = self._attempt.store
        allocations.end_own(store)
        allocations.end_orphans(store.folders())
        earlier = runs.of_notebook(store, self._meta.notebook)
        apart = (each for each in earlier if each.outcome() and each.record.replica.has_own_folder)
        _cancel([*map(watcher.follow, runs.unfinished_jobs_of(apart))])

    def _may_leave_jobs(self, cause: Cause | None) -> bool:
        """Tell whether its jobs go on, for a later attempt or run to take.

        Behind `host` the next run has another folder, and what they wrote in this one would never come home.
        """
        if self._folder.cancelling or not (cause and cause.retryable):
            return False
        return (
            self._folder.may_retry(self._attempt.number, cause)
            or not self._attempt.record.replica.has_own_folder
        )

    # The kernel

    def _run_cells(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)
        with self._kernel() as manager:
            self._loop.km = manager
            self._loop.execute(env=self._variables(), stdout=subprocess.DEVNULL)
        self._await_the_rest()

    def _await_the_rest(self) -> None:
        """Wait for the jobs that the kernel knew nothing of, such as those of a script that a cell ran."""
        with contextlib.suppress(JobHeld):
            while jobs := [job for job in self._jobs() if not job_kinds.of(job.record).is_service]:
                while not waiting.block(jobs, _LOOK_S):
                    refuse_if_held(map(job_for, jobs), "")
                    self._pass_on_signals()

    @contextlib.contextmanager
    def _kernel(self) -> Iterator[AsyncKernelManager]:
        """Make a kernel's manager. It has no port, on which any user of the node could read the outputs."""
        with tempfile.TemporaryDirectory(prefix="nbexec-", dir=link.socket_folder()) as private:
            self._manager = _Manager(
                kernel_name=self._kernel_name(),
                kernel_spec_manager=_Kernels(),
                transport="ipc",
                ip=f"{private}/kernel",
                connection_file=f"{private}/kernel.json",
            )
            yield self._manager

    def _kernel_name(self) -> str:
        name, language = self._asked["kernel"], self._asked["language"]
        try:
            _Kernels().get_kernel_spec(name)
        except NoSuchKernel:
            absent = f"there is no kernel {name!r} on {processes.HOST}"
            if language != "python":
                raise NbexecError(f"{absent}. Install it there.") from None
            print(f"nbexec: {absent}, so the notebook runs with {sys.executable}.", file=sys.stderr)
            return NATIVE_KERNEL_NAME
        return name

    def _variables(self) -> dict[str, str]:
        resumes = self._asked["resume"] or self._attempt.number > 1
        own = {
            "JPY_SESSION_NAME": self._meta.notebook,
            "NBEXEC_HOME": self._attempt.store.root,
            "NBEXEC_RUN": self._meta.run,
            "NBEXEC_RESUME": "1" if resumes else "",
            runs.HOST_VARIABLE: self._asked["host"] or os.environ.get(runs.HOST_VARIABLE, ""),
            "NBEXEC_BACKEND": os.environ.get("NBEXEC_BACKEND") or self._asked["backend"],
            processes.HOST_VARIABLE: processes.HOST,
        }
        return {name: value for name, value in {**os.environ, **own}.items() if value or name not in own}

    def _explain(self, error: Exception) -> Outcome | None:
        """Say what has cut the cells short."""
        if not self._is_terminated:
            time.sleep(_SIGNALS_APART_S)
        if self._is_terminated:
            return None
        if isinstance(error, DeadKernelError):
            hint = "as a kernel does when memory runs out or compiled code crashes"
            return Outcome.stopped(Cause.SIGNAL, f"its kernel died, {hint}. {_GOES_ON}")
        return worker.own_failure(error)

    # Stops, cancels and time limits

    def _on_signal(self, signum: int, _: object) -> None:
        if signum == signal.SIGTERM:
            self._is_terminated = True
        else:
            self._loop.is_stopped = self._has_new_stop = True
            interrupts.acknowledge()

    async def _follow_signals(self) -> None:
        if self._has_new_stop and self._loop.running is not None:
            await self._manager.interrupt_kernel()
        self._pass_on_signals()

    def _pass_on_signals(self) -> None:
        if self._is_terminated:
            self._loop.shutdown_kernel = "immediate"
            raise _Terminated
        if self._has_new_stop:
            self._has_new_stop = False
            self._stopped.clear()
            self._stop(self._jobs())
        elif self._loop.is_stopped:  # the cell may have submitted one more
            self._stop([*map(watcher.follow, self._loop.unfinished_jobs())])

    def _stop(self, jobs: list[JobHandle]) -> None:
        jobs = [job for job in jobs if job.id not in self._stopped]
        self._stopped.update(job.id for job in jobs)
        for job in (each for each in reversed(jobs) if not job_kinds.of(each.record).is_service):
            try:
                control.request_stop([job])
            except NbexecError:  # no stop can reach it
                control.request_cancel([job], control.WITH_ITS_RUN)

    def _jobs(self) -> list[JobHandle]:
        """Return the unfinished jobs that it has started, and those of earlier runs that it has taken."""
        folders = [*runs.unfinished_jobs_of([self._folder]), *self._loop.unfinished_jobs()]
        return list(dict.fromkeys(map(watcher.follow, folders)))

    def _end_by_signal(self) -> None:
        """Do what there is time for, and die as any job does. Its monitor knows why."""
        is_cancelled = (
            self._folder.cancelling or hooks_of(self._attempt.hooks_module, self._folder).was_cancelled()
        )
        why = "was cancelled." if is_cancelled else f"was cut short, as by its time limit. {_GOES_ON}"
        with contextlib.suppress(OSError, NbexecError):
            self._loop.end_early("JobFailed", f"The run {why}")
            self._write_last()
        with contextlib.suppress(OSError, NbexecError):
            self._end_jobs(Cause.CANCELLED if is_cancelled else Cause.SIGNAL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    # Its end

    def _write_last(self) -> None:
        self._file.notebook_complete()
        try:
            self._file.write(self._file.path)
        except OSError as error:
            self._file.write(spare := self._folder.file("output.ipynb"))
            raise NbexecError(
                f"it cannot write {self._file.path}: {error.strerror}. The notebook is at {spare}."
            ) from None

    def _end_jobs(self, cut_short_by: Cause | None) -> None:
        """End what is left. After its last cell, that is its pilots and residents."""
        left = [] if self._may_leave_jobs(cut_short_by) else self._jobs()
        if cut_short_by:  # their supervisor may be gone, and then nothing would confirm a cancel
            control.request_cancel(left, control.WITH_ITS_RUN)
            allocations.end_own(self._attempt.store)
        _cancel(left)

    def _finish(self, cut_short: Outcome | None) -> Finish:
        if cut_short:
            self._leave_to_monitor(cut_short)
            return Finish(outcome=cut_short)
        if not (found := self._loop.first_failure):
            stop = {"type": "KeyboardInterrupt", "message": "", "traceback": "", "interrupted": "yes"}
            return Finish(error=stop if self._stopped else None)
        index, failure = found
        where = f"In cell {index + 1} of {self._meta.output}:"
        error = {"type": failure.name, "message": failure.value}
        error["traceback"] = f"{where}\n{strip_ansi(failure.traceback).strip()}\n"
        if self._loop.is_stopped:
            error["interrupted"] = "yes"
        elif failure.cause and self._folder.may_retry(self._attempt.number):
            self._leave_to_monitor(Outcome.stopped(failure.cause, failure.value))
        return Finish(error=error)

    def _leave_to_monitor(self, outcome: Outcome) -> None:
        """Exit, if a retry may help. Only the monitor can get one from a scheduler with no client alive."""
        if outcome.cause and outcome.cause.retryable:
            self._folder.leave_verdict(self._attempt.number, outcome)
            worker.leave(worker.NOT_DONE)
