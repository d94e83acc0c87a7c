"""Where a name's value lives, and when it moves."""

import re

import pytest

from tests.cells.notebooks import waits
from tests.support.rigs import need_torch

ON = "%%submit --on $on"
BIG = "np.arange(100_000.0)"


def held(kernel):
    kernel.run("%jobs wait")
    return kernel.value("sorted(resident().variables)")


def bytes_sent(kernel):
    """With the last job."""
    folder = "nbexec.jobs()[-1]._folder"
    return kernel.value(
        f"len({folder}.read_input().data) + sum(int(b.split('-')[1]) for b in {folder}.record.blobs)"
    )


@pytest.mark.kernel_matrix
def test_small_values_come_back_and_large_ones_stay_until_they_are_read(kernel):
    kernel.run(f"{ON}\nbig = {BIG}; alias = [big]; total = big.sum(); pid = os.getpid()")
    assert kernel.value("float(total), pid != os.getpid()") == (4999950000.0, True)
    assert held(kernel) == ["alias", "big"]
    assert kernel.value("resident().variables['bi' + 'g']['type']") == "numpy.ndarray"
    kernel.shows("stayed on the resident")
    kernel.run("def first(): return big[0]\nsecond = lambda: alias")
    kernel.run(f"{ON}\nbig += 1; same = os.getpid() == pid")
    assert kernel.value("same") and held(kernel) == ["alias", "big"]
    assert kernel.value("float(first())") == 1 and held(kernel) == ["alias"]
    assert kernel.value("alias[0] is big")


def test_a_large_change_to_the_kernels_object_stays_until_any_name_of_it_is_read(kernel):
    kernel.run(f"weights = {BIG}; runs = {{'a': weights}}; tail = weights[-2:]")
    kernel.run(f"{ON}\nweights *= 2")
    assert held(kernel) == ["weights"]
    assert kernel.value("tail.tolist()") == [199996, 199998] and held(kernel) == []
    kernel.run(f"{ON}\nweights[0] = -1")
    assert kernel.value("float(runs['a'][0]), runs['a'] is weights") == (-1, True)


def test_nothing_is_sent_twice_and_the_kernels_changes_go_with_the_next_reader(kernel):
    kernel.run(f"data = {{'x': {BIG}, 'scale': 1}}")
    cell = f"{ON} --wait\ntotal = float(data['x'].sum() * data['scale'])"
    kernel.run(cell)
    assert bytes_sent(kernel) > 800_000
    kernel.run("data['scale'] = 2")
    kernel.run(cell)
    assert kernel.value("total") == 9999900000 and bytes_sent(kernel) < 200_000
    kernel.run("data['x'][:] = 1")
    kernel.run(cell)
    assert kernel.value("total") == 200_000


def test_a_held_value_sees_the_kernels_change_to_what_it_holds_and_to_its_globals(kernel):
    kernel.run(
        "settings, scale = {'offset': 0}, 1\n"
        "class Model:\n  def __call__(self): return scale * 10 + self.s['offset']"
    )
    kernel.run(f"{ON}\nmodel = Model(); model.s, model.weights = settings, {BIG}")
    kernel.run("settings['offset'], scale = 3, 2")
    kernel.run(f"{ON}\nanswer = model(); model.s['calls'] = 1")
    assert kernel.value("answer, settings") == (23, {"offset": 3, "calls": 1})
    assert held(kernel) == ["model"]


def test_a_small_view_of_a_held_array_stays_a_view(kernel):
    kernel.run(f"{ON}\nbig = {BIG}; head = big[:3]")
    kernel.run("head[0] = 7")
    kernel.run(f"{ON}\nseen = float(big[0]); big[1] = 8")
    assert kernel.value("seen, head.tolist()") == (7, [7, 8, 2]) and held(kernel) == ["big"]
    kernel.run("head[2] = 9")
    assert kernel.value("big[:3].tolist(), np.shares_memory(big, head)") == ([7, 8, 9], True)


def test_a_base_that_follows_its_changed_view_has_that_change(kernel):
    kernel.run("grid = np.zeros((2, 100_000)); row = grid[0]")
    kernel.run(f"{ON} --wait\nrow += 1")
    kernel.run(f"{ON}\ntotal = float(grid.sum())")
    assert kernel.value("total") == 100_000


def test_an_object_that_a_module_holds_is_never_read_stale(kernel):
    (kernel.folder / "registry_of_test.py").write_text("best = None\ndef score(): return float(best[0])")
    kernel.run(f"import registry_of_test as registry\nweights = registry.best = {BIG}")
    kernel.run(f"{ON} --wait\nweights += 5")
    assert kernel.value("registry.score()") == 5


@pytest.mark.kernel_matrix
def test_what_cannot_be_pickled_works_there_and_says_so_here(kernel, on):
    kernel.run(f"{ON}\nimport sqlite3\nnumbers = (n * n for n in range(9)); db = sqlite3.connect(':memory:')")
    kernel.run(f"{ON}\nfirst = [next(numbers), next(numbers)]; db.execute('create table t (x)');")
    kernel.run(f"{ON}\nthird = next(numbers); rows = db.execute('select count(*) from t').fetchone()")
    assert kernel.value("first, third, rows") == ([0, 1], 4, (0,))
    for cell in ("numbers", "%%submit\nnext(numbers)", "%%submit --on other\nnext(numbers)"):
        assert re.search(f"NameError.*generator.*--on {on}", kernel.run(cell, check=False).error)
    kernel.run("def take(): return next(numbers)")
    assert f"--on {on}" in kernel.run("take()", check=False).stderr
    kernel.run(f"{ON}\nfourth = take()")
    assert kernel.value("fourth") == 9


def test_a_large_value_that_turns_out_not_to_pickle_and_a_change_that_does_not(kernel, on):
    kernel.run("box = {}")
    kernel.run(f"{ON}\nboth = [{BIG}, iter(x for x in 'a')]; box['g'] = (x for x in 'ab')")
    assert f"--on {on}" in kernel.run("both", check=False).error
    assert re.search(f"latest state of `box`.*--on {on}", kernel.run("len(box)", check=False).error)
    kernel.run(f"{ON}\nboth.pop(); box['g'] = list(box['g'])")
    assert kernel.value("len(both), box") == (1, {"g": ["a", "b"]})


def test_an_autograd_graph_lasts_from_cell_to_cell(kernel):
    need_torch()
    kernel.run("import torch\nw = torch.ones(3, requires_grad=True)")
    kernel.run(f"{ON}\nloss = (w * w).sum()")
    assert kernel.value("loss.item()") == 3
    kernel.run(f"{ON}\nloss.backward()")
    assert kernel.value("w.grad.tolist()") == [2, 2, 2]
    kernel.run(f"{ON} --wait\nloss = (w * 3).sum()")
    kernel.run("w.grad = None")
    kernel.run(f"{ON}\nloss.backward()")
    assert kernel.value("w.grad.tolist()") == [3, 3, 3]


def test_a_compiled_model_shares_its_weights_with_the_kernels(kernel):
    need_torch()
    kernel.run("import torch\nnet = torch.nn.Linear(1, 1, bias=False)")
    kernel.run(f"{ON} --wait\nscripted = torch.jit.script(net)")
    kernel.run("net.weight.data.fill_(2)")
    kernel.run(f"{ON}\nout = scripted(torch.ones(1)); out.backward()")
    assert kernel.value("net.weight.grad.tolist(), out.item()") == ([[1]], 2)


@pytest.mark.parametrize("drop", ["del big", "big = 1", "%reset -f", "if True: del big"])
def test_a_value_that_the_notebook_drops_is_not_fetched_and_is_freed_there(kernel, prelude, drop):
    kernel.run(
        f"{ON} --wait\nimport weakref, sys\nbig = {BIG}; sys.modules['nbexec'].probe = weakref.ref(big)"
    )
    kernel.run(drop)
    kernel.run(prelude)
    kernel.run(f"{ON}\nimport sys; is_freed = sys.modules['nbexec'].probe() is None")
    assert kernel.value("is_freed") and held(kernel) == []
    assert kernel.run("assert big == 1", check=False).ok == (drop == "big = 1")
    kinds = (
        "[f.record.kind for f in nbexec.store.current_store().folders() if f.record.options.get('on') == on]"
    )
    assert kernel.value(kinds) == ["cell", "cell"]


def test_the_kernels_own_object_is_freed_there_too(kernel):
    kernel.run(f"data = {BIG}")
    kernel.run(
        f"{ON} --wait\nimport weakref, sys\nsys.modules['nbexec'].probe = weakref.ref(data); data += 1"
    )
    kernel.run("del data")
    kernel.run(f"{ON}\nimport sys; is_freed = sys.modules['nbexec'].probe() is None")
    assert kernel.value("is_freed")


def test_a_fetch_says_what_it_waits_for_and_can_be_interrupted(kernel, latch, on):
    kernel.run(f"{ON} --wait\nbig = {BIG}")
    kernel.run(f"{ON} -n busy\n{latch}")
    cell = waits(kernel, "print(big[1])")
    assert re.search(rf"`big` \(78[\d.]+ KiB\) from the resident '{on}'", cell.text)
    kernel.interrupt()
    assert "KeyboardInterrupt" in kernel.finish(cell).error
    kernel.run(f"{ON}\nbig[1] = 5")
    latch.open()
    assert kernel.value("float(big[1])") == 5


def test_values_cross_to_fresh_jobs_to_other_residents_and_to_functions(kernel):
    kernel.run(f"{ON}\nbig, other = {BIG}, {BIG}")
    kernel.run("%%submit\nbig += 1")
    kernel.run("%%submit --on {on}b\nbig += 1; third = big + other")
    kernel.run(f"{ON}\nfirst = float(third[0])")
    kernel.run(f"{ON}\nlast = {BIG}")
    assert kernel.value("first, nbexec.submit(lambda: float(last[1])).result()") == (2, 1)


def test_a_cell_that_is_run_again_comes_after_its_first_run(kernel, latch):
    kernel.run("log = []")
    for _ in range(2):
        kernel.run(f"{ON}\n{latch}\nlog.append(len(log))", cell_id="same")
    latch.open()
    assert kernel.value("log") == [0, 1]


def test_the_items_of_a_sweep_run_there_in_turn(kernel):
    kernel.run(f"{ON}\nbig = {BIG}; pid = os.getpid(); k = 'kept'")
    kernel.run(f"{ON} --each k=range(3)\nvalue = float(big[k]); here = os.getpid() == pid")
    kernel.run(f"{ON}\ntotal = sum(value), k")
    assert kernel.value("value, here, total") == ([0, 1, 2], [True] * 3, (3, "kept")) and held(kernel) == [
        "big"
    ]


def test_an_everywhere_cell_runs_there_once(kernel):
    kernel.run("%%everywhere\nlog = open('log', 'a', buffering=1); log.write(f'{os.getpid()} opened\\n')")
    for _ in range(2):
        kernel.run(f"{ON} --wait\nlog.write('cell\\n');")
    assert kernel.value("nbexec.Executor(on=on).submit(lambda: log.write('call\\n')).result()") == 5
    assert [line.split()[-1] for line in (kernel.folder / "log").read_text().splitlines()] == [
        *["opened"] * 2,
        *["cell"] * 2,
        "call",
    ]


def test_it_follows_the_kernels_environment_folder_and_reloaded_modules(own_kernel):
    kernel = own_kernel
    (kernel.folder / "helper.py").write_text("def f(): return 1\nflag = False")
    cell = f"{ON}\nseen = os.environ.get('MODE'), os.path.basename(os.getcwd()), helper.f(), helper.flag"
    kernel.run("import helper, importlib; helper.flag = True")
    kernel.run(cell)
    assert kernel.value("seen") == (None, kernel.folder.name, 1, True)
    (kernel.folder / "helper.py").write_text("def f(): return 22\nflag = False")
    kernel.run("importlib.reload(helper); os.environ['MODE'] = 'b'; os.mkdir('sub'); os.chdir('sub')")
    kernel.run(cell)
    assert kernel.value("seen") == ("b", "sub", 22, False)


def test_a_change_to_a_module_is_not_undone_by_the_echo_of_an_earlier_one(own_kernel, latch):
    kernel = own_kernel
    (kernel.folder / "state.py").write_text("step = 0")
    kernel.run("import state")
    kernel.run(f"{ON} --wait\nstate.step = 1")
    kernel.run(f"{ON}\n{latch}\nstate.step = 2")
    kernel.run(f"{ON}\nseen = state.step")
    latch.open()
    assert kernel.value("seen, state.step") == (2, 2)


def test_each_of_many_like_cells_brings_back_its_own_change_to_a_module_and_no_other(own_kernel):
    kernel = own_kernel
    (kernel.folder / "state.py").write_text("steps = []\nmode = 0")
    kernel.run("import state")
    for n in range(5):
        kernel.run(f"state.mode = {n // 3}")
        kernel.run(f"{ON} --wait\nstate.steps.append(state.mode)")
        kernel.until(lambda: kernel.value("resident().as_dict()['idle']"))
    assert kernel.value("state.steps, state.mode") == ([0, 0, 0, 1, 1], 1) and "nbexec: " not in kernel.text


def test_an_input_that_cannot_be_loaded_there_fails_only_its_own_cell(kernel):
    kernel.run(f"{ON} --wait\nbig = {BIG}")
    kernel.run("class Fussy:\n  def __reduce__(self): return int, ('no',)\nfussy, log = Fussy(), [1]")
    kernel.run(f"{ON} --wait\nlog.append(2)")
    kernel.run("log.append(3)")
    assert "cannot be loaded" in kernel.run(f"{ON} --wait\nfussy, log", check=False).error
    kernel.run(f"{ON}\nseen = log[:], float(big[1])")
    assert kernel.value("seen") == ([1, 2, 3], 1)


def test_a_value_that_cannot_be_loaded_here_stays_there(kernel, on):
    kernel.run("class Fussy:\n  def __reduce__(self): return int, ('no',)")
    kernel.run(f"{ON}\nfussy = [Fussy()]; fine = 1")
    assert re.search(f"cannot be loaded here.*--on {on}", kernel.run("fussy", check=False).error)
    kernel.run(f"{ON}\nname = type(fussy[0]).__name__")
    assert kernel.value("name, fine") == ("Fussy", 1)


@pytest.mark.parametrize("rest", ["1", BIG])
def test_a_change_that_cannot_be_loaded_here_stays_there(kernel, on, rest):
    kernel.run("class Fussy:\n  def __reduce__(self): return int, ('no',)\nbox = {'a': 1}")
    kernel.run(f"{ON}\nbox.update(fussy=Fussy(), rest={rest})")
    assert re.search(f"`box`.*cannot be loaded here.*--on {on}", kernel.run("box", check=False).error)
    kernel.run(f"{ON}\nkeys = list(box); del box['fussy']")
    assert kernel.value("keys, list(box)") == (["a", "fussy", "rest"], ["a", "rest"])


def test_a_fetch_brings_what_a_function_did_to_the_kernels_object_in_a_held_value(kernel):
    kernel.run("history = []")
    kernel.run(f"{ON}\nmodel = {{'history': history, 'weights': {BIG}}}")
    kernel.run("nbexec.Executor(on=on).submit(lambda: model['history'].append(1)).result()")
    assert kernel.value("model['history'], model['history'] is history") == ([1], True)


@pytest.mark.parametrize("use", ["eval(name)", "globals()[name]", "look_up(name)"])
def test_a_name_that_is_reached_out_of_sight_is_up_to_date(kernel, use):
    kernel.run("log, name = [1], 'lo' + 'g'\ndef look_up(name): return globals()[name]")
    kernel.run(f"{ON} --wait\nlen(log)")
    kernel.run("log.append(2)")
    kernel.run(f"{ON} --wait\n{use}.append(3)")
    assert kernel.value("log") == [1, 2, 3]


def test_a_dry_run_says_what_stays(kernel, on):
    kernel.run(f"{ON} --wait\nbig = {BIG}")
    assert f"Would use `big`, held by the resident '{on}'" in kernel.run(f"{ON} --dry-run\nbig").stdout
    assert "Would fetch `big`" in kernel.run("%%submit --dry-run\nbig").stdout and held(kernel) == ["big"]
