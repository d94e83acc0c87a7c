"""With no widgets: runs with no user, terminal IPython and scripts."""

import os
import re
import sys

import pexpect
import pytest

import nbexec
from tests.notebook.screen import VIEW, Screen


@pytest.fixture
def terminal(tmp_path):
    children = []

    def start(*argv):
        places = dict.fromkeys(("IPYTHONDIR", "XDG_CONFIG_HOME"), str(tmp_path))
        env = {**os.environ, **places, "NBEXEC_HOME": str(tmp_path / "store"), "TERM": "xterm"}
        children.append(
            pexpect.spawn(sys.executable, list(argv), cwd=tmp_path, env=env, encoding="utf-8", timeout=90)
        )
        return children[-1]

    yield start
    (tmp_path / "go").touch()
    for child in children:
        child.close(force=True)


SLOW = """
import nbexec, os, time
def slow():
    nbexec.progress(1, 4)
    while not os.path.exists("go"):
        time.sleep(0.01)
    return 42
"""


def test_a_long_wait_on_a_terminal_shows_a_bar_and_erases_it(terminal, resume):
    script = terminal("-c", SLOW + "print('got', nbexec.submit(slow).result())")
    script.expect_exact("slow: running [#####---------------] 1/4")
    resume("go")
    script.expect_exact("\r\x1b[Kgot 42")


def test_a_wait_that_is_not_on_a_terminal_is_silent(store_dir, capfd):
    job = nbexec.Executor(hold=True).submit(int)
    assert job.wait(timeout=1.5) == "held"
    assert capfd.readouterr().err == ""


def test_terminal_ipython_gets_lines_of_text(terminal, resume, tmp_path):
    (tmp_path / "setup.py").write_text(SLOW)
    ipython = terminal("-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor", "--ext=nbexec")
    for line in ("from setup import slow", "%%submit -n fit", "print('job', 'says'); v = slow()", "", ""):
        ipython.sendline(line)
    ipython.expect(r"fit \(\w+\): (queued|running|waiting)")
    ipython.sendline("print('value', v)")
    resume("go")
    ipython.expect(r"(?s)fit \(\w+\): done.*job says.*value 42")
    ipython.sendline("%jobs")
    ipython.expect(r"\w{12}  fit  done")


@pytest.mark.kernel_matrix
def test_with_no_user_an_overlapping_jobs_output_is_sent_while_a_cell_runs(kernel, run, resume):
    card = run("%%submit --no-wait\npause('go'); print('late'); v = 1", headless=True)
    assert not any(VIEW in bundle for bundle in card.bundles)
    resume("go")
    card.shows("done")
    # nbclient reads only the messages of the cell that is running.
    assert "late" in kernel.run("pass", headless=True).text


@pytest.mark.kernel_matrix
def test_wait_streams_ordinary_output_and_an_interrupt_hands_the_rest_to_the_card(kernel, resume):
    cell = kernel.start("%%submit --wait\nprint('ear' + 'ly'); pause('go'); print('late'); v = 1")
    kernel.until(lambda: cell.stdout == "early\n")
    kernel.interrupt()
    kernel.finish(cell)
    resume("go")
    card = Screen(kernel, cell)
    card.shows("done.*late")
    assert len(re.findall("early", card.text)) == 1
