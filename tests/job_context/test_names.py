"""No word in the name of a user's module, class or attribute decides whether a change travels."""

import random
import sys

import pytest

from nbexec.job_context.state import of_the_machine

# Tools that run a kernel, what a process keeps for itself, and the ways to ask the machine.
WORDS = """
    nbexec cloudpickle psutil xxhash threadpoolctl IPython IPKernelApp ipykernel ipywidgets comm Comm
    jupyter_client jupyter_core zmq tornado nest_asyncio nest_asyncio2 debugpy pydevd _pydevd_bundle
    prompt_toolkit pygments stack_data executing matplotlib_inline pytest _pytest pluggy xdist execnet
    hypothesis coverage distributed setuptools pkg_resources _distutils_hack traitlets jedi parso
    jaxlib llvmlite triton grpc mpi4py multiprocess loky joblib optree cython_runtime
    abc asyncio atexit bdb codeop collections concurrent contextvars ctypes dataclasses decimal dis encodings
    enum faulthandler fnmatch importlib inspect linecache multiprocessing pdb pkgutil platform pydoc queue
    random re runpy selectors signal site subprocess sysconfig threading tokenize traceback types typing
    typing_extensions uuid warnings weakref zipimport zoneinfo opcode ast thread socket ssl mmap select
    sys getpass copyreg tempfile mimetypes
    Lock GenePool Executor Thread Semaphore Token cache _cache memo _memo
    cuda mps xpu accelerator devices local_devices device_count default_backend list_physical_devices getpid
    cpu_count sched_getaffinity virtual_memory gethostname getfqdn uname executable which environ getenv
    expandvars home expanduser gettempdir getuser getlogin fileno id hash
""".split()  # noqa: SIM905
MODULE = """\
from uuid import uuid4 as _fresh
class {cls}:
    def __init__(self, size): self.size, self.{attribute} = size, _fresh().hex
    def read(self): return self.{attribute}
MADE, TABLE, HELD = {cls}(1), {{}}, None
{variable} = 0
"""
CHANGE = "m.HELD = m.{cls}({n}); m.MADE.size = m.{variable} = m.TABLE['{attribute}'] = {n}"
READ = "m.HELD and m.HELD.size, m.MADE.size, m.{variable}, m.TABLE.get('{attribute}'), m.MADE.read()"


def for_each(modules, template, **more):
    return "\n".join(
        f"import {path} as m; {template.format(**names, **more)}" for path, names in modules.items()
    )


@pytest.mark.parametrize("seed", range(2))
def test_changes_travel_both_ways_whatever_the_names(own_kernel, tmp_path, seed):
    rng, loaded = random.Random(seed), {*own_kernel.value("list(sys.modules)"), *sys.stdlib_module_names}
    (tmp_path / "lab").mkdir()
    modules, turned = {}, rng.sample(WORDS, len(WORDS))
    for number, word in enumerate(WORDS):
        path = f"lab.{word}" if seed or word in loaded else word
        modules[path] = dict(zip(("cls", "attribute", "variable"), (turned * 2)[number:], strict=False))
        (tmp_path / f"{path.replace('.', '/')}.py").write_text(MODULE.format(**modules[path]))
    look = "seen = []\n" + for_each(modules, f"seen.append(({READ}))")

    own_kernel.run(for_each(modules, CHANGE, n=5))
    own_kernel.run(look)
    expected = own_kernel.value("seen")
    assert {each[:4] for each in expected} == {(5, 5, 5, 5)}
    own_kernel.run(f"%%submit\n{look}\n{for_each(modules, CHANGE, n=7)}")
    assert dict(zip(modules, own_kernel.value("seen"), strict=True)) == dict(
        zip(modules, expected, strict=True)
    )
    own_kernel.run(look)
    assert own_kernel.value("seen") == [(7, 7, 7, 7, each[4]) for each in expected]
    assert "nbexec: " not in own_kernel.text


def test_a_statement_that_asks_the_machine_need_set_no_name():
    sources = {"a": b"import b\nX, Y = b.N, 1", "b": b"import os\nN = os.cpu_count()\n''.join(os.environ)"}
    assert {"X"} <= of_the_machine.names_in("a", lambda name: sources.get(name, b""))
    assert "" not in of_the_machine.names_in("b", lambda name: sources.get(name, b""))
