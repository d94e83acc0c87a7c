"""Writes small notebooks, runs them with the command line, and reads what comes out."""

import contextlib
import io
import subprocess
import textwrap
from pathlib import Path

import nbformat

from nbexec.cli import main
from nbexec.testing.gate import until
from tests.support.programs import cli

#: For a first cell. `mark` notes the process that calls it, and `meet` waits until a name has been marked.
#: Cells that used files for this in plain sight would wait for each other.
TOOLS = """
import os, pathlib, time
from nbexec.testing.gate import Gate

def mark(name):
    (gate := Gate(pathlib.Path(SHARED, name))).open()
    gate.block()

def meet(name):
    Gate(pathlib.Path(SHARED, name)).block()
"""


def code(source, *tags):
    return nbformat.v4.new_code_cell(textwrap.dedent(source).strip(), metadata={"tags": list(tags)})


def tools(shared):
    return f"SHARED = {str(shared)!r}\n{TOOLS}"


def write(path, *cells, **metadata):
    cells = [code(cell) if isinstance(cell, str) else cell for cell in cells]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata=metadata)))
    return Path(path)


def command(*words):
    """Run the command line in this process, which saves importing papermill each time."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main([*map(str, words)])
    return subprocess.CompletedProcess(words, code, out.getvalue(), err.getvalue())


def submit(*words):
    """Return the job's id. The client that submitted it is gone by then."""
    done = cli("run", *map(str, words))
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def read(path):
    """The file must be whole and valid, whenever it is read."""
    notebook = nbformat.reads(Path(path).read_text(), 4)
    nbformat.validate(notebook)
    return notebook


def cell_with(path, words):
    (cell,) = (cell for cell in read(path).cells if words in cell.source)
    return cell


def printed(cell, stream="stdout"):
    return "".join(each.text for each in cell.outputs if each.get("name") == stream)


def errors(cell):
    return [(each.ename, each.evalue) for each in cell.outputs if each.output_type == "error"]


def await_printed(path, words, text):
    until(lambda: Path(path).exists() and text in printed(cell_with(path, words)), f"{text!r} in {path}")
