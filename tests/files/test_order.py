"""A cell that uses a file out of order with a pending job waits, or is told, and `%%nowait` does neither."""

import re

import pytest

from tests.cells.notebooks import waits

COMPUTED = "'txt.ni'[::-1]"


@pytest.fixture
def prelude(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("in.txt", "data/a.txt"):
        (tmp_path / name).write_text("old")
    return "import ctypes, glob, os, subprocess\nlibc = lambda: ctypes.CDLL(None)"


@pytest.mark.parametrize(
    "reader", ["os.listdir('data')", "glob.glob('data/*.txt')", "len('data') and os.stat('data')"]
)
@pytest.mark.parametrize("name", ["a.txt", "new.txt"])
def test_a_cell_waits_before_it_writes_in_a_folder_that_a_pending_job_reads(kernel, latch, reader, name):
    kernel.run(f"%%submit\n{latch}\nvalue = {reader}")
    assert not waits(kernel, "open('other.txt', 'w').close()")
    cell = waits(kernel, f"open('data/{name}', 'w').close()")
    latch.open()
    assert kernel.finish(cell).ok and "%%nowait" in cell.text


@pytest.mark.parametrize(
    "reader", [f"open({COMPUTED}).read()", f"libc().open({COMPUTED}.encode(), 0)", "os.system('cat i*')"]
)
@pytest.mark.parametrize("writer", ["open('in.txt', 'w').write('new')", "os.system('echo new > in.txt')"])
def test_a_warning_names_the_job_that_read_what_a_cell_overwrote(kernel, latch, reader, writer):
    kernel.run(f"%%submit -n reader\nvalue = 0\n{latch}\nvalue = {reader}")
    kernel.run("%%submit -n bystander\nother = len(os.getcwd())")
    assert not waits(kernel, writer)
    latch.open()
    said = kernel.run("value, other").stderr
    assert re.search(r"`in.txt` was changed by the cell In.* before job 'reader'", said)
    assert "bystander" not in kernel.text.partition("nbexec: ")[2].partition("\n")[0]
    assert [path.read_text() for path in (kernel.folder / "nbexec-kept").iterdir()] == ["old"]


def test_what_a_cells_compiled_code_overwrote_shows_in_its_time(kernel, latch):
    kernel.run(f"%%submit -n reader\n{latch}\nvalue = open({COMPUTED}).read()")
    assert not waits(kernel, "libc().truncate(b'in.txt', ctypes.c_long(1))")
    latch.open()
    assert re.search(r"`in.txt` was changed by the cell .* before job 'reader'", kernel.run("value").stderr)


def test_a_cells_file_that_a_slower_job_overwrites_is_kept(kernel, latch):
    kernel.run(f"%%submit -n slow\n{latch}\nvalue = open({COMPUTED}, 'w').write('job')")
    assert not waits(kernel, "open('in.txt', 'w').write('cell')")
    latch.open()
    assert re.search(r"`in.txt` was written by job 'slow'.* and wrote it too", kernel.run("value").stderr)
    assert "cell" in [path.read_text() for path in (kernel.folder / "nbexec-kept").iterdir()]


def test_cells_that_keep_to_their_own_files_draw_no_word(kernel, latch):
    kernel.run(
        f"%%submit\nos.system('cat data/* > job.txt'); open('log', 'a').write('j')\n{latch}\nvalue = 1"
    )
    kernel.run(
        f"open({COMPUTED}, 'w').write('new'); open({COMPUTED}).read(); open('gol'[::-1], 'a').write('c')"
    )
    kernel.run(f"os.remove({COMPUTED})")
    latch.open()
    assert kernel.value("value") == 1 and "nbexec:" not in kernel.text


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("mode", "clashes"), [("a", False), ("w", True)])
def test_a_job_that_heard_of_a_cells_write_still_only_adds_to_that_file(kernel, latch, exists, mode, clashes):
    if exists:
        (kernel.folder / "log").write_text("old")
    started = kernel.folder / "started"
    hear = "__import__('nbexec.worker.watch').worker.watch.save()"
    kernel.run(f"%%submit\nos.system('touch started')\n{latch}\n{hear}\nvalue = open('log', 'a').write('j')")
    kernel.until(started.exists)
    assert not waits(kernel, f"open('gol'[::-1], '{mode}').write('c')")
    latch.open()
    assert kernel.value("value") == 1
    assert ("`log` was written by" in kernel.text) is ("nbexec:" in kernel.text) is clashes


@pytest.mark.parametrize("line", ["%%nowait", "%%nowait  # a look", "\n%%nowait\r"])
def test_nowait_runs_on_things_as_they_stand(kernel, latch, line):
    kernel.run("rows, best = [1], 0")
    kernel.run(f"%%submit\n{latch}\nrows.append(2); best = new = 5; open('in.txt', 'w').write('new')")
    cell = kernel.run(f"{line}\nbest = 0\nrows, open('in.txt').read()")
    assert cell.outputs[0]["data"]["text/plain"] == "([1], 'old')"
    assert "NameError" in kernel.run("%%nowait\nnew", check=False).error
    latch.open()
    assert kernel.value("rows, best, new") == ([1, 2], 0, 5) and "nbexec:" not in kernel.text


@pytest.mark.parametrize("head", ["%%nowait 5", "%%nowait\n%%submit", "%%submit\n%%nowait"])
def test_nowait_takes_nothing_else(kernel, head):
    assert "%%nowait" in kernel.run(f"{head}\nran = 1", check=False).error
    assert kernel.value("'ran' in vars(__import__('__main__'))") is False
