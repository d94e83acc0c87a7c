"""Stopping a cell's job, and its time limit. Both keep its variables."""

import re
import subprocess
import sys

import pytest

from tests.cells.notebooks import waits

pytestmark = pytest.mark.kernel_matrix

LOOP = """
try:
    for step in range(3):
        losses.append(step)
    open("in the loop", "w").close()
    time.sleep(600)
    finished = True
{}"""
CLEANS_UP = LOOP.format("finally:\n    cleaned = True")
CATCHES = LOOP.format("except KeyboardInterrupt:\n    caught = True")


@pytest.fixture
def prelude():
    return "import nbexec, os, time\nlosses = []\nruns = {'a': losses}"


def in_the_loop(kernel):
    kernel.until((kernel.folder / "in the loop").exists)
    (kernel.folder / "in the loop").unlink()


def stop_from_outside(kernel, name):
    env = {"NBEXEC_HOME": kernel._env["NBEXEC_HOME"]}
    command = [sys.executable, "-m", "nbexec", "stop", name]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def test_a_stop_keeps_the_variables_and_later_cells_go_on(kernel):
    kernel.run(f"%%submit -n train{CLEANS_UP}")
    kernel.run("%%submit -n report\ntotal = sum(losses); losses.append('late')")
    in_the_loop(kernel)
    assert "job 'train'" in kernel.run("%jobs stop train").stdout
    assert kernel.value("step, cleaned, runs, runs['a'] is losses") == (2, True, {"a": [0, 1, 2]}, True)
    assert kernel.value("[str(nbexec.get_job(n).wait()) for n in ('train', 'report')]") == ["cancelled"] * 2
    assert "never set" in kernel.run("total", check=False).stderr
    kernel.run("%%submit\ntotal = sum(losses)")
    assert kernel.value("total") == 3
    kernel.run("%jobs wait")


@pytest.mark.parametrize(
    "code", ["print('went', losses)", "print('went', total)", "%jobs wait\nprint('went')"]
)
def test_a_cell_that_was_waiting_halts(kernel, code):
    kernel.run(f"%%submit -n halting{CLEANS_UP}")
    kernel.run("%%submit\ntotal = sum(losses)")
    in_the_loop(kernel)
    cell = waits(kernel, code)
    stop_from_outside(kernel, "halting")
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt: Job 'halting'") and not cell.stdout
    assert kernel.value("losses") == [0, 1, 2]


def test_with_wait_a_stop_is_the_cells_own_interrupt(kernel):
    cell = kernel.start(f"%%submit --wait -n blocking{CLEANS_UP}")
    in_the_loop(kernel)
    stop_from_outside(kernel, "blocking")
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert kernel.value("losses, cleaned") == ([0, 1, 2], True)


def test_cells_that_come_while_it_cleans_up_go_on(kernel, latch):
    cleaning = "".join(f"\n    {line}" for line in str(latch).splitlines())
    kernel.run(f"%%submit -n slow{LOOP.format('finally:' + cleaning)}")
    in_the_loop(kernel)
    kernel.run("nbexec.client.control.request_stop([nbexec.get_job('slow')._handle])")
    cell = waits(kernel, "%%submit\ntotal = sum(losses)")
    latch.open()
    assert kernel.finish(cell).ok and kernel.value("total") == 3


def test_code_that_catches_the_interrupt_is_done_but_is_not_cached(kernel):
    for _ in range(2):
        kernel.run("losses = []")
        kernel.run(f"%%submit --cache -n catcher{CATCHES}")
        kernel.run("%%submit\ntotal = sum(losses)")
        in_the_loop(kernel)
        kernel.run("nbexec.get_job('catcher').stop()")
        assert kernel.value("caught, total, str(nbexec.get_job('catcher').state)") == (True, 3, "done")


def test_a_stopped_jobs_variables_outlast_clean_up_and_the_kernel(own_kernel):
    own_kernel.run(f"%%submit -n kept{CLEANS_UP}")
    in_the_loop(own_kernel)
    own_kernel.restart(kill=True)
    assert "cancelled: stopped by the user" in stop_from_outside(own_kernel, "kept")
    own_kernel.run("import nbexec.cli; nbexec.cli.main(['gc', '--older-than', '0s'])")
    own_kernel.run("%jobs attach kept")
    assert own_kernel.value("losses") == [0, 1, 2]


def test_a_stopped_sweep_keeps_what_its_items_had(kernel):
    kernel.run("""%%submit --each n=range(3) --limit 1 -n grid
y = n + 10
if n:
    open("in the loop", "w").close()
    time.sleep(600)""")
    in_the_loop(kernel)
    kernel.run("nbexec.get_group('grid').stop()")
    assert kernel.value("y") == [10, 11, None]
    assert "item 1, 2 of its sweep was cancelled" in kernel.text and "failed" not in kernel.run("y").text


@pytest.mark.parametrize("body", [CLEANS_UP, CATCHES], ids=["cleans up", "catches"])
def test_a_time_limit_keeps_the_variables(kernel, body):
    kernel.run(f"%%submit --time 2s -n limited{body}")
    assert re.match("(?s)JobTimeout.*\nIts variables came back", kernel.run("losses", check=False).error)
    assert kernel.value("runs, step") == ({"a": [0, 1, 2]}, 2)
    assert kernel.value("type(nbexec.get_job('limited').exception()).__name__") == "JobTimeout"
    assert kernel.run(f"%%submit --time 1s --wait{body}", check=False).error.startswith("JobTimeout")


RESUMABLE = """
first = nbexec.restore(0)
for epoch in range(first, 4):
    if epoch == 2 and not first and not os.path.exists("__pycache__/quick"):
        time.sleep(600)
    losses.append(epoch * rate)
    nbexec.checkpoint(epoch + 1)"""


@pytest.mark.parametrize(
    ("between", "flags", "first", "said"),
    [
        ("", "--time 1h", 2, "Resumes from the checkpoint of job"),
        ("", "--time 2s --mem 2G", 2, "Resumes from the checkpoint of job"),
        ("losses = []", "--time 1h", 2, "Resumes from the checkpoint of job"),
        ("rate = 2", "--time 1h", 0, "Starts afresh"),
        ("", "--time 1h --cpus 1", 0, ""),
    ],
)
def test_more_time_or_memory_resumes_from_the_checkpoint(kernel, between, flags, first, said):
    kernel.run("rate = 1")
    kernel.run(f"%%submit --time 2s --mem 1G{RESUMABLE}", cell_id="train")
    assert "JobTimeout" in kernel.run("losses", check=False).error
    (kernel.folder / "__pycache__/quick").mkdir(parents=True)  # where no trace looks
    kernel.run(between)
    again = kernel.run(f"%%submit --mem 1G {flags}{RESUMABLE}", cell_id="train")
    assert kernel.value("first") == first
    assert said in again.text and ("checkpoint" in again.text) == bool(said)
    assert between or not first or kernel.value("losses") == [0, 1, 2, 3]


def test_a_cell_that_awaits_shows_where_and_runs_its_finally_blocks(kernel):
    kernel.run("""%%submit -n awaits
import asyncio
asyncio.get_running_loop().call_soon(os.mkdir, 'in')
try:
    await asyncio.sleep(600)
finally:
    cleaned = await asyncio.sleep(0, True)""")
    kernel.until((kernel.folder / "in").exists)
    assert re.search(r"awaits.*\n  Cell In\[\d+\], line 5", kernel.run("%jobs stack awaits").stdout)
    kernel.run("%jobs stop awaits")
    assert kernel.value("cleaned, nbexec.get_job('awaits').state.value") == (True, "cancelled")
