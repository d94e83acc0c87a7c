"""Options go on sbatch's command line, where they need no quoting and SBATCH_* cannot outrank them."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbexec.backends import commands
from nbexec.backends.base import JobSpec, warn_of_tasks
from nbexec.backends.slurm.parse_output import Id
from nbexec.configuration import gres
from nbexec.configuration.options import Options
from nbexec.errors import OptionError
from nbexec.store import layout

_LOGS = "nbexec keeps a job's output itself: see `job.stdout`"
_OURS = {
    "job-name": "use `name`",
    "chdir": "use `workdir`",
    "hold": "use `hold`",
    "array": "use `--each` or `sweep`",
    **dict.fromkeys(["requeue", "no-requeue"], "use `retries`"),
    **dict.fromkeys(["export", "export-file", "get-user-env"], "use `env` and `setup`"),
    **dict.fromkeys(["output", "error", "input", "open-mode"], _LOGS),
    **dict.fromkeys(["uid", "gid"], "a job must run as the owner of its store"),
    **dict.fromkeys(
        ["wrap", "wait", "parsable", "quiet", "test-only", "kill-on-invalid-dep", "help", "usage", "version"],
        "nbexec could not follow the job",
    ),
}
SAME_AS = {
    "cpus-per-task": "cpus",
    "partition": "queue",
    "account": "account",
    "time": "time",
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu"], "mem"),
    **dict.fromkeys(["gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"], "gpus"),
}
_SHORT_FORMS = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error
    F:nodefile G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters m:distribution
    N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time
    V:version v:verbose W:wait w:nodelist x:exclude cluster:clusters tasks-per-node:ntasks-per-node
"""
LETTERS = dict(pair.split(":") for pair in _SHORT_FORMS.split())
TASKS = ("ntasks", "ntasks-per-node", "ntasks-per-socket", "ntasks-per-gpu", "nodes")
_GUARDED = (*_OURS, *SAME_AS, *TASKS, "clusters", "dependency", "gres")
_LONGEST_DEPENDENCY = 500


def native_options(asked: Options | JobSpec) -> dict[str, Any]:
    """Return `native` under sbatch's long names, and refuse whatever would undo an option of ours."""
    native: dict[str, Any] = {}
    for spelling, value in asked.native.items():
        key = spelling.strip().lstrip("-").replace("_", "-")
        key = LETTERS.get(key, key)
        if problem := _problem(key, value, asked) or ("it is given twice" if key in native else ""):
            raise OptionError(f"Slurm's option {spelling!r} cannot go through `native`: {problem}.")
        if value is not False:
            native[key] = value
    return native


def check(options: Options) -> None:
    several = (
        f"{key}={value}"
        for key, value in native_options(options).items()
        if key in TASKS and str(value) != "1"
    )
    warn_of_tasks(options, next(several, ""))


def _layout(asked: Options | JobSpec) -> layout.Layout | None:
    return asked.layout if isinstance(asked, JobSpec) else layout.of(vars(asked))


def _problem(key: str, value: Any, asked: Options | JobSpec) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]+", key):
        return "write it as NAME=VALUE, such as qos=high"
    if key in _OURS:
        return _OURS[key]
    if key not in _GUARDED and (longer := [name for name in _GUARDED if name.startswith(key)]):
        return f"sbatch may take it for {longer[0]!r}. Write the name in full"
    same, spread = "gpus" if _names_gpus(key, value) else SAME_AS.get(key), _layout(asked)
    if (
        key == "gpus"
        and spread
        and (odd := [e for e in gres.split(key, value)[0] if e.number % spread.nodes])
    ):
        return f"{odd[0].number} GPUs do not divide evenly among {spread.nodes} nodes"
    if asked.gpus and gres.on_each_node({key: value}, spread.nodes if spread else None) == asked.gpus:
        return ""  # `gpus` was counted from it, or agrees
    if same and getattr(asked, same):
        return f"`{same}` is set too. Give only one of them"
    if key in (*TASKS, "gpus-per-task", "distribution") and spread:
        return "`ranks` and `nodes` decide that"
    if key == "dependency" and "?" in str(value) and asked.after:
        return "Slurm cannot join a list with `?` to the jobs that this one waits for"
    if value is True and f"--{key}=" in _sbatch_help():  # it would swallow the next option
        return f"it needs a value. Write {key}=VALUE"
    return ""


def _names_gpus(key: str, value: Any) -> bool:
    return key in ("gpus", "gpus-per-node") or (key == "gres" and bool(gres.split(key, value)[0]))


@functools.cache
def _sbatch_help() -> str:
    return commands.run(["sbatch", "--help"], check=False).stdout


def spell(options: Mapping[str, Any]) -> list[str]:
    return [
        f"--{key}" if value is True else f"--{key}={value}"
        for key, value in options.items()
        if value is not None and value is not False
    ]


def resources(spec: JobSpec, dependencies: Sequence[str]) -> dict[str, Any]:
    native = native_options(spec)
    if spec.layout and "gpus" in native:  # Slurm would be free to spread them unevenly
        total = gres.split("gpus", native.pop("gpus"))[0]
        shares = (each._replace(number=each.number // spec.layout.nodes) for each in total)
        native["gpus-per-node"] = ",".join(map(str, shares))
    gpus = spec.gpus and not any(_names_gpus(*each) for each in native.items())
    generic = [gpus and f"gpu:{spec.gpus}", native.pop("gres", None)]
    waits = [*dependencies, native.pop("dependency", None)]
    return {
        **(tasks(spec.layout) if spec.layout else {}),
        "cpus-per-task": spec.cpus,
        "mem": spec.mem and f"{megabytes(spec.mem)}M",
        "gres": ",".join(map(str, filter(None, generic))) or None,
        **minutes(spec.time),
        "partition": spec.queue,
        "account": spec.account,
        "hold": spec.hold,
        "requeue" if spec.retries else "no-requeue": True,
        "dependency": ",".join(map(str, filter(None, waits))) or None,
        "kill-on-invalid-dep": "yes" if dependencies else None,
        **native,
    }


def tasks(spread: layout.Layout) -> dict[str, int]:
    return {"nodes": spread.nodes, "ntasks": spread.ranks, "ntasks-per-node": spread.per_node}


def megabytes(size: int) -> int:
    return math.ceil(size / 2**20)


def minutes(limit: float | None) -> dict[str, int]:
    """Ask for a minute more, as room to save. With `time-min`, Slurm drops that where it does not fit.

    Slurm does not drop it for the limit of a QOS or an account. Such limits are round figures, so a round
    figure is asked for as it is, and that job is interrupted early.
    """
    if not limit:
        return {}
    whole = math.ceil(limit / 60)
    is_round = whole % 5 == 0
    return {"time": whole} if is_round or whole * 60 - limit >= 30 else {"time": whole + 1, "time-min": whole}


def dependencies(after: Sequence[str], may_fail: Collection[str] = ()) -> list[str]:
    """Spell them for sbatch. A long list names whole arrays, however they end: the worker checks each job."""
    ids = [Id.parse(native_id) for native_id in after]
    sizes = Counter(one.job for one in ids) if len(ids) > _LONGEST_DEPENDENCY else {}
    whole = [job for job, size in sizes.items() if size > 1]
    lists = {"afterok": [], "afterany": whole}
    for native_id, one in zip(after, ids, strict=True):
        if sizes.get(one.job, 1) == 1:
            lists["afterany" if native_id in may_fail else "afterok"].append(one.local)
    return [":".join([kind, *names]) for kind, names in lists.items() if names]


def literal(path: str) -> str:
    """Escape a path for --output, where % starts a pattern unless there is a backslash anywhere."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
