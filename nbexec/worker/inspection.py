"""A thread in the job's process answers `peek` and `stack`, while the job's code goes on."""

from __future__ import annotations

import _thread
import builtins
import contextlib
import faulthandler
import functools
import importlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbexec.errors import NbexecError
from nbexec.job_context.tracking import origins
from nbexec.serialization import exceptions, find_unpicklable
from nbexec.serialization.dumping import to_bytes
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import files, requests
from nbexec.store.attempt_files import STOP
from nbexec.worker import interrupts, stacks, tracebacks, watch
from nbexec.worker.attempt import Attempt

_TRIES = 5  # the code may change a container while it is being read

_own_threads: set[int] = set()
_stack_file: int | None = None
paired: dict[str, ObjectPairs] = {}  # a cell's copies of the kernel's objects


def start(attempt: Attempt) -> None:
    """Begin to answer questions to this attempt. A resident calls it for each job."""
    global _stack_file
    earlier, _stack_file = _stack_file, files.open_append(requests.stack_path(attempt.folder, attempt.number))
    faulthandler.register(stacks.SIGNAL, _stack_file, all_threads=True)
    if earlier is None:
        start_unlisted_thread(functools.partial(_serve, requests.look_interval(attempt.folder)))
    else:
        os.close(earlier)


def start_unlisted_thread(target: Callable[[], object]) -> None:
    """Start a thread that is in no list which the job's code may count or join."""
    _own_threads.add(_thread.start_new_thread(target, ()))


def note_cells() -> None:
    """Write the cells' numbers to the stack file, once the job's code is loaded."""
    if _stack_file is not None:
        with contextlib.suppress(OSError):
            os.write(_stack_file, stacks.header())


def _serve(pause: float) -> None:
    taken: set[str] = set()
    sleep = time.sleep
    while True:
        sleep(pause)
        if (attempt := Attempt.current) is None:
            continue
        with contextlib.suppress(OSError, NbexecError):  # the disk may be away for a while
            watch.tick()
            names = files.names_in(attempt.folder.path)
            if STOP in names and interrupts.has_own_handler():
                interrupts.acknowledge()
            for token, question in requests.questions(attempt.folder, names).items():
                if token in taken:
                    continue
                if question["do"] == "stack":
                    requests.answer(
                        attempt.folder, token, stacks.of_this_process(_own_threads).encode(errors="replace")
                    )
                elif question["do"] == "peek" and interrupts.has_begun:
                    taken.add(token)  # it gets a thread, since the expression may never end
                    _thread.start_new_thread(_peek, (attempt, token, question))


def _peek(attempt: Attempt, token: str, question: dict[str, Any]) -> None:
    _own_threads.add(_thread.get_ident())
    answer: tuple[bytes | None, exceptions.PackedError | None]
    for tries_left in reversed(range(_TRIES)):
        try:
            answer = _copy_of(question["expression"], question["aliases"]), None
        except BaseException as error:
            if tries_left and isinstance(error, RuntimeError) and "during iteration" in str(error):
                continue
            answer = None, (exceptions.pack(error, to_bytes), tracebacks.describe(error))
        break
    with contextlib.suppress(OSError):
        requests.answer(attempt.folder, token, pickle.dumps(answer, 5))
    _own_threads.discard(_thread.get_ident())


def _copy_of(expression: str, aliases: requests.Aliases) -> bytes:
    variables = _variables()
    for name in aliases.keys() - variables.keys():
        with contextlib.suppress(KeyError):
            variables[name] = _find(*aliases[name])
    try:
        value = eval(compile(expression, "<peek>", "eval", dont_inherit=True), variables)
    except NameError as error:
        error.args = (f"{error}. A job has the variables that its code uses, once it has set them.",)
        raise
    try:
        return to_bytes(value)
    except FAULTS:
        if culprit := find_unpicklable.find(expression, value, main_namespace()):
            raise NbexecError(f"{culprit}. Peek at a part of it, or at its repr().") from None
        raise


def _find(home: str, key: str | int) -> Any:
    if isinstance(key, int):
        return paired[home].objects[key]
    module = importlib.import_module(home)
    return getattr(module, key) if key else module


def _variables() -> dict[str, Any]:
    """Return what a peek sees. The outermost user's frame wins, so a name means the same at each peek."""
    stack = stacks.frames_from(sys._current_frames().get(threading.main_thread().ident or 0))  # noqa: SLF001
    frames = stack[stacks.first_of_the_code([each.f_code.co_filename for each in stack]) :]
    if not interrupts.is_running():
        frames = []
    main = main_namespace()
    users = [each for each in frames if each.f_globals is main or _is_in_users_module(each.f_globals)]
    variables: dict[str, Any] = {"__builtins__": builtins} | main
    for frame in reversed(users or frames[:1]):
        variables |= {**frame.f_globals, **variables} if frame.f_globals is not main else {}
        variables.update(frame.f_locals)
    return variables


def _is_in_users_module(names: dict[str, Any]) -> bool:
    name = str(names.get("__name__"))
    return name in sys.modules and origins.is_local(name, sys.modules[name])
