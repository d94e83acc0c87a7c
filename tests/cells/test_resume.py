"""A notebook goes on after a restart, and `%jobs resume` brings back what its jobs made."""

import random
import re
import shutil

import pytest

from nbexec.store import Store, cleanup, journal
from tests.cells.notebooks import job_count
from tests.support.days import Days
from tests.support.kernel import Kernel


def open_notebook(path, **env):
    return Kernel(
        path.parent, env={"JPY_SESSION_NAME": str(path), "XDG_CONFIG_HOME": str(path.parent), **env}
    )


@pytest.fixture
def kernel(tmp_path):
    with open_notebook(tmp_path / "a.ipynb") as kernel:
        yield kernel
        kernel.reset()


def half_finished(latch, flags=""):
    return [
        "import json\nscale = 2",
        f"%%submit -n prep {flags}\ndata = [scale * n for n in range(3)]",
        f"%%submit -n side {flags}\naside = 1",
        f"%%submit -n writer {flags}\nwith open('out.json', 'w') as f: json.dump(7, f)\ndel f",
        "%jobs wait\npass",
        "total = sum(data)",
        f"%%submit -n long {flags}\n{latch}\nresult = total + json.load(open('out.json'))",
    ]


def check_half_finished(kernel, latch, flags=""):
    days = Days(kernel, half_finished(latch, flags))
    days.run_all()
    days.restart()
    days.cells[4] = "pass"
    started = days.run_all()
    assert list(started) == [2] and "%jobs resume" in started[2], str(days)
    latch.open()
    assert kernel.value("result, aside") == (13, 1) and job_count(kernel) == 5
    days.restart()
    assert "`result`" in days.resume() and kernel.value("result, data") == (13, [0, 2, 4])
    assert days.run_all() == {} and kernel.value("result") == 13


def test_a_half_finished_notebook_goes_on_and_is_then_resumed(kernel, latch):
    check_half_finished(kernel, latch)


@pytest.mark.slurm
def test_likewise_on_slurm(slurm, kernel, latch):
    check_half_finished(kernel, latch, "-b slurm")


def test_a_second_copy_is_named_and_a_result_with_no_page_open_is_unseen(kernel, latch):
    cells = ["n = 1", f"%%submit -n long\n{latch}\nx = [n]", "y = x"]
    Days(kernel, cells).run_all(2)
    kernel.restart(kill=True)
    queued = [kernel.start(cell.replace("n = 1", "n = 2")) for cell in cells]
    said = kernel.finish(queued[1]).text
    assert "`n` has changed" in said and "second copy: job 'long'" in said
    latch.open()
    kernel.finish(queued[2])
    kernel.restart(kill=True)
    assert Days(kernel, ["n = 2", *cells[1:]]).run_all() == {} and kernel.value("y") == [2]


def test_what_resume_brings_and_says(kernel, latch):
    setup = (
        "import collections as c\nLR = 0.5\nlog = []\nclass Net:\n    def step(self): return LR * len(log)"
    )
    days = Days(
        kernel,
        [
            f"{setup}\ntitle = 't'",
            "%%submit\nnet = Net(); nets = {'a': net}; gone = old = edited = [1]; count = c.Counter('aa')",
            "%%submit\nfor i in range(2):\n    last = i\nnet.w = last; log.append(1); print('fit' + 'ted')",
            "%%submit\nheld = [net]",
            "%%submit\nsquare = -1",
            "%%submit -n cleaned\ncleaned = 1",
            "%%submit --on r\nlives = [5]",
            "%jobs wait\npass",
            "del gone\nold = 0\nedited = edited + [2]",
            f"%%submit -n slow\n{latch}\nnet.w += 1; square = 0",
            "%%submit --each k=[1, 2]\nsquare = k * k",
            "%%submit -n next\nnet.w *= 10",
        ],
    )
    days.run_all()
    kernel.run("square")
    kernel.run(setup.replace("log = []", ""))  # defining the same again loses nothing
    cleaned = Store(kernel.folder / ".nbexec").folder(
        kernel.value("__import__('nbexec').get_job('cleaned').id")
    )
    assert cleaned.id in journal.resumable(cleaned.store)
    days.restart()
    cleanup._drop_values(cleaned)
    assert "%jobs resume" in kernel.run("square", check=False).error
    assert re.sub(r" \(\w{12}\)", "", days.resume()).splitlines()[:-1] == [
        "Brought back, to be loaded on first use: `count`, `edited`, `held`, `i`, `last`, `log`, `net`, "
        "`nets`, `square`.",
        "Brought back from residents: `lives`.",
        "With the imports and definitions: `LR`, `Net`, `c`.",
        "Still running: job 'slow', job 'next'.",
        "Dropped by clean-up, so run their cells again: `cleaned`.",
        "From plain cells, so run those again: `old`, `title`.",
        "Changed by plain cells afterwards, so run those again: `edited`.",
    ]
    assert "square" not in kernel.value("list(vars(__import__('__main__')))")
    assert kernel.value("square, lives, type(count) is c.Counter") == ([1, 4], [5], True)
    assert "Plain cells changed it" in kernel.run("edited").stderr
    waiting = kernel.start("print(nets['a'].w, nets['a'] is net is held[0], net.step(), type(net) is Net)")
    latch.open()
    assert kernel.finish(waiting).stdout == "20 True 0.5 True\n"
    assert "NameError" in kernel.run("gone", check=False).error

    kernel.messages.clear()
    days.cells[1] += "  # a remark"
    days.cells[3] = days.cells[3].replace("%%submit", "%%submit --time 1h")
    days.cells[10] = days.cells[10].replace("2]", "3]")
    started = days.run_all()
    assert list(started) == [5, 6, 10], str(days)
    assert "items have changed" in started[10] and "clean-up" in started[5] and "resident" in started[6]
    assert "fitted" in kernel.text and kernel.value("nets['a'].w, square") == (20, [1, 9])


@pytest.mark.slow
def test_a_notebook_keeps_its_jobs_when_it_is_renamed_copied_or_moved_and_takes_no_others(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "in.txt").write_text("3")
    (project / "tools.py").write_text("def twice(n): return 2 * n")
    cells = ["import tools", "%%submit\nx = tools.twice(int(open('in.txt').read()))"]
    cells += ["%%submit\nimport os\nhere = os.getcwd()", "x, here"]
    with open_notebook(project / "a.ipynb") as kernel:
        (days := Days(kernel, cells)).run_all()
        days.save(project / "a.ipynb")
    (project / "other.ipynb").write_text((project / "a.ipynb").read_text().replace("cell-", "other-"))
    with open_notebook(project / "other.ipynb") as kernel:
        assert "%jobs" not in kernel.text + kernel.run("x", check=False).error
        assert "Nothing to resume" in kernel.run("%jobs resume").stdout
    shutil.copy(project / "a.ipynb", project / "copy.ipynb")
    with open_notebook(project / "copy.ipynb") as kernel:
        assert kernel.run("%jobs resume\nprint(x)").stdout.endswith("\n6\n")
        kernel.run("%%submit\nx = 0")
    moved = project.rename(tmp_path / "moved")
    with open_notebook((moved / "a.ipynb").rename(moved / "b.ipynb")) as kernel:
        (days := Days(kernel, cells)).resume()
        assert kernel.value("x") == 6
        started = days.run_all()
        assert list(started) == [2] and kernel.value("here") == str(moved), str(days)


def test_only_the_modules_that_a_job_used_count_and_a_jobs_change_to_one_is_followed(kernel):
    for name in ("tools", "plots", "late"):
        (kernel.folder / f"{name}.py").write_text("SCALE = 1")
    cells = [
        "import tools, plots",
        "%%submit --hold -n sets\ntools.SCALE = 5\na = 1",
        "%%submit\nb = tools.SCALE * a",
    ]
    days = Days(kernel, [*cells, "%jobs release sets\n%jobs wait\nimport late"])
    days.run_all()
    days.cells[3] = "b"
    (kernel.folder / "plots.py").write_text("SCALE = 22")
    days.restart()
    assert "`tools.SCALE`" in days.resume()
    kernel.run("import late")
    assert days.run_all() == {} and kernel.value("b, tools.SCALE") == (5, 5), str(days)
    days.restart()
    days.resume()
    days.cells[1] = "%%submit --wait\na = 1"
    assert list(days.run_all()) == [1, 2] and kernel.value("b") == 1, str(days)
    (kernel.folder / "tools.py").write_text("SCALE = 333")
    kernel.run("import importlib; importlib.reload(tools)")
    assert "tools.py has changed" in days.run_all()[2] and kernel.value("b") == 333, str(days)


def test_a_seeded_generator_counts_only_for_the_jobs_that_drew_from_it(kernel):
    cells = ["import os, random\nrandom.seed(1)", "%%submit --hold -n first\na = random.random()"]
    cells += ["%%submit\nstatus = os.system('true')", "%jobs release first\n%jobs wait\npass"]
    cells += ["%%submit\nb = random.random()", "%%submit\nsep = os.sep * 2"]
    days = Days(kernel, [*cells, "%%submit --each k=[1]\nc = random.random()", "a, b, c, sep"])
    days.run_all()
    drawn, days.cells[3] = kernel.value("a, b"), "%jobs wait\npass"
    days.restart()
    days.resume()
    assert days.run_all() == {} and kernel.value("a, b") == drawn, str(days)
    days.cells[1] = "%%submit\na = [random.random() for _ in range(3)]"
    started, plain = days.run_all(), random.Random(1)
    assert 5 not in started and "generator" in started[4] and 6 in started, str(days)
    assert kernel.value("b") == [plain.random() for _ in range(4)][3]


@pytest.mark.slow
def test_a_run_with_no_user_resumes_by_its_parameters(tmp_path):
    cells = ["import random", *["%%submit\nx = random.random()", "drawn = [*vars().get('drawn', ()), x]"] * 2]
    values = []
    for run in "aab":
        with open_notebook(tmp_path / "a.ipynb", NBEXEC_RUN=run, NBEXEC_RESUME="1") as kernel:
            for cell in cells:
                kernel.run(cell, headless=True)
            values.append(kernel.value("drawn"))
    assert values[0] == values[1] and len({*values[0], *values[2]}) == 4
