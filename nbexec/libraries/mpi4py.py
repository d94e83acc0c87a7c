"""mpi4py: started in the wrong way, MPI makes each rank a world of one, and says nothing."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from nbexec.job_context.tracking.tracker import when_imported


def _check_world(mpi: Any) -> None:
    wanted = int(os.environ["WORLD_SIZE"])
    if mpi.Is_initialized() and (size := mpi.COMM_WORLD.Get_size()) != wanted:
        ranks = "ranks" if size > 1 else "rank"
        raise RuntimeError(
            f"MPI's world has {size} {ranks}, but the job has {wanted}. Start them as "
            "one world with --mpi KIND, and the kind that this MPI needs: pmix for Open MPI, pmi2 for MPICH."
        )


def in_rank(_: Any, mentions: Callable[[str], bool]) -> None:
    when_imported("mpi4py.MPI", _check_world)


NOT_CARRIED = r"mpi4py\."
