"""`Executor` runs functions, maps, sweeps and commands as jobs."""

from __future__ import annotations

import collections
import concurrent.futures
import copy
import dataclasses
import functools
import inspect
import itertools
import json
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, TracebackType
from typing import Any, NoReturn

from nbexec.cells.analysis import named_files
from nbexec.client import callbacks, control, remote_inputs, residents, submission, waiting
from nbexec.client.group import JobGroup, on_retry, submit_group
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, job_for, pickled
from nbexec.client.provenance import Origin, origins_of_calls
from nbexec.client.submission import MAX_SWEEP_ITEMS, Task
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.configuration.options import PARSERS, Options, parse
from nbexec.errors import SubmitError, warn
from nbexec.functions.packing import Call, ResultOf, pack_calls
from nbexec.job_context import shipping
from nbexec.job_context.shipping import Named
from nbexec.serialization.namespace import main_namespace
from nbexec.store import Payload, Store, current_store, digest, job_kinds, layout
from nbexec.worker.reuse import Basis

MAX_MAP_ITEMS = 10_000_000
_BATCHES_PER_SLOT = 4  # more evens out slow items; fewer costs less
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_CONTAINERS = (list, tuple, dict)
# With jobs in them, these arguments arrive as lists.
_LISTED: tuple[type, ...] = (set, frozenset, collections.deque, type({}.values()))


class Executor(concurrent.futures.Executor):
    """An executor runs functions as jobs. Its keywords are the options of `%%submit`."""

    def __init__(self, *unnamed: NoReturn, **options: Any) -> None:
        if unnamed:
            meant = "backend" if isinstance(unnamed[0], str) else "limit"
            raise TypeError(f"Executor takes its options by name, as in Executor({meant}={unnamed[0]!r}).")
        self._layers = [parse(options)]
        self._ancestors: list[Executor] = []  # those that it came from through `options`
        self._limit_key = Store.new_id() if "limit" in options else None
        self._begin()

    def _begin(self) -> None:
        self._jobs: dict[Job, None] = {}
        self._lock = threading.Lock()
        self._open = True
        self._options = submission.prepare(config.combine(self._layers))
        if self._options.on:
            residents.check(self._options)
        if self._options.after:  # names mean what they mean now
            self._layers.append({"after": self._options.after})
        if self._options.backend == "local" and not self._options.host:
            submission.warm_up()

    def options(self, **options: Any) -> Executor:
        """Return an executor with these options on top of this one's. Its jobs count as this one's too."""
        derived = copy.copy(self)
        derived._layers = [*self._layers, parse(options)]
        derived._ancestors = [*self._ancestors, self]
        if "limit" in options:
            derived._limit_key = Store.new_id()
        derived._begin()
        return derived

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job:
        """Run `fn(*args, **kwargs)` as a job. A Job among the arguments stands for its result."""
        options = self._prepare()
        return self._keep([_submit(fn, (args, kwargs), options, self._limit_key)])[0]

    def sweep(self, fn: Callable[..., Any], /, *iterables: Iterable[Any]) -> JobGroup:
        """Submit one job per item or, with several iterables, per tuple of their items, as in `map`."""
        options = self._prepare()
        calls = _calls(iterables, MAX_SWEEP_ITEMS, "A sweep", " Use `map`, which batches items.")
        with current_store().blobs.staging(), residents.visit(options) as visit:
            group = submit_group(_tasks(fn, calls, visit), visit.start(), self._limit_key)
        self._keep(group)
        on_retry(group, self._keep)
        return group

    def map(  # type: ignore[override]
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """Work as the standard `map` does, but batch items into few jobs unless `chunksize` sets the size.

        All items are submitted at once, whatever `buffersize` says.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if chunksize is not None and chunksize < 1:
            raise ValueError("chunksize must be 1 or more.")
        options = self._prepare()
        if options.keep_going and "keep_going" in options.given:
            raise SubmitError("`map` raises at a failed item. Use `sweep`, or leave `keep_going` out.")
        options = dataclasses.replace(options, keep_going=False)
        if layout.of(vars(options)) and not options.on:
            raise SubmitError("`map` puts many items in one job, which ranks cannot share. Use `sweep`.")
        calls = _calls(iterables, MAX_MAP_ITEMS, "`map`", " Split the work.")
        if not calls:
            return iter(())
        slots = (
            1 if options.on else options.limit or watcher.driver(current_store(), options).backend.parallelism
        )
        size = chunksize or -(-len(calls) // (_BATCHES_PER_SLOT * slots))
        sizes = [min(size, len(calls) - start) for start in range(0, len(calls), size)]
        with current_store().blobs.staging(), residents.visit(options) as visit:
            tasks = _tasks(fn, calls, visit, sizes)
            for task in tasks:
                task.meta.apart = chunksize is None  # the items of a chunk share, as in any pool
            jobs = submit_group(tasks, visit.start(), self._limit_key)
        return _values(self._keep(jobs)[::-1], deadline)

    def command(self, argv: Sequence[str | os.PathLike[str]] | str) -> Job:
        """Run a program, with no shell. Its result is a CompletedProcess with text, or CalledProcessError."""
        options, words = self._prepare(), _words(argv)
        if options.on:
            raise SubmitError("A resident runs cells and functions. Call subprocess.run in one of those.")
        store, named = current_store(), named_files.of_command(words)
        remote_inputs.bring_files(store, options, named.reads | named.words)
        sent = shipping.pack(store.blobs, options.ship, named, options.host, options.workdir)
        for warning in sent.warnings:
            warn(warning)
        payload, label = Payload(json.dumps(words).encode(), sent.blobs), os.path.basename(words[0])
        key = digest(json.dumps([words, os.getcwd(), *sent.key]).encode())
        basis = Basis.of(words, context=digest(ascii(sent.key).encode()), content=key)
        task = Task(
            job_kinds.COMMAND, payload, label, sent.meta, basis=basis, files=named.reads | named.words
        )
        task.origin = Origin(words)
        return self._keep(map(job_for, submission.submit([task], options, self._limit_key)))[0]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs. `cancel_futures` cancels all that are unfinished, running ones too."""
        with self._lock:
            self._open = False
            jobs = [*map(handle_of, list(self._jobs))]
        if cancel_futures and wait:
            control.cancel(jobs)
        elif cancel_futures:
            control.request_cancel(jobs)
        if wait:
            waiting.block(jobs, None)
            callbacks.drain()
            with self._lock:
                self._jobs.clear()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.shutdown(wait=not isinstance(error, KeyboardInterrupt))  # the jobs run on

    def __repr__(self) -> str:
        asked = {"backend": self._options.backend, **self._options.for_record()}
        return f"Executor({', '.join(f'{key}={value!r}' for key, value in asked.items())})"

    def _prepare(self) -> Options:
        if not all(executor._open for executor in (self, *self._ancestors)):
            raise RuntimeError("cannot schedule new futures after shutdown")
        return submission.prepare(self._options)

    def _keep(self, jobs: Iterable[Job]) -> list[Job]:
        jobs = list(jobs)
        for executor in (self, *self._ancestors):
            with executor._lock:
                for job in jobs:
                    executor._jobs[job] = None
                    # A finished job holds its result, which must not live as long as the executor.
                    handle_of(job).when_ended(functools.partial(executor._jobs.pop, job, None))
        return jobs


def resident_of(executor: Executor) -> str | None:
    return executor._options.on


def submit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job:
    """Run `fn(*args, **kwargs)` as a job, with the defaults from `configure` and the config files."""
    return _submit(fn, (args, kwargs), submission.prepare(config.combine([])), None)


def _submit(fn: Callable[..., Any], call: Call, options: Options, limit_key: str | None) -> Job:
    _refuse_options_as_arguments(fn, call[1])
    with current_store().blobs.staging(), residents.visit(options) as visit:
        return job_for(submission.submit(_tasks(fn, [call], visit), visit.start(), limit_key)[0])


def _refuse_options_as_arguments(fn: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
    if type(fn) is not FunctionType:
        return
    for name in kwargs.keys() & PARSERS.keys():
        code = fn.__code__
        takes = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if name not in takes and not code.co_flags & inspect.CO_VARKEYWORDS:
            raise _StrayOption(
                f"{_label(fn)} has no argument {name!r}. Nothing was submitted. "
                f"A job's options go to its executor: nbexec.Executor({name}=...).submit(fn, ...)."
            )


class _StrayOption(SubmitError, TypeError):
    """A job's option was given as an argument of its function."""


def _calls(iterables: Sequence[Iterable[Any]], most: int, what: str, advice: str) -> list[Call]:
    if not iterables:
        raise SubmitError(f"{what} needs the items to work on, as in (fn, range(10)).")
    empty: Mapping[str, Any] = {}
    items = list(itertools.islice(zip(*iterables, strict=False), most + 1))
    if len(items) > most:
        raise SubmitError(
            f"{what} takes at most {most:,} items, and got more. Nothing was submitted.{advice}"
        )
    return list(zip(items, itertools.repeat(empty)))


def _tasks(
    fn: Callable[..., Any], calls: list[Call], visit: residents.Visit, batches: Sequence[int] | None = None
) -> list[Task]:
    if not callable(fn):
        raise SubmitError(
            f"{fn!r:.80} is not a function. Pass the function and then its arguments: submit(f, x)."
        )
    if not calls:
        return []
    # Searching a large argument for jobs costs more than pickling it, so let the pickler notice them.
    substituted, needs = _substitute(calls, deep=False) if len(calls) == 1 else (calls, [[]] * len(calls))
    store, options, named = current_store(), visit.options, Named()
    if remote_inputs.may_matter(store, options, (handle_of(job) for job in needs[0])):
        named = named_files.of_calls(fn, calls, main_namespace())
        remote_inputs.bring_files(store, options, named.reads | named.words)
    pack = functools.partial(
        pack_calls, store=store, options=options, batches=batches, known=visit.known, files=named
    )
    pickled.count = 0
    packed = pack(fn, substituted)
    if pickled.count:
        substituted, needs = _substitute(calls, deep=True)
        packed = pack(fn, substituted)
    remote_inputs.refuse_absent_files(store, options, (data for one in packed for data in one.pickles))
    each = iter(needs)
    label, origins = _label(fn), origins_of_calls(fn, substituted, batches)
    tasks = []
    for one, size in zip(packed, batches or [1] * len(packed), strict=True):
        upstream = [handle_of(job) for jobs in itertools.islice(each, size) for job in jobs]
        tasks.append(
            Task(
                job_kinds.CALL,
                one.payload,
                label,
                one.meta | visit.meta,
                upstream,
                Basis.of(label, context=one.context, content=one.cache_key) if options.cache else None,
                one.stream,
                one.cleaners,
                files=named.reads | named.words,
                origin=next(origins),
            )
        )
    return tasks


def _substitute(calls: list[Call], *, deep: bool) -> tuple[list[Call], list[list[Job]]]:
    substitution = _Substitution()
    replace = substitution.deep if deep else substitution.shallow
    replaced: list[Call] = []
    needs = []
    for args, kwargs in calls:
        substitution.found = []
        replaced.append((tuple(map(replace, args)), {key: replace(value) for key, value in kwargs.items()}))
        needs.append(substitution.found)
    return replaced, needs


class _Substitution:
    """Replaces jobs inside lists, tuples and dicts, and never changes the user's own containers."""

    def __init__(self) -> None:
        self.found: list[Job] = []
        self._seen: dict[int, tuple[Any, list[Job]]] = {}

    def shallow(self, value: Any) -> Any:
        if isinstance(value, Job):
            self.found.append(value)
            return ResultOf(value.id, is_plain=handle_of(value).record.meta.plain)
        return [self.shallow(job) for job in value] if isinstance(value, JobGroup) else value

    def deep(self, value: Any) -> Any:
        if type(value) in _LISTED and any(isinstance(item, Job | JobGroup) for item in value):
            return [self.deep(item) for item in value]
        if not isinstance(value, _CONTAINERS):
            return self.shallow(value)
        if id(value) in self._seen:
            replaced, jobs = self._seen[id(value)]
            self.found += jobs
            return replaced
        self._seen[id(value)] = (value, [])  # it may hold itself
        before = len(self.found)
        items = [self.deep(item) for item in (value.values() if isinstance(value, dict) else value)]
        if len(self.found) > before:
            self._seen[id(value)] = (_rebuilt(value, items), self.found[before:])
        return self._seen[id(value)][0]


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items)
    fresh = copy.copy(container)
    for key, item in zip(container if isinstance(container, dict) else range(len(items)), items, strict=True):
        fresh[key] = item
    return fresh


def _label(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return name.strip("<>") if isinstance(name, str) else type(fn).__name__


def _values(jobs: list[Job], deadline: float | None) -> Iterator[Any]:
    """Yield the items' values. The jobs come last first, so that each can be dropped once it is read."""
    try:
        while jobs:
            batch = jobs[-1].result(None if deadline is None else max(0.0, deadline - time.monotonic()))
            jobs.pop()
            for succeeded, value in batch:
                if not succeeded:
                    raise value
                yield value
    except KeyboardInterrupt:
        jobs.clear()  # jobs outlive an interrupt
        raise
    finally:
        control.request_cancel(handle_of(job) for job in jobs if not job.running())


def _words(argv: Sequence[str | os.PathLike[str]] | str) -> list[str]:
    if isinstance(argv, str):
        try:
            words = shlex.split(argv)
        except ValueError as error:
            raise SubmitError(f"Cannot split the command {argv!r}: {error}. Give a list of words.") from None
        if _SHELL_WORDS & set(words):
            raise SubmitError(f"A command runs with no shell. For one, give ['bash', '-c', {argv!r}].")
    else:
        words = [_word(item) for item in ([argv] if isinstance(argv, os.PathLike) else argv)]
    if not words or any("\0" in word for word in words):
        raise SubmitError("A command needs a program's name, and cannot hold a null character.")
    return words


def _word(item: object) -> str:
    if not isinstance(item, str | bytes | os.PathLike | int | float):
        raise SubmitError(f"A command's words are text, not {item!r}. To wait for a job, use `after`.")
    return str(item) if isinstance(item, int | float) else os.fsdecode(item)
