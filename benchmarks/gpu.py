"""Cells that use a model of 1 GiB on a GPU."""

from __future__ import annotations

import statistics
import time

from benchmarks.notebook import TYPING_S, cells, notebook
from benchmarks.table import Row
from tests.support.rigs import need_gpu

_ROUNDS = 20
_MODEL = """\
model = torch.nn.Sequential(*(torch.nn.Linear({0}, {0}, bias=False, device="cuda") for _ in range(16)))
opt, x = torch.optim.SGD(model.parameters(), 1e-3), torch.ones({0}, device="cuda")"""
_WORK = {
    "a forward pass": "with torch.no_grad():\n    y = model(x).sum().item()",
    "a training step": "opt.zero_grad(); model(x).sum().backward(); opt.step(); y = model(x).sum().item()",
}
_READ = "assert type(y) is float"


def _times(magic: str, width: int, rounds: int) -> list[float]:
    with notebook() as kernel:
        kernel.run("import torch")
        time.sleep(TYPING_S)
        kernel.run(magic + _MODEL.format(width))
        runs = ([cells(kernel, [magic + work, _READ]) for _ in range(rounds + 1)] for work in _WORK.values())
        times = [statistics.median(each[1:]) for each in runs]
        kernel.run("for each in nbexec.residents(): each.cancel()")
    return times


def measure() -> list[Row]:
    need_gpu()
    on_resident = "%%submit --on r --gpus 1\n"
    large, tiny, plain = (
        _times(on_resident, 4096, _ROUNDS),
        _times(on_resident, 4, _ROUNDS),
        _times("", 4096, _ROUNDS),
    )
    fresh = _times("%%submit --gpus 1\n", 4096, 1)
    return [
        Row(
            f"{work} of a 1 GiB model on a resident's GPU, then a cell that reads a number",
            large[at],
            {"a tiny model": tiny[at], "plain": plain[at], "a fresh job": fresh[at]},
        )
        for at, work in enumerate(_WORK)
    ]
