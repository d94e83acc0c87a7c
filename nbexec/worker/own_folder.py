"""Puts in place the files that a job was sent. On another machine, it starts watching how they are used."""

from __future__ import annotations

import contextlib
import os
import shutil

from nbexec.errors import NbexecError
from nbexec.job_context import shipping
from nbexec.serialization import paths
from nbexec.store import JobFolder, files
from nbexec.store.sync import fetch, outputs
from nbexec.worker import appends, missed_files


def enter(folder: JobFolder, root: str = "") -> None:
    """Call it in the job's working folder. A resident gives `root`, since an earlier job may have moved."""
    if folder.record.meta.keys() & {"files", "remote"}:
        now = os.getcwd()
        os.chdir(root if root and "remote" in folder.record.meta else now)
        try:
            _prepare(folder)
        finally:
            os.chdir(now)


def _prepare(folder: JobFolder) -> None:
    meta = folder.record.meta
    sent = shipping.Manifest.read(folder.store.blobs, meta.get("files"))
    remote, is_own = meta.get("remote"), not folder.record.cwd
    if folder.rank is None and not os.path.exists(folder.file(outputs.GIVEN)):  # else an earlier attempt did
        shipping.unpack(sent.files, folder.store.blobs, remote=bool(remote), spared=_rewritten(folder))
        for name in sent.folders if remote else ():
            os.makedirs(name, exist_ok=True)
        for name, source in sent.from_there.items() if remote else ():
            brought = os.path.join(folder.store.root, outputs.BROUGHT, name)
            _copy(brought if meta.get("transferred") else source, name)
        if remote and is_own:
            _inherit(folder, sent.named)
            files.publish_note(folder.file(outputs.GIVEN), outputs.stamps("."))
    job = folder.store.folder(folder.id)  # which a rank's folder is not
    if remote and is_own:
        paths.set_folders(os.getcwd(), remote["folder"])
        appends.watch(job)
    if remote and not folder.rank:
        missed_files.MissedFiles(job, remote["folder"]).start(() if is_own else sent.named)


def leave(folder: JobFolder) -> None:
    """A resident calls it after each job."""
    if "remote" in folder.record.meta:
        missed_files.stop()
        appends.stop()
        with contextlib.suppress(OSError):
            outputs.note_changes(folder)


def _rewritten(folder: JobFolder) -> set[str]:
    changes = [outputs.changes(each) for each in outputs.inherited(folder)]
    return {name for written, removed in changes for name in (*written, *removed)}


def _inherit(folder: JobFolder, named: list[str]) -> None:
    for earlier in outputs.inherited(folder):
        written, removed = outputs.changes(earlier)
        if not (written or removed) or os.path.samefile(root := outputs.root_of(earlier), "."):
            continue
        for name in removed:
            files.remove(name)
        given = fetch.passed_on(written, named)
        for name, stamp in written.items():
            if not stamp:
                os.makedirs(name, exist_ok=True)
            elif name in given:
                _copy(os.path.join(root, name), name)
            else:
                files.remove(name)  # the version that an earlier job wrote


def _copy(source: str, name: str) -> None:
    """It is no link, since the job may change its file in place."""
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    try:
        with contextlib.suppress(shutil.SameFileError):
            shutil.copy(source, name)
    except OSError as error:
        raise NbexecError(f"an earlier job's file {source} cannot be copied: {error.strerror}") from None
