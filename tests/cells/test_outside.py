"""Cells wait for each other over files, generators and settings only where they must, and a miss is told."""

import re

import pytest

from tests.cells.notebooks import job_count, waits


def overlap(kernel, latch, first, second):
    """Tell whether the second cell's job starts although the first has not ended."""
    kernel.run(f"%%submit -n first\n{latch}\n{first}")
    kernel.run(f"%%submit -n second\n{second}")
    after = kernel.value("__import__('nbexec').get_job('second')._folder.record.after")
    latch.open()
    assert not kernel.run("%jobs wait").stderr
    return not after


FILES = "import json, os, pathlib; json.dump(1, open('in.json', 'w')); runs = pathlib.Path('runs')"
FITS = """\
import numpy as np
from sklearn.ensemble import RandomForestRegressor as Forest
from sklearn.model_selection import KFold, cross_val_score
np.random.seed(0); X = np.arange(20.).reshape(10, 2); own, other = Forest(2, random_state=0), Forest(2)"""


@pytest.mark.parametrize(
    ("setup", "first", "second", "expected"),
    [
        (FILES, "a = json.load(open('in.json'))", "b = json.load(open('in.json'))", True),
        (FILES, "json.dump(2, open('in.json', 'w'))", "b = json.load(open('in.json'))", False),
        (FILES, "a = json.load(open('in.json'))", "os.remove('in.json')", False),
        (
            FILES,
            "runs.mkdir(exist_ok=True); (runs / 'a').write_text('')",
            "os.makedirs(runs, exist_ok=True); open(f'{runs}/b', 'w').close()",
            True,
        ),
        (FILES, "open('out', 'w').close()", "b = 'a.b'.split('.'); print('out')", True),
        ("results = {}", "results['a'] = 1", "results['b'] = 2", True),
        ("results = {}; key = 'b'", "results['a'] = 1", "results[f'{key}2'] = 2", True),
        ("results = {}", "results['a'] = 1", "results['b'] = results['a']", False),
        ("results = {}", "results['a'] = 1", "results['b'] = len(results)", False),
        ("results = same = {}", "results['a'] = 1", "results['b'] = len(same)", False),
        (FITS, "own.fit(X, X[:, 0])", "b = Forest(2, random_state=1).fit(X, X[:, 0])", True),
        (FITS, "other.fit(X, X[:, 0])", "b = cross_val_score(own, X, X[:, 0], cv=KFold(2))", True),
        (FITS, "other.fit(X, X[:, 0])", "b = Forest(2).fit(X, X[:, 0])", False),
        (FITS, "np.random.seed(1); a = np.random.rand()", "np.random.seed(2); b = np.random.rand()", True),
        (FITS, "a = np.random.rand()", "b = np.random.default_rng(0).random()", True),
        ("import os", "os.environ['A'] = '1'", "os.environ['A'] = '2'; b = os.environ['A']", True),
        ("import os", "os.environ['A'] = '1'", "b = os.getenv('A')", False),
    ],
)
def test_who_overlaps(kernel, latch, setup, first, second, expected):
    kernel.run(setup)
    assert overlap(kernel, latch, first, second) is expected


def test_unseeded_cells_overlap_with_numbers_of_their_own(own_kernel, latch):
    own_kernel.run("import random, numpy as np\ndef draw(): return random.random(), np.random.rand()")
    assert overlap(own_kernel, latch, "a = draw()", "b = draw()")
    assert own_kernel.value("len({*a, *b, *draw()})") == 6


def test_a_draw_that_no_text_shows_is_noted_once(kernel, latch):
    kernel.run("import random; random.seed(0)")
    kernel.run(f"%%submit\n{latch}\na = [getattr(random, name)() for name in ['random']]")
    assert not waits(kernel, "b = random.random()")
    latch.open()
    (said,) = kernel.run("a").stderr.splitlines()
    assert "random numbers" in said and "--wait" in said


@pytest.mark.parametrize("reader", ["open('best.txt').read()", "open('TXT.TSEB'.lower()[::-1]).read()"])
@pytest.mark.parametrize(
    "writer", ["open(name, 'w').write('new')", "os.replace(os.path.join('spare'), name)"]
)
def test_a_file_that_was_used_too_early_is_named(kernel, latch, reader, writer):
    kernel.run("import os; open('best.txt', 'w').close(); open('spare', 'w').close()")
    kernel.run(f"%%submit -n writer\n{latch}\nname = 'BEST.TXT'.lower(); {writer}")
    assert not waits(kernel, f"text = {reader}")
    latch.open()
    assert re.search(r"`best.txt` was written by job 'writer'.*`text = open", kernel.run("name").stderr)


def test_what_compiled_code_or_a_child_writes_shows_in_the_files_time(kernel, latch):
    kernel.run("import subprocess; open('best.txt', 'w').close()")
    kernel.run(f"%%submit\n{latch}\ndone = subprocess.run(['sed', '-i', 's/a/b/', 'best.txt'])")
    assert not waits(kernel, "text = open('best.txt').read()")
    latch.open()
    assert "`best.txt` was written by" in kernel.run("done").stderr


def test_a_missing_file_names_the_pending_jobs(kernel, latch):
    kernel.run(f"%%submit -n slow\n{latch}\nopen('LATE'.lower(), 'w').close()")
    assert "job 'slow'" in kernel.run("open('late')", check=False).stderr
    kernel.run("%%submit\ntext = open('late').read()")
    assert "job 'slow'" in kernel.run("text", check=False).stderr


def test_a_setting_that_was_used_too_early_is_named(kernel, latch):
    kernel.run("import os")
    kernel.run(f"%%submit\n{latch}\ndone = getattr(os, 'environ').update(STAGE_OF_TEST='2')")
    assert not waits(kernel, "stage = os.environ.get('STAGE_OF_TEST')")
    latch.open()
    assert "os.environ['STAGE_OF_TEST'] was changed by" in kernel.run("done").stderr
    assert kernel.value("os.environ.pop('STAGE_OF_TEST')") == "2"


def test_the_cache_sees_the_files_that_a_job_read(kernel):
    kernel.run("import nbexec")
    for text, is_cached in (("one", False), (None, True), ("three", False)):
        if text:
            (kernel.folder / "in.txt").write_text(text)
        kernel.run("%%submit --cache -n cell\nseen = open('in.txt').read()", headless=True)
        kernel.run("job = nbexec.Executor(cache=True).submit(lambda: open('IN.TXT'.lower()).read())")
        assert kernel.value("seen, job.result()") == (text or "one",) * 2
        assert (
            kernel.value("[bool(j.as_dict()['cached_from']) for j in (job, nbexec.get_job('cell'))]")
            == [is_cached] * 2
        )


def test_a_cached_cell_brings_its_generator_and_its_settings(kernel):
    kernel.run("import os, random")
    for _ in range(2):
        kernel.run("random.seed(1); os.environ.pop('FROM_JOB', 0)")
        kernel.run(
            "%%submit --cache\nos.environ['FROM_JOB'] = '1'; a = random.random(); open('ran', 'a').write('x')"
        )
        assert kernel.value("a, random.random(), os.environ.pop('FROM_JOB')") == (
            0.13436424411240122,
            0.8474337369372327,
            "1",
        )
    assert (kernel.folder / "ran").read_text() == "x" and job_count(kernel) == 2


def test_a_job_that_meets_the_kernels_lock_is_told(kernel):
    kernel.run("import sqlite3; con = sqlite3.connect('a.db'); con.execute('begin exclusive')")
    kernel.run(
        "%%submit\nrows = sqlite3.connect('a.db', timeout=0).execute('pragma schema_version').fetchall()"
    )
    said = kernel.run("rows", check=False).error  # it also names what earlier tests have left locked
    assert re.search(r"kernel has .*/a.db.* open, and holds its lock", said)
