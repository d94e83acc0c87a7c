"""A user comes back to a notebook whose tab and kernel were gone. Each test has a server of its own."""

import os
import re

import pytest

from nbexec.testing.gate import until
from tests.notebook.browser import button, expect, serve
from tests.notebook.extension import SETUP, job_named, saved_outputs, wait_for_end
from tests.support import account
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401

pytestmark = pytest.mark.browser

# Interpreters that have a JupyterLab, and nbexec from a wheel. CI gives the oldest, and then the newest.
LABS = [each for each in os.environ.get("NBEXEC_TEST_LABS", "").split(os.pathsep) if each] or [None]
SHOWS_MUCH = """\
print("before", end="\\n\\n")
pause("go")
import matplotlib.pyplot as plt
from IPython.display import JSON, HTML, Markdown, clear_output
for n in range(3):
    plt.plot([0, n]); plt.show()
    display(Markdown(f"| a | b |\\n|-|-|\\n| $5 | ${n} |"), JSON({"n": n}, expanded=True))
    print("warned", n, file=sys.stderr, flush=True)
display(HTML("old"), display_id=True).update(HTML("<u>new</u>"))
answer = 6 * 7
answer"""


def without_counts(outputs):
    return [{key: value for key, value in each.items() if key != "execution_count"} for each in outputs]


@pytest.mark.parametrize(
    ("python", "app"),
    [*((python, "lab") for python in LABS), (LABS[-1], "notebook")],
    ids=[*(f"lab{number}" for number in range(len(LABS))), "notebook"],
)
def test_run_all_close_the_tab_shut_the_kernel_down_and_come_back(tmp_path, python, app):
    first = f"{SETUP}\nimport matplotlib.pyplot"  # which may say that it is building its cache of fonts
    cells = [first, "pause('closed')", f"%%submit -n long\n{SHOWS_MUCH}", SHOWS_MUCH]
    with serve(tmp_path, env={"NBEXEC_HOME": None}, server_python=python) as lab:
        with lab.notebook("night", app, cells=cells) as notebook:
            notebook.page.wait_for_function(
                "jupyterapp.shell.currentWidget.model.metadata.language_info?.version"
            )
            notebook.save()
            notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            expect(notebook.page.locator(".jp-InputPrompt").first).to_contain_text("[1]")
        (lab.root / "closed").touch()  # so no page has seen the card, and the file does not name it
        job = job_named(lab.root, "long")
        until(lambda: any(job.glob("card-*.json")))
        lab.shut_down_kernels()
        (lab.root / "go").touch()
        wait_for_end(job)

        with lab.notebook("night", app, height=2500, cells=None) as notebook:
            card = notebook.area(2)
            expect(card).to_contain_text(re.compile(r"long\s+done.*%jobs attach.*before.*new.*42", re.S))
            expect(card.locator("img")).to_have_count(3)
            expect(card.locator("table")).to_have_count(3)
            until(lambda: saved_outputs(notebook.path, 2))  # with no save of the user's
            notebook.run(SETUP)
            notebook.run(SHOWS_MUCH)
            notebook.save()
            assert without_counts(saved_outputs(notebook.path, 2)) == without_counts(
                saved_outputs(notebook.path, -1)
            )
            assert saved_outputs(notebook.path, 2)[-1].execution_count == 3

            notebook.page.evaluate("jupyterapp.shell.activateById('nbexec-jobs')")
            expect(notebook.page.locator(".nbexec-job")).to_have_text([re.compile(r"long\s+done")])


@pytest.mark.ssh
def test_a_job_behind_host_is_stopped_with_no_kernel_and_followed_by_a_new_one(sshd, tmp_path):
    with account.users_folder() as shared, serve(tmp_path) as lab, lab.notebook("far") as notebook:
        notebook.run(f"{SETUP}\ngate = {str(shared / 'go')!r}")
        stopped = notebook.run("%%submit --host cluster\nprint('far', 'away'); time.sleep(600)")
        expect(stopped).to_contain_text("far away")
        later = notebook.run("%%submit --host cluster -n later\npause(gate); print('came', 'home')")
        expect(later).to_contain_text("running")
        lab.shut_down_kernels()
        expect(stopped).to_contain_text("the last news from cluster")
        button(stopped, "Stop").click()
        expect(stopped).to_contain_text(re.compile("stopped by the user.*far away", re.S))
        until(lambda: not lab.api("api/kernels")[1])  # the one that took the request there
        (shared / "go").touch()
        notebook.save()
        notebook.reload()
        expect(later).to_contain_text(re.compile("done.*came home", re.S))
