"""Each subcommand is a function of the same name, which returns the exit code."""

from __future__ import annotations

import gc as collector
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import TextIO

from nbexec.cli import details, listing
from nbexec.client import control, history, lookup, questions, rank_logs, search, waiting
from nbexec.client.group import JobGroup, jobs_of
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, open_job, parse_states, set_pinned
from nbexec.client.lookup import as_seen
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.errors import NbexecError, OptionError, UnknownJob
from nbexec.states import JobState
from nbexec.store import JobFolder, cleanup, current_store, job_kinds
from nbexec.store import logs as log_files
from nbexec.system.units import first_few, format_duration, format_size, shorten

_ASK_BACKENDS_S = 5.0
_PIECE = 1 << 20
_MOST_OBJECTIONS = 10
_LONGEST_REASON = 500  # `show` has all of it


def _jobs(args: Namespace) -> list[Job]:
    watcher.notifier.watch(current_store())  # a job's node may have had no way to tell of its end
    return list(jobs_of(lookup.find(args.job)))


def _catch_up(jobs: Sequence[Job]) -> None:
    """Ask the backends once, so that a job that died unseen is not shown as running."""
    if unfinished := [handle_of(job) for job in jobs if not job.done()]:
        watcher.settle(_ASK_BACKENDS_S)
        watcher.refresh(unfinished)
        waiting.block([job for job in unfinished if job.driven], 2.0, lambda job: not job.worker_is_dead())


def ls(args: Namespace) -> int:
    watcher.notifier.watch(current_store())
    try:
        wanted = parse_states(word for given in args.state or JobState for word in given.split(","))
    except ValueError as error:
        raise OptionError(str(error)) from None
    collector.disable()  # nothing here is garbage, and looking for some takes a third of the time
    problems: list[str] = []
    store = current_store()
    since = 0.0 if args.since is None else time.time() - args.since

    def is_wanted(name: str, sweep: str | None, created: float, state: str) -> bool:
        return state in wanted and created >= since and history.is_named(args.name, name, sweep)

    if args.json:
        _catch_up(jobs := lookup.everything(problems))
        records = ((handle_of(job).record, as_seen(job)) for job in jobs)
        facts = (
            seen.as_dict()
            for record, seen in records
            if is_wanted(record.name, (record.group or {}).get("name"), record.created, seen.state)
        )
        print("[" + ",\n ".join(map(json.dumps, facts)) + "]")
    else:
        rows = listing.rows(store, problems, _catch_up)
        rows = rows if args.items else listing.without_replaced(rows)
        shown = [row for row in rows if is_wanted(row.name, row.sweep_name, row.created, row.state)]
        if shown:
            print(listing.table(shown if args.items else listing.folded(shown)))
        else:
            print(f"No {'such ' if rows else ''}jobs in {store.root}.{search.where_else(store)}")
    for problem in problems:
        print(f"nbexec: {problem}", file=sys.stderr)
    return 0


def show(args: Namespace) -> int:
    found = lookup.find(args.job)
    if isinstance(found, JobGroup):
        _catch_up(found)
        if args.json:
            print(json.dumps([job.as_dict() for job in found], indent=2))
        else:
            print(listing.table([listing.row_of(handle_of(job).folder) for job in found]))
            print(details.code(found[0].source), end="")
        return 0
    _catch_up([found])
    facts = as_seen(found).as_dict()
    print(json.dumps(facts, indent=2) if args.json else details.text(facts))
    outcome = handle_of(found).outcome
    if not args.json and outcome and outcome.error and outcome.error["traceback"]:
        print("\n" + outcome.error["traceback"].rstrip())
    return 0


def which(args: Namespace) -> int:
    store, path = current_store(), os.path.abspath(os.path.expanduser(args.file))
    path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    if not (writes := history.writes_to(store, path)):
        if not os.path.lexists(path):
            raise UnknownJob(f"There is no file {args.file}, and no job in {store.root} wrote one.")
        hint = " It is a folder: name a file in it." if os.path.isdir(path) else search.where_else(store)
        raise NbexecError(f"No job in {store.root} is known to have written {args.file}.{hint}")
    last = writes[0]
    facts, is_intact = open_job(last.folder).as_dict(), last.is_intact(path)
    if args.json:
        print(
            json.dumps(
                {"file": path, "changed": not is_intact, "certain": last.is_sure, "job": facts}, indent=2
            )
        )
    else:
        print(details.of_write(args.file, path, writes, facts))
    return 0


def logs(args: Namespace) -> int:
    jobs = _jobs(args)
    for job in jobs:
        if len(jobs) > 1:
            print(f"==> {listing.plain(job.name)} <==", flush=True)
        copied: dict[str, int] = {}
        handle, first = handle_of(job), job.attempts or 1
        while True:
            last_look = job.done() or not args.follow
            _copy(handle.folder.launch_log, sys.stderr, copied)
            for attempt in range(first, (job.attempts or 1) + 1):
                _copy(handle.folder.log_path("stdout", attempt), sys.stdout, copied)
                _copy(handle.folder.log_path("stderr", attempt), sys.stderr, copied)
            if last_look:
                break
            job.wait(timeout=0.1)
        if others := rank_logs.of_others(handle.folder):
            print(others, flush=True)
        if handle.outcome and handle.outcome.error:
            print(handle.outcome.error["traceback"], end="", file=sys.stderr, flush=True)
    return 0


def _copy(path: str, stream: TextIO, copied: dict[str, int]) -> None:
    end = log_files.size(path)
    while (at := copied.get(path, 0)) < end:
        first, piece = log_files.read(path, at, at + _PIECE)
        stream.buffer.write(log_files.mark(first - at) * (first > at) + piece)
        copied[path] = first + len(piece)
        if copied[path] == at:
            break
    stream.buffer.flush()


def wait(args: Namespace) -> int:
    jobs = _jobs(args)
    waiting.block([*map(handle_of, jobs)], args.timeout)
    for folder in (handle_of(job).folder for job in jobs if handle_of(job).record.replica.host):
        for remark in folder.remarks():  # with no kernel, nothing else shows them
            print(f"nbexec: {listing.plain(remark)}", file=sys.stderr)
    _report(jobs)
    return 0 if all(job.state is JobState.DONE for job in jobs) else 1


def cancel(args: Namespace) -> int:
    jobs = _jobs(args)
    if len(jobs) == 1 and not job_kinds.of(handle_of(jobs[0]).record).keeps_variables:
        as_seen(jobs[0]).cancel()
    else:
        control.cancel([*map(handle_of, jobs)], force=args.force)
    if not any(job.cancelled() for job in jobs):
        raise NbexecError(f"{args.job!r} had already ended ({jobs[0].state}); there is nothing to cancel.")
    _report(jobs)
    return 0


def stop(args: Namespace) -> int:
    jobs = _jobs(args)
    _catch_up(jobs)
    if all(job.done() for job in jobs):
        raise NbexecError(f"{args.job!r} had already ended ({jobs[0].state}); there is nothing to stop.")
    control.stop([*map(handle_of, jobs)])
    _report(jobs)
    return 0


def stack(args: Namespace) -> int:
    jobs = _jobs(args)
    _catch_up(jobs)
    print(questions.stacks([*map(handle_of, jobs)]))
    return 0


def fetch(args: Namespace) -> int:
    for job in _jobs(args):
        for path in job.fetch(*args.patterns):
            print(listing.plain(str(path)))
    return 0


def hold(args: Namespace) -> int:
    jobs = _jobs(args)
    for job in [job for job in jobs if not job.attempts and not job.done()] or jobs[:1]:
        job.hold()
    _report(jobs)
    return 0


def release(args: Namespace) -> int:
    jobs = _jobs(args)
    _catch_up(jobs)
    if not any(job.state is JobState.HELD for job in jobs):
        raise NbexecError(f"{args.job!r} is {jobs[0].state}, not held; there is nothing to release.")
    control.release(map(handle_of, jobs))
    _catch_up(jobs)
    _report(jobs)
    return 0


def _report(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if len(jobs) == 1 or job.state is JobState.FAILED:
            reason = job.reason and f": {shorten(job.reason, _LONGEST_REASON)}"
            print(listing.plain(f"{job.name} ({job.id}): {job.state}{reason}"))
    if len(jobs) > 1:
        print(", ".join(f"{n} {state}" for state in JobState if (n := sum(j.state is state for j in jobs))))


def _named_jobs(args: Namespace) -> list[Job]:
    return list(dict.fromkeys(job for word in args.jobs for job in jobs_of(lookup.find(word))))


def _titles(jobs: Sequence[Job]) -> str:
    return listing.plain(first_few([f"{job.name} ({job.id})" for job in jobs]))


def pin(args: Namespace) -> int:
    jobs = _named_jobs(args)
    set_pinned([handle_of(job).folder for job in jobs], True)
    print(f"Pinned {_titles(jobs)}.")
    return 0


def unpin(args: Namespace) -> int:
    jobs = _named_jobs(args)
    set_pinned([handle_of(job).folder for job in jobs], False)
    print(f"Unpinned {_titles(jobs)}.")
    return 0


def rm(args: Namespace) -> int:
    store, jobs = current_store(), _named_jobs(args)
    _catch_up(jobs)
    if unfinished := [job for job in jobs if not job.done()]:
        raise NbexecError(
            f"Cannot remove what has not ended: {_titles(unfinished)}. Nothing was removed. "
            f"End it first, with `nbexec cancel`."
        )
    folders = [handle_of(job).folder for job in jobs]
    if sweeps := {folder.record.group["id"] for folder in folders if folder.record.group}:
        items = (each for each in store.folders() if each.record.group and each.record.group["id"] in sweeps)
        ids = {job.id for job in jobs}
        folders += [each for each in items if each.id not in ids and _last_in_place(each).id in ids]
    if not args.force and (found := list(cleanup.objections(store, folders))):
        said = [listing.plain(f"Cannot remove {f.record.name} ({f.id}): {why}.") for f, why in found]
        if rest := said[_MOST_OBJECTIONS:]:
            said[_MOST_OBJECTIONS:] = [f"Nor can {len(rest)} more be removed."]
        raise NbexecError("\n".join([*said, "Nothing was removed. Add --force to remove it all the same."]))
    report = cleanup.remove(store, folders)
    print(f"Removed {report.jobs} job(s) and freed {format_size(report.freed_bytes)}: {_titles(jobs)}.")
    return 0


def _last_in_place(folder: JobFolder) -> JobFolder:
    """Return the job that has an item's place in its sweep now, after any retries."""
    while newer := folder.replacement():
        folder = newer
    return folder


def gc(args: Namespace) -> int:
    age = config.settings().keep_for if args.older_than is None else args.older_than
    report = cleanup.collect(current_store(), age, uncollected_too=args.uncollected)
    print(f"Removed {report.jobs} job(s) and freed {format_size(report.freed_bytes)}.")
    if names := [*map(repr, dict.fromkeys(report.resumable))]:
        print(f"A notebook could still have resumed {first_few(names)}. `nbexec pin JOB` keeps such a job.")
    for job_id in report.only_copies:
        advice = "Run this again to remove it" if args.uncollected else "--uncollected gives it up"
        print(
            f"Kept job {job_id}, which has the only copy of some files. Get them with `nbexec fetch`. "
            f"{advice}."
        )
    for job_id in report.damaged:
        print(f"Kept job {job_id}, whose record is damaged. --uncollected removes it.")
    kept = {
        "unfinished": report.unfinished,
        f"uncollected ({format_size(report.uncollected_bytes)}; see --uncollected)": report.uncollected,
        "pinned": report.pinned,
        "needed by other jobs": report.needed,
        f"used in the last {format_duration(age)} (see --older-than)": report.recent,
        "that this nbexec cannot read, and every blob for their sake": report.unreadable,
    }
    if any(kept.values()):
        print("Kept " + ", ".join(f"{count} {why}" for why, count in kept.items() if count) + ".")
    return 0
