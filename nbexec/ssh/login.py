from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbexec import __version__, boot
from nbexec.errors import SubmitError
from nbexec.ssh.openssh import LinkDown, Shell, logging_in
from nbexec.store import code_copies, files

_MINOR = boot.VERSION.rpartition(".")[0]
_OF_THE_AGENT = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "NBEXEC_REMOTE_HOME")
# /etc/profile may start PATH afresh, which would lose what the login had set.
_PROFILE = """\
nbexec_path=$PATH
if [ -r /etc/profile ]; then . /etc/profile; fi
case ":$PATH:" in *":$nbexec_path:"*) ;; *) PATH=$nbexec_path:$PATH ;; esac
for nbexec_file in ~/.bash_profile ~/.bash_login ~/.profile; do
  if [ -r "$nbexec_file" ]; then . "$nbexec_file"; break; fi
done"""


class RemotePython(NamedTuple):
    """These decide which Python runs on the other machine. Jobs that agree on them share an agent."""

    python: str | None
    setup: tuple[str, ...]
    env: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, python: str | None, setup: Sequence[str], env: Mapping[str, str]) -> RemotePython:
        return cls(python, tuple(setup), tuple((key, env[key]) for key in _OF_THE_AGENT if key in env))


def _script(remote: RemotePython, marker: str, arguments: str, *, profile: bool, setup: bool) -> str:
    exports = [f"export {key}={shlex.quote(value)}" for key, value in remote.env]
    lines = [f"eval {shlex.quote(line)}" for line in remote.setup if setup]
    if remote.python:
        home, rest = ("~/", remote.python[2:]) if remote.python.startswith("~/") else ("", remote.python)
        choice = [f"nbexec_python={home}{shlex.quote(rest)}"]
    else:
        fits = f"import sys, xxhash; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
        choice = [
            "nbexec_python=python3",
            f"for nbexec_other in python3 python python{_MINOR}; do",
            f"  $nbexec_other -c {shlex.quote(fits)} 2>/dev/null && nbexec_python=$nbexec_other && break",
            "done",
        ]
    preparation = ["cd", _PROFILE if profile else ":", *exports, *lines, *exports, "set +eu", "cd", *choice]
    script = [  # one group, so that bash has read it all before anything runs
        f"{{ echo; echo '{marker}{{}}'; {{",
        *preparation,
        "} </dev/null >&2",
        f'command -v "$nbexec_python" >/dev/null && exec "$nbexec_python" {arguments}',
        f"echo; echo '{marker}{{}}'; exit; }}\n",
    ]
    return "\n".join(script)


class Login:
    shell: Shell
    root = ""  # of the store there

    def __init__(self, host: str, remote: RemotePython, program: str = "", words: Sequence[str] = ()) -> None:
        """Prepare to run `program`, which is a file beside this one. By default that starts the agent."""
        self.host = host
        self.remote = remote
        self.step = "login"  # the one under way
        self._marker = f"nbexec-{os.urandom(8).hex()}"
        source = Path(__file__).with_name(program or "bootstrap.py").read_text()
        words = words if program else [code_copies.own_name(), *boot.NEEDED]
        self._arguments = shlex.join(["-c", source, self._marker, *words])

    def steps(self) -> Iterator[str]:
        """Yield what each step found. A step that fails raises a `SubmitError` that says how to mend it."""
        facts = self.open()
        with self._closing_on_error():
            yield f"{self.host} lets you in with no prompt"
            yield from self._start(facts)

    def open(self) -> dict[str, Any]:
        """Return what the program says first, or nothing if no Python runs it."""
        # A profile or a `setup` that ends the shell is for the job to report, if it matters.
        for profile, setup in ((True, True), (False, True), (True, False), (False, False)):
            script = _script(self.remote, self._marker, self._arguments, profile=profile, setup=setup)
            self.shell = self._open_shell(script)
            with self._closing_on_error():
                if (facts := self.reply()) is not None or not (profile or setup):
                    break
            self.shell.close()
        return facts or {}

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.shell.close()
            if isinstance(error, OSError):
                raise LinkDown(f"The login to {self.host} stalled or broke off: {error}.") from None
            raise

    def _open_shell(self, script: str) -> Shell:
        with logging_in[self.host]:
            self.shell = shell = Shell(self.host)
            try:
                try:
                    files.write_all(shell.fd, os.fsencode(script))
                    if self.reply() is not None:
                        return shell
                    why = "it closed the connection"
                except OSError as error:
                    why = str(error)
                raise shell.login_failure(why)
            except BaseException:
                shell.close()
                raise

    def reply(self) -> dict[str, Any] | None:
        """Return the program's next message, and skip whatever else a login prints."""
        for line in self.shell.output:
            if line.startswith(self._marker.encode()):
                return json.loads(line[len(self._marker) :])
        return None

    def _start(self, facts: dict[str, Any]) -> Iterator[str]:
        self.step = "python"
        printed = f" The login printed:\n{text}" if (text := self.shell.stderr_tail()) else ""
        choose = (
            f"Add --sync, or point the `python` option at a Python {_MINOR} there, or load one with `setup`."
        )
        if not facts:
            wanted = self.remote.python or "python3"
            raise SubmitError(f"There is no Python that runs as {wanted} on {self.host}. {choose}{printed}")
        there = f"Python {facts['version']} at {facts['python']}"
        if facts["version"].rpartition(".")[0] != _MINOR:
            raise SubmitError(
                f"{self.host} has {there}, and this is Python {boot.VERSION} at {sys.executable}. "
                f"Code cannot travel between minor versions. {choose}{printed}"
            )
        yield there
        self.step = "nbexec"
        if facts["missing"]:
            raise SubmitError(
                f"{there} on {self.host} lacks nbexec: it has no {', '.join(facts['missing'])}. Add --sync, "
                f"or run `{facts['python']} -m pip install PATH` there, with nbexec's folder or git URL, or "
                f"choose another environment with `python` or `setup`.{printed}"
            )
        if facts["store_problem"]:
            raise SubmitError(
                f"nbexec cannot keep jobs in {facts['root']} on {self.host}: {facts['store_problem']}. "
                "Mend that, or set NBEXEC_REMOTE_HOME there, or with `env`, to a private folder."
            )
        code = b"" if facts["has_code"] else code_copies.archive()
        files.write_all(self.shell.fd, b"%d\n" % len(code) + code)
        if self.reply() is None:
            raise LinkDown(f"nbexec did not start under {there} on {self.host}:\n{self.shell.stderr_tail()}")
        self.root = facts["root"]
        yield f"nbexec {__version__} runs there, and keeps jobs in {self.root}"
