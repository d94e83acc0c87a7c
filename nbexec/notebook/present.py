"""Shows jobs, as widgets, as HTML for a run with no user, or as lines of text."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbexec.client.group import handles_of
from nbexec.client.handle import handle_of
from nbexec.client.waiting import TerminalBar, tick
from nbexec.notebook.widgets import frontend
from nbexec.notebook.widgets.card import AllCards, Card
from nbexec.notebook.widgets.frontend import is_headless
from nbexec.notebook.widgets.pacer import pacer
from nbexec.notebook.widgets.page_card import PageCard, is_wanted
from nbexec.notebook.widgets.plain import TextCard, emit, emit_items
from nbexec.notebook.widgets.subjects import RankOutputs, Sweep, is_sweep
from nbexec.notebook.widgets.transcript import Reader
from nbexec.system.units import format_duration

_FOLLOW_S = 0.1
_TEXT_PER_S = 200_000  # Jupyter's server drops text beyond a megabyte a second, over three seconds
_TEXT_BURST = 1_000_000
_FINISHED_AT_ONCE = 4
_RATE_WINDOW_S = 3

_shell: Any = None
_between_cells: set[Card] = set()  # these can be updated only while a cell runs


def install(shell: Any, attach: Callable[[Any], object] | None = None, session: Any = None) -> None:
    """See `AllCards` for `attach` and `session`."""
    global _shell
    if attach:
        AllCards.attach, AllCards.session = attach, session
    if shell is not None and shell is not _shell:
        _shell = shell
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)
        if frontend.has_widgets() and not is_headless():
            import nbexec.notebook.widgets.panel  # noqa: F401  (so that the first card is as quick as the rest)


def uninstall(shell: Any) -> None:
    global _shell
    AllCards.attach = AllCards.session = None
    if _shell is shell:
        _shell = None
        shell.events.unregister("pre_run_cell", _before_cell)
        shell.events.unregister("post_run_cell", _after_cell)


def show(target: Any, *, notes: Sequence[str] = (), superseded: Any = None, wait: bool = False) -> Card:
    """Show a job, a sweep or a pilot in the running cell. With `wait`, `follow` comes next."""
    if card := AllCards.attaching:
        card.turn_to(target, notes)
        return card
    install(frontend.shell())
    headless = is_headless()
    as_text = not frontend.has_widgets() or (headless and wait)
    kind = TextCard if as_text else Card if headless or not is_wanted(target) else PageCard
    card = kind(target, notes, superseded)
    card.display(live=not headless, streamed=wait)
    if not wait and _shell and (headless or as_text):
        _between_cells.add(card)
    return card


def show_resident(carrier: Any) -> list[str]:
    """Show a new resident's card in the cell that started it, or else return a note. It costs money."""
    if frontend.has_widgets() and not is_headless() and not AllCards.attaching:
        show(carrier)
        return []
    idle = handle_of(carrier).record.meta.idle
    when = f"after {format_duration(idle)} idle, or " if idle else ""
    return [f"It started the resident {carrier.name!r}, which ends {when}on `%jobs cancel {carrier.name}`."]


def widget_for(target: Any) -> Any:
    install(frontend.shell())
    return Card(target).widget()


def dashboard(attach: Callable[[Any], object] | None = None) -> None:
    from nbexec.notebook.widgets import listing

    install(frontend.shell())
    if frontend.has_widgets() and not is_headless():
        from nbexec.notebook.widgets.dashboard import Dashboard

        Dashboard(attach or AllCards.attach).display()
    else:
        print(listing.text(listing.Listing().look(earlier=True)))


def follow(target: Any, at_breakpoint: Callable[[Any], object]) -> None:
    """Wait for the end, giving the job's output to the running cell. Its error is the caller's to raise."""
    card = AllCards.in_cells.get(target.id)
    if card:
        card.streamed = True
    readers: list[Reader] = []
    try:
        if is_sweep(target):
            with TerminalBar(handles_of(target)) as bar:
                while not target.wait(_FOLLOW_S):
                    bar.tick()
                    for job in target:
                        if handle_of(job).paused:
                            at_breakpoint(job)
            emit_items(item for item in Sweep(target).outputs() if item.kind != "error")
        else:
            _stream(target, card, readers, at_breakpoint)
    except BaseException:
        if card:
            card.take_over(readers[-1] if readers else None)
            if isinstance(card, TextCard):
                _between_cells.add(card)
        raise
    if card:
        card.seen = True
        card.refresh()


def _stream(
    job: Any, card: Card | None, readers: list[Reader], at_breakpoint: Callable[[Any], object]
) -> None:
    """Give a job's output to the running cell. The last of `readers` tells how far it got."""
    handle = handle_of(job)
    folder = handle.folder
    readers.append(reader := Reader(folder, folder.scan().attempt))
    allowed, counted = float(_TEXT_BURST), time.monotonic()
    limited = frontend.kernel() is not None and not is_headless()
    warned = False
    with TerminalBar([handle]) as bar:
        while True:
            final = job.wait(timeout=0 if reader.behind else _FOLLOW_S).final
            attempt, is_paused = folder.scan().attempt, handle.paused
            allowed = min(allowed + (time.monotonic() - counted) * _TEXT_PER_S, _TEXT_BURST)
            counted = time.monotonic()
            for piece in reader.read(max(int(allowed / 2), 2000) if limited else None):
                bar.erase()
                allowed -= len(piece.get("text", ""))
                emit(piece, folder.id)
            if reader.behind:
                continue
            if attempt != reader.attempt:
                readers.append(reader := Reader(folder, reader.attempt + 1))
                print(f"nbexec: attempt {reader.attempt} of {job.name}", file=sys.stderr)
            elif final:
                emit_items(RankOutputs(folder).folded(attempt))
                return
            elif is_paused:
                at_breakpoint(job)
            elif not warned and isinstance(card, TextCard) and job.state == "queued" and handle.stuck:
                warned = True
                print(f"nbexec: {job.name} is queued, but {job.reason}", file=sys.stderr)
            if reader.at_line_start:
                bar.tick()
            else:
                tick()


def replay_if_unseen(target: Any) -> None:
    """Show a job's output in the cell that uses its result, if its own cell could not be given that."""
    card = AllCards.in_cells.get(target.id)
    if card and card.seen:
        return
    if isinstance(card, TextCard):
        card.replay()
    elif card is None or card.page != frontend.page():
        replayed = show(target, notes=["Its output is shown here, since its own cell was out of reach."])
        if isinstance(replayed, TextCard):
            replayed.replay()


def _before_cell(_info: Any = None) -> None:
    if frontend.is_hidden():
        return
    AllCards.cell_running = True
    if AllCards.ending:
        page = frontend.page()
        for card in list(AllCards.ending):
            if card.finished and not card.urgent:
                card.seen |= card.page == page and not isinstance(card, TextCard)
                if not card.maybe_dropped:
                    AllCards.ending.discard(card)


def _after_cell(_result: Any = None) -> None:
    if frontend.is_hidden():
        return
    AllCards.cell_running = False
    if AllCards.ending:
        ending = list(AllCards.ending)
        # The cell that waited for a job ends with that job's card complete.
        _refresh([card for card in ending if card.urgent][:_FINISHED_AT_ONCE])
        for card in ending:
            if card.maybe_dropped:
                card.maybe_dropped, card.resend = False, True
                pacer.wake(card, _RATE_WINDOW_S)
    for card in list(_between_cells):
        if card.has_ended():
            _between_cells.discard(card)
            if isinstance(card, TextCard):
                card.announce()
            else:
                card.resend = True
                _refresh([card])


def _refresh(cards: Iterable[Card]) -> None:
    for card in cards:
        try:
            card.refresh()
        except OSError:
            continue  # the pacer tries again
        if card.subject.final and not card.older and card.interval(1) is None:
            pacer.forget(card)
