"""The commands that only read the store, run in this process."""

import gc
import json

import pytest

from nbexec.cli import main
from tests.support.folders import done, new_job, raised

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _two_jobs(own_store):
    new_job("good").conclude(1, done())
    new_job("bad").conclude(1, raised("ValueError", "\x1b[2Jno"))
    yield
    gc.enable()  # `ls` expects its process to end


def test_ls_lists_the_oldest_first_and_sends_the_terminal_no_orders(capsys):
    assert main(["ls"]) == 0
    shown = capsys.readouterr().out
    rows = [line.split()[1:3] for line in shown.splitlines()]
    assert rows == [["NAME", "STATE"], ["good", "done"], ["bad", "failed"]]
    assert "ValueError" in shown and "\x1b" not in shown


def test_ls_chooses_by_state(capsys):
    assert main(["ls", "--json", "--state", "failed"]) == 0
    assert [each["name"] for each in json.loads(capsys.readouterr().out)] == ["bad"]


def test_show_ends_with_the_traceback(capsys):
    assert main(["show", "bad"]) == 0
    assert "\n\nTraceback\nValueError" in capsys.readouterr().out


def test_the_exit_code_tells_a_failed_job_from_a_missing_one():
    assert [main(["wait", name]) for name in ("good", "bad", "absent")] == [0, 1, 2]
