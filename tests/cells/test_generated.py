"""Generated notebooks end with the same values and `is` relations, whichever cells are submitted.

NBEXEC_TEST_SEEDS=0:100000 runs more of those that need no kernel.
"""

import os
import random
import sys

import pytest

from nbexec.cells import measuring
from nbexec.cells.kernel import planning
from nbexec.states import Cause
from nbexec.store import Store
from tests.cells import generator, notebooks
from tests.support.one_process import Notebook, execute, new_namespace

FIRST, STOP = map(int, os.environ.get("NBEXEC_TEST_SEEDS", "0:250").split(":"))
AT_ONCE = 100


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    generator.write_modules(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in generator.MODULES:
        sys.modules.pop(name, None)


def picture(namespace):
    exec(generator.PICTURE, namespace)
    return eval(generator.SHOW, namespace)


def plain(cells, show=None):
    namespace = new_namespace()
    for cell in cells:
        execute(cell, namespace)
    if show:
        exec(generator.PICTURE + show, namespace)
        return namespace["shown"]
    return picture(namespace)


def check_in_one_process(store, seed, homes=()):
    rng, notebook, jobs = random.Random(seed), Notebook(store), {}
    cells, story = generator.generate(rng, failures=True), [f"seed {seed}"]
    for number, cell in enumerate(cells):
        if rng.random() < 0.6 and number:
            on = rng.choice(homes) if homes else None
            story.append(f"%%submit {f'--on {on}' if on else ''} # {number}\n{cell}")
            jobs[notebook.submit(cell, on)] = number
        else:
            story.append(cell)
            notebook.run(cell)
        while notebook.table.pending and rng.random() < 0.2:
            story.append(f"# merge {jobs.get(job := rng.choice(notebook.table.pending), 'a fetch')}")
            notebook.merge(job)
    while notebook.table.pending:
        story.append(f"# merge {jobs.get(job := rng.choice(notebook.table.pending), 'a fetch')}")
        notebook.merge(job)
    # A job that waited for one that failed never ran, and the user is told so.
    cancelled = [number for job, number in jobs.items() if notebook.end(job).cause is Cause.UPSTREAM]
    expected = plain(cell for number, cell in enumerate(cells) if number not in cancelled)
    notebook.run("".join(f"{name}\n" for name in [*notebook.table.remote(), *notebook.namespace]))
    got = picture(notebook.namespace)
    differing = {name: (got.get(name), expected.get(name)) for name in got | expected}
    story.append(str({name: pair for name, pair in differing.items() if pair[0] != pair[1]}))
    assert got == expected and not notebook.warnings, "\n---\n".join([*story, *notebook.warnings])


@pytest.mark.parametrize("first", range(FIRST, STOP, AT_ONCE))
def test_in_one_process(tmp_path, first):
    for seed in range(first, first + AT_ONCE):
        check_in_one_process(Store(tmp_path / "store"), seed)


@pytest.mark.parametrize("first", range(FIRST, STOP, AT_ONCE))
def test_with_parts_in_one_process(tmp_path, monkeypatch, first):
    """The limit varies, so that all values stay in the store, or some. Behind `host`, so do all changes."""
    for seed in range(first, first + AT_ONCE):
        monkeypatch.setattr(measuring, "LARGE", limit := [0, 150, 400][seed % 3])
        monkeypatch.setattr(planning, "LARGE_FOR_HOST", limit)
        monkeypatch.setattr(planning.Plan, "host", "far" if seed % 2 else None)
        check_in_one_process(Store(tmp_path / "store"), seed)


@pytest.mark.parametrize("first", range(FIRST, FIRST + (STOP - FIRST) // 2, AT_ONCE))
def test_with_residents_in_one_process(tmp_path, monkeypatch, first):
    """The limit for a small value varies, so that all values stay there, or some, or none."""
    for seed in range(first, first + AT_ONCE):
        monkeypatch.setattr(measuring, "SMALL", [0, 150, 400, 1 << 20][seed % 4])
        check_in_one_process(
            Store(tmp_path / "store"), seed, [["a"], ["a", "a", None], ["a", "b", None]][seed % 3]
        )


@pytest.mark.parametrize("seed", range(30))
def test_in_a_kernel(kernel, seed):
    rng = random.Random(seed)
    cells = generator.generate(rng)
    # IPython reads a cell of one line that starts with `quit` as a call.
    marked = [f"%%submit\n{cell}" if rng.random() < 0.6 else f"{cell}\npass" for cell in cells]
    if seed >= 20:
        marked = notebooks.on_residents(marked, rng)
    print("\n---\n".join(marked))
    notebooks.run(kernel, [*marked, "%jobs wait", generator.PICTURE], "pending", rng)
    assert kernel.value(generator.SHOW) == plain(cells)
