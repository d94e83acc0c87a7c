"""What sets the kinds of job apart. Other code asks a kind's record, and never compares its name."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple


class JobKind(NamedTuple):
    name: str  # as `job.json` has it
    runner: str = ""  # the module whose `run(attempt)` does the work on the node
    loader: str = ""  # the function that loads its result, as module:name
    holds_code: bool = True  # so it needs the submitter's minor version of Python
    comes_in_numbers: bool = False  # so each gets one thread unless it asks for more
    has_variables: bool = False  # its result is merged into a notebook, and may refer to its upstream jobs'
    result_needs_input: bool = False
    result_is_output: bool = False  # it stores no result, and its logs stand for one
    is_service: bool = False  # it runs other jobs, and has no result to collect
    item_loader: str = ""  # the function that loads the parameters of a sweep's jobs
    opener: str = ""  # the function that gives the object which users get for it, if that is no Job
    keeps_variables: bool = False  # it runs jobs in its own process, and needs time to save before it ends
    is_errand: bool = False  # nbexec submits it for itself, so lists leave it out
    joiner: str = ""  # the function that makes one result of its ranks'
    owns_its_jobs: bool = False  # it mostly waits for the jobs that it submits, and its cancel ends them

    def open(self, folder: Any) -> Any:
        return _function(self.opener)(folder)

    def load_result(self, folder: Any, bind: dict[str, Any] | None = None) -> Any:
        """Raises the job's own exception. `bind` gets the globals that the functions in the result need."""
        return _function(self.loader)(folder, bind) if self.loader else None

    def join_results(self, datas: Sequence[bytes | None], blamed: int | None, error: Any) -> bytes | None:
        """Make one result of the ranks'. `blamed` failed first, and `error` describes its exception."""
        return _function(self.joiner)(datas, blamed, error) if self.joiner else None

    def load_items(self, folders: Sequence[Any]) -> list[dict[str, Any]]:
        return _function(self.item_loader)(folders)


def _function(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


CALL = JobKind(
    "call",
    "nbexec.worker.call",
    "nbexec.functions.results:load_result",
    comes_in_numbers=True,
    item_loader="nbexec.functions.results:load_arguments",
    joiner="nbexec.functions.messages:join_results",
)
CELL = JobKind(
    "cell",
    "nbexec.worker.cell",
    "nbexec.cells.results:load_outputs",
    has_variables=True,
    item_loader="nbexec.cells.results:load_items",
    joiner="nbexec.cells.ranks:join_results",
    result_needs_input=True,
)
COMMAND = JobKind(
    "command",
    "nbexec.worker.command",
    "nbexec.functions.results:load_completed_process",
    holds_code=False,
    result_needs_input=True,
    result_is_output=True,
)
NOTEBOOK = JobKind(
    "notebook",
    "nbexec.notebook.unattended.runner",
    "nbexec.notebook.unattended:load_output_path",
    holds_code=False,
    owns_its_jobs=True,
)
PILOT = JobKind("pilot", "nbexec.pilot.head", is_service=True, opener="nbexec.pilot.pilot:open_pilot")
RESIDENT = JobKind(
    "resident",
    "nbexec.resident.process",
    is_service=True,
    opener="nbexec.resident.resident:open_resident",
    keeps_variables=True,
)
FETCH = CELL._replace(name="fetch", is_errand=True)  # a cell with no code, which brings what a resident holds
_BY_NAME = {kind.name: kind for kind in (CALL, CELL, COMMAND, NOTEBOOK, PILOT, RESIDENT, FETCH)}


def of(record: Any) -> JobKind:
    """Return a job's kind. One from a later release can be listed and cancelled, but not run."""
    return _BY_NAME.get(record.kind) or JobKind(record.kind)
