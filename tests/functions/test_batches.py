"""`map` gives what a process pool gives, however its items are batched."""

import collections
import functools
import gc
import gzip
import itertools
import os
import signal
import time
import types
import warnings
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON


def mapped(fn, *iterables, **options):
    """With a limit of one, there are four batches."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return list(nbexec.Executor(limit=1).map(fn, *iterables, timeout=SOON, **options))


def test_no_item_sees_what_another_did_to_their_arguments():
    def fit(model, step):
        model.steps.append(step)
        return model

    def steps(fn, *iterables):
        return [model.steps for model in mapped(fn, *iterables, range(16))]

    model, other, alone = (
        types.SimpleNamespace(steps=[]),
        types.SimpleNamespace(steps=[]),
        [[n] for n in range(16)],
    )
    assert steps(fit, itertools.repeat(model)) == alone
    assert steps(fit, itertools.cycle([model, other])) == alone
    assert steps(functools.partial(fit, model)) == alone
    assert steps(lambda step: fit(model, step)) == alone
    assert steps(lambda cfg, step: fit(cfg["model"], step), [{"model": model} for _ in range(16)]) == alone
    assert steps(fit, itertools.repeat(nbexec.submit(lambda: model))) == alone


def test_a_later_item_does_not_change_an_earlier_result():
    def late(shared, number):
        shared += [number] * (number % 4 == 3)
        return shared

    assert mapped(late, itertools.repeat([]), range(16)) == [[n] * (n % 4 == 3) for n in range(16)]


def test_nor_one_that_is_a_part_or_a_view_of_what_they_share():
    def late(shared, number):
        shared["log"] += [number] * (number % 4 == 3)
        shared["array"][0] = number % 4 == 3
        return shared["log"], shared["array"][:1]

    got = mapped(late, itertools.repeat({"log": [], "array": np.zeros(3)}), range(16))
    assert [len(log) + view[0] for log, view in got] == [0, 0, 0, 2] * 4


def test_a_callable_object_loads_its_model_once_a_batch():
    class Predictor:
        model = None

        def __call__(self, _):
            self.model = self.model or os.urandom(8)
            return self.model

    assert len(set(mapped(Predictor(), range(16)))) == 4


def test_a_large_array_that_one_item_writes_to():
    def total(array, step):
        array[0] += step == 2
        return array.sum()

    assert mapped(total, itertools.repeat(np.zeros(300_000)), range(16)) == [0, 0, 1] + [0] * 13


def test_what_is_only_read_is_not_copied():
    assert len(set(mapped(id, [{"a": [1]}] * 16)[:4])) == 1


def test_the_items_of_a_chunk_share_as_in_a_process_pool():
    assert mapped(lambda shared: shared.append(1) or len(shared), [[]] * 4, chunksize=2) == [1, 2, 1, 2]


def test_items_stay_apart_however_long_the_comparing_takes():
    class Slow(list):
        def __reduce__(self):
            if "NBEXEC_JOB_ID" in os.environ:
                time.sleep(0.1)
            return Slow, (list(self),)

    def step(shared, number):
        shared += [number] * (number == 4)
        return len(shared)

    with pytest.warns(UserWarning, match="most of its time on comparing.*pass `chunksize`"):
        got = list(nbexec.Executor(limit=1).map(step, [Slow()] * 32, range(32)))
    assert got == [number == 4 for number in range(32)]


def test_a_retried_batch_gives_each_item_its_own_checkpoint():
    def work(item):
        step = nbexec.restore(0) + 1
        nbexec.checkpoint(step)
        if (item, step) == (1, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return step

    assert list(nbexec.Executor(retries=1).map(work, range(3), chunksize=3, timeout=SOON)) == [1, 2, 1]


def test_restoring_this_very_runs_checkpoint_is_pointed_out():
    job = nbexec.submit(lambda: (nbexec.restore(0), nbexec.checkpoint(1), nbexec.restore(0)))
    assert job.result(SOON) == (0, None, 1)
    assert job.stderr.count("this very run saved") == 1


@pytest.mark.parametrize("hold", [set, collections.deque, lambda jobs: dict(enumerate(jobs)).values()])
def test_jobs_in_other_containers_stand_for_their_results(hold):
    assert nbexec.submit(sum, hold([nbexec.submit(abs, -n) for n in (1, 2)])).result(SOON) == 3


def test_files_left_open_are_whole_when_the_job_is_done(tmp_path):
    def write():
        os.left_open = open(tmp_path / "a.txt", "w"), gzip.open(tmp_path / "a.gz", "wt")  # noqa: SIM115
        for file in os.left_open:
            file.write("abc")

    nbexec.submit(write).result(SOON)
    assert (
        (tmp_path / "a.txt").read_text()
        == gzip.decompress((tmp_path / "a.gz").read_bytes()).decode()
        == "abc"
    )


def test_an_argument_that_cleans_up_lives_until_its_job_has_ended(tmp_path):
    job = nbexec.Executor(hold=True).submit(lambda d: os.path.isdir(d.name), TemporaryDirectory(dir=tmp_path))
    gc.collect()
    job.release()
    assert job.result()
