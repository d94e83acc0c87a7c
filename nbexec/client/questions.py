"""Asks a running job for a value, its stacks or its debugger's next words, and waits for the answer."""

from __future__ import annotations

import ast
import contextlib
import json
import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any, NamedTuple

from nbexec.client import control, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.serialization import exceptions
from nbexec.serialization.dumping import from_bytes
from nbexec.store import job_kinds, requests

_QUICKEST_S, _SLOWEST_S = 0.01, 0.25
_STACK_S = 60.0
_MOST_STACKS = 8

#: The notebook sets this. Given a job's id and some names, it says where that job has their objects.
find_aliases: Callable[[str, Iterable[str]], requests.Aliases] | None = None


class JobEnded(NbexecError):
    """The job ended before it answered."""


class DebuggerReply(NamedTuple):
    text: str  # it ends with the prompt, while the job is paused
    paused: bool


def _ask(job: JobHandle, verb: str, question: dict[str, Any], timeout: float | None) -> bytes:
    _check(job, verb)
    began, token = time.monotonic(), requests.ask(job.folder, question)
    try:
        control.tell([job])
        while True:
            has_ended = job.ended  # it may answer and end at once
            if (answer := requests.read_answer(job.folder, token)) is not None:
                return answer
            if has_ended:
                _check(job, verb)
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                why = job.reason or "compiled code may hold its interpreter, which `stack()` would show"
                raise FutureTimeout(f"{job.title} gave no answer in {timeout:g} s: {why}.")
            waiting.block([job], min(max(waited / 10, _QUICKEST_S), _SLOWEST_S))
            waiting.tick()
    finally:
        requests.withdraw(job.folder, token)


def _check(job: JobHandle, verb: str) -> None:
    watcher.refresh([job])
    lead, kind = f"Cannot {verb} job {job.record.name!r} ({job.id})", job_kinds.of(job.record)
    if job.state.final:
        advice = "`%jobs debug` opens its frames" if job.state == "failed" else "`result()` has what it left"
        raise JobEnded(f"{lead}: it has ended ({job.state}). {advice}.")
    if not kind.holds_code:
        raise NbexecError(f"{lead}: it is a program, not Python code. Its output is in `stdout`.")
    if not job.scan.started:
        raise NbexecError(
            f"{lead}: it is {job.state}, and has not started. `wait('running')` waits for that."
        )
    control.check_reachable(job, verb)


def peek(job: JobHandle, expression: str, timeout: float | None) -> Any:
    if not isinstance(expression, str):
        raise TypeError(
            f"peek takes an expression as text, as in peek('losses[-5:]'), not {expression!r:.60}."
        )
    tree = ast.parse(expression := expression.strip(), "<peek>", "eval")
    names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    aliases = find_aliases(job.id, names) if find_aliases else {}
    question = {"do": "peek", "expression": expression, "aliases": aliases}
    value, error = pickle.loads(_ask(job, "peek into", question, timeout))
    if error:
        raise exceptions.rebuild(error[0], from_bytes, error[1])
    return from_bytes(value)


def stack(job: JobHandle) -> str:
    return _ask(job, "show the stack of", {"do": "stack"}, _STACK_S).decode()


def stacks(jobs: Sequence[JobHandle]) -> str:
    """Return a job's stacks, or those of the first few items of a sweep that are running."""
    running = [job for job in jobs if job.state == "running"]
    if len(jobs) == 1 or not running:
        return stack(jobs[0]).rstrip()
    parts = []
    for job in running[:_MOST_STACKS]:
        with contextlib.suppress(JobEnded):
            parts.append(f"--- {job.record.name}\n{stack(job).rstrip()}")
    more = [f"... and {len(running) - _MOST_STACKS} more that run."] if running[_MOST_STACKS:] else []
    return "\n".join(parts + more)


def debug(job: JobHandle, line: str | None) -> DebuggerReply:
    """Give a paused job's debugger a command or, with None, ask where it stands."""
    return DebuggerReply(**json.loads(_ask(job, "debug", {"do": "debug", "line": line}, None)))
