"""Tells what is known of the front end, and reaches cells that have ended."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from nbexec.client import waiting
from nbexec.notebook.widgets.markup import Bundle
from nbexec.system import private_names

SLOTS = 4
_EMPTY: Bundle = ({"text/html": ""}, {})  # takes no room; nbconvert would warn of a bundle with nothing

_cancels: dict[str, Callable[[], object]] = {}  # by the comm id of a Cancel or Stop button
_early_clicks: Counter[str] = Counter()  # those that were acted on, and that the kernel has yet to deliver
_intercepting = False


def shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def kernel() -> Any:
    return getattr(shell(), "kernel", None)


def _request() -> dict[str, Any]:
    return getattr(shell(), "parent_header", None) or {}


def is_headless() -> bool:
    """Tell whether no one is watching, as under nbconvert and papermill."""
    return _request().get("content", {}).get("allow_stdin") is False


def has_widgets() -> bool:
    turned_off = os.environ.get("NBEXEC_WIDGETS", "").lower() in ("0", "false", "no", "off")
    return kernel() is not None and not turned_off


def page() -> str | None:
    """Return a value that changes when the page is reloaded, which breaks every display id."""
    return _request().get("header", {}).get("session")


def cell_id() -> str | None:
    return (_request().get("metadata") or {}).get("cellId")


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
    """A card has one output in its cell for itself, slots for what the job will show, and a fallback."""

    def __init__(self, first: Bundle) -> None:
        self._publisher = shell().display_pub
        self._name = f"nbexec-{uuid.uuid4().hex}"
        self._held = [first]
        self._fallback: Bundle | None = None
        self._publisher.publish(*first, transient={"display_id": f"{self._name}-0"})

    @property
    def slots(self) -> int:
        return len(self._held) - 1

    def extend(self, bundles: Sequence[Bundle] = (), *, room_for_more: bool = True) -> None:
        """Add outputs. This and `add_fallback` work only while the card's cell is running."""
        for bundle in (*bundles, *[_EMPTY] * (SLOTS - len(bundles) if room_for_more else 0)):
            self._held.append(bundle)
            self._send("display_data", self.slots, bundle)

    def add_fallback(self, fallback: Bundle | None) -> None:
        self._fallback = fallback or _EMPTY
        self._send("display_data", "fallback", self._fallback)

    def fill(self, bundles: Sequence[Bundle], fallback: Bundle | None = None, *, resend: bool = False) -> int:
        """Show these, from the card's own output down, and return the number of messages sent."""
        sent = 0
        for index, held in enumerate(self._held):
            wanted = bundles[index] if index < len(bundles) else _EMPTY
            if wanted != held or (resend and wanted is not _EMPTY):
                self._held[index] = wanted
                self._send("update_display_data", index, wanted)
                sent += 1
        if self._fallback and self._fallback != (fallback or _EMPTY):
            self._fallback = fallback or _EMPTY
            self._send("update_display_data", "fallback", self._fallback)
            sent += 1
        return sent

    def _send(self, kind: str, index: int | str, bundle: Bundle) -> None:
        data, metadata = bundle
        transient = {"display_id": f"{self._name}-{index}"}
        publisher = self._publisher
        if getattr(publisher, "session", None) is None:  # under %%capture
            publisher.publish(data, metadata, transient=transient, update=kind != "display_data")
            return
        # Publishing the usual way would flush the running cell's streams, and wait for that.
        content = {"data": data, "metadata": metadata, "transient": transient}
        publisher.session.send(
            publisher.pub_socket, kind, content, parent=publisher.parent_header, ident=publisher.topic
        )


def cancel_while_busy(button: Any, cancel: Callable[[], object] | None) -> None:
    """Let a click reach `cancel` even while a cell runs, when the kernel would leave it in the queue.

    The click is seen before its signature is checked. So it must name the button's random id, and can do
    nothing but cancel or stop. The kernel delivers it again later. None takes a button off the list.
    """
    global _intercepting
    if cancel is None:
        _cancels.pop(button.model_id, None)
        return
    _cancels[button.model_id] = cancel
    if not _intercepting:
        _intercepting = True
        waiting.on_tick.append(listen)
        with contextlib.suppress(AttributeError):  # another kernel: Interrupt still ends a wait
            _intercept_clicks(kernel())


def was_taken_early(button: Any) -> bool:
    """Tell whether a click has been acted on already.

    Call it once for each click that the kernel delivers.
    """
    count = _early_clicks.pop(button.model_id, 0)
    if count > 1:
        _early_clicks[button.model_id] = count - 1
    return count > 0


def _intercept_clicks(running: Any) -> None:
    stream = running.shell_stream
    deliver = private_names.zmq_receiver(stream)

    def receive(frames: list[Any]) -> Any:
        with contextlib.suppress(Exception):
            if _cancels:
                _, parts = running.session.feed_identities(frames, copy=False)
                if b'"comm_msg"' in parts[1].bytes:
                    content = json.loads(parts[4].bytes)
                    if content["comm_id"] in _cancels and content["data"]["content"]["event"] == "click":
                        _cancels[content["comm_id"]]()
                        _early_clicks[content["comm_id"]] += 1
        return deliver(frames)

    if deliver is None:
        return
    if thread := getattr(running, "shell_channel_thread", None):
        thread.io_loop.add_callback(lambda: stream.on_recv(receive, copy=False))
    else:
        stream.on_recv(receive, copy=False)


def listen() -> None:
    """Take the clicks that have come.

    Call this while waiting. ipykernel 6 reads its socket only on the thread that runs the cell.
    """
    running = kernel()
    if not _cancels or getattr(running, "shell_channel_thread", None):
        return
    if threading.current_thread() is threading.main_thread() and hasattr(running, "msg_queue"):
        import zmq

        running.shell_stream.flush(zmq.POLLIN)
