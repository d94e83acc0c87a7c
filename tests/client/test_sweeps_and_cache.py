import functools
import os
import time
from pathlib import Path

import numpy as np
import pytest

import nbexec
from nbexec.testing import work
from tests.support.disks import size_of
from tests.support.programs import script


def test_shared_inputs_are_stored_once(store_dir):
    array, words = np.arange(1 << 18), [str(n) for n in range(50_000)]
    group = nbexec.Executor().sweep(lambda n, w: int(array[n]) + len(w), range(20), [words] * 20)
    assert group.results() == [n + 50_000 for n in range(20)]
    assert size_of(store_dir) < 2 * array.nbytes


def test_a_crash_spoils_no_other_item():
    group = nbexec.Executor().sweep(lambda n: work.crash("segfault") if n == 3 else n, range(10))
    assert group.wait(120) and group.counts() == {"done": 9, "failed": 1} and group.counts()["held"] == 0
    with pytest.raises(nbexec.JobFailed, match="SIGSEGV"):
        group.results()
    assert [job.result() for job in group[4:]] == [4, 5, 6, 7, 8, 9]


def test_a_mended_sweep_is_found_again_by_another_process():
    group = nbexec.Executor(name="grid").sweep(functools.partial(work.fail_without, "OK"), range(3))
    group.wait()
    untouched = group[0]
    assert len(group.retry_failed(env={"OK": "1"})) == 1 and group[0] is untouched
    assert nbexec.get_group("grid") is group and nbexec.get_job("grid[1]") is group[1]
    assert script("print(nbexec.get_group('grid').results())") == "[0, 10, 20]"
    with pytest.raises(LookupError, match="is a sweep"):
        nbexec.get_job("grid")


def test_cancel_and_the_empty_sweep(gate):
    group = nbexec.Executor().sweep(gate.block, range(30))
    gate.await_entered()
    assert not group.wait(0.01)
    group.cancel()
    assert group.counts() == {"cancelled": 30}
    assert nbexec.Executor().sweep(abs, []).results() == []


def test_equal_calls_are_never_merged_without_cache():
    assert len({nbexec.submit(time.time_ns).result() for _ in range(2)}) == 2


PROGRAM = """
    import dataclasses, helper
    SCALE = {scale}
    @dataclasses.dataclass
    class Config:
        tags: set
        def size(self): return len(self.tags) + {method}
    def inner(config): return config.size() * SCALE + {inner}
    def outer(config):
        open("runs", "a").write("x")
        return inner(config) + helper.V, config
    given = Config({{"alpha", "beta", "gamma", "delta"}})
    value, config = nbexec.Executor(cache=True).submit(outer, given).result()
    print(value, config == given)
"""


def test_the_cache_hits_across_processes_and_misses_on_any_change():
    def run(seed, module=0, scale=1, method=0, inner=0):
        Path("helper.py").write_text(f"V = {module}\n")
        env = {**os.environ, "PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
        said = script(PROGRAM.format(scale=scale, method=method, inner=inner), env=env)
        return said, len(Path("runs").read_text())

    assert [run(1), run(2)] == [("4 True", 1)] * 2
    changed = [run(3, module=10), run(3, scale=2), run(3, method=1), run(3, inner=2)]
    assert changed == [("14 True", 2), ("8 True", 3), ("5 True", 4), ("6 True", 5)]
    assert run(4) == ("4 True", 5)


def test_a_hit_is_a_job_of_its_own_with_its_own_copy():
    def noisy():
        print("ran")
        return [time.time_ns()]

    ex = nbexec.Executor(cache=True)
    first = ex.submit(noisy)
    value = first.result().pop()
    second = ex.options(name="again").submit(noisy)
    assert (second.result(), second.stdout, second.attempts) == ([value], "ran\n", 0)
    assert second.as_dict()["cached_from"] == first.id
    assert ex.options(env={"A": "1"}).submit(noisy).result() != [value]


def test_a_cached_chain_hits_and_failures_and_random_draws_do_not():
    ex = nbexec.Executor(cache=True)
    chains = [ex.submit(lambda n: (n, time.time_ns()), ex.submit(time.time_ns)).result() for _ in range(2)]
    assert chains[0] == chains[1]
    ex.submit(work.invert, 0).exception()
    again = ex.submit(work.invert, 0)
    assert again.wait() == "failed" and again.attempts == 1

    def draw():
        return np.random.rand()

    np.random.seed(0)
    first, second = ex.submit(draw).result(), ex.submit(draw).result()
    np.random.seed(1)
    assert ex.submit(draw).result() != first
    np.random.seed(0)
    repeated = ex.submit(draw)
    assert first != second and (repeated.result(), repeated.attempts) == (first, 0)
