"""The quick tests, which run in pytest's own process: `tests/run --quick`.

A test is quick unless a fixture or a mark says that it needs more. One that has a store but starts no job
joins with the mark `quick`. One that starts a process without such a fixture stays out with the mark `slow`.
"""

import os
import subprocess
import traceback

import pytest

# With a store, a test can submit jobs. The others start a kernel or a service, or hold jobs up.
_SLOW_FIXTURES = {"store_dir", "gate", "latch", "resume", "reader", "installation", "_isolated"}
_SLOW_FIXTURES |= {"kernel", "own_kernel", "slurm_rig", "sshd_rig", "pool_rig", "hosts", "gpu"}
_SLOW_MARKS = {"slow", "browser", "dask", "htcondor", "libraries", "radical", "slurm", "ssh"}
_REFUSAL = "A quick test must start no process. If this one needs to, mark it `slow`."
_STARTERS = [(subprocess.Popen, "__init__")]
_STARTERS += [(os, name) for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "system")]


def is_quick(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & _SLOW_MARKS:
        return False
    return "quick" in marks or _SLOW_FIXTURES.isdisjoint(item.fixturenames)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that start no process")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


@pytest.fixture(autouse=True)
def _no_process_when_quick(request):
    if not request.config.getoption("quick"):
        yield
        return
    attempts = []

    def refuse(*arguments, **named):
        attempts.append("".join(traceback.format_stack(limit=6)))
        pytest.fail(_REFUSAL)

    with pytest.MonkeyPatch.context() as patches:
        for owner, name in _STARTERS:
            patches.setattr(owner, name, refuse)
        yield
    if attempts:  # perhaps on another thread, or in code that catches everything
        pytest.fail(f"{_REFUSAL}\n{attempts[0]}", pytrace=False)
