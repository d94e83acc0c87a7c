"""Makes a job of a notebook, once it is known that the machine and the Python can run it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, find_kernel_specs
from nbformat import NotebookNode

from nbexec.backends.htcondor import description
from nbexec.cli import notebook_input
from nbexec.client import downloads, remote_inputs, runs, submission, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.provenance import Origin
from nbexec.client.submission import Task
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError, warn
from nbexec.job_context import shipping
from nbexec.job_context.shipping import Named
from nbexec.objects.descriptions import describe_all
from nbexec.store import Meta, Payload, Store, current_store, digest, job_kinds
from nbexec.store.sync.manifest import Manifest, is_background
from nbexec.system import file_versions
from nbexec.system.units import first_few

_PROBE_S, _ASK_BACKENDS_S, _NEWS_S = 30.0, 5.0, 2.0


@dataclasses.dataclass
class Run:
    id: str
    path: str  # absolute, as is `output`
    output: str
    notebook: NotebookNode  # with its parameters put in
    parameters: Mapping[str, Any]
    resume: bool


def submit(run: Run, asked: Options) -> JobHandle:
    """Submit a run. The current folder must be the notebook's."""
    if asked.container and "container" in asked.given:
        raise OptionError("A whole notebook cannot run in a container. Give --container to its cells.")
    store, options = current_store(), submission.prepare(dataclasses.replace(asked, container=None))
    key = digest(json.dumps(run.parameters, sort_keys=True).encode())
    meta = Meta(notebook=run.path, run=key, output=run.output)
    _check_place(store, options)
    if run.resume:
        _refuse_if_running(store, meta, options)
    work, named = _work(run, store, options), Named()
    if remote_inputs.may_matter(store, options) and work["language"] == "python":
        named = notebook_input.files_named(run.notebook, run.parameters)
        remote_inputs.bring_files(store, options, named.reads | named.words)
    files = named.reads | named.words
    if options.host:
        meta |= _coming_home(run)
        options = dataclasses.replace(options, fetch=(*options.fetch, meta.output_name))
        named.words |= notebook_input.small_files(store.root)
    sent = shipping.pack(store.blobs, options.ship, named, options.host, options.workdir)
    for warning in (*sent.warnings, *_unsent(Manifest.read(store.blobs, sent.meta.files))):
        warn(warning)
    payload, label = Payload(json.dumps(work).encode(), (*sent.blobs, *work["config"])), Path(run.path).name
    task = Task(job_kinds.NOTEBOOK, payload, label, meta | sent.meta, files=files, id=run.id)
    words = (word for name, value in run.parameters.items() for word in ("-p", name, str(value)))
    task.origin = Origin(["nbexec", "run", label, *words], describe_all(run.parameters))
    (job,) = submission.submit([task], options)
    job.folder.mark_delivered()  # its result is OUT, so clean-up need not wait for anyone to collect it
    return job


def _work(run: Run, store: Store, options: Options) -> dict[str, Any]:
    """Return the job's input, which `notebook.unattended.runner` reads."""
    kernel, language = notebook_input.kernel_of(run.notebook)
    if language == "python" and options.python:
        kernel = NATIVE_KERNEL_NAME  # the job's own
    is_foreign = language != "python" and not (options.host or options.setup)
    if is_foreign and kernel.lower() not in (known := find_kernel_specs()):
        raise OptionError(f"{run.path} needs the kernel {kernel!r}. There are: {', '.join(known)}.")
    run.notebook.metadata.papermill.update(input_path=run.path, output_path=run.output)
    return {
        "notebook": run.notebook,
        "kernel": kernel,
        "language": language,
        "resume": run.resume,
        "host": options.host,
        "backend": os.environ.get("NBEXEC_BACKEND", ""),
        "config": [
            store.blobs.put(Path(each).read_bytes()) for each in config.paths() if os.path.isfile(each)
        ],
    }


def _check_place(store: Store, options: Options) -> None:
    """Refuse a Python that has no papermill. If only `setup` or a node can tell, the job reports it."""
    if options.host:
        if downloads.link_for(store, options).lacking_modules(options, ["papermill"]):
            raise SubmitError(f"The Python on {options.host} has no papermill. Add --sync, or {runs.INSTALL}")
    elif options.backend == "htcondor" and description.transfers_files(options.native):
        raise OptionError(
            "With HTCondor's file transfer, the run could not reach the notebook's folder. Run it on "
            "`local`, and give its cells -b htcondor."
        )
    elif options.python and not options.setup:
        probe = [options.python, "-c", "import importlib.util as u; print(u.find_spec('papermill'))"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            env = {**os.environ, **options.env}
            if subprocess.run(probe, capture_output=True, env=env, timeout=_PROBE_S).stdout == b"None\n":
                raise SubmitError(f"{options.python} has no papermill, so {runs.INSTALL}")


def _refuse_if_running(store: Store, meta: Meta, options: Options) -> None:
    """Two runs must not share jobs. A cancel of either would end them, and each may have its own folder."""
    awaited = {job.id for job in options.after}
    alike = (each for each in runs.of_notebook(store, meta.notebook) if each.record.meta.run == meta.run)
    if earlier := [watcher.follow(each) for each in alike if not (each.outcome() or each.id in awaited)]:
        watcher.settle(_ASK_BACKENDS_S)
        waiting.block(earlier, _NEWS_S)
    for job in (each for each in earlier if not each.ended):
        raise SubmitError(
            f"The run {job.id}, which has these parameters, is still {job.state}. Nothing was submitted. "
            f"Let it end, or run `nbexec cancel {job.id}`."
        )


def _coming_home(run: Run) -> Meta:
    """Return OUT's name on the other machine, and the version here that it is to replace."""
    name = os.path.relpath(run.output)
    if name.startswith(os.pardir + os.sep):
        name = f"{Path(name).stem.removesuffix(f'.{run.id}')}.{run.id}.ipynb"
    now = file_versions.look(run.output)
    return Meta(output_name=name, replaces=now and file_versions.hashed(run.output, now))


def _unsent(manifest: Manifest) -> Iterator[str]:
    names = manifest.entries.keys() - {each.relative for each in manifest.files} - manifest.left_by.keys()
    if left := sorted(n for n in names if not (n.endswith(".ipynb") or is_background(os.getcwd(), n))):
        yield (
            f"Not sent ahead, since no cell names it: {first_few(left)}. If the notebook opens such a file, "
            f"keep `nbexec wait` running, or cancel the run and add --ship {left[0]}."
        )
