"""A change to one thing in a module leaves the rest as the job's own import makes it."""

import uuid

import pytest

from tests.support.rigs import need_torch

NODE = "os.environ.get('WHERE', 'kernel')"


@pytest.fixture
def module(kernel, tmp_path):
    """Imports a source as `m`. `OTHER` in it names a module with the source `other`."""

    def make(source, other=""):
        name = f"made_{uuid.uuid4().hex[:8]}"
        (tmp_path / f"{name}_other.py").write_text(f"import os\n{other}")
        (tmp_path / f"{name}.py").write_text("import os\n" + source.replace("OTHER", f"{name}_other"))
        assert not kernel.run(f"import {name} as m").stdout
        return name

    yield make
    kernel.run(
        "for name in [name for name in sys.modules if name.startswith('made_')]: del sys.modules[name]"
    )


def on_a_node(kernel, expression):
    assert not kernel.run(f"%%submit --env WHERE=node\nseen = {expression}", headless=True).stderr
    return kernel.value("seen")


AS_IN_THE_KERNEL = {
    "a preset is swapped": (
        "PRESETS = dict(s=dict(w=8), b=dict(w=512))\nCFG = dict(model=PRESETS['s'])",
        "m.CFG.update(model=m.PRESETS['b'])",
        "m.PRESETS, m.CFG",
    ),
    "a named item moves": (
        "BASE = dict(n=1)\nALL = [BASE]",
        "m.ALL.insert(0, dict(n=2)); m.BASE['n'] = 3",
        "m.BASE, m.ALL, m.ALL[1] is m.BASE",
    ),
    "one of its objects is chosen": (
        "FAST, EXACT = dict(), dict()\nMODE = FAST",
        "m.MODE = m.EXACT",
        "m.MODE is m.EXACT, m.MODE is m.FAST",
    ),
    "two are exchanged": ("A, B = list('a'), list('b')", "m.A, m.B = m.B, m.A", "m.A, m.B"),
    "an item is deleted": ("COLS = 'a b c'.split()", "del m.COLS[0]", "m.COLS"),
    "keys are added": ("W = dict(m=1)", "m.W['z'] = 2; m.W['a'] = 3", "list(m.W)"),
    "a frame is edited": (
        "import pandas\ndf = pandas.DataFrame({'x': [1.0, -2]})\ndef total(df=df): return float(df.x.sum())",
        "m.df.loc[m.df.x < 0, 'x'] = 0",
        "m.total()",
    ),
    "a frame's attrs go with it": (
        "import pandas\nTABLE = pandas.DataFrame({'x': [1]})",
        "m.TABLE.loc[0, 'x'] = 2; notes = m.TABLE.attrs; notes['unit'] = 'm'",
        "m.TABLE.attrs",
    ),
    "a setter transforms": (
        "class C:\n    out = property(lambda c: c._p, lambda c, v: setattr(c, '_p', 'a/' + v))\ncfg = C()",
        "m.cfg.out = 'b'",
        "m.cfg.out",
    ),
    "a config is frozen": (
        "class C(dict):\n    __getattr__, frozen = dict.get, True\n"
        "    def __setattr__(c, k, v): assert not C.frozen; c[k] = v\n"
        "cfg = C(lr=1)\ndef freeze(): C.frozen = not C.frozen",
        "m.freeze(); m.cfg.lr = 2; m.freeze()",
        "m.cfg.lr",
    ),
    "an attribute goes": (
        "class M:\n    def fit(s, x): s.w = x; vars(s).pop('old')\nmodel = M(); model.old = 1",
        "m.model.fit(1)",
        "vars(m.model)",
    ),
    "a registry is callable": (
        "class R(dict):\n    __getattr__, __call__ = dict.__getitem__, dict.get\nMODELS = R()",
        "m.MODELS.update(a=1)",
        "dict(m.MODELS)",
    ),
    "a class cannot be hashed": (
        "class Eq(type):\n    def __eq__(a, b): return a is b\nclass U(metaclass=Eq): ...\nu = U()\n"
        "globals()[3] = N = int()",
        "m.N = 1",
        "m.N",
    ),
    "the cell is captured": ("N = int()", "%%capture\nm.N = 1", "m.N"),
    "a function is replaced by its namesake": (
        "import OTHER as other\ndef loss(): return 1",
        "m.loss = m.other.loss",
        "m.loss()",
    ),
}


@pytest.mark.parametrize("case", AS_IN_THE_KERNEL)
def test_the_job_sees_what_the_kernel_sees(kernel, module, case):
    source, change, expression = AS_IN_THE_KERNEL[case]
    module(source, other="def loss(): return 2")
    kernel.run(change)
    assert on_a_node(kernel, expression) == kernel.value(f"({expression})")


NEVER_SET_HERE = {
    "by a submitted cell": "%%submit --env WHERE=other\nm.CFG, m.DEVICE",
    "by a submitted function": "def job(): m.CFG.update(lr=2); m.seed(1, 'x')\nnbexec.submit(job).result()",
    "by a namesake": "import random; random.seed(0)",
    "through a parameter": "def tweak(m): m.DEVICE = 'x'\ntweak(type('Other', (), {}))",
    "in the environment": "os.environ['WHERE'] = 'kernel'",
}


@pytest.mark.parametrize("case", NEVER_SET_HERE)
def test_what_the_kernel_did_not_set_is_the_nodes(own_kernel, case):
    (own_kernel.folder / "m.py").write_text(f"""
import os
from os import environ
DEVICE, CFG = {NODE}, dict(paths=dict(root={NODE}))
def seed(number, device=None):
    global DEVICE
    DEVICE = device
""")
    own_kernel.run("import os, m\nfrom m import CFG")
    own_kernel.run(NEVER_SET_HERE[case], headless=True)
    expression = "m.DEVICE, m.CFG['paths']['root'], m.environ['WHERE'], len(CFG)"
    assert on_a_node(own_kernel, expression) == ("node", "node", "node", 1)


def test_a_constant_that_a_star_import_overrides(kernel, module):
    module("ROOT = 'default'\nfrom OTHER import *", other=f"ROOT = {NODE}")
    assert on_a_node(kernel, "m.ROOT") == "node"


def test_a_change_that_came_back_from_a_job_goes_to_the_next(kernel, module):
    kernel.run(f"from {module('RUN = dict(lr=1)')} import RUN")
    kernel.run("%%submit\nRUN['lr'] = 2", headless=True)
    assert on_a_node(kernel, "m.RUN") == {"lr": 2}


def test_a_visible_change_does_not_hide_another(kernel, module):
    module("CONF = dict(seed=0, opt=dict(lr=1))\ndef loss(): ...")
    kernel.run("m.CONF['seed'] = 1; opt = m.CONF['opt']; opt['lr'] = 5")
    kernel.run("import functools; m.loss = functools.wraps(m.loss)(lambda: 2)")
    assert on_a_node(kernel, "m.CONF, m.loss()") == ({"seed": 1, "opt": {"lr": 5}}, 2)


@pytest.mark.parametrize(
    "base", ["def __getstate__(s): s.load()", "__class__ = property(lambda s: s.load())"]
)
def test_importing_wakes_no_lazy_object(kernel, module, base):
    module(f"class Lazy:\n    def load(s): s.awake = True\n    {base}\nsettings = Lazy()")
    assert kernel.value("vars(m.settings)") == {}


def test_a_named_layer_stays_in_its_model_and_frozen(kernel, module):
    need_torch()
    module("""
import torch
head = torch.nn.Linear(1, 1, bias=False)
net = torch.nn.Sequential(head)
opt = torch.optim.SGD(net.parameters(), 1)""")
    kernel.run("m.net.load_state_dict({'0.weight': m.torch.tensor([[5.0]])}); m.head.requires_grad_(False)")
    same = "m.net[0] is m.head and m.opt.param_groups[0]['params'][0] is m.head.weight"
    kernel.run(f"%%submit\nseen = {same}, m.head.weight.item(), m.head.weight.requires_grad", headless=True)
    assert kernel.value("seen") == (True, 5, False)
