"""Reads and writes sizes and durations, and fits text to a width."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from datetime import timedelta

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(?:i?b?)|b|bytes?)", re.ASCII)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", re.ASCII)
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*", re.ASCII)
_SECONDS = {
    word: seconds
    for seconds, words in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for word in words.split()
}
_LONGEST_TEXT = 64


def parse_size(value: object) -> int:
    """Return bytes. Units are binary, as schedulers count them."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{value!r} has no unit. Write '{text}G' or '{text}M'.")
    match = _SIZE.fullmatch(text) if len(text) <= _LONGEST_TEXT else None
    if not match:
        raise ValueError(f"{value!r} is not a size. Write it like 4G, 4GB, 4 GiB or 4096M.")
    return math.ceil(float(match[1]) * 1024 ** (" kmgtp".index(match[2] or " ")))


def parse_duration(value: object) -> float:
    """Return seconds."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{value!r} has no unit. Write '{text}s', '{text}m' or '{text}h'.")
    if two := re.fullmatch(r"(\d+):(\d+)", text):
        a, b = two.groups()
        raise ValueError(f"{value!r} is ambiguous. Write '{a}m{b}s' (00:{a}:{b}) or '{a}h{b}m' ({a}:{b}:00).")
    if 0 < len(text) <= _LONGEST_TEXT:
        if clock := _CLOCK.fullmatch(text):
            days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
            return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
        parts = _PART.findall(text)
        if not _PART.sub("", text) and all(unit in _SECONDS for _, unit in parts):
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError(f"{value!r} is not a time. Write it like 90s, 30m, 1h30m, 2d, 01:30:00 or 1-12:00:00.")


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f}".removesuffix(".0") + " " + ("B", "KiB", "MiB", "GiB", "TiB")[power]


def format_duration(seconds: float) -> str:
    """Write the two largest units, in a spelling that `parse_duration` reads."""
    if seconds < 10:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"
    minutes, secs = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (secs, "s")]
    first = next(i for i, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def first_lines(lines: Sequence[str], most: int, *, total: int | None = None, hint: str = "") -> list[str]:
    """Keep the first lines, and add one that counts the rest. Give `total` if there were more than these."""
    rest = (total or len(lines)) - most
    return [*lines[:most], f"and {rest:,} more{hint}"] if rest > 0 else list(lines)


def first_few(names: Sequence[str], most: int = 3, *, total: int | None = None) -> str:
    """List the first names, and count the rest, as `first_lines` does."""
    kept = first_lines(names, most, total=total)
    return " ".join([", ".join(kept[:most]), *kept[most:]])


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
