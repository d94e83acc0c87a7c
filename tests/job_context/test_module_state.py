"""What the notebook has changed in a module is there in the job, or is named in a warning."""

import re
import subprocess
import sys
import uuid

import pytest

from tests.support.kernel import Kernel
from tests.support.programs import script
from tests.support.rigs import need_torch

LIB = """
import dataclasses, os, random
@dataclasses.dataclass
class Options:
    lr: float = 0.1
    pid: int = dataclasses.field(default_factory=os.getpid)
    def show(self, name): return getattr(self, name)
    def scale(self, by): self.lr *= by
class Config:
    epochs, loaded, _words = 1, False, {}
    @classmethod
    def get(cls):
        if not cls.loaded: cls._words["a"], cls.loaded = 1, True
        return cls._words.get("a")
rng = random.Random()
STARTED = {}
STARTED["pid"] = os.getpid()
connected = False
def connect(timeout=1):
    global connected, _connection
    if not connected: connected, _connection = True, open(os.devnull)
    return _connection.mode
NAMES = []
def register(name):
    assert name not in NAMES
    NAMES.append(name)
cfg = Options()
CFG = dict(depth=1, pid=os.getpid())
OUTER = dict(inner={"a": 1})
INNER = OUTER["inner"]
history, _rate, LOCK = [], 0, None
def configure(depth): CFG["depth"] = depth
def set_rate(rate):
    global _rate
    _rate = rate
def state(cfg=cfg): return cfg.lr, Config.epochs, CFG["depth"], _rate
def train():
    history.append(CFG["depth"])
    return CFG["depth"]
"""


@pytest.fixture
def name(kernel, tmp_path):
    name = f"lib_{uuid.uuid4().hex[:8]}"
    (tmp_path / f"{name}.py").write_text(LIB)
    yield name
    kernel.run("for name in [name for name in sys.modules if name.startswith('lib_')]: del sys.modules[name]")


def in_job(kernel, expression):
    cell = kernel.run(f"%%submit\nseen = {expression}", headless=True)
    assert not cell.stderr
    assert kernel.value(f"nbexec.submit(lambda: ({expression})).result()") == kernel.value("seen")
    return kernel.value("seen")


@pytest.mark.parametrize("same_cell", [True, False])
def test_objects_classes_and_setters_reach_the_job(kernel, name, same_cell):
    steps = [
        f"import {name} as lib",
        "lib.cfg.lr = 0.5; lib.Config.epochs = 9; lib.configure(3); lib.set_rate(7)",
    ]
    for cell in ["\n".join(steps)] if same_cell else steps:
        kernel.run(cell)
    assert in_job(kernel, "lib.state()") == (0.5, 9, 3, 7)


def test_a_change_that_no_text_shows_reaches_the_job(kernel, name):
    kernel.run(f"import {name} as other")
    kernel.run("_ = [vars(each).update(lr=2) for each in [other.cfg]], other.Config.get()")
    assert in_job(kernel, "other.state()[0], other.Config.get()") == (2, 1)
    sweep = "nbexec.Executor().sweep(lambda _: other.rng.random(), 'abc').results()"
    assert len(set(kernel.value(sweep))) == 3
    kernel.run("other.rng.seed(1)")
    assert f"same random generator in `{name}.rng`" in kernel.run(sweep).stderr
    kernel.run("%%submit\ndrawn = other.rng.random()", headless=True)
    assert kernel.value("[drawn, other.rng.random()]") == [0.13436424411240122, 0.8474337369372327]


def test_what_nothing_changed_is_the_jobs_own(kernel, name):
    kernel.run(f"import {name} as lib\nfrom {name} import cfg")
    kernel.run("lib.cfg.lr = 0.5; lib.cfg.show('lr'); lib.connect(2); lib.CFG['depth'] = 2")
    own = "lib.cfg.pid == lib.CFG['pid'] == lib.STARTED['pid'] == os.getpid()"
    said = kernel.run(f"%%submit\nseen = {own}, cfg.lr, lib.connect()", headless=True).stderr
    assert kernel.value("seen") == (True, 0.5, "r")
    assert re.search(rf"{name}\._connection was changed in this kernel.*{name}\.connected goes with it", said)


def test_methods_nested_objects_and_deletions(kernel, name):
    kernel.run(f"import {name} as lib")
    kernel.run("lib.cfg.scale(3); lib.OUTER['inner']['a'] = 2; del lib.CFG['depth']; lib.history.append(5)")
    got = in_job(kernel, "round(lib.cfg.lr, 2), lib.INNER, 'depth' in lib.CFG, lib.history")
    assert got == (0.3, {"a": 2}, False, [5])


def test_an_imported_object_is_one_object_in_the_job(kernel, name):
    kernel.run(f"from {name} import CFG, cfg, history, state, train")
    cell = kernel.run(
        "%%submit\nCFG['depth'] = cfg.lr = 2; got = train(), state()[0], len(history)", headless=True
    )
    assert not cell.stderr
    assert kernel.value("got, history[:], train()") == ((2, 2, 1), [2], 2)
    kernel.run("%%submit --each depth=[4, 5]\nCFG['depth'] = depth; swept = train()", headless=True)
    assert kernel.value("swept") == [4, 5]
    kernel.run("def fit(depth):\n    CFG['depth'] = depth\n    return train()")
    assert kernel.value("nbexec.Executor().sweep(fit, [6, 7]).results()") == [6, 7]


def test_a_value_that_was_only_displayed_stays(kernel, name):
    kernel.run(f"import {name} as lib")
    kernel.run("lib.NAMES")
    assert in_job(kernel, "lib.NAMES") == []


def test_a_modules_model_stays_with_its_optimizer(kernel, name, tmp_path):
    need_torch()
    (tmp_path / f"{name}.py").write_text("""
import torch
net = torch.nn.Linear(1, 1, bias=False)
opt = torch.optim.SGD(net.parameters(), 1)
def train():
    net(torch.ones(1)).backward(); opt.step()
    return net.weight.item()
""")
    kernel.run(f"import torch; from {name} import net, train")
    kernel.run("net.load_state_dict({'weight': torch.tensor([[5.0]])})")
    assert kernel.value("nbexec.submit(lambda: net.train() and train()).result()") == 4
    assert not kernel.run("%%submit\nseen = net.train() and train()", headless=True).stderr
    assert kernel.value("seen, net.weight.item(), train()") == (4, 4, 2)


def test_a_registry_that_other_modules_fill(kernel, name, tmp_path):
    source = f"from {name} import CFG, register\nclass Net: ...\nCFG['net'] = Net\nregister('net')\n"
    (tmp_path / f"{name}_models.py").write_text(source)
    kernel.run(f"import {name} as lib")
    kernel.run(f"import {name}_models as models")
    assert in_job(kernel, "models.Net is lib.CFG['net'], lib.NAMES") == (True, ["net"])
    kernel.run("lib.register('mine')")
    assert in_job(kernel, "lib.NAMES, models.Net.__name__") == (["net", "mine"], "Net")
    assert in_job(kernel, "models.CFG['net'].__name__") == "Net"


def test_notebook_code_travels_and_what_cannot_is_named_once(kernel, name):
    kernel.run(f"import sqlite3, threading, {name} as lib")
    kernel.run("class Mine: ...\nlib.CFG['model'] = Mine; lib.LOCK = threading.Lock(); lib.train = lambda: 2")
    kernel.run("lib.DB = sqlite3.connect(':memory:')")
    (said,) = kernel.run("%%submit\nlib", headless=True).stderr.splitlines()
    assert f"{name}.DB was changed in this kernel" in said and "%%everywhere" in said
    assert in_job(kernel, "lib.CFG['model'] is Mine, lib.train()") == (True, 2)


def test_attributes_of_installed_libraries(own_kernel):
    own_kernel.run("""
import csv, json, sys, textwrap
from fractions import Fraction
csv.excel.delimiter = ";"; sys.argv = ["train"]; Fraction.unit = "m"
def never_called():
    import tempfile
    tempfile.tempdir = "/"
import tempfile; tempfile.gettempdir()
""")
    expression = "(csv.excel.delimiter, sys.argv, Fraction.unit)"
    assert in_job(own_kernel, expression) == (";", ["train"], "m")
    own_kernel.run(f"%%submit --env TMPDIR={own_kernel.folder}\nseen = tempfile.gettempdir()", headless=True)
    assert own_kernel.value("seen") == str(own_kernel.folder)
    own_kernel.run("textwrap.dedent = lambda text: text")
    assert in_job(own_kernel, "textwrap.dedent(' a')") == " a"


def test_a_script_and_the_jobs_that_its_jobs_submit(store_dir):
    (store_dir.parent / "work" / "lib.py").write_text(LIB)
    (store_dir.parent / "work" / "main.py").write_text("""
import lib, nbexec
lib.cfg.lr = 0.5
lib.configure(3)
print(nbexec.submit(lambda: (lib.state(), nbexec.submit(lib.state).result())).result())
""")
    ran = script("import runpy, sys; sys.path.insert(0, '.'); runpy.run_path('main.py', run_name='__main__')")
    assert ran.strip() == "((0.5, 1, 3, 0), (0.5, 1, 3, 0))"


@pytest.mark.parametrize(
    ("setup", "change", "expression"),
    [
        ("import {name} as lib", "lib.cfg.lr = 3", "lib.state()"),
        ("os.environ['MODE'] = 'a'", "os.environ['MODE'] = 'b'", "os.environ['MODE']"),
        ("os.mkdir('other')", "os.chdir('other')", "os.getcwd()"),
        ("import decimal", "decimal.getcontext().prec = 5", "str(decimal.Decimal(1) / 3)"),
    ],
)
def test_the_cache_sees_the_surroundings(kernel, name, setup, change, expression):
    def cached():
        kernel.run(f"%%submit --cache\nseen = {expression}", headless=True)
        kernel.run(f"job = nbexec.Executor(cache=True).submit(lambda: {expression})")
        assert kernel.value("job.result()") == kernel.value("seen") == kernel.value(expression)
        return kernel.value("bool(job.as_dict()['cached_from'])")

    kernel.run(setup.format(name=name))
    assert [cached(), cached()] == [False, True]
    kernel.run(change)
    try:
        assert not cached()
    finally:
        kernel.run("import decimal; decimal.setcontext(decimal.Context())")


def test_pytorchs_switches_and_log_files_follow(own_kernel):
    need_torch()
    own_kernel.run("""
import logging, torch
torch.use_deterministic_algorithms(True); torch.set_float32_matmul_precision("high")
logging.basicConfig(filename="train.log", level=logging.INFO, format="%(message)s!", force=True)""")
    switches = "torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()"
    assert in_job(own_kernel, f"({switches}, logging.info('epoch'))") == (True, "high", None)
    assert (own_kernel.folder / "train.log").read_text() == "epoch!\n" * 2


@pytest.mark.slow
def test_what_was_changed_before_nbexec_was_loaded(tmp_path):
    with Kernel(tmp_path, load=False) as kernel:
        kernel.run("""
import csv, logging, random, pandas as pd
from PIL import Image
from tqdm import tqdm
Image.MAX_IMAGE_PIXELS = 7; csv.excel.delimiter = ";"; tqdm.pandas(disable=True); random.seed(1)
logging.getLogger("study").setLevel(10)""")
        kernel.run("%load_ext nbexec\nimport nbexec")
        seen = "Image.MAX_IMAGE_PIXELS, csv.excel.delimiter, int(pd.Series([-1]).progress_apply(abs)[0])"
        assert in_job(kernel, f"{seen}, logging.getLogger('study').level") == (7, ";", 1, 10)
        kernel.run("%%submit\ndrawn = random.random()")
        assert kernel.value("drawn") == 0.13436424411240122


@pytest.mark.slow
def test_a_users_module_that_was_changed_before_nbexec_was_imported(store_dir):
    (store_dir.parent / "work" / "lib.py").write_text(LIB.replace("os.getpid", "int"))
    source = """
import lib
lib.cfg.lr = 0.5; lib.configure(3); lib.train = lambda: 2
import nbexec
job = nbexec.submit(lambda: lib.state())
print(job.result(), job.stderr)
"""
    ran = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=120)
    assert ran.stdout.startswith("(0.5, 1, 3, 0) nbexec: The job's import has not made lib.train as"), ran


def test_a_sweeps_changes_to_a_module_are_dropped_with_a_warning(kernel, name):
    kernel.run(f"import {name} as lib")
    said = kernel.run(
        "%%submit --each k=[1,2]\nlib.history.append(k); own = lib.history", headless=True
    ).stderr
    assert f"`{name}.history` were dropped" in said
    assert kernel.value("own, lib.history") == ([[1], [2]], [])


def test_a_dry_run_lists_the_changes_that_go_and_those_that_stay(own_kernel):
    own_kernel.run("import base64, textwrap")
    own_kernel.run("textwrap.TextWrapper.sentence_end_re = None; base64.b32encode(b'a')")
    text = own_kernel.run("%%submit --dry-run\ntextwrap, base64").stdout
    going, _, staying = text.partition("Would send these changes")[2].partition("Would leave these here")
    assert "textwrap.TextWrapper.sentence_end_re" in going and "base64" not in going
    assert "base64._b32tab2" in staying and "textwrap" not in staying


def test_a_script_that_imports_nbexec_has_importlib_as_it_was(store_dir):
    source = """
import builtins, importlib, importlib._bootstrap as inner, importlib._bootstrap_external as outer
def parts():
    owners = inner, outer, importlib, builtins, outer.SourceFileLoader, outer._LoaderBasics, outer.PathFinder
    return [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners]
before = parts()
import nbexec, fractions
assert nbexec.submit(lambda: str(fractions.Fraction(2, 4))).result() == "1/2"
print(parts() == before)
"""
    assert script(source).strip() == "True"


def test_a_module_that_is_the_first_to_import_nbexec(store_dir):
    (store_dir.parent / "work" / "lib.py").write_text(f"import nbexec\n{LIB}\nROWS = (row for row in 'ab')")
    source = """
import lib
lib.cfg.lr = 0.5; lib.configure(3); lib.set_rate(2); lib.Config.epochs = 4; lib.history.append([1])
print(lib.nbexec.submit(lambda: (lib.state(), lib.history)).result())
"""
    ran = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=120)
    assert (ran.stdout, ran.stderr) == ("((0.5, 4, 3, 2), [[1]])\n", "")
