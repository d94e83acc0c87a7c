"""Jobs and cached results outlive the kernel."""

import pytest

from tests.cells.notebooks import job_count

SETUP = """\
import dataclasses, enum
Split = enum.Enum("Split", "TRAIN TEST")
@dataclasses.dataclass
class Run:
    split: Split
    def size(self): return inner(len(words))
def inner(v): return v * 2
words = {"alpha", "beta", "gamma"}
runs = [Run(Split.TRAIN)]; first = runs[0]
"""
CHECK = "[type(r) is Run for r in runs], runs[0] is first, first.split is Split.TEST, new is runs[1], size"
EXPECTED = ([True, True], True, True, True, 6)
WORK = "print('wor' + 'king', file=open('ran', 'a')); print('wor' + 'king')\n"
WORK += "first.split = Split.TEST; new = Run(Split.TEST); runs.append(new); size = new.size()"


def ran(kernel):
    return (kernel.folder / "ran").read_text().count("working")


def restart(kernel, seed, **options):
    kernel._env["PYTHONHASHSEED"] = seed
    kernel.restart(load=False, **options)
    return kernel.run("%load_ext nbexec").stdout


@pytest.mark.kernel_matrix
def test_restart_and_run_all_rejoins_a_chain(own_kernel, latch):
    kernel = own_kernel
    cells = [SETUP, f"%%submit -n work\n{latch}\n{WORK}", "%%submit\nlast = runs[-1]"]
    cells.append(f"%%submit --each k=[1, 2]\n{latch}\nv = Run(k)")
    for cell in cells:
        kernel.run(cell)
    said = restart(kernel, "5", kill=True)
    assert said.count("\n") == 1 and "3 unfinished" in said and "'work'" in said
    assert ["Rejoined" in kernel.run(cell).text for cell in cells] == [False, True, True, True]
    latch.open()
    assert kernel.value(CHECK) == EXPECTED
    assert kernel.value("last is new, v == [Run(1), Run(2)]") == (True, True)
    assert job_count(kernel) == 4 and ran(kernel) == 1
    assert restart(kernel, "6") == "nbexec: `%jobs resume` brings back what this notebook's jobs have made.\n"


def test_jobs_that_ended_meanwhile_are_rejoined_or_attached(own_kernel, latch):
    kernel = own_kernel
    cells = [SETUP, f"%%submit -n work\n{latch}\n{WORK}", "%%submit -n last\nlast = runs[-1]"]
    for cell in cells:
        kernel.run(cell)
    restart(kernel, "5")
    latch.open()
    kernel.run("import nbexec; nbexec.get_job('last').wait()")
    assert ["Rejoined" in kernel.run(cell).text for cell in cells] == [False, True, True]
    assert kernel.value(CHECK) == EXPECTED and kernel.value("last is new")

    kernel.reset()
    kernel.run("%jobs attach last")
    assert kernel.value("last.size()") == 6  # with no cell run again: its class and globals came along

    restart(kernel, "6")
    kernel.run(SETUP)
    kernel.run("%jobs attach work")
    assert kernel.value(CHECK) == EXPECTED
    kernel.shows("working")
    assert kernel.value("sorted(__import__('nbexec').get_job('work').result())") == [
        "_os",
        "_time",
        "first",
        "new",
        "runs",
        "size",
    ]
    kernel.run(SETUP.replace("len(words)", "0"))
    assert "`Run` has changed" in kernel.run("%jobs attach work").stderr
    assert ran(kernel) == 1


def test_a_later_job_can_follow_an_attached_one(own_kernel, latch):
    kernel = own_kernel
    kernel.run(SETUP)
    kernel.run(f"%%submit -n early\n{latch}\n{WORK}")
    restart(kernel, "5")
    kernel.run("%jobs attach early")
    kernel.run("%%submit\nruns.append(new); n = len(runs)")
    kernel.run("%reload_ext nbexec")
    latch.open()
    assert kernel.value("n, runs[2] is runs[1] is new, runs[0] is first") == (3, True, True)


def test_the_cache_holds_across_kernels_and_misses_when_code_changes(own_kernel):
    kernel = own_kernel
    for seed, setup, runs in [("", SETUP, 1), ("7", SETUP, 1), ("", SETUP.replace("v * 2", "v + v"), 2)]:
        if seed:
            restart(kernel, seed)
        kernel.run(setup)
        kernel.run(f"%%submit --cache\n{WORK}")
        assert kernel.value(CHECK) == EXPECTED and ran(kernel) == runs
        kernel.shows("working")


@pytest.mark.parametrize("pending", [(True, False), (False, True), (True, True)])
def test_the_cache_goes_by_content_when_inputs_are_pending(kernel, pending):
    for held in pending:
        setup = f"{SETUP}\nwords = {{'a', 'b', {str(kernel.folder)!r}}}"
        kernel.run(f"%%submit -n setup --hold\n{setup}" if held else setup)
        kernel.run(f"%%submit --cache -n work\n{WORK}")
        kernel.run("%jobs release setup" if held else "")
        assert kernel.value(CHECK) == EXPECTED and ran(kernel) == 1
        assert kernel.run("%jobs logs work").stdout == "working\n"


def test_a_cached_sweep_runs_only_its_new_items(kernel):
    kernel.run(f"shared = [{str(kernel.folder)!r}]")
    for items in ([1, 2], [2, 3, 1]):
        kernel.run(
            f"%%submit --cache --each k={items}\nprint('working', file=open('ran', 'a')); v = k, shared"
        )
        assert kernel.value("[k for k, same in v if same is shared]") == items
    assert ran(kernel) == 3


def test_a_job_is_rejoined_after_the_cell_before_it_has_run_again(own_kernel, latch):
    kernel = own_kernel
    cells = [f"%%submit --refresh\n{SETUP}", f"%%submit\n{latch}\n{WORK}"]
    for cell in (*cells, "words"):
        kernel.run(cell)
    restart(kernel, "5")
    assert ["Rejoined" in kernel.run(cell).text for cell in cells] == [False, True]
    latch.open()
    assert kernel.value(CHECK) == EXPECTED and ran(kernel) == 1
