"""The user's modules that only the job will import."""

import importlib.util
import os
import pickle

from nbexec.job_context.modules import unimported
from nbexec.job_context.modules.startup import nbexec_frozen


def test_imports_are_found_at_any_depth_and_relative_ones_are_completed():
    source = b"import a.b\ndef f():\n    from . import c\n    from ..d import e\n'import f'"
    assert unimported.imports_in(source, "top.inner") == ("a.b", "top.inner.c", "top.d.e")


def test_each_file_is_followed_to_those_that_it_imports(tmp_path, monkeypatch):
    texts = {
        "entry.py": "import json, kit.used",
        "kit/__init__.py": "",
        "kit/used.py": "from . import deeper\nimport entry",
        "kit/deeper.py": "X = 1",
        "kit/unused.py": "",
    }
    (tmp_path / "kit").mkdir()
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    found = unimported.sources(["entry"], [])
    del texts["kit/unused.py"]
    assert {os.path.relpath(path, tmp_path): source.decode() for path, source in found.items()} == texts


def test_the_job_imports_the_text_that_was_there_at_the_submit(tmp_path):
    path = tmp_path / "entry.py"
    archive = {"files": {str(path): b"X = 1"}, "modules": {}, "imported": {}, "settled": []}
    path.write_text("X = 2")
    spec = nbexec_frozen.Finder(pickle.dumps(archive), in_job=True).find_spec("entry", [str(tmp_path)])
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert (module.X, module.__file__) == (1, str(path))
