"""What one reading of a cell tells, and what the rules make of it. These need no kernel."""

import ast
import inspect
import subprocess
import sys

import pytest

from nbexec.cells.analysis import footprint, ipython_syntax, outside_use, syntax
from nbexec.objects.reach import Reach, StandIn
from nbexec.serialization import cell_sources

SETUP = """
import os, pathlib, random
from random import choice
runs = pathlib.Path("runs")
def keep(name, folder=runs): open(folder / f"{name}.txt", "w")
def fix(): random.seed(0)
steps = [fix]
"""


def variables():
    namespace = {"__name__": "__main__"}
    cell_sources.install({"<facts>": SETUP})
    exec(compile(SETUP, "<facts>", "exec"), namespace)
    return namespace


def found(source):
    return outside_use.read(syntax.of_cell(source), variables(), None)


def shown(names):
    return " ".join(sorted(map(footprint.shown, names)))


@pytest.mark.parametrize(
    ("source", "reads", "writes"),
    [
        ("keep('a')", "", "runs/a.txt"),
        ("for name in ('a', 'b'): keep(name, pathlib.Path('x'))", "", "x/a.txt x/b.txt"),
        ("def to(name): return name + '.csv'\ntable.to_csv(to('a'))", "", "a.csv"),
        ("path = 'a'\nif new: path = 'b'\nopen(path)", "a b", ""),
        ("path = 'a'\npath = 'b'\nopen(path)", "b", ""),
        ("def unused(): open('a', 'w')", "", ""),
        ("class Settings:\n    text = open('a').read()", "a", ""),
        ("%time frame.sink_parquet('a')", "", "a"),
        ("name = 'b'\n!cp a {name}", "a cp", "b"),
    ],
)
def test_files(source, reads, writes):
    got = found(source)
    assert (shown(got.reads), shown(got.writes)) == (reads, writes)


@pytest.mark.parametrize(
    ("source", "uses", "resets"),
    [
        ("random.seed(0); choice([1])", "random", "random.random"),
        ("if new: random.seed(0)", "random random.random", ""),
        ("choice([1])", "random random.random", ""),
        ("os.environ['A'] = 'b'", "os", "os.environ['A']"),
        ("os.environ['A'] += 'b'", "os os.environ['A']", ""),
    ],
)
def test_state(source, uses, resets):
    got = found(source)
    assert (shown(got.uses), shown(got.resets)) == (uses, resets)


@pytest.mark.parametrize(
    ("kind", "package", "draws"),
    [
        ("sklearn.ensemble._forest.RandomForestRegressor", "<sklearn>", {"numpy"}),
        ("torch.nn.modules.dropout.Dropout", "<torch>", {"torch"}),
        ("collections.OrderedDict", "<collections>", set()),
    ],
)
def test_a_value_that_is_elsewhere_counts_by_its_types(kind, package, draws):
    values = {"model": StandIn([], types=[kind])}
    got = outside_use.read(syntax.of_cell("run(model)"), {}, Reach({}, values).add_names(values))
    assert package in got.uses and got.draws == draws


@pytest.mark.slow
def test_a_librarys_rules_hold_before_it_is_imported():
    code = """if True:
        import sys
        from nbexec.cells.analysis import outside_use, syntax
        facts = syntax.of_cell("from torch import nn\\nnn.Linear(1, 1); nn.init.zeros_(w)")
        print(outside_use.read(facts, {}, None).draws, "w" in facts.mutated, "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'torch'} True False\n"


@pytest.mark.slow
def test_a_job_reads_its_cell_without_the_libraries_files():
    code = """if True:
        import sys
        from nbexec.cells.analysis import syntax
        print(syntax.in_job("y = x.view(out=z)").writes, "nbexec.libraries.torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'y'} False\n"


def test_a_comment_or_a_string_is_no_code():
    facts = syntax.of_cell("# grad(x)\ntext = '''\n%reset -f\ngrad(y, inputs=z)'''\n%time %jobs wait")
    assert facts.magics.keys() == {"time", "jobs"}
    assert "x" not in facts.words and facts.called.isdisjoint({"grad", "inputs="})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("d['a'] = d[key, 1]", {"d": {"a", ("k", 1)}}),
        ("%time d[f'{key}2'] = 1", {"d": {"k2"}}),
        ("d['a'] = len(d)", {}),
        ("[d[key] for key in 'ab']", {}),
        ("def f(key): d[key] = 1\nf('a')", {}),
        ("key = 'b'; d[key] = 1", {}),
        ("d['a'] = eval('1')", {}),
    ],
)
def test_the_entries_of_a_dict(source, expected):
    entries = syntax.of_cell(source).entries({"d": {}, "key": "k"}, set())
    assert {name: set(keys) for name, keys in entries.items()} == expected


def test_a_plain_cell_that_is_too_deep_may_read_any_of_its_words():
    tree, limit = ipython_syntax.parse("y = x" + ".f()" * 100), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 200)
    try:
        reads = syntax.of_tree(tree).reads
    finally:
        sys.setrecursionlimit(limit)
    assert reads.keys() == {"x", "y", "f"}


def test_what_a_traceback_leaves_on_a_shared_node_is_no_part_of_a_cell(monkeypatch):
    """IPython's tracebacks give each node a `parent`, and all trees have the same node for `/`."""
    tree = ast.parse("a / b")
    monkeypatch.setattr(tree.body[0].value.op, "parent", ast.Name("other"), raising=False)
    assert syntax.of_tree(tree).words == {"a", "b"}


def test_a_bare_dir_hides_names_only_in_a_plain_cell():
    assert syntax.of_tree(ipython_syntax.parse("print(dir(), dir(x))")).invisible == {"dir()"}
    assert not syntax.of_tree(ipython_syntax.parse("dir(x)")).invisible
    assert not syntax.of_cell("dir()").invisible


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("random.seed(0)", ["random"]),
        ("%time random.seed(0)", ["random"]),
        ("fix()", ["random"]),
        ("steps[0]()", ["random"]),
        ("random.random(); fix()", []),
        ("random.random()", []),
    ],
)
def test_the_generators_that_a_plain_cell_seeds(source, expected):
    assert outside_use.seeded_by(syntax.of_tree(ipython_syntax.parse(source)), variables()) == expected
