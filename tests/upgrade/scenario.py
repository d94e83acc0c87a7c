"""A notebook that leaves every kind of job in a store, and the checks that their values must pass.

`store-COMMIT.tar.xz` is the store that it left under that release, with Python 3.11, NumPy 2.4, pandas 3.1
and PyTorch 2.13. That of 4b74432 has only what `write_basics` leaves. Never write an archive again: users
have stores like it. For a new release, run `python -m tests.upgrade.scenario COMMIT` as root, in an
environment with no secrets.
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from tests.support import account
from tests.support.kernel import Kernel
from tests.support.rigs import public_folder
from tests.support.sites import Sshd
from tests.upgrade.archives import unpack_source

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

CHAIN_DATA = "wide, notes = np.arange(200_000) % 5, ['kernel']"
CHAIN = {
    "base --hold": "big = np.arange(300_000) % 7; box = {'big': big}; notes.append('base'); count = 3",
    "derived": "view = big[7:10]; box['n'] = count; tally = int(big.sum()); notes.append('derived')",
    "last --hold": "big[7] = 100; ending = [int(view[0]), box['n'], list(notes), triple(2)]",
    "in_place": "wide[0] = 9; head = wide[:3]",
    "ranked --ranks 2": "rank = int(os.environ['RANK']); share = np.full(150_000, rank + 1)",
    "ours": """\
import tempfile
class Closing:
    def __del__(self): pass
closing, scratch = Closing(), tempfile.TemporaryDirectory()
api = {name: getattr(nbexec, name) for name in nbexec.__all__}
executor, state, refusal = nbexec.Executor(cpus=2), nbexec.JobState.DONE, nbexec.SubmitError("no")
""",
}
EVERYWHERE = "%%everywhere\ndef triple(n): return 3 * n"
ON_RESIDENT = [
    "weights = np.ones((400, 400)); layers = {'w': weights}; steps = 1; stream = (n for n in range(3))",
    "weights *= 2; bias = np.zeros(150_000); best = Run(0.125); best.weights = weights",
]
RANKS = """\
def resumable_ranks():
    import time
    if (state := restore()) is not None: return state["rank"], int(state["array"].sum())
    rank = int(os.environ["RANK"])
    checkpoint({"rank": rank, "array": np.full(150_000, rank + 1)})
    open(f"saved-{rank}", "w").close()
    while not (os.path.exists("saved-0") and os.path.exists("saved-1")): time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
named("ranks crash", ranks=2).submit(resumable_ranks).wait()
named("ranks", ranks=2).submit(lambda: int(os.environ["RANK"])).wait()
"""
FAR = "far_total = int(far_input.sum()); far_list.append(2); open('far.txt', 'w').write('far'); print('away')"


def submit(kernel, name):
    flags, code = next(each for each in (CELLS | CHAIN).items() if each[0].split()[0] == name)
    return kernel.run(f"%%submit -n {flags}\n{code}")


def write_basics(kernel):
    kernel.run(DEFINITIONS + DATA)
    for name in ("changes", "failed", "swept", "held", "dependent"):
        submit(kernel, name)
    kernel.run("%jobs release changes\n%jobs wait changes")
    kernel.run(TORCH_DATA)
    kernel.run(f"%%submit -n torch\n{TORCH_CELL}")
    kernel.run("frame = pd.DataFrame({'x': [1, 2]})\n" + FUNCTIONS)
    kernel.run("nbexec.get_job('torch').wait(), nbexec.get_group('swept').wait()")
    kernel.run(RANKS)


def write_chain(kernel):
    kernel.run(DEFINITIONS + CHAIN_DATA)
    kernel.run(EVERYWHERE)
    for flags in CHAIN:
        submit(kernel, flags.split()[0])
    kernel.run("%jobs release base")
    kernel.run("[nbexec.get_job(name).wait() for name in ('derived', 'in_place', 'ranked', 'ours')]")


def write_resident(kernel):
    kernel.run(DEFINITIONS)
    for number, code in enumerate(ON_RESIDENT):
        kernel.run(f"%%submit -n on{number} --on gpu\n{code}")
    kernel.run("nbexec.Executor(on='gpu', name='call on gpu').submit(lambda: float(weights[0, 0])).wait()")
    kernel.run("nbexec.get_resident('gpu').cancel()")


def write_far(kernel):
    kernel.run("import nbexec, numpy as np; far_input, far_list = np.arange(200_000) % 2, [1]")
    kernel.run(f"%%submit -n far --host cluster\n{FAR}")
    kernel.run("nbexec.Executor(name='far call', host='cluster').submit(np.arange, 3).wait()")
    kernel.run("nbexec.get_job('far').wait()")


def write(commit):
    folder, source = Path("/tmp/project"), Path("/tmp/project-source")
    folder.mkdir()
    unpack_source(commit, source)
    account.account()
    with public_folder() as pythons, public_folder() as host:
        sshd = Sshd(host, str(account.make_python(pythons, "numpy")))
        env = {"PYTHONPATH": str(source), "PATH": f"{host}/bin:{os.environ['PATH']}"}
        try:
            for part in (write_basics, write_chain, write_resident, write_far):
                with Kernel(folder, env=env) as kernel:
                    part(kernel)
        finally:
            sshd.down()
    with tarfile.open(Path(__file__).with_name(f"store-{commit}.tar.xz"), "x:xz") as archive:
        for part in ("jobs", "blobs", "index"):
            archive.add(folder / ".nbexec" / part, part)
    shutil.rmtree(folder)
    shutil.rmtree(source)


if __name__ == "__main__":
    write(sys.argv[1])
