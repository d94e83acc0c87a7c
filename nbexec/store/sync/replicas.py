"""Packs what a job needs in another store, and notes where its copy is. ssh and HTCondor share this."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nbexec.store import files, job_kinds
from nbexec.store.attempt_files import DELIVERED, DROPPED, OUTCOME, JobFiles
from nbexec.store.folder import INPUT, RECORD, RESULT, JobFolder
from nbexec.store.records import JobRecord
from nbexec.store.sync import fetch, outputs
from nbexec.store.sync.manifest import Manifest

_SENT = "sent"
_FOLLOWER = "follower"


class JobCopy(NamedTuple):
    """What goes to the other store of one job. A finished job's environment stays: it may hold secrets."""

    folder: JobFolder
    names: list[str]  # the record is last, since that makes the job exist
    blobs: list[str]


def upstream_copies(
    folders: Iterable[JobFolder], lacking: Callable[[list[str]], list[str]] = list
) -> list[JobCopy]:
    """Pack the results that these jobs read. `lacking` picks the ids that the other side does not have."""
    readers = list(folders)
    read: dict[str, JobFolder] = {}
    for reader in readers:  # grows as it goes
        for job_id in filter(None, [*reader.record.needs, reader.record.meta.restores]):
            if job_id not in read:
                read[job_id] = upstream = reader.store.folder(job_id)
                # A cell's result may refer to its inputs, and to the results that it read.
                if upstream.exists() and job_kinds.of(upstream.record).has_variables:
                    readers.append(upstream)
    wanted = [read[job_id] for job_id in lacking(list(read))] if read else []
    return [_copy_of(folder) for folder in wanted if folder.exists() and folder.outcome()]


def _copy_of(folder: JobFolder) -> JobCopy:
    outcome, record = folder.outcome(), folder.record
    assert outcome
    names, blobs = [f"{outcome.attempt}.{RESULT}"], list(outcome.blobs)
    if job_kinds.of(record).result_needs_input:
        names.append(INPUT)
        blobs += record.blobs
    if job_kinds.of(record).result_is_output:
        names += [f"{outcome.attempt}.stdout", f"{outcome.attempt}.stderr"]
    names += [*_outcomes(outcome.attempt), RECORD]
    present, deferred = files.names_in(folder.path), outcome.notes.deferred
    present_blobs = [name for name in blobs if name in deferred or folder.store.blobs.keep(name)]
    return JobCopy(folder, [n for n in names if n in present], present_blobs)


def blobs_for(folders: Iterable[JobFolder], upstream: Iterable[JobCopy]) -> set[str]:
    """Return the blobs that these jobs need in order to run."""
    own = {name for folder in folders for name in (*folder.record.blobs, folder.record.environment)}
    return own.union(*(each.blobs for each in upstream))


def _outcomes(last_attempt: int) -> list[str]:
    return [f"{attempt}.{OUTCOME}" for attempt in range(1, last_attempt + 1)]


def prepare_folder(folder: JobFolder) -> None:
    """Make the folder for a finished job's copy, which clean-up may drop in time."""
    os.makedirs(folder.path, 0o700, exist_ok=True)
    files.remove(folder.file(DROPPED))
    files.publish(folder.file(DELIVERED), [])


def retain(folder: JobFolder) -> bool:
    """Tell whether the job is here with its values, and mark it as used, so that clean-up spares it."""
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder.file(DELIVERED))
    return folder.exists() and not folder.dropped


def link_or_copy(source: str, target: str, *, link: bool) -> None:
    with contextlib.suppress(OSError):
        if link:
            return os.link(source, target, follow_symlinks=False)
    files.copy(source, target)


def export(folder: JobFolder, record: JobRecord, root: str, *, link: bool) -> None:
    """Lay out a store at `root` with all that the job's next attempt needs, under this record."""
    put = functools.partial(link_or_copy, link=link)
    attempt = folder.scan().attempt
    names = [INPUT, *_outcomes(attempt - 1)]
    if checkpoint := folder.last_checkpoint(attempt):
        names.append(os.path.basename(checkpoint))
    upstream = upstream_copies([folder])
    for part in (root, f"{root}/jobs", f"{root}/blobs"):
        os.mkdir(part, 0o700)
    for each in (JobCopy(folder, names, []), *upstream):
        os.mkdir(f"{root}/jobs/{each.folder.id}", 0o700)
        for name in each.names:
            put(each.folder.file(name), f"{root}/jobs/{each.folder.id}/{name}")
    for name in blobs_for([folder], upstream):
        folder.store.blobs.bring(name)
        put(folder.store.blobs.path(name), f"{root}/blobs/{name}")
    ready = dataclasses.replace(record, after=sorted(folder.waived()))
    JobFiles(folder.id, f"{root}/jobs/{folder.id}").waive(ready.after)
    files.write_new(f"{root}/jobs/{folder.id}/{RECORD}", [files.encode(vars(ready))])
    _export_files(folder, root)


def _export_files(folder: JobFolder, root: str) -> None:
    """Add to that store what earlier jobs wrote: the small files of those it follows, and all it names."""
    sent = Manifest.of(folder)
    earlier = {each.id: True for each in outputs.inherited(folder)}
    for job_id, is_followed in (dict.fromkeys(sent.left_by.values(), False) | earlier).items():
        job, found = folder.store.folder(job_id), outputs.changes(folder.store.folder(job_id))
        os.makedirs(f"{root}/jobs/{job_id}/work", 0o700, exist_ok=True)
        for name in (RECORD, *_outcomes(job.scan().attempt)):
            if not os.path.exists(f"{root}/jobs/{job_id}/{name}"):
                files.copy(job.file(name), f"{root}/jobs/{job_id}/{name}")
        files.write_new(f"{root}/jobs/{job_id}/{outputs.CHANGES}", [files.encode(vars(found))])
        named = set(fetch.matching(sent.named, found.written))
        for name, change in found.written.items():
            if name in named or (is_followed and change.size <= outputs.LARGE):
                os.makedirs(
                    os.path.dirname(target := f"{root}/jobs/{job_id}/work/{name}"), 0o700, exist_ok=True
                )
                with contextlib.suppress(FileNotFoundError):  # the job fails, and names it
                    shutil.copy(outputs.source_of(job, name), target)


def note_sent(folder: JobFolder, place: str) -> None:
    files.publish(folder.file(_SENT), [os.fsencode(place)])


def sent_to(folder: JobFolder) -> str:
    return files.read_text(folder.file(_SENT))


def note_follower(folder: JobFolder) -> None:
    """Say that this process is the latest to drive the job on a client's behalf."""
    files.publish(folder.file(_FOLLOWER), [folder.store.client_id.encode()])


def follows(folder: JobFolder) -> bool:
    return files.read_text(folder.file(_FOLLOWER)) in ("", folder.store.client_id)
