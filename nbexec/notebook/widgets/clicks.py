"""Makes a click mean what the user saw: it acts at once while a cell runs, and a double one acts once.

A kernel leaves a widget's messages in its queue until the running cell ends. So those for the controls that
`take_early` was given are taken as they arrive. The kernel gets a blank message in the place of each.
"""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from nbexec.client import callbacks, waiting
from nbexec.notebook.widgets import frontend
from nbexec.system import private_names

DOUBLE_CLICK_S = 2.0  # also a slow one

_CLICK = {"method": "custom", "content": {"event": "click"}}
_BLANK = {"method": "custom", "content": {}}

_early: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # by comm id
_last_act = -math.inf


def last_act() -> float:
    """Return when a click last acted on a job. For a while, no other button may take that one's place."""
    return _last_act


def once(action: Callable[[], object], form: Callable[[], object] = lambda: None) -> Callable[[], None]:
    """Wrap what a button does to a job, so that the second half of a double click does nothing.

    A click counts all the same if `form` returns something else than it did for the one before.
    """
    ended, filled = -math.inf, None

    def act() -> None:
        global _last_act
        nonlocal ended, filled
        if time.monotonic() < ended + DOUBLE_CLICK_S and form() == filled:
            return
        _last_act = time.monotonic()
        try:
            action()
        finally:
            ended = _last_act = time.monotonic()  # the second half may have waited for a slow first
            filled = form()

    return act


def take_early(control: Any) -> Any:
    """Let a button or a field work while a cell runs. What it does must be safe on any thread."""
    _early[control.model_id] = control
    if _listen not in waiting.on_tick:
        waiting.on_tick.append(_listen)
        with contextlib.suppress(AttributeError):  # another kernel: Interrupt still ends a wait
            _intercept(frontend.kernel())
    return control


def _intercept(kernel: Any) -> None:
    stream = kernel.shell_stream
    deliver = private_names.zmq_receiver(stream)

    def receive(frames: list[Any]) -> Any:
        with contextlib.suppress(Exception):  # the kernel reports a message that is no good
            frames = _take(kernel, frames)
        return deliver(frames)

    if deliver is None:
        return
    if thread := getattr(kernel, "shell_channel_thread", None):
        thread.io_loop.add_callback(lambda: stream.on_recv(receive, copy=False))
    else:
        stream.on_recv(receive, copy=False)


def _take(kernel: Any, frames: list[Any]) -> list[Any]:
    """Act on a message if it is for one of our controls. Return what the kernel is to get."""
    import zmq

    session = kernel.session
    senders, parts = session.feed_identities(frames, copy=False)
    if b'"comm_msg"' not in parts[1].bytes:
        return frames
    content = json.loads(parts[4].bytes)
    control, data = _early.get(content["comm_id"]), content["data"]
    if control is None or not (data == _CLICK or data["method"] == "update"):
        return frames
    message = session.deserialize(parts, copy=False)  # this checks its signature
    message["content"]["data"] = _BLANK
    try:
        if data == _CLICK:
            control.click()
        else:
            control.set_state(data["state"])
            # The page holds back a field's next value until it hears that this one was dealt with.
            for state in ("idle", "busy"):
                session.send(kernel.iopub_socket, "status", {"execution_state": state}, parent=message)
    except Exception:
        callbacks.log.exception("nbexec could not act on a widget's message")
    return [*map(zmq.Frame, session.serialize(message, ident=senders))]


def _listen() -> None:
    """Take the clicks that come during a wait. ipykernel 6 reads its socket only on the cell's thread."""
    kernel = frontend.kernel()
    if getattr(kernel, "shell_channel_thread", None) or not hasattr(kernel, "msg_queue"):
        return
    if threading.current_thread() is threading.main_thread():
        import zmq

        kernel.shell_stream.flush(zmq.POLLIN)
