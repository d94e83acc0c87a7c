"""Cards, as the messages of a real kernel describe them."""

import re
from pathlib import Path

import psutil
import pytest

from tests.notebook.screen import VIEW, Screen
from tests.support.programs import gone

pytestmark = pytest.mark.kernel_matrix


def test_a_card_is_live_and_ends_as_ordinary_outputs(kernel, run, resume):
    card = run("""%%submit -n <i>fit</i>
print("<b>one</b>"); print("careful", file=sys.stderr)
nbexec.progress(3, 4, "<u>step</u>")
(b"x" * (16 << 20), pause("go"))
score, rows = 1, (n for n in [1])
"last" """)
    card.shows(r"<i>fit</i> +running.*local.*CPU \d+%.*MiB.*<u>step</u> 3/4 · 75%.*<b>one</b>.*careful")
    assert not re.search("<[ibu]>", card.html.replace("<b>&lt;i&gt;", ""))
    resume("go")
    kernel.run("score")
    card.shows(r"done.*came back: score.*rows did not come back.*generator.*<b>one</b>.*careful.*'last'")
    assert not any(VIEW in bundle for bundle in card.bundles)
    assert [bundle.get("application/vnd.jupyter.stderr") for bundle in card.bundles[-3:]] == [
        None,
        "careful",
        None,
    ]


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_any_tqdm_bar_becomes_the_cards_progress(kernel, run, resume, module):
    kernel.run(f"from {module} import tqdm")
    card = run("""%%submit -n bars
for epoch in tqdm(range(2), desc="epoch", mininterval=0):
    for batch in tqdm(range(5), desc="batch", leave=False, mininterval=0):
        if (epoch, batch) == (1, 3):
            pause("go")""")
    card.shows(r"epoch 1/2 · 50% · [^\n]*it[^\n]* left.*batch 3/5")
    resume("go")
    card.shows(r"done.*epoch 2/2")
    assert kernel.value("[(j.progress, j.stderr) for j in [nbexec.get_job('bars')]]") == [((2, 2), "")]


def test_a_live_plot_replaces_itself(kernel, run, resume):
    card = run("""%%submit
from IPython.display import clear_output
import matplotlib.pyplot as plt
for epoch in range(2):
    clear_output(wait=True)
    plt.figure(figsize=(1, 1)); plt.plot([0, epoch]); plt.show()
    handle = display("starting", display_id=True)
    handle.update(f"frame {epoch}")
    pause(f"go{epoch}")""")
    for epoch in range(2):
        card.shows(rf"running.*\[figure\]\s*'frame {epoch}'")
        assert card.text.count("[figure]") == 1 and "starting" not in card.text
        resume(f"go{epoch}")
    card.shows(r"done.*\[figure\]\s*'frame 1'")


def test_output_stays_under_its_own_cell(kernel, run, resume):
    chatter = "while not os.path.exists('stop'):\n    print('{}' * 9); time.sleep(0.02)"
    first, second = (run(f"%%submit\n{chatter.format(letter)}") for letter in "AB")
    third = Screen(kernel, kernel.start(chatter.format("C")))
    screens = {"A": first, "B": second, "C": third}
    for letter, screen in screens.items():
        screen.shows(letter * 9)
    resume("stop")
    kernel.finish(third.cell)
    first.shows("done"), second.shows("done")
    for letter, screen in screens.items():
        assert set(re.findall(r"([ABC])\1{8}", screen.text)) == {letter}


@pytest.mark.parametrize("wait", ["print(v)", "nbexec.get_job('slow').result()", "%jobs wait slow"])
def test_cancel_works_while_a_cell_waits(kernel, run, wait):
    card = run("%%submit -n slow\npause('never'); v = 1")
    card.shows("running")
    waiting = kernel.start(wait)
    kernel.until(lambda: any(message["msg_type"] == "execute_input" for message in waiting.messages))
    card.click("Cancel")
    kernel.finish(waiting, 60)
    card.shows("slow +cancelled")
    assert "cancelled" in waiting.error


def test_a_card_moves_while_a_cell_waits_and_cancel_ends_the_process(kernel, run, resume):
    card = run(
        "%%submit\npause('go'); print('pid', os.getpid()); nbexec.progress(1, 2); pause('never'); v = 1"
    )
    waiting = kernel.start("print(v)")
    kernel.until(lambda: "Waiting for" in waiting.text)
    resume("go")
    worker = psutil.Process(int(card.shows(r"running.*1/2.*pid (\d+)")[1]))
    assert not waiting.idle
    card.click("Cancel")
    assert "JobFailed" in kernel.finish(waiting, 60).error and gone(worker)


def test_lines_that_are_never_flushed_show_while_the_job_runs(run):
    card = run("%%submit\nprint('p' + 'y!'); os.system('echo s\"\"h!'); pause('never')")
    card.shows(r"running.*py!\nsh!")


def test_a_job_and_other_cards_carry_on_when_a_card_is_closed(kernel, run, resume):
    closed, other = (run(f"%%submit\npause('go'); print('la' + 'te'); {name} = 1") for name in "ab")
    closed.shows("running")
    for name, _ in closed.widgets:
        kernel.client.shell_channel.send(
            kernel.client.session.msg("comm_close", {"comm_id": name, "data": {}})
        )
    kernel.run("pass")
    resume("go")
    other.shows("done.*late")
    assert kernel.value("a, b") == (1, 1) and "Traceback" not in kernel.text


def test_secrets_stay_out_of_cards_and_records(kernel, run, resume):
    kernel.run("os.environ['KERNEL_TOKEN'] = 'hunter' + '2-a'; password = 'hunter' + '2-b'")
    flags = "--env TOKEN=hunter2-c --setup 'export MORE=hunter2-d'"
    kernel.run(f"%%submit --dry-run {flags}\nn = len(password)")
    card = run(f"%%submit -n private {flags}\nn = len(password); pause('go'); 1 / 0")
    board = run("%jobs")
    card.shows("running"), board.shows("private +running")
    resume("go")
    card.shows("failed.*ZeroDivisionError"), board.shows("private +failed")
    folder = Path(kernel.value("os.environ.pop('KERNEL_TOKEN') and str(nbexec.get_job('private').folder)"))
    assert "hunter2" not in kernel.text
    assert "hunter2" not in "".join(path.read_text() for path in folder.glob("*.json"))


def test_markup_stays_text_in_errors_sweeps_and_the_dashboard(run):
    body = "\nraise ValueError('<blink>' + 'error')  # <blink>"
    screens = [run(f"%%submit -n <blink> {flags}{body}") for flags in ("", "--each k=['<blink>']")]
    for screen in screens:
        screen.shows("<blink> +failed.*<blink>error")
    screens.append(run("%jobs"))
    screens[-1].shows("<blink> +failed")
    assert not any("<blink" in screen.html for screen in screens)


def test_hold_and_release(kernel, run, resume):
    kernel.run("%%submit -n first\npause('go'); x = 1")
    card = run("%%submit\ny = x + 1")
    card.shows("waiting.*waits for job 'first'")
    card.click("Hold")
    card.shows("held")
    resume("go")
    card.click("Release")
    card.shows("done")
    assert kernel.value("y") == 2


def test_run_again_takes_new_limits_and_brings_the_variables(kernel, run, resume):
    card = run("%%submit -n flaky --mem 3333M\nassert os.path.exists('fixed'), 'not ' + 'yet'\nv = 5")
    card.shows("failed.*Traceback.*not yet")
    card.set("Time", value="soon")
    card.click("Run again")
    card.shows("'soon' is not a time")
    resume("fixed")
    card.set("Time", value="2h")
    card.click("Run again")
    card.shows("done")
    assert kernel.value("v") == 5
    card.shows("came back: v")
    resources = kernel.value("nbexec.get_job('flaky').as_dict()['resources']")
    assert (resources["mem"], resources["time"]) == (3333 << 20, 7200)
    assert "not yet" not in card.text and not card.widgets


def test_a_crash_shows_its_cause_and_its_output(run):
    run("%%submit\nprint('before')\nimport ctypes; ctypes.string_at(0)").shows("failed.*SIGSEGV.*before")


def test_a_cell_that_runs_again_offers_to_cancel_its_earlier_job(kernel, run):
    old = run("%%submit\npause('never'); v = 1", cell_id="same")
    new = run("%%submit\nv = 2", cell_id="same")
    new.shows("done.*earlier run")
    new.click("Cancel earlier run")
    old.shows("cancelled")
    kernel.until(lambda: not new.widgets and "earlier run" not in new.text)


def test_two_million_lines_do_not_flood_the_front_end(kernel, run):
    card = run("%%submit -n loud\nfor n in range(200): print('line\\n' * 9999 + f'end {n}')")
    card.shows("done.*Earlier output is left out.*end 199")
    assert sum(len(str(message["content"])) for message in kernel.messages) < 300_000
    assert kernel.value("nbexec.get_job('loud').stdout.count('\\n')") == 2_000_000


def test_two_hundred_cards_keep_to_the_budget_and_all_end(kernel, run):
    cards = run(
        "held = nbexec.Executor(hold=True)\njobs = [held.submit(int) for _ in range(200)]\ndisplay(*jobs)"
    )
    kernel.run("from nbexec.client import control\ncontrol.request_cancel(job._handle for job in jobs)")

    def updates():
        return [m for m in kernel.messages if m["msg_type"] == "update_display_data"]

    kernel.until(lambda: len({m["content"]["transient"]["display_id"] for m in updates()}) == 400)
    kernel.until(lambda: len(re.findall(r"int +cancelled", cards.text)) == 200)
    sent = [m["header"]["date"].timestamp() for m in updates()]
    assert len(sent) <= 70 + 50 * (max(sent) - min(sent))


def test_a_card_keeps_no_result_alive(kernel, run):
    kernel.run("import gc, weakref\nclass Big: pass")
    run("job = nbexec.Executor(name='big').submit(Big); display(job)").shows("done")
    kernel.run("alive = weakref.ref(job.result()); del job")
    kernel.until(lambda: kernel.value("gc.collect() and None or alive() is None"))


def test_after_a_page_reload_the_first_cell_to_use_the_result_shows_the_output(kernel, run, resume):
    run("%%submit\npause('go'); print('from the job'); v = 1")
    kernel.client.session.session = "another page"
    kernel.client.session.bsession = b"another page"
    resume("go")
    run("v").shows("from the job")
    assert "from the job" not in run("v").text


def test_a_sweep_is_one_card(kernel, run, resume):
    card = run("""%%submit --each n=range(6) -n grid
print(f"item says {n}")
if not os.path.exists("fixed"):
    assert n % 2 or n == 4, f"even {n}"
    {}[n] if n == 4 else None
y = n * n""")
    card.shows(r"grid +failed.*3 done +3 failed.*even 0 item 0.*even 2 item 2.*1 . KeyError: 4.*Traceback")
    card.set("Item", value=3)
    card.click("Show log")
    card.shows(r"grid\[3\] n=3 +done.*item says 3")
    resume("fixed")
    card.click("Retry failed")
    card.shows(r"grid +done.*6 done")
    assert kernel.value("y") == [0, 1, 4, 9, 16, 25]


def test_cancelling_a_sweep(kernel, run):
    card = run("nbexec.Executor().sweep(pause, ['never'] * 5)")
    card.shows(r"\d running")
    card.click("Cancel")
    card.shows("5 cancelled")


def test_a_pilot_has_a_card_and_a_row(kernel, run):
    if not kernel.value("__import__('importlib.util').util.find_spec('distributed') is not None"):
        pytest.skip("pilots need the dask extra")
    card = run("nbexec.Pilot('crew', cpus=1)")
    card.shows("crew pilot +running.*1 core on .*ends after 30m idle")
    run("%jobs").shows("crew +running[^\n]*pilot")
    job = run("nbexec.Executor(backend='crew').submit(pause, 'never')")
    job.shows("running")
    card.click("Cancel")
    card.shows("crew pilot +cancelled")
    job.shows("cancelled|failed")


def test_a_card_can_be_placed_in_a_layout(kernel, run):
    card = run(
        "import ipywidgets\njob = nbexec.submit(print, 'inside'); job.wait()\nipywidgets.VBox([job.widget()])"
    )
    card.shows("print +done.*inside")


def test_the_dashboard_reaches_earlier_kernels_jobs(own_kernel):
    kernel = own_kernel
    kernel.run("%%submit -n old\npause('go'); print('old news'); v = 42")
    kernel.restart()
    (kernel.folder / "go").touch()
    board = Screen(kernel, kernel.run("%jobs"))
    board.shows("none yet.*1 more from other kernels")
    board.set("From", index=1)
    board.shows("old +done.*another kernel")
    board.click("Attach")
    board.shows("old news")
    assert kernel.value("v") == 42
    board.shows("came back: v")


def test_the_launcher_reports_bad_input_and_the_latest_click_wins(kernel, run, resume):
    kernel.run("def f(name, /, times: int, unit=None):\n    pause(name)\n    return name * times")
    form = run("nbexec.launcher(f, into='got', name=['a', 'b'], times=(1, 3))")
    form.set("Memory", value="4")
    form.click("Submit")
    form.shows("'4' has no unit")
    form.set("Memory", value="")
    form.click("Submit")
    form.set("name", index=1)
    form.click("Submit")
    resume("b")
    form.shows("done.*name='b', times=2.*running.*name='a'")
    resume("a")
    form.shows("done.*done")
    assert kernel.value("got") == "bb"
    assert "has no unit" not in form.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("f, rate=(0, 1)", "no argument 'rate'. Did you mean 'rates'"),
        ("f", "No control fits the argument 'rates'"),
        ("f, into='a b', rates=1", "not a variable's name"),
        ("3", "takes a function"),
    ],
)
def test_a_launcher_that_cannot_work_is_refused(kernel, call, message):
    assert message in kernel.run(f"def f(rates): pass\nnbexec.launcher({call})", check=False).error
