"""Decides whether an earlier job may stand in for a run. The cache, rejoining and resuming all ask here.

It may only if all that it used is known to be the same. Its code and inputs are compared by their digests,
and its files, variables and libraries by its trace. Doubt means that the job runs.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbexec.configuration import environment, images
from nbexec.errors import NbexecError
from nbexec.job_context.randomness import same_numbers
from nbexec.job_context.tracking.origins import attributes, is_local
from nbexec.job_context.tracking.tracker import tracker
from nbexec.observing import python_events
from nbexec.observing.ledger import OF_THE_MACHINE
from nbexec.observing.notices import is_skipped
from nbexec.states import JobState
from nbexec.store import JobFolder, JobRecord, Outcome, Store, digest, files, layout, requests
from nbexec.store import trace as traces
from nbexec.store.sections import BasisKeys
from nbexec.store.sync import left, manifest
from nbexec.store.trace import Trace
from nbexec.system import file_versions, processes
from nbexec.system.file_versions import UNKNOWN, Version, look

_MOST_TRIED = 8
_SHARED_MEMORY = "/dev/shm/"  # what a pool leaves there goes when its process ends
_MOST_SEARCHED = 200_000  # entries of the folders in which a job's doings were not seen
_SAME_MOMENT_NS = 10**9
_FRESH_WITHIN_LOOKS = 4


class Purpose(enum.Enum):
    CACHE = enum.auto()  # its result stands for a new run's
    REJOIN = enum.auto()  # it is this cell's run, and may still be under way
    RESUME = enum.auto()  # a new run goes on from its checkpoint


class Basis(NamedTuple):
    """Digests of what a job is given. Each key of the index is made of these."""

    work: str  # the same for every run of one cell, function or command in one folder
    context: str = ""  # of the user's modules, the settings and the shipped files
    content: str = ""  # of all that, and of the inputs. It is worked out only for the cache

    @classmethod
    def of(cls, *work: object, context: str = "", content: str | None = None) -> Basis:
        return cls("work:" + digest(ascii((work, os.getcwd())).encode()), context, content or "")

    def for_record(self) -> BasisKeys:
        return BasisKeys(
            work=self.work, context=self.context, of_imports=sorted(tracker.imports.variables_set)
        )


def cache_key(content: str, record: JobRecord, env: Mapping[str, str], setup: Sequence[str]) -> str:
    """Resources and the backend are left out: they do not change what is computed. The ranks do."""
    asked = record.options
    interpreter = [asked.get("python") or record.python, record.python_version, record.replica.host]
    surroundings = [sorted(env.items()), setup, asked.get("workdir")]
    if spread := layout.of(asked):
        surroundings.append(spread[:2])
    if "container" in asked:
        interpreter.append(asked["container"])
    return "cache:" + digest(json.dumps([content, interpreter, surroundings]).encode())


#: Given a job behind `host`, it returns its trace and the objection that its own machine has, if any.
AskThere = Callable[[JobFolder, Purpose], tuple[Trace | None, str]]


class Proof:
    """Compares earlier jobs with how things are now. It looks at each file once, so make one for each submit.

    `root` stands for the job's folder, and `variables` is the environment that a new job would get.
    """

    def __init__(
        self, store: Store, root: str, variables: Mapping[str, str], ask: AskThere | None = None
    ) -> None:
        self._store, self._root, self._variables, self._ask = store, root, variables, ask
        self._holds = functools.cache(file_versions.holds)
        self._look = functools.cache(look)

    def objection(self, earlier: JobFolder, purpose: Purpose) -> str:
        """Say in a few words why that job cannot stand in, or return nothing if it can."""
        with python_events.unseen():
            return self._objection(earlier, purpose)

    def _objection(self, earlier: JobFolder, purpose: Purpose) -> str:
        record, is_far = earlier.record, bool(earlier.record.replica.host)
        if is_far and self._ask:
            trace, why = self._ask(earlier, purpose)
        else:
            trace, why = current_trace(earlier), ""
        trace = trace or _worst_case(earlier)
        if not (is_far and record.cwd):  # else none of its files are here
            found = self._changes(earlier, trace, purpose, inside=True, outside=not is_far)
            why = next(found, why)
        return why or self._variables_changed(earlier, trace) or ("" if is_far else _upgrade(earlier, trace))

    def objection_there(self, earlier: JobFolder, purpose: Purpose) -> tuple[Trace | None, str]:
        """Check, on the machine that `host` names, all that the client cannot."""
        trace = current_trace(earlier)
        known, has_workdir = trace or _worst_case(earlier), bool(earlier.record.cwd)
        why = next(self._changes(earlier, known, purpose, inside=has_workdir, outside=True), "")
        return trace, why or self._variables_changed(earlier, known) or _upgrade(earlier, known)

    def differences(self, earlier: JobFolder) -> Iterator[str]:
        """Yield all that this machine sees changed since a job ran. It also works after clean-up."""
        record, is_far = earlier.record, bool(earlier.record.replica.host)
        trace = traces.of(earlier, earlier.scan().attempts or 1) or _worst_case(earlier)
        with contextlib.suppress(NbexecError):  # its list of sent files, and its environment, may be gone
            if not (is_far and record.cwd):
                yield from self._changes(earlier, trace, Purpose.REJOIN, inside=True, outside=not is_far)
            yield from filter(None, ["" if is_far else _upgrade(earlier, trace)])
            yield from filter(None, [self._variables_changed(earlier, trace)])

    # Files

    def _changes(
        self, earlier: JobFolder, trace: Trace, purpose: Purpose, *, inside: bool, outside: bool
    ) -> Iterator[str]:
        """Yield each difference in the files inside the job's folder, or outside it, or both."""
        outcome = earlier.outcome()
        is_elsewhere = bool(outcome and outcome.host != processes.HOST)
        has_finished = bool(outcome) and purpose is not Purpose.RESUME
        # Behind `host`, what it writes reaches this folder only when it ends.
        is_away = bool(earlier.record.replica.host) and not outcome
        own = set() if is_away else set(trace.written)
        own.difference_update(trace.maybe_written, trace.doubtful)

        def paths(names: Iterable[str]) -> Iterator[tuple[str, str]]:
            for name in names:
                is_wanted = outside if os.path.isabs(name) else inside
                if not is_wanted or (is_elsewhere and name.startswith(OF_THE_MACHINE)):
                    continue
                if purpose is Purpose.CACHE or name not in own or names is trace.written:
                    yield name, traces.absolute(name, self._root)

        for name, path in paths(trace.read):
            if not self._is_as(path, version := trace.read[name]):
                yield _told(name, version, self._look(path))
        for name, path in paths(trace.looked_for):
            if not self._looks_as(path, version := trace.looked_for[name], was_written=name in trace.written):
                yield _told(name, version, self._look(path))
        for name, path in paths(trace.listed):
            if not self._lists_as(path, *trace.listed[name], () if purpose is Purpose.CACHE else own):
                yield f"{'its folder' if name == '.' else name} has other files now"
        for name, path in paths(trace.written if has_finished else ()):
            is_sure = purpose is Purpose.CACHE or name not in trace.doubtful
            if (
                is_sure
                and not name.startswith(_SHARED_MEMORY)
                and not self._is_as_left(earlier, path, trace.written[name], name in trace.appended)
            ):
                yield f"{name} is not as that job left it"
            elif is_sure and name in trace.read and self._was_rewritten(earlier, path, trace, name):
                yield f"{name}, which that job read and then wrote, has been written again"
        if inside and is_away:
            yield from self._changes_to_sent_files(earlier)
        if not is_away:
            for _, path in paths(trace.unseen):
                yield from self._changes_unseen(path, trace, int(earlier.record.created * 1e9), purpose)

    def _is_as(self, path: str, version: Version | None) -> bool:
        if version and version.job and left.author_of(self._store, path) == version.job:
            return True
        return self._holds(path, version)

    def _looks_as(self, path: str, version: Version | None, *, was_written: bool) -> bool:
        """Compare a file's size and time, as a look tells them. A notebook's change whenever it is saved."""
        now = self._look(path)
        if not (now and version and now.is_file and version.is_file) or version.job or version == UNKNOWN:
            return self._is_as(path, version)
        return path.endswith(".ipynb") or (
            now.size == version.size and (was_written or now.mtime == version.mtime)
        )

    def _lists_as(self, path: str, patterns: list[str], digest: str, own: Iterable[str]) -> bool:
        """Compare a folder's listing, apart from what the job has itself made or removed since."""
        if file_versions.listing(path, patterns, self._store.root) == digest:
            return True
        made = {traces.absolute(name, self._root) for name in own}
        return bool(made) and file_versions.listing(path, patterns, self._store.root, made) == digest

    def _is_as_left(self, earlier: JobFolder, path: str, version: Version | None, was_appended: bool) -> bool:
        maker = earlier.record.cached_from or earlier.id
        if earlier.record.replica.host and version and left.author_of(self._store, path) == maker:
            return True
        if was_appended and version and version.digest:
            return file_versions.starts_with(path, version)
        return self._holds(path, version)

    def _was_rewritten(self, earlier: JobFolder, path: str, trace: Trace, name: str) -> bool:
        """Tell whether a file has the content that the job left by another's doing, and so is a new input."""
        then, now = trace.written[name], self._look(path)
        is_own = name in trace.appended or earlier.record.replica.host
        return bool(then and now and now.is_file and not is_own and now.mtime != then.mtime)

    def _changes_to_sent_files(self, earlier: JobFolder) -> Iterator[str]:
        """Yield the changes to the files of which the job has copies, since it may yet read those."""
        sent = manifest.Manifest.of(earlier)
        for each in sent.files:
            if each.relative not in sent.outputs and not self._holds(each.original, each.version):
                yield f"{each.relative} has changed"

    def _changes_unseen(self, top: str, trace: Trace, submitted: int, purpose: Purpose) -> Iterator[str]:
        """Yield what is newer than the job and not in its trace, since it may have used any file there."""
        began, count = trace.began or submitted, 0
        paths = [traces.absolute(name, self._root) for name in (*trace.read, *trace.written)]
        if not trace.began:  # it has no trace of its own. The user's modules are compared as its inputs
            paths += (file for name, each in sys.modules.copy().items() if (file := _own_file(name, each)))
        known = {each.inode for each in map(self._look, paths) if each}
        own_folders = {os.path.dirname(traces.absolute(name, self._root)) for name in trace.written}
        why = "and nbexec could not see whether that job used it"
        for folder, changed, entries in _folders_under(top, self._store.root):
            if (count := count + len(entries)) > _MOST_SEARCHED:
                yield "its folder has too many files to compare, and nbexec could not see which it used"
            for path, info in entries.items():
                is_new = stat.S_ISREG(info.st_mode) and info.st_ctime_ns >= began and info.st_ino not in known
                if is_new and not path.endswith(".ipynb"):
                    yield f"{traces.relative(path, self._root)} has changed, {why}"
            latest = max([began, *(info.st_ctime_ns for info in entries.values())])
            # An empty folder has nothing that could mix with a checkpoint, and its time tells little.
            is_harmless = purpose is Purpose.RESUME and not (trace.began or entries)
            if changed > latest + _SAME_MOMENT_NS and folder not in own_folders and not is_harmless:
                yield f"a file has gone from {folder}, {why}"

    # The environment

    def _variables_changed(self, earlier: JobFolder, trace: Trace) -> str:
        """Name a variable that differs and may matter. A job that has not ended may yet read any."""
        then, now = earlier.read_environment().kernel, self._variables
        if (old := earlier.record.cwd) and old != self._root:  # the project has moved, and paths into it too
            then = {n: now[n] if v.replace(old, self._root) == now.get(n) else v for n, v in then.items()}
        of_imports = {*tracker.imports.variables_set, *earlier.record.meta.basis.of_imports}
        may_read_any = trace.all_variables or not earlier.outcome()
        is_here = earlier.record.backend == "local"
        for name in sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name)):
            if name in of_imports and not (name in then and name in now):
                continue
            was_read = name in trace.variables and (is_here or not environment.is_of_the_node(name))
            if was_read or environment.may_matter(name, is_unseen=may_read_any):
                return f"the variable {name} of the environment has changed"
        return ""


def _folders_under(top: str, store: str) -> Iterator[tuple[str, int, dict[str, os.stat_result]]]:
    """Yield each folder once, with when its names last changed, and with its entries."""
    waiting, visited = [top], set()
    for folder in waiting:  # grows as it goes
        try:
            with os.scandir(folder) as found:
                entries = {each.path: each.stat() for each in found if os.path.exists(each)}
            own = os.stat(folder)
        except OSError:
            continue
        if (own.st_dev, own.st_ino) not in visited:
            visited.add((own.st_dev, own.st_ino))
            waiting += (
                p for p, info in entries.items() if stat.S_ISDIR(info.st_mode) and not is_skipped(p, store)
            )
            yield folder, own.st_ctime_ns, entries


def _own_file(name: str, module: object) -> str | None:
    return attributes(module).get("__file__") if is_local(name, module) else None


def _told(name: str, then: Version | None, now: Version | None) -> str:
    if then == UNKNOWN:
        return f"{name} changed while that job ran"
    return f"{name} has {'appeared' if then is None else 'gone' if now is None else 'changed'}"


def _upgrade(earlier: JobFolder, trace: Trace) -> str:
    """Name an image or a library that is not the one which that job had."""
    outcome, record = earlier.outcome(), earlier.record
    if image := trace.image or record.options.get("container"):
        has_begun = earlier.scan().attempts or record.cached_from
        since = trace.began or int(record.created * 1e9)
        if has_begun and (why := images.change(trace.image or images.identity(image), since)):
            return why
    is_elsewhere = bool(outcome and outcome.host != processes.HOST)
    is_this_python = record.python == sys.executable and not (record.custom_environment or image)
    for name, (version, file, stamp) in trace.modules.items():
        loaded = attributes(sys.modules.get(name)).get("__version__")
        if version and is_this_python and "python" not in record.options and loaded not in (None, version):
            return f"it had {name} {version}, and this process has {loaded}"
        is_comparable = stamp and not (is_elsewhere and file.startswith(OF_THE_MACHINE))
        if stamp and is_comparable and (look(file) or UNKNOWN)[:2] != stamp[:2]:
            return f"{name} has been installed anew or edited{version and f' (it had {version})'}"
    return ""


def _worst_case(earlier: JobFolder) -> Trace:
    """Return the trace of a job that has none: it has not begun, or nothing that it did was seen."""
    scan = earlier.scan()
    if not scan.attempts and not earlier.record.cached_from:
        return Trace()
    trace, outcome = Trace(unseen=["."], all_variables=True), scan.outcome
    if outcome:  # earlier releases noted only this much
        trace.modules = {name: (version, "", None) for name, version in outcome.versions.items()}
        outside = (path for path in outcome.notes.read if not path.startswith(earlier.workdir))
        trace.read = dict.fromkeys(outside, UNKNOWN)
    return trace


def current_trace(folder: JobFolder) -> Trace | None:
    """Return a job's trace. One that runs touches that at each look, unless compiled code holds it up."""
    scan = folder.scan()
    if scan.outcome or not scan.started:
        return traces.of(folder, scan.attempts or 1)
    times = {each: _touched(each, scan.attempt) for each in traces.parts(folder, scan.attempt)}
    for each in times:
        traces.ask_for(each)
    deadline = time.monotonic() + max(_FRESH_WITHIN_LOOKS * requests.look_interval(folder), 2.0)
    while times and not folder.outcome() and time.monotonic() < deadline:
        time.sleep(0.01)
        times = {each: then for each, then in times.items() if _touched(each, scan.attempt) == then}
    trace = traces.of(folder, scan.attempt)
    if trace and times and not folder.outcome():  # what it has done since is unknown
        trace.began = trace.began if trace.unseen else min(times.values())
        trace.unseen = ["."]
    return trace


def _touched(folder: JobFolder, attempt: int) -> int:
    try:
        with open(files.open_private(traces.path_of(folder, attempt)), "rb") as file:  # so NFS looks again
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return 0


# The cache


class Found(NamedTuple):
    hit: tuple[JobFolder, Outcome] | None = None
    miss: str = ""  # why there is none


def find(store: Store, key: str, record: JobRecord, proof: Proof) -> Found:
    """Look for an earlier job whose result a new one may take."""
    if record.options.get("refresh"):
        return Found(miss="--refresh was given")
    misses: list[str] = []
    tried: set[str] = set()
    for folder in map(store.folder, store.index.find(key)):
        try:
            maker = folder.record.cached_from or folder.id
            # In another folder, the same relative path is another file. In a copied store, all have moved.
            is_elsewhere = _home(folder.record) != _home(record) and folder.record.origin == store.origin
            if is_elsewhere or maker in tried or not (outcome := folder.outcome()):
                continue
            if not (why := _why_useless(folder, outcome, record)):
                tried.add(maker)
                why = proof.objection(folder, Purpose.CACHE)
            if not why:
                return Found((folder, outcome))
        except NbexecError:
            why = "its result is damaged, or has been cleaned up"
        misses.append(f"job {folder.id} had this code and these inputs, but {why}")
        # What a refresh has replaced must not come back.
        if len(tried) == _MOST_TRIED or (
            folder.exists() and folder.record.options.get("refresh") and maker in tried
        ):
            break
    return Found(miss=misses[0] if misses else _why_no_equal(store, record))


def _home(record: JobRecord) -> str:
    return record.cwd or record.replica.home


def _why_useless(folder: JobFolder, outcome: Outcome, record: JobRecord) -> str:
    if outcome.state is not JobState.DONE or outcome.notes.disturbed:
        return "it did not run to its end"
    if not same_numbers(folder.record.stream, record.stream, outcome.notes.drew):
        return "it drew other random numbers"
    folder.read_result()
    return (
        ""
        if not folder.dropped and all(map(folder.store.blobs.keep, outcome.blobs))
        else "it has been cleaned up"
    )


def _why_no_equal(store: Store, record: JobRecord) -> str:
    basis = record.meta.basis
    others = (store.folder(each) for each in store.index.find(basis.work) if each != record.id)
    last = next((each for each in others if each.exists() and each.record.options.get("cache")), None)
    if last is None:
        return "no earlier job with --cache ran this code here"
    if not last.outcome():
        return f"job {last.id}, which has this code, has not ended"
    if last.record.meta.basis.context != basis.context:
        return f"your modules, settings or shipped files differ from those of job {last.id}"
    return f"its inputs or options, or the code that it calls, differ from those of job {last.id}"
