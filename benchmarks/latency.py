"""How long trivial work takes."""

from __future__ import annotations

from benchmarks.notebook import cells, notebook, using
from benchmarks.table import Row

_SUBMITTED = ["%%submit\ny = x + 1", "assert y == 2"]
PARALLEL = [
    "engine.push({'x': x}, block=True);",
    "%%px --targets 0\ny = x + 1",
    "y = engine.pull('y', block=True); assert y == 2",
]
_MAP = "median(lambda: many(inc, range(10_000)) == list(range(1, 10_001)), 3)"
_SWEEP = 500
_SPIN = "{0} = 0\nfor {0}_step in range(25_000_000): {0} += {0}_step"


def measure() -> list[Row]:
    call, mapped = {}, {}
    with notebook() as kernel:
        kernel.run("x = 1")
        first, cell = cells(kernel, _SUBMITTED), cells(kernel, _SUBMITTED, 60)
        for tool in ("nbexec", "loky", "Dask", "ipyparallel", "submitit"):
            with using(kernel, tool):
                call[tool] = kernel.value(
                    f"median(lambda: call(inc, 1) == 2, {3 if tool == 'submitit' else 80})"
                )
                if tool in ("nbexec", "loky", "ipyparallel"):
                    mapped[tool] = kernel.value(_MAP)
                if tool == "nbexec":
                    sweep = kernel.value(f"timed(lambda: ex.sweep(inc, range({_SWEEP})).results())") / _SWEEP
                if tool == "ipyparallel":
                    parallel = cells(kernel, PARALLEL, 60)
        spins = [_SPIN.format(name) for name in "ab"]
        in_place = cells(kernel, [*spins, "assert a == b"])
        side_by_side = cells(kernel, [*(f"%%submit\n{spin}" for spin in spins), "assert a == b"])
    return [
        Row(
            "`%%submit` of `y = x + 1` with its card, then a cell that reads `y`",
            cell,
            {"ipyparallel": parallel},
            0.8,
        ),
        Row("the same, as the first job of a fresh kernel", first, {"later ones": cell}, 1.0),
        Row("a trivial function call", call.pop("nbexec"), call, 0.75, against=("Dask", "ipyparallel")),
        Row("`map` of 10,000 trivial items", mapped.pop("nbexec"), mapped, 0.2, against=("loky",)),
        Row("a sweep of trivial jobs, per job", sweep, target=10.0),
        Row("two CPU-bound cells", side_by_side, {"in the kernel": in_place}, round(1 / 1.8, 3)),
    ]
