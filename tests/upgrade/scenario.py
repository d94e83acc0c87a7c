"""A notebook that leaves every kind of job in a store, and the checks that their values must pass.

`store-4b74432.tar.xz` is the store that it left under that commit, with Python 3.11, NumPy 2.4, pandas 3.1
and PyTorch 2.13. Never write that archive again: users have stores like it. For a later release, run
`python -m tests.upgrade.scenario FOLDER` and pack `FOLDER/.nbexec/{jobs,blobs,index}` as a new archive.
"""

import sys
from pathlib import Path

from tests.support.kernel import Kernel

DEFINITIONS = """\
import collections, dataclasses, enum, functools, os, signal, typing, weakref
import numpy as np, pandas as pd, nbexec
from nbexec import checkpoint, restore

@dataclasses.dataclass
class Run:
    loss: float
class Phase(enum.Enum):
    FIT = 1
class Row(typing.TypedDict):
    a: int
class Table(dict): pass
class Refusal(Exception):
    def __init__(self, code): super().__init__(f"refused with {code}")
class Unit(np.ndarray): pass
@functools.cache
def double(n): return 2 * n
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step
def resumable():
    if (state := restore()) is not None: return state["run"].loss, state["array"].tolist()
    checkpoint({"run": Run(0.25), "array": np.arange(3)})
    os.kill(os.getpid(), signal.SIGKILL)
"""
MODULE = """open("settings.py", "w").write("LR = 0.1\\nCFG = {'layers': [1]}\\n")"""
DATA = (
    MODULE
    + """
import settings
settings.LR = 0.5
settings.CFG["layers"].append(2)
history, run, step, table, queue = [0], Run(1.0), counter(), Table(a=1), collections.deque([1])
grid, frame, rng = np.zeros((2, 3)), pd.DataFrame({"x": [1, 2], "s": ["a", "b"]}), np.random.default_rng(0)
"""
)
CELLS = {
    "changes --hold": """\
history.append(run); run.loss = 0.5; step(); table["b"] = 2; queue.append(2); grid[0] = 1; rng.random()
frame.loc[0, "x"] = 9
row, large, seen = grid[1], np.arange(140_000) % 3, (settings.LR, settings.CFG)
words, mixed = np.array(["a", np.nan], object), np.array([[1], None], object)
unit, masked = np.ones(2).view(Unit), np.ma.array([1, 2], mask=[0, 1], hard_mask=True)
unit.name = "m"
mapped = np.memmap("mapped.bin", "u1", "w+", shape=2)
things = Phase.FIT, Row, double, Refusal(3), weakref.ref(set()), get_ipython(), np.random.mtrand._rand
print("trained")
""",
    "failed": "before = double(2)\nraise Refusal(7)",
    "swept --each k=[1,2]": "twice = double(k)",
    "held --hold": "total = [run.loss, int(grid.sum()), settings.LR]",
    "dependent": "total.append(len(history)); final = total",
}
TORCH_DATA = """\
import torch
net = torch.nn.Linear(1, 1, bias=False); torch.nn.init.ones_(net.weight)
opt = torch.optim.SGD(net.parameters(), 0.5)
"""
TORCH_CELL = "loss = net(torch.ones(1)).sum(); loss.backward(); opt.step()"
FUNCTIONS = """\
def named(name, **options): return nbexec.Executor(name=name, **options)
value = named("value", cache=True).submit(lambda a, f: (a * 2, f.x.sum()), np.arange(3), frame)
jobs = [
    value,
    named("error").submit(lambda: (_ for _ in ()).throw(Refusal(4))),
    named("crash").submit(resumable),
    named("command").command(["echo", "hello"]),
    named("handle").submit(lambda: nbexec.get_job("value")),
    *named("grid").sweep(double, range(2)),
]
[job.wait() for job in jobs]
cell = nbexec.get_job("changes")
named("held call", hold=True).submit(lambda pair, outputs: (pair[1], outputs["seen"][0]), value, cell)
named("held batch", hold=True).map(double, range(3), chunksize=3);
"""

CHANGES_ARRIVED = """\
assert history == [0, Run(0.5)] and history[1] is run and step() == 2
assert type(table) is Table and table == {"a": 1, "b": 2} and list(queue) == [1, 2]
assert grid.sum() == 3 and np.shares_memory(row, grid) and large.sum() == 139_999
assert frame.to_dict("list") == {"x": [9, 2], "s": ["a", "b"]}
assert rng.random() == np.random.default_rng(0).random(2)[1] and seen == (0.5, {"layers": [1, 2]})
assert words[1] is np.nan and mixed.tolist() == [[1], None] and mapped.tolist() == [0, 0]
assert (type(unit), unit.name, masked.hardmask) == (Unit, "m", True)
assert things[0] is Phase.FIT and things[1](a=1) == {"a": 1} and things[2](4) == 8
assert (type(things[3]), str(things[3]), things[4]()) == (Refusal, "refused with 3", None)
assert things[5] is get_ipython() and things[6] is np.random.mtrand._rand
"""
TORCH_ARRIVED = """\
assert (net.weight.item(), net.weight.grad.item(), loss.item()) == (0.5, 1, 1)
assert opt.param_groups[0]["params"][0] is net.weight
"""


def submit(kernel, name):
    (flags,) = (flags for flags in CELLS if flags.split()[0] == name)
    return kernel.run(f"%%submit -n {flags}\n{CELLS[flags]}")


def write(folder):
    with Kernel(folder) as kernel:
        kernel.run(DEFINITIONS + DATA)
        for name in ("changes", "failed", "swept", "held", "dependent"):
            submit(kernel, name)
        kernel.run("%jobs release changes\n%jobs wait changes")
        kernel.run(TORCH_DATA)
        kernel.run(f"%%submit -n torch\n{TORCH_CELL}")
        kernel.run("frame = pd.DataFrame({'x': [1, 2]})\n" + FUNCTIONS)
        kernel.run("nbexec.get_job('torch').wait(), nbexec.get_group('swept').wait()")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
