"""Runs a job's code in an Apptainer or Singularity container, and nothing else of the job.

    shepherd -> the job's process -> apptainer -> sh -> the image's Python, or a command's program

The shepherd and a leader of ranks stay outside, where the scheduler's commands are. So does the job's
process, which passes signals in and ends as the code does.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from nbexec import boot
from nbexec.configuration import environment, images
from nbexec.configuration.options import VARIABLE_NAME
from nbexec.errors import NbexecError
from nbexec.job_context.tracking import origins
from nbexec.store import JobFolder, files
from nbexec.store.ranks import RankFolder
from nbexec.system import mounts, private_names, processes
from nbexec.worker import interrupts, stacks, streams, watch
from nbexec.worker.admission import open_folder
from nbexec.worker.attempt import Attempt

_ENTERED = "entered"  # an attempt's file, with the id of the first process in its container
_BEGUN = "begun"  # and this says that nbexec has loaded there
_RUN, _MEMBER = "nbexec.worker.run", "nbexec.ranks.member"
_PASSED_IN = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, stacks.SIGNAL)
_MINOR = boot.VERSION.rpartition(".")[0]
_SAID = 2000
_OF_THE_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/proc", "/sys", "/dev")
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")  # ours go in front of the image's
_NAME_A_PYTHON = ("PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX")
_PARTS_OF_A_PYTHON = ("bin", "etc", "include", "lib", "libexec", "share", "ssl")
_CHOOSE_PYTHON = f"""\
nbexec_found=
for nbexec_python in python3 python python{_MINOR} ''; do
  nbexec_version=$($nbexec_python -E -S -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
  [ "$nbexec_version" = {_MINOR} ] && break
  nbexec_found=${{nbexec_found:-$nbexec_version}}
done
if [ -z "$nbexec_python" ]; then
  nbexec_found=${{nbexec_found:+Python $nbexec_found}}
  echo "The image has ${{nbexec_found:-no Python}} on its PATH, and this code needs Python {_MINOR}." \\
    "Choose an image with that, or name the folder of one in it with" \\
    "--env APPTAINERENV_PREPEND_PATH=FOLDER." >&2
  exit {boot.CANNOT_START}
fi"""


class Container:
    """One start of a job's image. It is a process group of its own, or Apptainer would double each SIGINT."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._folder = attempt, attempt.folder
        self._program, self._image = images.find_program(), images.locate(attempt.record.options["container"])
        self._entered = self._folder.file(_ENTERED, attempt.number)
        self._runtime: subprocess.Popen[bytes] | None = None
        watch.image = images.identity(self._image)

    def run_program(self, argv: Sequence[str]) -> int:
        """Run a command's program, which needs no Python there, and return its exit code."""
        # The notebook's backend is a package that the image need not have.
        figures = "case $MPLBACKEND in module://*) export MPLBACKEND=agg ;; esac"
        return self._run([figures], shlex.join(argv), [])

    def run_code(self) -> int:
        """Have the image's Python run the attempt, with our code and with the packages that it needs."""
        lending = boot.load("nbexec.worker.lending")
        loan, attempt = lending.find(), self._attempt
        job = self._folder.store.folder(self._folder.id)
        words = [job.path, attempt.number, attempt.hooks_module, self._folder.rank, os.getpid()]
        lines = [
            _CHOOSE_PYTHON,
            *_exports({**loan.variables(), processes.HOST_VARIABLE: processes.HOST}),
            "trap '' INT",  # an interrupt that comes before Python is ready is found in the folder
        ]
        command = f'"$nbexec_python" {shlex.join([boot.PATH, __name__, *map(str, words)])}'
        borrowed = [_mount(each, lending.INSIDE + each, "ro") for each in _outermost(loan.folders)]
        code = self._run(lines, command, borrowed)
        if code == boot.CANNOT_START and not os.path.exists(self._folder.file(_BEGUN, attempt.number)):
            raise self._failure(code)
        return code

    def _run(self, lines: Sequence[str], command: str, flags: Sequence[str]) -> int:
        """The script comes on stdin, since its variables may be secrets and Apptainer would expand them."""
        flags = [*_gpu_flags(self._folder), *(_mount(each, each) for each in _bound(self._folder)), *flags]
        argv = [self._program, "--quiet", "exec", *flags, "--pwd", "/", self._image, "/bin/sh"]
        script = [
            *_exports(_own_variables(self._folder)),
            f"cd {shlex.quote(os.getcwd())} || exit",
            '[ -x "$SHELL" ] || export SHELL="$(command -v bash || echo /bin/sh)"',  # `!` lines run in it
            *lines,
            f"(umask 077; echo $$ >{shlex.quote(self._entered)}) || exit",
            f"exec {command} </dev/null\n",
        ]
        for signum in _PASSED_IN:
            signal.signal(signum, lambda got, _: self.send(got))
        with watch.looking_aside(), tempfile.TemporaryFile() as text:
            text.write(os.fsencode("\n".join(script)))
            text.seek(0)
            self._runtime = subprocess.Popen(
                argv,
                stdin=text,
                env=_without_this_python(os.environ),
                close_fds=self._folder.rank is None,  # MPI may need one
                preexec_fn=processes.set_apart,
            )
        code = self._runtime.wait()
        with contextlib.suppress(OSError):
            os.killpg(self._runtime.pid, signal.SIGKILL)
        is_ended_by_us = self._folder.stopping(self._attempt.number) or interrupts.has_come(self._attempt)
        if not (os.path.exists(self._entered) or is_ended_by_us or code < 0):
            raise self._failure(code)
        return code

    def _failure(self, code: int) -> NbexecError:
        said = files.read_text(self._folder.log_path("stderr", self._attempt.number), _SAID).strip()
        why = said or f"{self._program} exited with code {code}"
        return NbexecError(f"it could not start in {self._image} on {processes.HOST}: {why}")

    def send(self, signum: int) -> bool:
        """Pass a signal in, and tell whether anything was there to get it."""
        from nbexec.worker.process_tree import ProcessTree

        if pid := self._first_process():
            with contextlib.suppress(OSError):
                if signum == signal.SIGINT:
                    ProcessTree(pid).interrupt()
                else:
                    os.kill(pid, signum)
        elif signum == signal.SIGTERM and self._runtime:
            self._runtime.terminate()
        return bool(pid)

    def _first_process(self) -> int | None:
        """Find it among our own, since it may know itself by its id in a namespace."""
        import psutil

        own = files.read_text(self._entered).strip()
        for process in psutil.Process().children(recursive=True) if own else ():
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status") as status:
                ids = [line.split()[-1] for line in status if line.startswith(("Pid:", "NSpid:"))]
                if ids[-1] == own:
                    return int(process.pid)
        return None


def stand_in(attempt: Attempt) -> NoReturn:
    """Run the attempt in its container, and end as it does there, so that the monitor can tell why."""
    container = Container(attempt)
    signal.signal(signal.SIGINT, lambda got, _: container.send(got))
    code = container.run_code()
    private_names.run_exit_handlers()
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def main(argv: Sequence[str]) -> int:
    """Go on, in the container, with an attempt that has been admitted."""
    path, number, hooks_module, rank, outside = argv
    job, attempt = open_folder(path), int(number)
    folder = RankFolder(job, attempt, int(rank)) if rank.isdecimal() else job
    files.append(folder.file(_BEGUN, attempt))
    streams.prepare()
    interrupts.defer()
    watch.image, watch.outside_pid = os.environ[images.VARIABLE], int(outside)
    for hidden in (each for each in folder.record.meta.elsewhere if not os.path.exists(each)):
        print(f"nbexec: The cell names {hidden}. {images.not_mounted(hidden)}", file=sys.stderr)
    if folder is not job:
        boot.load(_MEMBER).run_rank(folder)
    run = boot.load(_RUN)
    return int(run.leave(run.execute(folder, attempt, hooks_module)))


# What the container sees


def _gpu_flags(folder: JobFolder) -> list[str]:
    if not folder.record.options.get("gpus"):
        return []
    return ["--rocm" if os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl") else "--nv"]


def _bound(folder: JobFolder) -> list[str]:
    """Return what is mounted at its own path, beside what the site mounts."""
    here, record = os.getcwd(), folder.record
    wanted = [here, folder.store.root, boot.FOLDER, os.environ.get("TMPDIR", ""), *_own_home().values()]
    if not record.replica.home:
        notebook = record.meta.notebook  # or its kernel's folder
        wanted.append(notebook if os.path.isdir(notebook) else os.path.dirname(notebook))
    with os.scandir(here) as entries:  # as in data -> /scratch/data
        links = [os.path.join(here, os.readlink(each)) for each in entries if each.is_symlink()]
    wanted += (each for each in links if not any(mounts.is_under(each, top) for top in _OF_THE_SYSTEM))
    found = (each for each in wanted if os.path.isabs(each) and os.path.exists(each))
    return _outermost({name(each) for each in found for name in (os.path.normpath, os.path.realpath)} - {"/"})


def _own_home() -> dict[str, str]:
    """Return HOME, if it is not the one that Apptainer mounts and sets."""
    with contextlib.suppress(KeyError):
        if os.environ["HOME"] != pwd.getpwuid(os.getuid()).pw_dir:
            return {"HOME": os.environ["HOME"]}
    return {}


def _outermost(paths: set[str]) -> list[str]:
    return sorted(p for p in paths if not any(p != other and mounts.is_under(p, other) for other in paths))


def _mount(source: str, target: str, *flags: str) -> str:
    """Use --mount only for a path that --bind would split, since Singularity before 3.9 lacks it."""
    if not set(source) & set(',:"\\'):
        return "--bind=" + ":".join([source, target, *flags])
    paths = ('"{}"'.format(each.replace('"', '""')) for each in (f"src={source}", f"dst={target}"))
    return "--mount=" + ",".join(["type=bind", *paths, *flags])


def _without_this_python(environ: Mapping[str, str]) -> dict[str, str]:
    """Leave out the variables that would lead the image's libraries to this Python's files."""
    parts = [] if sys.prefix.startswith("/usr") else [f"{sys.prefix}/{each}" for each in _PARTS_OF_A_PYTHON]
    kept = {
        name: value
        for name, value in environ.items()
        if name not in _NAME_A_PYTHON and (":" in value or not any(mounts.is_under(value, p) for p in parts))
    }
    if own := [
        each for each in kept.pop("PYTHONPATH", "").split(":") if each and not origins.installed(each)
    ]:
        kept["PYTHONPATH"] = ":".join(own)
    return {**kept, "PATH": environ.get("PATH", os.defpath)}


def _own_variables(folder: JobFolder) -> dict[str, str]:
    """Return what must win over the image's variables: the scheduler's, a rank's, ours, and `env`."""
    given, of_the_user = folder.read_environment(), environment.of_the_user(os.environ)
    variables = {k: v for k, v in os.environ.items() if k not in of_the_user or k in environment.OF_THE_NODE}
    variables |= environment.thread_variables(folder.record, given.kernel) | _own_home()
    variables |= {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1", images.VARIABLE: watch.image, **given.env}
    return variables


def _exports(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if VARIABLE_NAME.fullmatch(name):
            rest = f'"${{{name}:+:${name}}}"' if name in _SEARCH_PATHS else ""
            yield f"export {name}={shlex.quote(value)}{rest}"
