"""Tests wait on these conditions in place of sleeping."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
PATIENCE_S = 120.0


def until(condition: Callable[[], T], what: str = "the condition", timeout: float = PATIENCE_S) -> T:
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}"
        time.sleep(0.02)
    return value


class Gate:
    """Jobs that call `block` stay there until the test calls `open`. It works through a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def block(self, value: T | None = None) -> T | None:
        (self.folder / f"entered-{os.getpid()}-{os.urandom(4).hex()}").touch()
        until((self.folder / "open").exists, "the gate to open", 5 * PATIENCE_S)
        return value

    @property
    def entered(self) -> list[int]:
        """List the ids of the processes that have reached the gate."""
        return [int(path.name.split("-")[1]) for path in self.folder.glob("entered-*")]

    def await_entered(self, count: int = 1) -> list[int]:
        until(lambda: len(self.entered) >= count, f"{count} job(s) to reach the gate")
        return self.entered

    def open(self) -> None:
        (self.folder / "open").touch()
