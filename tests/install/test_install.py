"""Installed as a stranger would: into an empty environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import lowest
from tests.support.kernel import Kernel
from tests.support.rigs import require

ROOT = Path(__file__).parents[2]


def run(*argv, cwd=None):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("variable", "source", "pins"),
    [("NBEXEC_OLDEST_PYTHON", "wheel", lowest.pins()), ("NBEXEC_NEWEST_PYTHON", "git", [])],
    ids=["wheel-oldest", "git-newest"],
)
@pytest.mark.slow
def test_a_fresh_install_runs_a_cell(tmp_path, variable, source, pins):
    require(variable in os.environ, f"set {variable} to the interpreter to install into")
    copy = tmp_path / "source"
    for name in ("nbexec", "nbexec-lab"):
        shutil.copytree(
            ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "node_modules")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Add"],
        ):
            run("git", *command, cwd=copy)
        target = f"git+file://{copy}"
    python = tmp_path / "env" / "bin" / "python"
    run(os.environ[variable], "-m", "venv", tmp_path / "env")
    run(python, "-m", "pip", "install", "--no-compile", target, *pins)
    shutil.rmtree(copy)
    assert (tmp_path / "env/share/jupyter/labextensions/nbexec/static/remoteEntry.js").exists()
    assert (tmp_path / "env/etc/jupyter/jupyter_server_config.d/nbexec.json").exists()
    (work := tmp_path / "work").mkdir()
    with Kernel(work, python=str(python)) as kernel:
        kernel.run("import nbexec, enum\nclass Color(enum.Enum): RED = 1")
        kernel.run("seen = []\ndef see(): seen.append(Color.RED)")
        kernel.run("%%submit\nsee(); y = len(seen) + 1; print('from', 'the job')")
        assert kernel.value("y, seen[0] is Color.RED, nbexec.submit(abs, -3).result()") == (2, True, 3)
        assert kernel.value("nbexec.__file__").startswith(str(tmp_path / "env"))
        kernel.shows("from the job")
    assert "Everything works" in run(python.with_name("nbexec"), "doctor", cwd=work)
