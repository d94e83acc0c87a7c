"""What the conformance suite waits with."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbexec.testing.gate import Gate, until


def test_all_that_reach_a_gate_stay_until_it_opens(tmp_path):
    gate = Gate(tmp_path / "gate")
    with ThreadPoolExecutor() as pool:
        blocked = [pool.submit(gate.block, number) for number in range(2)]
        entered = gate.await_entered(2)
        passed = [each for each in blocked if each.done()]
        gate.open()
    assert (entered, passed) == ([os.getpid()] * 2, [])
    assert [each.result() for each in blocked] == [0, 1]


def test_a_wait_in_vain_says_what_it_was_for():
    with pytest.raises(AssertionError, match="waiting for rain"):
        until(lambda: False, "rain", timeout=0.05)
