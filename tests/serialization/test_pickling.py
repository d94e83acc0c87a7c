"""Values survive the trip, with their identities, layouts and namespaces."""

import functools
import io
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from nbexec.serialization import find_unpicklable
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import Hasher
from nbexec.serialization.dumping import Dump, copy_of
from nbexec.serialization.loading import Loader
from nbexec.store import Store


@pytest.fixture
def blobs(tmp_path):
    return Store(tmp_path / "store").blobs


def notebook(source):
    namespace = {"__name__": "__main__"}
    exec(textwrap.dedent(source), namespace)
    return namespace


def trip(blobs, value, here=None, there=None, **options):
    there = {} if there is None else there
    dump = Dump(blobs, here or {}, with_globals=True, **options).write(value).write_globals()
    return Loader(blobs, there, bind=there).load(dump.finish())


ARRAYS = {
    "large": lambda: np.arange(300_000.0),
    "fortran": lambda: np.asfortranarray(np.arange(12).reshape(3, 4)),
    "permuted": lambda: np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0),
    "gaps": lambda: np.arange(40).reshape(5, 8)[::-1, ::3],
    "scalar": lambda: np.array(3.5),
    "empty": lambda: np.zeros((0, 3)),
    "dates": lambda: np.array(["2020-01-01"], "M8[D]"),
    "records": lambda: np.array([(1, "a")], [("n", "i4"), ("s", "U3")]),
    "text": lambda: np.array([["a", None]], object),
    "lists": lambda: np.array([[1], [2, 3]], object),
    "masked": lambda: np.ma.array([1, 2], mask=[True, False]),
}


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_arrays_arrive_equal_and_writable(blobs, make):
    sent = make()
    got = trip(blobs, sent)
    assert (type(got), got.dtype, got.shape, got.tolist()) == (
        type(sent),
        sent.dtype,
        sent.shape,
        sent.tolist(),
    )
    assert got.flags.writeable
    assert got.flags.f_contiguous or not sent.flags.f_contiguous


def test_equal_large_arrays_share_a_blob_but_no_memory(blobs):
    dump = Dump(blobs, {}, with_globals=True).write([np.zeros(300_000), np.zeros(300_000)])
    first, second = Loader(blobs, {}).load(dump.finish())
    before = Hasher().put(first.view(np.uint8))
    first[123_456] = 1
    assert dump.blobs == (before,)
    assert second.sum() == 0
    assert Hasher().put(first.view(np.uint8)) != before == Hasher().put(second.view(np.uint8))


@pytest.mark.parametrize("take", [lambda a: a[1:3], lambda a: a.T, lambda a: a[::-1, 2], lambda a: a[2, 1:]])
@pytest.mark.parametrize("step", [1, 2])
def test_a_view_of_a_known_array_comes_back_as_one(blobs, take, step):
    original = np.arange(48.0).reshape(4, 12)[:, ::step]
    copy = trip(blobs, original)
    dump = Dump(blobs, {}, with_globals=False, paired=[copy], bases=Memory([copy])).write(take(copy))
    view = Loader(blobs, {}).load(dump.finish(), [original])
    original += 100
    assert view.tolist() == take(original).tolist()


def test_frames_that_shared_a_block_do_not_write_into_each_other(blobs):
    held = [1]
    frame = pd.DataFrame({"x": [1.0, 2], "s": ["a", "b"], "c": pd.Categorical(["u", "v"]), "o": [held, None]})
    frame.index = pd.date_range("2020", periods=2, tz="UTC")
    first, second, got = trip(blobs, [frame, frame.copy(deep=False), held])
    pd.testing.assert_frame_equal(first, frame)
    first.iloc[0, 0], first.iloc[0, 1], first.iloc[0, 2] = 9, "z", "v"
    pd.testing.assert_frame_equal(second, frame)
    assert first.o.iloc[0] is got


def test_a_frame_of_strings_is_pickled_once_and_keeps_its_missing_value(blobs):
    frame = pd.DataFrame({"s": ["a", "b"]})
    assert type(Dump(blobs, {}, with_globals=False).write(frame).pickler).__name__ == "Pickler"
    copy = trip(blobs, frame)
    pd.testing.assert_frame_equal(copy, frame)
    assert copy.s.reindex([2])[2] is np.nan


def test_functions_share_the_namespace_and_their_closure_cells(blobs):
    here = notebook("""
        n, unrelated = 0, [1]
        def bump():
            global n
            n += 1
        def counter():
            count = 0
            def up():
                nonlocal count
                count += 1
            return up, lambda: count
        up, read = counter()
    """)
    there = {}
    bump, up, read = trip(blobs, [here["bump"], here["up"], here["read"]], here, there)
    bump(), up()
    assert (there["n"], read(), here["n"]) == (1, 1, 0)
    assert "unrelated" not in there


def test_loading_never_alters_a_class(blobs):
    here = notebook("""
        class Run:
            k = 1
            def get(self): return self.k
    """)
    run, method = here["Run"], here["Run"].get
    stored = Dump(blobs, here, with_globals=True).write(run()).finish()
    run.k = 2
    got = Loader(blobs, here).load(stored)
    assert type(got) is run and got.get() == 2 and run.get is method


class Fragile:
    def __reduce__(self):
        return int, ("not a number",)


def test_what_cannot_load_spoils_nothing_else(blobs):
    shared = [1]
    stored = (
        Dump(blobs, {}, with_globals=False).write([SimpleNamespace(x=[Fragile(), shared]), shared]).finish()
    )
    loader = Loader(blobs, {})
    bad, good = loader.load(stored, tolerant=True)
    assert "ValueError" in loader.broken.inside(bad)
    assert good == [1] and loader.broken.inside(good) is None


def test_the_path_to_an_unpicklable_is_found_through_cycles():
    trainer = SimpleNamespace(steps=list(range(5)), parts={"a": [1, SimpleNamespace(guard=threading.Lock())]})
    trainer.parts["self"] = trainer
    culprit = find_unpicklable.find("trainer", trainer, {})
    assert (culprit.path, culprit.type) == ("trainer.parts['a'][1].guard", "_thread.lock")


def test_an_open_file_is_refused_and_a_string_buffer_is_not(blobs):
    with open(__file__) as file:
        assert "TextIOWrapper" in find_unpicklable.find("f", functools.partial(print, file=file), {}).type
    assert trip(blobs, io.StringIO("abc")).read() == "abc"


FINGERPRINTED = """
import dataclasses, enum, sys
import numpy as np
from nbexec.objects.fingerprint import Fingerprint
from nbexec.serialization.namespace import main_namespace
SOURCE = '''
class Split(enum.Enum): A = 1; B = 2
@dataclasses.dataclass(frozen=True)
class Cfg:
    name: str
    split: Split = Split.A
    def size(self): return inner(self.name) if self.name in {"x", "y", "z"} else 0
def inner(v): return len(v) * SCALE
SCALE = 3
value = [{"alpha", "beta", "gamma"}, {Cfg("x"), Cfg("y"), Cfg("q")}, np.arange(5)]
'''
for old, new in [("", ""), ("E = 3", "E = 4"), ("len(v)", "id(v)"), ("else 0", "else 1"), ("(5)", "(6)")]:
    exec(compile("\\n" * int(sys.argv[1]) + SOURCE.replace(old, new), sys.argv[1], "exec"))
    print(Fingerprint(main_namespace()).add(value).digest())
"""


@pytest.mark.slow
def test_fingerprints_hold_across_processes_and_see_every_change():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", FINGERPRINTED, seed], env={"PYTHONHASHSEED": seed}
        ).split()
        for seed in ("1", "2")
    )
    assert first == second
    assert len(set(first)) == 5


@pytest.mark.parametrize("has_handle", [False, True])
def test_what_a_librarys_pickle_drops_travels_unless_it_rebuilds_that_with_a_handle(has_handle):
    from nbexec.serialization.dumping import copy_of

    class OfALibrary:
        def __getstate__(self):
            return {**vars(self), "hooks": [], "cache": None, "rows": None}

    OfALibrary.__module__ = OfALibrary.__getstate__.__module__ = "json"
    value = OfALibrary()
    value.rows = (row for row in "ab") if has_handle else None
    value.hooks, value.cache = [eval("lambda: 42", vars(sys.modules["__main__"]))], {"warm": 1}
    copy = copy_of(value)
    assert ([hook() for hook in copy.hooks], copy.cache) == ([42], None if has_handle else {"warm": 1})


class Frozen(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.error = "it is frozen"

    def __setitem__(self, key, value):
        raise TypeError(self.error)


def test_a_librarys_container_is_filled_without_its_own_methods():
    from nbexec.serialization.dumping import copy_of

    copy = copy_of(Frozen(a=1))
    assert (type(copy), copy, copy.error) == (Frozen, {"a": 1}, "it is frozen")


def test_a_generated_function_goes_by_value_with_no_search_through_the_modules(monkeypatch):
    """Schema validators are made this way, by the hundred."""
    asked, names = [], {}

    class Watched(type(sys)):
        def __getattr__(self, name):
            asked.append(name)
            raise AttributeError(name)

    monkeypatch.setitem(sys.modules, "watched", Watched("watched"))
    exec("def validate(n): return n + 1", names)
    assert names["validate"].__module__ is None
    assert copy_of(names["validate"])(1) == 2
    assert "validate" not in asked
