"""Runs one attempt in this process, from its logs to its outcome."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
import traceback
from typing import NoReturn

from nbexec import boot
from nbexec.configuration import environment, secrets
from nbexec.errors import NbexecError
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Notes, Outcome, Payload, files, job_kinds, revealing
from nbexec.store.folder import set_default_root
from nbexec.store.ranks import leads_ranks
from nbexec.system import private_names, processes
from nbexec.worker import hooks, interrupts, job_api, watch
from nbexec.worker.attempt import Attempt, Finish, finish_files, flush_streams

NOT_DONE = 70  # the exit code for "there is an outcome, and it is no success"
_LEADER, _OWN_FOLDER = "nbexec.ranks.leader", "nbexec.worker.own_folder"
_CONTAINER = "nbexec.worker.container"


def execute(folder: JobFolder, number: int, hooks_module: str = "") -> int:
    """Run an admitted attempt, publish its outcome, and return the exit code for this process."""
    pid = os.getpid()
    attempt = Attempt.current = Attempt(folder, number, hooks_module)
    kind, is_leader = job_kinds.of(attempt.record), leads_ranks(folder)
    try:
        runs_code = not is_leader and kind is not job_kinds.PILOT
        starts_container = runs_code and "container" in attempt.record.options and not watch.image
        if runs_code and not starts_container:  # under seccomp, Apptainer could not use its privileges
            watch.start_observer(attempt.record)
        _enter(attempt)
        if starts_container and kind.holds_code:
            boot.load(_CONTAINER).stand_in(attempt)
        runner = boot.load(_LEADER if is_leader else kind.runner)
        if not kind.is_service:
            prepare_files(attempt, os.getcwd(), is_watched=not is_leader)
        finish: Finish = runner.run(attempt)
        outcome = finish.outcome or outcome_of(attempt, finish)
    except BaseException as error:
        finish, outcome = Finish(), own_failure(error)
    if os.getpid() != pid:  # a fork of the job has fallen off the end of its code
        os._exit(0)
    finish_files()
    watch.end(finish.trace)
    if kind.keeps_variables and attempt.record.replica.has_own_folder:
        with contextlib.suppress(OSError):
            boot.load(_OWN_FOLDER).leave(folder)
    if not (is_leader or kind.is_service) and (left := _announce_daemons()):
        outcome.notes = outcome.notes | Notes(daemons=[*left, *watch.observer_sessions()])
    flush_streams()
    for fd in (1, 2):
        files.hand_on(fd)
    if folder.stopping(number) or hooks.leaves_end_to_monitor(folder, number, outcome, hooks_module):
        return NOT_DONE  # its monitor knows why, and how to have it tried again
    if folder.cancelling and not finish.outcome:
        finish, outcome = Finish(), folder.cancellation()
    job_api.flush_progress()
    if not is_leader:
        outcome.peak_memory, outcome.cpu_seconds = _peak_memory(), sum(os.times()[:4])
    return 0 if conclude(attempt, outcome, finish.payload) and outcome.state is JobState.DONE else NOT_DONE


def prepare_files(attempt: Attempt, root: str, *, is_watched: bool = True) -> None:
    """Put the job's files in place, and start observing what it does. `root` is its folder."""
    revealing.written_before(attempt.folder)
    if attempt.record.meta.files or attempt.record.replica.home:
        boot.load(_OWN_FOLDER).enter(attempt.folder, root)
    if is_watched:
        watch.begin(attempt, root)


def conclude(attempt: Attempt, outcome: Outcome, payload: Payload | None) -> bool:
    """Return whether this outcome stands, with its result."""
    outcome.versions = {**outcome.versions, **watch.versions()}
    if outcome.error and attempt.record.meta.has_secret:  # a traceback quotes the code
        addresses = secrets.named(attempt.folder.read_environment().notify)
        secrets.here(addresses).leave_out_of(outcome, attempt.record)
    try:
        return attempt.folder.conclude(attempt.number, outcome, payload)
    except OSError as error:
        failure = own_failure(error, Cause.EXCEPTION, "its result could not be stored: ")
        attempt.folder.conclude(attempt.number, failure)
        return False


def leave(code: int) -> NoReturn:
    """Exit as Python would, without the slow teardown of every module."""
    with contextlib.suppress(BaseException):
        private_names.run_exit_handlers()
        flush_streams()
    os._exit(code)


def write_to_logs(attempt: Attempt) -> None:
    for fd, stream in enumerate(("stdout", "stderr"), 1):
        log = files.open_append(attempt.folder.log_path(stream, attempt.number))
        os.dup2(log, fd)
        os.close(log)


def _enter(attempt: Attempt) -> None:
    folder = attempt.folder
    write_to_logs(attempt)
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    processes.adopt_orphans()
    os.environ[environment.JOB_VARIABLE] = folder.id
    os.environ["PYTHONUNBUFFERED"] = "1"
    set_default_root(folder.store.root)
    if attempt.record.custom_environment and not attempt.record.options.keys() & {"python", "container"}:
        _mention_unused_python(folder)
    cwd = folder.workdir
    try:
        if not attempt.record.cwd:
            os.makedirs(cwd, 0o700, exist_ok=True)
        os.chdir(cwd)
    except OSError as error:
        raise NbexecError(
            f"its working folder {cwd} cannot be used on {processes.HOST}: {error.strerror}. "
            "Set `workdir` to a folder that this machine sees."
        ) from None


def _mention_unused_python(folder: JobFolder) -> None:
    given = folder.read_environment()
    if not (given.setup and job_kinds.of(folder.record).holds_code):
        return
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = os.environ.get(variable)
        changed = prefix != given.kernel.get(variable)
        if prefix and changed and os.path.realpath(prefix) != os.path.realpath(sys.prefix):
            problem = f"`setup` activated {prefix}, but the job runs {sys.executable}."
            advice = "To run that one's Python, set the option `python` to python."
            print(f"nbexec: {problem} {advice}", file=sys.stderr)
            return


def outcome_of(attempt: Attempt, finish: Finish) -> Outcome:
    return interrupts.amend(attempt, _as_the_code_ended(finish))


def _as_the_code_ended(finish: Finish) -> Outcome:
    if finish.error is None:
        return Outcome(JobState.DONE, exit_code=finish.exit_code, notes=finish.notes)
    kind, message = finish.error["type"], finish.error["message"].strip()
    reason = f"{kind}: {message}"[:2000] if message else kind
    cause = finish.cause or Cause.EXCEPTION
    code = 0 if kind == "SystemExit" and not finish.exit_code else finish.exit_code or 1
    return Outcome(JobState.FAILED, cause, reason, code, finish.error, finish.notes)


def own_failure(error: BaseException, cause: Cause = Cause.SETUP, lead: str = "") -> Outcome:
    if isinstance(error, NbexecError):
        return Outcome.stopped(cause, lead + str(error), 1)
    with contextlib.suppress(OSError):
        traceback.print_exception(error)
    return Outcome.stopped(cause, f"{lead}{type(error).__name__}: {error}", 1)


def _peak_memory() -> int:
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak if sys.platform == "darwin" else peak * 1024


def _announce_daemons() -> list[int]:
    """Name on stderr each process that the job has put in a session of its own, and return those sessions.

    Such a process lives on, as it would after a plain cell.
    """
    if not _has_children():
        return []
    import psutil

    sessions: dict[int, None] = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            session = os.getsid(process.pid)
            if session in (os.getsid(0), *sessions) or process.status() == psutil.STATUS_ZOMBIE:
                continue
            sessions[session] = None
            # A supervisor of its own jobs ends by itself.
            if not any(word.endswith("/nbexec/boot.py") for word in process.cmdline()):
                said = f"The job started a daemon, {process.name()}, with the process id {process.pid}."
                print(f"nbexec: {said} It is left running.", file=sys.stderr)
    return list(sessions)


def _has_children() -> bool:
    """Ask the system, which is far quicker than a search. Most jobs have none."""
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
