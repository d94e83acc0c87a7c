"""Values pass between residents, fresh jobs and sweeps through the store, so no submit waits."""

import itertools

import pytest

from tests.cells.notebooks import blocked

HOMES = {"fresh": "", "resident": "--on $on", "other": "--on $other", "sweep": "--each n=[1]"}
ROUTES = [pair for pair in itertools.permutations(HOMES, 2) if pair[1] != "sweep" or pair[0] == "resident"]


@pytest.fixture
def prelude(on):
    return f"import nbexec, numpy as np, os, random, time\non, other = {on!r}, '{on}b'"


def submit(kernel, code):
    assert "Waiting for" not in kernel.run(f"%%submit {code}", timeout=30).text


@pytest.mark.parametrize("source, reader", ROUTES)
def test_a_submit_does_not_wait_for_a_value_from_elsewhere(kernel, tmp_path, source, reader):
    kernel.run("cfg = {'k': 1}; scale = 2")
    submit(kernel, f"{HOMES[source]}\n{blocked(tmp_path / 'go')}box = [np.ones(1 << 17)]")
    submit(kernel, f"{HOMES[reader]}\ntotal = float(np.sum(box) * scale); same = cfg")
    kernel.run("scale = 100")
    (tmp_path / "go").touch()
    assert kernel.value("float(np.sum(total))") == 2 << 17
    assert kernel.value("same[0] is cfg" if reader == "sweep" else "same is cfg")
    assert "nbexec:" not in kernel.text


def test_one_object_is_changed_in_turn_in_every_home(kernel, tmp_path):
    kernel.run("log = []; weights = np.zeros(1 << 17); random.seed(0); os.environ['STEP'] = ''")
    step = "log.append(random.random()); weights += 1; state['n'] += 1; os.environ['STEP'] += 'x'"
    submit(
        kernel, f"\n{blocked(tmp_path / 'go')}state = {{'n': 0, 'big': np.ones(1 << 17)}}; alias = [state]"
    )
    for home in ("--on $on", "", "--on $other", "--on $on", "--on $on", ""):
        submit(kernel, f"{home}\n{step}")
    (tmp_path / "go").touch()
    assert kernel.value("float(weights[0]), alias[0]['n'], os.environ.pop('STEP')") == (6, 6, "x" * 6)
    assert kernel.value("log == [each.random() for each in [random.Random(0)] for _ in range(6)]")
    assert "nbexec:" not in kernel.text


def test_a_failure_on_the_resident_stops_only_what_needs_it(kernel, tmp_path):
    submit(kernel, f"--on $on\n{blocked(tmp_path / 'go')}first = np.float64(1); 1 / 0")
    submit(kernel, "--on $on\nsecond = np.float64(2)")
    submit(kernel, "\nfine = second + 1")
    submit(kernel, "\nbroken = first + 1")
    (tmp_path / "go").touch()
    assert "ZeroDivisionError" in kernel.run("broken", check=False).error
    assert kernel.value("float(fine)") == 3


@pytest.mark.parametrize("home", ["", "--on $on"])
def test_a_job_that_only_reads_a_residents_array_holds_up_no_other(kernel, tmp_path, home):
    submit(kernel, f"--on $on\n{blocked(tmp_path / 'go')}X = np.ones(1 << 17); Y = X + 1")
    submit(kernel, f"\n{blocked(tmp_path / 'later')}slow = float(X.sum())")
    submit(kernel, f"{home}\nquick = float(X.max() + Y.max())")
    (tmp_path / "go").touch()
    assert kernel.value("quick", timeout=60) == 3
    (tmp_path / "later").touch()
    assert kernel.value("slow") == 1 << 17


def test_what_cannot_leave_the_resident_fails_the_job_that_needs_it(kernel, tmp_path):
    kernel.run("items = []")
    submit(kernel, f"--on $on\n{blocked(tmp_path / 'go')}rows = (n for n in [1]); items.append(rows)")
    submit(kernel, "-o first\nfirst = next(rows)")
    submit(kernel, "-o count\ncount = len(items)")
    (tmp_path / "go").touch()
    assert "is on a resident, and cannot be pickled" in kernel.run("first", check=False).error
    assert "latest state of a list is on a resident" in kernel.run("count", check=False).error


def test_a_cancelled_cell_leaves_the_resident_in_step(kernel, tmp_path):
    kernel.run("items = [0]\n")
    submit(kernel, "--on $on --wait\nitems.append(1)")
    submit(kernel, f"-n maker\n{blocked(tmp_path / 'go')}items.append(2)")
    submit(kernel, "--on $on -n user\nitems.append('never')")
    kernel.run("nbexec.get_job('user').cancel()")
    (tmp_path / "go").touch()
    kernel.run("nbexec.get_job('maker').wait()\n")
    kernel.run("items", check=False)
    submit(kernel, "--on $on\nseen = list(items)")
    assert kernel.value("seen") == [0, 1, 2]
