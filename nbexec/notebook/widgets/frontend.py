"""Tells what is known of the front end, and reaches cells that have ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import uuid
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

from nbexec.notebook.widgets.markup import NOTHING, Bundle

_RESERVED = 4  # slots

_last_cell: dict[str, Any] = {}  # its request


def shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def kernel() -> Any:
    return getattr(shell(), "kernel", None)


def _latest() -> dict[str, Any]:
    return getattr(shell(), "parent_header", None) or {}


def _cell_of(request: dict[str, Any]) -> str | None:
    metadata = request.get("metadata") or {}
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")


def is_hidden() -> bool:
    """Tell whether the front end runs code of its own, as VS Code does for completions and its variables.

    Voilà sends its cells in that way too, so it holds only for a front end that gives cells an id.
    """
    content = (request := _latest()).get("content", {})
    is_unlisted = content.get("store_history") is False and not _cell_of(request)
    return is_unlisted and bool(_cell_of(_last_cell)) and not content["code"].lstrip().startswith("%%")


def _request() -> dict[str, Any]:
    """Return the latest request that is the user's own."""
    global _last_cell
    if is_hidden():
        return _last_cell
    if (request := _latest()).get("header", {}).get("msg_type") == "execute_request":
        _last_cell = request
    return request


def is_headless() -> bool:
    """Tell whether no one is watching, as under nbconvert and papermill."""
    return _request().get("content", {}).get("allow_stdin") is False


def has_widgets() -> bool:
    turned_off = os.environ.get("NBEXEC_WIDGETS", "").lower() in ("0", "false", "no", "off")
    is_colab = "colab" in (_request().get("metadata") or {})  # it never redraws what a thread has updated
    return kernel() is not None and not turned_off and not is_colab


def page() -> str | None:
    """Return a value that changes when the page is reloaded, which breaks every display id."""
    return _request().get("header", {}).get("session")


def cell_id() -> str | None:
    return _cell_of(_request())


def cell_number() -> int:
    """Return the 3 of In[3] for the running cell, or for the last one."""
    history = shell().history_manager
    return len(history.input_hist_raw) - 1 if history else shell().execution_count


def prepare_for_figures(names: Sequence[str]) -> None:
    """Teach the kernel to draw figures, if a job made its first one. It learns that by making one."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None or kernel() is None or "matplotlib_inline.backend_inline" in sys.modules:
        return
    homes = (str(type(shell().user_ns.get(name)).__module__) for name in names)
    if any(home.startswith(("matplotlib.", "seaborn.")) for home in homes):
        with contextlib.suppress(ImportError):
            pyplot.draw_if_interactive()  # loads the kernel's backend


class CellOutputs:
    """A card has one output in its cell for itself, slots for what the job will show, and a fallback.

    JupyterLab and VS Code give a cell whatever names its request as the parent, also after its end. So there
    a card can add slots later, if no other card stands below it. nbclient reads only what names the running
    cell, and can only update.
    """

    _last_in_cell: ClassVar[weakref.WeakValueDictionary[str, CellOutputs]] = weakref.WeakValueDictionary()

    def __init__(self, first: Bundle) -> None:
        self._publisher = shell().display_pub
        self._name, self._numbers = f"nbexec-{uuid.uuid4().hex}", itertools.count(1)
        self._held = {0: first}  # by number, which is their order in the cell
        self._fallback: int | None = None  # its number
        self._cell = None if is_headless() or not hasattr(self._publisher, "session") else cell_id()
        self._parent = self._publisher.parent_header if self._cell else None
        if self._cell:
            self._last_in_cell[self._cell] = self
        self._publisher.publish(*first, transient={"display_id": f"{self._name}-0"})

    def _numbers_of_slots(self) -> list[int]:
        return [number for number in self._held if number != self._fallback]

    @property
    def slots(self) -> int:
        """The number of outputs that it can show below its own."""
        made = len(self._numbers_of_slots()) - 1
        return sys.maxsize if made and self._last_in_cell.get(self._cell or "") is self else made

    def extend(self, bundles: Sequence[Bundle] = (), *, room_for_more: bool = True) -> None:
        """Add outputs. Call this and `add_fallback` only while the card's cell is running."""
        for bundle in (*bundles, *[NOTHING] * (_RESERVED - len(bundles) if room_for_more else 0)):
            self._add(bundle)

    def add_fallback(self, fallback: Bundle | None) -> None:
        self._fallback = self._add(fallback or NOTHING)

    def fill(self, bundles: Sequence[Bundle], fallback: Bundle | None = None, *, resend: bool = False) -> int:
        """Show these, from the card's own output down, and return the number of messages sent."""
        # A fallback must follow its widget, so it moves to the end when slots are added.
        moves = len(bundles) > len(self._numbers_of_slots()) and self._fallback == max(self._held)
        if moves:
            self._fallback = None
        slots, sent = self._numbers_of_slots(), 0
        wanted = dict.fromkeys(self._held, NOTHING) | dict(zip(slots, bundles, strict=False))
        if self._fallback and fallback:
            wanted[self._fallback] = fallback
        for number, bundle in wanted.items():
            is_worth_resending = bundle is not NOTHING and number != self._fallback
            if bundle != self._held[number] or (resend and is_worth_resending):
                self._held[number] = bundle
                self._send("update_display_data", number, bundle)
                sent += 1
        for bundle in bundles[len(slots) :]:
            self._add(bundle)
        if moves:
            self.add_fallback(fallback)
        return sent + len(self._held) - len(wanted)

    def _add(self, bundle: Bundle) -> int:
        self._held[number := next(self._numbers)] = bundle
        self._send("display_data", number, bundle)
        return number

    def _send(self, kind: str, number: int, bundle: Bundle) -> None:
        data, metadata = bundle
        transient = {"display_id": f"{self._name}-{number}"}
        publisher = self._publisher
        if getattr(publisher, "session", None) is None:  # under %%capture
            publisher.publish(data, metadata, transient=transient, update=kind != "display_data")
            return
        # Publishing the usual way would flush the running cell's streams, and wait for that.
        content = {"data": data, "metadata": metadata, "transient": transient}
        parent = self._parent or publisher.parent_header
        publisher.session.send(publisher.pub_socket, kind, content, parent=parent, ident=publisher.topic)
