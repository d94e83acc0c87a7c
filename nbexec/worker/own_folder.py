"""Puts in place the files that a job was sent. On another machine, it lays out the notebook's whole folder.

A file that was not sent is there too, with its size and time, but with no content and no permissions. So it
never looks absent or empty, and `on_demand` fills it when the job opens it.
"""

from __future__ import annotations

import contextlib
import os
import shutil

from nbexec.errors import NbexecError
from nbexec.job_context import shipping
from nbexec.serialization.files import set_folders
from nbexec.store import JobFolder, files
from nbexec.store import trace as traces
from nbexec.store.sync import fetch, outputs
from nbexec.store.sync.manifest import Manifest, is_hidden
from nbexec.store.sync.outputs import FOLDER, Layout, Start, Written
from nbexec.system import file_versions
from nbexec.system.file_versions import Version
from nbexec.worker import on_demand, watch
from nbexec.worker.attempt import finish_files

_starts: dict[str, Start] = {}  # a resident's folder lasts from job to job
_has_unlisted = False  # it holds files that the client does not know of


def enter(folder: JobFolder, root: str) -> None:
    """Put a job's files in place, before its code runs. `root` is where it, or its resident, began."""
    replica, job = folder.record.replica, folder.store.folder(folder.id)  # which a rank's folder is not
    if replica.has_own_folder:
        if folder.rank is None and not Layout(job).exists:  # else an earlier attempt has made it
            _LayingOut(job, root).run()
        set_folders(root, replica.home)
    elif folder.rank is None and folder.record.meta.files:
        _unpack(job, root if replica.home else os.getcwd())


def _unpack(folder: JobFolder, root: str) -> None:
    sent = Manifest.of(folder)
    shipping.unpack(sent.files, folder.store.blobs, root, remote=bool(folder.record.replica.home))
    for name, job_id in sent.left_by.items():
        os.makedirs(os.path.dirname(path := os.path.join(root, name)), exist_ok=True)
        _copy(outputs.source_of(folder.store.folder(job_id), name), path)


def leave(folder: JobFolder) -> None:
    """Note what a job on a resident has changed, and keep a copy of that for the client."""
    global _has_unlisted
    if not folder.record.replica.has_own_folder:
        return
    root, is_carrier = outputs.root_of(folder), "resident" not in folder.record.options
    if is_carrier:  # its threads may have written since its last job
        outputs.write_layout(folder, _starts, [])
    if not (layout := Layout(folder)).exists:
        return
    opened = _open_files(root, layout.starts)
    if any(flags & os.O_ACCMODE for flags in opened.values()):
        finish_files(closes_archives=False)
    appending = [name for name, flags in opened.items() if flags & os.O_APPEND]
    found = outputs.find_changes(folder, layout, traces.of(folder) or traces.Trace(), appending)
    _starts.update(layout.starts)
    for name in (*found.written, *found.folders, *found.removed):
        path = os.path.join(root, name)
        now = file_versions.look(path)
        if now and 0 <= now.size <= outputs.LARGE and not is_carrier:
            os.makedirs(os.path.dirname(copy := os.path.join(folder.workdir, name)), exist_ok=True)
            on_demand.copy(path, copy, now.size)
            now = now._replace(digest=file_versions.digest_of_start(copy, now.size))
        start = _starts.get(name, Start())
        if name in found.written:
            start = start._replace(home=found.written[name].home)
            found.written[name] = found.written[name]._replace(size=(now or FOLDER).size)
        _starts[name] = start.after(folder.id, now)
    _has_unlisted |= bool(outputs.divide(found, may_leave=True)[3])
    outputs.note_changes(folder, found)


def _open_files(root: str, starts: dict[str, Start]) -> dict[str, int]:
    """Return the flags of the files in the folder that this process has open."""
    import psutil

    flags = file_versions.open_here()
    found = {name: flags[s.there.inode] for name, s in starts.items() if s.there and s.there.inode in flags}
    for each in psutil.Process().open_files():
        if each.path.startswith(f"{root}/") and (now := file_versions.look(each.path)):
            found[each.path.removeprefix(f"{root}/")] = flags.get(now.inode, 0)
    return found


def _copy(source: str, path: str) -> None:
    """Copy an earlier job's file. A link will not do, since the job may change its file in place."""
    try:
        with contextlib.suppress(shutil.SameFileError):
            shutil.copy(source, path)
    except OSError as error:
        raise NbexecError(f"an earlier job's file {source} cannot be copied: {error.strerror}") from None


class _LayingOut:
    """Makes the folder as the manifest says, and then as the jobs that this one follows have left it."""

    def __init__(self, folder: JobFolder, root: str) -> None:
        self._folder, self._root = folder, root
        self._sent, self._inherited = Manifest.of(folder), outputs.inherited(folder)
        self._open = _open_files(root, _starts) if _starts else {}
        self._to_renew: dict[str, Start] = {}  # the open files whose content has to come, as they were

    def run(self) -> None:
        sent, store = self._sent, self._folder.store
        self._follow_manifest()
        left = {job_id: outputs.changes(store.folder(job_id)) for job_id in set(sent.left_by.values())}
        for name, job_id in sent.left_by.items():
            if change := left[job_id].written.get(name):
                self._inherit_file(store.folder(job_id), name, change._replace(added_from=None))
        for earlier in self._inherited:
            self._inherit(earlier)
        outputs.write_layout(self._folder, _starts, sent.sealed)
        self._bring_what_is_due()
        for name in sent.sealed:
            is_named = any(each.startswith(os.path.join(name, "")) for each in (*_starts, *sent.named))
            os.chmod(self._path(name), 0o300 if is_named or not name else 0)

    def _path(self, name: str) -> str:
        return os.path.join(self._root, name)

    def _follow_manifest(self) -> None:
        sent, blobs = self._sent, self._folder.store.blobs
        wanted = {*sent.entries, *sent.folders, *sent.links, *sent.left_by}
        for name in sorted(_starts.keys() - wanted, reverse=True):
            if not (_has_unlisted or self._is_ahead(name) or on_demand.sealed_folder(name, sent.sealed)):
                self._remove(name)
                del _starts[name]
        for name in (*sent.folders, *sent.links):
            if not self._is_ahead(name):
                self._make_folder_or_link(name, sent.links.get(name))
        contents = {each.relative: blobs.path(each.blob) for each in sent.files}
        for name, (home, mode) in sent.entries.items():
            if name in sent.left_by or self._is_ahead(name):
                continue
            start = _starts.get(name)
            if start and start.there and (start.lacking is None or name not in contents):
                is_same = home.digest == start.there.digest if home.digest else home.has_stamp_of(start.home)
                if is_same and (home.digest or not start.jobs):
                    _starts[name] = start._replace(home=home, jobs=())
                    continue
            self._put(name, Start(home=home), home, mode, contents.get(name, ""), is_due=name in contents)

    def _is_ahead(self, name: str) -> bool:
        """Tell whether a resident has a later version than the manifest, which has yet to come home."""
        if not _starts or "resident" not in self._folder.record.options:
            return False
        start, path = _starts.get(name, Start()), self._path(name)
        if any(each.id in start.jobs for each in self._inherited):
            return True
        now = file_versions.look(path)
        return now is not None and now.is_file and not outputs.is_as_it_began(path, start, now)

    def _make_folder_or_link(self, name: str, target: str | None) -> None:
        path = self._path(name)
        if os.path.islink(path) or os.path.isfile(path):
            files.remove(path)
        elif target:
            self._remove(name)
        if target:
            os.symlink(target, path)
        else:
            os.makedirs(path, exist_ok=True)
        _starts[name] = Start(FOLDER._replace(digest=target or ""), FOLDER)

    def _remove(self, name: str) -> None:
        path = self._path(name)
        with contextlib.suppress(OSError):  # it is gone, or it holds something that has to stay
            shutil.rmtree(os.path.join(path, "__pycache__"), ignore_errors=True)
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            (os.rmdir if is_folder else os.unlink)(path)

    def _put(
        self, name: str, origin: Start, version: Version, mode: int, source: str, *, is_due: bool
    ) -> None:
        """Give a path this version: at once if it `is_due`, and else when the job opens it."""
        path = self._path(name)
        if name not in self._open:  # else the content must go into the very file that is open
            if name in _starts:
                self._remove(name)
            on_demand.make_placeholder(path, version)
        there, old = file_versions.look(path) or version, _starts.get(name, Start())
        _starts[name] = origin._replace(there=there, lacking=mode, source=source)
        if source and (is_due or name in self._open):
            _starts[name] = on_demand.fill(path, _starts[name], source, version)
        elif name in self._open:
            self._to_renew[name] = old

    def _inherit(self, earlier: JobFolder) -> None:
        found = outputs.changes(earlier)
        for name in sorted(found.removed, reverse=True):
            if earlier.id not in (start := _starts.get(name, Start())).jobs:
                self._remove(name)
                _starts[name] = start.after(earlier.id, None)
        for name in found.folders:
            os.makedirs(self._path(name), exist_ok=True)
            _starts[name] = _starts.get(name, Start()).after(earlier.id, FOLDER)
        for name, change in found.written.items():
            self._inherit_file(earlier, name, change)

    def _inherit_file(self, earlier: JobFolder, name: str, change: Written) -> None:
        start, path = _starts.get(name, Start()), self._path(name)
        source = outputs.source_of(earlier, name)
        if earlier.id in start.jobs or source == path:
            return
        # Jobs that ran side by side may each have added their part.
        if change.added_from is not None and start.there and start.lacking is None:
            on_demand.copy(source, path, change.size, added_from=change.added_from)
            _starts[name] = start.after(earlier.id, file_versions.look(path))
            return
        origin = Start(None, change.home, change.jobs).after(earlier.id, None)
        is_due = change.size <= outputs.LARGE and name not in self._sent.left_by
        version = file_versions.look(source) or Version(change.size)
        is_due = is_due or bool(fetch.matching(self._sent.named, [name]))
        try:
            self._put(name, origin, version, change.mode, source, is_due=is_due)
        except OSError as error:
            raise NbexecError(f"an earlier job's file {source} cannot be copied: {error.strerror}") from None

    def _bring_what_is_due(self) -> None:
        """Root can read any file, so unless its calls are observed, it would read zeros from an empty one."""
        is_unguarded = os.geteuid() == 0 and not watch.is_exact()
        lacking = [name for name, start in _starts.items() if start.lacking is not None and is_unguarded]
        if not (due := [*self._to_renew, *(name for name in lacking if not is_hidden(name))]) and not lacking:
            return
        on_demand.LackingFiles(self._folder, self._root).bring_all(due)
        layout = Layout(self._folder)
        for name in (each for each in {*lacking, *due} if layout.starts[each].lacking is not None):
            if name in self._to_renew:
                layout.note(name, self._to_renew[name])
            else:
                on_demand.make_unopenable(self._path(name))
