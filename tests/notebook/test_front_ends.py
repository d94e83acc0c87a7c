"""What front ends with no extension get. A real kernel is sent VS Code's and Colab's kinds of request."""

import json

import pytest

from tests.notebook.screen import VIEW, Screen

pytestmark = pytest.mark.kernel_matrix
HIDDEN = {"store_history": False, "metadata": {}}
MANY = """\
from IPython.display import JSON, Markdown
pause("go")
for n in range(4):
    print(n); display(Markdown(f"*{n}*"), JSON({"n": n}))
"""


def kinds(card):
    return [max(bundle.keys() - {"text/plain"}, default="text/plain") for bundle in card.bundles]


def test_a_cell_that_has_ended_gets_every_output_as_it_is(kernel, run, resume):
    card = run(f"%%submit\n{MANY}1 / 0")
    completion = kernel.run("pass", allow_stdin=False, **HIDDEN)
    resume("go")
    kernel.until(lambda: len(card.bundles) == 16)
    assert "ZeroDivisionError" in card.bundles[14]["text/plain"]
    assert kinds(card)[2:14] == ["text/plain", "text/markdown", "application/json"] * 4
    assert [*card.bundles[-1]] == ["application/javascript", "text/html"] and VIEW in card.bundles[1]
    assert not completion.outputs  # VS Code drops what names a request of its own

    (kernel.folder / "go").unlink()
    card.click("Run again")
    kernel.until(lambda: len(card.bundles) == 2 and VIEW in card.bundles[0])
    resume("go")
    kernel.until(lambda: kinds(card).count("application/json") == 4 and len(card.bundles) == 16)


def test_a_card_never_adds_outputs_below_another(kernel, run, resume):
    cards = run(
        f"def work():\n    exec({MANY!r}, dict(pause=pause, display=display))\n"
        + "display(nbexec.submit(work))\n" * 2
    )
    resume("go")
    cards.shows(r"done.*has no room here.*done")
    kernel.until(lambda: kinds(cards)[-12:] == ["text/plain", "text/markdown", "application/json"] * 4)
    assert "done" in cards.bundles[5]["text/plain"]


def test_vs_codes_own_requests_neither_wait_nor_speak(kernel, run, resume):
    kernel.run("rows = [1]")
    card = run("%%submit\npause('go'); rows.append(2); total = 3")
    look = "_names = %who_ls\nprint([rows, len([globals()[name] for name in _names])])"
    view = kernel.run(look, timeout=60, **HIDDEN)
    assert not view.stderr and json.loads(view.stdout)[0] == [1]
    kernel.run("pass", allow_stdin=False, **HIDDEN)  # a completion
    resume("go")
    card.shows("came back: .*total")  # with no further cell
    assert json.loads(kernel.run(look, **HIDDEN).stdout)[0] == [1, 2]


def test_cells_with_no_history_and_no_ids_wait_as_under_voila(kernel, resume):
    options = {"headless": True, "store_history": False}
    kernel.run("pass", headless=True)
    kernel.run("%%submit --no-wait\npause('go'); total = 3", **options)
    cell = kernel.start("print(total)", **options)
    kernel.until(lambda: "Waiting for" in cell.text)
    resume("go")
    assert kernel.finish(cell).stdout.endswith("3\n")


def test_colab_gets_the_text_card(kernel):
    colab = {"metadata": {"colab": {"cell_id": "a"}}}
    cell = kernel.run("%%submit -n fit\nprint('job', 'says'); v = 1", **colab)
    assert cell.stdout.startswith("fit (") and not kernel.widgets
    assert "job says" in kernel.run("v", **colab).stdout


def test_a_transparent_figure_asks_for_a_background(kernel, run, resume):
    card = run("""%%submit
import matplotlib.pyplot as plt
for style in ("default", "dark_background"):
    with plt.style.context(style):
        plt.figure(figsize=(1, 1), facecolor="none"); plt.plot([0, 1]); plt.show()
pause("go")""")
    kernel.until(lambda: "background:#111" in card.html.partition("background:#fff")[2])
    resume("go")

    def figures():
        return [output for output in card.cell.outputs if "image/png" in output.get("data", ())]

    kernel.until(lambda: len(figures()) >= 2)
    assert [figure["metadata"]["needs_background"] for figure in figures()[:2]] == ["light", "dark"]


def test_a_warning_is_one_plain_sentence(kernel, run):
    kernel.run("import warnings; warnings.simplefilter('ignore')")
    try:
        said = kernel.run("%%submit --cpus 9999 --hold\nv = 1").stderr
        assert said.startswith("nbexec: The job asks this machine for 9999 CPUs") and said.count("\n") == 1
        often = "for _ in range(3): nbexec.Executor(cpus=9998, hold=True).submit(int).cancel()"
        assert kernel.run(often).stderr.count("\n") == 1
        Screen(kernel, kernel.run(f"%%submit\n{often}")).shows(
            r"\nnbexec: The job asks this machine for 9998 CPUs"
        )
    finally:
        kernel.run("warnings.filters.pop(0)", silent=True)
