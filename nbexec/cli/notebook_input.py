"""Reads the notebook that `nbexec run` is given, puts in its parameters, and finds the files it needs."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shlex
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import nbformat
from nbformat import NotebookNode
from papermill.execute import remove_error_markers
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from nbexec.cells.analysis import named_files, outside_use, syntax
from nbexec.cells.analysis.facts import CellFacts
from nbexec.errors import OptionError, suggest
from nbexec.job_context.shipping import Named
from nbexec.objects.reach import Reach
from nbexec.store.sync.manifest import Manifest, is_background
from nbexec.system.units import first_few

_SMALL_BYTES, _SMALL_FILES = 32 << 20, 2000  # of what goes to another machine though no cell names it
_UNREADABLE = (SyntaxError, ValueError, RecursionError)


def read(path: str) -> NotebookNode:
    """Return a notebook in today's format, with no outputs."""
    try:
        with open(path, "rb") as file:
            content = file.read()
    except FileNotFoundError:
        near = []
        with contextlib.suppress(OSError):
            near = [name for name in os.listdir(os.path.dirname(path) or ".") if name.endswith(".ipynb")]
        raise OptionError(f"There is no notebook {path}.{suggest(os.path.basename(path), near)}") from None
    except OSError as error:
        raise OptionError(f"Cannot read the notebook {path}: {error.strerror}.") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of cell ids, which are mended
            return _parse(content)
    except (json.JSONDecodeError, UnicodeError) as error:
        why = f"it is not JSON ({error})" if content.strip() else "it is empty"
        if b"\n<<<<<<< " in content:
            why = "it has the marks of a merge conflict"
    except nbformat.ValidationError as error:
        place = list(error.absolute_path)
        why = f"in cell {place[1] + 1}, " * (place[:1] == ["cells"] and len(place) > 1) if place[1:] else ""
        why += error.message[:200]
    except (ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
        why = f"it does not have a notebook's parts ({error})"
    raise OptionError(f"{path} is not a valid notebook: {why}. Give an .ipynb file that Jupyter can open.")


def _parse(content: bytes) -> NotebookNode:
    data = json.loads(content)
    if not isinstance(data, dict) or "nbformat" not in data:
        raise ValueError("no `nbformat`")
    notebook = nbformat.convert(nbformat.reader.reads(json.dumps(data)), 4)
    notebook.metadata.pop("widgets", None)  # the state of those in the old outputs
    if spec := notebook.metadata.get("kernelspec"):
        spec.setdefault("display_name", spec.get("name", ""))
    else:
        notebook.metadata.pop("kernelspec", None)
    for cell in notebook.cells:
        cell.setdefault("metadata", NotebookNode())
        if cell.get("cell_type") == "code":
            cell.update(outputs=[], execution_count=None)
    # Jupyter opens a notebook with odd cell ids, or with keys of another tool's.
    notebook = nbformat.validator.normalize(nbformat.v4.upgrade(notebook), relax_add_props=True)[1]
    for error in nbformat.validator.iter_validate(notebook, relax_add_props=True):
        raise error
    return remove_error_markers(load_notebook_node(NotebookNode(notebook)))  # format 3 has its own class


def kernel_of(notebook: NotebookNode) -> tuple[str, str]:
    """Return the name and the language of its kernel."""
    spec, info = (notebook.metadata.get(key) or {} for key in ("kernelspec", "language_info"))
    return spec.get("name") or "python3", (spec.get("language") or info.get("name") or "python").lower()


def value_of(text: str) -> Any:
    """Read a parameter's value as papermill's -p does."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def with_parameters(notebook: NotebookNode, parameters: Mapping[str, Any], path: str) -> NotebookNode:
    """Add papermill's cell of parameters. A name that the notebook does not take would change nothing."""
    if not parameters:
        return notebook
    tagged = [cell for cell in notebook.cells if "parameters" in cell.metadata.tags]
    if not tagged:
        raise OptionError(
            f"{path} has no cell with the tag `parameters`, so it cannot take {first_few(list(parameters))}. "
            "In JupyterLab's property inspector, give that tag to the cell that sets the defaults."
        )
    name, language = kernel_of(notebook)
    if language == "python":
        _check_names(parameters, tagged, path)
    return parameterize_notebook(notebook, dict(parameters), kernel_name=name, language=language)


def _check_names(parameters: Mapping[str, Any], tagged: list[NotebookNode], path: str) -> None:
    try:
        known = sorted(syntax.of_cell(tagged[0].source).variables)
        later = {name for cell in tagged[1:] for name in syntax.of_cell(cell.source).variables}
    except _UNREADABLE as error:
        raise OptionError(f"The `parameters` cell of {path} is not valid Python: {error}.") from None
    for name in parameters:
        if name in later:
            raise OptionError(
                f"{path} sets {name} in a second `parameters` cell, which would undo -p. Merge those cells."
            )
        if name not in known:
            takes = f"Its `parameters` cell sets {', '.join(known) or 'nothing'}."
            raise OptionError(f"{path} has no parameter {name!r}.{suggest(name, known)} {takes}")


def files_named(notebook: NotebookNode, parameters: Mapping[str, Any]) -> Named:
    """Return the files that its cells name, in the current folder."""
    named, guesses = Named(), dict[str, Any]()
    parts = [named_files.of_command([value for value in parameters.values() if isinstance(value, str)])]
    for facts in _code(notebook):
        found = outside_use.read(facts, {}, None, guesses)
        parts.append(named_files.of_cell(found, Reach({}, {}), (), facts.strings))
        for magic in facts.magics.get("submit", ()):
            with contextlib.suppress(ValueError):
                words = shlex.split(magic.line.replace("--ship=", "--ship "), comments=True)
                named.reads.update(os.path.abspath(b) for a, b in itertools.pairwise(words) if a == "--ship")
    for part in parts:
        for kind, paths in vars(part).items():
            getattr(named, kind).update(paths)
    return named


def _code(notebook: NotebookNode) -> Iterator[CellFacts]:
    """Yield the facts of each cell, and of the code under its magic."""
    for cell in notebook.cells:
        with contextlib.suppress(*_UNREADABLE):  # the run reports it, in that cell
            if cell.cell_type == "code":
                yield (facts := syntax.of_cell(cell.source))
                for name in facts.magics.keys() & {"submit", "everywhere", "nowait"}:
                    yield syntax.of_cell(facts.magics[name][0].body)


def small_files(store: str) -> set[str]:
    """Return the current folder's modules, config files and other small files, as many as are cheap to send.

    Nobody will be there to send one that the notebook opens under a computed name.
    """
    here, found, room = os.getcwd(), set[str](), _SMALL_BYTES
    (folder := Manifest()).survey(here, store)
    names = (name for name in folder.entries if not (name.endswith(".ipynb") or is_background(here, name)))
    sizes = {name: folder.entries[name][0].size for name in names}
    for name in sorted(sizes, key=lambda each: (not each.endswith((".py", ".toml")), sizes[each])):
        if sizes[name] <= room and len(found) < _SMALL_FILES and os.access(name, os.R_OK):
            found.add(os.path.join(here, name))
            room -= sizes[name]
    return found
