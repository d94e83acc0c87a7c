import copyreg
import dataclasses
import json
import pickle
import subprocess
import threading
import traceback

import cloudpickle
import pytest

from nbexec.errors import JobFailed
from nbexec.serialization import exceptions
from nbexec.worker import tracebacks


class Rewords(Exception):
    def __init__(self, n):
        super().__init__(f"bad {n}")
        self.n = n


class NeedsTwo(OSError):
    def __init__(self, code, *, path):
        super().__init__(code, "no good", path)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    n: int


def raised(error, cause=None):
    try:
        raise error from cause
    except BaseException as caught:
        return caught


def round_trip(error, loads=pickle.loads):
    return exceptions.rebuild(exceptions.pack(error, cloudpickle.dumps), loads, tracebacks.describe(error))


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "gone", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("oops", ("f.py", 1, 2, "x x")),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(3, ["ls"], "out"),
        Rewords(1),
        NeedsTwo(5, path="p"),
        Frozen(4),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_text_attributes_and_traceback(error):
    back = round_trip(raised(error))
    assert (type(back), str(back), back.args, vars(back)) == (
        type(error),
        str(error),
        error.args,
        vars(error),
    )
    assert "raise error from cause" in "".join(traceback.format_exception(back))


def test_its_cause_comes_too():
    back = round_trip(raised(ValueError("outer"), KeyError("inner")))
    assert repr(back.__cause__) == "KeyError('inner')"


def test_what_cannot_be_pickled_is_left_out():
    error = Rewords(2)
    error.lock = threading.Lock()
    back = round_trip(raised(error))
    assert (type(back), str(back), vars(back)) == (Rewords, "bad 2", {"n": 2})


def test_a_class_that_cannot_load_gets_a_stand_in():
    back = round_trip(raised(NeedsTwo(5, path="p")), loads=lambda data: __import__("no_such_package"))
    assert isinstance(back, OSError) and not isinstance(back, NeedsTwo)
    assert (type(back).__name__, str(back)) == ("NeedsTwo", "[Errno 5] no good: 'p'")
    assert "raise error from cause" in str(back.__cause__)


@pytest.mark.parametrize(("code", "status"), [(0, 0), (None, 0), (3, 3), ("message", 1)])
def test_sys_exit_does_not_end_the_caller(code, status):
    error = raised(SystemExit(code))
    assert tracebacks.exit_code(error) == status
    back = round_trip(error)
    assert isinstance(back, JobFailed) and "sys.exit(" in str(back)


def test_a_builtin_keeps_its_text_whatever_a_library_has_registered_for_it(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, SyntaxError, lambda error: (SyntaxError, ()))
    assert str(round_trip(raised(SyntaxError("oops", ("f.py", 1, 2, "x x"))))) == "oops (f.py, line 1)"
