"""`%%submit --each ... --keep-going`."""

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
