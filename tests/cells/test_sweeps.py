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
