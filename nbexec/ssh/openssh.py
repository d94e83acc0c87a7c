"""Runs the system's ssh, with the user's own configuration and one login for each host."""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import os
import re
import select
import shutil
import subprocess
import tempfile
import threading
from collections import defaultdict
from typing import Any

from nbexec.errors import SubmitError

LOGIN_TIMEOUT_S = 120.0  # with the profile and `setup`, which may be slow
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=2",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)
_KEY_UNKNOWN = re.compile(r"Host key verification failed|HOST IDENTIFICATION HAS CHANGED")
_DENIED = re.compile(r"Permission denied|Too many authentication failures")

# By host. Of two logins at once, neither would find the other's connection.
logging_in: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class LinkDown(SubmitError):
    """There is no connection now. A later try may work."""


class LoginRefused(LinkDown):
    """Trying again soon will not help, and may lock the account."""


@functools.cache
def _socket_folder() -> str:
    folder, owner = tempfile.mkdtemp(prefix="nbexec-ssh-", dir="/tmp"), os.getpid()  # short, for a socket

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _run_ssh(*args: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["ssh", *args],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise SubmitError("There is no `ssh` on the PATH, and `host` needs it. Install OpenSSH.") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LinkDown(f"Cannot run `ssh`: {error}.") from None


def _sharing_options(host: str) -> list[str]:
    """Share a connection, unless the user does: theirs may have passed a two-factor login."""
    settings = dict(line.partition(" ")[::2] for line in _run_ssh("-G", "--", host).stdout.splitlines())
    if settings.get("controlpath", "none") != "none":
        # If ours is the first connection, its end must not take the user's other sessions along.
        return ["ControlPersist=5"] if settings.get("controlpersist", "no") == "no" else []
    os.makedirs(_socket_folder(), 0o700, exist_ok=True)  # a cleaner of /tmp may have taken it
    return ["ControlMaster=auto", f"ControlPath={_socket_folder()}/%C", "ControlPersist=5"]


def has_shared_connection(host: str) -> bool:
    """Tell whether the user has logged in by hand. This asks only this machine."""
    return _run_ssh("-O", "check", "--", host).returncode == 0


class _TimedReader(io.RawIOBase):
    def __init__(self, fd: int) -> None:
        self.timeout_s = LOGIN_TIMEOUT_S
        self._fd = fd
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._poll.poll(self.timeout_s * 1000):
            raise TimeoutError(f"no answer for {self.timeout_s:g} s")
        return os.readv(self._fd, [buffer])


class Shell:
    """A bash on the other machine reads its commands from `fd`, so that none is on a command line."""

    def __init__(self, host: str) -> None:
        self.host = host
        options = [word for option in (*_OPTIONS, *_sharing_options(host)) for word in ("-o", option)]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (a shared connection would hold a pipe open)
        self._process = subprocess.Popen(
            ["ssh", "-T", *options, "--", host, "bash --norc -s"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            # With no terminal and no askpass, not even a jump host's ssh can prompt.
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self.fd = self._process.stdin.fileno()
        self.raw = _TimedReader(self._process.stdout.fileno())
        self.output = io.BufferedReader(self.raw, 1 << 16)
        self._lock = threading.Lock()

    def stderr_tail(self) -> str:
        fd = self._errors.fileno()
        return os.pread(fd, 1500, max(0, os.fstat(fd).st_size - 1500)).decode(errors="replace").strip()

    def login_failure(self, otherwise: str) -> LinkDown:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0)
        said = self.stderr_tail()
        lead = f"Cannot log in to {self.host}: {' '.join(said.split()[-60:]).rstrip('.') or otherwise}."
        if _KEY_UNKNOWN.search(said):
            return LoginRefused(f"{lead} Run `ssh {self.host}` in a terminal, and check the host's key.")
        if _DENIED.search(said):
            return LoginRefused(
                f"{lead} nbexec never asks for a password. Use a key, or set ControlMaster, ControlPath and "
                f"ControlPersist in ~/.ssh/config and log in with `ssh {self.host}` in a terminal."
            )
        return LinkDown(f"{lead} Check the network, and that `ssh {self.host}` works in a terminal.")

    def kill(self) -> None:
        """Readers and writers on other threads get an end of file or an error."""
        with self._lock, contextlib.suppress(OSError):
            self._process.kill()

    def close(self) -> None:
        self.kill()
        with self._process, self._errors:
            pass
