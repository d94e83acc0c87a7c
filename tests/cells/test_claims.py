"""What a cell claims. These need no job, so the namespace is a dict."""

import textwrap

import pytest

from nbexec.cells.analysis import syntax
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.planning import Plan
from nbexec.serialization import cell_sources
from nbexec.serialization.buffers import MemoryBlobs

SETUP = """
import enum, heapq, logging, pathlib, types
import numpy as np, pandas as pd
from sklearn.linear_model import Ridge
X, df, rows = np.zeros((3, 2)), pd.DataFrame({"x": [1]}), [[1], [2]]
model, rng, cfg = Ridge(), np.random.default_rng(), types.SimpleNamespace(lr=0.1, sizes=[1])
models, opt = {"m": model}, types.SimpleNamespace(net=model)
log, path, Mode = logging.getLogger(), pathlib.Path(), enum.Enum("Mode", "A")
mode, add = Mode.A, rows.append
def total(v): return sum(v)
def scaled(v):
    v = v.copy(); v[0] = 1
    return v
def clear(v): v[:] = 0
def via(w): clear(w)
def noisy(): return rng.random() + cfg.lr
def get_rows(): return rows
class Keeper:
    def __init__(self, data, history): self.data, self.history = data, history
    def run(self): self.history.append(self.data.sum())
other_name = clear
"""


def plan(source, **limits):
    namespace = {"__name__": "__main__"}
    cell_sources.install({"<setup>": SETUP})
    exec(compile(SETUP, "<setup>", "exec"), namespace)
    made = Plan(NameTable(namespace), textwrap.dedent(source), Limits(**limits), None)
    made.snapshot(MemoryBlobs([]))
    return made.cell, namespace


def claimed(source, **limits):
    entry, namespace = plan(source, **limits)
    objects = entry.claims(namespace).objects
    return " ".join(sorted(name for name, value in namespace.items() if id(value) in objects))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("model.fit(X, df.x)", "model"),
        ("opt.step()", "model opt"),
        ("models['m'].fit(X)", "model models"),
        ("s = X.sum(); s += 1; df.describe(); total(rows)", ""),
        ("Z = X * 2; Z[0] = 1; W = X.copy(); W += 1; r = sorted(rows); r.append(1)", ""),
        ("Z = np.sort(X); d = df.add(1); scaled(X); df.dropna(inplace=False)", ""),
        ("print(log, path, mode, Mode, np, total, Keeper, cfg.lr * 2)", ""),
        ("n = cfg.sizes", "cfg"),
        ("cfg.lr = 1", "cfg"),
        ("noisy()", "rng"),
        ("from sklearn.utils import shuffle; Z = shuffle(X)", ""),
        ("X[0] = 1", "X"),
        ("X += 1", "X"),
        ("del df['x']", "df"),
        ("df.loc[0, 'x'] = 1", "df"),
        ("df.dropna(inplace=True)", "df"),
        ("np.exp(1, out=X)", "X"),
        ("np.random.shuffle(X); heapq.heappush(rows, 1)", "X rows"),
        ("v = X.T[0]; v *= 2", "X"),
        ("for r in sorted(rows): r.sort()", "rows"),
        ("[r.pop() for r in rows]", "rows"),
        ("via(X)", "X"),
        ("other_name(v=X)", "X"),
        ("list(map(clear, [X]))", "X"),
        ("get_rows().append(1)", "rows"),
        ("add(1)", "rows"),
        ("push = rows.append; push(1)", "rows"),
        ("Keeper(X, rows).run()", "rows"),
        ("def f(v): v.fill(1)\nf(X)", "X"),
        ("def unused(): X[0] = 1", ""),
        ("%time X[0] = 1", "X"),
    ],
)
def test_objects_claimed(source, expected):
    assert claimed(source) == expected


def test_flags_narrow_the_claims():
    assert claimed("model.fit(X); rng.random()", readonly=("model",)) == "rng"
    entry, namespace = plan("model.fit(X); a = b = 1", out=("a", "X"))
    assert entry.claims(namespace).names == {"a", "X"}
    assert claimed("model.fit(X); a = b = 1", out=("a", "X")) == "X"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("X = 1; X + 1", ""),
        ("if rows: X = 1\nX", "X rows"),
        ("if rows: X = 1\nelse: X = 2\nX", "rows"),
        ("for X in rows: print(X)", "rows"),
        ("[X for X in rows]", "rows"),
        ("try: X = total(1)\nexcept Exception: pass\nX", "X total"),
        ("def f(X): return X + df\nf(1)", "df"),
        ("def f(): return df", ""),
        ("df = 1\ndef f(): return df\nf()", ""),
        ("noisy()", "cfg noisy rng"),
        ("del X", ""),
        ("!echo $path {cfg.lr} rows", "cfg path"),
        ("%timeit -n 1 total(rows)", "rows total"),
        ("df.query('x > @cfg.lr and rows')", "cfg df"),
    ],
)
def test_only_what_may_be_read_is_sent(source, expected):
    assert " ".join(sorted(plan(source)[0].inputs)) == expected


def test_a_long_expression_is_no_problem():
    assert set(syntax.of_cell("y = " + " + ".join(["x"] * 600)).reads) == {"x"}
