from __future__ import annotations

import json
import os
import pwd
import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbexec.backends import commands
from nbexec.backends.htcondor import description
from nbexec.errors import OptionError, SubmitError
from nbexec.system import processes

Ad = dict[str, Any]
_ATTRIBUTES = (
    "ClusterId,ProcId,NbexecJob,JobStatus,NumJobStarts,HoldReasonCode,HoldReason,RemoveReason,ExitCode,"
    "ExitBySignal,ExitSignal,LastRejMatchReason,RequestCpus,RequestMemory,RequestGPUs,FileSystemDomain,"
    "ShouldTransferFiles,LastHoldReasonCode,LastHoldReason"
)
_MANY_CLUSTERS = 200
_MACHINES_KEPT_S = 300.0
_NOTHING_TO_DO = re.compile(
    r"not found|not held|already|marked for removal|released|held$|Couldn't find/", re.IGNORECASE
)


def run(*argv: str, stdin: str = "", check: bool = True) -> Any:
    return commands.run(argv, stdin=stdin, cwd="/", check=check)


def _ads(program: str, *args: str) -> dict[str, Ad]:
    said = run(program, *args, "-json", "-attributes", _ATTRIBUTES).stdout
    ads = json.loads(said) if said.strip() else []  # no match prints nothing, not []
    return {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in ads}


def queued(native_ids: Collection[str]) -> dict[str, Ad]:
    clusters = sorted({native_id.partition(".")[0] for native_id in native_ids})
    if len(clusters) > _MANY_CLUSTERS:
        return _ads("condor_q", "-constraint", "NbexecJob =!= undefined")
    return _ads("condor_q", *clusters)


def queued_as(job_id: str) -> list[str]:
    return list(_ads("condor_q", "-constraint", f'NbexecJob =?= "{job_id}" && JobStatus != 3'))


def finished(native_ids: Collection[str]) -> dict[str, Ad]:
    listed = ",".join(native_ids)
    among = f'stringListMember(strcat(ClusterId, ".", ProcId), "{listed}")'
    return _ads("condor_history", "-constraint", among, "-limit", str(len(native_ids)))


def act(program: str, *args: str) -> None:
    """Run a command on jobs. It is no error if one has moved on meanwhile."""
    done = run(program, *args, check=False)
    said = [line for line in done.stderr.splitlines() if line.strip() and not _NOTHING_TO_DO.search(line)]
    if done.returncode and said:
        raise commands.CommandFailed(program, " ".join(said))


def _dry_run(lines: Sequence[str]) -> Any:
    text = "\n".join(["executable = /bin/bash", "transfer_executable = false", *lines, "queue", ""])
    return run("condor_submit", "-dry-run", "-", "-", stdin=text)


def refuse_unknown(native: Mapping[str, Any]) -> None:
    """Refuse the commands that `condor_submit` does not know, of which it would only warn."""
    transfer = ["should_transfer_files = YES"] if description.transfers_files(native) else []
    said = _dry_run([*transfer, *description.native_lines(native)]).stderr
    if unused := dict.fromkeys(line for line in said.splitlines() if "was unused" in line):
        raise OptionError(
            f"condor_submit says: {' '.join(unused)} Nothing was submitted. "
            "An attribute of your own needs a plus, as in +Name."
        )


def other_owner() -> pwd.struct_passwd | None:
    """HTCondor takes no jobs from root, so root's `condor_submit` may be a wrapper that changes user."""
    if os.geteuid():
        return None
    found = re.search(r'AcctGroupUser ?= ?"(.+)"', _dry_run(["accounting_group = any"]).stdout)
    try:
        owner = pwd.getpwnam(found[1] if found else "root")
    except KeyError:
        return None
    return owner if owner.pw_uid else None


def only_here() -> bool:
    try:
        names = run("condor_status", "-af", "Machine").stdout.split()
    except SubmitError:
        return False
    return {name.partition(".")[0] for name in names} == {processes.HOST.partition(".")[0]}


class Machines:
    """Tells a job that waits for its turn from one that no machine can take. HTCondor calls both idle."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, list[list[str]]]] = {}

    def _slots(self, requirements: str) -> list[list[str]]:
        when, slots = self._known.get(requirements, (-_MACHINES_KEPT_S, []))
        if time.monotonic() - when >= _MACHINES_KEPT_S:
            columns = ["TotalSlotCpus", "TotalSlotMemory", "TotalSlotGPUs", "FileSystemDomain"]
            # With no job at hand, a machine can be asked only about itself.
            of_the_job = not requirements or re.search(r"\b(MY\.|Request)", requirements, re.IGNORECASE)
            fits = "true" if of_the_job else re.sub(r"(?i)\bTARGET\.", "", requirements)
            whole = ["-constraint", "DynamicSlot =!= true"]
            try:
                said = run("condor_status", *whole, "-af:t", *columns, f"({fits}) =?= true").stdout
            except SubmitError:
                said = ""
            slots = [row for line in set(said.splitlines()) if len(row := line.split("\t")) == 5]
            self._known[requirements] = time.monotonic(), slots
        return slots

    def obstacle(self, ad: Ad, requirements: str) -> str:
        """Say why no machine can take this job, if that is so."""
        if not (slots := self._slots(requirements)):
            return ""
        if not (slots := [slot for slot in slots if slot[4] == "true"]):
            return f"no machine in the pool meets the requirements {requirements}"
        if ad.get("ShouldTransferFiles") == "NO":
            domain = str(ad.get("FileSystemDomain")).lower()
            if not (slots := [slot for slot in slots if slot[3].lower() == domain]):
                return "no machine shares this one's file system. Set should_transfer_files=YES in `native`"
        wants = (("RequestCpus", "CPUs"), ("RequestMemory", "MB of memory"), ("RequestGPUs", "GPUs"))
        for column, (attribute, unit) in enumerate(wants):
            if isinstance(wanted := ad.get(attribute), int | float):
                most = max(_number(slot[column]) for slot in slots)
                if not (slots := [slot for slot in slots if _number(slot[column]) >= wanted]):
                    return f"it asks for {wanted} {unit}, and no suitable machine has more than {most:g}"
        return ""


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0.0
