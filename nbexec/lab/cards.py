"""Says what each card's place in its cell should hold by now, from the card's note and its job's folder."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nbexec.client.group import catch_up, handles_of, open_group
from nbexec.client.job import open_job
from nbexec.errors import NbexecError
from nbexec.lab import errands, views
from nbexec.lab.stores import Stores, is_native, is_within_store
from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.page_card import as_outputs
from nbexec.notebook.widgets.subjects import OneJob, Sweep
from nbexec.notebook.widgets.transcript import Item
from nbexec.store import JobFolder, Store, job_kinds, pages
from nbexec.store.pages import CardNote, Output
from nbexec.system import processes

_LIVE_ITEMS, _LIVE_LINES = 8, 12
_MOST = 1_000_000  # outputs, and characters of one block of text. A transcript also bounds their total size
_KEPT_S = 60  # a subject that no page asks for
_FROM_THE_STORE = "from the store"


class Asked(NamedTuple):
    """A page says this of each card."""

    card: str
    job: str
    body: str  # what stands between its own outputs now
    whole: bool = False  # the cell has had all that the kernel sent it


class Cards:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._subjects: dict[tuple[str, ...], tuple[OneJob | Sweep, float]] = {}

    def find_unsaved(self, notebook: str, since: float, cells: Sequence[dict[str, str]]) -> list[Any]:
        """Find the cards that these cells got after the notebook was saved, which its file cannot name."""
        folder, name = os.path.split(notebook)
        path = os.path.join(self._stores.on_disk(folder), name)
        stores, ids = self._stores.of_folder(folder), {cell["id"] for cell in cells}
        twins = Counter(cell["code"] for cell in cells)

        def is_its_own(note: CardNote, cell: dict[str, str], store: Store) -> bool:
            if note.notebook == path:  # a file from before nbformat 4.5 gets new ids whenever it is opened
                is_cell = note.cell == cell["id"] or (note.cell not in ids and twins[cell["code"]] == 1)
            else:  # a kernel does not hear of a new name, and a copy has the same ids
                is_cell = note.cell == cell["id"] and not os.path.exists(note.notebook)
            return is_cell and note.made > since and _is_own(store.folder(note.first))

        found = []
        for cell in cells:
            notes = (n for s in stores for n in pages.cards_of(s, cell["code"]) if is_its_own(n, cell, s))
            note = max(notes, key=lambda note: note.made, default=None)
            found.append(
                note and {"card": note.name, "outputs": note.marked(as_outputs([markup.NOTHING]), "")}
            )
        return found

    def look(self, notebook: str, kernel: str | None, answers: bool, cards: Sequence[Any]) -> list[Any]:
        """Return a view of each card, or None where its job is gone. `answers` is said of the kernel."""
        stores = self._stores.of_folder(os.path.dirname(notebook))
        now = time.monotonic()
        self._subjects = {key: kept for key, kept in self._subjects.items() if kept[1] > now - _KEPT_S}
        found = []
        for asked in [Asked(**each) for each in cards]:
            try:
                found.append(self._view(self._stores.and_others(stores), asked, kernel, answers))
            except (NbexecError, ValueError, TypeError, KeyError, AttributeError):  # damaged, or removed
                found.append(None)
            except OSError:  # a passing fault of the disk: the page asks again
                found.append({})
        return found

    def _view(self, stores: Iterable[Store], asked: Asked, kernel: str | None, answers: bool) -> Any:
        folders = filter(is_within_store, (store.folder(asked.job) for store in stores))
        notes = ((folder, note) for folder in folders if (note := pages.read_card(folder, asked.card)))
        if (found := next(notes, None)) is None:
            return None
        folder, note = found
        has_kernel = note.kernel == kernel and processes.alive(note.process) is not False
        if has_kernel and not note.has_ended and answers:
            view = {"key": note.sweep or note.jobs[0]}
            if asked.body != note.live_body:
                view |= _filled(note, note.live_body, note.above, [], note.below)
        elif (subject := self._subject(folder.store, note)).final:
            view = _at_its_end(subject, note, asked, has_kernel)
        else:
            view = _without_kernel(subject, note, kernel, has_kernel)
        return {"number": note.number, "isForeign": not is_native(folder), **view}

    def _subject(self, store: Store, note: CardNote) -> OneJob | Sweep:
        if (key := (store.root, note.sweep, *note.jobs)) in self._subjects:
            subject = self._subjects[key][0]
        else:
            folders = [*map(store.folder, note.jobs)]
            if not all(map(is_within_store, folders)):
                raise NbexecError("A job's folder is a link.")
            jobs, group = [*map(open_job, folders)], folders[0].record.group or {}
            subject = Sweep(open_group(note.sweep, group["name"], jobs)) if note.sweep else OneJob(jobs[0])
        self._subjects[key] = subject, time.monotonic()
        if isinstance(subject, Sweep):
            catch_up(subject.target)
        subject.look()
        return subject


def _is_own(folder: JobFolder) -> bool:
    try:
        return is_within_store(folder) and is_native(folder)
    except NbexecError:
        return False


def _filled(
    note: CardNote, name: str, above: list[Output], body: list[Output] | None, below: list[Output]
) -> dict[str, Any]:
    """With no `body`, the page keeps the one that it has."""
    return {"above": note.marked(above, name), "body": body, "below": note.marked(below, name)}


def _heading(subject: OneJob | Sweep, note: CardNote, more: Sequence[str]) -> list[Output]:
    notes = [*note.notes, *more]
    html = subject.html() + "".join(f"<div>{markup.muted(each)}</div>" for each in notes) + note.remarks_html
    text = "\n".join([subject.line(), *notes, *note.remarks])
    return as_outputs([({"text/html": markup.framed(html), "text/plain": text}, {})])


def _without_kernel(subject: OneJob | Sweep, note: CardNote, kernel: str | None, is_stuck: bool) -> Any:
    jobs, key = handles_of(subject.target), subject.target.id
    record, kind = jobs[0].record, job_kinds.of(jobs[0].record)
    notes = []
    if is_stuck:
        notes.append("The kernel is busy, so this comes from the job's folder.")
    elif kind.has_variables:
        notes.append(f"Its kernel is gone, and the job goes on. `%jobs attach {key}` brings its variables.")
    if record.replica.host and (is_stuck or not kernel):
        notes.append(f"This is the last news from {record.replica.host}. More comes once a kernel is free.")
    buttons = views.buttons(key, kind, is_running=subject.busy)
    above = _heading(subject, note, notes) + as_outputs([({"text/html": buttons}, {})])
    body = as_outputs([_last_lines(item) for item in subject.outputs()[-_LIVE_ITEMS:]])
    view = _filled(note, _FROM_THE_STORE, above, body, as_outputs([markup.NOTHING]))
    return view | {"key": key, "errand": None if is_stuck else errands.to_follow(jobs)}


def _last_lines(item: Item) -> markup.Bundle:
    if item.kind == "display":
        return item.data, item.metadata
    return markup.bundle(Item(item.kind, "\n".join(item.shown().split("\n")[-_LIVE_LINES:])))


def _at_its_end(subject: OneJob | Sweep, note: CardNote, asked: Asked, has_kernel: bool) -> Any:
    jobs, key = handles_of(subject.target), subject.target.id
    ids, ends = [job.id for job in jobs], [job.outcome for job in jobs if job.outcome]
    name = f"outputs {pages.digest_of(' '.join(ids))[:12]}"
    is_as_noted = note.has_ended and note.jobs == ids
    notes = []
    if not has_kernel and job_kinds.of(jobs[0].record).has_variables and any(each.result for each in ends):
        notes.append(f"`%jobs attach {key}` brings its variables.")
    above, below = note.above if is_as_noted else _heading(subject, note, notes), as_outputs([markup.NOTHING])
    if is_as_noted and has_kernel:
        below = note.below
    elif not has_kernel:
        hint = markup.muted(f"With a new kernel, `%jobs attach {key}` shows this card's buttons again.")
        had_buttons = subject.failed or above[1:]
        above = above[:1] + as_outputs([({"text/html": markup.block(hint)}, {})] if had_buttons else [])
    # Outputs are given once: clean-up may drop the logs later.
    has_body = asked.body == name or (note.is_streamed and asked.whole and asked.body == note.live_body)
    view = _filled(note, name, above, None if has_body else _outputs(subject, note.number), below)
    seconds = max(each.ended for each in ends) - min(job.record.created for job in jobs)
    title = subject.name if note.sweep else jobs[0].record.name
    return view | {
        "key": key,
        "hasEnded": True,
        "isSettled": not has_kernel or (is_as_noted and not note.above[1:]),
        "notice": views.notice(title, Counter(job.state.value for job in jobs), seconds),
    }


def _outputs(subject: OneJob | Sweep, number: int | None) -> list[Output]:
    """Return the outputs that a plain cell would have had."""
    if isinstance(subject, OneJob):  # anew, with no bounds but those on the total size
        subject = OneJob(subject.target)
        transcript = subject.transcript
        transcript.most_items = transcript.most_lines = transcript.most_text = _MOST
        items = subject.outputs()
    else:
        items = subject.outputs(whole=True)
    errors = (job.outcome.error for job in handles_of(subject.target) if job.outcome and job.outcome.error)
    error = next(errors, {"type": "", "message": ""})
    return [_output(item, error, number) for item in items]


def _output(item: Item, error: dict[str, str], number: int | None) -> Output:
    if item.kind == "error":
        named = {"ename": error["type"], "evalue": error["message"]}
        return {"output_type": "error", **named, "traceback": item.text.split("\n")}
    if item.kind != "display":
        text = item.text if item.text.endswith("\n") else f"{item.shown()}\n"
        return {"output_type": "stream", "name": item.kind, "text": text}
    # A job that shows a card's mark must not pass for that card.
    metadata = {key: value for key, value in item.metadata.items() if key != "nbexec"}
    shown = {"output_type": "display_data", "data": item.data, "metadata": metadata}
    return shown | {"output_type": "execute_result", "execution_count": number} if item.is_value else shown
