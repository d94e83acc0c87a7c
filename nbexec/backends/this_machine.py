"""Says when a job that runs on this machine asks for more than the machine has."""

from __future__ import annotations

from nbexec.configuration.options import Options
from nbexec.errors import OptionError, warn
from nbexec.store import layout
from nbexec.system.units import format_size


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

        if (wanted := options.mem * spread.nodes) > (total := psutil.virtual_memory().total):
            over.append(f"{format_size(wanted)} of memory (it has {format_size(total)})")
    if over:
        warn(f"The job asks this machine for {' and '.join(over)}. It runs here all the same.")
