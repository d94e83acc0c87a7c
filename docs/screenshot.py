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
from IPython.display import clear_output
from sklearn.datasets import load_digits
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
    "%%submit -n prepare\nX, X_test = X / 4, X_test / 4",
    """\
%%submit -n train --cpus 1
for epoch in tqdm(range(150), desc="epoch"):
    model.partial_fit(X, y, classes=range(10))
    plot(model.loss_curve_)""",
    "%%submit -n evaluate\nscore = model.score(X_test, y_test)",
    "%jobs",
]


def main(theme="Light"):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        jupyterlab.serve(folder) as lab,
        lab.notebook("digits", width=1000, height=1700, scale=1.5) as notebook,
    ):
        notebook.theme(theme)
        notebook.run(SETUP)
        try:
            outputs = [notebook.run(source) for source in CELLS]
            expect(outputs[1]).to_contain_text(re.compile(r"epoch\s+[6-9]\d/150"))
            cells = notebook.page.locator(".jp-Notebook .jp-CodeCell")
            cells.first.locator(".jp-InputPrompt").click()
            first, last = cells.nth(1).bounding_box(), cells.last.bounding_box()
            area = {**first, "y": first["y"] + 2, "height": last["y"] + last["height"] - first["y"]}
            notebook.page.screenshot(path=Path(__file__).with_suffix(".png"), clip=area)
        finally:
            notebook.run("import nbexec\nfor job in nbexec.jobs(): job.cancel()")


if __name__ == "__main__":
    main(*sys.argv[1:])
