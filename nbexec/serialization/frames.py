"""A failed job's frames as data, and as real frames again for a debugger."""

from __future__ import annotations

import ast
import inspect
import linecache
import reprlib
import sys
import time
import traceback
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbexec.serialization import cell_sources, code, owned
from nbexec.serialization.buffers import Counter
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import FAULTS, type_name
from nbexec.serialization.loading import Loader
from nbexec.serialization.message import Message
from nbexec.serialization.namespace import is_sendable, main_namespace
from nbexec.serialization.pickling import TooLarge, trial
from nbexec.store import Blobs, Payload
from nbexec.system.units import format_size

LIMIT = 64 << 20
_PATIENCE_S = 5.0
_AT_EACH_END = 40  # frames, of a deep recursion
_SHELLS_OWN = {"In", "Out", "exit", "quit", "get_ipython", "open", "_", "_ih", "_oh", "_dh"}


class _Short(reprlib.Repr):
    def repr_bytes(self, value: bytes | bytearray, level: int) -> str:
        """Cut the bytes before they are spelled out, which reprlib would do the other way round."""
        room = self.maxother
        return self.repr_instance(value if len(value) <= 2 * room else value[:room] + value[-room:], level)

    repr_bytearray = repr_bytes


_SHORT = _Short()
_SHORT.maxother = _SHORT.maxstring = 400


@dataclass
class Frame(Message):
    file: str
    source: str  # the blob with the file's text
    function: str
    first_line: int
    line: int
    module: str
    arguments: list[str]
    variables: dict[str, int]  # each local's place among the values
    globals: dict[str, int]  # those of the notebook that its code reads


class Text:
    """Stands for a value that could not travel."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this value is here only as text: {self._text}")


class _Values:
    """Keeps values while they fit, in the order that they are offered."""

    def __init__(self) -> None:
        self.places: dict[int, int] = {}
        self.kept: dict[int, Any] = {}
        self.texts: list[str] = []
        self._room, self._deadline = LIMIT, time.monotonic() + _PATIENCE_S
        self._counted: dict[int, Any] = {}  # all that the kept values hold, such as a model's layers
        self._alive: list[Any] = []

    def add(self, value: Any) -> int:
        if id(value) not in self.places:
            self._alive.append(value)
            place = self.places[id(value)] = len(self.texts)
            why = self._why_not(value)
            if not why:
                self.kept[place] = value
            self.texts.append(f"{_text_of(value)}  [only text: {why}]" if why else f"<{type_name(value)}>")
        return self.places[id(value)]

    def _why_not(self, value: Any) -> str:
        if type(value) in (int, float, bool, type(None)):
            return ""
        if time.monotonic() > self._deadline:
            return "packing the frames took too long"
        buffers = Counter()
        try:
            pickler, size = trial(value, main_namespace(), buffers, [*self._counted.values()], self._room)
            if size + buffers.size > self._room:
                raise TooLarge
        except TooLarge:
            return f"the frames may have {format_size(LIMIT)} in all"
        except FAULTS:
            return "it cannot be pickled"
        self._room -= size + buffers.size
        if buffers.size:
            self._counted |= {id(each): each for _, each in pickler.memo.copy().values()}
        return ""


def _text_of(value: Any) -> str:
    try:
        return _SHORT.repr(value)
    except FAULTS:
        return f"<{type_name(value)}>"


def _is_users(frame: types.FrameType) -> bool:
    return frame.f_globals is main_namespace() or owned.is_users(frame.f_globals.get("__name__"))


def _variables(frame: types.FrameType) -> tuple[dict[str, Any], dict[str, Any]]:
    own, outer = dict(frame.f_locals), frame.f_globals
    if outer is not main_namespace():
        return {} if frame.f_locals is outer else own, {}
    if frame.f_locals is outer:
        named = (n for n in own if isinstance(n, str) and n not in _SHELLS_OWN and is_sendable(n, outer))
        return {name: own[name] for name in named if not name.startswith("__")}, {}
    return own, {n: outer[n] for n in code.global_names(frame.f_code)[0] if is_sendable(n, outer)}


def pack(trace: types.TracebackType | None, blobs: Blobs) -> Payload:
    steps = list(traceback.walk_tb(trace))
    del steps[_AT_EACH_END:-_AT_EACH_END]
    values, frames = _Values(), {}
    # The room goes to the user's own frames first, from the error outwards.
    for depth, (frame, line) in sorted(enumerate(steps), key=lambda e: (not _is_users(e[1][0]), -e[0])):
        its, (own, outer) = frame.f_code, _variables(frame)
        text = "".join(linecache.getlines(its.co_filename, frame.f_globals))
        cell, given = cell_sources.label(its.co_filename), inspect.getargs(its)
        frames[depth] = Frame(
            f"<Cell {cell}>" if cell else its.co_filename,
            blobs.put(text.encode(errors="replace") or b"\n"),
            its.co_name,
            its.co_firstlineno,
            line or its.co_firstlineno,
            str(frame.f_globals.get("__name__")),
            [name for name in (*given.args, given.varargs, given.varkw) if name and name in own],
            {name: values.add(value) for name, value in own.items()},
            {name: values.add(value) for name, value in outer.items()},
        )
    dump = Dump(blobs, main_namespace(), with_globals=False).write(values.kept)
    whole = Frames([frames[depth].to_dict() for depth in sorted(frames)], dump.finish(), values.texts)
    return Payload(whole.dumps(), (*dump.blobs, *{frame.source for frame in frames.values()}))


@dataclass
class Frames(Message):
    frames: list[dict[str, Any]]  # the outermost is first
    packed: Sequence[Any]  # the values that travel, by place
    texts: list[str]  # of all values

    def sources(self, blobs: Blobs) -> dict[str, str]:
        return {each.file: blobs.read(each.source).decode() for each in map(Frame.from_dict, self.frames)}

    def rebuild(self, blobs: Blobs) -> types.TracebackType | None:
        values, trace = list(self._values(blobs)), None
        frames = [*map(Frame.from_dict, self.frames)]
        notebook: dict[str, Any] = {"__name__": "__main__"}
        for each in frames:
            shared = each.variables if each.function == "<module>" else each.globals
            notebook |= {name: values[place] for name, place in shared.items()}
        for each in reversed(frames):
            module = getattr(sys.modules.get(each.module), "__dict__", {"__name__": each.module})
            own = {name: values[place] for name, place in each.variables.items()}
            step = _run_stub(each, notebook if each.module == "__main__" else dict(module), own)
            trace = types.TracebackType(trace, step.tb_frame, step.tb_lasti, each.line)
        return trace

    def _values(self, blobs: Blobs) -> Iterator[Any]:
        loader = Loader(blobs, main_namespace())
        loaded = loader.load(self.packed, tolerant=True)
        for place, text in enumerate(self.texts):
            if place not in loaded:
                yield Text(text)
            elif why := loader.broken and loader.broken.inside(loaded[place], 50):
                yield Text(f"{text}  [only text: {why}]")
            else:
                yield loaded[place]


def _run_stub(frame: Frame, outer: dict[str, Any], own: dict[str, Any]) -> types.TracebackType:
    """Make a frame in the only way: run code that has the original's name, line and arguments."""
    arguments = [name for name in frame.arguments if name.isidentifier()]
    is_function = frame.function != "<module>"
    tree = ast.parse(f"def stub({', '.join(arguments)}): 1 / 0" if is_function else "1 / 0")
    for node in ast.walk(tree):
        line = frame.first_line if isinstance(node, ast.FunctionDef | ast.arg) else frame.line
        vars(node).update(lineno=line, end_lineno=max(line, frame.line), col_offset=0, end_col_offset=0)
    stub = compile(tree, frame.file, "exec", dont_inherit=True)
    if is_function:
        inner = next(each for each in stub.co_consts if isinstance(each, types.CodeType))
        stub = inner.replace(co_name=frame.function)
    try:
        types.FunctionType(stub, outer)(*map(own.get, arguments))
    except ZeroDivisionError as error:
        step = error.__traceback__.tb_next  # type: ignore[union-attr]
    assert step
    step.tb_frame.f_locals.update(own)
    return step
