"""How many ranks a job has, and how they are spread over its nodes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbexec.errors import OptionError

OPTIONS = ("ranks", "nodes", "mpi")
MOST_RANKS = 4096
RANK_VARIABLE = "NBEXEC_RANK"
SECOND_PORT = "NBEXEC_SECOND_PORT"  # this variable has another port that is free on rank 0's node


class Layout(NamedTuple):
    ranks: int
    nodes: int
    mpi: str | None = None

    @property
    def per_node(self) -> int:
        return self.ranks // self.nodes


def of(options: Mapping[str, Any]) -> Layout | None:
    """Return None for a job that is one plain process."""
    ranks, nodes = options.get("ranks"), options.get("nodes")
    if not (ranks or nodes):
        return None
    return Layout(ranks or (nodes or 1) * (options.get("gpus") or 1), nodes or 1, options.get("mpi"))


def check(options: Mapping[str, Any]) -> None:
    if (layout := of(options)) is None:
        if options.get("mpi"):
            raise OptionError("--mpi starts a job's ranks as one MPI world. Add --ranks N or --nodes N.")
        return
    ranks, nodes = layout.ranks, layout.nodes
    if ranks > MOST_RANKS:
        raise OptionError(f"A job can have {MOST_RANKS:,} ranks, not {ranks:,}. Nothing was submitted.")
    if ranks % nodes:
        near = [count for count in (layout.per_node * nodes, (layout.per_node + 1) * nodes) if count]
        raise OptionError(
            f"{ranks} rank{'s do' if ranks > 1 else ' does'} not divide evenly among {nodes} nodes. Nothing "
            f"was submitted. Ask for {' or '.join(map(str, near))} ranks, or for another number of nodes."
        )


def format_ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda e: e[1] - e[0])]
    words = [f"{run[0]} to {run[-1]}" if run[3:] else ", ".join(map(str, run)) for run in runs]
    return ", ".join(words[:30]) + (", …" if words[30:] else "")


def format_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {format_ranges(ranks)}"
