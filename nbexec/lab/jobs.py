"""Lists a folder's jobs for the Jobs panel, and writes the requests of the page's buttons."""

from __future__ import annotations

import os
from collections.abc import Callable
from html import escape
from typing import Any

from nbexec.client import control
from nbexec.client.group import handles_of
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError, UnknownJob
from nbexec.lab import errands, views
from nbexec.lab.stores import Stores, is_within_store
from nbexec.notebook.widgets import listing, markup
from nbexec.notebook.widgets.listing import ListedJob, Listing
from nbexec.store import Store

_MOST_ROWS = 100
_VERBS: dict[str, Callable[..., None]] = {"stop": control.request_stop, "cancel": control.request_cancel}


class Jobs:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._listings: dict[Store, Listing] = {}

    def _listed(self, store: Store) -> list[ListedJob]:
        if store not in self._listings:
            self._listings[store] = Listing(store)
        return self._listings[store].look(earlier=True)

    def look(self, folder: str, search: str = "") -> dict[str, Any]:
        """Return the rows that have every word of `search`: the unfinished first, and then the newest."""
        problems: list[str] = []
        stores, here = self._stores.of_folder(folder, problems), self._stores.on_disk(folder)
        jobs = [(s, job) for s in stores for job in self._listed(s) if _belongs(job, s, here)]
        words = search.casefold().split()
        found = [(store, job) for store, job in jobs if all(word in _text_of(job) for word in words)]
        found.sort(key=lambda pair: (bool(pair[1].ended), -pair[1].created))
        shown = [job for store, job in found[:_MOST_ROWS] if is_within_store(store.folder(job.record.id))]
        if len(found) > _MOST_ROWS:
            said = f"Showing {_MOST_ROWS} of {len(found):,}. Search for the others."
        else:
            said = "" if found else "No job matches." if jobs else "This folder has no jobs yet."
        footer = markup.muted(said) + "".join(markup.callout(escape(each), "failed") for each in problems)
        return {"rows": [*map(self._row, shown)], "footer": markup.block(footer)}

    def _row(self, job: ListedJob) -> dict[str, Any]:
        meta, is_running = job.record.meta, bool(job.counts["running"])
        notebook = self._stores.on_page(meta.notebook) if meta.notebook.endswith(".ipynb") else None
        return {
            "key": job.key,
            "html": markup.block(listing.row_html(job, *filter(None, [os.path.basename(notebook or "")]))),
            "buttons": "" if job.ended else views.buttons(job.key, job.kind, is_running=is_running),
            "notebook": notebook,
            "cell": meta.cell,
            "hasEnded": bool(job.ended),
            "notice": views.notice(job.name, job.counts, job.ended - job.created) if job.ended else None,
        }

    def request(self, folder: str, key: str, verb: str) -> dict[str, Any]:
        """Ask for a stop or a cancel. Return the code that a kernel must run for it to arrive, if any."""
        ask = _VERBS[verb]
        stores = self._stores.and_others(self._stores.of_folder(folder))
        listed = next((job for store in stores for job in self._listed(store) if job.key == key), None)
        if listed is None:
            raise UnknownJob(f"The job {key} is no longer in the store.")
        jobs = handles_of(listed.target())
        if not all(is_within_store(job.folder) for job in jobs):
            raise NbexecError(f"The folder of the job {key} is a link, and nbexec follows none in its store.")
        ask(jobs)
        watcher.refresh(jobs)
        return {"errand": errands.to_deliver([*jobs, *control.started_by(jobs)])}


def _belongs(job: ListedJob, store: Store, folder: str) -> bool:
    """Tell whether a job is this folder's. With `NBEXEC_HOME`, one store serves many folders."""
    notebook = job.record.meta.notebook
    is_its = not notebook or folder in (notebook, os.path.dirname(notebook), os.path.dirname(store.root))
    return is_its or job.holds_allocation


def _text_of(job: ListedJob) -> str:
    record = job.record
    about = (job.name, job.key, job.state, record.kind, record.backend, record.meta.source)
    return " ".join([*about, os.path.basename(record.meta.notebook)]).casefold()
