"""What a benchmark reports, and how it is printed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Row:
    """`target` is the most that ours may be: as a share of the best peer's if there are peers."""

    work: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    target: float | None = None
    unit: str = "ms"
    against: tuple[str, ...] = ()  # the peers that the target is about, if not all of them

    @property
    def score(self) -> float:
        rivals = [value for name, value in self.peers.items() if name in self.against or not self.against]
        return self.ours / min(rivals) if rivals else self.ours


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 1 else f"{value:.2f}"


def markdown(rows: Iterable[Row]) -> str:
    lines = ["| work | nbexec | peers | ratio | target |", "|---|---|---|---|---|"]
    for row in rows:
        peers = ", ".join(f"{name} {_figure(value)}" for name, value in row.peers.items())
        ratio = f"{row.score:.2f}" if row.peers else ""
        if ratio and row.against:
            ratio += f" of {' or '.join(row.against)}"
        verdict = (
            ""
            if row.target is None
            else f"{row.target:g}: {'met' if row.score <= row.target else '**missed**'}"
        )
        lines.append(f"| {row.work} | {_figure(row.ours)} {row.unit} | {peers} | {ratio} | {verdict} |")
    return "\n".join(lines)
