"""Hears of every system call that names a file, by a job and by all that it starts, before the call runs.

A seccomp filter has Linux stop each such call and ask an observer. That is a process of its own, since
compiled code may hold the job's interpreter. The filter cannot be removed, and its calls fail once nobody
answers. So the observer stays until the last process with the filter has gone, a job's daemons included.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import pickle
import re
import select
import signal
import socket
import stat
import struct
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol

from nbexec.observing import python_events
from nbexec.observing.crowds import Crowds
from nbexec.observing.ledger import Ledger, climbed_to, normalized
from nbexec.observing.uses import Use
from nbexec.store.trace import Trace

SWITCH = "NBEXEC_TRACE"  # 0 turns it off
#: A job tells the observer something, in order with its calls, by a look at a path below this one.
HINT = "/proc/nbexec/"


class _Path(NamedTuple):
    """One path among a call's arguments. The numbers are their positions."""

    use: Use | None  # None where the flags in the next argument tell it
    text: int | None  # None where the descriptor is all
    folder: int | None = None


_LOOK, _LOOK_AT = [_Path(Use.LOOK, 0)], [_Path(Use.LOOK, 1, 0)]
_MOVE_AT = [_Path(Use.MOVE, 1, 0), _Path(Use.DISCARD, 3, 2)]
# Each call has its number on x86-64 and on Arm, which lacks the older ones.
_CALLS: dict[str, tuple[int, int | None, list[_Path]]] = {
    "open": (2, None, [_Path(None, 0)]),
    "openat": (257, 56, [_Path(None, 1, 0)]),
    "openat2": (437, 437, [_Path(Use.UPDATE, 1, 0)]),
    "creat": (85, None, [_Path(Use.REWRITE, 0)]),
    "execve": (59, 221, [_Path(Use.READ, 0)]),
    "execveat": (322, 281, [_Path(Use.READ, 1, 0)]),
    "getdents": (78, None, [_Path(Use.LIST, None, 0)]),
    "getdents64": (217, 61, [_Path(Use.LIST, None, 0)]),
    "stat": (4, None, _LOOK),
    "lstat": (6, None, _LOOK),
    "newfstatat": (262, 79, _LOOK_AT),
    "statx": (332, 291, _LOOK_AT),
    "access": (21, None, _LOOK),
    "faccessat": (269, 48, _LOOK_AT),
    "faccessat2": (439, 439, _LOOK_AT),
    "readlink": (89, None, _LOOK),
    "readlinkat": (267, 78, _LOOK_AT),
    "chdir": (80, 49, _LOOK),
    "rename": (82, None, [_Path(Use.MOVE, 0), _Path(Use.DISCARD, 1)]),
    "renameat": (264, 38, _MOVE_AT),
    "renameat2": (316, 276, _MOVE_AT),
    "link": (86, None, [_Path(Use.READ, 0), _Path(Use.DISCARD, 1)]),
    "linkat": (265, 37, [_Path(Use.READ, 1, 0), _Path(Use.DISCARD, 3, 2)]),
    "symlink": (88, None, [_Path(Use.DISCARD, 1)]),
    "symlinkat": (266, 36, [_Path(Use.DISCARD, 2, 1)]),
    "unlink": (87, None, [_Path(Use.DISCARD, 0)]),
    "unlinkat": (263, 35, [_Path(Use.DISCARD, 1, 0)]),
    "rmdir": (84, None, [_Path(Use.DISCARD, 0)]),
    "mkdir": (83, None, [_Path(Use.MAKE, 0)]),
    "mkdirat": (258, 34, [_Path(Use.MAKE, 1, 0)]),
    "truncate": (76, 45, [_Path(Use.UPDATE, 0)]),
    "chmod": (90, None, [_Path(Use.UPDATE, 0)]),
    "fchmodat": (268, 53, [_Path(Use.UPDATE, 1, 0)]),
}
_FSTAT_FLAGS = {"newfstatat": 3, "statx": 2}  # with an empty path these are `fstat`, which is let through
_ASKS_PERMISSION = {"access": 1, "faccessat": 2, "faccessat2": 2}
_STARTING = ("execve", "execveat")
_MOST_MEMORIES = 64
# By machine: its column above, its name in a filter, and the number of `seccomp`.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_OLDEST_LINUX = (5, 8)  # which tells the observer that nobody is left

_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK, _AT_EMPTY_PATH, _AT_CWD = 0x7FFF0000, 0x7FC00000, 0x1000, -100
_NEW_LISTENER, _ALL_THREADS, _NOT_INTERRUPTED = 8, 1 | 16, 32
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NO_NEW_PRIVILEGES, _SET_PTRACER = 38, 0x59616D61
_REQUEST, _RESPONSE = struct.Struct("=QI4xi12x6q"), struct.Struct("=QqiI")

_libc = ctypes.CDLL(None, use_errno=True)


class Guard(Protocol):
    """Has a say in the calls of a job whose files may have yet to come."""

    def lacks(self, use: Use, path: str) -> bool: ...

    def bring(self, use: Use, path: str) -> None:
        """Make the call possible, or raise the OSError that it is to fail with."""


#: Makes the observer's ledger and guard for a job, from what `Observer.begin` was given.
Begin = Callable[[Any], tuple[Ledger, Guard | None]]


def _calls() -> dict[int, str]:
    column = _MACHINES[os.uname().machine][0]
    return {number: name for name, each in _CALLS.items() if type(number := each[column]) is int}


def is_available() -> bool:
    system = os.uname()
    if sys.platform != "linux" or system.machine not in _MACHINES or os.environ.get(SWITCH) == "0":
        return False
    return tuple(map(int, re.findall(r"\d+", system.release)[:2])) >= _OLDEST_LINUX


def _filter(with_looks: bool) -> bytes:
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _MACHINES[os.uname().machine][1]), (_RETURN, 0, 0, _ALLOW)]
    steps.append((_LOAD, 0, 0, 0))
    for number, name in _calls().items():
        if _CALLS[name][2][0].use is Use.LOOK and not (with_looks or name in _ASKS_PERMISSION):
            continue
        body = [(_RETURN, 0, 0, _ASK)]
        if name in _FSTAT_FLAGS:
            flags = (_LOAD, 0, 0, 16 + 8 * _FSTAT_FLAGS[name])
            body = [flags, (_IF_ANY, 0, 1, _AT_EMPTY_PATH), (_RETURN, 0, 0, _ALLOW), *body]
        steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, (_RETURN, 0, 0, _ALLOW)))


def _install(with_looks: bool) -> int:
    """Return the descriptor on which the calls are asked about, or -1."""
    steps = ctypes.create_string_buffer(text := _filter(with_looks))
    program = struct.pack("HP", len(text) // 8, ctypes.addressof(steps))
    for more in (_NOT_INTERRUPTED, 0):  # that one came with Linux 5.19
        for _ in range(2):
            flags = _NEW_LISTENER | _ALL_THREADS | more
            if (fd := _libc.syscall(_MACHINES[os.uname().machine][2], 1, flags, program)) >= 0:
                return int(fd)
            if ctypes.get_errno() != errno.EACCES:
                break
            _libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)  # all but root must give up set-uid programs
    return -1


class Observer:
    """The job's end, which stands for the ledger that the observer keeps. `session` is the observer's."""

    def __init__(self, channel: socket.socket, session: int, with_looks: bool) -> None:
        self.session, self._with_looks = session, with_looks
        self._channel, self._stream, self._lock = channel, channel.makefile("rb"), threading.Lock()

    @classmethod
    def start(cls, begin: Begin, *, with_looks: bool) -> Observer | None:
        """Start an observer, or return None where it cannot be. Call it before this process adopts orphans.

        Without `with_looks`, it hears only from Python code that a path was looked at, and costs less.
        """
        if not is_available():
            return None
        ours, theirs = socket.socketpair()
        with theirs:
            if (middle := os.fork()) == 0:
                _detach(theirs, begin)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(middle, 0)
        if pid := int.from_bytes(ours.recv(4), "little"):
            _allow_reading(pid)
            ours.sendall(b"?")
            if ours.recv(1) and (fd := _install(with_looks)) >= 0:
                # `send_fds` may import a module, and no file can be opened until the observer has this.
                ours.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))])
                os.close(fd)
                os.register_at_fork(after_in_child=lambda: _allow_reading(pid))
                return cls(ours, pid, with_looks)
        ours.close()
        return None

    def begin(self, job: Any) -> None:
        """Have it start a new ledger for this job."""
        self._ask("begin", job)

    def report(self, seconds: float, *, is_final: bool) -> Trace | None:
        """Do as `Ledger.report` does. After the final one, it lets all calls through."""
        return self._ask("report", (seconds, is_final))

    def _ask(self, what: str, argument: Any) -> Any:
        with self._lock:
            self._channel.sendall(pickle.dumps((what, argument)))
            return pickle.load(self._stream)

    def note(self, use: Use, path: str, patterns: Collection[str]) -> None:
        if use is Use.LIST and "*" not in patterns:
            _hint("patterns", "/".join(patterns))
        elif use is Use.LOOK and not self._with_looks:
            _hint("look", climbed_to.get(path, path))

    def forget_look(self, path: str) -> None:
        _hint("forget_look", path)

    def excuse_look(self, path: str) -> None:
        _hint("excuse_look", path)

    def blame_look(self, path: str) -> None:
        _hint("blame_look", path)

    def note_own_write(self, path: str) -> None:
        _hint("note_own_write", path)

    def ignore_this_thread(self, is_ignored: bool) -> None:
        _hint("ignore" if is_ignored else "heed")


def _allow_reading(observer: int) -> None:
    """Let the observer read this process's memory, which Yama, as on Ubuntu, allows only to ancestors."""
    _libc.prctl(_SET_PTRACER, observer, 0, 0, 0)


def _hint(what: str, text: str = "") -> None:
    with contextlib.suppress(ValueError):  # it has a null character
        os.access(f"{HINT}{what}:{text}", os.F_OK)


def _detach(channel: socket.socket, begin: Begin) -> NoReturn:
    """Become the observer. It is no child of the job's, whose code may wait for all of those."""
    try:
        job = os.getppid()
        if os.fork() == 0:
            os.setsid()
            for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(signum, signal.SIG_IGN)  # a scheduler sends these to every process of a job
            _keep_only(channel.fileno())
            channel.sendall(os.getpid().to_bytes(4, "little"))
            channel.recv(1)
            os.close(os.open(f"/proc/{job}/mem", os.O_RDONLY))
            channel.sendall(b".")
            if fds := socket.recv_fds(channel, 1, 1)[1]:
                with python_events.unseen():
                    _Server(fds[0], channel, begin, job).serve()
    finally:
        os._exit(0)


def _keep_only(fd: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for other in map(int, os.listdir("/proc/self/fd")):
        if other not in (fd, null):
            os.dup2(null, other)  # objects here still have these numbers, and may close them
    os.chdir("/")


class _Server:
    def __init__(self, fd: int, channel: socket.socket, begin: Begin, job: int) -> None:
        self._fd, self._channel, self._begin, self._job = fd, channel, begin, job
        self._programs: set[str] = set()
        self._calls = {number: (name, _CALLS[name][2]) for number, name in _calls().items()}
        self._ledger: Ledger | None = None
        self._guard: Guard | None = None
        self._crowds = Crowds(None)
        self._memories: dict[int, int] = {}  # a descriptor for each thread's
        self._ignored: set[int] = set()
        # By thread: what the folder that it opens next is listed for, and the same for the one that is open.
        self._next_patterns: dict[int, list[str]] = {}
        self._patterns: dict[int, list[str] | None] = {}
        with contextlib.suppress(OSError):  # from Linux 6.6, the two can take turns on one core
            fcntl.ioctl(fd, _SET_FLAGS, 1)

    def serve(self) -> None:
        """Answer calls and the job's questions until no process with the filter is left.

        It never waits to send. The thread that reads may need the lock of one whose call waits here.
        """
        poll, stream, unsent = select.poll(), self._channel.makefile("rb"), memoryview(b"")
        for each in (self._fd, self._channel):
            poll.register(each, select.POLLIN)
        while True:
            for fd, event in poll.poll():
                if fd != self._fd:
                    try:
                        unsent = unsent or memoryview(pickle.dumps(self._answer(*pickle.load(stream))))
                        with contextlib.suppress(BlockingIOError):
                            unsent = unsent[self._channel.send(unsent, socket.MSG_DONTWAIT) :]
                        poll.modify(fd, select.POLLOUT if unsent else select.POLLIN)
                    except Exception:  # the job has ended, but its daemons may go on
                        poll.unregister(fd)
                        self._channel.shutdown(socket.SHUT_WR)
                        self._ledger = self._guard = None
                elif event & select.POLLIN:
                    self._answer_call()
                else:
                    return

    def _answer(self, what: str, argument: Any) -> Trace | None:
        self._crowds.hand_over()
        self._close_memories()  # a thread's number may be given to another
        if what == "begin":
            self._ledger, self._guard = self._begin(argument)
            self._crowds = Crowds(self._ledger)
            self._ignored.clear()
            return None
        seconds, is_final = argument
        trace = self._ledger.report(seconds, is_final=is_final) if self._ledger else None
        if is_final:
            self._ledger = self._guard = None
        return trace

    def _answer_call(self) -> None:
        request = bytearray(_REQUEST.size)
        try:
            fcntl.ioctl(self._fd, _RECEIVE, request)
        except OSError:  # a signal has ended that call
            return
        key, thread, number, *args = _REQUEST.unpack(request)
        if ledger := self._ledger:
            try:
                uses = list(self._uses(ledger, thread, number, args))
                if (guard := self._guard) and any(guard.lacks(*each) for each in uses):
                    threading.Thread(target=self._bring, args=(key, guard, ledger, uses)).start()
                    return
                patterns = self._patterns.get(thread)
                for use, path in uses:
                    if use is not Use.READ and use is not Use.LOOK:
                        self._crowds.hand_over()
                    ledger.note(use, path, ("*",) if patterns is None else patterns)
            except (FileNotFoundError, ProcessLookupError):  # the process is gone, or its descriptor is bad
                pass
            except Exception:  # as when its memory may not be read. The call must go on whatever happens
                ledger.note_unseen(ledger.root)
        self._respond(key)

    def _bring(self, key: int, guard: Guard, ledger: Ledger, uses: list[tuple[Use, str]]) -> None:
        error = errno.EACCES
        try:
            with python_events.unseen(), contextlib.suppress(OSError):
                for use, path in uses:
                    guard.bring(use, path)
                    ledger.note(use, path)
                error = 0
        finally:
            self._respond(key, error)

    def _respond(self, key: int, error: int = 0) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._fd, _SEND, _RESPONSE.pack(key, 0, -error, not error))

    def _uses(self, ledger: Ledger, thread: int, number: int, args: list[int]) -> Iterator[tuple[Use, str]]:
        name, paths = self._calls[number]
        for use, position, folder in paths:
            path = "" if position is None else self._read_text(thread, args[position])
            if path.startswith(HINT):
                self._follow_hint(ledger, thread, *path.removeprefix(HINT).split(":", 1))
            if path.startswith(("/proc/", "/sys/")) or thread in self._ignored:
                return
            flags = 0
            if use is None:
                assert position is not None
                flags = args[position + 1]
                use = Use.LOOK if flags & os.O_PATH else Use.of_flags(flags)
                self._patterns[thread] = self._next_patterns.pop(thread, None)
            elif self._guard and name in _ASKS_PERMISSION and args[_ASKS_PERMISSION[name]] & 7:
                use = Use.READ  # a file that has yet to come has no permissions
            if path[:1] != "/":
                fd = _AT_CWD if folder is None else ctypes.c_int(args[folder]).value
                start = os.readlink(f"/proc/{thread}/cwd" if fd == _AT_CWD else f"/proc/{thread}/fd/{fd}")
                path = f"{start}/{path}"
            if name in _STARTING:
                self._close_memories()
                if path not in self._programs:
                    self._programs.add(path)
                    _warn_if_set_uid(path, self._job)
            elif not self._guard and self._is_queued(use, path):
                continue
            if path[:1] == "/":
                yield use, (path := normalized(path))
                if use is Use.UPDATE and flags & os.O_CREAT and not os.path.exists(path):
                    yield Use.CREATE, path

    def _is_queued(self, use: Use, path: str) -> bool:
        if use is Use.READ:
            return self._crowds.queues_read(path)
        return use is Use.LOOK and self._crowds.queues_look(path)

    def _follow_hint(self, ledger: Ledger, thread: int, what: str, text: str) -> None:
        if what.endswith("_look") or what == "note_own_write":
            self._crowds.hand_over()
        if what == "patterns":
            self._next_patterns[thread] = text.split("/") if text else []
        elif what == "look":
            ledger.note(Use.LOOK, normalized(text))
        elif what in ("forget_look", "excuse_look", "blame_look", "note_own_write"):
            getattr(ledger, what)(text)
        elif what == "ignore":
            self._ignored.add(thread)
        elif what == "heed":
            self._ignored.discard(thread)

    def _read_text(self, thread: int, address: int) -> str:
        if (fd := self._memories.get(thread)) is None:
            if len(self._memories) == _MOST_MEMORIES:
                self._close_memories()
            fd = self._memories[thread] = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
        try:
            text, end, _ = os.pread(fd, 256, address).partition(b"\0")
            return os.fsdecode(text if end else os.pread(fd, 4096, address).partition(b"\0")[0])
        except OSError:  # the address is bad, and the call fails by itself
            raise FileNotFoundError from None

    def _close_memories(self) -> None:
        while self._memories:
            os.close(self._memories.popitem()[1])


def _warn_if_set_uid(program: str, job: int) -> None:
    with contextlib.suppress(OSError):
        if not (os.geteuid() and os.stat(program).st_mode & (stat.S_ISUID | stat.S_ISGID)):
            return
        with open(f"/proc/{job}/fd/2", "a") as log:
            log.write(
                f"nbexec: {program} runs without its set-uid rights while this job's system calls are "
                f"observed. If it needs them, add --env {SWITCH}=0.\n"
            )
