"""A job's command line is kept in a script, so that it meets none of a submit description's macros."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nbexec.backends.base import JobSpec
from nbexec.backends.htcondor.events import HARMLESS_HOLDS
from nbexec.configuration.options import Options
from nbexec.errors import OptionError

JOB_ID = "$(nbexec_job)"
DEFAULT_MEMORY = 2 << 30  # a pool's own default is often 128 MB, which NumPy alone outgrows
_TIME_MARGIN_S = 60  # the worker keeps the limit itself; this is its room to save
_KEY = re.compile(r"\+?[A-Za-z_][A-Za-z0-9_.]*")
_OF_AN_OPTION = {
    "requestcpus": "cpus",
    "requestmemory": "mem",
    "requestgpus": "gpus",
    "accountinggroup": "account",
    "allowedexecuteduration": "time",
}
_OURS = {
    "hold": "hold",
    "initialdir": "workdir",
    "iwd": "workdir",
    "maxretries": "retries",
    "retryuntil": "retries",
    "onexitremove": "retries",
    "periodicrelease": "retries",
    "checkpointexitcode": "retries",
    "maxmaterialize": "limit",
    "maxidle": "limit",
    "transferinputfiles": "ship",
    "transferoutputfiles": "fetch",
    "transferoutputremaps": "fetch",
    **dict.fromkeys(("executable", "arguments", "args", "shell", "transferexecutable"), ""),
    **dict.fromkeys(("input", "output", "error", "log", "logxml", "outputdestination"), ""),
    **dict.fromkeys(("whentotransferoutput", "nbexecjob", "nbexecnothing", "dollar"), ""),
    **dict.fromkeys(("queue", "include", "use", "if", "elif", "else", "endif", "warning"), ""),
}
_MERGED = {"requirements", "periodicremove", "shouldtransferfiles"}  # with what nbexec needs
_RUN_ONCE = "NumJobStarts == 0"
_HARMLESS = ", ".join(map(str, HARMLESS_HOLDS))
_FAILED = f"JobStatus == 5 && !member(HoldReasonCode, {{{_HARMLESS}}})"
_LEAVE = f"(JobStatus == 1 && NumJobStarts > 0) || ({_FAILED})"


def _bare(key: str) -> str:
    return key.lower().replace("_", "")


def setting(native: Mapping[str, Any], key: str) -> str:
    return next((_spell(value) for name, value in native.items() if _bare(name) == _bare(key)), "")


def transfers_files(native: Mapping[str, Any]) -> bool:
    word = setting(native, "should_transfer_files").upper() or "NO"
    if word not in ("YES", "TRUE", "IF_NEEDED", "NO", "FALSE"):
        raise OptionError(f"Bad value for should_transfer_files: {word!r}. Write YES or NO.")
    return word not in ("NO", "FALSE")


def check(options: Options) -> None:
    transfers_files(options.native)
    literal(options.account or "")
    for key, value in options.native.items():
        literal(_spell(value))
        option = _OURS.get(_bare(key), _OF_AN_OPTION.get(_bare(key)))
        if not _KEY.fullmatch(key):
            problem = "is not a submit command. Write it like request_disk, or +Name for an attribute"
        elif _bare(key) in _OURS:
            advice = f"Use the option `{option}`" if option else "Leave it out"
            problem = f"is one that nbexec sets. {advice}"
        elif option and getattr(options, option):
            problem = f"says the same as the option `{option}`. Give one of the two"
        else:
            continue
        raise OptionError(f"The native option {key!r} {problem}. Nothing was submitted.")


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def literal(text: str) -> str:
    if "$$(" in text or re.search(r"[\r\n]", text):
        raise OptionError(f"HTCondor cannot take {text!r} as it is, for its `$$(` or its newline. Change it.")
    text = re.sub(r"\$(?=\w*\()", "$(DOLLAR)", text)
    return text + "$(nbexec_nothing)" if text.rstrip().endswith("\\") else text  # or the next line joins it


def native_lines(native: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {literal(_spell(value))}" for key, value in native.items() if _bare(key) not in _MERGED]


def text(specs: Sequence[JobSpec], files: Mapping[str, str]) -> str:
    """Describe one cluster of like jobs. `files` holds the commands that depend on the file system."""
    spec = specs[0]
    name = re.sub(r"\[\d+\]$", "", spec.name) if len(specs) > 1 else spec.name
    requirements, leave = (literal(setting(spec.native, key)) for key in ("requirements", "periodic_remove"))
    commands = {
        "executable": "/bin/bash",
        "transfer_executable": "false",
        **files,
        "batch_name": literal(" ".join(name.replace("$$(", "$$ (").splitlines())),
        "MY.NbexecJob": f'"{JOB_ID}"',
        "request_cpus": spec.cpus,
        "request_memory": f"{math.ceil((spec.mem or DEFAULT_MEMORY) / 2**20)}MB",
        "request_gpus": spec.gpus,
        "accounting_group": spec.account and literal(spec.account),
        "allowed_execute_duration": spec.time and math.ceil(spec.time) + _TIME_MARGIN_S,
        "hold": spec.hold and "true",
        # HTCondor would start an evicted job afresh, and keep a failed one on hold for ever.
        "requirements": f"({_RUN_ONCE}) && ({requirements})" if requirements else _RUN_ONCE,
        "periodic_remove": f"{_LEAVE} || ({leave})" if leave else _LEAVE,
    }
    given = set(map(_bare, spec.native)) - _MERGED
    lines = [f"{key} = {value}" for key, value in commands.items() if value and _bare(key) not in given]
    items = [spec.id for spec in specs]
    return "\n".join([*lines, *native_lines(spec.native), "queue nbexec_job from (", *items, ")", ""])
