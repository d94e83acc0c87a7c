"""When each job waited, queued and ran, and which job waited for which."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from html import escape

from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.listing import ListedJob
from nbexec.units import format_duration

_ROW = 20  # pixels


def spans(entry: ListedJob, upstream: Sequence[ListedJob], now: float) -> list[tuple[str, float, float]]:
    """State, start and end of each stretch of its life."""
    end = entry.ended or now
    started = min(max(entry.started or end, entry.created), end)
    ready = min(max([entry.created, *(other.ended or now for other in upstream)]), started)
    idle = entry.state if entry.state in ("held", "waiting") else "queued"
    ran = entry.state if entry.ended else "running"
    stretches = [("waiting", entry.created, ready), (idle, ready, started), (ran, started, end)]
    return [stretch for stretch in stretches if stretch[2] > stretch[1]] or [(entry.state, end, end)]


def html(entries: Sequence[ListedJob], upstream_of: Callable[[ListedJob], Sequence[ListedJob]]) -> str:
    if not entries:
        return ""
    entries = sorted(entries, key=lambda entry: entry.created)
    now = time.time()
    first, last = entries[0].created, max(entry.ended or now for entry in entries)
    middle = {entry: row * _ROW + _ROW // 2 for row, entry in enumerate(entries)}

    def share(seconds: float) -> float:
        return round(98 * seconds / max(last - first, 0.001), 1)

    bars, links, used = [], [], set()
    for entry, y in middle.items():
        upstream = upstream_of(entry)
        for state, start, end in spans(entry, upstream, now):
            used.add(state)
            height = 4 if state in ("waiting", "held") else 12
            bars.append(
                f'<rect x="{share(start - first)}%" y="{y - height // 2}" height="{height}" rx="2" '
                f'width="{max(share(end - start), 0.4)}%" style="fill:{markup.COLOURS[state]}">'
                f"<title>{escape(entry.name)}: {state}, {format_duration(end - start)}</title></rect>"
            )
        for other in filter(middle.__contains__, upstream):
            x = share(min(max(other.ended or now, other.created), entry.ended or now) - first)
            links.append(
                f'<g class="nbexec-link" style="stroke:currentColor;fill:currentColor">'
                f"<title>{escape(entry.name)} waits for {escape(other.name)}</title>"
                f'<line x1="{x}%" x2="{x}%" y1="{middle[other]}" y2="{y}"/>'
                f'<circle cx="{x}%" cy="{middle[other]}" r="1.5"/><circle cx="{x}%" cy="{y}" r="3"/></g>'
            )
    cut = f"height:{_ROW}px;overflow:hidden;white-space:nowrap;text-overflow:ellipsis"
    labels = "".join(f'<div style="{cut}">{escape(entry.name)}</div>' for entry in entries)
    ends = (time.strftime("%H:%M:%S", time.localtime(first)), f"+{format_duration(last - first)}")
    axis = f"display:flex;justify-content:space-between;border-top:1px solid {markup.LINE}"
    legend = [markup.badge(state) for state in reversed(markup.COLOURS) if state in used]
    return (
        f'<div class="nbexec-timeline" style="display:flex;gap:8px;margin-top:6px">'
        f'<div style="flex:0 1 auto;max-width:25%">{labels}</div><div style="flex:1;min-width:0">'
        f'<svg width="100%" height="{len(entries) * _ROW}" role="img" aria-label="Timeline" '
        f'style="display:block;overflow:visible">{"".join(bars + links)}</svg>'
        f'<div style="{axis}">{"".join(map(markup.muted, ends))}</div></div></div>'
        + markup.row([*legend, markup.muted("a line joins a job to the one it waits for") if links else ""])
    )
