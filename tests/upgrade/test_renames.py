"""Whatever a pickle or a queued job may name of our own code is still found after that code has moved."""

import ast
import contextlib
import importlib
import operator
import pickle
from pathlib import Path

import pytest

import nbexec
from nbexec.migrations import renames
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.dumping import Dump
from nbexec.serialization.loading import Loader

PACKAGE = Path(nbexec.__file__).parent
LINES = Path(__file__).with_name("pickled_names.txt").read_text().splitlines()
LISTED = {(words[0], name) for words in map(str.split, LINES) if words[0] != "#" for name in words[1:]}


def returned_by_reducers(tree):
    """Yield the dotted names in the tuples that a module's reducers return."""
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and "reduce" in function.name:
            returns = (each for each in ast.walk(function) if isinstance(each, ast.Return))
            tuples = (each for node in returns for each in ast.walk(node) if isinstance(each, ast.Tuple))
            parts = (part for each in tuples for part in each.elts)
            yield from (ast.unparse(part) for part in parts if isinstance(part, ast.Name | ast.Attribute))


def nameable_today():
    things = [getattr(home, name) for home in (nbexec, nbexec.backends) for name in home.__all__]
    things += [each for each in vars(nbexec.errors).values() if isinstance(each, type)]
    found = set()
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(("nbexec", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
            ".__init__"
        )
        tree = ast.parse(path.read_text())
        defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        found |= {(module, name) for name in defined if name.startswith(("rebuild_", "fill_", "NodeHooks"))}
        for name in returned_by_reducers(tree):
            with contextlib.suppress(AttributeError):  # it is a local variable
                things.append(operator.attrgetter(name)(importlib.import_module(module)))
    ours = (each for each in things if callable(each) and str(each.__module__).startswith("nbexec."))
    return found | {(each.__module__, each.__name__) for each in ours}


def is_found(module, name):
    module, name = renames.locate(module, name)
    try:
        home = importlib.import_module(module)
    except ImportError:
        return False
    return name == "*" or hasattr(home, name)


def test_every_name_that_may_be_stored_leads_to_code():
    lost = sorted(each for each in {*LISTED, *renames.MOVED} if not is_found(*each))
    assert not lost, "Say in nbexec/migrations/renames.py where these are now."


def test_every_name_that_is_stored_today_is_listed():
    assert not sorted(nameable_today() - LISTED), "Add these to tests/upgrade/pickled_names.txt."


def test_queued_jobs_find_their_entry():
    assert callable(importlib.import_module("nbexec.worker.shepherd").main)
    assert (PACKAGE / "boot.py").is_file()


@pytest.mark.parametrize("name", nbexec.__all__)
def test_a_public_name_travels_as_itself(name):
    stored = Dump(MemoryBlobs([]), {}, with_globals=False).write(getattr(nbexec, name)).finish()
    assert Loader(MemoryBlobs([]), {}).load(stored) is getattr(nbexec, name)


def test_a_job_can_be_pickled(store_dir):
    assert pickle.loads(pickle.dumps(nbexec.submit(abs, -1))).result() == 1
