"""The figures of a job's GPUs, from a stand-in for NVML. `tests/gpu` reads a real one."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

import nbexec
from nbexec.notebook.widgets import summary
from nbexec.store import gpus
from nbexec.worker import gpu_use

OURS, ANOTHERS, UNKNOWN_HERE = os.getpid(), os.getppid(), 1 << 30
NVML = '''
import json, os
from types import SimpleNamespace

class NVMLError(Exception):
    pass

def _read(index, key):
    """A GPU that lacks the key does not support the question."""
    with open(os.environ["PRETEND_GPUS"]) as file:
        gpu = json.load(file)[index]
    if key not in gpu:
        raise NVMLError("Not Supported")
    return gpu[key]

nvmlInit = lambda: None
nvmlDeviceGetCount = lambda: _read(0, "count")
nvmlDeviceGetHandleByIndex = lambda index: [index]
nvmlDeviceGetName = lambda device: "Pretend"
nvmlDeviceGetUUID = lambda device: f"GPU-{device[0]}"
nvmlDeviceGetUtilizationRates = lambda device: SimpleNamespace(gpu=_read(*device, "use"))
nvmlDeviceGetMemoryInfo = lambda device: SimpleNamespace(used=_read(*device, "used"))
nvmlDeviceGetComputeRunningProcesses = lambda device: [
    SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in _read(*device, "holders")
]
'''


def show(*states):
    with open(path := f"{os.environ['PRETEND_GPUS']}.new", "w") as file:
        json.dump([{"count": len(states), **each} for each in states], file)
    os.replace(path, os.environ["PRETEND_GPUS"])


@pytest.fixture(autouse=True)
def nvml(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(NVML)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    monkeypatch.setenv("PRETEND_GPUS", str(tmp_path / "gpus.json"))
    sys.modules.pop("pynvml", None)
    gpu_use._nvml.cache_clear()
    yield
    sys.modules.pop("pynvml", None)
    gpu_use._nvml.cache_clear()


def samples(monkeypatch, asked, *steps):
    """Each step is the time of a sample, and the states of the GPUs then."""
    monkeypatch.setattr(gpu_use, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    use = gpu_use.GpuUse(asked)
    for now, *states in steps:
        clock.monotonic = lambda now=now: now
        show(*states)
        usage = {"gpus": use.sample({OURS})}
    return usage


def figures(usage):
    return [(each["mean_use"], each["peak_memory"]) for each in gpus.for_outcome(usage)]


def test_only_the_jobs_own_processes_count_and_the_mean_is_over_time(monkeypatch):
    others = {"use": 100, "holders": [[ANOTHERS, 900]]}
    steps = [(1, 0, []), (4, 100, [[OURS, 70], [ANOTHERS, 5]]), (5, 50, [[OURS, 20]])]
    usage = samples(monkeypatch, 2, *((t, others, {"use": u, "holders": h}, others) for t, u, h in steps))
    assert figures(usage) == [(pytest.approx(0.7), 70), (0, 0)]


@pytest.mark.parametrize(
    ("asked", "state", "expected"),
    [
        (1, {"holders": [[OURS, 7]]}, [(None, 7)]),  # MIG
        (1, {"use": 40, "used": 9, "holders": [[OURS, None]]}, [(0.4, 9)]),  # WSL
        (1, {"use": 40, "used": 9, "holders": [[UNKNOWN_HERE, 7]]}, [(0.4, 9)]),  # a container
        (2, {"use": 40, "used": 9, "holders": [[UNKNOWN_HERE, 7]]}, [(None, None)]),
        (1, {}, [(None, None)]),
        (0, {"use": 40, "holders": [[ANOTHERS, 7]]}, []),
    ],
)
def test_what_is_not_known_is_never_zero(monkeypatch, asked, state, expected):
    assert figures(samples(monkeypatch, asked, (1, state))) == expected


def test_five_idle_minutes_are_told_unless_the_use_is_unknown(monkeypatch):
    busy, idle, unknown = ({"holders": [[OURS, 7]]} | each for each in ({"use": 9}, {"use": 0}, {}))
    assert not summary.idle_gpus(samples(monkeypatch, 1, (400, idle), (401, busy), (700, idle)))
    assert not summary.idle_gpus(samples(monkeypatch, 1, (400, unknown)))
    (said,) = summary.idle_gpus(samples(monkeypatch, 2, (1, busy, busy), (400, busy, idle)))
    assert "1 of its 2 GPUs idle for 6m" in said


@pytest.mark.filterwarnings("ignore:The job asks")
def test_a_job_that_ends_without_having_used_a_gpu_says_so(store_dir, monkeypatch):
    def take_one():
        if os.getenv("RANK", "0") == "0":
            show({"use": 50, "holders": [[os.getpid(), 1 << 30]]}, {"holders": []})

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    for options in ({}, {"ranks": 2}):
        show({"holders": []}, {"holders": []})
        job = nbexec.Executor(gpus=2, **options).submit(take_one)
        with pytest.warns(match="did not use 1 of its 2 GPUs"):
            job.result()
        assert [each["peak_memory"] for each in job.as_dict()["gpus_used"]] == [1 << 30, 0]
        assert "(peak 1 GiB)" in summary.JobView(job).line().replace("1.0 GiB", "1 GiB")
