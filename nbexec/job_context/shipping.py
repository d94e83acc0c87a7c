"""The files that go ahead of a job: those that `ship` names, and behind `host` those that its code names.

What the code names is a guess, which saves a wait. Behind `host`, any other file comes when the job opens it.
"""

from __future__ import annotations

import glob
import json
import os
import shutil
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbexec.errors import SubmitError
from nbexec.observing import python_events
from nbexec.store import Blobs, Meta, Store, open_store
from nbexec.store.sections import SentFiles
from nbexec.store.sync import fetch, left, placing
from nbexec.store.sync.manifest import MOST_ENTRIES, Manifest, Shipped, is_background, is_hidden
from nbexec.store.sync.outputs import LARGE
from nbexec.system import file_versions, user_files
from nbexec.system.file_versions import Version
from nbexec.system.units import first_few, format_size

MOST_BYTES, MOST_FILES = 256 << 20, 10_000  # of what goes only because the code names it
_SKIPPED = file_versions.INCIDENTAL | {".git", ".hg"}
_MOST_SHOWN = 24


@dataclass
class Named:
    """What some code names. Each path is absolute, and may have `*` in it."""

    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # the files that a word of one of its strings names
    spelt: set[str] = field(default_factory=set)  # those among them that its own text names


class Shipment(NamedTuple):
    files: list[Shipped]
    meta: Meta  # for the job's record
    blobs: tuple[str, ...]
    key: list[tuple[str, str]]  # of what `ship` names
    warnings: list[str]


NOTHING = Shipment([], Meta(), (), [], [])


def pack(
    blobs: Blobs,
    ship: Sequence[str],
    named: Named | None = None,
    host: str | None = None,
    workdir: str | None = None,
) -> Shipment:
    if not (ship or host):
        return NOTHING
    store, warnings = open_store(os.path.dirname(blobs.folder)), list[str]()
    with python_events.unseen(), placing.at_rest(store):
        began = time.time()
        manifest, asked = _manifest(store, ship, named or Named(), host, workdir, warnings)
    listing = blobs.put(json.dumps(vars(manifest)).encode())
    key = sorted(each[1:3] for each in manifest.files if each.relative in asked)
    if workdir:
        key += sorted(manifest.left_by.items())
    names = sorted((each.relative for each in manifest.files), key=lambda name: (not is_hidden(name), name))
    sent = SentFiles(list=listing, time=began, sent=names[:_MOST_SHOWN], count=len(names))
    needed = (listing, *(each.blob for each in manifest.files))
    return Shipment(manifest.files, Meta(files=sent), needed, key, warnings)


def _manifest(
    store: Store,
    ship: Sequence[str],
    named: Named,
    host: str | None,
    workdir: str | None,
    warnings: list[str],
) -> tuple[Manifest, Collection[str]]:
    """Return the manifest, and the names among its files that `ship` asks for."""
    manifest, has_own_folder = Manifest(), bool(host and not workdir)
    there = left.among(store, [os.getcwd()] if has_own_folder else map(_absolute, ship))
    there = {path: each for path, each in there.items() if each.folder.record.replica.host == host}
    manifest.left_by = {_relative(path) or each.name: each.folder.id for path, each in there.items()}
    paths = asked = _asked(ship, store.root, there)
    if host:
        paths = asked = _without_hidden(asked, ship, named, warnings, comes_when_opened=has_own_folder)
    if has_own_folder:
        manifest.survey(os.getcwd(), store.root)
        found = _found(named, store.root, {*asked.values(), *there}, warnings, may_skip=bool(ship))
        paths = found | asked
        manifest.named = sorted(filter(None, map(_relative, {*named.reads, *named.words, *named.writes})))
        manifest.outputs = sorted(
            set(map(_relative, fetch.matching(named.writes, found.values()))) - {*asked}
        )
    manifest.named += (
        _relative(path) or there[path].name for path in fetch.matching(map(_absolute, ship), there)
    )
    for name, path in paths.items():
        if path not in there:
            _add_file(manifest, name, path, store.blobs, has_own_folder)
    if has_own_folder:
        _unseal_shipped(manifest, ship, warnings)
    return manifest, asked


def _add_file(manifest: Manifest, name: str, path: str, blobs: Blobs, has_own_folder: bool) -> None:
    try:
        version, mode = store_file(path, blobs), os.stat(path).st_mode & 0o7777
    except OSError as error:
        raise SubmitError(f"Cannot ship {path}: {error.strerror}. Nothing was submitted.") from None
    if has_own_folder:  # a link within the folder is a link there too
        is_linked = name not in manifest.entries and _relative(path)
        name = (_relative(os.path.realpath(path)) if is_linked else "") or name
        manifest.entries[name] = version, mode
    manifest.files.append(Shipped(path, name, version.digest, os.access(path, os.X_OK)))


def _unseal_shipped(manifest: Manifest, ship: Sequence[str], warnings: list[str]) -> None:
    """List each folder that `ship` names whole, however many files it has."""
    here = os.getcwd()
    whole = fetch.matching(
        map(_absolute, ship), (os.path.join(here, name).rstrip("/") for name in manifest.sealed)
    )
    manifest.sealed = [name for name in manifest.sealed if os.path.join(here, name).rstrip("/") not in whole]
    for top in whole:
        for folder, folders, names in os.walk(top):
            folders[:] = [name for name in folders if name not in _SKIPPED]
            manifest.folders += (_relative(os.path.join(folder, name)) for name in folders)
            for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
                info = os.stat(path)
                manifest.entries.setdefault(_relative(path), (Version.of(info), info.st_mode & 0o7777))
    if told := [name or "." for name in manifest.sealed if not is_background(here, name)]:
        warnings.append(
            f"The job cannot read the folder {first_few(told)}, but for the files there that its code names. "
            f"It is shown at most {MOST_ENTRIES:,} entries of the notebook's folder, and each folder once. "
            f"If it needs that one, add --ship {told[0]}, or use --workdir."
        )


def _absolute(given: str) -> str:
    return os.path.abspath(os.path.expanduser(given))


def _relative(path: str) -> str:
    """Return nothing unless it lies under the working folder."""
    here = os.path.join(os.getcwd(), "")
    return path.removeprefix(here) if path.startswith(here) else ""


def _roots(given: str) -> list[str]:
    if os.path.exists(literal := _absolute(given)):
        return [literal]
    return sorted(map(_absolute, glob.glob(os.path.expanduser(given), recursive=True)))


def _asked(patterns: Sequence[str], store: str, there: Collection[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for given in patterns:
        if not (roots := _roots(given)) and not fetch.matching([_absolute(given)], there):
            problem = "nothing matches" if glob.has_magic(given) else "there is no file or folder"
            raise SubmitError(f"Cannot ship {given!r}: {problem} {_absolute(given)}. Nothing was submitted.")
        for root in roots:
            base = os.getcwd() if _relative(root) or root == os.getcwd() else os.path.dirname(root)
            for path in _files_under(root, store):
                if (other := paths.setdefault(relative := os.path.relpath(path, base), path)) != path:
                    raise SubmitError(
                        f"Cannot ship both {other} and {path}: each would arrive as {relative}. Ship a "
                        "folder that holds both. Nothing was submitted."
                    )
    return paths


def _is_spelt(path: str, roots: Collection[str]) -> bool:
    """Tell whether one of `roots` is this path, or is a folder of it with nothing hidden further down."""
    while path not in roots:
        path, name = os.path.split(path)
        if not name or is_hidden(name):
            return False
    return True


def _without_hidden(
    asked: dict[str, str], ship: Sequence[str], named: Named, warnings: list[str], *, comes_when_opened: bool
) -> dict[str, str]:
    """Leave out the hidden files that would go only because their folder does. One may hold a secret."""
    roots = {*named.spelt, *(root for given in ship for root in _roots(given))}
    kept = {name: path for name, path in asked.items() if _is_spelt(path, roots)}
    out_of_reach = (path for name, path in asked.items() if name not in kept)
    if lost := [path for path in out_of_reach if not (comes_when_opened and _relative(path))]:
        shown = ", ".join(_relative(path) or path for path in lost[:3])
        if lost[3:]:
            shown += " and others"
        warnings.append(
            f"Hidden files were not shipped with their folder: {shown}. To send one, name it in --ship."
        )
    return kept


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    relative, here = _relative(pattern), os.getcwd()
    spellings = dict.fromkeys([relative, relative.replace("[", "[[]")]) if glob.has_magic(relative) else ()
    return [os.path.join(here, name) for each in spellings for name in glob.glob(each, recursive=True)]


def _found(
    named: Named, store: str, taken: set[str], warnings: list[str], *, may_skip: bool
) -> dict[str, str]:
    """Return the files to send ahead, by their relative paths."""
    sizes: dict[str, int] = {}
    spelt = {os.getcwd(), *named.spelt}

    def candidates(paths: Iterator[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        for path in paths:
            if path not in taken and path not in sizes and _is_spelt(path, spelt):
                found[path] = os.path.getsize(path)
                if len(found) > MOST_FILES:
                    break
        return found

    def fits(more: dict[str, int]) -> bool:
        return sum(more.values()) + sum(sizes.values()) <= MOST_BYTES and len(sizes) + len(more) <= MOST_FILES

    for pattern in sorted(filter(_relative, named.reads)):
        own = candidates(path for root in _matches(pattern) for path in _files_under(root, store))
        if named.writes.issuperset(own) and sum(own.values()) > LARGE:
            continue  # it is likely to be written anew
        if fits(own):
            sizes |= own
            continue
        limit = f"the limit of {format_size(MOST_BYTES)} and {MOST_FILES:,} files"
        problem = f"The job names {_relative(pattern)}, which would take what is sent unasked over {limit}"
        if not may_skip:
            raise SubmitError(
                f"{problem}. Nothing was submitted. Name what it needs with --ship, which has no limit, "
                "or run it with --workdir in a folder there that has the data."
            )
        warnings.append(f"{problem}. Of that, only what --ship names is sent ahead.")
    for pattern in sorted(filter(_relative, {*named.writes, *named.words})):
        own = candidates(filter(os.path.isfile, _matches(pattern)))
        if fits(own) and (pattern not in named.writes or sum(own.values()) <= LARGE):
            sizes |= own
    return {_relative(path): path for path in sizes}


def _files_under(root: str, store: str) -> Iterator[str]:
    return user_files.under(root, _SKIPPED.__contains__, follow_links=True, outside=[store])


def store_file(path: str, blobs: Blobs) -> Version:
    """Copy a file to a blob, which the version's digest names."""
    with file_versions.opened(path) as fd:
        version, blob = Version.of(os.fstat(fd)), blobs.put(file_versions.content(fd))
    return version._replace(size=Blobs.size(blob), digest=blob)


def unpack(shipped: Sequence[Shipped], blobs: Blobs, root: str, *, remote: bool) -> None:
    """Put shipped files in place. On the submitter's own file system, none is ever overwritten."""
    for each in shipped:
        path = os.path.join(root, each.relative)
        if file_versions.holds(path, each.version):
            continue
        if os.path.isfile(path) and not remote:
            if not each.original.endswith(".py"):  # imports get the frozen source
                copy = blobs.path(each.blob)
                note = f"{each.relative} is not as it was at submit. The shipped copy is {copy}."
                print(f"nbexec: {note}", file=sys.stderr)
            continue
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with user_files.replacing(path) as partial:  # the jobs of a sweep may share the folder
            shutil.copyfile(blobs.path(each.blob), partial)
            if each.executable:
                os.chmod(partial, os.stat(partial).st_mode | 0o100)
