from __future__ import annotations

import dataclasses
import functools
import os
import re
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from nbexec.backends import arrays, commands
from nbexec.backends.base import Status, Unreachable, refuse_more_gpus
from nbexec.backends.slurm import parse_output
from nbexec.backends.slurm.parse_output import Id, Row
from nbexec.backends.this_machine import warn_if_unshared
from nbexec.configuration import environment
from nbexec.errors import SubmitError
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Scan, Store
from nbexec.store.records import JOB_ID

# These filter or reformat what a command does, or change what sbatch is.
_INTERFERING = re.compile(r"SQUEUE_|SCANCEL_|SACCT_|SINFO_|SBATCH_(ARRAY_INX|WAIT|ERROR|INPUT|TEST_ONLY)$")
_OUT_OF_MEMORY = re.compile(r"Exceeded job memory limit|oom[-_]kill")
_OVER = re.compile(r"Invalid job id|already (finished|complet)")
_DOWN = re.compile(r"Unable to contact slurm controller|in standby mode")
_UNANSWERED = re.compile(r"Socket timed out|Zero Bytes were transmitted|Connection reset")
_MOST_IDS = 5000  # in one argument
_LISTING_KEEPS_S = 2.0


outages = functools.partial(commands.outages, _DOWN, _UNANSWERED)


def array_home(store: Store) -> str:
    return f"{store.run_path}/slurm"


def clean(environ: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in environment.outside_allocation(environ).items() if not _INTERFERING.match(k)}


def for_sbatch(kernel: Mapping[str, str]) -> dict[str, str]:
    return {**clean(kernel), environment.INHERITED: "1"}


def ask(program: str, *args: str, cluster: str = "", check: bool = True) -> subprocess.CompletedProcess[str]:
    argv = [program, *([f"--clusters={cluster}"] if cluster else []), *args]
    return commands.run(argv, env=clean(os.environ), cwd="/", check=check)


def act(program: str, *args: str, on: Iterable[str]) -> None:
    """Run scancel or scontrol on these jobs. That one is over already is no error."""
    for cluster, ids in _by_cluster(on).items():
        for some in _chunks(parse_output.fold(ids)):
            targets = [",".join(some)] if program == "scontrol" else some
            with outages():
                done = ask(program, *args, *targets, cluster=cluster, check=False)
                complaints = [line for line in done.stderr.splitlines() if not _OVER.search(line)]
                # scancel exits with 0 after some errors.
                if complaints and (done.returncode or any("error" in line for line in complaints)):
                    raise commands.CommandFailed(program, "\n".join(complaints))


class Queue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._accounting = True
        self._begun: set[tuple[str, int]] = set()  # the attempts that had started by the last poll
        self._listing: tuple[float, dict[str, str]] = (-_LISTING_KEEPS_S, {})
        self._listed_on = ""

    def poll(self, native_ids: Collection[str]) -> dict[str, Status]:
        statuses: dict[str, Status] = {}
        had_begun, self._begun = self._begun, set()
        for cluster, ids in _by_cluster(native_ids).items():
            rows = self._ours(_listed(ids, cluster))
            rows = {**self._ours(self._history([one for one in ids if one not in rows], cluster)), **rows}
            array_folders = {one.job: row.workdir for one, row in rows.items()}
            for one in ids:
                row = rows.get(one)
                folder = self._folder(one, row.workdir if row else array_folders.get(one.job, ""))
                if folder and (status := self._status(row, folder, had_begun)):
                    statuses[str(one)] = dataclasses.replace(status, owner=folder.id)
        return statuses

    def _status(self, row: Row | None, folder: JobFolder, had_begun: set[tuple[str, int]]) -> Status | None:
        scan = folder.scan()
        if row is None:
            if scan.started or folder.read_launch_log(1):
                return None
            # Slurm keeps no record of a task that is cancelled alone while it waits.
            return Status(JobState.CANCELLED, "it left its array before it started")
        if scan.started:
            self._begun.add((folder.id, scan.attempt))
        # Only the last poll can tell: the folder may be newer than this one's answer.
        if row.status.state in (JobState.QUEUED, JobState.HELD) and (folder.id, scan.attempt) in had_begun:
            why = ["Slurm has requeued it, as after a node failure", row.status.reason]
            return Status(JobState.SUSPENDED, "; ".join(filter(None, why)))
        return _explain(row.status, folder)

    def cancel(self, native_ids: Sequence[str]) -> None:
        ending = self._select(
            native_ids, lambda scan: bool(scan.cancelling or scan.outcome or scan.empty or scan.waived)
        )
        act("scancel", on=ending)

    def set_held(self, native_ids: Sequence[str], held: bool) -> None:
        asking = self._select(native_ids, lambda scan: scan.held == held)
        act("scontrol", "uhold" if held else "release", on=asking)

    def _select(self, native_ids: Sequence[str], asks: Callable[[Scan], bool]) -> list[str]:
        """Pick the ids whose present owners ask for it: a controller that crashed reuses its last ids."""
        chosen = []
        for cluster, ids in _by_cluster(native_ids).items():
            try:
                with outages():
                    rows = _listed(ids, cluster)
            except Unreachable:
                raise
            except SubmitError as error:
                raise Unreachable(str(error)) from None
            folders = {one: self._folder(one, rows[one].workdir) for one in ids if one in rows}
            chosen += [str(one) for one, folder in folders.items() if folder and asks(folder.scan())]
        return chosen

    def find(self, job_id: str, *, fresh: bool = False) -> str | None:
        """Find a job by the folder that Slurm starts it in. One listing serves a whole sweep."""
        native = self._store.folder(job_id).record.options.get("native", {})
        clusters = next(
            (str(v) for k, v in native.items() if k.strip(" -") in ("M", "cluster", "clusters")), ""
        )
        if fresh or time.monotonic() - self._listing[0] > _LISTING_KEEPS_S or clusters != self._listed_on:
            listed = {one: row for each in clusters.split(",") for one, row in _squeue(cluster=each).items()}
            # A job may have been queued twice. The copy that runs comes last, and so wins.
            rows = sorted(listed.items(), key=lambda each: each[1].status.state is JobState.RUNNING)
            found = {
                folder.id: str(one)
                for one, row in rows
                if not (row.status.state and row.status.state.final)
                if (folder := self._folder(one, row.workdir))
            }
            self._listing = (time.monotonic(), found)
            self._listed_on = clusters
        return self._listing[1].get(job_id)

    def _history(self, ids: list[Id], cluster: str) -> dict[Id, Row]:
        rows: dict[Id, Row] = {}
        fields = ",".join(parse_output.SACCT_FIELDS)
        form = ["-nXP", f"--delimiter={parse_output.SEPARATOR}", f"--format={fields}"]
        try:
            for some in _chunks(_jobs(ids) if self._accounting else []):
                said = ask("sacct", *form, f"--jobs={','.join(some)}", cluster=cluster).stdout
                rows.update(parse_output.sacct_rows(said, cluster))
        except SubmitError as error:  # squeue has said that they are over; only the why is missing
            self._accounting = "storage is disabled" not in str(error)
        return rows

    def _ours(self, rows: dict[Id, Row]) -> dict[Id, Row]:
        return {one: row for one, row in rows.items() if self._folder(one, row.workdir)}

    def _folder(self, one: Id, workdir: str) -> JobFolder | None:
        """Slurm starts a job in its folder, and a task in its array's. The store may have other paths."""
        store, name = self._store, os.path.basename(workdir)
        job_id = name if one.task is None else arrays.job_id(f"{array_home(store)}/{name}", one.task)
        if not (job_id and JOB_ID.fullmatch(job_id)):
            return None
        folder = store.folder(job_id)
        return folder if workdir.startswith(f"{store.root}/") or folder.exists() else None


def _explain(status: Status, folder: JobFolder) -> Status:
    if status.state not in (JobState.FAILED, JobState.CANCELLED) or status.cause:
        return status
    log = folder.read_launch_log(1000)
    # Without cgroups, only the log tells a memory kill from any other.
    if status.exit_code in (None, -signal.SIGKILL) and (said := _OUT_OF_MEMORY.search(log)):
        return Status(JobState.FAILED, f"Slurm: {said[0]}", Cause.MEMORY, -signal.SIGKILL)
    if status.state is JobState.FAILED and not (log or folder.scan().started):
        why = f"{status.reason}, with no log. Check that the nodes see {folder.store.root}"
        return dataclasses.replace(status, reason=why)
    return status


def check(store: Store) -> None:
    commands.require("sbatch")
    if "\n" in store.root:
        raise SubmitError(f"Slurm cannot report on {store.root!r}, which holds a newline. Set NBEXEC_HOME.")
    warn_if_unshared(store.root, _only_here)


def check_gpus(asked: int, partition: str | None) -> None:
    """Slurm has refused a job. Give the numbers, if its GPUs are why."""
    said = ask(
        "sinfo", "--noheader", "--format=%G", *([f"--partition={partition}"] if partition else [])
    ).stdout
    lines = (re.sub(r"\(.*?\)", "", line) for line in said.splitlines())
    counts = [sum(map(int, re.findall(r"\bgpu(?::[^:,]+)*?:(\d+)(?=,|$)", line.strip()))) for line in lines]
    refuse_more_gpus(asked, max(counts, default=asked), partition)


def has_jobs() -> bool:
    with outages():
        return bool(ask("squeue", "--me", "--all", "--noheader", "--format=%i").stdout.strip())


def largest_array(cluster: str) -> int:
    """Return 0 where arrays are turned off."""
    with outages():
        said = ask("scontrol", "show", "config", cluster=cluster).stdout
    limits = re.findall(r"^MaxArraySize\s*=\s*(\d+)|\bmax_array_tasks=(\d+)", said, re.MULTILINE)
    return min((int(size or tasks) for size, tasks in limits), default=1001)


def _only_here() -> bool:
    try:
        hosts = ask("sinfo", "--all", "--noheader", "--format=%n").stdout.split()
    except SubmitError:
        return False
    return {host.partition(".")[0] for host in hosts} <= {"localhost", os.uname().nodename.partition(".")[0]}


def _listed(ids: list[Id], cluster: str) -> dict[Id, Row]:
    answers = (_squeue(f"--jobs={','.join(some)}", cluster=cluster) for some in _chunks(_jobs(ids)))
    return {one: row for rows in answers for one, row in rows.items()}


def _squeue(*which: str, cluster: str = "") -> dict[Id, Row]:
    """List jobs. Without `--me`, asking for two has the controller send every user's."""
    form = ",".join(f"{field}:{parse_output.SEPARATOR}" for field in parse_output.SQUEUE_FIELDS)
    everything = ["--me", "--all", "--array", "--states=all"]
    try:
        done = ask("squeue", "--noheader", *everything, f"--Format={form}", *which, cluster=cluster)
    except commands.CommandFailed as error:
        if "Invalid job id" in error.said:  # only when asked for one; of several, it leaves those out
            return {}
        raise
    rows = parse_output.squeue_rows(done.stdout, cluster)
    if not rows and any(not line.startswith("CLUSTER: ") for line in done.stdout.strip().splitlines()):
        raise SubmitError(f"squeue's answer cannot be read: {done.stdout[:200]!r}")
    return rows


def _by_cluster(native_ids: Iterable[str]) -> dict[str, list[Id]]:
    groups = defaultdict(list)
    for one in map(Id.parse, native_ids):
        groups[one.cluster].append(one)
    return groups


def _jobs(ids: list[Id]) -> list[str]:
    return list(dict.fromkeys(one.job for one in ids))


def _chunks(items: list[str]) -> list[list[str]]:
    return [items[start : start + _MOST_IDS] for start in range(0, len(items), _MOST_IDS)]
