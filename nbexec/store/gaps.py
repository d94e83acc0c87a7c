"""Names the failed items of a sweep with `keep_going`. None stands for each, and nobody may miss that."""

from __future__ import annotations

from collections.abc import Iterable

from nbexec.store.folder import JobFolder
from nbexec.system.units import first_few, shorten

_MOST_NAMED = 20
_LONGEST_VALUE = 60
_LONGEST_REASON = 200


def warnings(folders: Iterable[JobFolder]) -> list[str]:
    """Return a sentence for each sweep that has gaps among these jobs."""
    sweeps: dict[tuple[str, str], list[JobFolder]] = {}
    for folder in folders:
        if folder.is_gap and (group := folder.record.group):
            sweeps.setdefault((group["id"], group["name"]), []).append(folder)
    return [
        f"None stands for {listed(gaps)} of the sweep {name!r}, which failed{_first_reason(gaps)}"
        for (_, name), gaps in sweeps.items()
    ]


def listed(items: list[JobFolder]) -> str:
    """Write "items 3 (path='a.csv'), 7 (path='b.csv')"."""
    named = first_few([*map(_label, items[:_MOST_NAMED])], _MOST_NAMED, total=len(items))
    return f"item{'s' * (len(items) > 1)} {named}"


def _label(item: JobFolder) -> str:
    meta, index = item.record.meta, (item.record.group or {}).get("index")
    values = ((name, meta.inputs.get(name, {})) for name in meta.swept or [*meta.inputs][:1])
    given = ((name, value.get("text") if isinstance(value, dict) else repr(value)) for name, value in values)
    shown = ", ".join(f"{name}={shorten(text, _LONGEST_VALUE)}" for name, text in given if text)
    return f"{index} ({shown})" if shown else str(index)


def _first_reason(gaps: list[JobFolder]) -> str:
    outcome = gaps[0].outcome()
    reason = shorten(" ".join(outcome.reason.split()), _LONGEST_REASON).rstrip(".") if outcome else ""
    return f"{'. The first' * (len(gaps) > 1)}: {reason}."
