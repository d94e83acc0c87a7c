"""A resident that a new kernel takes over has that kernel's code, settings and environment."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import nbexec
from tests.resident.test_values import BIG, ON
from tests.support.clusters import client

MODEL = """
def f(): return {0}
class Model:
    def predict(self): return {0}
"""


def write(kernel, **sources):
    for name, source in sources.items():
        path = kernel.folder / f"{name.replace('__', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)


def restart(kernel, prelude):
    kernel.restart(kill=True)
    kernel.run(prelude)


def there(kernel, expression, lead=""):
    kernel.run(f"{ON}\n{lead}\nseen = {expression}")
    return kernel.value("seen")


@pytest.mark.parametrize("way", ["kernel imports", "cell imports", "function", "attached", "ended"])
def test_an_edited_module_and_those_that_import_it_have_the_new_code(own_kernel, prelude, way):
    kernel, imports = own_kernel, "import user, helper, kit.part"
    write(kernel, user="from helper import f\ndef g(): return f()", kit__part="import user\ng = user.g")
    expression = "helper.f(), user.g(), kit.part.g(), hasattr(helper, 'old')"

    def run_all():
        if way != "cell imports":
            kernel.run(imports)
        if way == "function":
            return kernel.value(f"nbexec.Executor(on=on).submit(lambda: ({expression})).result()")
        return there(kernel, expression, imports * (way == "cell imports"))

    write(kernel, helper=MODEL.format(1) + "old = 1")
    assert run_all() == (1, 1, 1, True)
    kernel.run("resident().cancel()" if way == "ended" else "pass")
    write(kernel, helper=MODEL.format(22))
    restart(kernel, prelude)
    kernel.run("%jobs attach $on" if way == "attached" else "pass")
    assert run_all() == (22, 22, 22, False)
    assert kernel.value("len(nbexec.residents())") == 1 + (way == "ended")


def test_held_values_stay_and_get_the_new_code(own_kernel, prelude):
    kernel = own_kernel
    write(kernel, helper=MODEL.format(1))
    kernel.run("import helper")
    kernel.run(f"{ON} --wait\nm = helper.Model(); m.w, m.f = {BIG}, helper.f; left = (n for n in (7, 8))")
    write(kernel, helper=MODEL.format(22))
    restart(kernel, prelude)
    assert there(kernel, "m.predict(), m.f(), next(left)") == (22, 22, 7)
    kernel.run("import helper")
    assert kernel.value("type(m) is helper.Model, float(m.w[3])") == (True, 3)


@pytest.mark.parametrize("magic", ["", "%%everywhere", f"{ON} --wait"])
@pytest.mark.parametrize("is_function", [False, True])
def test_settings_and_variables_that_the_new_kernel_has_not_set_are_gone(
    own_kernel, prelude, magic, is_function
):
    kernel, imports = own_kernel, "import decimal, warnings"
    expression = (
        "os.environ.get('MODE'), np.get_printoptions()['precision'], np.geterr()['divide'], "
        "decimal.getcontext().prec, warnings.filters[0][0], os.path.basename(os.getcwd())"
    )
    kernel.run(imports)
    fresh = there(kernel, expression)
    kernel.run(
        f"{magic}\nos.environ['MODE'] = 'a'; np.set_printoptions(precision=2); np.seterr(divide='raise')\n"
        "decimal.getcontext().prec = 5; warnings.simplefilter('error')"
    )
    kernel.run("os.mkdir('sub'); os.chdir('sub')")
    assert there(kernel, expression) == ("a", 2, "raise", 5, "error", "sub")
    restart(kernel, f"{prelude}\n{imports}")
    if is_function:
        assert kernel.value(f"nbexec.Executor(on=on).submit(lambda: ({expression})).result()") == fresh
    assert there(kernel, expression) == fresh


@pytest.mark.parametrize("magic", ["", "%%everywhere"])
def test_the_old_kernels_changes_to_modules_are_gone(own_kernel, prelude, magic):
    kernel, imports = own_kernel, "import helper, logging, string"
    cached = "import functools\n@functools.cache\ndef scaled(): return 2 * scale"
    write(kernel, helper=f"scale, steps = 1, []\n{cached}")
    expression = (
        "helper.scaled(), helper.steps[:], hasattr(helper, 'extra'), string.digits, "
        "logging.getLogger('mine').level"
    )
    kernel.run(imports)
    kernel.run(
        f"{magic}\nhelper.scale = helper.extra = 3; helper.steps.append(1); string.digits = '01'\n"
        "logging.getLogger('mine').setLevel(10)"
    )
    assert there(kernel, expression) == (6, [1], True, "01", 10)
    restart(kernel, f"{prelude}\n{imports}")
    assert there(kernel, expression) == (2, [], False, "0123456789", 0)
    kernel.run("helper.scale = 4")
    assert there(kernel, "helper.scale") == 4


def test_what_waited_for_an_import_there_is_gone_too(own_kernel, prelude):
    kernel = own_kernel
    write(kernel, helper="scale = 1")
    kernel.run("import helper, pandas as pd; helper.scale = 3; pd.options.display.max_rows = 3")
    kernel.run(f"{ON} --wait\nimport sys")
    restart(kernel, f"{prelude}\nimport helper, pandas as pd")
    assert there(kernel, "helper.scale, pd.options.display.max_rows") == (1, 60)


@pytest.mark.parametrize("is_late", [False, True])
def test_what_a_module_reads_at_import_is_read_again(own_kernel, prelude, is_late):
    kernel = own_kernel
    write(kernel, mode="import os\nvalue = os.environ.get('MODE')", rate="value = open('rate').read()")
    for mode, rate in (("a", "1"), ("b", "2"), (None, "3")):
        (kernel.folder / "rate").write_text(rate)
        kernel.run(f"{ON} --wait\nimport sys" if is_late else "pass")
        kernel.run(f"os.environ['MODE'] = {mode!r}" if mode else "pass")
        kernel.run("import mode, rate; os.environ.pop('MODE', None)")
        assert there(kernel, "mode.value, rate.value") == (mode, rate)
        restart(kernel, prelude)


def test_what_cells_left_in_an_unchanged_module_stays_and_no_module_runs_again(own_kernel, prelude):
    kernel, logs = own_kernel, "open('imports', 'a').write('.')\n"
    write(kernel, quiet=logs, helper=f"{logs}import time\nbegan, model, scale = time.time(), None, 1")
    kernel.run("import helper, quiet; helper.scale = 2")
    kernel.run(f"{ON} --wait\nhelper.model = 'loaded'; quiet")
    restart(kernel, f"{prelude}\nimport helper, quiet")
    began = kernel.value("helper.began")
    assert there(kernel, "helper.model, helper.scale, helper.began") == ("loaded", 1, began)
    assert (kernel.folder / "imports").read_text() == "." * 6  # twice in each kernel, and twice there


@pytest.mark.parametrize("fault", ["removed", "raises"])
def test_a_module_that_no_longer_imports_fails_only_the_cell_that_imports_it(own_kernel, prelude, fault):
    kernel = own_kernel
    write(kernel, helper=MODEL.format(1))
    kernel.run("import helper")
    kernel.run(f"{ON} --wait\nbig = {BIG} * helper.f()")
    write(kernel, helper="1 / 0")
    if fault == "removed":
        (kernel.folder / "helper.py").unlink()
    restart(kernel, prelude)
    assert there(kernel, "float(big[2])") == 2
    assert not kernel.run(f"{ON} --wait\nimport helper", check=False).ok
    write(kernel, helper=MODEL.format(22))
    kernel.run("import importlib; importlib.invalidate_caches()\nimport helper")
    assert there(kernel, "helper.f()") == 22


@pytest.mark.parametrize(
    ("library", "change", "expression"),
    [
        ("pandas", "pandas.options.display.max_rows = 3", "pandas.options.display.max_rows"),
        (
            "matplotlib",
            "matplotlib.rcParams['lines.linewidth'] = 9",
            "matplotlib.rcParams['lines.linewidth']",
        ),
        ("sklearn", "sklearn.set_config(assume_finite=True)", "sklearn.get_config()['assume_finite']"),
        ("torch", "torch.set_default_dtype(torch.float64)", "str(torch.ones(1).dtype)"),
        ("torch", "torch.set_grad_enabled(False)", "torch.is_grad_enabled()"),
    ],
)
def test_a_librarys_setting_is_the_new_kernels(own_kernel, prelude, library, change, expression):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    kernel = own_kernel
    kernel.run(f"import {library}\n{change}")
    changed = there(kernel, expression)
    restart(kernel, f"{prelude}\nimport {library}")
    assert there(kernel, expression) == kernel.value(expression) != changed
    assert "nbexec: the kernel's" not in kernel.text


def test_seeded_numbers_repeat_only_if_the_new_kernel_seeds_too(own_kernel, prelude):
    kernel, drawn = own_kernel, []
    for seeding in ("np.random.seed(0)", "np.random.seed(0)", "pass"):
        kernel.run(seeding)
        drawn.append(there(kernel, "np.random.rand()"))
        restart(kernel, prelude)
    first, second = np.random.RandomState(0).rand(2)
    assert drawn[:2] == [first, first] and drawn[2] not in (first, second)


def test_a_held_object_follows_its_class_through_two_edits(own_kernel, prelude):
    kernel = own_kernel
    source = """
import dataclasses, enum
class Kind(enum.Enum):
    A = 1
class Base:
    def predict(self): return {0}
@dataclasses.dataclass
class Model(Base):
    w: object
    kind: Kind = Kind.A
    def predict(self): return super().predict(), self.kind is Kind.A
"""
    write(kernel, helper=source.format(1))
    kernel.run("from helper import Model")
    kernel.run(f"{ON} --wait\nm = Model({BIG}); predict = [m.predict, m.w]")
    for version in (22, 333):
        write(kernel, helper=source.format(version))
        restart(kernel, f"{prelude}\nfrom helper import Model")
        assert there(kernel, "m.predict(), predict[0](), type(m) is Model") == (*[(version, True)] * 2, True)
    kernel.run("resident().cancel()")
    assert kernel.value("m.predict()") == (333, True)


def test_the_next_script_has_its_own_code_and_finds_what_a_function_loaded(store_dir):
    script = """
        import helper, cache
        executor = nbexec.Executor(on="r")
        {}
        print(executor.submit(lambda: helper.f() + cache.model).result())
    """
    Path("cache.py").write_text("model = None\ndef load():\n    global model\n    model = 100")
    Path("helper.py").write_text(MODEL.format(1))
    assert client(script.format("executor.submit(cache.load)")) == ["101"]
    Path("helper.py").write_text(MODEL.format(22))
    assert client(script.format("")) == ["122"]
    assert nbexec.get_resident("r").cancel()
