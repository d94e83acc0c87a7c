"""`%%submit --each ... --keep-going`."""

import textwrap

from tests.cells.notebooks import job_count
from tests.support.days import Days

LOAD = """%%submit -n load --each name=['a', 'bad', 'c'] --keep-going {}
import os
size = 'half done'
assert name != 'bad' or os.path.exists('mended'), 'corrupt'
size = len(name)
"""
TOTAL = "%%submit {}\ntotal = sum(filter(None, size))"
GAP = "None stands for item 1 (name='bad') of the sweep 'load', which failed: AssertionError: corrupt."
INCOMPLETE = "`size` is incomplete: item 1 (name='bad') of its sweep failed, so None stands there."


def test_what_follows_goes_on_and_is_told_until_the_gap_is_filled(kernel, latch):
    kernel.run("import nbexec; size = 'older'")
    kernel.run(LOAD.format("") + str(latch))
    kernel.run(TOTAL.format("-n total"))
    latch.open()
    assert kernel.run("assert total == 2").stderr.count(GAP) == 1
    assert GAP in kernel.value("nbexec.get_job('total').stderr")
    assert kernel.run("assert size == [1, None, 1]").stderr == f"nbexec: {INCOMPLETE}\n"
    assert INCOMPLETE in kernel.run(TOTAL.format("--wait")).stderr
    assert not kernel.run("%jobs wait load\n%jobs wait").stderr

    said = kernel.run("open('mended', 'w').close(); nbexec.get_group('load').retry_failed()").stderr
    said += kernel.run("assert size == [1, 3, 1] and total == 2").stderr
    assert "Run those cells again" in said and "incomplete" not in said

    assert "--each" in kernel.run(TOTAL.format("--keep-going"), check=False).error
    kernel.run("%%submit --each n=range(2) --keep-going --wait\nimport os\nos._exit(1)\nsize = n")
    assert "items 0 (n=0), 1 (n=1)" in kernel.run("assert size == [None, None]").stderr


def test_a_gap_is_never_reused(own_kernel, tmp_path):
    days = Days(own_kernel, [LOAD.format("--cache"), TOTAL.format("--cache"), "assert total == 2"])
    days.run_all()
    days.restart()
    days.resume()
    assert INCOMPLETE in own_kernel.run("assert size == [1, None, 1]").stderr
    (tmp_path / "mended").touch()
    days.cells[-1] = "assert (size, total) == ([1, 3, 1], 5)"
    assert days.run_all().keys() == {0, 1} and job_count(own_kernel) == 8
    own_kernel.run("import nbexec")
    hits = own_kernel.value("[bool(job.as_dict()['cached_from']) for job in nbexec.get_group('load')]")
    assert hits == [True, False, True]


def test_a_job_that_got_a_gap_is_not_rejoined_once_that_is_filled(own_kernel, tmp_path, latch):
    held = f"{LOAD.format('')}if name == 'bad':\n" + textwrap.indent(str(latch), "    ")
    days = Days(own_kernel, ["import nbexec", held, TOTAL.format("-n total")])
    days.run_all()
    own_kernel.run("%jobs wait total")
    (tmp_path / "mended").touch()
    own_kernel.run("nbexec.get_group('load').retry_failed()")
    days.restart()
    days.resume()
    started = days.run_all()
    latch.open()
    assert own_kernel.value("size, total") == ([1, 3, 1], 5)
    assert started.keys() == {2} and "have been tried again" in started[2]


def test_a_resident_reads_and_makes_lists_with_gaps(kernel, latch):
    kernel.run(LOAD.format("") + str(latch))
    kernel.run("%%submit --on kept --each n=range(2) --keep-going\nshare = 1; share = size[n] / 2")
    kernel.run("%%submit --on kept\nboth = size + share")
    latch.open()
    assert kernel.value("both") == [1, None, 1, 0.5, None]
    kernel.run("%jobs cancel kept")
