"""`--quick` itself, on a small suite of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import contextlib, os, threading, pytest
from tests.support.kernel import Kernel

def test_plain(): pass
def test_with_a_store(store_dir): pass
@pytest.mark.quick
def test_joins(store_dir): pass
@pytest.mark.slow
def test_stays_out(): pass
def test_kernel(tmp_path): Kernel(tmp_path).close()
def test_hidden():
    def start():
        with contextlib.suppress(BaseException): os.system("true")
    (thread := threading.Thread(target=start)).start(); thread.join()
"""


@pytest.mark.slow
def test_it_chooses_by_fixtures_and_marks_and_fails_a_test_that_starts_a_process(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    argv = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--quick", "-rA", tmp_path]
    argv += ["--basetemp", tmp_path / "scratch"]
    said = subprocess.run(argv, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    lines = [line.split() for line in said.splitlines() if line.startswith(("PASSED", "FAILED", "ERROR"))]
    ends = {words[1].rpartition("::test_")[2]: words[0] for words in lines}  # the last word on each counts
    assert ends == {"plain": "PASSED", "joins": "PASSED", "kernel": "FAILED", "hidden": "ERROR"}, said
