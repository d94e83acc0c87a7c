"""The items of one batch, run in this process."""

import copy

import pytest

from nbexec.functions.batch import Batch

pytestmark = pytest.mark.quick


def run_batch(fn, items, *, isolated=True):
    calls = [(args, {}) for args in items]
    untouched = copy.deepcopy(calls)
    batch = Batch(fn, calls, (lambda: (fn, untouched)) if isolated else None)
    results = []
    for position in range(len(calls)):
        function, (args, named) = batch.item(position)
        results.append(batch.keep(function(*args, **named)))
    return results


def append(seen, number):
    seen.append(number)
    return seen


def test_no_item_sees_what_another_did_to_a_shared_argument():
    seen = []
    assert run_batch(append, [(seen, number) for number in range(3)]) == [[0], [1], [2]]


def test_items_share_freely_when_asked_to():
    seen = []
    assert run_batch(append, [(seen, number) for number in range(3)], isolated=False)[-1] == [0, 1, 2]


def test_an_argument_that_is_only_read_is_not_copied():
    table = {"rows": [1, 2]}
    assert run_batch(lambda each: id(each), [(table,)] * 3) == [id(table)] * 3
