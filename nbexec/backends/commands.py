"""What batch schedulers have in common: running their commands, and needing a shared disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time
import warnings
from collections.abc import Callable, Mapping, Sequence

from nbexec.errors import SubmitError

TIMEOUT_S = 60.0
_LOCAL_DISKS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "xfs", "zfs"}
_MEMORY_DISKS = {"ramfs", "tmpfs"}
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm", "/private/tmp", "/private/var/folders")
_NFS_EXPORTS = "/var/lib/nfs/etab"

_checked_stores: set[str] = set()


class CommandFailed(SubmitError):
    """The command ran and exited with an error."""

    def __init__(self, program: str, said: str) -> None:
        super().__init__(program, said)
        self.said = said

    def __str__(self) -> str:
        return f"{self.args[0]} refused: {self.said}"


class CommandTimeout(SubmitError):
    """The command gave no answer in time. The scheduler may still have acted on it."""


def run(
    argv: Sequence[str],
    *,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    check: bool = True,
    give_up: str = "",
) -> subprocess.CompletedProcess[str]:
    """Run a scheduler's command, with no shell. With `check`, an error raises with its own words.

    A command that prints `give_up` on stderr is ended, and counts as failed. It cannot have `stdin`.
    """
    program, timeout = argv[0], timeout or TIMEOUT_S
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
        streams = (
            _listen(process, give_up, timeout)
            if give_up
            else process.communicate(os.fsencode(stdin), timeout)
        )
    except BaseException as error:
        with contextlib.suppress(OSError), process:  # a site's wrapper script may have children
            os.killpg(process.pid, signal.SIGKILL)
        if isinstance(error, subprocess.TimeoutExpired):
            raise CommandTimeout(f"`{program}` gave no answer within {timeout:g} s.") from None
        raise
    stdout, stderr = (stream.decode(errors="replace") for stream in streams)
    if check and process.returncode:
        raise CommandFailed(program, (stderr.strip() or stdout.strip()) or f"exit code {process.returncode}")
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


def _listen(process: subprocess.Popen[bytes], give_up: str, timeout: float) -> tuple[bytes, bytes]:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return process.communicate(timeout=0.2)
        except subprocess.TimeoutExpired as waited:
            if give_up.encode() in (waited.stderr or b""):
                os.killpg(process.pid, signal.SIGKILL)
            if time.monotonic() > deadline:
                raise


def require(program: str) -> None:
    if not shutil.which(program):
        raise _missing(program)


def _missing(program: str) -> SubmitError:
    return SubmitError(
        f"There is no `{program}` on the PATH of this machine ({os.uname().nodename}). Start the "
        "kernel where the scheduler's commands work, or name that machine with the `host` option."
    )


def warn_if_unshared(root: str, only_here: Callable[[], bool] = lambda: False) -> None:
    """Warn, once for each store, if it is on a disk of this machine's own. Call it from `Backend.check`.

    `only_here` says whether this machine is the scheduler's only node. It is asked only when it matters.
    """
    if root in _checked_stores:
        return
    _checked_stores.add(root)
    path = os.path.realpath(root)
    kind = _disk_kind(path)
    if kind not in _LOCAL_DISKS | _MEMORY_DISKS or any(_under(path, export) for export in _exports()):
        return
    temporary = kind in _MEMORY_DISKS or any(_under(path, folder) for folder in _TEMPORARY)
    if temporary or not only_here():
        warnings.warn(
            f"The job store {root} is on a disk of this machine ({kind}) that other nodes will not see, "
            "so jobs cannot start on them. Work in a shared folder, or set NBEXEC_HOME to one.",
            stacklevel=2,
        )


def _under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _disk_kind(path: str) -> str:
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if _under(path, mount.mountpoint)]
    # Of two mounts on one folder, the later hides the earlier.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def _exports() -> list[str]:
    """On a small cluster, the login node is often the file server."""
    try:
        with open(_NFS_EXPORTS, errors="replace") as table:
            return [line.split()[0] for line in table if line.startswith("/")]
    except OSError:
        return []
