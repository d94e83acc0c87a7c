"""`%%everywhere`, beyond the notebooks in tests/libraries."""

import os
import re

import pytest

CONNECT = "%%everywhere\nimport sqlite3\ncon = sqlite3.connect(':memory:')\n"
CONNECT += "con.execute('create table t as select {} a')"
ASK = "con.execute('select a from t').fetchone()[0]"


@pytest.fixture
def prelude():
    return "import nbexec, os"


def in_jobs(kernel, expression, flags=""):
    assert not kernel.run(f"%%submit {flags}\nseen = {expression}", headless=True).stderr
    assert kernel.value(f"nbexec.submit(lambda: {expression}).result()") == kernel.value("seen")
    return kernel.value("seen")


def test_it_runs_as_a_plain_cell_and_in_cells_functions_maps_and_sweeps(kernel):
    assert "Cursor" in kernel.run(CONNECT.format(1)).text
    assert in_jobs(kernel, ASK) == in_jobs(kernel, ASK, "--env COLD=1") == 1
    assert kernel.value("list(nbexec.Executor().map(lambda c: c is con, [con] * 3))") == [True] * 3
    assert kernel.value("nbexec.submit(lambda: [con]).result()[0] is con")
    assert kernel.value(f"nbexec.submit(lambda: nbexec.submit(lambda: {ASK}).result()).result()") == 1
    kernel.run(f"%%submit --each k=[1,2]\nswept = k + {ASK}")
    assert kernel.value("swept") == [2, 3]


@pytest.mark.parametrize("cell_id", ["same", None])
def test_running_it_again_replaces_it_and_changes_the_cache_key(kernel, cell_id):
    for number in (1, 2):
        kernel.run(f"number = {number}")
        source = "%%everywhere\nopen('ran', 'a').write(str(number)); os.umask(0o020 + number)"
        kernel.run(source + " " * number * bool(cell_id), cell_id=cell_id)
        kernel.run("%%submit --cache\nmask = os.umask(0o022)")
        assert kernel.value("mask") == 0o020 + number
    kernel.run("os.umask(0o022)")
    assert (kernel.folder / "ran").read_text() == "1122"


def test_an_edited_cell_with_no_id_replaces_the_one_that_made_the_same_names(kernel):
    for number in (1, 2):
        kernel.run(CONNECT.format(number) + f"; open('ran', 'a').write('{number}')", headless=True)
    kernel.run(f"%%submit\nseen = {ASK}", headless=True)
    assert kernel.value("seen") == 2 and (kernel.folder / "ran").read_text() == "122"


@pytest.mark.parametrize("undo", ["%reset -f", "pass"])
def test_a_reset_or_the_same_cell_without_the_magic_ends_it(kernel, undo):
    kernel.run("%%everywhere\nopen('ran', 'a').write('x')", cell_id="one")
    kernel.run(undo, cell_id="one" if undo == "pass" else "two")
    kernel.run("%%submit\nn = 1", headless=True)
    assert (kernel.folder / "ran").read_text() == "x"


def test_a_failure_in_the_job_is_one_of_setup_and_shows_the_line(kernel):
    kernel.run("%%everywhere\nfine = 1\nos.mkdir('only-once')")
    kernel.run("%%submit -n cell\nn = os.listdir('only-once')")
    error = kernel.run("n", check=False).error
    assert re.search(r"FileExistsError.*%%everywhere cell, line 3, `os.mkdir\('only-once'\)`", error)
    kernel.run("job = nbexec.submit(lambda: os.listdir()); job.wait()")
    assert (
        kernel.value("[str(each.as_dict()['cause']) for each in (job, nbexec.get_job('cell'))]")
        == ["setup"] * 2
    )


@pytest.mark.parametrize("flags", ["", "--on failing"])
def test_a_failure_in_the_job_spares_the_jobs_that_do_not_use_the_cell(kernel, flags):
    kernel.run(f"%%submit {flags}\nstarted = True", headless=True)
    kernel.run("%%everywhere\nimport fcntl\nlog = open('log', 'w'); fcntl.flock(log, 6); lines = []")
    kernel.run(CONNECT.format(7) + "\ncount = 1")
    kernel.run("lines.append(1)")
    assert in_jobs(kernel, f"(count, {ASK})", flags) == (1, 7)
    said = kernel.run(f"%%submit {flags}\nflag = fcntl.LOCK_EX", headless=True).stderr
    assert "failed in this job (BlockingIOError" in said and kernel.value("flag") == 2
    error = kernel.run(f"%%submit {flags}\nname = log.name", headless=True, check=False).error
    assert re.search(r"BlockingIOError.*%%everywhere cell, line 3", error)
    assert in_jobs(kernel, "count + 1", flags) == 2


def test_one_that_fails_here_is_not_kept(kernel):
    assert "ZeroDivisionError" in kernel.run("%%everywhere\n1 / 0", check=False).error
    assert in_jobs(kernel, "1") == 1


def test_it_waits_for_its_inputs_and_may_use_magics(kernel, latch):
    kernel.run(f"%%submit\n{latch}\nsize = 3")
    cell = kernel.start("%%everywhere\nlines = !echo {size}\nsource = (n for n in lines)")
    kernel.shows("Waiting for")
    latch.open()
    assert kernel.finish(cell).ok
    assert in_jobs(kernel, "list(source)") == ["3"]


def test_a_change_to_a_module_that_it_needs_goes_first(kernel):
    (kernel.folder / "client_of_test.py").write_text("URL = 'a'\ndef connect(): return (c for c in URL)\n")
    kernel.run("import client_of_test as client; client.URL = 'b'")
    kernel.run("%%everywhere\nlink = client.connect()")
    kernel.run("client.URL = client.URL[:0] + 'a'")
    assert in_jobs(kernel, "(list(link), client.URL)") == (["b"], "a")


def test_a_large_value_that_it_makes_is_not_sent(kernel):
    kernel.run("%%everywhere\nimport numpy as np\nlarge = np.arange(2_000_000)")
    assert in_jobs(kernel, "int(large[-1])") == 1_999_999
    blobs = kernel.value("nbexec.jobs()[-1]._folder.store.blobs.folder")
    assert not [name for name in os.listdir(blobs) if name.endswith("-16000000")]
    kernel.run("large[-1] = 5")
    assert in_jobs(kernel, "int(large[-1])") == 5


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("%%everywhere --now\nran = 1", "takes no options"),
        ("%%everywhere\n%%submit\nran = 1", "both %%everywhere and %%submit"),
        ("%%submit\n%%everywhere\nran = 1", "both %%everywhere and %%submit"),
        ("%%everywhere\nran = source", "Cannot send `source`(.|\n)*The cell did not run"),
        ("%%submit\nran = source", "Cannot send `source`(.|\n)*%%everywhere"),
        ("ran = nbexec.submit(lambda: source)", "Cannot send `source`(.|\n)*%%everywhere"),
        ("%%submit --each s=[source]\nran = s", "Cannot send item(.|\n)*%%everywhere"),
    ],
)
def test_refusals(kernel, cell, said):
    kernel.run("source = (n for n in 'ab')")
    assert re.search(said, kernel.run(cell, check=False).error)
    assert not kernel.value("'ran' in dir()")
