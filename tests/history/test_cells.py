"""Where a notebook's variables came from, and what has changed since."""

import json
import os
from pathlib import Path

import pytest

from tests.support.disks import holding
from tests.support.kernel import Kernel
from tests.support.programs import cli

PREP = "rows = np.loadtxt('data.csv') * SCALE\ncount = len(rows)"
FIT = "score = float(helper.mean(rows) + weights.sum() + offset())\nPath('score.txt').write_text(str(score))"
CLEAN = "from nbexec.store import cleanup, current_store; cleanup.trim(current_store(), 0, 0)"


def why(kernel, name):
    return kernel.run(f"%jobs why {name}").stdout


def facts(kernel, name):
    return kernel.value(f"nbexec.get_job({name!r}).as_dict()")


def in_json(store, text):
    return holding(store, text, "*.json*")


@pytest.mark.slow
def test_why_names_the_job_its_inputs_and_each_change(tmp_path):
    secret, notebook = os.urandom(8).hex(), tmp_path / "study.ipynb"
    (tmp_path / "data.csv").write_text("1\n2\n3\n")
    (tmp_path / "helper.py").write_text("def mean(rows): return rows.mean()")
    with Kernel(tmp_path, env={"JPY_SESSION_NAME": str(notebook), "TOKEN": secret}) as kernel:
        kernel.run("import nbexec, helper, numpy as np\nfrom pathlib import Path\nSCALE, BIAS = 2, 1")
        kernel.run("weights = np.zeros(4)\ndef offset(): return BIAS")
        kernel.run(f"%%submit -n prep --hold\n{PREP}")
        kernel.run(f"%%submit -n fit\n{FIT}", cell_id="fit")
        assert "`score` is to be set by job 'fit'" in why(kernel, "score")
        kernel.run("%jobs release prep")
        assert kernel.value("score") == 5.0
        fit, prep = facts(kernel, "fit"), facts(kernel, "prep")
        assert (fit["source"].strip(), fit["notebook"], fit["outputs"]["score"]) == (FIT, str(notebook), 5.0)
        assert (prep["inputs"], prep["outputs"]["count"], prep["files_read"]) == (
            {"SCALE": 2},
            3,
            ["data.csv"],
        )
        assert fit["inputs"]["rows"] == {"type": "numpy.ndarray", "size": 24} and fit["inputs"]["BIAS"] == 1
        told = why(kernel, "score")
        assert f"`score` was made by job 'fit' ({fit['id']})" in told and "helper.mean(rows)" in told
        assert f"rows = <numpy.ndarray, 24 B>, from job 'prep' ({prep['id']})" in told
        assert "Files written:\n    score.txt\nNothing that it used has changed since." in told

        kernel.run("weights[0] = BIAS = 3\ndef offset(): return -BIAS\nPath('score.txt').write_text('?')")
        (tmp_path / "helper.py").write_text("def mean(rows): return 0")
        (tmp_path / "data.csv").write_text("1\n2\n4\n")
        cell = {"cell_type": "code", "id": "fit", "source": "%%submit -n fit\nscore = 0"}
        notebook.write_text(json.dumps({"cells": [cell]}))
        assert why(kernel, "score").partition("Changed since:\n")[2].split("\n    ") == [
            "    its cell has other code in the saved notebook",
            "`BIAS` was 1, and is 3 now",
            "`offset` has another value",
            "`weights` has another value",
            "helper.py has changed",
            "score.txt is not as that job left it\n",
        ]
        assert why(kernel, "count").endswith("Changed since:\n    data.csv has changed\n")
        kernel.run("count = 17; rows[0] = 0")
        assert "`rows` itself may have been changed in place, by a plain cell" in why(kernel, "rows")
        assert "`count` is no job's value now" in why(kernel, "count") and "plain cell" in why(
            kernel, "SCALE"
        )
        assert "Did you mean 'score'" in kernel.run("%jobs why scor", check=False).error

        failed = kernel.run(f"%%submit --wait\ntoken = {secret!r}; int(token + '!')", check=False)
        assert "ValueError" in failed.error and "<$TOKEN>!" in kernel.value("nbexec.jobs()[-1].reason")
        assert kernel.value("nbexec.jobs()[-1].source").startswith("token = '<$TOKEN>';")
        kernel.run("%%submit -n grid --wait --each k=[1,2]\nscaled = k * SCALE")
        assert kernel.value("nbexec.history('grid')[['k', 'SCALE', 'scaled']].values.tolist()") == [
            [1, 2, 2],
            [2, 2, 4],
        ]
        assert "made by the sweep 'grid'" in (told := why(kernel, "scaled")) and "k = each of 1, 2" in told
        kernel.run("%%submit -n load --on warm --wait\nbig = np.ones(100_000)")
        kernel.run("%%submit -n total --on warm --wait\ntotal = float(big.sum())")
        assert "big = <numpy.ndarray, 781.2 KiB>, from job 'load'" in why(kernel, "total")
        kernel.run("assert big.sum() == total\n%jobs cancel warm")
        assert "`big` was made by job 'load'" in why(kernel, "big")
        assert not in_json(tmp_path / ".nbexec", secret)

        kernel.run("%%submit -n make --hold\nlog = [[1]]")
        kernel.run("%%submit -n grow\nlog[0].append(SCALE)")
        kernel.run("%jobs release make")
        kernel.run("assert log == [[1, 2]]; nbexec.get_job('grow').pin()")

        kernel.restart()
        kernel.run("%jobs resume")
        for _ in ("in the store", "here"):
            assert "`scaled` was made by the sweep 'grid'" in (told := why(kernel, "scaled score"))
            assert "`score` was made by job 'fit'" in told and "`rows`" not in told
            kernel.run("assert (scaled, score) == ([2, 4], 5.0)")

        kernel.restart()
        kernel.run(CLEAN)
        assert kernel.value("__import__('nbexec').get_job('grow').result()") == {"log": [[1, 2]]}
        told = why(kernel, "rows")
        assert "This kernel has no `rows`. It was made by job 'prep'" in told and "dropped its values" in told
        assert "SCALE = 2" in told and "data.csv has changed" in told
        kernel.run("__vsc_ipynb_file__ = 'another.ipynb'")
        assert "no job of this notebook" in kernel.run("%jobs why rows", check=False).error


@pytest.mark.ssh
@pytest.mark.slurm
def test_a_job_on_slurm_behind_host_remembers_alike(sshd, slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secret, there = os.urandom(8).hex(), f"--host cluster -b slurm --setup '. {slurm.folder}/env' --wait"
    Path("data.csv").write_text("1\n2\n3\n")
    Path("helper.py").write_text("def first(rows): return rows[0]")
    with Kernel(tmp_path, env={"TOKEN": secret}) as kernel:
        kernel.run("import nbexec, os, numpy as np\nfrom pathlib import Path\nSCALE = 2")
        kernel.run("import helper\nkeys = [os.environ['TOKEN']]")
        writes = "np.save('rows', rows); Path('large').write_bytes(bytes(17 << 20)); key = helper.first(keys)"
        kernel.run(f"%%submit -n prep {there}\n{PREP}\n{writes}")
        found = facts(kernel, "prep")
        assert (found["inputs"]["SCALE"], found["outputs"]["count"]) == (2, 3)
        assert (found["files_read"], found["files_written"]) == (["data.csv"], ["large", "rows.npy"])
        assert kernel.value("key") == secret and not in_json(tmp_path / ".nbexec", secret)
        assert why(kernel, "count").endswith("Nothing that it used has changed since.\n")
        assert f"job 'prep' ({found['id']}).\nIt is unchanged since." in cli("which", "rows.npy").stdout
        assert "It is still on cluster" in cli("which", "large").stdout
        assert "the only copy of large" in cli("rm", "prep").stderr

        Path("data.csv").write_text("5\n")
        Path("rows.npy").write_text("")
        Path("helper.py").write_text("")
        kernel.run(CLEAN)
        assert "helper.py has changed" in why(kernel, "count")
        assert "data.csv has changed\n    rows.npy is not as that job left it" in why(kernel, "count")
        assert "It has changed since." in cli("which", "rows.npy").stdout
        assert cli("rm", "prep", "--force").stdout.startswith("Removed 1 job(s)")
        assert "has been removed from the store" in why(kernel, "count")
