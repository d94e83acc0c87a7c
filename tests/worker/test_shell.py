"""The body of a submitted cell is real IPython."""

import sys

import pytest

pytestmark = pytest.mark.kernel_matrix


def submit(kernel, body, flags="", check=True):
    """As under nbconvert, so that the job's outputs are the cell's own."""
    return kernel.run(f"%%submit {flags}\n{body}", headless=True, check=check)


def shown(cell):
    return [o["text"] if o["type"] == "stream" else o["data"]["text/plain"] for o in cell.outputs]


def test_magics_shell_lines_and_await(kernel):
    kernel.run("word = 'hello'")
    body = "lines = !echo $word\n%time n = len(word)\n"
    body += "import asyncio\ngot = await asyncio.sleep(0, 4)\n!echo direct"
    cell = submit(kernel, body)
    assert kernel.value("(list(lines), n, got)") == (["hello"], 5, 4)
    assert "Wall time" in cell.stdout and "direct" in cell.stdout


def test_prints_displays_and_the_last_value_come_in_order(kernel):
    assert shown(submit(kernel, "print('a')\ndisplay('b')\nos.system('echo c')\n6 * 7")) == [
        "a\n",
        "'b'",
        "c\n",
        "42",
    ]
    assert shown(submit(kernel, "6 * 7;")) == []


def test_figures_need_no_matplotlib_inline(kernel, tmp_path):
    hidden = tmp_path / "hidden/matplotlib_inline"
    hidden.mkdir(parents=True)
    (hidden / "__init__.py").write_text("raise ModuleNotFoundError('matplotlib_inline')")
    body = """%matplotlib inline
import matplotlib.pyplot as plt
plt.figure(figsize=(1, 1)); plt.plot([1, 2]); plt.show()
print("between")
%config InlineBackend.figure_format = "svg"
plt.figure(figsize=(2, 1)); plt.plot([2, 1])
assert "matplotlib_inline" not in sys.modules
1 / 0"""
    cell = submit(kernel, body, f"--env PYTHONPATH={hidden.parent} --setup true", check=False)
    kinds = [sorted(o["data"]) if "data" in o else o["type"] for o in cell.outputs]
    assert kinds == [["image/png", "text/plain"], "stream", ["image/svg+xml", "text/plain"], "error"]
    assert "ZeroDivisionError" in cell.error


def test_a_figure_that_comes_back_displays_as_a_picture_in_the_kernels_format(own_kernel):
    own_kernel.run("import matplotlib.pyplot as plt\n%config InlineBackend.figure_format = 'svg'")
    for cell in (submit(own_kernel, "fig, ax = plt.subplots(figsize=(1, 1))"), own_kernel.run("fig")):
        lasting = [each for each in cell.outputs if not each.get("transient")]  # a slow load draws a notice
        assert [sorted(output["data"]) for output in lasting] == [["image/svg+xml", "text/plain"]]


@pytest.mark.skipif(sys.platform != "linux", reason="as in a kernel, a notebook's functions need fork")
def test_a_process_pool_runs_the_cells_own_functions(kernel):
    submit(
        kernel,
        "import multiprocessing\ndef square(n): return n * n\n"
        "with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "    got = pool.map(square, range(4))\ndel pool",
    )
    assert kernel.value("got") == [0, 1, 4, 9]


def test_a_traceback_has_the_source_of_cell_and_helper_and_none_of_our_frames(kernel, run):
    kernel.run("def helper(n):\n    return 'in the helper' + input('name? ')")
    card = run("%%submit\nx = helper(1)  # in the cell")
    card.shows(r"# in the cell.*in the helper.*EOFError.*a job has no keyboard")
    assert "nbexec/" not in card.text and "interactiveshell" not in card.text
    error = kernel.run("x", check=False).error
    assert "# in the cell" in error and "in the helper" in error and "nbexec/" not in error


@pytest.mark.parametrize(("body", "code"), [("sys.exit(3)", 3), ("sys.exit(0)", 0), ("exit()", 0)])
def test_leaving_early_is_a_failure_with_its_exit_code(kernel, body, code):
    assert "sys.exit(" in submit(kernel, f"{body}\nafter = 1", "-n leaver", check=False).error
    assert kernel.value("[(str(j.state), j.exit_code) for j in [nbexec.get_job('leaver')]]") == [
        ("failed", code)
    ]


def test_the_magics_of_the_kernels_extensions_work(kernel, tmp_path):
    (tmp_path / "shouting.py").write_text(
        "def load_ipython_extension(shell):\n"
        "    shell.Completer.custom_matchers.append(lambda text: [])\n"
        "    shell.register_magic_function(lambda line: line.upper(), magic_name='shout')\n"
    )
    kernel.run("%load_ext shouting")
    submit(kernel, "loud = %shout hey")
    assert kernel.value("loud") == "HEY"


def test_a_function_sees_no_shell_until_it_displays(kernel, run):
    kernel.run(
        "import IPython\ndef f():\n    before = IPython.get_ipython()\n"
        "    display({'k': 1})\n    return before"
    )
    run("job = nbexec.submit(f); job").shows(r"done.*\{'k': 1\}")
    assert kernel.value("job.result()") is None
