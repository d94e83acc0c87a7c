"""Runs a notebook's cells with papermill, and meanwhile gives each submitted cell the outputs of its jobs."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import nbformat
from nbclient.exceptions import CellExecutionError
from nbclient.util import run_sync
from nbformat import NotebookNode
from papermill.clientwrap import PapermillNotebookClient

from nbexec import boot
from nbexec.notebook.unattended import job_outputs
from nbexec.notebook.unattended.job_outputs import JobOutputs, Message
from nbexec.notebook.unattended.output_file import OutputFile
from nbexec.notebook.widgets import relayed
from nbexec.states import Cause
from nbexec.store import JobFolder, Store
from nbexec.system import private_names
from nbexec.worker import job_api

_TICK_S = 0.1
_LOOK_EVERY = 3  # ticks, at the jobs' folders
# The kernel gets the run's own code, as any job does. Its Python need not have nbexec, nor this release.
_BEGIN = f"""
import importlib.util, sys
if "nbexec" not in sys.modules:
    spec = importlib.util.spec_from_file_location("nbexec", {boot.FOLDER + "__init__.py"!r})
    sys.modules["nbexec"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["nbexec"])
importlib.import_module("nbexec.notebook.unattended.in_kernel").begin(config_files)
"""
_WAIT = "__import__('sys').modules['nbexec.notebook.unattended.in_kernel'].wait_for_jobs()"


class Failure(NamedTuple):
    name: str
    value: str
    traceback: str
    cause: Cause | None = None  # of the cell's job


class _Submitted(NamedTuple):
    cell: int  # its index
    outputs: JobOutputs


class CellLoop(PapermillNotebookClient):
    """Starts no cell once one has failed, or its job has. It ends when all jobs so far have ended."""

    nb_man: OutputFile
    clear_before_next_output: bool

    def __init__(
        self, file: OutputFile, store: Store, meanwhile: Callable[[], Awaitable[None]], **settings: Any
    ) -> None:
        """Make a loop that calls `meanwhile` several times a second. If that raises, the loop ends."""
        super().__init__(file, stdout_file=sys.stdout, stderr_file=sys.stderr, **settings)
        self._store, self._meanwhile = store, meanwhile
        self.config_files: list[str] = []  # the submitter's, for the kernel
        self.is_stopped = False  # no further cell is to start
        self.running: int | None = None  # the index of the user's cell that the kernel is at
        self._next = 0  # the index of the first that has not begun
        self._has_nbexec = self.clear_before_next_output = False
        self._cell_of: dict[str, int] = {}  # by a card's key
        self._unfinished: list[_Submitted] = []
        self._to_clear: set[int] = set()  # the cells whose next output replaces those before it
        self._failures: dict[int, Failure] = {}

    @property
    def first_failure(self) -> tuple[int, Failure] | None:
        return min(self._failures.items(), default=None)

    def unfinished_jobs(self) -> list[JobFolder]:
        return [job for each in self._unfinished for job in each.outputs.folders if not job.outcome()]

    def papermill_execute_cells(self) -> None:
        run_sync(self._run)()

    async def _run(self) -> None:
        cells, ticks = asyncio.ensure_future(self._run_cells()), 0
        try:
            while not (await asyncio.wait([cells], timeout=_TICK_S))[0]:
                await self._meanwhile()
                if (ticks := ticks + 1) % _LOOK_EVERY == 0:
                    self._copy_outputs()
                self.nb_man.catch_up()
        finally:
            cells.cancel()
            await asyncio.gather(cells, return_exceptions=True)
        cells.result()

    async def _run_cells(self) -> None:
        if self.km and self.km.kernel_spec and self.km.kernel_spec.language.lower() == "python":
            begin = f"exec({_BEGIN!r}, dict(config_files={self.config_files!r}))"
            if why := await self._run_unseen(begin, keeps_outputs=False):  # as in another environment
                print(f"nbexec: its kernel cannot load nbexec, so no cells overlap: {why}.", file=sys.stderr)
            self._has_nbexec = not why
        for index, cell in enumerate(list(self.nb.cells)):
            self._copy_outputs()
            if self._failures or self.is_stopped:
                break
            job_api.progress(index, len(self.nb.cells), f"cell {index + 1}")
            if not await self._run_cell(index, cell):
                break
            if _may_fail(cell) and self._is_waiting(index):  # later cells must not take its error for theirs
                await self._run_unseen(_WAIT, keeps_outputs=False)
        if self._has_nbexec:
            job_api.progress(self._next, len(self.nb.cells), "waiting for its jobs")
            await self._run_unseen(_WAIT, keeps_outputs=True)

    async def _run_cell(self, index: int, cell: NotebookNode) -> bool:
        """Return whether the notebook goes on."""
        self.running, self._next, goes_on = index, index + 1, True
        self.nb_man.cell_start(cell, index)
        try:
            await self.async_execute_cell(cell, index)
        except CellExecutionError as error:
            goes_on = False
            if (error.ename, error.evalue) not in (("SystemExit", ""), ("SystemExit", "0")):
                self._fail(index, error.ename, error.evalue)
        self.running = None
        if cell.get("outputs"):
            self._drop_passing_outputs(index)
        if not self._is_waiting(index):
            self.nb_man.cell_complete(cell, index)
        return goes_on

    async def _run_unseen(self, code: str, *, keeps_outputs: bool) -> str:
        """Run code of ours in a cell at the end, and return its error, if any.

        With `keeps_outputs`, that cell stays if it has anything new to say, such as a warning.
        """
        cell = self.nb_man.hidden = nbformat.v4.new_code_cell(code, metadata={"papermill": {}})
        index, raised = len(self.nb.cells), None
        self.nb.cells.append(cell)
        try:
            await self.async_execute_cell(cell, index, store_history=False)
        except CellExecutionError as error:
            raised = error
        finally:
            self._drop_passing_outputs(index)
            self.nb.cells.pop()
        self._copy_outputs()
        if self._failures or self.is_stopped:  # which its error only repeats
            cell.outputs, raised = [each for each in cell.outputs if each.output_type != "error"], None
        if keeps_outputs and cell.outputs:
            cell.source, cell.execution_count, self.nb_man.hidden = "%jobs wait", None, None
            cell.metadata.papermill["status"] = self.nb_man.COMPLETED
            self.nb.cells.append(cell)
            if raised:
                self._fail(index, raised.ename, raised.evalue)
        return f"{raised.ename}: {raised.evalue}" if raised else ""

    def _is_waiting(self, index: int) -> bool:
        return any(each.cell == index for each in self._unfinished)

    def _fail(self, index: int, name: str, value: str, cause: Cause | None = None) -> None:
        cell = self.nb.cells[index]
        shown = [each for each in cell.get("outputs", ()) if each.get("evalue") == value]
        traceback = "\n".join(shown[0].traceback) if shown else f"{name}: {value}"
        self._failures.setdefault(index, Failure(name, value, traceback, cause))
        self.nb_man.cell_exception(cell, index)
        self.nb_man.save()

    def end_early(self, name: str, value: str) -> None:
        """Put an error in each cell that is unfinished, or else in the first that has not run."""
        self._copy_outputs()
        unrun = [index for index, cell in enumerate(self.nb.cells) if cell.cell_type == "code"]
        unrun = [index for index in unrun if index >= self._next and not self._failures]
        unfinished = {each.cell for each in self._unfinished} | {self.running} - {None}
        for index in unfinished or unrun[:1]:
            assert index is not None
            self._drop_passing_outputs(index)
            self._deliver(index, [job_outputs.error(name, value)])
            self._fail(index, name, value)

    # Outputs

    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> Any:
        self.nb_man.save()
        said = msg["content"]["data"].get(relayed.MESSAGE) if msg["msg_type"] == "display_data" else None
        if said is None:
            return super().process_message(msg, cell, cell_index)
        if "jobs" in said:
            self._cell_of[said["key"]] = cell_index
            folders = [*map(self._store.folder, said["jobs"])]
            self._unfinished.append(_Submitted(cell_index, JobOutputs(folders, is_sweep=said["is_sweep"])))
        else:
            self._copy_outputs()  # what is said of a result comes after the job's own output
        notes = (job_outputs.stream(f"nbexec: {note}\n") for note in said["notes"])
        self._deliver(self._cell_of[said["key"]], notes)
        return None

    def log_output_message(self, output: NotebookNode) -> None:
        try:
            super().log_output_message(output)
        except (OSError, UnicodeError):  # the notebook has the text, whatever the log takes
            return

    def _copy_outputs(self) -> None:
        for submitted in list(self._unfinished):
            index, outputs = submitted
            cell = self.nb.cells[index]
            self._deliver(index, outputs.read())
            if outputs.failure and not _may_fail(cell) and index not in self._failures:
                shown = next(each for each in cell.outputs if each.output_type == "error")
                self._fail(index, shown.ename, shown.evalue, outputs.failure.cause)
            if outputs.is_over:
                self._unfinished.remove(submitted)
                if index != self.running and not self._is_waiting(index):
                    self.nb_man.cell_complete(cell, index)

    def _deliver(self, index: int, messages: Iterable[Message]) -> None:
        """Have nbclient treat messages as a cell's own, though the kernel may be at another by now."""
        cell, of_running_cell = self.nb.cells[index], self.clear_before_next_output
        self.clear_before_next_output = index in self._to_clear
        for kind, content in messages:
            if kind == "execute_result":
                content["execution_count"] = cell.execution_count
            if kind == "clear_output" and index in self._failures:  # a later item must not wipe the error
                continue
            message = {"msg_type": kind, "header": {"msg_type": kind}, "parent_header": {}}
            if super().process_message({**message, "content": content}, cell, index) and kind == "stream":
                _join_last_streams(cell.outputs)
            self.nb_man.save()
        (self._to_clear.add if self.clear_before_next_output else self._to_clear.discard)(index)
        self.clear_before_next_output = of_running_cell

    def _drop_passing_outputs(self, index: int) -> None:
        """Take out lines such as "Waited for job ...", which a plain run would not have."""
        cell = self.nb.cells[index]
        kept = [at for at, each in enumerate(cell.outputs) if each.get("metadata") != relayed.PASSING]
        if len(kept) < len(cell.outputs):
            cell.outputs[:] = [cell.outputs[at] for at in kept]
            for places in private_names.displays_of(self).values():
                places[index] = [kept.index(at) for at in places.get(index, ()) if at in kept]


def _may_fail(cell: NotebookNode) -> bool:
    return "raises-exception" in cell.metadata.get("tags", ())


def _join_last_streams(outputs: list[NotebookNode]) -> None:
    if len(outputs) > 1 and outputs[-2].get("name") == outputs[-1].name:
        text = outputs.pop().text
        outputs[-1].text += text
