"""A resident's card and its row in the dashboard, in JupyterLab."""

import re

import pytest

from tests.notebook.browser import button, expect, serve

pytestmark = pytest.mark.browser


def test_a_resident_is_shown_and_released(tmp_path):
    with serve(tmp_path) as lab, lab.notebook("resident") as notebook:
        notebook.run("%load_ext nbexec\nimport numpy as np")
        cards = notebook.run("%%submit --on gpu --time 1h\nweights = np.ones(2**20)\nloss = 0.5")
        expect(cards).to_contain_text(
            re.compile(r"gpu.*resident.*running.*left.*idle for.*holds.*8 MiB", re.S)
        )
        expect(cards).to_contain_text(re.compile("came back.*loss.*stayed on the resident.*weights", re.S))
        expect(button(cards, "Release")).to_be_visible()
        board = notebook.run("%jobs")
        expect(board).to_contain_text(re.compile("gpu.*resident.*holds weights", re.S))
        button(board, "Release").click()
        expect(cards).to_contain_text("It saved `weights`")
        expect(notebook.run("print(weights.sum())")).to_contain_text("1048576.0")
