"""Says which attempts a job is granted, and what each may use.

A job that runs out of memory or time takes the next step of that limit, if it has one. Any other attempt
uses up one of its `retries`. So the causes that ended the earlier attempts tell all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nbexec.states import Cause
from nbexec.system.units import format_duration, format_size

LIMITS = {Cause.MEMORY: "mem", Cause.TIMEOUT: "time"}
_MARGIN = 1.5
_LEAST_OFFER = 1 << 28


class Allowance(NamedTuple):
    """What one attempt has. `options` are the job's, with only the steps and retries that are left."""

    options: Mapping[str, Any]

    @classmethod
    def after(cls, options: Mapping[str, Any], causes: Iterable[Cause | None]) -> Allowance:
        allowance = cls(options)
        for cause in causes:
            allowance = allowance.next(cause)
        return allowance

    def next(self, cause: Cause | None) -> Allowance:
        """Return that of the attempt which follows, if this one ends so."""
        if not self.has_step(cause):
            return Allowance({**self.options, "retries": max(self._retries - 1, 0)})
        assert cause
        key, steps = LIMITS[cause], self.options["steps"]
        return Allowance({**self.options, key: steps[key][0], "steps": {**steps, key: steps[key][1:]}})

    def has_step(self, cause: Cause | None) -> bool:
        return bool(cause in LIMITS and self.options.get("steps", {}).get(LIMITS[cause]))

    def grants(self, cause: Cause | None) -> bool:
        """Tell whether another attempt follows, if this one ends so."""
        return self.has_step(cause) or bool(cause and cause.retryable and self._retries)

    @property
    def attempts_left(self) -> int:
        """Count those that may follow this one."""
        return self._retries + sum(map(len, self.options.get("steps", {}).values()))

    @property
    def _retries(self) -> int:
        return int(self.options.get("retries") or 0)


def at_last_step(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with the most that any attempt may ask for."""
    highest = {key: later[-1] for key, later in options.get("steps", {}).items() if later}
    return {**options, **highest, "steps": {}}


def shown(options: Mapping[str, Any], key: str) -> str:
    """Write `mem` or `time` with all its steps, in a spelling that the option takes."""
    amounts = [options[key], *options.get("steps", {}).get(key, ())] if options.get(key) else []
    return ", ".join(map(format_size if key == "mem" else format_duration, amounts))


def memory_to_try(peak: int) -> str:
    """Offer a size to a job that was killed at this peak. What it would have needed is not known."""
    size = max(1 << math.ceil(math.log2(peak * _MARGIN)), _LEAST_OFFER)
    return f"{size >> 30}G" if size >= 1 << 30 else f"{size >> 20}M"
