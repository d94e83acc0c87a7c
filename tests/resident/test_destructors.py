"""A copy of an object with a `__del__` is freed as any other is, and only the original cleans up."""

import pytest

pytestmark = pytest.mark.kernel_matrix
ON = "%%submit --on $on"
CLASSES = """\
import gc, tempfile
class Base:
    def __init__(self, name): self.path = os.path.abspath(name); self.load = [name]
    def __del__(self, open=open): open(self.path, "a").close()
class Thing(Base): pass
def alive(): gc.collect(); return sum(type(each).__name__ == "Thing" for each in gc.get_objects())
def cleaned(): return sorted(name for name in os.listdir() if name.startswith("thing"))
"""


def test_the_kernel_frees_the_copies_that_a_result_gives(kernel):
    kernel.run(CLASSES)
    kernel.run("%%submit -n maker\nthing = Thing('thing')")
    kernel.run("thing; job = nbexec.get_job('maker')")
    assert kernel.value("[job.result()['thing'].load for _ in range(5)]") == [["thing"]] * 5
    kernel.run("del job")
    assert kernel.value("alive() <= 2, cleaned(), '__del__' in vars(Thing)") == (True, [], False)
    kernel.run("del thing; gc.collect()")
    assert kernel.value("cleaned()") == ["thing"]


def test_a_resident_frees_the_inputs_that_were_replaced(kernel):
    kernel.run(CLASSES)
    for number in range(5):
        kernel.run(f"thing = Thing('thing{number}')")
        kernel.run(f"{ON}\nseen = thing.load[0], alive()")
        assert kernel.value("seen") == (f"thing{number}", 1)
    kernel.run("import copy; other = copy.copy(thing); other.path += 'x'; del other")
    assert kernel.value("alive(), cleaned()") == (1, ["thing0", "thing1", "thing2", "thing3", "thing4x"])


def test_a_resident_frees_the_outputs_that_the_kernel_has_taken_over(kernel):
    kernel.run(CLASSES + "kept = []")
    for number in range(5):
        kernel.run(f"{ON}\nthing = Thing('thing{number}')")
        kernel.run("kept.append(thing); del thing")
    kernel.run("del kept; gc.collect()")
    kernel.run(f"{ON}\nseen = alive()")
    assert kernel.value("seen, cleaned()") == (0, [f"thing{number}" for number in range(5)])


def test_a_part_that_stays_behind_removes_nothing(kernel):
    kernel.run("""\
import tempfile
class Scratch:
    def __init__(self): self.file = tempfile.NamedTemporaryFile(dir="."); self.path = self.file.name
    def __getstate__(self): return {"path": self.path}
    def __del__(self): pass
""")
    kernel.run("scratch = nbexec.Executor(on=on).submit(Scratch).result()")
    kernel.run(f"{ON}\nimport gc; found = gc.collect()")
    assert kernel.value("found >= 0, os.path.exists(scratch.path)") == (True, True)
