"""Cleans up in the background, so that the store does not fill a disk unnoticed."""

from __future__ import annotations

import threading
import time
from collections import Counter

from nbexec.client import callbacks
from nbexec.client.callbacks import log
from nbexec.configuration import config
from nbexec.errors import NbexecError
from nbexec.store import Blobs, JobFolder, Store, cleanup
from nbexec.system.threads import start_thread
from nbexec.system.units import first_few, format_size

_EVERY_S = 3600.0
_CHECK_S = 60.0

_running = threading.Lock()
_written: Counter[Store] = Counter()
_checked: dict[Store, float] = {}
_warned: set[Store] = set()
_asked_for_losses: set[Store] = set()  # since their last clean-up by this process
_told_of_losses: set[Store] = set()
_pending_warnings: list[str] = []


def note_finished(folder: JobFolder) -> None:
    """Clean up hourly, and whenever a tenth of the allowed size may have been written."""
    store, outcome = folder.store, folder.outcome()
    size = sum(map(Blobs.size, [*folder.record.blobs, *(outcome.blobs if outcome else ())]))
    _written[store] += size
    if size > 1 << 20 or time.monotonic() - _checked.get(store, -_CHECK_S) >= _CHECK_S:
        _checked[store] = time.monotonic()
        callbacks.call_later(1.0, _consider, store)


def take_warnings(store: Store) -> list[str]:
    """Hand the warnings to the user's thread. One from a thread of ours would land in some other cell."""
    taken, _pending_warnings[:] = _pending_warnings[:], []
    if store not in _asked_for_losses:
        _asked_for_losses.add(store)
        if (names := cleanup.take_losses(store)) and store not in _told_of_losses:
            _told_of_losses.add(store)
            taken.append(
                "Clean-up had to drop results that a notebook could still resume: "
                f"{first_few([*map(repr, names)])}. Their cells will run again. To keep such a result, use "
                "`nbexec pin JOB`, or raise the settings keep_size and keep_for."
            )
    return taken


def _consider(store: Store) -> None:
    try:
        settings = config.settings()
    except NbexecError:
        return
    much_written = _written[store] > settings.keep_size / 10
    due = much_written or cleanup.since_last(store) > min(_EVERY_S, settings.keep_for)
    if due and _running.acquire(blocking=False):
        _written[store] = 0
        start_thread("nbexec-clean-up", lambda: _clean(store, settings))


def _clean(store: Store, settings: config.Settings) -> None:
    try:
        report = cleanup.trim(store, settings.keep_for, settings.keep_size)
        _asked_for_losses.discard(store)
        if report.recent:  # it is still too large, for the sake of what was delivered just now
            _written[store] += settings.keep_size
            callbacks.call_later(cleanup.JUST_DELIVERED_S, _consider, store)
        if report.uncollected_bytes > settings.keep_size and store not in _warned:
            _warned.add(store)
            _pending_warnings.append(
                f"The job store {store.root} holds {format_size(report.uncollected_bytes)} for jobs whose "
                "results nobody collected. Collect them, or run `nbexec gc --uncollected`."
            )
    except (OSError, NbexecError) as error:
        log.debug("Clean-up stopped: %s", error)
    finally:
        _running.release()
