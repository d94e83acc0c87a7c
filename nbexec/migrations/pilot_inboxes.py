"""Reads the inbox of a pilot that an earlier release queued, whose jobs are named in `inbox/*.json`."""

import contextlib
import json
from pathlib import Path


def job_ids(pilot_folder: str) -> list[str]:
    found = []
    for message in Path(pilot_folder, "inbox").glob("*.json"):
        with contextlib.suppress(OSError, ValueError):  # a client that follows its jobs enters them again
            found += json.loads(message.read_bytes()).get("jobs", [])
    return found
