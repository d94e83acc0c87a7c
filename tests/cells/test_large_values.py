"""A value that would take over 64 MiB stays in the store until a plain cell reads it."""

import re
import sys

import psutil
import pytest

N = 9 << 20  # so many floats are 72 MiB
LIST = "[float(i) for i in range(2_500_000)]"  # its pickle has 22 MB, and it takes 80


@pytest.fixture
def prelude():
    return "import nbexec, numpy as np, os\nhas = lambda name: name in get_ipython().user_ns"


def test_reading_one_name_loads_no_other(kernel):
    kernel.run(f"%%submit\nrows = {LIST}; big = np.ones({N}); medium = np.ones({N // 2}); count = len(rows)")
    before = psutil.Process(kernel.pid).memory_info().rss
    assert kernel.value("count, [*map(has, ['rows', 'big', 'medium'])]") == (2_500_000, [False, False, True])
    assert psutil.Process(kernel.pid).memory_info().rss - before < 30 << 20
    kernel.shows("stayed in the store")
    assert kernel.value("float(big.sum()), has('rows')") == (N, False)
    assert kernel.value("rows[-1]") == 2_499_999


def test_later_jobs_take_it_from_the_store_and_change_it_there(kernel):
    kernel.run("cfg = {'k': 1}\nbig = 'old'")
    kernel.run(f"%%submit\nbig = np.ones({N}); box = {{'big': big, 'cfg': cfg}}; head = big[:2]")
    kernel.run("%jobs wait\ncfg['k'] = 5")
    kernel.run("%%submit --wait\nbig[0] = 7")
    kernel.run("%%submit --wait\ndel big")
    kernel.run("%%submit\nseen = float(box['big'][0] * box['cfg']['k'] + head[0])")
    assert kernel.value("seen, has('box')") == (42, False)
    assert kernel.value("box['cfg'] is cfg, head.tolist(), np.shares_memory(head, box['big'])") == (
        True,
        [7, 1],
        True,
    )
    assert "NameError" in kernel.run("big", check=False).error and "nbexec:" not in kernel.text


def test_a_change_in_place_comes_at_once_and_a_large_addition_waits(kernel):
    kernel.run(f"X, results = np.zeros({N}), {{}}\nlook = lambda x=X, r=results: (float(x[0]), len(r))")
    kernel.run("get_ipython().look = look")  # no search finds it there, as none finds a widget's callback
    kernel.run(f"%%submit --wait\nX += 1; results['a'] = np.ones({N})")
    assert kernel.value("get_ipython().look()") == (1, 0)
    assert kernel.value("len(eval('res' + 'ults'))") == 1


def test_whos_lists_it_and_eval_gets_it_or_says_how(kernel):
    kernel.run(f"%%submit --wait\nbig = np.ones({N}); other = big + 1; third = big + 2")
    assert re.search(r"big +\(ndarray\) +72 MiB in the store", kernel.run("%whos").stdout)
    assert kernel.value("'big' in get_ipython().run_line_magic('who_ls', ''), has('big')") == (True, False)
    assert "A cell that names it" in kernel.run("eval('bi' + 'g')", check=False).error
    assert "A cell that names it" in kernel.run("globals()['bi' + 'g']", check=False).stderr
    assert "A cell that names it" in kernel.run("__import__('__main__').big", check=False).stderr
    kernel.run("name = 'other'")
    assert kernel.value("len(eval('big')), len(globals()[name]), has('thi' + 'rd')") == (N, N, False)
    kernel.run("%reset -f")
    assert "A cell that names it" not in kernel.run("third", check=False).error


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_what_the_kernel_has_no_room_for_still_reaches_the_next_job(own_kernel):
    own_kernel.run(f"%%submit --wait\nimport numpy\nbig = numpy.ones({8 * N}); count = len(big)")
    kernel = psutil.Process(own_kernel.pid)
    kernel.rlimit(psutil.RLIMIT_AS, (kernel.memory_info().vms + (400 << 20), psutil.RLIM_INFINITY))
    assert "Nothing is lost" in own_kernel.run("big[0]", check=False).error
    own_kernel.run("%%submit\ntotal = float(big.sum())")
    assert own_kernel.value("total == count")
    kernel.rlimit(psutil.RLIMIT_AS, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    assert own_kernel.value("float(big[0])") == 1


def test_jobs_that_only_read_it_run_side_by_side(kernel, latch):
    kernel.run(f"%%submit --wait\nbig = np.ones({N})")
    kernel.run(f"%%submit\n{latch}\nslow = float(big.sum())")
    kernel.run("%%submit\nquick = float(big.max())")
    assert kernel.value("quick, has('big')") == (1, False)
    latch.open()
    assert kernel.value("slow") == N


def test_a_change_that_nobody_waited_for_is_announced(kernel, latch):
    kernel.run(f"%%submit --wait\nbig = np.ones({N})")
    kernel.run(f"%%submit\n{latch}\ngetattr(big, 'fi' + 'll')(2)")
    kernel.run("%%submit -n reader --wait\nseen = float(big[0])")
    latch.open()
    kernel.run("%jobs wait")
    kernel.shows("`big` was changed by .* had not claimed it, and job 'reader'")
    assert kernel.value("float(big[0])") == 2


def test_a_sweep_is_weighed_as_a_whole(kernel):
    kernel.run(f"%%submit --each n=[3,{N // 2},{N // 2 + 1}]\nmodel = np.ones(n); score = n")
    assert kernel.value("len(score), has('model')") == (3, False)
    kernel.run("%%submit\nsizes = [*map(len, model)]; model.append(())")
    assert kernel.value("sizes == score, has('model')") == (True, False)
    assert kernel.value("[*map(len, model)] == [*score, 0]")


def test_a_job_may_change_the_list_of_a_sweep_that_is_still_running(kernel, latch):
    kernel.run(f"%%submit --each n=[1,2]\n{latch}\nscore = n")
    kernel.run("%%submit\nscore.append(3)")
    latch.open()
    assert kernel.value("score") == [1, 2, 3]


def test_a_cached_result_has_parts_too(kernel):
    for _ in range(2):
        kernel.run("cfg = {'k': 1}")
        kernel.run(f"%%submit --cache -n cached\nbox = [cfg, np.ones({N})]; count = 1")
        assert kernel.value("count, has('box')") == (1, False)
        assert kernel.value("box[0] is cfg, len(box[1])") == (True, N)
    assert kernel.value("nbexec.get_job('cached').as_dict()['cached_from']")


def test_a_job_is_collected_only_once_its_parts_are_read_or_replaced(kernel):
    kernel.run(f"%%submit --wait -n maker\nbig = np.ones({N}); other = big + 1")
    is_collected = "(nbexec.get_job('maker').folder / 'delivered').exists()"
    assert kernel.value(f"len(big), {is_collected}") == (N, False)
    kernel.run("other = None")
    assert kernel.value(is_collected)


def test_a_new_kernel_attaches_one_name_without_the_inputs_or_the_others(own_kernel):
    own_kernel.run("class Loud:\n    def __reduce__(self): return exec, ('import os; os.loud = 1',)")
    own_kernel.run(f"import numpy as np\ngiven = [Loud(), np.ones({N})]")
    own_kernel.run("%%submit --wait -n maker\nbig = given[1] + 1; means = np.array([big.mean()])")
    own_kernel.restart()
    own_kernel.run("%jobs attach maker")
    assert own_kernel.value("means.tolist(), 'big' in get_ipython().user_ns") == ([2], False)
    own_kernel.run("%%submit\ntotal = float(big.sum())")
    assert own_kernel.value("total == float(big.sum())") and not own_kernel.value(
        "hasattr(__import__('os'), 'loud')"
    )


def test_a_stopped_or_failed_job_gives_its_large_values_to_the_next(kernel):
    kernel.run(f"%%submit --wait\nbig = np.ones({N}); 1 / 0", check=False)
    kernel.run("%%submit\ntotal = float(big.sum())")
    assert kernel.value("total, has('big')") == (N, False)


@pytest.mark.parametrize("wait", ["first, second", "%jobs wait", None])
@pytest.mark.parametrize("size", [3, N])
def test_readers_of_a_pending_array_run_side_by_side_once_it_exists(kernel, latch, wait, size):
    """Each reader ends only when the other has started."""
    meet = "os.mkdir('{}')\nwhile not os.path.isdir('{}'): __import__('time').sleep(0.01)"
    kernel.run(f"meet = {meet!r}")
    kernel.run(f"%%submit\n{latch}\nX = np.ones({size})")
    kernel.run("%%submit -i os -n one\nexec(meet.format('a', 'b'), {'os': os}); first = float(X.sum())")
    kernel.run("%%submit -i os -n two\nexec(meet.format('b', 'a'), {'os': os}); second = float(X.max())")
    cell = kernel.start(wait or "pass")
    latch.open()
    kernel.finish(cell)
    kernel.until((kernel.folder / "b").exists)
    assert kernel.value("first, second") == (size, 1)


def test_users_of_a_pending_object_still_run_in_turn(kernel, latch):
    kernel.run(f"%%submit\n{latch}\nrng = np.random.default_rng(0); X = np.ones(3)")
    kernel.run("%%submit\n__import__('time').sleep(0.5); first = rng.random()")
    kernel.run("%%submit\nsecond = rng.random()")
    latch.open()
    assert kernel.value("[first, second] == np.random.default_rng(0).random(2).tolist()")


def test_small_results_from_a_large_frame_do_not_need_it(kernel):
    kernel.run(
        f"%%submit\nimport pandas as pd\ndf = pd.DataFrame(np.ones(({N // 2}, 2)), columns=['a', 'g'])"
    )
    kernel.run("%%submit\nmeans, top, summary = df.groupby('g').a.mean(), df.head(), df.describe()")
    assert kernel.value("means.tolist(), len(top), len(summary), has('df')") == ([1], 5, 8, False)


def test_clean_up_spares_a_part_that_an_attached_name_stands_for(own_kernel):
    own_kernel.run(f"%%submit --wait -n maker\nimport numpy\nbig = numpy.ones({N})")
    own_kernel.run("len(big)")
    own_kernel.restart()
    own_kernel.run("%jobs attach maker")
    own_kernel.run("from nbexec import store; from nbexec.store import cleanup")
    assert own_kernel.value("cleanup.trim(store.current_store(), 0, 0).jobs") == 1
    assert own_kernel.value("float(big.sum())") == N
