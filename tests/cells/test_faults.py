"""Faults around a submitted cell: values that misbehave, other Pythons, and jobs that resist."""

import os
import re
import sys

import pytest

from nbexec.testing.gate import until
from tests.cells.notebooks import job_count
from tests.pilot.helpers import runs
from tests.support.kernel import Kernel
from tests.support.programs import other_python

# Both append to a file for ever, and the child is in a session of its own.
STUBBORN = """\
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
who = "parent" if os.fork() else os.setsid() or "child"
while True:
    with open("growing", "a") as file:
        file.write(f"{who}:{os.getpid()} ")
    time.sleep(0.01)
"""


def job(kernel, name, fields):
    return kernel.value(f"[({fields}) for job in [__import__('nbexec').get_job({name!r})]][0]")


@pytest.mark.parametrize("variable", ["NBEXEC_OLDEST_PYTHON", "NBEXEC_NEWEST_PYTHON"])
def test_another_minor_version_of_python_is_named_with_ours(kernel, variable):
    python, version = other_python(variable)
    kernel.run("def helper(n): return n + 1")
    kernel.run(f"%%submit -n other --python {python}\nz = helper(1)")
    error = kernel.run("z", check=False).error
    assert error.startswith("JobFailed") and f"Python {version} at" in error
    assert "submitted from Python {}.{}.{}".format(*sys.version_info) in error
    assert job(kernel, "other", "job.as_dict()['cause']") == "setup"


def test_an_unrelated_value_that_cannot_travel_is_neither_touched_nor_mentioned(kernel):
    kernel.run("class Trap:\n    def __reduce__(self): open('touched', 'w')")
    kernel.run("import sqlite3; database = sqlite3.connect(':memory:'); bystander = Trap(); x = 2")
    kernel.run("%%submit\ny = x * 2")
    assert kernel.value("y") == 4
    kernel.shows("came back: y")
    assert not re.search("database|bystander", kernel.text) and not (kernel.folder / "touched").exists()


@pytest.mark.parametrize("fault", ["raise OSError('boom')", "raise SystemExit(4)"])
class TestValuesThatMisbehave:
    def test_an_input_while_it_is_pickled(self, kernel, fault):
        kernel.run(f"class Bad:\n    def __reduce__(self): {fault}\nculprit = Bad()")
        assert "`culprit`" in kernel.run("%%submit\nprint(culprit)", check=False).error
        assert job_count(kernel) == 0

    def test_an_input_while_it_is_loaded(self, kernel, fault):
        kernel.run(f"class Bad:\n    def __reduce__(self): return exec, ({fault!r},)\nculprit = Bad()")
        kernel.run("%%submit -n loading\nopen('ran', 'w'); v = culprit")
        assert re.search("JobFailed.*inputs cannot be loaded", kernel.run("v", check=False).error)
        assert job(kernel, "loading", "job.as_dict()['cause']") == "setup"
        assert not (kernel.folder / "ran").exists()

    def test_an_output_while_it_is_pickled(self, kernel, fault):
        kernel.run(f"class Bad:\n    def __reduce__(self): {fault}")
        kernel.run("%%submit\nculprit = Bad(); fine = 1")
        assert kernel.value("fine") == 1
        assert "`culprit` could not come back" in kernel.run("culprit", check=False).error

    def test_an_output_while_it_is_loaded_and_attach_tries_again(self, kernel, fault):
        load = f"import os\nif not os.path.exists('mended'): {fault}"
        kernel.run(f"class Bad:\n    def __reduce__(self): return exec, ({load!r}, {{}})\nmine = [1]")
        kernel.run("%%submit -n loading\nculprit = [Bad(), 2]; fine = 1")
        kernel.run("%%submit\nother = 3")
        assert kernel.value("fine, mine, other") == (1, [1], 3)
        assert "`culprit` could not come back" in kernel.run("culprit", check=False).error
        assert not job(kernel, "loading", "job._folder.delivered")  # or clean-up would drop the only copy
        (kernel.folder / "mended").touch()
        kernel.run("%jobs attach loading")
        assert kernel.value("culprit") == [None, 2]

    def test_an_exception_while_it_is_pickled(self, kernel, fault):
        kernel.run(f"class Stubborn(Exception):\n    def __reduce__(self): {fault}")
        kernel.run("%%submit\nkept = 1\nraise Stubborn('no ' + 'way')")
        error = kernel.run("kept", check=False).error
        assert re.search(r"(?s)JobFailed.*raise Stubborn\(.no . \+ .way.\).*Stubborn: no way", error)
        assert kernel.value("kept") == 1


def test_an_abrupt_exit_with_code_zero_is_a_failure_with_that_code(kernel):
    kernel.run("%%submit -n abrupt\nimport os; os._exit(0)\nv = 1")
    assert "JobFailed" in kernel.run("v", check=False).error
    assert job(kernel, "abrupt", "str(job.state), job.exit_code") == ("failed", 0)


def test_cancel_ends_a_job_that_resists_with_its_child_and_frees_its_place(kernel, latch):
    cpus = len(os.sched_getaffinity(0))
    kernel.run(f"%%submit --cpus {cpus}\n{latch}")  # two jobs may always run, so this leaves one place
    kernel.run(f"%%submit -n stubborn\n{STUBBORN}")
    growing = kernel.folder / "growing"
    until(lambda: growing.exists() and len(set(growing.read_text().split())) == 2, "both to write")
    kernel.run("%%submit -n next\nsize = __import__('os').path.getsize('GROWING'.lower())")
    assert job(kernel, "next", "str(job.state)") == "queued"
    kernel.run("%jobs cancel stubborn")
    assert job(kernel, "stubborn", "str(job.state)") == "cancelled"
    assert not any(runs(int(word.split(":")[1])) for word in set(growing.read_text().split()))
    assert kernel.value("size") == growing.stat().st_size


def test_a_sweep_over_a_product_that_is_too_large_is_refused(kernel):
    error = kernel.run("%%submit --each a=range(99_999) --each b=range(99_999)\nc = a", check=False).error
    assert "at most 100,000" in error and job_count(kernel) == 0


def test_a_kernel_killed_with_a_job_in_each_state_leaves_two_others_the_same_jobs(tmp_path, latch):
    (folder := tmp_path / 'run 2 (lr="5%j") é').mkdir()
    env = {"NBEXEC_LOCAL_CPUS": "1", "XDG_CONFIG_HOME": str(tmp_path), "IPYTHONDIR": str(tmp_path / "ipy")}
    slow = f"print('be' + 'fore', file=open('ran', 'a')); print('be' + 'fore')\n{latch}\nprint('af' + 'ter')"
    cells = {
        "done": "%%submit -n done\nclass Trap:\n    def __reduce__(_): return exec, (FATAL,)\nt = Trap()",
        "failed": "%%submit -n failed\n1 / 0",
        "cancelled": "%%submit -n cancelled --hold\nc = 1",
        "running": f"%%submit -n running\n{slow}\nv = 42",
        "queued": "%%submit -n queued\nq = 1",
        "waiting": "%%submit -n waiting\nw = v + 1",
        "held": "%%submit -n held --hold\nh = 1",
    }
    states = "{job.name: str(job.state) for job in __import__('nbexec').jobs() if job.name != 'filler'}"
    with Kernel(folder, env=env) as first:
        first.run("FATAL = \"import os; os.path.exists('armed') and os.abort()\"")
        for state, cell in cells.items():
            first.run(cell)
            first.run("%jobs cancel cancelled" if state == "cancelled" else "")
            first.until(lambda state=state: first.value(states)[state] == state)
            first.run(f"%%submit -n filler\n{latch}" if state == "running" else "")
        first.shows("before")
        (folder / "armed").touch()  # from now on, to load that result is to crash
        files = {path for path in folder.glob(".nbexec/jobs/*/*") if path.suffix != ".tmp"}
        first.restart(kill=True)
        with Kernel(folder, env=env) as second:
            for kernel in (first, second):
                kernel.run("%jobs\nimport nbexec; display(*nbexec.jobs())")
                assert kernel.value(states) == {state: state for state in cells}
                kernel.run("%jobs attach running\n%jobs attach waiting")
            assert all(path.exists() for path in files)
            second.run("%jobs release held")
            latch.open()
            for kernel in (first, second):
                assert kernel.value("v, w") == (42, 43)
                kernel.shows(r"before\s+after")
                ends = kernel.value("[str(nbexec.get_job(name).wait()) for name in ('queued', 'held')]")
                assert ends == ["done", "done"]
    assert (folder / "ran").read_text() == "before\n"
    assert sorted(os.listdir(folder)) == [".nbexec", "armed", "ran"]
