"""With the extension, outputs land under their own cell, whatever happens to the tab or the kernel."""

import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from nbexec.testing.gate import until
from tests.notebook.browser import button, expect, serve
from tests.notebook.extension import SETUP, job_named, saved_outputs, wait_for_end

pytestmark = pytest.mark.browser


# The server's own config has it note whatever a thread of ours does beyond reading and writing files.
AUDIT = """
import sys, threading
def note(event, args):
    if event in ("pickle.find_class", "subprocess.Popen", "os.fork", "os.kill", "socket.connect"):
        if threading.current_thread().name.startswith("nbexec"):
            print(event, args, file=open(%r, "a"))
sys.addaudithook(note)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Its kernels keep their jobs beside the notebook, as by default."""
    top = tmp_path_factory.mktemp("lab")
    (top / "config").mkdir()
    (top / "config/jupyter_server_config.py").write_text(AUDIT % str(top / "audit"))
    (top / "audit").touch()
    with serve(top, env={"NBEXEC_HOME": None, "NBEXEC_LOCAL_CPUS": "16"}) as server:
        yield server


@pytest.fixture
def folder(lab, request):
    """A folder for one test's notebooks. Its jobs and kernels end with the test."""
    (made := lab.root / re.sub(r"\W+", "-", request.node.name)[5:40]).mkdir()
    yield made
    lab.shut_down_kernels()
    for job in made.glob("**/jobs/*"):
        (job / "cancel").touch()
    assert (lab.root.parent / "audit").read_text() == ""


def test_outputs_land_after_a_reload_and_a_restart_but_not_in_a_cell_that_ran_again(lab, folder):
    with lab.notebook(f"{folder.name}/book", height=3000) as notebook:
        notebook.run(SETUP)
        many = notebook.run(
            "%%submit -n many\npause('reloaded')\nlate = 1\n"
            "for n in range(450): display(n); time.sleep(0.002)"
        )
        flaky = notebook.run("%%submit\nprint('try', os.path.exists('fixed')); open('fixed'); mended = 1")
        sweep = notebook.run(
            "%%submit --each n=range(2)\npause('restarted'); [*map(display, range(12))]; share = 1 / n"
        )
        ranks = notebook.run("%%submit --ranks 2\npause('restarted'); print('I am', os.environ['RANK'])")
        rerun = notebook.run("%%submit -n old\npause('reloaded'); print('the old', 'run')")
        notebook.rerun(5, "print('the new run')")
        waited = notebook.start(
            "%%submit --wait -n waited\nprint('first half'); pause('free'); print('second half')"
        )
        expect(waited).to_contain_text("first half")
        notebook.save()

        notebook.page.reload()
        expect(button(waited, "Stop")).to_be_visible()  # though no widget loads while the kernel is busy
        (folder / "reloaded").touch()  # so the kernel makes widgets that the page cannot load yet
        expect(many).to_contain_text("done")
        (folder / "free").touch()
        expect(many).to_contain_text(re.compile("done.*came back: late", re.S))
        expect(waited).to_contain_text(re.compile(r"done.*first half\s+second half", re.S))
        expect(button(sweep.locator(".nbexec-card"), "Cancel")).to_be_visible()
        expect(flaky).to_contain_text("FileNotFoundError")
        (folder / "fixed").touch()
        button(flaky, "Run again").click()
        expect(flaky).to_contain_text(re.compile("done.*came back: mended.*try True", re.S))
        expect(used := notebook.run("print('late is', late)")).to_contain_text("late is 1")
        expect(used).not_to_contain_text("came back")  # as a second card would say

        lab.api(f"api/kernels/{lab.api('api/kernels')[1][0]['id']}/restart", {})
        expect(sweep).to_contain_text("Its kernel is gone")
        (folder / "restarted").touch()
        expect(sweep).to_contain_text(re.compile("1 done.*1 failed.*item 1: n=1.*ZeroDivisionError", re.S))
        expect(ranks).to_contain_text(re.compile("done.*I am 0.*other ranks.*I am 1", re.S))
        wait_for_end(job_named(folder, "old"))
        expect(rerun).to_contain_text("the new run")
        assert "the old run" not in str(notebook.save().cells[5].outputs)
        assert [each.data["text/plain"] for each in saved_outputs(notebook.path, 1)] == [
            *map(str, range(450))
        ]
        assert [each.text for each in saved_outputs(notebook.path, 2)] == ["try True\n"]
        *shown, error = saved_outputs(notebook.path, 3)
        assert len(shown) == 2 * (1 + 12) and error.ename == "ZeroDivisionError"
        assert [each.text for each in saved_outputs(notebook.path, 6)] == ["first half\nsecond half\n"]


def test_a_cell_that_waits_keeps_its_outputs_and_gets_those_of_a_retry(lab, folder):
    with lab.notebook(f"{folder.name}/book") as notebook:
        notebook.run(SETUP)
        card = notebook.run(
            "%%submit --wait --each n=range(2)\nprint('try', n)\nif n: open('fixed'); pause('go')"
        )
        expect(card.locator(".nbexec-card")).to_have_count(0)
        expect(card).to_contain_text(re.compile("1 failed.*try 0.*try 1", re.S))
        (folder / "fixed").touch()
        button(card, "Retry failed").click()
        expect(button(card, "Cancel")).to_be_visible()
        (folder / "go").touch()
        expect(card.locator(".nbexec-card")).to_have_count(0)
        expect(card).to_contain_text(re.compile("2 done.*try 0.*try 1", re.S))
        expect(card).not_to_contain_text("Error")


def test_cards_and_the_panel_work_while_the_kernel_is_stuck_and_when_it_is_gone(lab, folder):
    with lab.notebook(f"{folder.name}/book", height=1400) as notebook:
        page = notebook.page
        notebook.run(SETUP)
        stopped = notebook.run("%%submit\nkept = 1; pause('stuck'); print('news', 1); pause('never')")
        cancelled = notebook.run("%%submit\npause('gone'); print('news', 2); pause('never')")
        held = notebook.run("%%submit --hold\nnever = 1")
        notebook.run("%%submit --on keeper --hold -n '<img src=x>'\npause('end')  # a needle")
        expect(button(stopped, "Stop")).to_be_visible()
        notebook.start("import ctypes; ctypes.PyDLL(None).sleep(600)")  # which keeps the interpreter's lock
        expect(stopped).to_contain_text("The kernel is busy")
        (folder / "stuck").touch()
        expect(stopped).to_contain_text("news 1")
        button(stopped, "Stop").click()
        expect(stopped).to_contain_text(re.compile("cancelled.*stopped by the user.*news 1", re.S))

        lab.shut_down_kernels()
        (folder / "gone").touch()
        expect(cancelled).to_contain_text(re.compile("running.*Its kernel is gone.*news 2", re.S))
        button(cancelled, "Cancel").click()
        button(held, "Cancel").click()
        for card in (cancelled, held):
            expect(card).to_contain_text("cancelled by the user")
            expect(button(card, "Cancel")).to_have_count(0)
        until(lambda: not lab.api("api/kernels")[1])  # the one that took the held job out of its queue

        notebook.save()
        notebook.command("application:close")
        notebook.command("filebrowser:go-to-path", path=folder.name)
        page.get_by_title("Jobs", exact=True).click()
        rows = page.locator(".nbexec-job")
        expect(rows).to_have_count(5)
        expect(rows.locator("img")).to_have_count(0)
        button(resident := rows.filter(has_text=re.compile(r"keeper\s+running.*resident")), "Release").click()
        expect(resident).to_have_count(0)
        page.get_by_placeholder("Search jobs").fill("NEEDLE")
        expect(rows).to_have_text([re.compile("<img src=x>")])
        rows.get_by_role("link").click()
        expect(page.locator(".jp-Cell.jp-mod-active")).to_contain_text("a needle")


def test_the_page_tells_of_a_long_jobs_end_and_not_of_a_short_ones(lab, folder):
    with lab.notebook(f"{folder.name}/book") as notebook:
        notebook.run(SETUP)
        # Its record says that it was submitted an hour ago.
        notebook.run("from unittest import mock\nclock = mock.patch('nbexec.client.submission.time').start()")
        notebook.run("clock.time = lambda: time.time() - 3600")
        card = notebook.run("%%submit -n long\npause('go'); raise OSError")
        expect(button(card, "Stop")).to_be_visible()
        notebook.run("clock.time = lambda: time.time() + 3600")
        short = notebook.run("%%submit\npause('soon')")
        expect(button(short, "Stop")).to_be_visible()
        (folder / "soon").touch()
        expect(short).to_contain_text("done")
        (folder / "go").touch()
        toasts = notebook.page.locator(".jp-Notification-Toast-error, .jp-Notification-Toast-success")
        expect(toasts).to_have_text([re.compile("long has failed, after 1h")])
        button(toasts, "Show").click()
        expect(notebook.page.locator(".jp-Cell.jp-mod-active")).to_contain_text("raise OSError")


def test_an_untrusted_notebook_and_a_copied_store_run_no_script(lab, folder):
    cell = (
        "%%submit -n script\npause('go'); display({'text/html': '<script>ran = 1</script>shown'}, raw=True)"
    )
    with lab.notebook(f"{folder.name}/book") as notebook:
        notebook.run(SETUP)
        expect(button(notebook.run(cell), "Stop")).to_be_visible()
        saved = notebook.save()
        notebook.command("application:close")
        lab.shut_down_kernels()
        (folder / "go").touch()
        wait_for_end(job_named(folder, "script"))
        shutil.copytree(folder / ".nbexec/jobs", folder / "copy/.nbexec/jobs")
        shutil.copy(folder / "book.ipynb", folder / "copy")
        (folder / "copy/.nbexec").chmod(0o700)
        saved.cells[0].source += " "  # so its signature no longer fits
        nbformat.write(saved, folder / "changed.ipynb")
        for name, is_trusted in (("changed", False), ("copy/book", False), ("book", True)):
            path = f"{folder.name}/{name}.ipynb"
            notebook.command("docmanager:open", path=path)
            expect(notebook.area(1)).to_contain_text(re.compile(r"done.*\bshown", re.S))
            assert notebook.page.evaluate("window.ran === 1") is is_trusted
            notebook.save()
            assert (
                lab.api(f"api/contents/{path}")[1]["content"]["cells"][1]["metadata"]["trusted"] is is_trusted
            )
            notebook.command("application:close")
            expect(notebook.area(1)).to_have_count(0)


def test_the_server_keeps_to_its_rules(lab, folder, tmp_path):
    def submit(home):
        code = "import nbexec; print(nbexec.Executor(name='sweep').sweep(abs, [-1, -2]).results())"
        subprocess.run([sys.executable, "-c", code], cwd=folder, env={**os.environ, "NBEXEC_HOME": str(home)})

    def rows(name):
        return lab.api("nbexec/jobs", {"folder": name})[1]["rows"]

    submit(tmp_path / "outside")
    (folder / ".nbexec").symlink_to(tmp_path / "outside")
    assert rows(folder.name) == []
    status, said = lab.api("nbexec/jobs", {"folder": os.path.relpath(tmp_path, lab.root)})
    assert status == 409 and "outside the server's root" in said
    (folder / ".nbexec").unlink()

    shutil.copytree(tmp_path / "outside/jobs", folder / ".nbexec/jobs")
    (folder / ".nbexec").chmod(0o700)
    (row,) = rows(folder.name)
    assert "sweep of 2" in row["html"] and "2 done" in row["html"]
    (folder / ".nbexec").chmod(0o777)
    listed = lab.api("nbexec/jobs", {"folder": folder.name})[1]
    assert not listed["rows"] and "can be written by other users" in listed["footer"]

    for route in ("page", "cards", "unsaved", "jobs", "request"):
        assert lab.api(f"nbexec/{route}", {"folder": folder.name}, token=False)[0] == 403
    assert lab.api("nbexec/request", {"folder": "", "key": "0" * 12, "verb": "cancel"})[0] == 409
    assert lab.api("nbexec/request", {"folder": "", "key": row["key"], "verb": "remove"})[0] == 400


def test_doctor_tells_whether_the_server_has_the_extension(lab, tmp_path):
    def doctor(runtime):
        env = {**os.environ, "JUPYTER_RUNTIME_DIR": str(runtime), "NBEXEC_HOME": str(tmp_path / "store")}
        return subprocess.check_output([sys.executable, "-m", "nbexec", "doctor"], env=env, text=True)

    assert re.search(
        "ok +jupyter .* has the extension\nEverything works", doctor(lab.root.parent / "runtime")
    )
    (python := tmp_path / "python").symlink_to(shutil.which("cat"))  # it stands for a hub's own
    with subprocess.Popen([python], stdin=subprocess.PIPE) as server:
        (tmp_path / "jpserver-1.json").write_text(json.dumps({"pid": server.pid}))
        assert re.search(f"warn +jupyter .*`{re.escape(str(python))} -m pip install file:", doctor(tmp_path))
