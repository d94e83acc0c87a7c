"""A notebook goes on and is resumed behind `host` too, and its large values stay there."""

import pytest

from tests.cells.conftest import latch  # noqa: F401
from tests.support.days import Days

pytestmark = pytest.mark.ssh
FAR = "%%submit --host cluster"


def test_a_notebook_goes_on_and_is_resumed_with_no_download(laptop, wire):
    (laptop.folder / "n.txt").write_text("23")
    days = Days(
        laptop,
        [
            "import numpy as np",
            f"{FAR}\nbig = np.arange(1 << int(open('n.txt').read()), dtype=float)\nsize = big.size",
            "print(size)",
            f"{FAR} --hold -n long\ntotal = float(big[-1])",
        ],
    )
    days.run_all()
    before = wire.moved
    days.restart()
    assert days.run_all() == {}, str(days)
    laptop.run("%jobs release long")
    assert laptop.value("total") == (1 << 23) - 1
    days.restart()
    days.resume()
    laptop.run(f"{FAR}\nsecond = float(big[1]) + size")
    assert laptop.value("second, total") == ((1 << 23) + 1, (1 << 23) - 1)
    assert days.run_all() == {}, str(days)
    assert wire.moved - before < 2_000_000
    (laptop.folder / "n.txt").write_text("2")
    days.cells[3] = days.cells[3].replace(" --hold", "")
    started = days.run_all()
    assert "n.txt has changed" in started[1] and laptop.value("total") == 3, str(days)
