"""`nbexec doctor` runs a real job, and says how far it gets."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence

import nbexec
from nbexec import boot
from nbexec.client import downloads, remarks, submission
from nbexec.client.handle import handle_of
from nbexec.configuration import config
from nbexec.errors import NbexecError
from nbexec.states import JobState
from nbexec.store import current_store
from nbexec.system.units import format_duration, format_size

_WORD = "nbexec doctor was here"


def _probe(number: int) -> tuple[int, str, dict[str, str]]:
    print(_WORD)
    return number + 1, f"Python {boot.VERSION} at {sys.executable}", _packages()


def _packages() -> dict[str, str]:
    found = reversed(list(importlib.metadata.distributions()))
    return {re.sub(r"[-_.]+", "-", str(each.metadata["Name"]).lower()): each.version for each in found}


class _Steps:
    """Runs the doctor's checks.

    `run` yields (step, passed, detail). `under_way` names the step that an exception belongs to.
    """

    under_way = "config"
    differing: Sequence[tuple[str, str, str]] = ()

    def run(self, backend: str | None, container: str | None) -> Iterator[tuple[str, bool, str]]:
        yield "python", True, f"{boot.VERSION} at {sys.executable}, nbexec {nbexec.__version__}"
        asked = {"name": "doctor", "cache": False, **({"backend": backend} if backend else {})}
        asked |= {"container": container} if container else {}
        options = config.resolve(asked)
        config.settings()
        files = ", ".join(filter(os.path.exists, config.paths()))
        yield "config", True, files or "no files; using the defaults"

        self.under_way, store = "store", current_store()
        store.prepare()
        yield "store", True, f"{store.root}, {format_size(shutil.disk_usage(store.root).free)} free"

        self.under_way = "backend"
        if options.host:
            yield from downloads.link_for(store, options).diagnose(options)
        submission.prepare(options)
        yield "backend", True, options.backend + (f" on {options.host}" if options.host else "")

        self.under_way, began = "submit", time.monotonic()
        with nbexec.Executor(**asked) as executor:
            job = executor.submit(_probe, 41)
            try:
                known_as = f", known there as {job.native_id}" if job.native_id else ""
                yield "submit", True, f"job {job.id}{known_as}"
                yield from self._follow(job, began)
            finally:
                job.cancel()
        self.under_way = "clean-up"
        store.discard(handle_of(job).folder)

    def _follow(self, job: nbexec.Job, began: float) -> Iterator[tuple[str, bool, str]]:
        self.under_way, said = "start", ""
        while not (state := job.wait("running", 3.0)).final and state is not JobState.RUNNING:
            if handle_of(job).stuck:
                raise NbexecError(job.reason)
            if (news := f"{state} {job.reason}".strip()) != said:
                print(f"...   {(said := news)} (Ctrl-C cancels it)", flush=True)
        if job.attempts:
            waited = format_duration(time.monotonic() - began)
            yield "start", True, f"on {job.as_dict()['host']} after {waited}"
            self.under_way = "result"
        answer, interpreter, theirs = job.result()
        if image := handle_of(job).record.options.get("container"):
            interpreter += f" in {image}"
        yield "result", answer == 42, f"{answer} came back from {interpreter}"
        arrived = _WORD in job.stdout
        detail = "its stdout came back" if arrived else f"its stdout is missing from {job.folder}"
        yield "output", arrived, detail
        ours = _packages()
        shared = sorted(ours.keys() & theirs.keys() - {"nbexec", "pip", "setuptools", "wheel"})
        self.differing = [(n, theirs[n], ours[n]) for n in shared if not remarks.is_same(theirs[n], ours[n])]
        if not self.differing:
            yield "versions", True, f"the {len(shared)} packages that both sides have are the same"


def doctor(args: Namespace) -> int:
    from nbexec.cli import lab_check  # only here: the job imports this module, and may have no Jupyter

    steps = _Steps()
    try:
        for step, passed, detail in steps.run(args.backend or args.unnamed, args.container):
            print(f"{'ok  ' if passed else 'FAIL'}  {step:9} {detail}", flush=True)
            if not passed:
                return 1
    except Exception as error:
        print(f"FAIL  {steps.under_way:9} {error}")
        return 1
    for name, theirs, ours in steps.differing:
        print(f"warn  versions  {name} is {theirs} in the job, and {ours} here")
    servers = list(lab_check.checks())
    for passed, detail in servers:
        print(f"{'ok  ' if passed else 'warn'}  jupyter   {detail}")
    advice = "Jobs run, but other versions can give other results. With `host`, `sync` gives the same ones."
    verdict = "Everything works." if all(passed for passed, _ in servers) else "Jobs run."
    print(advice if steps.differing else verdict)
    return 0
