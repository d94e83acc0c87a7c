"""What `nbexec run` takes, and what it refuses before anything is queued."""

import json
import sys
from pathlib import Path

import nbformat
import pytest

import nbexec
from nbexec.cli import main, notebook_input
from nbexec.store import current_store
from tests.unattended.notebooks import code, write

V3 = {
    "nbformat": 3,
    "nbformat_minor": 0,
    "metadata": {"name": ""},
    "worksheets": [
        {
            "metadata": {},
            "cells": [
                {"cell_type": "heading", "level": 1, "metadata": {}, "source": ["Title"]},
                {"cell_type": "code", "language": "python", "input": ["N = 1\n", "é = 2"], "outputs": []},
            ],
        }
    ],
}


def v4(minor=5, metadata=(), **cell):
    source = {"cell_type": "code", "metadata": {}, "source": ["N = 1\n", "é = 2"], "outputs": [], **cell}
    return {"nbformat": 4, "nbformat_minor": minor, "metadata": dict(metadata), "cells": [source]}


SAVED = {
    "format 3": (V3, "utf-8"),
    "Colab": (v4(0, {"colab": {}, "kernelspec": {"name": "python3"}}, id="a b"), "utf-8"),
    "no cell ids": (v4(), "utf-8"),
    "an empty kernelspec": (v4(2, {"kernelspec": {}}), "utf-8"),
    "a broken old output": (v4(outputs=[{"output_type": "execute_result"}]), "utf-8"),
    "another tool's keys": (v4(attachments={}, outputId="x"), "utf-8"),
    "papermill's, half cleared": (v4(metadata={"papermill": {}}), "utf-8-sig"),
    "PowerShell": (v4(), "utf-16"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_notebook_is_read_as_people_save_it(how, tmp_path):
    content, encoding = SAVED[how]
    (path := tmp_path / "a {b}.ipynb").write_text(json.dumps(content, ensure_ascii=False), encoding)
    notebook = notebook_input.read(str(path))
    assert not list(nbformat.validator.iter_validate(notebook, relax_add_props=True))
    assert notebook.cells[-1].source == "N = 1\né = 2"
    assert notebook_input.kernel_of(notebook) == ("python3", "python")


REFUSED = {
    "absent.ipynb": "There is no notebook absent.ipynb",
    "god.ipynb": "Did you mean 'good.ipynb'?",
    "folder": "Cannot read the notebook folder",
    "empty.ipynb": "not a valid notebook: it is empty",
    "script.py": "not a valid notebook: it is not JSON",
    "list.ipynb": "not a valid notebook",
    "merged.ipynb": "merge conflict",
    "no-cells.ipynb": "not a valid notebook",
    "odd-cell.ipynb": "not a valid notebook: in cell 1",
    "future.ipynb": "not a valid notebook",
    "r.ipynb": "needs the kernel 'absent-r'",
    "good.ipynb -p TRESH 7": "no parameter 'TRESH'. Did you mean 'THRESH'?",
    "good.ipynb -p LATE 7": "second `parameters` cell",
    "untagged.ipynb -p THRESH 7": "no cell with the tag `parameters`",
    "good.ipynb -p gpu --wait": "-p takes a name and a value",
    "good.ipynb -p THRESH=7": "-p takes a name and a value",
    "good.ipynb out.ipynb": "OUT goes after -o",
    "good.ipynb -o script.py": "ends in .ipynb",
    "good.ipynb -o script.py/out.ipynb": "Cannot write",
    "good.ipynb --memory 4G": "Did you mean 'mem'?",
    "good.ipynb --time soon": "Bad value for 'time'",
    "good.ipynb --ranks 2": "Put it on a %%submit cell",
    "good.ipynb --hold --wait": "would wait for ever",
    "good.ipynb -b slrum": "slurm",
    "good.ipynb --ship absent.csv": "Cannot ship",
    "good.ipynb --notify nowhere": "notify",
}


def refusal(capsys, *words):
    try:
        code = main(["run", *words])
    except SystemExit as exit:
        code = exit.code
    said = capsys.readouterr()
    assert code in (1, 2) and said.out == "" and not current_store().ids(), words
    return said.err


def test_bad_input_is_refused_before_anything_is_queued(store_dir, capsys, monkeypatch, tmp_path):
    write("good.ipynb", code("THRESH = 1", "parameters"), code("LATE = 1", "parameters"))
    write("untagged.ipynb", "THRESH = 1")
    write("r.ipynb", "x <- 1", kernelspec={"name": "absent-r", "display_name": "R", "language": "R"})
    Path("folder").mkdir()
    texts = {
        "empty.ipynb": "",
        "script.py": "print(1)",
        "list.ipynb": "[]",
        "merged.ipynb": "{\n<<<<<<< HEAD\n",
    }
    contents = {"no-cells": {"nbformat": 4}, "odd-cell": v4(source=7), "future": {**v4(), "nbformat": 9}}
    for name, text in (
        texts | {f"{name}.ipynb": json.dumps(each) for name, each in contents.items()}
    ).items():
        Path(name).write_text(text)
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    for line, expected in REFUSED.items():
        assert expected in refusal(capsys, *line.split()), line

    (bare := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -IS "$@"\n')
    bare.chmod(0o755)
    assert "has no papermill" in refusal(capsys, "good.ipynb", "--python", str(bare))
    monkeypatch.setitem(sys.modules, "papermill", None)
    assert "install the extra `run`" in refusal(capsys, "good.ipynb")
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_run_has_the_options_of_a_cell_and_is_not_resumed_while_it_lasts(store_dir, capsys):
    write("a.ipynb", code("N = 1", "parameters"))
    Path("nbexec.toml").write_text("cache = true\nranks = 2\nretries = 3\n")
    words = [
        "run",
        "a.ipynb",
        "-p",
        "N",
        "2.5",
        "-n",
        "night",
        "--hold",
        "--time=1h",
        "--env",
        "A=1",
        "-o",
        "out/",
    ]
    assert main(words) == 0
    job = nbexec.get_job(capsys.readouterr().out.strip())
    record = current_store().folder(job.id).record
    assert (job.name, job.state, record.options) == ("night", "held", {"time": 3600, "retries": 3})
    assert record.meta.output == str(Path(f"out/a.{job.id}.ipynb").resolve())
    assert job.as_dict()["inputs"] == {"N": 2.5}
    assert main([*words, "--resume"]) == 1 and f"nbexec cancel {job.id}" in capsys.readouterr().err
