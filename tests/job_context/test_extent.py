"""A job is spared the state of the packages that it cannot reach, and of no others."""

import pytest

POINT = "import copy, copyreg, cloudpickle\nclass Point: x = 0\nreduce = lambda point: (int, ('7',))\n"
LOADERS = """
import cloudpickle, csv
from nbexec import get_job
blob, job = cloudpickle.dumps(lambda: csv.excel), nbexec.submit(lambda: csv.excel)
job_id = job.id
csv.excel.delimiter = ";"
"""


def in_cell_and_call(kernel, expression):
    assert not kernel.run(f"%%submit\nseen = {expression}", headless=True).stderr
    return kernel.value(f"seen, nbexec.submit(lambda: {expression}).result()")


def test_a_job_that_uses_only_copyreg_or_cloudpickle_has_the_kernels_picklers(own_kernel):
    own_kernel.run(POINT + "copyreg.pickle(Point, reduce)")
    assert in_cell_and_call(own_kernel, "Point in copyreg.dispatch_table") == (True, True)
    assert in_cell_and_call(own_kernel, "cloudpickle.loads(cloudpickle.dumps(Point())) == 7") == (True, True)


@pytest.mark.parametrize("register", ["copyreg.pickle", "register"])
def test_a_pickler_that_a_job_registers_comes_back(own_kernel, register):
    own_kernel.run(POINT + "register = copyreg.pickle")
    own_kernel.run(f"%%submit\n{register}(Point, reduce)\ndone = True", headless=True)
    assert own_kernel.value("done and copy.copy(Point()) == 7")


def test_what_a_job_loads_has_the_kernels_settings(own_kernel):
    own_kernel.run(LOADERS)
    ways = [
        "cloudpickle.loads(blob)()",
        "job.result()",
        "get_job(job_id).result()",
        "nbexec.get_job(job_id).result()",
    ]
    seen = {way: in_cell_and_call(own_kernel, f"{way}.delimiter") for way in ways}
    assert seen == dict.fromkeys(ways, (";", ";"))


def test_plain_python_stays_plain_whatever_pickling_needs_for_it(own_kernel):
    own_kernel.run("""
class Point:
    x = property(lambda self: 1)
    def moved(self): return self
values = [Point(), Point().moved, type(None), {}.keys()]
first = nbexec.submit(lambda: values)
second = nbexec.submit(len, first)
""")
    own_kernel.run("%%submit --name plain\ncount = len(values)", headless=True)
    assert own_kernel.value("count, second.result()") == (4, 4)
    jobs = "first, second, nbexec.get_job('plain')"
    assert own_kernel.value(f"[job._folder.record.meta.plain for job in ({jobs})]") == [True] * 3
