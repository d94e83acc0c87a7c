"""`%%submit --each`."""

import re

from tests.cells.notebooks import job_count


def test_new_values_come_back_as_lists_and_the_rest_stays(kernel):
    kernel.run("rates = [1, 2]; shared = [0]\nclass Run: pass")
    cell = "%%submit --each lr=rates --each s=['a', 'b'] --limit 2\nimport math\ndef f(): return s * lr\n"
    kernel.run(cell + "text = f(); run = Run(); same = shared")
    kernel.run("%%submit\nlongest = max(text, key=len); ours = type(run[0]) is Run")
    assert kernel.value("text, longest, ours") == (["a", "b", "aa", "bb"], "aa", True)
    assert kernel.value("{type(r) is Run for r in run}, same[3] is shared") == ({True}, True)
    assert kernel.value("{'lr', 's', 'f', 'math'} & set(dir()) or None") is None


def test_changes_to_inputs_are_dropped_unless_asked_for(kernel):
    kernel.run("import random; log = [[]]; total = 0; rng = random.Random(0)")
    body = "\nlog[0].append(k); total += k; v = rng.random()"
    assert "same random generator in `rng`" in kernel.run("%%submit --each k=range(2)" + body).text
    assert "`log`, `rng`, `total` were dropped" in kernel.run("v").stderr
    assert kernel.value("log, total") == ([[]], 0)
    kernel.run("%%submit --each k=range(2) -o log,total" + body)
    assert kernel.value("log, total") == ([[[0]], [[1]]], [0, 1])


def test_items_and_inputs_may_be_pending(kernel, latch):
    kernel.run("%%submit\nsizes = [1, 2]")
    kernel.run(f"%%submit\n{latch}\nunit = 'x'\ndef repeat(n): return unit * n")
    kernel.run("%%submit --each n=sizes\ntext = repeat(n)")
    latch.open()
    assert kernel.value("text") == ["x", "xx"]


def test_a_failed_item_fails_the_sweep_until_it_is_mended(kernel):
    kernel.run(
        "%%submit -n grid --each k=range(3)\nimport os\nassert k != 1 or os.path.exists('fix'), 'odd'\nv = k"
    )
    assert re.search("(?s)JobFailed.*1 of the 3.*retry_failed.*odd", kernel.run("v", check=False).error)
    assert "`v` is incomplete" in kernel.run("assert v == [0, None, 2]").stderr
    kernel.run("import nbexec; open('fix', 'w').close(); nbexec.get_group('grid').retry_failed()")
    assert not kernel.run("assert v == [0, 1, 2]").stderr
    assert job_count(kernel) == 4


def test_each_job_has_its_own_random_stream_and_a_seed_repeats_them(kernel):
    draws = []
    for _ in range(2):
        kernel.run("import numpy as np; from random import random; np.random.seed(0)")
        kernel.run("%%submit --each k=range(2)\na = np.random.rand(); r = random()")
        kernel.run("%%submit\nb = np.random.rand()")
        draws.append(kernel.value("[*a, b]"))
    assert draws[0] == draws[1] and len(set(draws[0])) == 3 and kernel.value("r[0] != r[1]")
    assert kernel.value("[b, np.random.rand()] == np.random.RandomState(0).rand(2).tolist()")


def test_items_are_unpacked_and_a_sweep_becomes_a_frame(kernel):
    kernel.run("import nbexec, numpy as np\npairs = [(0.1, (8, 4)), (0.2, (2,))]")
    kernel.run("""%%submit --each lr,layers=pairs --each (state, k)=zip('ab', (1, 0)) -n table
score, curve, name = np.float32(sum(layers) / k), np.ones(3), f"{lr}{state}\"""")
    kernel.run("group = nbexec.get_group('table'); group.wait(); frame = group.to_frame()")
    assert kernel.value("frame.drop(columns='run_time').fillna(-1).to_dict('list')") == {
        "lr": [0.1, 0.1, 0.2, 0.2],
        "layers": [(8, 4), (8, 4), (2,), (2,)],
        "state_parameter": ["a", "b", "a", "b"],
        "k": [1, 0, 1, 0],
        "score": [12, -1, 2, -1],
        "name": ["0.1a", -1, "0.2a", -1],
        "state": ["done", "failed", "done", "failed"],
    }
    assert kernel.value("bool((frame.run_time > 0).all())")
    kernel.run("def fit(rate, data): return {'loss': rate * 2, 'test': {'acc': 1}, 'model': [data]}")
    kernel.run("group = nbexec.Executor().sweep(fit, [1, 2], [nbexec.submit(abs, -5)] * 2); group.wait()")
    assert kernel.value("group.to_frame().iloc[1].drop('run_time').to_dict()") == (
        {"rate": 2, "data": 5, "loss": 4, "test.acc": 1, "state": "done"}
    )


def test_items_that_do_not_unpack_are_refused(kernel):
    for flag, said in {
        "a,b=[(1,2),(3,)]": "item 1 is (3,)",
        "a, b=[1]": "needs 2 values",
        "a,b=[{'a':1,'b':2}]": "in a tuple or a list",
        "a,a=[(1,2)]": "Write a new NAME",
    }.items():
        assert said in kernel.run(f"%%submit --each {flag}\nc = 1", check=False).error
