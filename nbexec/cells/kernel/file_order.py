"""Tells where cells and jobs have used one file in another order than a plain run would have.

Who waits is decided by the code's text. This compares what each really did, once both have ended. After a
clash, the versions that they have overwritten or removed are put in a folder of their own.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import math
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from nbexec.cells.analysis import footprint
from nbexec.store import JobFolder, current_store
from nbexec.store import trace as traces
from nbexec.store.sync.left import author_of
from nbexec.store.sync.manifest import Manifest, is_hidden
from nbexec.store.trace import Trace, Versions
from nbexec.system.file_versions import UNKNOWN, Version, holds, look, starts_with
from nbexec.system.units import first_few

_KEPT = "nbexec-kept"
_MOST_USES, _MOST_MATCHED = 500, 300


@dataclass(eq=False)
class FileUse:
    """What one cell, job or sweep did to files."""

    title: str
    time: int  # on the table's clock
    root: str
    trace: Trace
    began: float
    ended: float
    named: Collection[str] = ()  # the paths that its text names
    ids: Collection[str] = ()  # of its jobs. A plain cell has none
    follows: Collection[str] = ()  # the jobs whose files it was sure to find
    is_far: bool = False  # it had a copy of the folder, as that was at its submit

    @classmethod
    def of_jobs(cls, title: str, time: int, named: Collection[str], folders: Sequence[JobFolder]) -> FileUse:
        record, replica = folders[0].record, folders[0].record.replica
        ran = [each for each in folders if (outcome := each.outcome()) and outcome.started]
        if replica.home and not replica.has_own_folder:  # in a `workdir` there, none of its files are here
            ran = []
        whole = traces.joined(filter(None, map(traces.of, ran)))
        starts = (outcome.started or 0 for each in ran if (outcome := each.outcome()))
        began = record.created if replica.home else min(starts, default=math.inf)
        ended = max((each.ended_here_at() for each in ran), default=0.0)
        follows = {*(each.id for each in folders[0].awaited()), *record.meta.remote.inherits}
        root, ids = replica.home or record.cwd, {each.id for each in folders}
        return cls(title, time, root, whole, began, ended, named, ids, follows, bool(replica.home))

    @classmethod
    def since_submit(cls, folder: JobFolder) -> FileUse | None:
        """Return what has happened to the files here since a job, still on another machine, got them."""
        if not folder.record.replica.has_own_folder or folder.outcome():
            return None
        root, store, inherits = folder.record.replica.home, folder.store, folder.record.meta.remote.inherits
        changed, new_or_gone = Manifest.of(folder).differences(root, store.root)
        names = (n for n in (*changed, *new_or_gone) if author_of(store, f"{root}/{n}") not in inherits)
        trace = Trace(written={name: look(f"{root}/{name}") for name in names}, new_or_gone=new_or_gone)
        return cls("", 0, root, trace, 0.0, 0.0)

    def missed(self, change: FileUse) -> Iterator[str]:
        """Yield a warning if this job, which a cell has rejoined, used a file as it was before that."""
        paths = {p for p in self.seen.keys() & change.written.keys() if not holds(p, self.seen[p])}
        if paths := paths.union(self.listed(change.written, change)):
            yield (
                f"The cell rejoined {self.title}, which then used {_shown(paths)} as that was at the first "
                "submit. Run the cell again."
            )

    def paths(self, names: Collection[str]) -> set[str]:
        return {traces.absolute(name, self.root) for name in names}

    def _absolute(self, versions: Versions) -> Versions:
        """Return these by absolute path, without folders and what libraries keep in hidden ones elsewhere."""
        files = (name for name, each in versions.items() if each is None or each.is_file)
        wanted = (name for name in files if not (os.path.isabs(name) and is_hidden(name)))
        return {traces.absolute(name, self.root): versions[name] for name in wanted}

    @functools.cached_property
    def written(self) -> Versions:
        return self._absolute(self.trace.written)

    @functools.cached_property
    def seen(self) -> Versions:
        """Return what it read or looked for, but for modules: a job's are frozen at its submit."""
        found = self._absolute(self.trace.looked_for | self.trace.read)
        return {path: each for path, each in found.items() if not path.endswith(".py")}

    @functools.cached_property
    def doubtful(self) -> set[str]:
        """Return the paths that another process may have used, and that its text does not name."""
        paths = self.paths(self.trace.doubtful)
        return paths.difference(footprint.among(self.named, sorted(paths)[:_MOST_MATCHED]))

    @functools.cached_property
    def surely_written(self) -> set[str]:
        return self.written.keys() - self.doubtful - self.paths(self.trace.maybe_written)

    def listed(self, written: Collection[str], writer: FileUse) -> Iterator[str]:
        """Yield the files that another has made or removed, and that a listing of this one's would show."""
        if self.trace.listed:
            for path in writer.paths(writer.trace.new_or_gone).intersection(written):
                folder, name = os.path.split(path)
                patterns = self.trace.listed.get(traces.relative(folder, self.root), ((), ""))[0]
                is_sure = folder not in self.doubtful
                if is_sure and any(fnmatch.fnmatch(name, each) for each in patterns if each != "**"):
                    yield path


class FileOrder:
    """Keeps and compares the uses of files, for as long as any job is pending."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._uses: list[FileUse] = []
        self._surely_read: set[str] = set()
        self._has_clashed = False

    @property
    def is_empty(self) -> bool:
        return not self._uses

    def add(self, use: FileUse) -> list[str]:
        """Take in a cell or a job that has ended, and return the warnings that it brings to light."""
        self._surely_read |= (use.seen.keys() - use.doubtful) | use.paths(use.trace.copies)
        for blob in (blob for blobs in use.trace.copies.values() for blob in blobs):
            current_store().clients.pin(blob)
        others, self._uses = self._uses, [*self._uses[-_MOST_USES:], use]
        pairs = ((other, use) if other.time < use.time else (use, other) for other in others)
        warnings = [text for earlier, later in pairs for text in self._between(earlier, later)]
        if use.ids and not use.is_far:
            warnings += self._changed_unseen(use)
        self._has_clashed |= bool(warnings)
        if self._has_clashed and (kept := [path for each in self._uses for path in _put_back(each)]):
            warnings.append(f"In case it is needed, what was overwritten or removed is in {_shown(kept)}.")
        return warnings

    def _written(self, use: FileUse) -> set[str]:
        """Return what it wrote. An unsure write counts only if nothing that ran beside it has made that."""
        unsure = use.written.keys() - use.surely_written
        for other in self._uses:
            if unsure and other.began <= use.ended and use.began <= other.ended:
                unsure -= other.surely_written
        return use.surely_written | unsure

    def _seen(self, use: FileUse) -> set[str]:
        return use.seen.keys() - (use.doubtful & self._surely_read)

    def _between(self, earlier: FileUse, later: FileUse) -> Iterator[str]:
        """Yield the warnings for a job and for something later in the notebook that ran beside it.

        Say the job reads `a` and writes `b` and `c`, while a cell writes `a` and `c` and reads `b`. The job
        may have seen the new `a`, so that is `changed`. The cell saw another `b` than the job left, so that
        is `missed`. And `both` wrote `c`, which is no clash only if each just added to it.
        """
        if not earlier.ids or later.began > earlier.ended or not set(earlier.ids).isdisjoint(later.follows):
            return
        first, second = self._written(earlier), self._written(later) - (earlier.doubtful & later.doubtful)
        missed = {
            path for path in first & self._seen(later) if _differ(later.seen[path], earlier.written[path])
        }
        missed.update(later.listed(first, earlier))
        if not later.ids:  # its compiled code is not observed
            sure = sorted(first - earlier.doubtful)[:_MOST_MATCHED]
            missed.update(footprint.among(set(later.named) - later.seen.keys(), sure))
        both: set[str] = set()
        if not earlier.is_far:  # else it had its own copies, and its files replace none that has changed
            early = {path for path in second if _time_of(later, path) <= earlier.ended}
            added = earlier.paths(earlier.trace.appended) & later.paths(later.trace.appended)
            both = (early & first) - added
            if changed := {*(early & self._seen(earlier)), *earlier.listed(early, later)} - both:
                yield _overwritten(changed, earlier, later)
        if missed := missed - both:
            yield (
                f"{_shown(missed)} was written by {earlier.title}, but {later.title} did not wait. "
                "Run that again."
            )
        if both:
            yield (
                f"{_shown(both)} was written by {earlier.title}, but {later.title} did not wait, and wrote "
                "it too. Run that again."
            )

    def _changed_unseen(self, job: FileUse) -> Iterator[str]:
        """Yield warnings for what a cell's compiled code wrote, which shows only in the file's time."""
        if not (cells := [each for each in self._uses if not each.ids and each.time > job.time]):
            return
        read = (job.paths(job.trace.read) & job.seen.keys()) - job.doubtful
        read = read.difference(*(each.surely_written for each in self._uses))
        times = {path: now.ctime / 1e9 for path in read if (now := look(path)) and now.is_file}
        for cell in cells:
            if paths := [
                path for path, time in times.items() if cell.began <= time <= min(cell.ended, job.ended)
            ]:
                yield _overwritten(paths, job, cell)


def _time_of(writer: FileUse, path: str) -> float:
    left = writer.written[path]
    return left.ctime / 1e9 if left and not writer.is_far else writer.began


def _put_back(use: FileUse) -> Iterator[str]:
    """Copy out the versions that are no longer in their files, once."""
    blobs, copies, use.trace.copies = current_store().blobs, use.trace.copies, {}
    for name, blob in ((name, blob) for name, its_blobs in copies.items() for blob in its_blobs):
        stem, suffix = os.path.splitext(name)
        target = os.path.join(use.root, _KEPT, f"{stem}.{blob[:8]}{suffix}")
        if not blobs.size(blob) or starts_with(
            traces.absolute(name, use.root), Version(blobs.size(blob), digest=blob)
        ):
            use.trace.copies.setdefault(name, []).append(blob)  # a pending job may yet write over it
        elif not os.path.lexists(target):
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                yield shutil.copyfile(blobs.path(blob), target)


def _overwritten(paths: Collection[str], job: FileUse, writer: FileUse) -> str:
    return (
        f"{_shown(paths)} was changed by {writer.title} before {job.title} had ended, which reads it. That "
        "job may have seen the change. For a plain run's values, run both again with `%jobs wait` "
        "between them."
    )


def _differ(seen: Version | None, left: Version | None) -> bool:
    if seen is None or left is None or seen == UNKNOWN:
        return seen != left
    return seen.digest != left.digest if seen.digest and left.digest else not seen.has_stamp_of(left)


def _shown(paths: Collection[str]) -> str:
    return first_few([f"`{footprint.shown(path)}`" for path in sorted(paths)])
