"""Where a cell cannot do what a plain one would, or is misspelt, the user is told."""

import pytest


def test_changes_to_the_items_of_a_sweep_are_not_dropped_silently(kernel):
    kernel.run("models = [[], []]")
    said = kernel.run("%%submit --each m=models\nm.append(1); score = len(m)", headless=True).stderr
    assert "changes to `m` were dropped" in said and "-o m,score" in said
    assert not kernel.run("%%submit --each m=models -o m\nm.append(1)", headless=True).stderr
    assert kernel.value("m, models") == ([[1], [1]], [[], []])


def test_functions_from_a_sweep_that_read_its_variables(kernel):
    cell = kernel.run("%%submit --each k=[1, 2]\nscale = k * 10; f = lambda: scale", headless=True)
    assert "came back from the sweep read `scale`" in cell.stderr
    assert not kernel.run("%%submit --each k=[1, 2]\ng = lambda k=k: k", headless=True).stderr


def test_a_lost_variable_cannot_be_read_by_a_cell_that_deletes_it(kernel):
    kernel.run("%%submit\nx = (n for n in [1])", headless=True)
    assert "could not come back" in kernel.run("y = x; del x", check=False).error
    assert kernel.run("del x").ok


@pytest.mark.parametrize(
    ("cell", "noted"), [("ids = dict(enumerate(words))", True), ("ids = sorted(words), 'a' in words", False)]
)
def test_the_order_of_a_set_of_strings(kernel, cell, noted):
    kernel.run("words = {'a', 'b'}")
    assert (
        "The set `words` has another order" in kernel.run(f"%%submit\n{cell}", headless=True).stderr
    ) == noted


def test_a_gradient_through_a_tensor_that_left_its_graph_behind(kernel):
    pytest.importorskip("torch")
    kernel.run("import torch; w = torch.ones(2, requires_grad=True); feat = w * 3")
    cell = kernel.run("%%submit\ng = torch.autograd.grad((feat * w).sum(), w)", headless=True)
    assert "`feat` goes without its autograd graph" in cell.stderr
