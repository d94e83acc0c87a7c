"""The states of a name, and the merge's plan. These need no kernel."""

import copy

import pytest

from nbexec.cells.kernel import merging
from nbexec.cells.kernel.name_states import Failed, Lost, Pending, Present
from nbexec.store import Store
from tests.support.one_process import Notebook


@pytest.fixture
def notebook(tmp_path):
    return Notebook(Store(tmp_path / "store"))


def test_a_name_is_pending_until_its_job_is_merged(notebook):
    job = notebook.submit("x = 1")
    notebook.end(job)
    assert (notebook.table.state("x"), notebook.table.state("y")) == (Pending(job), Present())
    notebook.merge(job)
    assert (notebook.table.state("x"), notebook.namespace["x"]) == (Present(), 1)


@pytest.mark.parametrize(("source", "state"), [("1 / 0; x = 1", Failed), ("x = (n for n in ())", Lost)])
def test_a_failed_or_lost_name_stays_so_until_it_is_written(notebook, source, state):
    notebook.run("x = 0")
    notebook.merge(notebook.submit(source))
    notebook.table.acknowledge(notebook.table.failures)
    assert type(notebook.table.state("x")) is state and ("x" in notebook.namespace) == (state is Failed)
    notebook.run("if False: del x\nif False: x = 0")
    assert type(notebook.table.state("x")) is state and ("x" in notebook.namespace) == (state is Failed)
    notebook.run("if True: x = 0")
    assert notebook.table.state("x") == Present()


def test_a_lost_name_can_be_deleted(notebook):
    notebook.merge(notebook.submit("x = (n for n in ())"))
    assert notebook.run("del x") is None
    assert "x" not in notebook.namespace


def test_no_variable_is_hidden_while_a_plain_cell_runs(notebook):
    notebook.run("x = 1; everything = globals()")
    job = notebook.submit("x = 2")
    assert notebook.run("if False: x = 3\nseen = everything.get('x')") is None
    notebook.merge(job)
    assert (notebook.namespace["seen"], notebook.namespace["x"]) == (1, 2)


@pytest.mark.parametrize(
    "write",
    [
        "if True: x = 1",
        "x = 1; 1 / 0",
        "for x in [1]: pass",
        "for _ in [0]: _, (x, *_) = 0, [1]",
        "import contextlib\nif True:\n    with contextlib.nullcontext(1) as x: 1 / 0",
        "try: 1 / 0\nexcept ZeroDivisionError: x: int = 1",
        "match 0:\n    case 0: x = 1",
        "if True: from os import X_OK as x",
    ],
)
def test_a_later_write_of_the_very_same_object_wins_and_does_not_wait(notebook, write):
    notebook.run("x = 1")
    job = notebook.submit("x = 2")
    notebook.run(write)
    notebook.merge(job)
    assert (notebook.namespace["x"], notebook.waited_for) == (1, [])


@pytest.mark.parametrize("write", ["reset()", "True and (x := 1)", "match 1:\n    case x: pass"])
def test_a_write_that_cannot_report_itself_waits(notebook, write):
    notebook.run("x = 1\ndef reset():\n    global x\n    x = 1")
    job = notebook.submit("x = 2")
    notebook.run(write)
    assert (notebook.namespace["x"], notebook.waited_for) == (1, [job])


def test_planning_changes_nothing(notebook):
    notebook.run("rows, gone = [[1]], 0")
    job = notebook.submit("rows[0].append(2); new = rows; del gone")
    notebook.end(job)
    variables = {name: notebook.namespace[name] for name in ("rows", "gone")}
    before = copy.deepcopy(variables)
    plan = merging.plan_merge(notebook.table, job, job.load(notebook.namespace), failed=False)
    assert (list(plan.bindings.values), plan.bindings.deleted) == (["new"], ["gone"])
    assert [patch.target for patch in plan.result.patches] == [[1]]
    assert variables == before and "new" not in notebook.namespace
    assert notebook.table.state("new") == Pending(job)


def test_a_result_that_cannot_be_read_loses_its_names_loudly(notebook):
    notebook.run("x = 0")
    job = notebook.submit("x = 1")
    notebook.end(job)
    with open(job.folders()[0].file("result", 1), "wb") as file:
        file.write(b"damaged")
    report = notebook.merge(job)
    assert not report.whole and "damaged" in notebook.table.state("x").error
    assert "x" not in notebook.namespace


def test_the_check_finds_a_table_that_was_changed_from_outside(notebook):
    notebook.run("rows = []")
    first = notebook.submit("rows.append(1)")
    notebook.submit("rows.append(2)")
    del notebook.table._pending[first]
    with pytest.raises(AssertionError, match="waits for a merged job"):
        notebook.table.check()


@pytest.mark.parametrize("first", ["slow", "late"])
def test_a_waiver_that_comes_too_late_loses_nothing(tmp_path, first):
    """Both readers' results hold NumPy's one float64 type, so the later refers to the earlier."""
    notebook = Notebook(Store(tmp_path / "store"))
    maker = notebook.submit("import numpy as np\nX = [1.0, 2.0]")
    jobs = {name: notebook.submit(f"{name} = np.float64(sum(X))") for name in ("slow", "late")}
    assert jobs["slow"] in jobs["late"].upstream
    notebook.end(jobs["late"])
    notebook.merge(maker)
    assert jobs["slow"] not in jobs["late"].upstream
    notebook.merge(jobs[first])
    assert notebook.run("assert slow == late == 3") is None and not notebook.warnings
