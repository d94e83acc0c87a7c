"""Plans, runs and merges cells in this process, with no kernel, client or worker.

Only the job's process is a stand-in: it is a second namespace with classes of its own. The store, the
pickles, the table of names and the merge are the real ones. A job ends when the test says so. A
resident is such a namespace that stays.
"""

import ast
import builtins
import itertools
from unittest import mock

from nbexec.cells.analysis import syntax
from nbexec.cells.job_namespace import JobNamespace, Undefined
from nbexec.cells.kernel import merging
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.pairing import Pairing
from nbexec.cells.kernel.plain_cell import PlainCell
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.kernel.resident_plan import FetchPlan, ResidentPlan
from nbexec.cells.messages import CellItem, Update, read_input
from nbexec.cells.pack_result import ResultPacker
from nbexec.cells.resident.namespace import ResidentNamespace
from nbexec.cells.resident.packing import ResidentPacker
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


def _run(folder, job, pack):
    error = execute(job.sent.source, job.namespace)
    packed = error and ValuePacker(job.blobs, job.namespace).pack_error(error)
    outcome = Outcome(JobState.FAILED, Cause.EXCEPTION) if error else Outcome(JobState.DONE)
    folder.conclude(1, outcome, pack(packed))


class _Resident:
    def __init__(self, store):
        self._variables, self._classes = ResidentNamespace(store, new_namespace()), loading.ClassRegistry()

    def work(self, folder):
        with mock.patch.object(loading, "process_classes", self._classes):
            sent = read_input(folder)[0]
            update = Update.from_dict(sent.update)
            self._variables.apply(update, lambda attached: None)
            job = self._variables.inputs(sent, update, folder.waived())
            if not folder.outcome():
                job.namespace.update(
                    {name: Undefined() for name in sent.only_deleted if name not in job.namespace}
                )
                packer = ResidentPacker(self._variables, job, update, syntax.in_job(sent.source))
                _run(folder, job, lambda error: Payload(packer.pack(error)[0].dumps()))


class Notebook:
    def __init__(self, store):
        store.prepare()
        self.store = store
        self.namespace = new_namespace()
        self.table = NameTable(self.namespace)
        self.warnings = []
        self.waited_for = []
        self._pairings, self._residents = {}, {}

    def submit(self, source, on=None, **limits):
        if on and on not in self._pairings:
            self._pairings[on] = Pairing(self.table, on)
            self._residents[self._pairings[on]] = _Resident(self.store)
        home = self._pairings.get(on)

        while True:
            arguments = source, Limits(**limits), None
            plan = ResidentPlan(home, None, *arguments) if home else Plan(self.table, *arguments)
            if not self._wait(plan.blocks, plan.must_end_first, plan.wanted):
                sent, blobs = plan.snapshot(self.store.blobs)
                for pairing in plan.residents:
                    fetch = FetchPlan.for_plan(pairing, self.store.blobs, plan)
                    plan.follow_fetch(self._start(fetch, fetch.sent, fetch.blobs), sent)
                return self._start(plan, sent, blobs)

    def _start(self, plan, sent, blobs):
        cell, after = plan.cell, [each.id for each in plan.cell.upstream]
        record = JobRecord(self.store.new_id(), "cell", "cell", "none", 1.0, after=after, needs=after)
        folder = self.store.create(record, Payload(CellItem(sent.dumps(), {}, "", "").dumps(), blobs))
        cell.id, cell.title, cell.folders = folder.id, f"the job `{sent.source}`", lambda: [folder]
        if cell.holder:
            plan.commit()
        if getattr(plan, "reach", None):
            self.table.note_use(cell.title, plan.reach, cell)
        self.table.add(cell)
        self.table.check()
        return cell

    def run(self, source):
        """Run a plain cell. If it meets a job's failure, run it again, as its user would."""
        tree = ast.parse(source)
        cell = PlainCell(self.table, tree)
        while self._wait(self.table.blocks(cell.reach()), bool, lambda: self.table.remote_in(cell.reach())):
            pass
        cell.begin(f"the cell `{source}`", cell.reach())
        error = execute(source, self.namespace, tree)
        cell.finish(succeeded=error is None)
        self.table.check()
        return error

    def _wait(self, blocks, must_end_first, find_wanted):
        """Return whether there was anything to wait for."""
        blocking = [block.submission for block in blocks]
        if failed := [each for each in blocking if each in self.table.failures]:
            self.table.acknowledge(failed)
        elif first := next(filter(must_end_first, blocking), None):
            self.waited_for.append(first)
            self.merge(first)
        elif (wanted := next(iter(find_wanted()), None)) and wanted.holder.is_part:
            self.bring([wanted.holder])
        elif wanted:
            plan = FetchPlan(wanted.holder, self.store.blobs, wanted.names, wanted.stale)
            self.merge(self._start(plan, plan.sent, plan.blobs))
            assert not self.table.remote(wanted.holder).keys() & set(wanted.names), "it cannot be fetched"
        else:
            return False
        return True

    def bring(self, parts):
        for part in [earlier for each in parts for earlier in (*each.upstream, each)]:
            if self.table.is_pending(part):
                self.warnings += merging.merge_part(self.table, part).warnings

    def end(self, cell):
        """Run the job, after those that it waits for, and return its outcome. Nothing is merged."""
        (folder,) = cell.folders()
        if not folder.outcome():
            for earlier in self._before(cell):
                self.end(earlier)
            verdicts = map(readiness, folder.awaited())
            if broken := next((verdict for verdict in verdicts if verdict is not True), None):
                folder.conclude(1, broken)
            if cell.holder:
                self._residents[cell.holder].work(folder)
            elif not broken:
                self._work(folder)
        return folder.outcome()

    def _before(self, cell):
        queue = cell.holder.pending() if cell.holder else [cell]
        return [*queue[: queue.index(cell)], *(each for each in cell.upstream if not each.is_part)]

    def _work(self, folder):
        with mock.patch.object(loading, "process_classes", loading.ClassRegistry()):
            sent, namespace = read_input(folder)[0], new_namespace()
            job = JobNamespace(self.store, sent, namespace, namespace).apply_upstream(folder.waived())
            _run(folder, job, ResultPacker(job, syntax.in_job(sent.source), None).pack)

    def merge(self, cell):
        failed = self.end(cell).state is not JobState.DONE
        cell.reinstate()
        for earlier in self._before(cell):
            if self.table.is_pending(earlier):
                self.merge(earlier)
        self.bring(cell.needed_parts())
        report = merging.merge(self.table, cell, failed=failed)
        for job, dropped in self.table.drop_needless_upstream().items():
            if not job.folders()[0].outcome():
                job.folders()[0].waive({each.id for each in dropped})
        self.table.drop_unneeded_parts()
        self.warnings += report.warnings
        self.table.check()
        return report
