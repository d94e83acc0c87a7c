"""Draws when each job waited, queued and ran, and which job waited for which."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from html import escape

from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.listing import ListedJob
from nbexec.system.units import format_duration

_ROW = 20  # pixels


def spans(listed: ListedJob, upstream: Sequence[ListedJob], now: float) -> list[tuple[str, float, float]]:
    end = listed.ended or now
    started = min(max(listed.started or end, listed.created), end)
    ready = min(max([listed.created, *(other.ended or now for other in upstream)]), started)
    idle = listed.state if listed.state in ("held", "waiting") else "queued"
    ran = listed.state if listed.ended else "running"
    stretches = [("waiting", listed.created, ready), (idle, ready, started), (ran, started, end)]
    return [stretch for stretch in stretches if stretch[2] > stretch[1]] or [(listed.state, end, end)]


def html(jobs: Sequence[ListedJob], upstream_of: Callable[[ListedJob], Sequence[ListedJob]]) -> str:
    if not jobs:
        return ""
    now = time.time()
    first, last = min(listed.created for listed in jobs), max(listed.ended or now for listed in jobs)
    middle = {listed: row * _ROW + _ROW // 2 for row, listed in enumerate(jobs)}

    def share(seconds: float) -> float:
        return round(98 * seconds / max(last - first, 0.001), 1)

    bars, links, used = [], [], set()
    for listed, y in middle.items():
        upstream = upstream_of(listed)
        for state, start, end in spans(listed, upstream, now):
            used.add(state)
            height = 4 if state in ("waiting", "held") else 12
            bars.append(
                f'<rect x="{share(start - first)}%" y="{y - height // 2}" height="{height}" rx="2" '
                f'width="{max(share(end - start), 0.4)}%" style="fill:{markup.COLOURS[state]}">'
                f"<title>{escape(listed.name)}: {state}, {format_duration(end - start)}</title></rect>"
            )
        for other in filter(middle.__contains__, upstream):
            x = share(min(max(other.ended or now, other.created), listed.ended or now) - first)
            links.append(
                f'<g class="nbexec-link" style="stroke:currentColor;fill:currentColor">'
                f"<title>{escape(listed.name)} waits for {escape(other.name)}</title>"
                f'<line x1="{x}%" x2="{x}%" y1="{middle[other]}" y2="{y}"/>'
                f'<circle cx="{x}%" cy="{middle[other]}" r="1.5"/><circle cx="{x}%" cy="{y}" r="3"/></g>'
            )
    cut = f"height:{_ROW}px;overflow:hidden;white-space:nowrap;text-overflow:ellipsis"
    labels = "".join(f'<div style="{cut}">{escape(listed.name)}</div>' for listed in jobs)
    ends = (time.strftime("%H:%M:%S", time.localtime(first)), f"+{format_duration(last - first)}")
    axis = f"display:flex;justify-content:space-between;border-top:1px solid {markup.LINE}"
    legend = [markup.badge(state) for state in reversed(markup.COLOURS) if state in used]
    return (
        f'<div class="nbexec-timeline" style="display:flex;gap:8px;margin-top:6px">'
        f'<div style="flex:0 1 auto;max-width:25%">{labels}</div><div style="flex:1;min-width:0">'
        f'<svg width="100%" height="{len(jobs) * _ROW}" role="img" aria-label="Timeline" '
        f'style="display:block;overflow:visible">{"".join(bars + links)}</svg>'
        f'<div style="{axis}">{"".join(map(markup.muted, ends))}</div></div></div>'
        + markup.row([*legend, markup.muted("a line joins a job to the one it waits for") if links else ""])
    )
