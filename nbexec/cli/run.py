"""`nbexec run` checks a notebook and its options, and submits the whole as one job."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbexec.backends.htcondor import description
from nbexec.cli import commands
from nbexec.client import downloads, remote_inputs, runs, submission, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.provenance import Origin
from nbexec.client.submission import Task
from nbexec.client.watcher import watcher
from nbexec.configuration import config, options
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError
from nbexec.job_context import shipping
from nbexec.job_context.shipping import Named
from nbexec.objects.descriptions import describe_all
from nbexec.store import Meta, Payload, Store, current_store, digest, job_kinds
from nbexec.store.sync.manifest import Manifest, is_background
from nbexec.system import file_versions
from nbexec.system.units import first_few

if TYPE_CHECKING:
    from nbformat import NotebookNode

_ABOUT = """\
Run a whole notebook as a job, in the notebook's folder, and print the job's id.
Its %%submit cells go to their own backends, and overlap. The options are for the notebook's own kernel."""
_OF_CELLS = ("on", "idle", "ranks", "nodes", "mpi", "limit", "cache", "refresh")
_OTHER_NAMES = {"name": ["-n"], "backend": ["-b"], "queue": ["--partition"]}
_INSTALL = "Install the extra `run`: pip install 'PATH[run]', with nbexec's folder or git URL for PATH."
_PROBE_S, _ASK_BACKENDS_S, _NEWS_S = 30.0, 5.0, 2.0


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
    add = parser.add_argument_group("options", "These are as for %%submit.").add_argument
    for name, parse in options.PARSERS.items():
        flags, default = [*_OTHER_NAMES.get(name, ()), f"--{name}"], getattr(Options(), name)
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
    return {"-p", "-o", "-b", "-n", "--resume", "--wait", *(f"--{name}" for name in options.PARSERS)}


def run(given: argparse.Namespace) -> int:
    args, texts = _parse(given.words)
    if not importlib.util.find_spec("papermill"):
        raise SubmitError(f"`nbexec run` needs papermill. {_INSTALL}")
    from nbexec.cli import notebook_input

    parameters = {name: notebook_input.value_of(text) for name, text in texts.items()}
    path, job_id = os.path.expanduser(args.notebook), Store.new_id()
    notebook = notebook_input.with_parameters(notebook_input.read(path), parameters, args.notebook)
    path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    meta = Meta(
        notebook=path,
        run=digest(json.dumps(parameters, sort_keys=True).encode()),
        output=_output_path(args.output, path, job_id),
    )
    asked = _asked_options(args)
    os.environ["NBEXEC_HOME"] = current_store().root  # this and the config file stay those of this folder
    config.paths()
    os.chdir(os.path.dirname(path))
    with _warnings_as_lines():
        job = _submit(notebook, parameters, meta, config.resolve(asked), job_id, resume=args.resume)
    print(job.id, flush=True)
    if sys.stderr.isatty():
        print(f"It writes {meta.output}. `nbexec logs -f {job.id}` follows it.", file=sys.stderr)
    if not args.wait:
        return 0
    with contextlib.redirect_stdout(sys.stderr):  # so that stdout has only the id
        return commands.wait(argparse.Namespace(job=job.id, timeout=None))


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
        raise OptionError(f"--{name} is not for a whole notebook. {advice}.")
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


def _submit(
    notebook: NotebookNode,
    parameters: Mapping[str, Any],
    meta: Meta,
    asked: Options,
    job_id: str,
    resume: bool,
) -> JobHandle:
    from nbexec.cli import notebook_input

    store, asked = current_store(), submission.prepare(asked)
    if asked.backend == "htcondor" and not asked.host and description.transfers_files(asked.native):
        raise OptionError(
            "With HTCondor's file transfer, the run could not reach the notebook's folder. Run it on "
            "`local`, and give its cells -b htcondor."
        )
    _check_python(store, asked)
    if resume:
        _refuse_if_running(store, meta, asked)
    kernel, language = notebook_input.kernel_of(notebook)
    if language == "python" and asked.python:
        kernel = "python3"  # the job's own
    elif language != "python" and not (asked.host or asked.setup):
        _check_kernel(kernel, meta.notebook)
    named = Named()
    if remote_inputs.may_matter(store, asked) and language == "python":
        named = notebook_input.files_named(notebook, parameters)
        remote_inputs.bring_files(store, asked, named.reads | named.words)
    files = named.reads | named.words
    if asked.host:
        meta |= _coming_home(meta.output, job_id)
        asked = dataclasses.replace(asked, fetch=(*asked.fetch, meta.output_name))
        named.words |= notebook_input.small_files(store.root)
    sent = shipping.pack(store.blobs, asked.ship, named, asked.host, asked.workdir)
    for warning in (*sent.warnings, *_unsent(Manifest.read(store.blobs, sent.meta.files))):
        warnings.warn(warning, stacklevel=1)
    notebook.metadata.papermill.update(input_path=meta.notebook, output_path=meta.output)
    work = {
        "notebook": notebook,
        "kernel": kernel,
        "language": language,
        "resume": resume,
        "host": asked.host,
    }
    payload, label = Payload(json.dumps(work).encode(), sent.blobs), os.path.basename(meta.notebook)
    task = Task(job_kinds.NOTEBOOK, payload, label, meta | sent.meta, files=files, id=job_id)
    words = (word for name, value in parameters.items() for word in ("-p", name, str(value)))
    task.origin = Origin(["nbexec", "run", label, *words], describe_all(parameters))
    (job,) = submission.submit([task], asked)
    job.folder.mark_delivered()  # its result is OUT, so clean-up need not wait for anyone to collect it
    return job


def _refuse_if_running(store: Store, meta: Meta, asked: Options) -> None:
    """Two runs must not share jobs. A cancel of either would end them, and each may have its own folder."""
    awaited = {job.id for job in asked.after}
    alike = (each for each in runs.of_notebook(store, meta.notebook) if each.record.meta.run == meta.run)
    if earlier := [watcher.follow(each) for each in alike if not (each.outcome() or each.id in awaited)]:
        watcher.settle(_ASK_BACKENDS_S)
        waiting.block(earlier, _NEWS_S)
    for job in (each for each in earlier if not each.ended):
        raise SubmitError(
            f"The run {job.id}, which has these parameters, is still {job.state}. Nothing was submitted. "
            f"Let it end, or run `nbexec cancel {job.id}`."
        )


def _coming_home(output: str, job_id: str) -> Meta:
    """Return OUT's name on the other machine, and the version here that it is to replace."""
    name = os.path.relpath(output)
    if name.startswith(os.pardir + os.sep):
        name = f"{os.path.basename(output).removesuffix('.ipynb').removesuffix(f'.{job_id}')}.{job_id}.ipynb"
    now = file_versions.look(output)
    return Meta(output_name=name, replaces=now and file_versions.hashed(output, now))


def _unsent(manifest: Manifest) -> Iterator[str]:
    names = manifest.entries.keys() - {each.relative for each in manifest.files} - manifest.left_by.keys()
    if left := sorted(n for n in names if not (n.endswith(".ipynb") or is_background(os.getcwd(), n))):
        yield (
            f"No cell names {first_few(left)}, and not everything in this folder is sent. If the notebook "
            f"opens such a file, cancel it and add --ship {left[0]}, or keep `nbexec wait` running."
        )


def _check_python(store: Store, asked: Options) -> None:
    """Refuse another Python that has no papermill. What only `setup` makes work, the job will report."""
    if asked.host:
        if downloads.link_for(store, asked).lacking_modules(asked, ["papermill"]):
            raise SubmitError(
                f"The Python on {asked.host} has no papermill. Add --sync, or do this there. {_INSTALL}"
            )
    elif asked.python and not asked.setup:
        probe = "import importlib.util as u; print('lacks' * (not u.find_spec('papermill')))"
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # it may run only on the nodes
            env = {**os.environ, **asked.env}
            said = subprocess.run([asked.python, "-c", probe], capture_output=True, env=env, timeout=_PROBE_S)
            if b"lacks" in said.stdout:
                raise SubmitError(f"{asked.python} has no papermill. {_INSTALL}")


def _check_kernel(name: str, notebook: str) -> None:
    from jupyter_client.kernelspec import find_kernel_specs

    if name.lower() not in (known := find_kernel_specs()):
        raise OptionError(f"{notebook} needs the kernel {name!r}. This machine has: {', '.join(known)}.")
