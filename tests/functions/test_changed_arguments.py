"""A function that changes an argument which does not come back draws one warning, and no other call does."""

import collections
import dataclasses
import functools
import io
import random
import warnings

import numpy as np
import optuna
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import nbexec
from nbexec.functions.changed_arguments import ArgumentWatch
from nbexec.serialization.dumping import copy_of
from nbexec.testing.gate import PATIENCE_S as SOON

# Lists, since a module's small arrays go with every job, and some tests' jobs have no NumPy.
X = np.random.default_rng(0).random((40, 3)).tolist()
Y = [row[0] > 0.5 for row in X]


@dataclasses.dataclass
class Settings:
    rate: float = 0.1
    _model: object = None

    @functools.cached_property
    def table(self):
        return [self.rate]


@dataclasses.dataclass(slots=True)
class Point:
    x: int = 1


def frame():
    made = pd.DataFrame({"a": [1.0, 2, 3], "k": list("xyx")}, index=pd.to_datetime(["2020", "2021", "2022"]))
    made["b"] = [1.0, np.nan, 2]  # a second block of floats, which reading may join to the first
    return made


def unsorted():
    return scipy.sparse.csr_array(([1.0, 2.0], [1, 0], [0, 2]), shape=(1, 2))


def add_twice(state):
    for _ in range(2):  # the second float may get the address of the first
        state["sum"] += 1.5


LOST = {
    "list": (lambda: [1], lambda items: items.append(2)),
    "nested": (lambda: {"a": ([1],)}, lambda tree: tree["a"][0].append(2)),
    "float": (lambda: {"sum": 0.5}, add_twice),
    "counter": (collections.Counter, lambda counts: counts.update("a")),
    "array": (lambda: np.arange(3.0), lambda array: array.fill(0)),
    "column": (frame, lambda table: table.insert(0, "z", 1)),
    "labels": (frame, lambda table: setattr(table, "columns", ["q", "k", "b"])),
    "sparse": (unsorted, lambda matrix: matrix.data.fill(7)),
    "attribute": (Settings, lambda settings: setattr(settings, "rate", 1)),
    "slot": (Point, lambda point: setattr(point, "x", 2)),
    "generator": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "python's generator": (lambda: random.Random(0), lambda rng: rng.random()),
    "fitted": (LogisticRegression, lambda model: model.fit(X, Y).score(X, Y)),
}
HARMLESS = {
    "array": (lambda: np.arange(3.0), np.sum),
    "frame": (frame, lambda table: (table.values, table.dropna(), table.a.asfreq("YS"), table.loc["2020"])),
    "levels": (lambda: frame().set_index("k", append=True), lambda table: table.sort_index().a.unstack()),
    "sparse": (unsorted, lambda matrix: matrix.sort_indices()),
    "returned": (LogisticRegression, lambda model: model.fit(X, Y)),
    "returned in a dict": (LogisticRegression, lambda model: {"model": [model.fit(X, Y)]}),
    "the part is returned": (lambda: {"a": [1]}, lambda tree: (tree["a"].append(2), tree["a"])),
    "counters of a tree": (lambda: KNeighborsClassifier().fit(X, Y), lambda model: model.predict(X)),
    "first use": (Settings, lambda settings: (settings.table, setattr(settings, "_model", [1]))),
    "an equal value": (lambda: {"n": 1000}, lambda tree: tree.update(n=int("1000"))),
    "iterator": (lambda: io.BytesIO(b"a\n1"), pd.read_csv),
}


def warning_of(make, fn):
    watch = ArgumentWatch(fn, (value := copy_of(make()),), {}, (), with_self=True)
    return watch.warning(fn(value))


@pytest.mark.parametrize("case", LOST)
def test_a_change_that_is_not_returned_is_noticed(case):
    assert "changed its argument" in warning_of(*LOST[case])


@pytest.mark.parametrize("case", HARMLESS)
def test_an_ordinary_call_draws_no_warning(case):
    assert warning_of(*HARMLESS[case]) == ""


def test_the_check_holds_nothing_that_the_function_wants_alone():
    def grow(tree):
        tree["a"].resize(4)  # NumPy refuses that if another object refers to the array

    assert "`tree`" in warning_of(lambda: {"a": np.zeros(2)}, grow)


def test_it_is_said_once_for_a_sweep_a_map_or_a_large_array(store_dir):
    def objective(trial):
        return trial.suggest_float("x", 0, 1)

    def clear(image, value):
        image[-1] = value

    def push(stack):
        stack.append(1)

    ex, study, large = nbexec.Executor(), optuna.create_study(), np.ones(1 << 18)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ex.submit(clear, large, 1).result(SOON) is None and ex.submit(np.sum, large).result(SOON)
        assert ex.submit(push, ex.submit(list)).result(SOON) is None  # the caller never had that list
        assert not caught
        ex.submit(clear, large, 0).result(SOON)
        list(ex.map(push, [[] for _ in range(20)], chunksize=10))
        ex.sweep(objective, [study.ask(), study.ask()]).results(SOON)
    assert [str(each.message).partition(" in the job")[0] for each in caught] == [
        "`clear` changed its argument `image`",
        "`push` changed its argument `stack`",
        "`objective` changed its argument `trial`",
    ]
