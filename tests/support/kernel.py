"""A real IPython kernel, driven as a front end would drive it.

with Kernel(tmp_path) as kernel:
    kernel.run("%%submit\\ny = 1 + 1")
    assert kernel.value("y") == 2
"""

from __future__ import annotations

import ast
import json
import os
import queue
import re
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OUTPUTS = ("stream", "display_data", "update_display_data", "execute_result", "error")
_RESET = """\
def _cancel_new_jobs(seen):
    from nbexec.store import job_kinds
    from nbexec import store
    from nbexec.client import job, lookup
    here = store.current_store()
    new = [store.JobFolder(here, each) for each in (here.ids() if here.check() else ()) if each not in seen]
    seen.update(folder.id for folder in new)
    kinds = {{folder: job_kinds.of(folder.record) for folder in new if folder.exists()}}
    for folder in sorted(kinds, key=lambda each: (not kinds[each].is_service, each.record.created)):
        if not kinds[folder].is_errand:
            lookup.as_seen(job.open_job(folder)).cancel()
_cancel_new_jobs(vars(get_ipython()).setdefault("jobs_of_earlier_tests", set()))
__import__("os").chdir({folder!r})
get_ipython().reset(new_session=False)
__import__("gc").freeze()  # or each reset would walk all the libraries again
get_ipython().run_line_magic("unload_ext", "nbexec")
get_ipython().run_line_magic("load_ext", "nbexec")
"""


def _text_of(messages: list[dict[str, Any]]) -> str:
    def strings(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [text for key, item in value.items() for text in (key, *strings(item))]
        if isinstance(value, list):
            return [text for item in value for text in strings(item)]
        return [str(value)]

    shown = (m["content"] for m in messages if m["msg_type"] in (*_OUTPUTS, "comm_open", "comm_msg"))
    return _COLOUR.sub("", "\n".join(text for content in shown for text in strings(content)))


@dataclass
class Cell:
    """One request, with the messages whose parent it is, and those of its widgets."""

    code: str
    id: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    reply: dict[str, Any] | None = None
    idle: bool = False

    @property
    def ok(self) -> bool:
        return self.reply is not None and self.reply["status"] == "ok"

    @property
    def error(self) -> str:
        """Name, value and traceback; empty if there was no error."""
        if self.reply is None or self.reply["status"] != "error":
            return ""
        lines = [f"{self.reply['ename']}: {self.reply['evalue']}", *self.reply["traceback"]]
        return _COLOUR.sub("", "\n".join(lines))

    @property
    def outputs(self) -> list[dict[str, Any]]:
        return [{"type": m["msg_type"], **m["content"]} for m in self.messages if m["msg_type"] in _OUTPUTS]

    def _stream(self, name: str) -> str:
        return "".join(o["text"] for o in self.outputs if o["type"] == "stream" and o["name"] == name)

    @property
    def stdout(self) -> str:
        return self._stream("stdout")

    @property
    def stderr(self) -> str:
        return self._stream("stderr")

    @property
    def text(self) -> str:
        """All that it showed, with the keys of bundles and the states of widgets."""
        return _text_of(self.messages)


class Kernel:
    """Runs in `folder`, with its store in `folder/.nbexec` unless `env` says otherwise."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        env: dict[str, str] | None = None,
        load: bool = True,
        python: str = sys.executable,
    ) -> None:
        self.folder = Path(folder)
        self.messages: list[dict[str, Any]] = []  # everything from iopub
        self._cells: dict[str, Cell] = {}
        self._makers: dict[str, str] = {}  # the request that made each widget
        self._before_reset: set[str] = set()  # their cards may still speak
        self._load = load
        self._python = python
        own = {"NBEXEC_HOME": str(self.folder / ".nbexec"), "IPYTHONDIR": str(self.folder / ".ipython")}
        self._env = {**os.environ, **own, **(env or {})}
        self._env.pop("PYTEST_CURRENT_TEST", None)  # or ipykernel would not capture file descriptors
        self._launch()

    def _launch(self) -> None:
        # Another process can take a TCP port between its choice and the kernel's start, which then hangs.
        self.manager = KernelManager(transport="ipc", ip=f"/tmp/nbx-kernel-{os.urandom(8).hex()}")
        argv = [self._python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(
            argv=[*argv, "--HistoryManager.enabled=False"], language="python"
        )
        self.manager.start_kernel(cwd=str(self.folder), env=self._env)
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        try:
            self.client.wait_for_ready(120)
        except BaseException:
            self.close()
            raise
        if self._load:
            self.run("%load_ext nbexec")

    def __enter__(self) -> Kernel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self.manager.provisioner.pid

    def start(self, code: str, *, cell_id: str | None = None, headless: bool = False, **more: Any) -> Cell:
        """Send a cell without waiting. `headless` makes the request look like one of nbconvert's."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": not headless}
        metadata = more.pop("metadata", {} if headless else {"cellId": cell_id or os.urandom(4).hex()})
        content |= {"user_expressions": {}, "stop_on_error": False, **more}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        cell = self._cells[request["header"]["msg_id"]] = Cell(code, request["header"]["msg_id"])
        self.client.shell_channel.send(request)
        return cell

    def finish(self, cell: Cell, timeout: float = 120) -> Cell:
        self.until(lambda: cell.idle, timeout, f"the end of:\n{cell.code}")
        while cell.reply is None:
            self._take_reply(timeout)
        return cell

    def run(self, code: str, *, check: bool = True, timeout: float = 120, **options: Any) -> Cell:
        """Run a cell to its end. Unless `check` is false, it must succeed."""
        cell = self.finish(self.start(code, **options), timeout)
        assert cell.ok or not check, f"This cell failed:\n{code}\n{cell.error}"
        return cell

    def value(self, expression: str, **options: Any) -> Any:
        """Of an expression whose repr is a literal, in a plain cell: it waits as any other would."""
        cell = self.run(f"display({{'text/x-value': repr(({expression}))}}, raw=True)", **options)
        (text,) = (o["data"]["text/x-value"] for o in cell.outputs if "text/x-value" in o.get("data", ()))
        return ast.literal_eval(text)

    def until(self, condition: Callable[[], Any], timeout: float = 60, what: str = "a condition") -> Any:
        """Take in messages until the condition holds."""
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Waited {timeout} s for {what}\nLast shown: {self.text[-2000:]}")
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                assert self.manager.is_alive(), f"The kernel died before {what}"
                continue
            # A widget's update names the latest request, whichever cell shows the widget.
            request = message["parent_header"].get("msg_id")
            if message["msg_type"] in ("comm_open", "comm_msg"):
                request = self._makers.setdefault(message["content"]["comm_id"], request)
            if request in self._before_reset:
                continue
            self.messages.append(message)
            if cell := self._cells.get(request):
                cell.messages.append(message)
                cell.idle |= message["content"].get("execution_state") == "idle"
        return result

    def _take_reply(self, timeout: float) -> dict[str, Any]:
        message = self.client.get_shell_msg(timeout=timeout)
        if cell := self._cells.get(message["parent_header"].get("msg_id")):
            cell.reply = message["content"]
        return message

    def ask(self, request_id: str) -> dict[str, Any]:
        """The reply to a request made through `client`, such as `client.complete(...)`."""
        while (message := self._take_reply(60))["parent_header"].get("msg_id") != request_id:
            pass
        return message["content"]

    @property
    def text(self) -> str:
        """All that has reached the front end, widgets included."""
        return _text_of(self.messages)

    def shows(self, pattern: str, timeout: float = 60) -> None:
        """Wait until text that matches has reached the front end."""
        self.until(lambda: re.search(pattern, self.text), timeout, repr(pattern))

    @property
    def widgets(self) -> dict[str, dict[str, Any]]:
        """The state of each widget, by comm id, as a front end would have it now."""
        states: dict[str, dict[str, Any]] = {}
        for message in self.messages:
            if message["msg_type"] in ("comm_open", "comm_msg"):
                state = message["content"]["data"].get("state", {})
                states.setdefault(message["content"]["comm_id"], {}).update(json.loads(json.dumps(state)))
        return states

    def send_to_widget(self, comm_id: str, data: dict[str, Any]) -> None:
        self.client.shell_channel.send(
            self.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
        )

    def click(self, comm_id: str) -> None:
        self.send_to_widget(comm_id, {"method": "custom", "content": {"event": "click"}})

    def converse(self, code: str, *lines: str) -> Cell:
        """Run a cell, and answer its prompts with these lines."""
        cell = self.start(code)
        for line in lines:
            self.until(lambda: self.client.stdin_channel.msg_ready() or cell.idle, what="a prompt")
            assert not cell.idle, f"No prompt came for {line!r}:\n{cell.text}"
            self.client.stdin_channel.get_msg()
            self.client.input(line)
        return self.finish(cell)

    def interrupt(self) -> None:
        self.manager.interrupt_kernel()

    def reset(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Cancel every job and empty the namespace, for another test. The store and the imports stay."""
        self.folder = Path(folder or self.folder)
        self.run(_RESET.format(folder=str(self.folder)), silent=True)
        self._before_reset.update(self._cells)
        self.messages.clear()
        self._cells.clear()

    def restart(self, *, kill: bool = False, load: bool | None = None) -> None:
        """A new kernel in the same folder. With `kill`, the old one gets SIGKILL."""
        if kill:
            os.kill(self.pid, signal.SIGKILL)
        self.close(now=kill)
        self.messages.clear()
        self._load = self._load if load is None else load
        self._launch()

    def close(self, *, now: bool = True) -> None:
        """Jobs live on, as they would for a user."""
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=now)
