"""Sets up the proof of reuse for a job that this process is about to submit."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nbexec.client import downloads
from nbexec.configuration import environment
from nbexec.configuration.options import Options
from nbexec.store import JobFolder, Store
from nbexec.store.trace import Trace
from nbexec.worker.reuse import Proof, Purpose


def variables_for(options: Options) -> dict[str, str]:
    """Return the variables of this process's environment that a job would get."""
    return environment.changed_since_import() if options.host else environment.travelling(os.environ)


def for_submit(store: Store, options: Options) -> Proof:
    root = os.getcwd() if options.host else options.workdir or os.getcwd()
    return of(store, root, variables_for(options))


def of(store: Store, root: str, variables: Mapping[str, str]) -> Proof:
    return Proof(store, root, variables, _ask_there)


def _ask_there(folder: JobFolder, purpose: Purpose) -> tuple[Trace | None, str]:
    return downloads.link_to(folder).ask_of_reuse(folder, purpose)
