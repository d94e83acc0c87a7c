"""What JupyterLab shows of a resident, a wait, a warning and a transparent figure."""

import re

import pytest

from tests.notebook.browser import button, expect, serve
from tests.notebook.conftest import PRELUDE

pytestmark = pytest.mark.browser
SETUP = f"{PRELUDE}%load_ext nbexec\nimport numpy as np"


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("lab")) as lab, lab.notebook("words") as notebook:
        notebook.run(SETUP)
        yield notebook


def test_a_resident_is_shown_and_released(notebook):
    cards = notebook.run("%%submit --on gpu --time 1h\nweights = np.ones(2**20)\nloss = 0.5")
    expect(cards).to_contain_text(re.compile(r"gpu.*resident.*running.*left.*idle for.*holds.*8 MiB", re.S))
    expect(cards).to_contain_text(re.compile("came back.*loss.*stayed on the resident.*weights", re.S))
    expect(button(cards, "Release")).to_be_visible()
    board = notebook.run("%jobs")
    expect(board).to_contain_text(re.compile("gpu.*resident.*holds weights", re.S))
    button(board, "Release").click()
    expect(cards).to_contain_text("It saved `weights`")
    expect(board).to_contain_text(re.compile("gpu.*released.*saved weights", re.S))
    expect(notebook.run("print(weights.sum())")).to_contain_text("1048576.0")

    notebook.reopen_with_a_new_kernel()
    notebook.run(SETUP)
    expect(said := notebook.run("weights")).to_contain_text("%jobs attach")
    notebook.run(re.search(r"%jobs attach \w+", said.inner_text())[0])
    expect(notebook.run("print(weights.sum())")).to_contain_text("1048576.0")


def test_a_figure_in_the_dark_a_wait_and_a_warning(notebook):
    notebook.theme("Dark")
    card = notebook.run("""%%submit --cpus 999
import matplotlib.pyplot as plt
plt.figure(figsize=(2, 1), facecolor="none"); plt.plot([0, 1]); plt.show()
pause("go")""")
    warning = card.locator("[data-mime-type='application/vnd.jupyter.stderr']").first
    expect(warning).to_have_text(re.compile(r"^nbexec: The job asks this machine for 999 CPUs[^\n]*\s*$"))
    expect(card.locator(".nbexec-card img")).to_have_css("background-color", "rgb(255, 255, 255)")
    notebook.run("nbexec.Executor(cpus=999).submit(pause, 'go').wait('running');")
    expect(notebook.run("%%submit\npass")).to_contain_text("waits for free CPUs")
    (notebook.path.parent / "go").touch()
    expect(card.locator("img.jp-needs-light-background")).to_be_visible()
