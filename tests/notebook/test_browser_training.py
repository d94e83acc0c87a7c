"""A PyTorch training cell on Slurm is looked into, stopped and debugged in JupyterLab."""

import re

import pytest

from tests.notebook.browser import button, expect, serve
from tests.support.rigs import need_torch

pytestmark = [pytest.mark.browser, pytest.mark.slurm]

SET_UP = """%load_ext nbexec
import nbexec, torch
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

torch.manual_seed(0)
X = torch.randn(256, 8)
loader = DataLoader(TensorDataset(X, X.sum(1, keepdim=True)), batch_size=32, shuffle=True, num_workers=1)
model = torch.nn.Linear(8, 1)
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []

def step(x, y):
    loss = torch.nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    return loss.item()"""
TRAIN = """
for epoch in tqdm(range(10**6)):
    for x, y in loader:
        losses.append(step(x, y))
    if epoch == 10:
        print("well", "under way")"""


@pytest.fixture
def notebook(slurm, tmp_path):
    need_torch()
    with serve(tmp_path) as lab, lab.notebook("training") as notebook:
        notebook.run(f"{SET_UP}\nnbexec.configure(backend='slurm', poll_interval='0.5s')")
        yield notebook
        notebook.run("for job in nbexec.jobs(): job.cancel()")


def test_a_training_cell(notebook):
    card = notebook.run(f"%%submit -n train --time 1h{TRAIN}")
    expect(card).to_contain_text("well under way")
    expect(notebook.run("%jobs peek train (len(losses) > 80, model.weight.shape)")).to_contain_text(
        "(True, torch.Size([1, 8]))"
    )
    expect(notebook.run("%jobs stack train")).to_contain_text(re.compile(r"Cell In\[2\], line [234]"))
    waiting = notebook.start("print('trained', model)")
    expect(waiting).to_contain_text("Waiting for")
    button(card, "Stop").click()
    expect(card).to_contain_text(re.compile("cancelled.*stopped by the user.*came back", re.S))
    expect(waiting).to_contain_text("KeyboardInterrupt")
    kept = "print(len(losses) > 80, (model.weight - 1).abs().max().item() < 0.01, step(X, X[:, :1]) > 1)"
    expect(notebook.run(kept)).to_contain_text("True True True")

    card = notebook.run("%%submit\nstep(X[:5, :3], X[:5, :1])")
    expect(card).to_contain_text("shapes cannot be multiplied")
    debugger = notebook.start("%debug")
    for line in ("p input.shape, self.weight.shape", "up 3", "p y.shape", "q"):
        notebook.answer(debugger, line)
    expect(debugger).to_contain_text(re.compile(r"\[5, 3\].*\[1, 8\].*In\[1\].*\[5, 1\]", re.S))
    notebook.run("%jobs wait")

    card = notebook.run("%%submit -n pausing\nscale = 1\nbreakpoint()\nscaled = scale * len(X)")
    expect(card).to_contain_text("paused at a breakpoint")
    debugger = notebook.start("%jobs debug pausing")
    for line in ("scale = 2", "c"):
        notebook.answer(debugger, line)
    expect(notebook.run("scaled")).to_contain_text("512")

    card = notebook.run("%%submit --each n=range(2) --cpus 99\npass")
    expect(card).to_contain_text(re.compile("2 queued: it will never start"))
    card = notebook.run("%%submit --cpus 4 --mem 12G --time 8h\nsmall = 1")
    expect(card).to_contain_text("came back: small")
    expect(card).not_to_contain_text("would fit")
