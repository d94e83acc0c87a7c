"""Makes docs/screenshot.png from a real JupyterLab. From the repository's root:

    python -m docs.screenshot [Light|Dark]

It needs the `test` extra and Chromium.
"""

import re
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.notebook import lab as jupyterlab

SETUP = """\
%load_ext nbexec
import matplotlib.pyplot as plt
import numpy as np
from IPython.display import clear_output
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from tqdm.auto import tqdm

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
model = MLPClassifier((512, 512), learning_rate_init=2e-5, random_state=0)
plt.rcParams.update({"figure.figsize": (6, 1.3), "font.size": 8})

def plot(losses):
    clear_output(wait=True)
    plt.plot(losses)
    plt.ylabel("loss")
    plt.show()"""
CELLS = [
    """\
%%submit -n prepare
X, X_test = X / 4, X_test / 4
plt.imshow(np.hstack(X[:20].reshape(-1, 8, 8)), cmap="Blues")
plt.axis("off");""",
    """\
%%submit -n ridge --each alpha=[1e3,1e4,1e5]
baseline = RidgeClassifier(alpha).fit(X, y).score(X_test, y_test)
print(f"accuracy {baseline:.3f}")""",
    """\
%%submit -n train --cpus 1
for epoch in tqdm(range(150), desc="epoch"):
    model.partial_fit(X, y, classes=range(10))
    plot(model.loss_curve_)""",
    "%%submit -n evaluate\nscore = model.score(X_test, y_test)",
]


def main(theme="Light"):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        jupyterlab.serve(folder) as lab,
        lab.notebook("digits", width=1200, height=1050, scale=1.5) as notebook,
    ):
        page = notebook.page
        notebook.theme(theme)
        notebook.run(SETUP)
        page.get_by_title("Jobs", exact=True).click()
        try:
            for source in CELLS[:2]:
                expect(notebook.run(source)).to_contain_text(re.compile("done.*came back", re.S))
            for source in CELLS[2:]:
                notebook.run(source)
            page.locator(".jp-Notebook .jp-InputPrompt").first.click()
            notebook.command("notebook:delete-cell")  # the imports
            page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 3")
            expect(page.locator(".nbexec-job")).to_have_count(len(CELLS))
            expect(notebook.area(2)).to_contain_text(re.compile(r"epoch\s+[6-9]\d/150"))
            page.locator(".jp-Notebook .jp-CodeCell").first.evaluate("cell => cell.scrollIntoView()")
            page.mouse.move(0, 0)
            page.screenshot(path=Path(__file__).with_suffix(".png"))
        finally:
            notebook.run("import nbexec\nfor job in nbexec.jobs(): job.cancel()")


if __name__ == "__main__":
    main(*sys.argv[1:])
