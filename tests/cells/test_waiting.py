"""Who waits for whom, and what happens when a job changes what it had not claimed."""

import re

import pytest

from tests.cells.notebooks import job_count, waits

pytestmark = pytest.mark.kernel_matrix
MODEL = "class Model:\n    def fit(self, X): self.total = sum(X)\n"


def test_cells_that_only_share_data_overlap(kernel, latch):
    kernel.run(f"{MODEL}X = [1, 2]; first, second = Model(), Model()")
    kernel.run(f"%%submit\n{latch}\nfirst.fit(X)")
    kernel.run("%%submit\nsecond.fit(X)")
    assert kernel.value("len(X), second.total") == (2, 3)


def test_a_waiting_cell_says_why_and_an_interrupt_leaves_the_job(kernel, latch):
    kernel.run(f"{MODEL}model = Model(); box = [model]")
    kernel.run(f"%%submit -n train\n{latch}\nmodel.fit([3])")
    for code in ("ran = box", "import asyncio; await asyncio.sleep(0); ran = box"):
        cell = waits(kernel, code)
        assert re.search(r"'train'.*`model`.*--readonly model", cell.text)
        kernel.interrupt()
        assert "still running" in kernel.finish(cell).error and "nbexec/" not in cell.error
    latch.open()
    assert kernel.value("model.total, 'ran' in dir()") == (3, False)


def test_a_claim_on_a_pending_input_narrows(kernel, latch, tmp_path):
    kernel.run("%%submit --hold -n first\ndata = [1]")
    kernel.run(f"%%submit\n{latch}\nn = len(data)")
    kernel.run("%jobs release first")
    assert kernel.value("data") == [1]


def test_a_held_job_raises_at_once_even_through_another(kernel):
    kernel.run("%%submit --hold -n held\nx = 1")
    kernel.run("%%submit\ny = x + 1")
    for name in "xy":
        assert "%jobs release" in kernel.run(name, check=False).error
    kernel.run("%jobs release held")
    assert kernel.value("y") == 2


def test_loaded_imports_and_definitions_need_no_wait(kernel, latch):
    kernel.run(f"%%submit\nimport json as j\nfrom os import path\n{latch}\nv = 1")
    assert not waits(kernel, "def later(): return v\nv2 = j.dumps(path.sep)")


def test_out_and_readonly(kernel, latch):
    kernel.run(f"{MODEL}model = Model(); tmp = 'old'")
    kernel.run(f"%%submit -o y\n{latch}\ntmp = y = 1; model.fit([1])")
    kernel.run(f"%%submit --readonly model\n{latch}\nz = repr(model)")
    assert not waits(kernel, "model, tmp")
    latch.open()
    assert kernel.value("y, tmp, vars(model), len(z) > 0") == (1, "old", {}, True)


def test_after_orders_jobs_linked_by_a_file(kernel, latch):
    kernel.run(f"%%submit -n writer\n{latch}\nopen('f', 'w').write('x')")
    kernel.run("%%submit --after writer\ngot = open('f').read()")
    latch.open()
    assert kernel.value("got") == "x"


def test_an_unclaimed_change_is_applied_and_stale_users_are_named(kernel, latch):
    kernel.run("import operator; items = [1]")
    kernel.run(f"%%submit -n sneaky\n{latch}\noperator.methodcaller('append', 2)(items); done = True")
    kernel.run("seen = len(items)")
    kernel.run("%%submit -n reader\nalso = len(items)")
    latch.open()
    assert re.search(r"`items`.*'sneaky'.*seen = len.*'reader'", kernel.run("done").stderr)
    assert kernel.value("items, seen") == ([1, 2], 1)


def test_the_users_change_wins_over_an_unclaimed_one(kernel, latch):
    kernel.run("import numpy as np; a, b, c = np.zeros(2), {'k': np.float64(1)}, np.zeros(2)")
    kernel.run(f"%%submit --readonly a,b,c\n{latch}\na[0] = b['k'] = c[0] = 1; done = True")
    kernel.run("a[1] = b['k'] = 5; c.sum()")
    latch.open()
    said = kernel.run("done").stderr
    assert "`a` was changed both" in said and "`b` was changed both" in said
    assert kernel.value("a.tolist(), b, c.tolist()") == ([0, 5], {"k": 5}, [1, 0])


def test_eval_is_warned_of_and_in_sends_the_name(kernel, latch):
    kernel.run("secret = 2; which = 'secret'")
    assert "eval()" in kernel.run(f"%%submit -i secret\n{latch}\ny = eval(which)").text
    assert "%jobs wait" in kernel.run("globals().get('y')").stderr
    latch.open()
    assert kernel.value("y") == 2
    kernel.run("%%submit\nz = eval(which)")
    assert "-i secret" in kernel.run("z", check=False).error


def test_running_a_cell_again_rejoins_its_job(kernel, latch):
    cell = f"%%submit\n{latch}\nmodel.fit([2])"
    kernel.run(f"{MODEL}model = Model()")
    kernel.run(cell, cell_id="fit")
    kernel.run("%%submit\ntotal = model.total", cell_id="next")
    assert "Rejoined" in kernel.run(cell, cell_id="fit").text
    assert "Rejoined" in kernel.run("%%submit\ntotal = model.total", cell_id="next").text
    latch.open()
    assert kernel.value("model.total, total") == (2, 2) and job_count(kernel) == 2
    kernel.run(cell, cell_id="fit")
    assert job_count(kernel) == 3


def test_an_edited_cell_takes_over_from_its_older_job(kernel):
    kernel.run(f"{MODEL}model = Model(); Model.k = 1")
    slow = "%%submit -n old --hold\nmodel.fit([model.k]); v = 'old'"
    kernel.run(slow, cell_id="fit")
    kernel.run("%%submit\nmodel.fit([7])")
    kernel.run("Model.k = 2")
    assert "Rejoined" not in kernel.run(slow, cell_id="fit").text
    kernel.run("%%submit\nmodel.fit([3]); v = 'new'", cell_id="fit")
    assert kernel.value("model.total, v") == (3, "new")
    kernel.run("import nbexec; jobs = nbexec.jobs()[-4:]; jobs[0].release(); jobs[2].release()")
    kernel.run("states = [job.wait() for job in jobs]")
    assert kernel.value("model.total, v, set(map(str, states))") == (3, "new", {"done"})


def test_values_arrive_while_the_kernel_is_idle(kernel):
    kernel.run("%%submit\narrived = 1")
    kernel.until(lambda: "arrived" in kernel.ask(kernel.client.complete("arriv"))["matches"])


def test_a_job_that_got_the_old_value_from_the_same_upstream_is_named(kernel):
    kernel.run("%%submit --hold -n source\nitems = [1]")
    kernel.run("%%submit --readonly items\nitems.append(2)")
    kernel.run("%%submit -n reader\nn = len(items)")
    kernel.run("%jobs release source")
    assert re.search(r"`items`.*'reader'.*old value", kernel.run("%jobs wait").stderr)


def test_nothing_keeps_a_value_alive_once_its_jobs_are_merged(kernel):
    kernel.run(f"{MODEL}import gc, weakref; model = Model()")
    kernel.run("%%submit\nmodel.fit([1]); other = Model()")
    kernel.run("%%submit\npair = model, other")
    kernel.run("refs = [weakref.ref(each) for each in pair]; del model, other, pair; gc.collect()")
    assert kernel.value("[ref() for ref in refs]") == [None, None]


def test_another_seed_folder_or_environment_is_another_job(kernel):
    kernel.run("import os, random; os.mkdir('sub'); SEED = 0; random.seed(SEED)")
    cell = "%%submit --hold\nv = random.random()"
    kernel.run(cell, cell_id="same")
    for change, rejoins in [
        ("random.Random().seed(3)", True),
        ("SEED = 1; random.seed(SEED)", False),
        ("os.environ['A_SETTING'] = os.getcwd()", False),
        ("os.chdir('sub')", False),
    ]:
        kernel.run(change)
        assert ("Rejoined" in kernel.run(cell, cell_id="same").text) is rejoins, change
