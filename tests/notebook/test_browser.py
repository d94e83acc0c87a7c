"""The widgets in JupyterLab and Notebook 7, in Chromium."""

import re
import uuid

import pytest

from nbexec.testing.gate import until
from tests.notebook.browser import (  # noqa: F401
    button,
    expect,
    in_both_front_ends,
    no_extension,
    notebook,
    server,
    shared_notebook,
)

pytestmark = pytest.mark.browser


@in_both_front_ends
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


@in_both_front_ends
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


@in_both_front_ends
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
@in_both_front_ends
def test_the_saved_file_and_its_export_hold_ordinary_outputs(notebook, no_extension, resume):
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


@in_both_front_ends
def test_after_a_reload_the_card_lives_on_and_the_output_reaches_the_file(notebook, no_extension, resume):
    card = notebook.run("%%submit\npause('go'); print('after', 'the reload'); late = 1")
    expect(card).to_contain_text("running")
    notebook.save()
    notebook.reload()
    expect(button(card, "Cancel")).to_be_visible()
    resume("go")
    expect(card).to_contain_text("after the reload")
    expect(notebook.run("late")).to_contain_text("after the reload")
    assert "after the reload" in str(notebook.save().cells[-1].outputs)


def test_run_again_updates_the_notebooks_own_objects(notebook, resume):
    notebook.run("class Model: fitted = False\nmodel, log = Model(), {}")
    card = notebook.run(
        "%%submit\nmodel.tried = log['tried'] = True\nopen('fixed')\nmodel.fitted = log['end'] = True"
    )
    expect(card).to_contain_text("FileNotFoundError")
    notebook.run("%jobs wait")
    notebook.run("models = {'m': model}; log['mine'] = 1")
    resume("fixed")
    button(card, "Run again").click()
    expect(card).to_contain_text("came back: log model")
    said = notebook.run("print(models['m'] is model, models['m'].fitted, sorted(log))")
    expect(said).to_contain_text("True True ['end', 'mine', 'tried']")


def test_the_launcher_keeps_defaults_and_follows_its_function(notebook):
    signature = "lr=0.01, decay=3e-7, rate=0.0123, width=10, share=0.25, big=float('inf')"
    notebook.run(f"def train({signature}):\n    return 'old', lr, decay, rate, width, share, big")
    form = notebook.run(
        "nbexec.launcher(train, into='got', rate=(0.0001, 0.1), width=(1, 99, 4), share=(0.0, 1.0))"
    )
    button(form, "Submit").click()
    expect(form.locator(".nbexec-card")).to_contain_text(re.compile(r"done.*lr=0.01, decay=3e-07", re.S))
    expect(notebook.run("print(got)")).to_have_text("('old', 0.01, 3e-07, 0.0123, 10, 0.25, inf)")
    form.get_by_label("decay").fill("0.5")
    form.get_by_label("decay").blur()
    notebook.run("def train(lr=0.02, decay=0, more='x', **others):\n    return 'new', lr, decay, more")
    button(form, "Submit").click()
    expect(form.locator(".nbexec-card").first).to_contain_text(re.compile(r"done.*lr=0.02.*more='x'", re.S))
    expect(notebook.run("got")).to_contain_text("('new', 0.02, 0.5, 'x')")


def test_a_job_that_only_prints_and_ends_while_the_page_is_closed(notebook, no_extension, resume, tmp_path):
    card = notebook.run("%%submit\npause('go'); print('only', 'printed')")
    expect(card).to_contain_text("running")
    job_id = re.search(r"id (\w{12})", card.inner_text())[1]
    notebook.save()
    notebook.leave()
    resume("go")
    until((notebook.path.parents[1] / "store/jobs" / job_id / "1.outcome.json").exists)
    notebook.come_back()
    expect(card).to_contain_text(re.compile(f"done.*%jobs attach {job_id}", re.S))
    expect(notebook.run("pass")).to_contain_text("only printed")
    assert "only printed" in str(notebook.save().cells[-1].outputs)


def test_many_outputs_with_markdown_and_latex_are_rendered(notebook, no_extension):
    card = notebook.run(r"""%%submit
from IPython.display import HTML, Latex, Markdown, Math
for n in range(3):
    print(f"costs $1 and $2 *each* `{n}`\n\n    \\(indented\\)")
    display(Markdown(f"**bold {n}**"), Math(f"x^{n}"), Latex(f"$y_{n}$"), HTML(f"<u>html\n\n    {n}</u>"))""")
    expect(card).to_contain_text("done")
    expect(card.locator(".nbexec-card")).to_have_count(0)
    expect(card.locator("strong")).to_have_text([f"bold {n}" for n in range(3)])
    expect(card.locator("mjx-container")).to_have_count(6)
    expect(card.locator("u")).to_have_text([f"html {n}" for n in range(3)])
    expect(card.locator("pre")).to_have_text(
        [f"costs $1 and $2 *each* `{n}` \\(indented\\)" for n in range(3)]
    )


@pytest.mark.parametrize("end", ["success", "failure", "interrupt"])
def test_a_wait_says_that_it_has_ended(notebook, resume, end):
    notebook.run(f"%%submit\npause('go'); waited = 1 / {int(end != 'failure')}")
    waiting = notebook.start("waited")
    expect(waiting).to_contain_text("Waiting for")
    notebook.command("notebook:interrupt-kernel") if end == "interrupt" else resume("go")
    expect(waiting).to_contain_text("Waited for")
    expect(waiting).not_to_contain_text("Waiting for")
    resume("go")
    notebook.run("%jobs wait")


def test_a_shell_line_that_fails_leaves_the_job_done_and_shows_its_code(notebook):
    card = notebook.run("%%submit\n!TOKEN=secret sh -c 'exit 3'\n!true")
    expect(card).to_contain_text(re.compile("done.*`!sh …` exited with code 3", re.S))
    expect(card).not_to_contain_text("`!true`")


FAILING_SWEEP = """%%submit --each n=range(4) -n {}
print('try', os.path.exists('fixed'), n)
if n and not os.path.exists('fixed'):
    raise OSError(f'HTTP {{500 if n == 2 else 404}}')
square = n * n"""


@pytest.mark.parametrize("how", ["log open", "reload", "another kernel"])
def test_retry_failed_is_followed_by_the_card_the_log_and_the_variables(notebook, server, resume, how):
    card = notebook.run(FAILING_SWEEP.format(name := f"sweep-{uuid.uuid4().hex}"))
    expect(card).to_contain_text(
        re.compile(r"2 . OSError: HTTP 404 item 1: n=1; item 3: n=3.*HTTP 500 item 2: n=2", re.S)
    )
    expect(card.locator(".nbexec-card")).to_have_count(0)
    expect(card).to_contain_text(re.compile(r"HTTP 500.*Retry failed.*\[item 0: n=0\]", re.S))
    if how == "reload":
        notebook.save()
        notebook.reload()
    card.get_by_label("Item").fill("2")
    card.get_by_label("Item").blur()
    button(card, "Show log").click()
    expect(card.locator(".nbexec-controls")).to_contain_text("try False 2")
    resume("fixed")
    if how == "another kernel":
        with server.notebook(name) as other:
            other.run("%load_ext nbexec")
            board = other.run("%jobs")
            board.get_by_label("From").select_option("all kernels")
            button(row := board.locator(".nbexec-row", has_text=name), "Open").click()
            button(row, "Retry failed").click()
            expect(row).to_contain_text("came back: square")
            expect(other.run("square")).to_contain_text("[0, 1, 4, 9]")
    else:
        button(card, "Retry failed").click()
    expect(card).to_contain_text(
        re.compile("4 done.*with the old code.*came back: square.*try True 2", re.S), use_inner_text=True
    )
    expect(card).not_to_contain_text(re.compile("HTTP|failed|try False 2"), use_inner_text=True)
    said = notebook.run("square")
    expect(said).to_contain_text("[0, 1, 4, 9]")
    expect(said).not_to_contain_text("incomplete")


def test_a_cancelled_sweep_is_not_called_failed(notebook):
    card = notebook.run("%%submit --each n=range(3) --limit 1\nif n: pause('never')\nkept = n")
    expect(card).to_contain_text(re.compile("1 done.*1 waiting: waits for its turn", re.S))
    button(card, "Cancel").click()
    expect(card).to_contain_text("2 cancelled")
    for said in (card, notebook.run("kept"), notebook.run("kept")):
        expect(said).to_contain_text("cancelled")
        expect(said).not_to_contain_text(re.compile(r"\bfailed"))


def test_any_log_of_a_large_finished_sweep_can_be_opened(notebook):
    card = notebook.run("%%submit --each n=range(25)\nprint('this is', n)")
    expect(card).to_contain_text("25 done")
    expect(card.locator(".nbexec-card")).to_have_count(0)
    card.get_by_label("Item").fill("24")
    card.get_by_label("Item").blur()
    button(card, "Show log").click()
    expect(card).to_contain_text("this is 24")


def test_the_timeline_follows_the_rows_and_a_double_click_cancels_one_job(notebook):
    notebook.run("for job in nbexec.jobs(): job.cancel()")
    notebook.run("held = [nbexec.Executor(name=f'job-{n}', hold=True).submit(int) for n in range(17)]")
    board = notebook.run("%jobs")
    rows, labels = board.locator(".nbexec-row b"), board.locator(".nbexec-timeline > div:first-child > div")
    board.get_by_label("State").select_option("held")
    for click, numbers in (("", range(16, 1, -1)), ("Older", (1, 0)), ("Newer", range(16, 1, -1))):
        button(board, click).click() if click else None
        for names in (rows, labels):
            expect(names).to_have_text([f"job-{n}" for n in numbers])
    cancel = button(board.locator(".nbexec-row").first, "Cancel")
    cancel.hover()
    for _ in range(2):
        notebook.page.mouse.down(), notebook.page.mouse.up()
        expect(board.locator(".nbexec-row").first).to_contain_text(re.compile(r"job-16\s+cancelled"))
    expect(rows.first).to_have_text("job-15")
    expect(notebook.run("[job.name for job in held if job.state != 'held']")).to_have_text(
        re.compile(r"\['job-16'\]")
    )
    notebook.run("for job in held: job.cancel()")


@in_both_front_ends
def test_with_a_new_kernel_saved_widgets_are_readable_and_a_name_error_says_where_to_look(
    notebook, no_extension, resume
):
    notebook.run("%%submit -n maker\nleft_behind = 6 * 7")
    failed = notebook.run("%%submit -n broken\n1 / 0")
    running = notebook.run("%%submit -n unfinished\npause('go')")
    expect(button(failed, "Run again")).to_be_visible()
    board = notebook.run("%jobs")
    expect(board).to_contain_text(re.compile(r"unfinished\s+running"))
    notebook.reopen_with_a_new_kernel()
    expect(board).to_contain_text(re.compile(r"broken\s+failed.*This list has stopped", re.S))
    expect(failed).to_contain_text(re.compile("ZeroDivisionError.*%jobs attach", re.S))
    expect(running).to_contain_text(re.compile("unfinished.*%jobs attach", re.S))
    expect(notebook.page.locator(".jp-Notebook")).not_to_contain_text("Error displaying widget")
    resume("go")
    notebook.run("%load_ext nbexec")
    said = notebook.run("left_behind")
    expect(said).to_contain_text(re.compile("NameError.*'maker'.*%jobs attach", re.S))
    notebook.run(re.search(r"%jobs attach \w+", said.inner_text())[0])
    expect(notebook.run("left_behind")).to_contain_text("42")


def slow_double_click(page, target, then):
    """Click twice on one spot, the second time when `then` has seen what the first did."""
    target.hover()
    page.mouse.down(), page.mouse.up()
    then()
    page.mouse.down(), page.mouse.up()


def test_a_click_means_what_the_page_shows(notebook, resume):
    page = notebook.page
    notebook.run("def show(n=1): return n")
    form = notebook.run("nbexec.launcher(show)")
    notebook.run("nbexec.configure(backend='slurm', time='3h')")
    expect(form.get_by_label("Backend")).to_have_value("slurm")
    notebook.run("nbexec.configure(backend=None)")
    expect(form.get_by_label("Time")).to_have_attribute("placeholder", "3h")
    button(form, "Submit").dblclick(delay=200)
    notebook.run("nbexec.configure(time=None)")
    expect(form.locator(".nbexec-card")).to_have_count(1)

    body = "print('I am', os.environ['RANK']); pause('go'); open('fixed').close(); pause('end'); x = 1"
    ranks = notebook.run(f"%%submit --ranks 2 -n pair\n{body}")
    notebook.run("%%submit -n one\na = x")
    notebook.run("%%submit -n two\nb = x")
    board = notebook.run("%jobs")
    waiting = notebook.start("x")
    expect(waiting).to_contain_text("Waiting for")
    for choice, text in (("rank 1", r"showing rank 1\s*I am 1"), ("all ranks", r"\[rank 0\].*\[rank 1\]")):
        ranks.get_by_label("Output of").select_option(choice)
        expect(ranks).to_contain_text(re.compile(text, re.S))
    board.get_by_label("State").select_option("waiting")
    rows = board.locator(".nbexec-row")
    expect(rows.locator("b")).to_have_text(["two", "one"])
    slow_double_click(page, button(rows.first, "Hold"), lambda: expect(rows.first).to_contain_text("held"))
    expect(rows).to_contain_text([re.compile(r"one\s+waiting")])
    expect(waiting).to_contain_text("Waiting for")
    assert page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status") == "busy"

    resume("go")
    expect(waiting).to_contain_text("JobFailed")
    resume("fixed")
    button(ranks, "Run again").click()
    expect(ranks).to_contain_text(re.compile(r"the cell's old code.*showing rank 0\s*I am 0", re.S))
    expect(ranks.get_by_label("Output of")).to_have_value("rank 0")
    resume("end")
    expect(notebook.run("x")).to_contain_text("1")
