"""`breakpoint()` pauses a job in pdb, which talks through questions and answers in the job's folder."""

from __future__ import annotations

import io
import os
import pdb
import threading
import time
from types import FrameType
from typing import Any

from nbexec.errors import NbexecError
from nbexec.serialization import cell_sources
from nbexec.store import files, requests
from nbexec.store.requests import Phase
from nbexec.worker import interrupts, stacks
from nbexec.worker.attempt import Attempt, flush_streams

_QUICK_S = 0.03
_ATTENTIVE_S = 120.0  # after a command, the next is looked for quickly

_one_at_a_time = threading.RLock()
_taken: set[str] = set()


class _Stopped(BaseException):
    """pdb would swallow a KeyboardInterrupt at its prompt."""


class _Console(io.StringIO):
    """The answer to a command is all that pdb writes until it wants the next one."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self._attempt = attempt
        self._asker: str | None = None
        self.where = self.greeting = ""

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        folder, number = self._attempt.folder, self._attempt.number
        flush_streams()
        text = f"paused at a breakpoint in {self.where}. `%jobs debug {folder.id}` joins it"
        try:
            requests.write_notice(folder, number, Phase.PAUSED, text)
            self.reply(is_paused=True)
            while (line := self._next_question().get("line")) is None:  # someone joins
                self.write(self.greeting)
                self.reply(is_paused=True)
        except KeyboardInterrupt:
            raise _Stopped from None
        requests.clear_notice(folder, number)
        return f"{line}\n"

    def _next_question(self) -> dict[str, Any]:
        folder, began = self._attempt.folder, time.monotonic()
        while True:
            for token, question in requests.questions(folder).items():
                if question["do"] == "debug" and token not in _taken:
                    _taken.add(token)
                    self._asker = token
                    return question
            is_attentive = self._asker is not None and time.monotonic() - began < _ATTENTIVE_S
            time.sleep(_QUICK_S if is_attentive else requests.look_interval(folder))

    def reply(self, *, is_paused: bool) -> None:
        if self._asker:
            answer = files.encode({"text": self.getvalue(), "paused": is_paused})
            requests.answer(self._attempt.folder, self._asker, answer)
            self._asker = ""
        self.seek(0)
        self.truncate()


class _Debugger(pdb.Pdb):
    def __init__(self, attempt: Attempt) -> None:
        self._console = console = _Console(attempt)
        ours = ["nbexec.*", "IPython.*", "traitlets.*"]
        super().__init__(stdin=console, stdout=console, skip=ours, nosigint=True, readrc=False)
        self.use_rawinput = False

    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, at = super().get_stack(f, t)
        first = min(stacks.first_of_the_code([frame.f_code.co_filename for frame, _ in stack]), at)
        return stack[first:], at - first

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        file, text = frame_lineno[0].f_code.co_filename, super().format_stack_entry(frame_lineno, lprefix)
        return text.replace(file, f"<Cell {cell}>", 1) if (cell := cell_sources.label(file)) else text

    def postcmd(self, stop: bool, line: str) -> bool:
        self._note_place()
        return super().postcmd(stop, line)

    def preloop(self) -> None:
        self._note_place()
        super().preloop()

    def _note_place(self) -> None:
        if self.stack:
            frame, line = self.stack[-1]
            file = frame.f_code.co_filename
            cell = cell_sources.label(file)
            self._console.where = f"{f'Cell {cell}' if cell else os.path.basename(file)}, line {line}"
            entry = self.format_stack_entry(self.stack[self.curindex], pdb.line_prefix)
            self._console.greeting = f"> {entry}\n{self.prompt}"

    def interaction(self, frame: Any, traceback: Any) -> None:
        try:
            with _one_at_a_time:
                super().interaction(frame, traceback)
        except _Stopped:
            self.leave()
            raise KeyboardInterrupt from None
        if self.quitting or self.stoplineno == -1:  # else it is stepping, and has more to say
            self._console.reply(is_paused=False)

    # pdb keeps these among a frame's locals, which for a cell are its variables.

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        try:
            super().user_return(frame, return_value)
        finally:
            frame.f_globals.pop("__return__", None)

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        try:
            super().user_exception(frame, exc_info)
        finally:
            frame.f_globals.pop("__exception__", None)

    def leave(self) -> None:
        self.clear_all_breaks()
        self.set_continue()
        self._console.reply(is_paused=False)


_debuggers: dict[tuple[int, int], _Debugger] = {}  # by process and thread


def pause(attempt: Attempt, frame: FrameType) -> None:
    if not requests.is_reachable(attempt.folder, attempt.number):
        raise NbexecError(
            "breakpoint() cannot pause this job: its node does not see the job's folder, so nobody could "
            "join it. Run it locally or on a shared disk, or pass --env PYTHONBREAKPOINT=0."
        )
    interrupts.was_disturbed = True
    if (key := (os.getpid(), threading.get_ident())) not in _debuggers:
        _debuggers[key] = _Debugger(attempt)
        interrupts.on_end.append(lambda _: _debuggers.pop(key).leave())
    _debuggers[key].set_trace(frame)
