"""What a card with no kernel and a row of the Jobs panel share: their buttons, and the notice of an end."""

from __future__ import annotations

from collections import Counter
from html import escape

from nbexec.client.watcher import watcher
from nbexec.store.job_kinds import JobKind
from nbexec.system.units import format_duration, shorten

LONG_S = 30  # a job that ends sooner needs no notice

watcher.only_reads = True


def buttons(key: str, kind: JobKind, *, is_running: bool) -> str:
    """Write the buttons of an unfinished job. Only the extension's style sheet makes them visible."""
    if kind.keeps_variables:
        wanted = [("cancel", "Release", "Save its variables, and end it")]
    else:
        stop = ("stop", "Stop", "Interrupt it, and keep its variables")
        wanted = [*[stop] * (is_running and not kind.is_service), ("cancel", "Cancel", "End it now")]
    made = "".join(
        f'<button type="button" name="{verb}" value="{escape(key)}" title="{tip}">{label}</button>'
        for verb, label, tip in wanted
    )
    return f'<div class="nbexec-buttons" style="display:none">{made}</div>'


def notice(name: str, counts: Counter[str], seconds: float) -> dict[str, str] | None:
    """Say how a job or a sweep has ended, if it took long."""
    if seconds < LONG_S:
        return None
    if sum(counts.values()) > 1:
        how = "has ended: " + ", ".join(f"{number} {state}" for state, number in counts.items() if number)
    else:
        how = "is done" if counts["done"] else "has failed" if counts["failed"] else "was cancelled"
    kind = "error" if counts["failed"] else "warning" if counts["cancelled"] else "success"
    return {"text": f"{shorten(name, 60)} {how}, after {format_duration(int(seconds))}.", "kind": kind}
