"""Values, code and commits as a job's JSON has them."""

import datetime
import functools
import json
import math
import subprocess
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nbexec.configuration.secrets import Secrets
from nbexec.functions import describing
from nbexec.objects.descriptions import describe, describe_all, scalars_in
from nbexec.system import git


def test_a_description_is_strict_json_that_gives_the_scalars_back():
    values = {"n": 7, "lr": np.float32(0.5), "ok": np.bool_(True), "opt": "adam", "none": None}
    values |= {"loss": -math.inf, "day": datetime.date(2020, 1, 2), "path": Path("a/b"), "np": np}
    values |= {"cfg": {"depth": 3, "inner": {"rate": np.array(0.25)}, "rows": [1]}}
    values |= {"long": "x" * 5000, "huge": 10**5000, "raw": b"\xff", "half": "\udcff"}
    described = json.loads(json.dumps(describe_all(values), allow_nan=False))
    assert scalars_in(described) == {
        **{"n": 7, "lr": 0.5, "ok": True, "opt": "adam", "none": None, "loss": -math.inf},
        **{"day": "2020-01-02", "path": "a/b", "cfg.depth": 3, "cfg.inner.rate": 0.25},
    }
    assert described["long"].keys() == {"type", "size"} and "np" not in described


def test_a_size_is_near_the_truth_and_nothing_of_the_values_is_run():
    class Model:
        def __init__(self):
            self.layers, self.itself = [np.ones(1000) for _ in range(500)], self

        def __getattr__(self, name):
            asked.append(name)
            raise AttributeError(name)

    asked, row = [], np.ones(100_000)
    assert describe(row) == {"type": "numpy.ndarray", "size": 800_000}
    assert describe(pd.DataFrame({"a": row}))["size"] == 800_000
    assert 3.5e6 < describe(Model())["size"] < 4.5e6 and not asked
    assert 800_000 < describe([row] * 1000)["size"] < 820_000
    assert describe([[[float(i)] for i in range(90)] for _ in range(90)])["may_be_larger"]


def test_a_functions_code_arguments_and_results_are_named():
    def scaled(x, factor=2):
        return x * factor

    class Scorer:
        def __call__(self, rows):
            return len(rows)

    assert describing.source_of(functools.partial(scaled, factor=3)) == (
        "def scaled(x, factor=2):\n    return x * factor"
    )
    assert describing.source_of(Scorer()).startswith("def __call__(self, rows):")
    assert describing.source_of(math.sqrt) == "math.sqrt"
    assert describing.Arguments(functools.partial(scaled, 4)).of([((5,), {})]) == {"x": 4, "factor": 5}
    assert describing.Arguments(max).of([((1, 2), {"key": None})]) == {"arg0": 1, "arg1": 2, "key": None}
    assert describing.describe_result(namedtuple("Fit", "loss steps")(0.5, 3)) == {"loss": 0.5, "steps": 3}
    assert describing.describe_result(dict.fromkeys(range(10_000)))["result"]["type"] == "dict"


def test_a_secret_is_hidden_wherever_it_stands_and_common_values_spoil_no_code(tmp_path):
    key = "hf_9a8b\\7c6d"
    known = Secrets(
        {"KEY": key, "PIN": "4711", "SHLVL": "1", "ENV": "analysis", "HOME": str(tmp_path)}.items()
    )
    assert known.in_code(f"login({key!r}, '4711')\n!curl -H {key} --pin=4711") == (
        "login('<$KEY>', '<$PIN>')\n!curl -H <$KEY> --pin=<$PIN>"
    )
    innocent = f"analysis = load('{tmp_path}/data.csv', '1', n=47110)"
    assert known.in_code(innocent) == innocent
    values = {"a": key, "b": f"https://me:{key}@host", "c": {"pin": "4711", key: 1, "n": 2}, "d": Path(key)}
    described = known.in_descriptions(describe_all(values | {"e": "1", "f": "adam"}))
    assert scalars_in(described) == {"c.<$KEY>": 1, "c.n": 2, "f": "adam"}


@pytest.mark.slow
def test_the_commit_is_gits_own(tmp_path):
    def run(*words, folder=tmp_path / "repo"):
        settings = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *settings, *words], cwd=folder, text=True).strip()

    (inside := tmp_path / "repo" / "notebooks").mkdir(parents=True)
    run("init", "-q")
    assert git.commit_of(str(inside)) == ""
    for step in (["pack-refs", "--all"], ["pack-refs", "--all"], ["checkout", "-q", "--detach"]):
        run("commit", "-q", "--allow-empty", "-m", "more")
        assert git.commit_of(str(inside)) == run("rev-parse", "HEAD")
        run(*step)
        assert git.commit_of(str(inside)) == run("rev-parse", "HEAD")
    run("worktree", "add", "-q", "-b", "other", tmp_path / "tree", "HEAD~1")
    assert git.commit_of(str(tmp_path / "tree")) == run("rev-parse", "HEAD~1")
