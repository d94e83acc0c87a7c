"""Finds nbexec and the packages that it needs, so that a container can borrow them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from nbexec import boot
from nbexec.job_context.modules import frozen
from nbexec.job_context.modules.startup import nbexec_lent
from nbexec.job_context.tracking.origins import MACHINERY

#: Borrowed folders are mounted below this one, so that they hide nothing of the image's.
INSIDE = "/.nbexec"
_COMPILED = re.compile(r"\.so,")


class Loan(NamedTuple):
    folders: set[str]  # to mount
    first: dict[str, str]  # the folder, in the container, of each module and each package's metadata
    last: dict[str, str]  # likewise, for those of which the image's own copy is better

    def variables(self) -> dict[str, str]:
        """Return what has each Python in the container find them: see `startup/nbexec_lent.py`."""
        loan = json.dumps([sys.version_info[:2], self.first, self.last])
        return {nbexec_lent.VARIABLE: loan, "PYTHONPATH": frozen.startup_folder()}


def find() -> Loan:
    """The image's own copy wins where its libraries may use it too, or where it is built for that system."""
    loan = Loan(set(), {"nbexec": os.path.dirname(os.path.dirname(boot.PATH))}, {})
    for package in _needed():
        record = package.read_text("RECORD") or ""
        tops = {line.partition(",")[0].partition("/")[0] for line in record.splitlines()}
        listed = (package.read_text("top_level.txt") or package.name.replace("-", "_")).split()
        modules = [name for name in {top.removesuffix(".py") for top in tops} or listed if _is_module(name)]
        is_ours = not MACHINERY.isdisjoint(modules) and not _COMPILED.search(record)
        paths = {name: _path_of(name) for name in modules}
        paths |= {top: str(package.locate_file(top)) for top in tops if top.endswith(".dist-info")}
        for name, path in paths.items():
            if path:
                folder = os.path.dirname(os.path.realpath(path))
                (loan.first if is_ours else loan.last)[name] = INSIDE + folder
                # conda's compiled modules find their libraries two folders up.
                loan.folders.add(re.sub(r"/python[\d.]+t?/site-packages$", "", folder))
    return loan


def _needed() -> Iterator[importlib.metadata.Distribution]:
    names, seen = list(boot.NEEDED), set()
    for name in names:  # grows as it goes
        try:
            package = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:  # it is for another system
            continue
        if (name := package.name) not in seen:
            seen.add(name)
            needs = (each for each in package.requires or () if "extra" not in each.partition(";")[2])
            names += (re.split(r"[^\w.-]", each, maxsplit=1)[0] for each in needs)
            yield package


def _is_module(name: str) -> bool:
    return name.isidentifier() and name != "__pycache__"


def _path_of(module: str) -> str:
    spec = importlib.util.find_spec(module)
    if not (spec and spec.origin and spec.has_location):
        return ""
    return os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
