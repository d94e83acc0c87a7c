"""Compares the user's modules, as frozen for a cell, with those that an earlier job had.

A kernel may have imported more of them or fewer by now, and one may have been edited that the job never used.
"""

from __future__ import annotations

import os
import pickle
from typing import Any

from nbexec.cells.messages import CellInput
from nbexec.job_context.context import JobContext
from nbexec.job_context.modules import imported_source
from nbexec.store import JobFolder
from nbexec.store import trace as traces
from nbexec.store.trace import Trace


def changed_module(folder: JobFolder, earlier: CellInput, sent: CellInput, trace: Trace | None) -> str:
    """Return the file of a module that differs now and that the job may have used, or else nothing.

    With no `trace`, it may have used any.
    """
    if earlier.context_key == sent.context_key:
        return ""
    here = os.getcwd()
    home = (
        folder.record.replica.home or ("workdir" not in folder.record.options and folder.record.cwd) or here
    )
    (then, names), now = _versions(folder, earlier, home), _versions(folder, sent, here)[0]
    for path, version in then.items():
        is_unused = trace and path in names and names[path] not in trace.modules
        on_disk = imported_source.read(traces.absolute(path, here))
        if not is_unused and version != now.get(path, (on_disk, on_disk)):
            return path
    # A module that has appeared matters if the job looked for it, or imported it from the disk.
    texts = [earlier.source.encode(errors="replace"), *(text for text, _ in then.values() if text)]
    for path in now.keys() - then.keys():
        file = traces.absolute(path, here)
        name = os.path.basename(path.removesuffix("/__init__.py").removesuffix(".py"))
        is_newer = not os.path.exists(file) or os.stat(file).st_mtime > folder.record.created
        is_named = any(os.fsencode(name) in text for text in texts)
        if (is_newer and is_named) or now[path][0] != now[path][1]:
            return path
    return ""


def _versions(folder: JobFolder, sent: CellInput, root: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return, by file: its source on disk and as imported, and the name of its module if it has one."""
    if not (archive := JobContext.loads(sent.context).frozen):
        return {}, {}
    content = pickle.loads(folder.store.blobs.read(archive))
    names = {path: name for name, (path, _) in content["modules"].items() if path}
    versions = {}
    for path in {*content["files"], *names}:
        on_disk = content["files"].get(path)
        versions[traces.relative(path, root)] = on_disk, content["imported"].get(names.get(path), on_disk)
    return versions, {traces.relative(path, root): name for path, name in names.items()}
