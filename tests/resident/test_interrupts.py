"""An interrupt may land on any line of a fetch, or of its merge."""

import pytest

from tests.resident.test_values import BIG, ON

# It sends a real SIGINT as the next cell first reaches a line of these files that no earlier call has hit.
AIM = """
import signal, sys
def aim(files, hit=set()):
    def trace(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if not place[0].endswith(files):
            return None
        if event == "line" and place not in hit and not aim.fired:
            hit.add(place)
            aim.fired = True
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return trace
    def before(info):
        get_ipython().events.unregister("pre_run_cell", before)
        sys.settrace(trace)
    aim.fired = False
    get_ipython().events.register("pre_run_cell", before)
"""
UNAIM = "import sys; sys.settrace(None)"
READ = "seen = float(mine[1]), float(big[1]), box[0] is mine"


FETCH = ("notebook/fetching.py", "client/submission.py", "resident/backend.py")
MERGE = ("notebook/session.py", "kernel/merging.py", "kernel/resident_cell.py")


@pytest.mark.parametrize(
    ("files", "name", "has_ended"),
    [
        pytest.param(FETCH, "mine", False, id="the fetch of a change"),
        pytest.param(FETCH, "big", False, id="the fetch of a value"),
        pytest.param(MERGE, "mine, big", False, id="the merge"),
        pytest.param(("notebook/pairings.py",), "mine", True, id="a save"),
    ],
)
def test_the_next_cell_gets_the_values(own_kernel, files, name, has_ended):
    kernel = own_kernel
    kernel.run(f"{AIM}\nmine = {BIG}; box = [mine]")
    for step in range(1, 1000):
        kernel.run(f"{ON} --wait\nmine += 1; big = {BIG} * {step}")
        kernel.run(f"{'resident().cancel(); ' * has_ended}aim({files})")
        kernel.run(f"{UNAIM}; {name}", check=False)
        kernel.run(READ)
        seen, has_fired = kernel.value("seen, aim.fired")
        assert seen == (1 + step, step, True)
        if not has_fired:
            break
    assert step > 20


def test_a_cell_whose_submit_is_interrupted_counts_on_both_sides_or_on_neither(own_kernel):
    kernel = own_kernel
    kernel.run(f"{AIM}\nlog = []")
    for step in range(1000):
        kernel.run("aim(('notebook/packed_cell.py', 'notebook/submitting.py'))")
        kernel.run(f"{ON}\nlog.append({step})", check=False)
        kernel.run(UNAIM)
        kernel.run(f"{ON}\nthere = log[:]")
        there, here, has_fired = kernel.value("there, log, aim.fired")
        assert there == here
        if not has_fired:
            break
    assert step > 20
