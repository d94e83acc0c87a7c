"""Sees that a job gets the files and the values of its upstream jobs, whichever machine each runs on."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from nbexec.carrier.inbox import Inbox
from nbexec.client import downloads, proofs
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.configuration.options import Options
from nbexec.errors import SubmitError
from nbexec.observing.ledger import Ledger
from nbexec.store import JobFolder, Meta, Store
from nbexec.store.sections import RemoteFolder
from nbexec.store.sync import fetch, left
from nbexec.system import file_versions
from nbexec.system.file_versions import UNKNOWN


def bring_files(store: Store, options: Options, named: Iterable[str]) -> None:
    """Download, before a job is packed, the files that it names. Those where it will run stay there."""
    patterns = [*named, *(os.path.abspath(os.path.expanduser(each)) for each in options.ship)]
    found = left.among(store, patterns).values()
    downloads.files([each for each in found if each.folder.record.replica.host != options.host])


def may_matter(store: Store, options: Options, upstream: Iterable[JobHandle] = ()) -> bool:
    """Tell whether it is worth finding out which files a job names."""
    earlier = (*upstream, *options.after)
    return bool(options.host or left.listed(store) or any(job.record.replica.host for job in earlier))


def bring_upstream(
    options: Options,
    needs: Sequence[JobHandle],
    after: Collection[str],
    named: Iterable[str],
    blobs: Mapping[str, Collection[str]],
) -> None:
    """See that a job here gets the files and the blobs that it needs of upstream jobs elsewhere."""
    if options.host:
        return
    for job in dict.fromkeys((*needs, *options.after)):
        if job.record.replica.host:
            values = blobs.get(job.id, [left.VALUES]) if job in needs else ()
            downloads.for_job_here(job.folder, [*named, *values], is_awaited=job.id in after)


def with_folder(meta: Meta, options: Options, needs: Sequence[JobHandle], limit_key: str | None) -> Meta:
    """Return `meta` with what a job behind `host` needs in order to lay out its own folder."""
    if not options.host:
        return meta
    earlier = dict.fromkeys((*needs, *options.after))
    chain = list(earlier)
    for job in chain:  # grows as it goes
        chain += (new := [each for each in list(job.upstream) if each not in earlier])
        earlier.update(dict.fromkeys(new))
    folders, taken = [job.folder for job in chain], meta.files.time
    unseen = [
        f.id
        for f in folders
        if f.record.replica.host == options.host and not (f.outcome() and f.ended_here_at() < taken)
    ]
    variables = sorted({*proofs.variables_for(options), *options.env})
    remote = RemoteFolder(folder=os.getcwd(), inherits=[*unseen, *meta.queued], variables=variables)
    if options.limit == 1:  # each job finds the files of those before it, as on one disk
        others = (job.record for job in list(watcher.tracked.values()) if job.record.limit_key == limit_key)
        remote.turns_from = min([taken, *(each.meta.files.time or taken for each in others)])
    return meta | Meta(remote=remote)


def refuse_absent_files(store: Store, options: Options, pickles: Iterable[bytes]) -> None:
    """Refuse a job whose inputs stand for a file that its machine lacks, as a mapped Arrow table does.

    That is a file which this process is reading, and whose path is in the pickle in place of its content.
    """
    if not options.host or not (in_use := _files_in_use(store)):
        return
    in_use -= set(
        fetch.matching((os.path.abspath(os.path.expanduser(each)) for each in options.ship), in_use)
    )
    needed = sorted({path for data in set(pickles) for path in in_use if os.fsencode(path) in data})
    if needed and (absent := downloads.link_for(store, options).lacking_paths(options, needed)):
        more = f" and {len(absent) - 1} more files" * (len(absent) > 1)
        raise SubmitError(
            f"An input of this job does not hold its data, but opens {absent[0]}{more}, which {options.host} "
            "does not have. Nothing was submitted. Load that input into memory first, or make it in the "
            "submitted code, from files in the notebook's folder."
        )


def _files_in_use(store: Store) -> set[str]:
    """Return the files that this process has mapped, or has open for reading, but for code."""
    import psutil

    flags = file_versions.open_here()
    opened = {each.path for each in psutil.Process().open_files()}
    written = {p for p in opened if flags.get((file_versions.look(p) or UNKNOWN).inode, 0) & os.O_ACCMODE}
    if sys.platform == "linux":
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            mapped = {line[line.index(" /") + 1 : -1] for line in maps if " /" in line}
    else:
        listed = subprocess.run(["lsof", "-Fn", "-p", str(os.getpid())], capture_output=True, text=True)
        mapped = {line[1:] for line in listed.stdout.splitlines() if line.startswith("n/")}
    ledger = Ledger(os.getcwd(), store.root)
    found = (path for path in (opened | mapped) - written if ledger.counts(path) and ".so" not in path[-12:])
    return set(filter(os.path.isfile, found))


def queued_on(carrier: JobFolder | None) -> Meta:
    """Name, before a job is packed, those that its resident has yet to finish. They may write its files."""
    if carrier and carrier.record.replica.host:
        return Meta(queued=Inbox.of(carrier).job_ids())
    return Meta()
