"""Notebooks that share a store, and give their residents the same name."""

import contextlib

import pytest

from tests.resident.test_life import cli
from tests.resident.test_values import ON
from tests.support.kernel import Kernel

pytestmark = pytest.mark.slow


@pytest.fixture
def notebook(tmp_path, prelude):
    """Start a kernel for the notebook of this name, or restart one."""
    kernels = []

    def start(name, front_end="jupyter"):
        path = str(tmp_path / f"{name}.ipynb")
        env = {"JPY_SESSION_NAME": path if front_end == "jupyter" else "", "XDG_CONFIG_HOME": str(tmp_path)}
        kernels.append(kernel := stack.enter_context(Kernel(tmp_path, env=env)))
        kernel.run(prelude + f"\n__vsc_ipynb_file__ = {path!r}" * (front_end == "code"))
        return kernel

    with contextlib.ExitStack() as stack:
        yield start
        kernels[-1].reset()


def set_m(kernel, value):
    kernel.run(f"{ON} --wait\nM = np.full(100_000, {value})")


def m_there(kernel):
    kernel.run(f"{ON}\nseen = int(M[0])")
    return kernel.value("seen")


@pytest.mark.parametrize("use", ["here", "there", "function"])
@pytest.mark.parametrize("front_end", ["jupyter", "none"])
def test_two_that_take_turns_each_keep_their_own(notebook, front_end, use):
    kernels = {1: notebook("a", front_end), 2: notebook("b", front_end)}
    for value, kernel in kernels.items():
        assert "NameError" in kernel.run(f"{ON} --wait\nM", check=False).error
        set_m(kernel, value)
        kernel.run("%jobs cancel $on")
    cli(kernel, "gc", "--older-than", "0s")
    read = {"here": "int(M[0])", "function": "nbexec.Executor(on=on).submit(lambda: int(M[0])).result()"}
    for value, kernel in kernels.items():
        assert (m_there(kernel) if use == "there" else kernel.value(read[use])) == value


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("front_end", ["jupyter", "code"])
def test_each_finds_its_own_after_a_restart(notebook, front_end, has_ended):
    for value in (1, 2):
        set_m(kernel := notebook(value, front_end), value)
        kernel.run("%jobs cancel $on" if has_ended else "pass")
        kernel.close()
    cli(kernel, "gc", "--older-than", "0s")
    first, second = notebook(1, front_end), notebook(2, front_end)
    first.run("%jobs attach $on")
    assert (first.value("int(M[0])"), m_there(second)) == (1, 2)


def test_two_at_once_each_name_their_own(notebook):
    first, second = notebook("a"), notebook("b")
    set_m(first, 1)
    set_m(second, 2)
    assert first.value("resident().id") != second.value("resident().id")
    first.run("%jobs cancel $on")
    assert [each.value("str(resident().state)") for each in (first, second)] == ["cancelled", "running"]
    assert (m_there(first), m_there(second)) == (1, 2)
    first.run("%jobs cancel $on")
    cli(first, "cancel", first.value("on"))  # the one that is alive
    assert second.value("str(resident().wait())") == "cancelled"


def test_a_save_that_one_kernel_has_attached_is_not_anothers(notebook):
    set_m(old := notebook("a", "none"), 1)
    old.run("%jobs cancel $on")
    old.close()
    first, second = notebook("a", "none"), notebook("b", "none")
    first.run("%jobs attach $on")
    set_m(second, 2)
    cli(second, "gc", "--older-than", "0s")
    assert (first.value("int(M[0])"), m_there(second)) == (1, 2)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_renamed_notebook_gets_its_values_by_attaching(notebook, has_ended):
    set_m(old := notebook("a"), 1)
    old.run("%jobs cancel $on" if has_ended else "pass")
    old.close()
    renamed = notebook("b")
    renamed.run("%jobs attach $on")
    assert m_there(renamed) == 1
    if has_ended:  # it has taken a copy
        cli(renamed, "gc", "--older-than", "0s")
        assert m_there(notebook("a")) == 1
