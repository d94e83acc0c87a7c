"""Plans, runs and merges cells in this process, with no kernel, client or worker.

Only the job's process is a stand-in: it is a second namespace with classes of its own. The store, the
pickles, the table of names and the merge are the real ones. A job ends when the test says so.
"""

import ast
import builtins
import itertools
from unittest import mock

from nbexec.cells.analysis import syntax
from nbexec.cells.job_namespace import JobNamespace
from nbexec.cells.kernel import merging
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.plain_cell import PlainCell
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.messages import CellItem, read_input
from nbexec.cells.pack_result import ResultPacker
from nbexec.serialization import cell_sources, loading
from nbexec.states import Cause, JobState
from nbexec.store import JobRecord, Outcome, Payload
from nbexec.store.dependencies import readiness
from nbexec.worker.values import ValuePacker

_numbers = itertools.count()


def new_namespace():
    return {"__name__": "__main__", "__builtins__": builtins}


def execute(source, namespace, tree=None):
    """Run a cell, and return its exception if it has one."""
    filename = f"<cell {next(_numbers) % 1000}>"
    cell_sources.install({filename: source})
    try:
        exec(compile(tree or source, filename, "exec"), namespace)
    except Exception as error:
        return error
    return None


class Notebook:
    def __init__(self, store):
        store.prepare()
        self.store = store
        self.namespace = new_namespace()
        self.table = NameTable(self.namespace)
        self.warnings = []
        self.waited_for = []

    def submit(self, source, **limits):
        self._wait(lambda: Plan(self.table, source, Limits(**limits), None).blocks, for_jobs=False)
        plan = Plan(self.table, source, Limits(**limits), None)
        sent, blobs = plan.snapshot(self.store.blobs)
        cell, after = plan.cell, [each.id for each in plan.cell.upstream]
        record = JobRecord(self.store.new_id(), "cell", "cell", "none", 1.0, after=after, needs=after)
        folder = self.store.create(record, Payload(CellItem(sent.dumps(), {}, "", "").dumps(), blobs))
        cell.id, cell.title, cell.folders = folder.id, f"the job `{source}`", lambda: [folder]
        if plan.reach:
            self.table.note_use(cell.title, plan.reach, cell)
        self.table.add(cell)
        self.table.check()
        return cell

    def run(self, source):
        """Run a plain cell. If it meets a job's failure, run it again, as its user would."""
        tree = ast.parse(source)
        cell = PlainCell(self.table, tree, source)
        self._wait(lambda: self.table.blocks(cell.reach()), for_jobs=True)
        cell.begin(f"the cell `{source}`", cell.reach())
        error = execute(source, self.namespace, tree)
        cell.finish(succeeded=error is None)
        self.table.check()
        return error

    def _wait(self, find_blocks, *, for_jobs):
        while True:
            blocking = [block.submission for block in find_blocks()]
            if failed := [each for each in blocking if each in self.table.failures]:
                self.table.acknowledge(failed)
            elif blocking and for_jobs:
                self.waited_for.append(blocking[0])
                self.merge(blocking[0])
            else:
                return

    def end(self, cell):
        """Run the job, after those that it waits for, and return its outcome. Nothing is merged."""
        (folder,) = cell.folders()
        if not folder.outcome():
            for upstream in cell.upstream:
                self.end(upstream)
            verdicts = (readiness(self.store.folder(job_id)) for job_id in folder.record.after)
            if broken := next((verdict for verdict in verdicts if verdict is not True), None):
                folder.conclude(1, broken)
            else:
                self._work(folder)
        return folder.outcome()

    def _work(self, folder):
        with mock.patch.object(loading, "process_classes", loading.ClassRegistry()):
            sent, namespace = read_input(folder)[0], new_namespace()
            job = JobNamespace(self.store, sent, namespace, namespace).take_upstream()
            packer = ResultPacker(job, syntax.of_cell(sent.source), None)
            error = execute(sent.source, namespace)
            packed = error and ValuePacker(self.store.blobs, namespace).pack_error(error)
            outcome = Outcome(JobState.FAILED, Cause.EXCEPTION) if error else Outcome(JobState.DONE)
            folder.conclude(1, outcome, packer.pack(packed))

    def merge(self, cell):
        failed = self.end(cell).state is not JobState.DONE
        for upstream in list(cell.upstream):
            if self.table.is_pending(upstream):
                self.merge(upstream)
        report = merging.merge(self.table, cell, failed=failed)
        self.warnings += report.warnings
        self.table.check()
        return report
