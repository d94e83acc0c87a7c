"""A job sees the kernel's modules and settings as they were at submit."""

import os
import subprocess
import sys
import uuid

import pytest

from nbexec.errors import SubmitError
from nbexec.job_context import context
from nbexec.store import Store


@pytest.fixture
def lib(kernel, tmp_path):
    """The file of a module that the shared kernel has never imported, and forgets afterwards."""
    yield tmp_path / f"lib_{uuid.uuid4().hex[:8]}.py"
    kernel.run("for name in [name for name in sys.modules if name.startswith('lib_')]: del sys.modules[name]")


def in_job(kernel, expression):
    return kernel.value(f"nbexec.submit(lambda: {expression}).result()")


def test_a_module_edited_or_deleted_while_the_job_is_held_stays_as_at_submit(kernel, lib):
    lib.write_text("V = 1\ndef fail(): return 1 / 0  # first version\n")
    kernel.run(f"import {lib.stem} as lib, inspect\nheld = nbexec.Executor(hold=True)")
    kernel.run(
        "jobs = [held.submit(lambda: (lib.V, lib.__file__, inspect.getsource(lib.fail))) for _ in 'ab']"
    )
    expected = (1, str(lib), "def fail(): return 1 / 0  # first version\n")
    lib.write_text("V = 2\n")
    assert kernel.value("jobs[0].release() or jobs[0].result()") == expected
    lib.unlink()
    assert kernel.value("jobs[1].release() or jobs[1].result()") == expected


@pytest.mark.parametrize("same_cell", [True, False])
def test_a_module_edited_since_its_import_runs_as_in_a_plain_cell(kernel, lib, same_cell):
    lib.write_text("def f(): return 1\nV = f() * 10\n")
    edit = f"open({lib.name!r}, 'w').write('def f(): return 2\\nV = f() * 10\\n\\n')"
    steps = ["sys.dont_write_bytecode = False", f"import {lib.stem} as lib", edit]
    for cell in ["\n".join(steps)] if same_cell else steps:
        kernel.run(cell)
    cell = kernel.run("got = nbexec.submit(lambda: (lib.f(), lib.V)).result()")
    assert kernel.value("got") == kernel.value("(lib.f(), lib.V)") == (1, 10)
    assert "has changed since this kernel imported it" in cell.stderr
    kernel.run("import importlib; importlib.reload(lib)")
    assert in_job(kernel, "(lib.f(), lib.V)") == (2, 20)


def test_an_edit_that_hides_the_imported_version_is_reported(kernel, lib):
    lib.write_text("def f(): return 1\n")
    cell = kernel.run(
        f"sys.dont_write_bytecode = True\nimport {lib.stem} as lib\nsys.dont_write_bytecode = False\n"
        f"open({lib.name!r}, 'w').write('def f(): return 22')\n"
        "got = nbexec.submit(lambda: lib.f()).result()"
    )
    assert kernel.value("got") == 22
    assert "The job runs the new code, while plain cells run the old" in cell.stderr


def test_constants_that_the_notebook_overrides_reach_the_job(kernel, lib):
    lib.write_text("import os\nLR = 0.1\nSIZES = {\n    'a': 1,\n}\nPID = os.getpid()\n")
    lib.with_stem(f"{lib.stem}_user").write_text(f"from {lib.stem} import LR\n")
    kernel.run(f"import {lib.stem} as lib, {lib.stem}_user as user\nlib.LR = 0.5; lib.SIZES['b'] = 2")
    got = in_job(kernel, "(lib.LR, user.LR, lib.SIZES, lib.PID == os.getpid())")
    assert got == (0.5, 0.1, {"a": 1, "b": 2}, True)


def test_a_constant_may_become_another_kind_of_object(kernel, lib):
    lib.write_text("DATA = 'a.csv'\n")
    kernel.run(f"import pathlib, {lib.stem} as lib\nvars(lib).update(DATA=pathlib.Path('b.csv'))")
    assert in_job(kernel, "lib.DATA.name") == "b.csv"


def test_subprocesses_and_pools_import_the_frozen_source(kernel, lib):
    lib.write_text("def f(_): return 'frozen'\n")
    kernel.run(f"""
import {lib.stem} as lib, multiprocessing, subprocess
def children():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        code = "import {lib.stem} as m; print(m.f(0))"
        return pool.map(lib.f, [0]), subprocess.check_output([sys.executable, "-c", code], text=True)
job = nbexec.Executor(hold=True).submit(children)""")
    lib.write_text("def f(_): return 'edited later'\n")
    assert kernel.value("job.release() or job.result()") == (["frozen"], "frozen\n")


def test_a_job_that_rewrites_a_module_and_reloads_it_gets_the_new_code(kernel, lib):
    lib.write_text("V = 1\n")
    kernel.run(f"import {lib.stem} as lib, importlib, pathlib")
    assert (
        in_job(kernel, "pathlib.Path(lib.__file__).write_text('V = 222') and importlib.reload(lib).V") == 222
    )


@pytest.mark.parametrize("first_import", ["in the cell", "in a module's function"])
def test_modules_that_only_the_job_imports_are_frozen_too(kernel, lib, first_import):
    package = lib.with_suffix("")
    package.mkdir()
    (package / "__init__.py").write_text("def get():\n    from .inner import V\n    return V\n")
    (package / "inner.py").write_text("from . import deep\nV = deep.V\n")
    (package / "deep.py").write_text("V = 1\n")
    if first_import != "in the cell":
        kernel.run(f"import {lib.stem}")
    kernel.run(f"%%submit --hold -n late\nimport {lib.stem}\nv = {lib.stem}.get()")
    (package / "deep.py").write_text("V = 2\n")
    kernel.run("%jobs release late")
    assert kernel.value("v") == 1


def test_shipped_modules_are_frozen_though_never_imported(kernel, lib):
    package = lib.with_suffix("")
    (package / "inner").mkdir(parents=True)
    (package / "inner/late.py").write_text("V = 1\n")
    call = f"lambda: __import__('{lib.stem}.inner.late').inner.late.V"
    kernel.run(f"job = nbexec.Executor(ship={lib.stem!r}, hold=True).submit({call})")
    (package / "inner/late.py").write_text("V = 2\n")
    assert kernel.value("job.release() or job.result()") == 1


def test_shipped_data_is_never_written_over_the_users_newer_file(kernel, tmp_path):
    (tmp_path / "data.txt").write_text("old")
    kernel.run("job = nbexec.Executor(ship='data.txt', hold=True).submit(lambda: open('data.txt').read())")
    (tmp_path / "data.txt").write_text("new")
    assert kernel.value("job.release() or job.result()") == "new"
    assert "data.txt is not as it was at submit" in kernel.value("job.stderr")


def test_shipping_what_is_not_there_is_refused(tmp_path):
    with pytest.raises(SubmitError, match=r"Cannot ship '.*absent'"):
        context.capture(Store(tmp_path).blobs, ship=[str(tmp_path / "absent")])


@pytest.mark.slow
def test_on_another_machine_the_job_has_its_code_and_names_what_is_missing(tmp_path):
    home, away, site = tmp_path / "home", tmp_path / "away", tmp_path / "site-packages"
    for folder in (home, away, site):
        folder.mkdir(parents=True)
    (home / "mine.py").write_text("V = 7\n")
    (site / "only_here.py").write_text("__version__ = '1.2'\n")
    start = (
        "import sys, pathlib; from nbexec.store import Store\n"
        "from nbexec.worker import tracebacks; from nbexec.job_context import context\n"
        f"blobs = Store({str(tmp_path / 'store')!r}).blobs; sent = pathlib.Path({str(tmp_path / 'sent')!r})\n"
    )
    send = f"""sys.path.append({str(site)!r}); import mine, only_here
sent.write_bytes(context.capture(blobs, host="cluster").payload.data)"""
    subprocess.run([sys.executable, "-c", start + send], cwd=home, check=True)
    home.rename(tmp_path / "gone")
    receive = """context.apply(sent.read_bytes(), blobs)
import mine; print(mine.V, mine.__file__)
try: import only_here
except ImportError as error: print(tracebacks.describe(error)["message"])"""
    first, second = subprocess.check_output(
        [sys.executable, "-c", start + receive], cwd=away, text=True
    ).splitlines()
    assert first == f"7 {home / 'mine.py'}"
    assert "has only_here 1.2, but the job" in second
    assert f"on {os.uname().nodename}) has no only_here" in second


def test_the_fingerprint_follows_content_and_nbexec_is_never_frozen(tmp_path, lib, monkeypatch):
    blobs = Store(tmp_path / "store").blobs
    prints = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for source in ("V = 1", "V = 2", "V = 1"):
        lib.write_text(source)
        __import__(lib.stem)
        prints.append(context.capture(blobs).fingerprint)
        assert lib.stem in context.note_imports().local
        del sys.modules[lib.stem]
    assert prints[0] == prints[2] != prints[1]
    assert not [
        name for name in context.note_imports().local if name.partition(".")[0] in ("nbexec", "pytest", "os")
    ]


def test_imported_submodules_are_there_and_others_are_not(kernel):
    kernel.run("import xml.dom.minidom, wsgiref.util")
    assert in_job(kernel, "getattr(xml, 'dom').minidom.parseString('<a/>').documentElement.tagName") == "a"
    assert in_job(kernel, "[hasattr(wsgiref, name) for name in ('ut' + 'il', 'validate')]") == [True, False]


@pytest.mark.parametrize("warm", [False, True])
def test_plot_print_and_warning_settings_follow(own_kernel, warm):
    kernel = own_kernel
    kernel.run("""
import decimal, logging, warnings, numpy as np, pandas as pd, matplotlib as mpl
np.set_printoptions(precision=2); np.seterr(divide="raise"); decimal.getcontext().prec = 5
pd.options.display.float_format = lambda v: f"<{v}>"
mpl.rcParams["lines.linewidth"] = 7; mpl.rcParams["font.serif"].insert(0, "Mine")
logging.basicConfig(level=logging.INFO, format="log: %(message)s")
class Mine(UserWarning): pass
for category in (Mine, pd.errors.PerformanceWarning):
    warnings.filterwarnings("error", "slow", category)
def raises(action):
    try: action()
    except (Warning, FloatingPointError): return True
    return False
def look():
    logging.info("heard")
    warned = [("Slow!", Mine), ("slow", pd.errors.PerformanceWarning), ("fast", Mine), ("slow", UserWarning)]
    return (
        str(np.array([1 / 3])), raises(lambda: np.ones(1) / 0), str(decimal.Decimal(1) / 3),
        pd.Series([0.5]).to_string(), mpl.rcParams["lines.linewidth"], mpl.rcParams["font.serif"][0],
        [raises(lambda: warnings.warn(*w)) for w in warned],
    )""")
    kernel.run(f"job = nbexec.Executor(setup={None if warm else 'true'!r}).submit(look)")
    expected = ("[0.33]", True, "0.33333", "0   <0.5>", 7.0, "Mine", [True, True, False, False])
    assert kernel.value("job.result()") == kernel.value("look()") == expected
    assert "log: heard" in kernel.value("job.stderr")
