"""An object is made like a copy that came with no pairing."""

import collections
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from nbexec.migrations.job_contexts import overwrite


class Pool:
    def __init__(self, size):
        self.size, self.lock = size, threading.Lock()

    def __getstate__(self):
        return {"size": self.size}


@pytest.mark.parametrize("make", [list, set, collections.deque, np.array, lambda items: dict.fromkeys(items)])
def test_a_collection_gets_the_copys_items(make):
    target = make([1, 2])
    assert overwrite([(target, make([3, 4]))], {}, None) == {id(target)}
    assert list(target) == [3, 4]


def test_an_object_with_its_state_in_compiled_code():
    target = random.Random(1)
    assert overwrite([(target, random.Random(2))], {}, None) == {id(target)}
    assert target.random() == random.Random(2).random()


def test_what_a_copy_leaves_out_is_kept():
    target, source = Pool(1), Pool(2)
    del source.lock
    overwrite([(target, source)], {}, None)
    assert (target.size, target.lock.locked()) == (2, False)


@pytest.mark.parametrize("deep", [False, True])
def test_parts_are_replaced_or_overwritten(deep):
    part = [1]
    target, source = SimpleNamespace(part=part), SimpleNamespace(part=[2])
    overwrite([(target, source)], {}, set() if deep else None)
    assert (target.part, target.part is part) == ([2], deep)


@pytest.mark.parametrize(("target", "source"), [(np.zeros(2), np.zeros(3)), ([], {}), ((1,), (2,))])
def test_what_cannot_be_updated_is_left_to_the_caller(target, source):
    assert overwrite([(target, source)], {}, None) == set()
