"""One new file is all that a library's arrays need. It is added to a copy of the package."""

import shutil
from pathlib import Path

import pytest

import nbexec
from tests.support.kernel import Kernel

LIBRARY = """\
class Grid:
    def __init__(self, data): self.data = bytearray(data)
    def __reduce__(self): raise TypeError("a Grid cannot be pickled")
    def fill(self, byte): self.data[:] = [byte] * len(self.data)
"""
ADAPTER = """\
from nbexec.serialization.kinds import Adapter, Kind

class Grids(Adapter):
    kind = Kind.DATA
    def children(self, value): return ()
    def reduce(self, value, sink, bases): return type(value), (bytes(value.data),)
    def patch(self, value, change): return "grid", bytes(value.data)
    def apply(self, target, how, content): target.data[:] = content

ADAPTERS = {"Grid": Grids()}
"""


@pytest.mark.slow
def test_its_values_travel_are_claimed_as_data_and_are_updated_in_place(tmp_path):
    site = tmp_path / "site-packages"
    shutil.copytree(Path(nbexec.__file__).parent, site / "nbexec")
    (site / "grids.py").write_text(LIBRARY)
    (site / "nbexec/libraries/grids.py").write_text(ADAPTER)
    with Kernel(tmp_path, env={"PYTHONPATH": str(site)}) as kernel:
        kernel.run("from grids import Grid; grid = Grid(b'12'); held = [grid]")
        assert "Would claim:\n  nothing" in kernel.run("%%submit --dry-run\nprint(grid)").stdout
        kernel.run("%%submit\ngrid.fill(7)")
        assert kernel.value("held[0] is grid, list(grid.data)") == (True, [7, 7])
