"""Asks Grid Engine about jobs. A native id is `29`, or `29.3` for a task of an array."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from nbexec.backends import arrays, commands
from nbexec.backends.base import Status
from nbexec.configuration import environment
from nbexec.states import Cause, JobState
from nbexec.store.records import JOB_ID

_DOWN = re.compile(r"unable to (contact|send message to) qmaster")
_UNANSWERED = re.compile(r"failed receiving gdi request")
_OVER = re.compile(r"does not exist|already in deletion")
_MOST_EXPLAINED = 10  # each costs a call, and the next poll goes on


class Row(NamedTuple):
    state: str
    owner: str | None


def ask(*argv: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    with commands.outages(_DOWN, _UNANSWERED):
        done = commands.run(argv, env=environment.outside_allocation(os.environ), cwd="/", check=check)
        if _DOWN.search(done.stderr):
            raise commands.CommandFailed(argv[0], done.stderr.strip())
    return done


def act(program: str, native_ids: Sequence[str]) -> None:
    """That a job is over already is no error."""
    done = ask(program, *native_ids, check=False)
    lines = (done.stdout + done.stderr).splitlines()
    if done.returncode and not any(map(_OVER.search, lines)):
        raise commands.CommandFailed(program, "\n".join(lines))


def job_name(name: str, folder: str) -> str:
    """A listing shows no more of a job than its name, so that ends with its folder's."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", re.sub(r"\[\d+\]$", "", name))[:40]
    return f"{'' if plain[:1].isalpha() else '_'}{plain}.{os.path.basename(folder)}"


def _owner(name: str, task: str, array_home: str) -> str | None:
    folder = name.rpartition(".")[2]
    found = arrays.job_id(f"{array_home}/{folder}", int(task)) if task.isdecimal() else folder
    return found if JOB_ID.fullmatch(found or "") else "another job"


def listing(array_home: str, *more: str) -> dict[str, Row]:
    rows = {}
    for job in ElementTree.fromstring(ask("qstat", "-xml", "-g", "d", *more).stdout).iter("job_list"):
        number, task, name, state = (
            job.findtext(tag, "") for tag in ("JB_job_number", "tasks", "JB_name", "state")
        )
        rows[f"{number}.{task}" if task else number] = Row(state, _owner(name, task, array_home))
    return rows


def poll(native_ids: Collection[str], array_home: str) -> dict[str, Status]:
    rows = listing(array_home)
    listed = {each: rows[each] for each in native_ids if each in rows}
    is_running = any("r" in row.state for row in listed.values())
    unheard = listing(array_home, "-f", "-qs", "u", "-s", "r") if is_running else {}
    waiting = dict.fromkeys(each.partition(".")[0] for each, row in listed.items() if "q" in row.state)
    reasons = _reasons(list(waiting)) if waiting else {}
    # A job that waits for another has an `h` too, and its wait may have ended since the listing.
    unexplained = (each for each, row in listed.items() if "h" in row.state)
    is_unclear = any(
        "dependency" not in reasons.get(each.partition(".")[0], ("",))[0] for each in unexplained
    )
    held = {each for who in ("hu", "ho", "hs") * is_unclear for each in listing(array_home, "-s", who)}
    statuses = {}
    for native_id, (letters, owner) in listed.items():
        why, is_stuck = reasons.get(native_id.partition(".")[0], ("", False))
        if native_id in unheard:
            state, why = JobState.SUSPENDED, "Grid Engine has not heard from its node"
        elif "q" in letters:
            state = JobState.HELD if native_id in held else JobState.QUEUED
        else:
            state, why = (
                (JobState.SUSPENDED, "Grid Engine suspended it")
                if {*letters} & {*"sST"}
                else (JobState.RUNNING, "")
            )
        statuses[native_id] = Status(state, why, stuck=is_stuck and state is JobState.QUEUED, owner=owner)
    gone = [each for each in native_ids if each not in rows]
    for job in dict.fromkeys(each.partition(".")[0] for each in gone):
        statuses |= {each: status for each, status in _history(job, array_home).items() if each in gone}
    return statuses


def _reasons(jobs: list[str]) -> dict[str, tuple[str, bool]]:
    """Say why each waits, and whether it will for ever."""
    reasons = {}
    for position, text in enumerate(
        ask("qstat", "-j", ",".join(jobs), check=False).stdout.split("\njob_number:")[1:]
    ):
        job = text.split()[0]
        said = re.search(r"^error reason +\d+: +(.*)", text, re.MULTILINE)
        is_stuck = bool(said)
        said = said or re.search(r"^scheduling info: +(.*)", text, re.MULTILINE | re.DOTALL)
        why = " ".join(said[1].strip("=\n").split())[:300] if said and "turned off" not in said[1] else ""
        if re.search(r"^jid_predecessor_list:", text, re.MULTILINE):
            why = "it has a dependency"
        elif not is_stuck and position < _MOST_EXPLAINED and "mem_free" not in text:  # that it cannot verify
            verdict = ask("qalter", "-w", "v", job, check=False)
            lines = (verdict.stdout + verdict.stderr).splitlines()
            if is_stuck := any("no suitable queues" in line for line in lines):
                why = lines[0].removeprefix(f"Job {job} ")
        reasons[job] = (why and f"Grid Engine: {why}", is_stuck)
    return reasons


def _history(job: str, array_home: str) -> dict[str, Status]:
    """A job that was deleted while it waited has none."""
    statuses = {}
    for text in re.split(r"^=+$", ask("qacct", "-j", job, check=False).stdout, flags=re.MULTILINE)[1:]:
        record = {key: value.strip() for key, value in re.findall(r"^(\w+) +(.*)", text, re.MULTILINE)}
        task, failed, code = record["taskid"], record["failed"], int(record["exit_status"].split()[0])
        if code == 99:
            continue  # it ran again
        cause = Cause.TIMEOUT if failed.startswith("37") else None
        state = JobState.FAILED if code or failed != "0" else JobState.DONE
        why = "" if failed == "0" else f"Grid Engine: {failed.partition(':')[2].strip()}"
        owner, code = _owner(record["jobname"], task, array_home), 128 - code if 128 < code < 160 else code
        statuses[f"{job}.{task}" if task.isdecimal() else job] = Status(state, why, cause, code, owner=owner)
    return statuses
