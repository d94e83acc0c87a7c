"""Builds the command line of a job: a shell script that sets up its environment and starts the worker."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence

from nbexec import boot
from nbexec.configuration import environment
from nbexec.configuration.options import VARIABLE_NAME
from nbexec.store import Environment, JobFolder, JobRecord, files, job_kinds
from nbexec.store.folder import INTERRUPTED

_SET_BY_BASH = {"PWD", "OLDPWD", "SHLVL", "_"}
_READ_ONLY = {"SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID", "BASH_VERSINFO"}
_MODULE_INIT = """\
type module >/dev/null 2>&1 || for nbexec_init in /etc/profile.d/*lmod.sh /etc/profile.d/*modules.sh; do
  if [ -r "$nbexec_init" ]; then . "$nbexec_init"; fi
done"""


def script(record: JobRecord, env: Environment, *, entry: str) -> str:
    """Write the script that is called as `bash SCRIPT FOLDER [worker flags]`.

    Of the variables, later wins: kernel, scheduler, setup, env. `entry` is shell text that names the
    boot file and the module to start.
    """
    lines = [
        "#!/bin/bash",
        'nbexec_args=("$@"); set --',  # `source activate` would take them for its own
        f"trap '(umask 077; : >\"${{nbexec_args[0]}}/{INTERRUPTED}\")' EXIT",
    ]
    lines += exports(env.kernel)
    threads = environment.thread_variables(record, env.kernel)
    lines += [f"export {key}={value}" for key, value in threads.items()]
    given = [f"export {key}={shlex.quote(value)}" for key, value in env.env.items()]
    if env.setup:
        lines += [*given, _MODULE_INIT, 'nbexec_args[0]=$(cd "${nbexec_args[0]}" && pwd)']
        if record.cwd:
            lines.append(f"cd {shlex.quote(record.cwd)} 2>/dev/null")
    for number, command in enumerate(env.setup, 1):
        lines += _setup_line(command, f"nbexec: setup line {number} ({_program(command)})")
    expect = ["--expect", record.python_version] if job_kinds.of(record).holds_code else []
    interpreter = record.options.get("python") or record.python
    missing = shlex.quote(f"nbexec: there is no Python at {interpreter}. Set the `python` option.")
    if os.sep in record.options.get("python", ""):
        lines.append(f'export PATH={shlex.quote(os.path.dirname(interpreter))}:"$PATH"')
    lines += [
        *given,
        "export PYTHONUNBUFFERED=1",
        f"command -v {shlex.quote(interpreter)} >/dev/null || {{ echo {missing} >&2; exit 127; }}",
        f'exec {shlex.quote(interpreter)} {entry} {shlex.join(expect)} "${{nbexec_args[@]}}"',
    ]
    return "\n".join(lines) + "\n"


def _setup_line(command: str, title: str) -> list[str]:
    """Run one `setup` line. Its syntax is checked first, since bash prints all of a line it cannot read."""
    shell_options = "shopt -s extglob\n" if "extglob" in command else ""
    unrun = shlex.quote(f"{shell_options}set -n\n{command}")
    advice = "is not valid bash. Put a value with special characters in quotes."
    return [
        f'(eval {unrun}) 2>/dev/null || {{ echo "{title} {advice}" >&2; exit {boot.CANNOT_START}; }}',
        f'eval {shlex.quote(command)} || {{ echo "{title} exited with $?" >&2; exit {boot.CANNOT_START}; }}',
    ]


def exports(environ: Mapping[str, str]) -> list[str]:
    """Return the lines that set these variables.

    Where the launcher has passed them on itself, one that differs now was set for this job, and stays.
    """
    lines = []
    for key, value in environment.outside_allocation(environ).items():
        if VARIABLE_NAME.fullmatch(key) and key not in _SET_BY_BASH and key not in _READ_ONLY:
            is_set = f"${{{key}+set}}"
            stays = is_set if key in environment.OF_THE_NODE else f"${{{environment.INHERITED}:+{is_set}}}"
            lines.append(f'[ -n "{stays}" ] || export {key}={shlex.quote(value)}')
    return [*lines, f"unset {environment.INHERITED}"]


def bash() -> str:
    return "/bin/bash" if shutil.which("/bin/bash") else shutil.which("bash") or "bash"


def _program(command: str) -> str:
    """Name a setup line by its first word, since the rest may be a secret."""
    first = VARIABLE_NAME.match(command.strip())
    return f"{first[0]} ..." if first else "..."


class Launcher:
    """Builds command lines, with one script for all the jobs that can share it."""

    def __init__(self) -> None:
        self._last: tuple[tuple[object, ...], str, Environment] | None = None

    def prepare(self, folder: JobFolder, flags: Sequence[str]) -> tuple[list[str], Environment]:
        record, blobs = folder.record, folder.store.blobs
        threads, options = environment.threads_of(record), record.options
        key = (record.code, record.environment, record.kind, record.cwd, record.python, threads, options)
        if not (self._last and self._last[0] == key and blobs.keep(self._last[1])):
            env = folder.read_environment()
            entry = shlex.join([folder.store.code.boot_file(record.code), "nbexec.worker.shepherd"])
            text = script(record, env, entry=entry)
            self._last = (key, blobs.put(text.encode(errors="surrogateescape")), env)
        _, name, env = self._last
        folder.note_script(name)
        files.append(folder.launch_log)
        return [bash(), blobs.path(name), folder.path, *flags], env
