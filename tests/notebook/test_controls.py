"""What a card, a row or a form shows is what holds, and what a click acts on."""

import re

import pytest

from tests.notebook.screen import Screen

pytestmark = pytest.mark.kernel_matrix


def state_of(screen, label):
    return screen.kernel.widgets[screen.labelled(label)[0]]


def test_a_repeat_says_that_its_code_is_the_old_one(kernel, run, resume):
    kernel.run("def f(n):\n    assert n != 1 or os.path.exists('fixed')\n    return 'old'")
    cell = run("%%submit\nopen('fixed').close(); v = f(0)")
    cells = run("%%submit --each n=range(2) --each k=[('a',2)]\nw = f(n)")
    calls = run("calls = nbexec.Executor().sweep(f, range(2)); calls")
    cell.shows("failed.*with the code as it was submitted.*Traceback")
    cells.shows(r"AssertionError item 1: n=1, k=\('a', 2\).*as it was submitted.*\[item 1: n=1, k=")
    calls.shows("1 done +1 failed.*item 1: n=1")
    kernel.run("def f(n): return 'new'")
    resume("fixed")
    cell.click("Run again"), cells.click("Retry failed"), calls.click("Retry failed")
    cell.shows(r"done.*with the cell's old code.*v = f\(0\)")
    cells.shows("2 done.*Runs item 1 again, with the old code and inputs.*a function or variable")
    calls.shows("2 done.*Runs item 1 again, with the old code.*changed `f`.*return 'old'")
    assert kernel.value("v, w, calls.results()") == ("new", ["old", "old"], ["old", "old"])
    assert "old code" in cells.bundles[0]["text/plain"]


def test_the_launcher_submits_what_it_shows_and_once(kernel, run):
    kernel.run("def shown(n=1): return n")
    form = run("nbexec.launcher(shown, into='got')")
    assert state_of(form, "Memory")["placeholder"] == "not set"
    (old,) = form.labelled("Submit")
    try:
        kernel.run("nbexec.configure(backend='slurm', queue='long', mem='3G,6G')\ndef shown(n=2): return n")
        backend = state_of(form, "Backend")
        assert backend["_options_labels"][backend["index"]] == "slurm" and "queue='long'" in form.text
        assert (state_of(form, "Memory")["placeholder"], state_of(form, "n")["value"]) == ("3 GiB, 6 GiB", 2)
        kernel.click(old)  # it was under way while that cell ran
        form.shows("Nothing was submitted: the form has changed")
        form.set("Backend", index=backend["_options_labels"].index("local"))
        kernel.until(lambda: "queue" not in form.text)
        form.click("Submit"), form.click("Submit")
        assert kernel.value("got") == 2
        facts = kernel.value("[job.as_dict() for job in nbexec.jobs() if job.name == 'shown']")
        assert [(each["backend"], each["resources"]["mem"]) for each in facts] == [("local", 3 << 30)]
    finally:
        kernel.run("nbexec.configure(backend=None, queue=None, mem=None)")


def test_controls_work_while_a_cell_waits(kernel, run, resume):
    ranks = run("%%submit --ranks 2 -n pair\nprint('I am', os.environ['RANK']); pause('go'); x = 1")
    card = run("%%submit -n second\ny = x + 1")
    board = run("%jobs")
    ranks.shows("showing rank 0.*I am 0")
    waiting = kernel.start("y")
    kernel.until(lambda: "Waiting for" in waiting.text)
    ranks.set("Output of", index=2)
    ranks.shows("showing rank 1.*I am 1")
    board.set("State", index=state_of(board, "State")["_options_labels"].index("running"))
    kernel.until(lambda: "second" not in board.text)
    assert not waiting.idle
    card.click("Hold")
    card.shows("second +held")
    assert "held" in kernel.finish(waiting).error
    card.click("Release")
    resume("go")
    assert kernel.value("y") == 2


def test_no_button_takes_the_place_of_one_that_was_just_clicked(kernel, run):
    card = run("%%submit --hold\npause('never')")
    kernel.run("from nbexec.notebook.widgets import clicks; clicks.DOUBLE_CLICK_S *= 1000")
    try:
        card.click("Release")
        card.shows("running")
        kernel.until(lambda: state_of(card, "Release")["disabled"])
        assert not card.labelled("Stop") and not card.labelled("Hold")
    finally:
        kernel.run("clicks.DOUBLE_CLICK_S /= 1000")
    card.click("Stop")
    card.shows("stopped by the user")


def test_a_cell_that_waits_for_its_own_ranks_shows_the_chosen_one(kernel, resume):
    cell = kernel.start("%%submit --ranks 2 --wait\nprint('I am', os.environ['RANK']); pause('go')")
    card = Screen(kernel, cell)
    card.set("Output of", index=2)
    card.shows("showing rank 1\\s+I am 1.*I am 0")
    resume("go")
    assert kernel.finish(cell).ok


def test_a_job_that_waits_for_cores_says_so_on_its_card_and_in_its_row(kernel, run):
    cpus = kernel.value("nbexec.system.processes.usable_cpus()")
    kernel.run(f"for _ in range(2): nbexec.Executor(cpus={cpus}).submit(pause, 'never').wait('running')")
    card = run("%%submit -n late\npass")
    kernel.run("items = nbexec.Executor(name='items').sweep(abs, range(3))")
    card.shows("late +queued.*waits for free CPUs")
    run("%jobs").shows("items +queued[^\n]*3 queued: waits for free CPUs")


def test_a_finished_bar_and_the_debugger_leave_nothing_to_remark_on(kernel, run):
    card = run("""%%submit -n quiet
from tqdm.auto import tqdm
import tqdm as plain
with tqdm(total=3) as closed:
    closed.update(2)
full = plain.tqdm(total=1); full.update()
for _ in (looped := tqdm(n for n in range(4))): pass
unfinished = tqdm(total=2)
breakpoint()
last = 1""")
    card.shows("paused at a breakpoint")
    kernel.converse("%jobs debug quiet", "return", "c")
    assert kernel.value("closed.n, full.n, looped.n, list(looped), '4' in str(looped)") == (2, 1, 4, [], True)
    card.shows("came back")
    assert re.findall(r"(\w+) did not come back", card.text) == ["unfinished"]
    assert "__return__" not in card.text and kernel.value("'__ret' + 'urn__' not in dir()")


def test_a_resident_keeps_its_row_and_its_values_are_found_where_they_are(own_kernel):
    kernel = own_kernel

    def follow_advice(name):
        said = kernel.run(name, check=False).error
        kernel.run(re.search(r"%jobs attach \w+", said)[0])

    card = Screen(
        kernel, kernel.run("%%submit --on big\nfirst, other, small = bytearray(10**6), bytes(10**6), 5")
    )
    kernel.run("len(first)")
    kernel.run("%jobs cancel big")
    card.shows("big resident +released.*released by the user. It saved `first`.*saved: first")
    assert "cancelled" not in card.text
    kernel.run("len(other)")  # this loads the save, so the next resident keeps only what it is sent
    kernel.run("%%submit --on big --wait\nsecond = bytearray(10**6)")
    kernel.restart()
    kernel.run("%%submit -n big --wait\nnamesake = 1")
    follow_advice("first"), follow_advice("second")
    assert kernel.value("len(first), small, len(second)") == (10**6, 5, 10**6)
    board = Screen(kernel, kernel.run("%jobs"))
    board.shows("big +running[^\n]*holds second[^\n]*another kernel")
    board.click("Release")
    board.shows("big +released[^\n]*saved second")
    kernel.until(lambda: not board.labelled("Release"))  # the rows may move again
    assert "saved second" in board.text
