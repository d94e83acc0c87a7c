"""Generated notebooks are restarted at random points, resumed and edited, and end as a plain run does.

NBEXEC_TEST_SEEDS=0:200 runs more of them.
"""

import os
import random

import pytest

from tests.cells import generator
from tests.cells.test_generated import modules, plain  # noqa: F401
from tests.support.days import Days

SEEDS = range(*map(int, os.environ.get("NBEXEC_TEST_SEEDS", "0:3").split(":")))
IN_PARTS = "from nbexec.cells import measuring; measuring.LARGE = {}; del measuring\n"
MAKERS = "get_ipython().magics_manager.registry['JobMagics']._session.table.makers"


def notebook(rng, cells, share):
    # IPython reads a cell of one line that starts with `quit` as a call.
    marked = ["%%submit\n" * (rng.random() < share) + f"{cell}\npass" for cell in cells[1:]]
    return [IN_PARTS.format(rng.choice([0, 300, 1 << 26])) + cells[0], *marked]


def check_resumed_values(days, cells, rng):
    """What `%jobs resume` gives is as after a plain run, unless it says that it may not be."""
    kernel = days.kernel
    kernel.run("%jobs wait")
    spelt = [name[::-1] for name in (*generator.NAMES, "n")]  # so that asking loads none of them
    names = kernel.value(f"[each[::-1] for each in {spelt} if {MAKERS}.of(each[::-1])]")
    uses = [kernel.run(f"[{name}];", check=False) for name in rng.sample(names, len(names))]
    if any("cells from the top" in each.text for each in uses):
        return
    kernel.run("import collections\nNode = Slots = Box = None\n" + generator.PICTURE)
    for name in names:  # the objects of plain cells come as copies, so only each variable's own are compared
        alone = plain(cells, f"Node = Slots = Box = None; shown = picture({[name]})")
        assert kernel.value(f"picture({[name]})") == alone, f"{days}\n{name}"


@pytest.mark.parametrize("seed", SEEDS)
def test_restarts_resumes_and_edits(own_kernel, seed):
    rng = random.Random(seed)
    cells, share = generator.generate(rng), [1, 0.6][seed % 2]
    days = Days(own_kernel, notebook(rng, cells, share), has_ids=rng.random() < 0.7)
    days.run_all(rng.randint(2, len(cells)))
    days.restart()
    if rng.random() < 0.5:
        days.resume()
    # Some are resumed while a job and its followers are unfinished.
    held = rng.randrange(1, len(cells)) if seed % 4 == 2 else None
    if held:
        days.cells[held] = days.cells[held].replace("%%submit", "%%submit --hold -n held") + "\n0"
    days.run_all()
    if is_seen := not held and rng.random() < 0.7:
        own_kernel.run("%jobs wait")
    days.restart(kill=not is_seen)
    days.resume()
    if held:
        own_kernel.run("%jobs release held")
        days.cells[held] = days.cells[held].replace(" --hold", "")
    if share == 1:
        check_resumed_values(days, cells, rng)
    edited = rng.randrange(1, len(cells))
    for edit in ("\n# a remark", "\nn += 3"):
        cells[edited] += edit
        days.cells[edited] += edit
        started = days.run_all() if days.has_ids or "#" not in edit else {}
        assert all(at >= edited for at in started) and not ("#" in edit and started), str(days)
    own_kernel.run("%jobs wait")
    own_kernel.run(", ".join(name for name in plain(cells)) + ", 0;")
    own_kernel.run(generator.PICTURE)
    assert own_kernel.value(generator.SHOW) == plain(cells), str(days)
