"""The globals that come with a function, and the resident's own variables."""

import pytest

from nbexec.cells.resident.namespace import ResidentNamespace
from nbexec.resident.calls import _LentGlobals
from nbexec.serialization.dumping import Dump
from nbexec.store import current_store
from tests.support.one_process import new_namespace

pytestmark = pytest.mark.quick


@pytest.fixture
def resident(store_dir):
    current_store().prepare()
    return ResidentNamespace(current_store(), new_namespace())


def call(resident, source):
    """Define `f` as a notebook would, and run it on the resident."""
    notebook = new_namespace()
    exec(source, notebook)
    packed = Dump(resident.store.blobs, notebook, with_globals=True).write(notebook["f"]).write_globals()
    home = _LentGlobals(resident, lambda: None)
    try:
        return home.load(packed.finish())[1]()
    finally:
        home.take_back()


def test_a_lent_global_hides_a_variable_only_during_the_call(resident):
    resident.namespace["rate"] = 1
    assert call(resident, "rate = 2\ndef f(): return rate") == 2
    assert resident.namespace["rate"] == 1


def test_a_change_to_one_lasts_while_calls_bring_the_same_value(resident):
    source = "seen = {}\ndef f(): seen.append(0); return len(seen)"
    assert [call(resident, source.format(start)) for start in ([], [], [7] * 5)] == [1, 2, 6]
    assert "seen" not in resident.namespace


def test_a_global_that_a_function_adds_is_kept(resident):
    call(resident, "def f():\n    global model\n    model = [1]")
    assert call(resident, "def f(): return model") == [1]
    assert resident.of_functions == {"model"}
