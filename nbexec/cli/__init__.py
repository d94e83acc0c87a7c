"""The `nbexec` command.

`main` parses the arguments, and calls the function of that name in `commands`, `doctor` or `run`. They
act on jobs through the client, `listing` and `details` lay out what they print, and `main` makes an exit
code of an error.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence

import nbexec
from nbexec.errors import NbexecError
from nbexec.states import JobState
from nbexec.system.units import parse_duration

_EPILOG = """\
JOB is an id, a name, a native id, or a unique start of an id; a sweep's name means all of its jobs.
The store is NBEXEC_HOME, or else .nbexec in this folder.
Exit codes: 0 success, 1 it did not work or the job is not done, 2 bad usage or no such job."""


def _duration(text: str) -> float:
    try:
        return 0.0 if text.strip() == "0" else parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nbexec",
        description="See and control the jobs that notebooks and scripts have submitted.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nbexec {nbexec.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, about: str, *, job: bool = True, json: bool = False) -> Callable[..., object]:
        sub = commands.add_parser(name, help=about, description=about[0].upper() + about[1:] + ".")
        if job:
            sub.add_argument("job", metavar="JOB", help="an id or its start, a name, or a native id")
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub.add_argument

    ls = command("ls", "list jobs and pilots, oldest first", job=False, json=True)
    ls("--state", action="append", metavar="S", help=f"only these: {', '.join(JobState)}")
    ls("--name", metavar="PATTERN", help="only those whose name matches, as in 'fit*'")
    ls("--since", type=_duration, metavar="TIME", help="only those submitted within this time, as in 2d")
    ls("--items", action="store_true", help="give each item of a sweep a row")
    command("show", "show what ran, from what, where and when, and what it made", json=True)
    which = command(
        "which", "name the job that last wrote a file, and say if it has changed", job=False, json=True
    )
    which("file", metavar="FILE")
    command("logs", "print a job's stdout and stderr")(
        "-f", "--follow", action="store_true", help="keep printing until the job ends"
    )
    command("wait", "wait for a job; exit 0 only if it is done")(
        "--timeout", type=_duration, metavar="TIME", help="give up after this long, as in 30m"
    )
    command("cancel", "end a job, its child processes, and the jobs that wait on it")(
        "--force", action="store_true", help="end a resident even if it cannot save its variables"
    )
    command("stop", "raise KeyboardInterrupt in a job, so that it keeps its work")
    command("stack", "print a running job's Python stacks")
    command("fetch", "copy files from the folder of a job on another machine")(
        "patterns", nargs="+", metavar="PATTERN", help="a file, a folder, or a pattern such as '*.csv'"
    )
    command("hold", "keep a job that has not started from starting")
    command("release", "let a held job start")
    for name, about in (
        ("pin", "have clean-up spare jobs, and all that they need to load"),
        ("unpin", "let clean-up drop pinned jobs again"),
        ("rm", "remove jobs that have ended"),
    ):
        add = command(name, about, job=False)
        add("jobs", nargs="+", metavar="JOB", help="an id or its start, a name, or a native id")
        if name == "rm":
            add(
                "-f",
                "--force",
                action="store_true",
                help="also if pinned, needed, or with the only copy of something",
            )
    gc = command("gc", "remove jobs that were delivered or cancelled, and say what that freed", job=False)
    gc("--older-than", type=_duration, metavar="TIME", help="as in 7d or 0s; by default the keep_for setting")
    gc("--uncollected", action="store_true", help="also remove finished jobs whose results nobody collected")
    # It has the options of `%%submit`, which `run` reads itself.
    about = "run a whole notebook as a job, and print the job's id"
    commands.add_parser("run", help=about, add_help=False, prefix_chars="\0").add_argument("words", nargs="*")
    doctor = command("doctor", "run a real job and report each step", job=False)
    doctor("-b", "--backend", help="a backend, profile or pilot; by default the configured one")
    doctor("--container", metavar="IMAGE", help="run the job in this image")
    doctor("unnamed", nargs="?", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        home = args.command if args.command in ("doctor", "run") else "commands"
        module = nbexec._module(f"cli.{home}")  # noqa: SLF001
        code = getattr(module, args.command)(args)
        sys.stdout.flush()
        return int(code)
    except NbexecError as error:
        print(f"nbexec: {error}", file=sys.stderr)
        return 2 if isinstance(error, LookupError | ValueError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `nbexec ls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
