"""A resident that is released while its variables do not fit on the disk."""

import contextlib

import pytest

from tests.resident.test_life import LOOP, began, cli
from tests.resident.test_values import BIG, ON
from tests.support import disks
from tests.support.kernel import Kernel

STAYS = "cannot save its variables"


@pytest.fixture
def disk(tmp_path):
    with disks.mounted(tmp_path / "store", 48) as folder:
        yield folder


@pytest.fixture
def kernel(tmp_path, disk, prelude):
    with Kernel(tmp_path, env={"NBEXEC_HOME": str(disk), "XDG_CONFIG_HOME": str(tmp_path)}) as kernel:
        kernel.run(f"{prelude}\nmine = {BIG}")
        yield kernel
        kernel.reset()


@pytest.mark.parametrize("value", ["np.ones(8 << 20)", "[float(n) for n in range(3 << 20)]"])
def test_it_stays_and_says_why_until_they_fit(kernel, value):
    kernel.run(f"{ON} --wait\nlarge = {value}; big = {BIG}; mine += 1; left = (n for n in (7, 8))")
    kernel.click(next(key for key, state in kernel.widgets.items() if state.get("description") == "Release"))
    kernel.shows(STAYS)
    for cell in ("%jobs cancel $on", "resident().cancel()"):
        assert STAYS in kernel.run(cell, check=False).error
    assert kernel.value("float(mine[1])") == 2
    kernel.run(f"{ON}\nseen = float(large[1]), next(left); del large")
    assert kernel.value("seen, len(nbexec.residents())") == ((1, 7), 1)
    assert "It saved `big`" in kernel.run("%jobs cancel $on").stdout
    assert kernel.value("float(big[1])") == 1


def test_it_stays_when_not_one_block_is_free(kernel, disk):
    kernel.run(f"{ON} --wait\nbig = {BIG}; mine += 1")
    with disks.full(disk):
        assert STAYS in kernel.run("%jobs cancel $on", check=False).error
    assert kernel.value("float(big[1]), float(mine[1]), str(resident().state)") == (1, 2, "running")


def test_it_keeps_the_work_of_the_cell_that_the_release_interrupted(kernel):
    kernel.run(f"{ON}\nlarge = np.ones(8 << 20)\n{LOOP}")
    began(kernel)
    kernel.run(f"{ON}\nmine += 1")
    assert STAYS in kernel.run("%jobs cancel $on", check=False).error
    for name in ("mine", "large.shape"):  # each of the two cancels halts one cell
        assert "was cancelled" in kernel.run(f"{ON}\n{name}", check=False).error
    kernel.run(f"{ON} --wait\ntime.sleep(1); seen = float(large[1]), float(mine[1]); del large")
    assert kernel.value("seen") == (1, 1)


@pytest.mark.parametrize("way", ["method", "command line", "no free block"])
def test_force_ends_it_all_the_same(kernel, disk, way):
    kernel.run(f"{ON} --wait\nlarge = np.ones(8 << 20)")
    assert "it is a resident" in kernel.run("%jobs stop $on", check=False).error
    if way == "command line":
        cli(kernel, "cancel", "--force", kernel.value("on"))
    else:
        with disks.full(disk) if way == "no free block" else contextlib.nullcontext():
            assert "force" in kernel.run("resident().cancel()", check=False).error
            assert kernel.value("resident().cancel(force=True)")
    assert kernel.value("str(resident().wait())") == "cancelled"
    assert "`large` was lost" in kernel.run("large", check=False).error


def test_a_running_cell_is_interrupted_when_not_one_block_is_free(kernel, disk):
    kernel.run(f"{ON} --wait\nbig = {BIG}")
    kernel.run(f"{ON}\n{LOOP}")
    began(kernel)
    with disks.full(disk):
        assert STAYS in kernel.run("%jobs cancel $on", check=False).error
    assert kernel.value("float(big[1])") == 1
