from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

from nbexec.backends.base import QueueFull, Unreachable
from nbexec.errors import SubmitError

TIMEOUT_S = 60.0


class CommandFailed(SubmitError):
    """The command ran and exited with an error."""

    def __init__(self, program: str, said: str) -> None:
        super().__init__(program, said)
        self.said = said

    def __str__(self) -> str:
        return f"{self.args[0]} refused: {self.said}"


class CommandTimeout(SubmitError):
    """The command gave no answer in time. The scheduler may still have acted on it."""


class Unanswered(Unreachable):
    """The scheduler may have done what was asked."""


@contextlib.contextmanager
def outages(
    down: re.Pattern[str], unanswered: re.Pattern[str] | None = None, full: re.Pattern[str] | None = None
) -> Iterator[None]:
    """Tell a scheduler that is away or full from one that refuses, by these words of its commands."""
    try:
        yield
    except CommandTimeout as error:
        raise Unanswered(str(error)) from None
    except CommandFailed as error:
        if full and (limit := full.search(error.said)):
            raise QueueFull(f"The scheduler takes no more jobs for now ({limit[0]})") from None
        if unanswered and unanswered.search(error.said):
            raise Unanswered(str(error)) from None
        if down.search(error.said):
            raise Unreachable(str(error)) from None
        raise


def run(
    argv: Sequence[str],
    *,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    check: bool = True,
    abort_on: str = "",
) -> subprocess.CompletedProcess[str]:
    """Run a scheduler's command, with no shell. With `check`, an error raises with its own words.

    A command that prints `abort_on` to stderr is ended, and counts as failed. It cannot have `stdin`.
    """
    program = argv[0]
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,  # a kernel interrupt goes to the kernel's whole process group
        )
    except OSError as error:
        if isinstance(error, FileNotFoundError) and error.filename == program:
            raise _missing(program) from None
        raise SubmitError(f"Cannot run `{program}`: {error}.") from None
    try:
        streams = _wait(process, abort_on) if abort_on else process.communicate(os.fsencode(stdin), TIMEOUT_S)
    except BaseException as error:
        with contextlib.suppress(OSError), process:  # a site's wrapper script may have children
            os.killpg(process.pid, signal.SIGKILL)
        if isinstance(error, subprocess.TimeoutExpired):
            raise CommandTimeout(f"`{program}` gave no answer within {TIMEOUT_S:g} s.") from None
        raise
    stdout, stderr = (stream.decode(errors="replace") for stream in streams)
    if check and process.returncode:
        raise CommandFailed(program, (stderr.strip() or stdout.strip()) or f"exit code {process.returncode}")
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


def _wait(process: subprocess.Popen[bytes], abort_on: str) -> tuple[bytes, bytes]:
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            return process.communicate(timeout=0.2)
        except subprocess.TimeoutExpired as waited:
            if abort_on.encode() in (waited.stderr or b""):
                os.killpg(process.pid, signal.SIGKILL)
            if time.monotonic() > deadline:
                raise


def require(program: str) -> None:
    if not shutil.which(program):
        raise _missing(program)


def _missing(program: str) -> SubmitError:
    return SubmitError(
        f"There is no `{program}` on the PATH of this machine ({os.uname().nodename}). Start the "
        f"kernel where the scheduler's commands work, or name that machine with the `host` option."
    )
