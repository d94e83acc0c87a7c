"""`nbexec run` checks a notebook and its options, and submits the whole as one job."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbexec.cli import commands
from nbexec.client import runs
from nbexec.configuration import config, environment, options
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError
from nbexec.store import Store, current_store

_ABOUT = """\
Run a whole notebook as a job, in the notebook's folder, and print the job's id.
Its %%submit cells go to their own backends, and overlap. The options are for the notebook's own kernel."""
_OF_CELLS = ("on", "idle", "ranks", "nodes", "mpi", "limit", "keep_going", "cache", "refresh")
_OTHER_NAMES = {"name": ["-n"], "backend": ["-b"], "queue": ["--partition"]}


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nbexec run",
        "%(prog)s NOTEBOOK [-o OUT] [-p NAME VALUE]... [--resume] [--wait] [options]",
        _ABOUT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("notebook", metavar="NOTEBOOK", help="an .ipynb file, which is taken as it is now")
    add("-o", "--output", metavar="OUT", help="a file or a folder; by default NAME.JOBID.ipynb beside it")
    add("-p", "--parameters", nargs=2, metavar=("NAME", "VALUE"), help="as in papermill (may repeat)")
    add("--resume", action="store_true", help="let unchanged cells take the jobs of the last such run")
    add("--wait", action="store_true", help="wait, and exit 0 only if it is done")
    add = parser.add_argument_group("options of the job, as for %%submit").add_argument
    for name, parse in options.PARSERS.items():
        flags, default = [*_OTHER_NAMES.get(name, ()), _flag(name)], getattr(Options(), name)
        how: dict[str, Any] = {"action": "store_true"} if parse is options.switch else {}
        if isinstance(default, tuple | Mapping):
            how = {"action": "append", "help": "may repeat"}
        if name in _OF_CELLS:
            how["help"] = argparse.SUPPRESS
        add(*flags, dest=name, default=argparse.SUPPRESS, **how)
    return parser


def _parse(words: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """Return the arguments and the parameters. argparse would take a value such as -1e-3 for a flag."""
    parser, rest, parameters = _parser(), list[str](), {}
    words = list(words)
    while words:
        if (word := words.pop(0)) in ("-p", "--parameters"):
            if len(words) < 2 or not words[0].replace(".", "_").isidentifier() or words[1] in _flags():
                parser.error("-p takes a name and a value, as in -p THRESH 7. A partition goes in --queue.")
            name, parameters[name] = words.pop(0), words.pop(0)
        else:
            rest.append(word)
    args, unknown = parser.parse_known_args(rest)
    if args.parameters:
        parser.error("Write -p NAME VALUE, as three words.")
    for word in unknown[:1]:
        if not word.startswith("-"):
            parser.error(f"Unexpected {word!r}. OUT goes after -o, and a path with spaces goes in quotes.")
        options.parse({word.lstrip("-").partition("=")[0]: None})  # it names the nearest
        parser.error(f"Unknown flag {word}.")
    return args, parameters


def _flags() -> set[str]:
    return {"-p", "-o", "-b", "-n", "--resume", "--wait", *map(_flag, options.PARSERS)}


def run(given: argparse.Namespace) -> int:
    args, texts = _parse(given.words)
    if not importlib.util.find_spec("papermill"):
        raise SubmitError(f"`nbexec run` needs papermill, so {runs.INSTALL}")
    from nbexec.cli import notebook_input, notebook_job

    parameters = {name: notebook_input.value_of(text) for name, text in texts.items()}
    path, job_id = os.path.expanduser(args.notebook), Store.new_id()
    notebook = notebook_input.with_parameters(notebook_input.read(path), parameters, args.notebook)
    path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    output, asked = _output_path(args.output, path, job_id), _asked_options(args)
    with _in_folder(os.path.dirname(path)), _warnings_as_lines():
        whole = notebook_job.Run(job_id, path, output, notebook, parameters, args.resume)
        job = notebook_job.submit(whole, config.resolve(asked))
    print(job.id, flush=True)
    if sys.stderr.isatty():
        print(f"It writes {output}. `nbexec logs -f {job.id}` follows it.", file=sys.stderr)
    if not args.wait:
        return 0
    with contextlib.redirect_stdout(sys.stderr):  # so that stdout has only the id
        return commands.wait(argparse.Namespace(job=job.id, timeout=None))


@contextlib.contextmanager
def _in_folder(folder: str) -> Iterator[None]:
    """Work in another folder, but with this one's store, where the next command will look for the job."""
    here = os.getcwd()
    config.paths()  # it keeps to the first project's file, unless the other folder has one
    with environment.having({"NBEXEC_HOME": current_store().root}):
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(here)


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"nbexec: {message}", file=sys.stderr)
        yield


def _asked_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were typed. Their paths are made to hold in the notebook's folder."""
    asked = {name: value for name, value in vars(args).items() if name in options.PARSERS}
    for name in asked.keys() & set(_OF_CELLS):
        advice = "Use --resume" if name == "cache" else "Put it on a %%submit cell"
        raise OptionError(f"{_flag(name)} is not for a whole notebook. {advice}.")
    if asked.get("hold") and args.wait:
        raise OptionError("--hold and --wait together would wait for ever. Leave one out.")
    if "ship" in asked:
        asked["ship"] = [each and os.path.abspath(os.path.expanduser(each)) for each in asked["ship"]]
    if not config.resolve(asked).host:
        for name in ("workdir", "python"):
            if asked.get(name) and (name == "workdir" or os.sep in asked[name]):
                asked[name] = os.path.abspath(os.path.expanduser(asked[name]))
    return asked | dict.fromkeys(_OF_CELLS)  # a default or a profile may have them, for the cells


def _output_path(given: str | None, notebook: str, job_id: str) -> str:
    """Return OUT's absolute path, once it is known that it can be written."""
    name = f"{os.path.basename(notebook).removesuffix('.ipynb')}.{job_id}.ipynb"
    path = os.path.expanduser(given) if given else os.path.dirname(notebook)
    if path.endswith(os.sep) or os.path.isdir(path):
        path = os.path.join(path, name)
    elif not path.endswith(".ipynb"):
        raise OptionError(f"-o takes a file that ends in .ipynb, or a folder, as in {given}/.")
    folder = os.path.dirname(path := os.path.realpath(path))
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    is_protected = os.path.exists(path) and not os.access(path, os.W_OK)
    if is_protected or not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise OptionError(f"Cannot write {path}. Name another place with -o.")
    return path
