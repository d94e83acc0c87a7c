"""The widgets in JupyterLab, in Chromium."""

import importlib.util
import os
import re

import pytest

from tests.notebook.conftest import PRELUDE

pytestmark = pytest.mark.browser

# Runs that select other tests must be able to collect this file without playwright.
MISSING = [package for package in ("playwright", "jupyterlab") if not importlib.util.find_spec(package)]
if not MISSING:
    from playwright.sync_api import expect

    from tests.notebook import lab as jupyterlab


@pytest.fixture(scope="module")
def shared_notebook(tmp_path_factory):
    if MISSING or not jupyterlab.find_chromium():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"the browser tests need {' and '.join(MISSING) or 'Chromium'}")
    with jupyterlab.serve(tmp_path_factory.mktemp("lab")) as lab, lab.notebook("cards") as notebook:
        notebook.run(PRELUDE + "%load_ext nbexec")
        yield notebook
        notebook.run("for job in nbexec.jobs(): job.cancel()")


@pytest.fixture
def notebook(shared_notebook, tmp_path):
    shared_notebook.run(f"os.chdir({str(tmp_path)!r})")
    return shared_notebook


def button(area, label):
    return area.get_by_role("button", name=label, exact=True)


def test_progress_and_output_move_while_another_cell_runs(notebook, resume):
    card = notebook.run("""%%submit -n "<img src=x>"
from tqdm.auto import tqdm
for step in tqdm(range(4), mininterval=0):
    print(f"\\x1b[31m<b>step {step}</b>\\x1b[0m")
    pause(f"go{step}")""")
    notebook.start("pause('go3')")
    for step in range(4):
        expect(card).to_contain_text(f"{step}/4")
        expect(card.get_by_text(f"<b>step {step}</b>")).to_have_css("color", "rgb(231, 92, 88)")
        resume(f"go{step}")
    expect(card).to_contain_text(re.compile(r"<img src=x>\s+done"))
    expect(card.locator("img")).to_have_count(0)


def test_cancel_during_a_wait(notebook):
    card = notebook.run("%%submit\npause('never'); v = 1")
    waiting = notebook.start("print(v)")
    expect(waiting).to_contain_text(re.compile("waiting", re.I))
    button(card, "Cancel").click()
    expect(card).to_contain_text("cancelled")
    expect(waiting).to_contain_text("JobFailed")


def test_release(notebook):
    card = notebook.run("%%submit --hold\nanswer = 6 * 7")
    button(card, "Release").click()
    expect(card).to_contain_text("done")
    expect(notebook.run("print('answer', answer)")).to_contain_text("answer 42")


def test_the_dashboard(notebook):
    notebook.run("%%submit -n upstream\nprint('work' + 'ing'); pause('never'); a = 1")
    notebook.run("%%submit -n downstream\nb = a")
    board = notebook.run("%jobs")
    board.get_by_label("State").select_option("unfinished")
    rows = board.locator(".nbexec-row")
    expect(rows).to_contain_text([re.compile(r"downstream\s+waiting"), re.compile(r"upstream\s+running")])
    expect(board.locator(".nbexec-link title")).to_have_text("downstream waits for upstream")
    button(rows.first, "Hold").click()
    expect(rows.first).to_contain_text("held")
    button(rows.first, "Release").click()
    expect(rows.first).to_contain_text("waiting")
    button(rows.last, "Open").click()
    expect(rows.last.locator(".nbexec-card")).to_contain_text("working")
    button(rows.last, "Cancel").first.click()
    expect(rows).to_have_count(0)


def test_the_launcher(notebook):
    notebook.run("def greet(name='you', loud=False):\n    return name.upper() if loud else name")
    form = notebook.run("nbexec.launcher(greet, into='greeting')")
    form.get_by_label("name").fill("ada")
    form.get_by_label("loud").check()
    button(form, "Submit").click()
    expect(form.locator(".nbexec-card")).to_contain_text("done")
    expect(notebook.run("print('hi', greeting)")).to_contain_text("hi ADA")


@pytest.mark.filterwarnings("error:Your element")
def test_the_saved_file_and_its_export_hold_ordinary_outputs(notebook, resume):
    import nbformat
    from nbconvert import HTMLExporter

    card = notebook.run("""%%submit -n saved
import matplotlib.pyplot as plt
pause("go"); print("epoch", 6 * 7); plt.plot([1, 2]); plt.show()
1234 * 1000""")
    resume("go")
    expect(card).to_contain_text("1234000")
    expect(card.locator(".nbexec-card")).to_have_count(0)
    saved = notebook.save()
    nbformat.validate(saved)
    saved.cells = saved.cells[-1:]
    heading, printed, figure, value = (o.data for o in saved.cells[0].outputs if any(o.data.values()))
    assert sorted(heading) == ["text/html", "text/plain"] and "done" in heading["text/plain"]
    assert (printed, value) == ({"text/plain": "epoch 42"}, {"text/plain": "1234000"})
    page, _ = HTMLExporter().from_notebook_node(saved)
    assert "epoch 42" in page and figure["image/png"][:200] in page


def test_after_a_reload_the_card_lives_on_and_the_output_reaches_the_file(notebook, resume):
    card = notebook.run("%%submit\npause('go'); print('after', 'the reload'); late = 1")
    expect(card).to_contain_text("running")
    notebook.save()
    notebook.reload()
    expect(button(card, "Cancel")).to_be_visible()
    resume("go")
    expect(card).to_contain_text("after the reload")
    expect(notebook.run("late")).to_contain_text("after the reload")
    assert "after the reload" in str(notebook.save().cells[-1].outputs)
