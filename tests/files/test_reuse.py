"""An earlier job stands in for a run only if all that it used is the same, and then it does."""

import importlib.metadata
import os
import re
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import nbexec
from nbexec.store import trace as traces
from nbexec.testing.gate import until
from tests.cells.notebooks import job_count

UNOBSERVED = "--env NBEXEC_TRACE=0"
IMPORTS = """\
import ctypes, glob, multiprocessing, os, shutil, sqlite3, subprocess, sys, time, uuid
import nbexec, numpy as np, pandas as pd
from pathlib import Path
name = "data/in.txt"
def by_c(path):
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(99)
    libc.read(libc.open(path.encode(), 0), buffer, 99)
    return buffer.value.decode()
"""
READERS = {
    "python": "open(name).read()",
    "compiled": "by_c(name)",
    "shell": "subprocess.getoutput('cat data/i*')",
    "pool": "multiprocessing.get_context('fork').Pool(1).apply(Path(name).read_text)",
    "link": "open('latest/in.txt').read()",
    "copy": "open(shutil.copy(name, 'copy.txt')).read()",
}
LOOKERS = {
    "exists": "os.path.exists('data/new.txt')",
    "open": "bool(by_c('data/new.txt'))",
    "test": "subprocess.call('test -e data/$(echo new).txt', shell=True) == 0",
    "listdir": "len(os.listdir('data')) > 1",
    "after makedirs": "os.makedirs('data', exist_ok=True) or len(os.listdir('data')) > 1",
    "glob": "len(glob.glob('**/*.txt', recursive=True)) > 2",
    "rglob": "len(list(Path('data').rglob('*.txt'))) > 1",
    "walk": "len(next(os.walk('data'))[2]) > 1",
    "ls": "len(subprocess.getoutput('ls data').split()) > 1",
}


@pytest.fixture
def prelude(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/in.txt").write_text("old")
    (tmp_path / "latest").symlink_to("data")
    return IMPORTS


def cached(kernel, code, flags=""):
    """Return the cell's `value`, and why it was not taken from the cache."""
    kernel.run(f"%%submit --cache -n cell {flags}\n{code}")
    return kernel.value("value, nbexec.get_job('cell').as_dict()['cache_miss']")


def rewrite(path, text):
    """It keeps its size and its time."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("flags", ["", UNOBSERVED])
@pytest.mark.parametrize("reader", READERS)
def test_the_cache_goes_by_the_content_of_what_was_read(kernel, reader, flags):
    code, path = f"value = {READERS[reader]}", kernel.folder / "data/in.txt"
    assert cached(kernel, code, flags)[0] == "old"
    path.write_text("old")
    assert cached(kernel, code, flags) == ("old", None)
    rewrite(path, "new")
    value, why = cached(kernel, code, flags)
    assert value == "new" and why.endswith("/in.txt has changed")
    kernel.shows("Not from the cache: job .* had this code and these inputs, but .*in.txt has changed")


@pytest.mark.parametrize("flags", ["", UNOBSERVED])
@pytest.mark.parametrize("looker", LOOKERS)
def test_the_cache_misses_once_a_file_appears(kernel, looker, flags):
    code = f"value = {LOOKERS[looker]}"
    assert cached(kernel, code, flags)[0] is False
    assert cached(kernel, code, flags) == (False, None)
    (kernel.folder / "data/new.txt").write_text("x")
    assert cached(kernel, code, flags)[0] is True


@pytest.mark.parametrize(
    "code",
    [
        *READERS.values(),
        "glob.glob('*.csv')",
        "sorted(p.name for p in Path().glob('*.csv'))",
        "subprocess.getoutput(f'{sys.executable} -c \"import json\"')",
        "os.makedirs('out/a', exist_ok=True), np.save('out/a/x.npy', 1), pd.Series([1]).to_csv('out/t.tsv')",
        "__import__('tempfile').TemporaryDirectory().cleanup(), __import__('colorsys').ONE_THIRD",
    ],
)
def test_an_unrelated_file_a_comment_and_a_saved_notebook_change_nothing(kernel, code):
    notebook = kernel.folder / "study.ipynb"
    notebook.write_text("{}")
    first, _ = cached(kernel, f"value = uuid.uuid4().hex\nother = {code}")
    notebook.write_text("{ }")
    (kernel.folder / ".ipynb_checkpoints").mkdir()
    (kernel.folder / "notes.md").write_text("unrelated")
    assert cached(kernel, f"# Why\nvalue = uuid.uuid4().hex  # anew\n\nother = {code}\n") == (first, None)


def test_a_hash_sign_in_a_string_or_a_shell_line_is_no_comment(kernel):
    for text in "ab":
        assert cached(kernel, f'value = """\n# {text}"""')[0] == f"\n# {text}"
        assert cached(kernel, f"said = !echo x#{text}\nvalue = said[0]")[0] == f"x#{text}"


@pytest.mark.parametrize("flags", ["", UNOBSERVED])
@pytest.mark.parametrize(
    "code",
    [
        "value = int(open('n').read()) + 1 if os.path.exists('n') else 1\nopen('n', 'w').write(str(value))",
        "value = 1 + os.path.exists('n')\nPath('n').write_text('')",
        "c = sqlite3.connect('n'); c.execute('create table if not exists t(a)')\n"
        "with c: c.execute('insert into t values (1)')\n"
        "value = c.execute('select count(*) from t').fetchone()[0]; del c",
        "value = 1 + bool(__import__('zipfile').is_zipfile('n'))\n"
        "shutil.move(shutil.make_archive('z', 'zip', 'data'), 'n')",
        "value = int(subprocess.getoutput('echo >> n; wc -l < n'))",
        "with __import__('shelve').open('n') as s: value = s['n'] = s.get('n', 0) + 1\ndel s",
    ],
)
def test_a_job_that_goes_on_from_its_own_file_runs_again(kernel, code, flags):
    assert [cached(kernel, code, flags)[0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("writer", ["Path('model').write_text(lr)", "os.system(f'printf {lr} > model')"])
def test_a_hit_needs_the_files_as_the_job_left_them(kernel, writer):
    misses = []
    for lr in "1211":
        kernel.run(f"lr = {lr!r}")
        misses.append(cached(kernel, f"value = {writer}")[1])
        assert (kernel.folder / "model").read_text() == lr
    assert "inputs" in misses[1] and misses[2].endswith("model is not as that job left it") and not misses[3]
    (kernel.folder / "model").unlink()
    assert cached(kernel, f"value = {writer}")[1] and (kernel.folder / "model").exists()


def test_a_hit_says_that_it_has_added_nothing(kernel):
    for _ in range(2):
        cached(kernel, "value = open('log', 'a').write('x')")
    kernel.shows("nothing was added to log this time")


def test_a_file_outside_the_folder_and_a_link_that_is_turned(kernel, tmp_path_factory):
    other = tmp_path_factory.mktemp("elsewhere")
    (other / "in.txt").write_text("far")
    code = "value = by_c(os.path.realpath('latest') + '/in.txt')"
    assert cached(kernel, code)[0] == "old"
    (kernel.folder / "latest").unlink()
    (kernel.folder / "latest").symlink_to(other)
    assert cached(kernel, code)[0] == "far"
    rewrite(other / "in.txt", "new")
    assert cached(kernel, code)[0] == "new"


@pytest.mark.parametrize(
    "code",
    [
        "os.environ[key]",
        "os.getenv(key[::1])",
        "dict(os.environ)[key]",
        "os.path.expandvars('$' + key)",
        "subprocess.getoutput('echo $' + key)",
        "ctypes.cast(ctypes.CFUNCTYPE(ctypes.c_void_p)(('getenv', ctypes.CDLL(None))), "
        "ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p))(key.encode()).decode()",
    ],
)
def test_the_cache_misses_once_a_variable_that_was_read_has_changed(kernel, code):
    kernel.run("key = 'MODE_OF_TEST'; os.environ[key] = 'a'")
    assert [cached(kernel, f"value = {code}")[0], cached(kernel, f"value = {code}")] == ["a", ("a", None)]
    kernel.run("os.environ[key] = 'b'")
    value, why = cached(kernel, f"value = {code}")
    kernel.run("del os.environ[key]")
    assert value == "b" and why.endswith("the variable MODE_OF_TEST of the environment has changed")


def test_a_variable_that_was_not_read_changes_nothing(kernel):
    first, _ = cached(kernel, code := "value = os.environ['PATH'] + uuid.uuid4().hex")
    kernel.run("os.environ['OTHER_OF_TEST'] = '1'")
    assert cached(kernel, code) == (first, None)
    kernel.run("del os.environ['OTHER_OF_TEST']")


@pytest.mark.parametrize("version", ["__version__ = '{}.0'", ""])
@pytest.mark.slow
def test_the_cache_misses_once_a_library_is_upgraded(tmp_path, version):
    library = tmp_path / "site-packages/scale/__init__.py"
    library.parent.mkdir(parents=True)
    env = {**os.environ, "PYTHONPATH": str(library.parent.parent), "NBEXEC_HOME": str(tmp_path / "store")}
    program = (
        "import nbexec\njob = nbexec.Executor(cache=True).submit(lambda: __import__('scale').BY)\n"
        "print(job.result(), job.as_dict()['cache_miss'])"
    )

    def run():
        return subprocess.check_output(
            [sys.executable, "-B", "-c", program], env=env, cwd=tmp_path, text=True
        )

    library.write_text(f"BY = 1\n{version.format(1)}")
    assert run().startswith("1 no earlier job") and run() == "1 None\n"
    library.write_text(f"BY = 2\n{version.format(2)}")
    assert re.match("2 job .* but scale has been installed anew", run())


def test_refresh_runs_anyway_and_later_runs_hit_on_it(kernel):
    code = "value = uuid.uuid4().hex"
    first, (second, why) = cached(kernel, code)[0], cached(kernel, code, "--refresh")
    assert first != second and "--refresh" in why and cached(kernel, code) == (second, None)


def test_a_cell_whose_inputs_are_pending_asks_the_same_proof(kernel):
    found = []
    for text in ("old", "old", "new"):
        (kernel.folder / "data/in.txt").write_text(text)
        kernel.run("%%submit --hold -n first\npath = name")
        kernel.run("%%submit --cache -n cell\nvalue = by_c(path), uuid.uuid4().hex")
        kernel.run("%jobs release first")
        found.append(kernel.value("value"))
    assert found[0] == found[1] and found[2][0] == "new"
    kernel.shows("Not from the cache: .*in.txt has changed")


def test_functions_commands_and_ranks(store_dir):
    ex = nbexec.Executor(cache=True)

    def results():
        jobs = [
            ex.submit(lambda: subprocess.getoutput("cat in*")),
            ex.command(["sh", "-c", "cat in*"]),
            ex.options(ranks=2).submit(lambda: os.environ["RANK"] == "0" or Path("input").read_text()),
        ]
        values = [jobs[0].result(), jobs[1].result().stdout, jobs[2].results()[1]]
        return values, [bool(job.as_dict()["cached_from"]) for job in jobs]

    Path("input").write_text("old")
    assert [results(), results()] == [(["old"] * 3, [False] * 3), (["old"] * 3, [True] * 3)]
    rewrite(Path("input"), "new")
    assert results() == (["new"] * 3, [False] * 3)


def test_the_proof_does_not_drop_the_kernels_locks(store_dir):
    """If it did, the job would take itself for the last user, and remove the log that holds our rows."""
    ours = sqlite3.connect("w.db", isolation_level=None)
    ours.executescript("pragma journal_mode=wal; create table t(a)")

    def count():
        theirs = sqlite3.connect("w.db")
        found = theirs.execute("select count(*) from t").fetchone()[0]
        theirs.close()
        return found

    for rows in range(1, 4):
        ours.execute("insert into t values (1)")
        assert nbexec.Executor(cache=True).submit(count).result() == rows
    ours.close()


def test_a_daemon_of_a_cached_job_can_still_open_files(store_dir):
    line = "until [ -e go ]; do sleep 0.05; done; cat go > done.tmp; mv done.tmp done"
    nbexec.Executor(cache=True).submit(
        lambda: subprocess.Popen(line, shell=True, start_new_session=True).pid
    ).result()
    Path("go.tmp").write_text("on")
    os.replace("go.tmp", "go")
    until(Path("done").exists, "the daemon's file")
    assert Path("done").read_text() == "on"


@pytest.mark.parametrize("options", [{}, {"cache": True}])
def test_the_trace_has_all_that_a_job_used_and_made(store_dir, options):
    def work():
        import colorsys  # noqa: F401

        import numpy  # noqa: F401

        os.environ.get("SETTING")
        Path("python.out").write_text(Path("python.in").read_text() + str(os.path.exists("absent")))
        database = sqlite3.connect("rows.db")
        database.execute("create table t(a)")
        subprocess.run("cat shell.i? > shell.out", shell=True, check=True)
        return os.listdir("data")

    os.mkdir("data")
    for name in ("python.in", "shell.in", "unused"):
        Path(name).write_text("x")
    time.sleep(0.01)  # a file that is as new as the job may have been changed while it ran
    job = nbexec.Executor(**options).submit(work)
    job.result()
    trace = traces.of(job._folder)
    assert {"python.in", "shell.in"} <= trace.read.keys() and "unused" not in trace.read
    assert trace.written.keys() == {"python.out", "shell.out", "rows.db"}
    assert trace.looked_for["absent"] is None and "data" in trace.listed and "SETTING" in trace.variables
    assert trace.modules["numpy"][0] == importlib.metadata.version("numpy")


# Rejoining and resuming


def start(kernel, latch, code, flags=""):
    """Run the cell, and return its card's text once a new job of it has got to the latch."""
    marker = kernel.folder.parent / f"{kernel.folder.name}-read"
    marker.unlink(missing_ok=True)
    cell = f"%%submit {flags}\nvalue = {code}\nos.mkfifo({str(marker)[::-1]!r}[::-1])\n{latch}"
    before, text = job_count(kernel), kernel.run(cell, cell_id="same").text
    if job_count(kernel) == before:
        return text
    until(marker.exists, "the job's read")
    return text.replace("Rejoined", "")  # an earlier card may have been drawn again meanwhile


@pytest.mark.parametrize("reader", READERS)
def test_a_cell_rejoins_its_job_only_while_the_files_that_it_read_are_the_same(kernel, latch, reader):
    start(kernel, latch, READERS[reader])
    (kernel.folder / "notes.md").write_text("unrelated")
    assert "Rejoined" in start(kernel, latch, READERS[reader])
    (kernel.folder / "data/in.txt").write_text("old")
    assert "Rejoined" in start(kernel, latch, READERS[reader])
    rewrite(kernel.folder / "data/in.txt", "new")
    assert re.search("Did not rejoin .*in.txt has changed", start(kernel, latch, READERS[reader]))
    latch.open()
    assert kernel.value("value") == "new" and job_count(kernel) == 2


@pytest.mark.parametrize("command", ["cat $(echo data)/*.txt", "ls data"])
def test_a_job_whose_program_has_listed_a_folder_is_not_rejoined_after_a_file_came(kernel, latch, command):
    lists = f"subprocess.getoutput({command!r})"
    start(kernel, latch, lists)
    (kernel.folder / "notes.md").write_text("unrelated")
    assert "Rejoined" in start(kernel, latch, lists)
    (kernel.folder / "data/new.txt").write_text("new")
    assert re.search("Did not rejoin .*data has other files now", start(kernel, latch, lists))
    latch.open()
    assert "new" in kernel.value("value")


def test_a_job_whose_program_has_overwritten_a_file_is_rejoined(kernel, latch):
    (kernel.folder / "log.txt").write_text("old")
    writes = "subprocess.getoutput('echo new > log.txt')"
    assert ["Rejoined" in start(kernel, latch, writes) for _ in range(2)] == [False, True]


def test_a_job_that_is_at_work_on_a_database_is_rejoined_but_not_one_whose_database_was_mended(kernel, latch):
    with sqlite3.connect(kernel.folder / "a.db") as database:
        database.execute("create table t(a)")
    writes = "sqlite3.connect('a.db', isolation_level=None).execute('insert into t values (1)').rowcount"
    assert ["Rejoined" in start(kernel, latch, writes) for _ in range(2)] == [False, True]
    reads = "sqlite3.connect('a.db').execute('select count(*) from t').fetchone()[0]"
    kernel.run("%jobs cancel " + kernel.value("nbexec.jobs()[-1].id"))
    start(kernel, latch, reads)
    with database:
        database.execute("insert into t values (2)")
    said = start(kernel, latch, reads)
    latch.open()
    assert kernel.value("value") == 2
    assert "Did not rejoin" in said


def test_a_job_that_compiled_code_holds_up_is_not_rejoined_after_a_change(kernel):
    os.mkfifo(kernel.folder / "pipe")
    code = "%%submit\nvalue = by_c(name); Path('../held').touch(); ctypes.PyDLL(None).open(b'pipe', 0)"
    kernel.run(code, cell_id="same")
    until((kernel.folder.parent / "held").exists, "the job's read")
    assert "Rejoined" in kernel.run(code, cell_id="same").text
    rewrite(kernel.folder / "data/in.txt", "new")
    assert "Did not rejoin" in kernel.run(code, cell_id="same").text
    (kernel.folder.parent / "held").unlink()
    writer = os.open(kernel.folder / "pipe", os.O_RDWR)
    assert kernel.value("value") == "new"
    os.close(writer)


@pytest.mark.parametrize("how", ["cell", "resubmit"])
@pytest.mark.parametrize("text", ["old", "new"])
def test_a_job_resumes_from_a_checkpoint_only_if_its_files_are_the_same(kernel, text, how):
    code = (
        "value = nbexec.restore([]) + [by_c(name)]; nbexec.checkpoint(value)\n"
        "if os.environ['NBEXEC_JOB_ID'] == nbexec.jobs()[first].id: os.kill(os.getpid(), 9)"
    )
    kernel.run("first = len(nbexec.jobs())")
    kernel.run(f"%%submit -n work --time 1h\n{code}", cell_id="same")
    assert not kernel.run("%jobs wait", check=False).ok
    rewrite(kernel.folder / "data/in.txt", text)
    if how == "cell":
        kernel.run(f"%%submit -n work --time 2h\n{code}", cell_id="same")
    value = kernel.value("value" if how == "cell" else "nbexec.get_job('work').resubmit().result()['value']")
    assert value == (["old", "old"] if text == "old" else ["new"])
    assert bool(re.search("afresh, not from the checkpoint .*in.txt has changed", kernel.text)) == (
        text == "new"
    )


# Thousands of files


@pytest.fixture
def crowd(kernel):
    (folder := kernel.folder / "crowd").mkdir()
    for number in range(4000):
        (folder / f"{number:040}").write_text("old")
    return folder


EACH_OF_THEM = "(f'crowd/{n:040}' for n in range(4000))"


def test_the_cache_knows_each_of_thousands_of_files(kernel, crowd):
    """`PyDLL` keeps the interpreter's lock during its call, while the job's long trace is on its way."""
    cell = (
        f"%%submit --cache --wait\nvalue = {{open(p).read() for p in {EACH_OF_THEM}}}\n"
        "value.add(os.path.exists('crowd/absent')); until = __import__('time').monotonic() + 0.5\n"
        "while __import__('time').monotonic() < until: ctypes.PyDLL(None).access(b'/sys', 0)"
    )

    def run():
        kernel.run(cell)
        return kernel.value("value, nbexec.jobs()[-1].as_dict()['cached_from'] is not None")

    assert [run(), run()] == [({"old", False}, False), ({"old", False}, True)]
    rewrite(crowd / f"{3999:040}", "new")
    assert run() == ({"old", "new", False}, False)
    (crowd / "absent").touch()
    assert run() == ({"old", "new", True}, False)


def test_a_job_that_has_read_thousands_of_files_is_rejoined_while_all_are_the_same(kernel, crowd, latch):
    code = f"{{os.path.exists(p) and open(p).read() for p in {EACH_OF_THEM}}}"
    start(kernel, latch, code)
    (crowd / "unrelated").touch()
    assert "Rejoined" in start(kernel, latch, code)
    rewrite(crowd / f"{3999:040}", "new")
    assert "3999 has changed" in start(kernel, latch, code)
    latch.open()
    assert kernel.value("value") == {"old", "new"}
