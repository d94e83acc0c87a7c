"""Failed jobs, outputs that cannot travel, and bad input."""

import re

import pytest

from tests.cells.notebooks import job_count


def test_the_first_cell_that_needs_a_failed_job_raises_and_later_ones_see_what_it_left(kernel):
    kernel.run("log = []; never = 'old'\ndef divide(n): return 1 / n")
    kernel.run("%%submit\nkept = 1; log.append(1)\ndivide(0)\nnever = 'new'")
    error = kernel.run("ran = kept", check=False).error
    assert re.search(r"(?s)^JobFailed.*divide\(0\).*return 1 / n.*ZeroDivisionError", error)
    assert "nbexec/" not in error
    assert kernel.value("kept, log, 'ran' in dir()") == (1, [1], False)
    for _ in range(2):
        assert "`never` was never set" in kernel.run("never").stderr
    kernel.run("never = never")
    assert not kernel.run("never").stderr


def test_a_submitted_cell_raises_too_and_a_dependent_job_names_the_cause(kernel, latch):
    kernel.run(f"%%submit -n first\n{latch}\nx = int('boom')")
    kernel.run("%%submit\ny = x + 1")
    latch.open()
    assert re.search(r"(?s)JobFailed.*cancelled.*first.*boom", kernel.run("y", check=False).error)
    assert "boom" in kernel.run("%%submit\nz = x", check=False).error
    assert job_count(kernel) == 2


def test_running_the_cell_again_clears_its_failure(kernel):
    kernel.run("import types; model = types.SimpleNamespace()")
    kernel.run("%%submit --hold -n bad\nmodel.x = 1 / 0", cell_id="a")
    kernel.run("%%submit -n next\nprint(model)", cell_id="b")
    kernel.run("%jobs release bad\nimport nbexec; nbexec.get_job('next').wait()")
    kernel.run("%%submit\nmodel.x = 2", cell_id="a")
    assert kernel.value("model.x") == 2


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("import os; os._exit(0)", "exit"),
        ("import sys; sys.exit(0)", r"sys\.exit\(0\)"),
        ("input()", "no keyboard"),
    ],
)
def test_a_job_that_dies_fails_and_keeps_its_output(kernel, code, said):
    kernel.run(f"%%submit -n dying\nprint('bef' + 'ore')\n{code}\nv = 1")
    assert re.search(f"(?s)JobFailed.*{said}", kernel.run("v", check=False).error)
    assert kernel.run("%jobs logs dying").stdout == "before\n"


def test_cancelling_stops_the_cell_that_needs_it(kernel, latch):
    kernel.run(f"%%submit -n slow\n{latch}\nv = 1")
    kernel.run("%jobs cancel slow")
    assert re.search("JobFailed.*`v`.*cancelled", kernel.run("v", check=False).error)


@pytest.mark.kernel_matrix
def test_each_output_stands_or_falls_alone(kernel):
    kernel.run("import types; gen = 'old'; holder = types.SimpleNamespace(); twin = holder; fine = []")
    kernel.run(
        "%%submit\nimport sys, threading\n"
        "sys.modules['only_there'] = there = types.ModuleType('only_there')\n"
        "exec('class Thing: pass', vars(there))\n"
        "gen = (i for i in 'ab'); shared = [1]; thing = [shared, there.Thing()]; good = [shared]\n"
        "holder.lock = threading.Lock(); fine.append(1)"
    )
    assert kernel.value("good, good[0] is shared, fine") == ([[1]], True, [1])
    assert kernel.value("twin is holder and not hasattr(holder, 'lock')")
    kernel.shows("The job changed `holder`, but that cannot come back: `holder.lock`")
    for name, why in [("gen", "generator.*%%everywhere"), ("thing", "only_there")]:
        assert re.search(
            f"NameError.*`{name}` could not come back.*{why}", kernel.run(name, check=False).error
        )
    kernel.shows("gen did not come back")
    assert kernel.value("[gen for gen in [1]]") == [1]
    kernel.run("gen = 2; del thing")
    assert kernel.value("gen") == 2


@pytest.mark.parametrize(
    ("setup", "code", "said"),
    [
        ("import numpy as np; a = np.zeros(2); box = [a]", "a.shape = (2, 1)", "`box` has its old value"),
        (
            "import numpy as np; d = {0: np.zeros(2)}; box = [d[0]]",
            "d[0].shape = (2, 1)",
            "ndarray that the job changed .* `box` has its old value",
        ),
        ("import numpy as np; a = np.zeros(4); b = a[:2]", "a[0] = 1; s = b.sum()", "`a`, `b` share memory"),
        ("import itertools; c = itertools.count(); box = [c]", "next(c); len(box)", "`c` changed, but"),
    ],
)
def test_what_cannot_be_the_same_is_warned_of(kernel, setup, code, said):
    kernel.run(setup)
    kernel.run(f"%%submit\n{code}\ndone = True")
    assert re.search(said, kernel.run("done").stderr)


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("%%submit\nx = 1\ny = (", "SyntaxError on line 2"),
        ("%%submit\nreturn 1", "outside function"),
        ("%%submit --cpu 2\n1", "Did you mean '--cpus'"),
        ("%%submit -b slurn\n1", "slurm"),
        ("%%submit --mem 4\n1", "4G"),
        ("%%submit --hold --wait\n1", "--hold and --wait"),
        ("%%submit -i trianer\n1", "'trainer'"),
        ("%%submit -o scroe\nscore = 1", "'score'"),
        ("%%submit --after nobody\n1", "nobody"),
        ("%%submit --each k=5\n1", "not iterable"),
        ("%%submit --each k=itertools.count()\n1", "at most"),
        (
            "%%submit\n\nx = 1\nprint(trainer)",
            r"`trainer` \(read on line 2\): `trainer.guard` is of type _thread.lock",
        ),
        ("%%submit\nstep()", r"`trainer` \(read by step\)"),
        ("%jobs wiat", "'wait'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_queued(kernel, cell, said):
    kernel.run(
        "import itertools, threading, types\n"
        "trainer = types.SimpleNamespace(guard=threading.Lock())\ndef step(): return trainer"
    )
    error = kernel.run(cell, check=False).error
    assert re.search(said, error) and "Traceback" not in error
    assert job_count(kernel) == 0


def test_a_leftover_that_may_not_be_read_is_left_out(kernel):
    kernel.run("f = open('x', 'w')")
    assert "`f` was not sent" in kernel.run("%%submit\nfor f in 'ab': pass\nlast = f").text
    assert kernel.value("last") == "b"


@pytest.mark.kernel_matrix
def test_with_no_user_a_cell_blocks_shows_its_output_and_fails_the_run(kernel):
    cell = kernel.run("%%submit\nprint('out')\nx = 6\nx * 7", headless=True)
    assert cell.stdout == "out\n" and "42" in cell.text and "widget-view" not in cell.text
    error = kernel.run("%%submit\ny = 1\n{}['key']", headless=True, check=False).error
    assert error.startswith("KeyError") and "{}['key']" in error and "nbexec/" not in error
    assert kernel.value("x, y") == (6, 1)
    kernel.run("%%submit --no-wait\n1 / 0", headless=True)
    assert "ZeroDivisionError" in kernel.run("%jobs wait", headless=True, check=False).error


def test_an_interrupted_submit_shows_progress_and_leaves_nothing(kernel, latch):
    kernel.run(f"import numpy as np\nclass Slow:\n    def __reduce__(self): exec({str(latch)!r})")
    kernel.run("both = [np.random.default_rng().random(500_000), Slow()]")
    count = "len([n for n in __import__('os').listdir(__import__('os').environ['NBEXEC_HOME'] + '/blobs') if n.endswith('-4000000')])"  # noqa: E501
    cell = kernel.start("%%submit\nboth")
    kernel.shows("Submitting: 3.8")
    kernel.interrupt()
    assert "Nothing was submitted" in kernel.finish(cell).error
    assert kernel.value(count) == job_count(kernel) == 0
