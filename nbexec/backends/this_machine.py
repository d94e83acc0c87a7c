"""Warns where this machine falls short: of what a job asks for, or of a disk that other nodes see."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from nbexec.configuration.environment import JOB_VARIABLE
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, StoreError, warn
from nbexec.store import layout, open_store, steps
from nbexec.system.units import format_size

_LOCAL_DISKS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "xfs", "zfs"}
_MEMORY_DISKS = {"ramfs", "tmpfs"}
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm", "/private/tmp", "/private/var/folders")
_NFS_EXPORTS = "/var/lib/nfs/etab"
_checked_stores: set[str] = set()


def check(options: Options, cpus: int) -> None:
    spread = layout.of(vars(options)) or layout.Layout(1, 1)
    if spread.mpi and not (options.setup or options.python or "PATH" in options.env):
        from nbexec.ranks.launching import find_mpiexec

        if not find_mpiexec():
            raise OptionError(
                "--mpi needs `mpiexec`, and there is none on the PATH. Nothing was submitted. "
                "Install MPI, as with `pip install mpich`, or load it with `setup`."
            )
    over = [f"{spread.nodes} nodes (it is one)"] if spread.nodes > 1 else []
    if (wanted := spread.ranks * (options.cpus or 1)) > cpus:
        over.append(f"{wanted} CPUs (it has {cpus})")
    if options.mem:
        import psutil

        if (wanted := steps.at_last_step(vars(options))["mem"] * spread.nodes) > (
            total := psutil.virtual_memory().total
        ):
            over.append(f"{format_size(wanted)} of memory (it has {format_size(total)})")
    if over:
        warn(f"The job asks this machine for {' and '.join(over)}. It runs here all the same.")


def _is_in_a_schedulers_job(root: str) -> bool:
    """Tell whether a scheduler has started this process's job from that store, so a node does see it."""
    with contextlib.suppress(StoreError):
        return open_store(root).folder(os.environ.get(JOB_VARIABLE, "")).record.backend != "local"
    return False


def warn_if_unshared(root: str, only_here: Callable[[], bool] = lambda: False) -> None:
    """Warn, once for each store, if it is on a disk of this machine's own. Call it from `Backend.check`.

    `only_here` says whether this machine is the scheduler's only node. It is asked only when it matters.
    """
    if root in _checked_stores or _is_in_a_schedulers_job(root):
        return
    _checked_stores.add(root)
    path = os.path.realpath(root)
    kind = _disk_kind(path)
    if kind not in _LOCAL_DISKS | _MEMORY_DISKS or any(_under(path, export) for export in _exports()):
        return
    temporary = kind in _MEMORY_DISKS or any(_under(path, folder) for folder in _TEMPORARY)
    if temporary or not only_here():
        warn(
            f"The job store {root} is on a disk of this machine ({kind}) that other nodes will not see "
            "unless it is exported. Work in a shared folder, or set NBEXEC_HOME to one."
        )


def _under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _disk_kind(path: str) -> str:
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if _under(path, mount.mountpoint)]
    # Of two mounts on one folder, the later hides the earlier.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def _exports() -> list[str]:
    """Return the folders that NFS exports. On a small cluster, the login node is often the file server."""
    try:
        with open(_NFS_EXPORTS, errors="replace") as table:
            return [line.split()[0] for line in table if line.startswith("/")]
    except OSError:
        return []
