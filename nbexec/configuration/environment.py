"""Decides which environment variables a job gets."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping

from nbexec.store import JobRecord, job_kinds, layout
from nbexec.store.layout import RANK_VARIABLE

JOB_VARIABLE = "NBEXEC_JOB_ID"
#: It goes with an environment that is handed to a launcher. If it arrives, so has the rest.
INHERITED = "NBEXEC_INHERITED"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
#: A scheduler's value for these wins over the kernel's.
OF_THE_NODE = ("TMPDIR", "TMP", "TEMP", "HOSTNAME", "HOST", "XDG_RUNTIME_DIR", "KRB5CCNAME")

# These describe the allocation that the kernel itself runs in, and would mislead a job in another.
_OF_AN_ALLOCATION = re.compile(
    r"(?!SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_\w+)$|LSB_(DEFAULT\w*|CONFDIR|SHAREDIR|JOB_REPORT_MAIL)$)"
    r"(SLURM_|SLURMD_|SRUN_|PMI|_CONDOR_(JOB|SLOT|SCRATCH|MACHINE|ANCESTOR|CHIRP|WRAPPER)|PBS_(JOB|NODE|O_|ARRAY)"
    r"|LSB_|COBALT_|FLUX_(JOB|TASK)|NBEXEC_PILOT_|(CUDA|ROCR|HIP)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$"
    r"|ZE_AFFINITY_MASK$|SGE_(TASK_|O_|HGR_|JOB_|STD|BINDING|ACCOUNT|CWD_)|PE_HOSTFILE$)"
)
# These have names that a user may choose too, so they count only beside the first.
_ONLY_BESIDE = {
    "SGE_JOB_SPOOL_DIR": re.compile(
        r"(JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)|QUEUE|PE|REQUEST|RESTARTED)$"
    ),
    RANK_VARIABLE: re.compile(
        r"((LOCAL_|NODE_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|NBEXEC_(RANK|SECOND_PORT))$"
        r"|TORCHELASTIC_|OMPI_(?!ALLOW|MCA_(btl|pml|mtl))"
    ),
}
_OF_A_RANK = re.compile(
    r"((LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT))$|NBEXEC_|TORCHELASTIC_|OMPI_|KMP_"
)
_OF_THE_KERNEL = ("JPY_", JOB_VARIABLE, "NBEXEC_OBSERVED")
# These differ from one login or Jupyter server to the next, as the seed of hashes does even if it is not set.
_OF_A_LOGIN = re.compile(
    r"(PYTHONHASHSEED|SSH|XDG_SESSION|TERM|ITERM|TMUX|DBUS|VSCODE|JUPYTERHUB|JUPYTER_SERVER|KERNEL|NBEXEC)(_|$)"
    r"|(_|SHLVL|PWD|OLDPWD|DISPLAY|WINDOWID|STY|COLUMNS|LINES|INVOCATION_ID|JOURNAL_STREAM|SECURITYSESSIONID)$"
)
# Python, the C library, NumPy's compiled code and Apptainer read these.
_OF_THE_RUNTIME = re.compile(
    r"PYTHON|LC_|LD_|DYLD_|N(UM)?PY_|(OMP|OPENBLAS|MKL|SQLITE|SSL|OPENSSL)_|(TZ|TZDIR|LANG)$"
    r"|APPTAINER|SINGULARITY"
)


def travelling(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a job gets. One that is submitted from a rank is not that rank."""
    kept = {k: v for k, v in environ.items() if not k.startswith(_OF_THE_KERNEL)}
    return _without(kept, RANK_VARIABLE)


def _without(environ: dict[str, str], marker: str) -> dict[str, str]:
    if marker not in environ:
        return environ
    return {k: v for k, v in environ.items() if not _ONLY_BESIDE[marker].match(k)}


def of_the_user(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that come back from a job."""
    return {k: v for k, v in outside_allocation(travelling(environ)).items() if not _OF_A_RANK.match(k)}


def at_import() -> dict[str, str]:
    from nbexec import _ENVIRON_AT_IMPORT

    return _ENVIRON_AT_IMPORT


def changed_since_import() -> dict[str, str]:
    """Return the variables that travel to another machine."""
    before = at_import()
    return {k: v for k, v in travelling(os.environ).items() if before.get(k) != v}


def outside_allocation(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        k: v
        for k, v in _without(dict(environ), "SGE_JOB_SPOOL_DIR").items()
        if not _OF_AN_ALLOCATION.match(k)
    }


def threads_of(record: JobRecord) -> int | None:
    """Return how many BLAS and OpenMP threads the job gets. None leaves the choice to the libraries.

    A lone cell computes as it would in place. Functions, sweeps and ranks come in numbers, and would fight.
    """
    one_of_many = job_kinds.of(record).comes_in_numbers or record.group or layout.of(record.options)
    return record.options.get("cpus") or (1 if one_of_many else None)


def thread_variables(record: JobRecord, kernel: Mapping[str, str]) -> dict[str, str]:
    threads = threads_of(record)
    if threads is None or (not record.options.get("cpus") and "OMP_NUM_THREADS" in kernel):
        return {}
    return dict.fromkeys(THREAD_VARIABLES, str(threads))


def is_of_the_node(name: str) -> bool:
    """Tell whether a scheduler gives a job its own value for this variable."""
    return name in OF_THE_NODE or bool(_OF_AN_ALLOCATION.match(name))


def on_node(kernel: Mapping[str, str], node: Mapping[str, str]) -> dict[str, str]:
    """Return the kernel's variables as they should be in an allocation whose own are `node`."""
    its_own = {k: v for k, v in node.items() if is_of_the_node(k)}
    return {**outside_allocation(kernel), **its_own}


def for_template(kernel: Mapping[str, str]) -> dict[str, str]:
    # Threads that spin while they wait make overlapping jobs many times slower.
    return {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "16", **kernel, "PYTHONUNBUFFERED": "1"}


def replace(wanted: Mapping[str, str]) -> None:
    changed = {key: value for key, value in wanted.items() if os.environ.get(key) != value}
    update(dict.fromkeys(os.environ.keys() - wanted.keys()) | changed)


@contextlib.contextmanager
def having(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables for a block. None unsets one, and one that the block itself changes stays so."""
    before = {name: os.environ.get(name) for name in variables}
    update(variables)
    try:
        yield
    finally:
        update({name: old for name, old in before.items() if os.environ.get(name) == variables[name]})


def update(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables:
        time.tzset()


def named_in(source: str) -> set[str]:
    """Return the variables that code with this text may read."""
    reads = "environ" in source or "getenv" in source
    return set(re.findall(r"""["']([A-Za-z]\w*)["']""", source)) if reads else set()


def may_matter(name: str, *, is_unseen: bool) -> bool:
    """Tell whether a variable may change what a job computes, though its Python code was not seen to read it.

    With `is_unseen`, the job has run a program or a library that may have read any variable.
    """
    if _OF_A_LOGIN.match(name) or is_of_the_node(name):
        return False
    return is_unseen or bool(_OF_THE_RUNTIME.match(name))
