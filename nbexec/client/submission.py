"""Turns packed work and options into jobs in the store and in a backend, for cells and functions alike."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nbexec import boot
from nbexec.client import control, downloads, housekeeping, proofs, registry, remote_inputs, runs, search
from nbexec.client.handle import JobHandle, handle_of
from nbexec.client.provenance import Origin, Recorder
from nbexec.client.views import HasCard
from nbexec.client.watcher import watcher
from nbexec.configuration import config, environment, images, secrets
from nbexec.configuration.options import Options, join_steps, parse
from nbexec.errors import NbexecError, OptionError, StoreError, UnknownJob, warn
from nbexec.job_context import seeded
from nbexec.states import JobState
from nbexec.store import (
    Environment,
    JobFolder,
    JobRecord,
    Meta,
    Payload,
    Store,
    current_store,
    files,
    job_kinds,
    layout,
    notifications,
)
from nbexec.store.sections import RemoteFolder
from nbexec.supervisor.address import CONFINEMENT
from nbexec.system import private_names, processes
from nbexec.worker import notifier, reuse
from nbexec.worker.reuse import Basis, Purpose

MAX_SWEEP_ITEMS = 100_000

_last_environment: tuple[object, str] = (None, "")  # what it was made from, and its blob
_last_created = 0.0


@dataclass
class Task:
    kind: job_kinds.JobKind
    payload: Payload
    label: str
    meta: Meta = field(default_factory=Meta)
    needs: Sequence[JobHandle] = ()  # it reads their results
    basis: Basis | None = None
    stream: str | None = None  # names its random numbers
    kept: Sequence[Any] = ()  # objects that must live until the job has ended
    checkpoint: str | None = None  # an earlier job's, to start from
    files: Collection[str] = ()  # that its code names, where an upstream job may leave one elsewhere
    #: The blobs that it reads of a result, by the id of a job in `needs`. It reads all of any other's.
    blobs_read: Mapping[str, Collection[str]] = field(default_factory=dict)
    #: The ids in `needs` whose success does not matter. Each has ended, or ends before one that is awaited.
    unawaited: Collection[str] = ()
    origin: Origin = field(default_factory=Origin)
    id: str = ""  # for its job, if that has to be known before the submit


@dataclass
class Draft:
    record: JobRecord
    payload: Payload
    copy_of: tuple[JobFolder, Any] | None = None  # a folder and its outcome, to take in place of a run
    checkpoint: str | None = None
    waived: Collection[str] = ()


def prepare(options: Options) -> Options:
    """Check options against the backend and the disk, and look up `after`. Call it before packing."""
    images.refuse_inside()
    options, store = runs.without_own_host(options), current_store()
    store.prepare()
    notifier.check(options.notify)
    changes: dict[str, Any] = {"after": tuple(_jobs_of(options.after))} if options.after else {}
    if options.on:  # see `residents.visit`
        options = options.without_steps("A resident")
        changes |= {} if options.host else _local_paths(options)
        return dataclasses.replace(options, **changes) if changes else options
    layout.check(vars(options))
    if "idle" in options.given:
        raise OptionError("`idle` says when a resident ends. Add --on NAME, or leave it out.")
    if (store, options.backend, options.host) not in watcher.drivers:
        if pilots := store.index.find(f"pilot:{options.backend}"):
            changes |= _in_pilot(store.folder(pilots[0]), options)
        elif not registry.is_backend(options.backend):
            services = (each for each in store.folders() if job_kinds.of(each.record) is job_kinds.PILOT)
            pilot_names = [folder.record.name for folder in services if not folder.outcome()]
            raise registry.unknown(options.backend, [*config.profiles(), *pilot_names])
    options = dataclasses.replace(options, **changes) if changes else options
    backend = watcher.driver(store, options).backend
    if options.sync and not options.host and "sync" in options.given:
        raise OptionError("`sync` builds an environment on another machine. Add --host, or leave it out.")
    if not options.host and (paths := _local_paths(options)):
        options = dataclasses.replace(options, **paths)  # type: ignore[arg-type]
    if options.sync and options.host:
        options = dataclasses.replace(
            options, python=downloads.link_for(store, options).synced_python(options)
        )
    backend.check(options)
    for warning in housekeeping.take_warnings(store):
        warn(warning)
    return options


def _in_pilot(carrier: JobFolder, options: Options) -> dict[str, Any]:
    """Return the options that put a job on its pilot's machine, and in the pilot's environment."""
    host = carrier.record.replica.host if carrier.exists() else None
    if "host" in options.given and options.host != host:
        where = f"on {host}" if host else "here"
        raise OptionError(
            f"The pilot {options.backend!r} runs {where}, and so do its jobs. Leave `host` out."
        )
    image = options.container or (carrier.record.options.get("container") if carrier.exists() else None)
    return {"pilot": carrier.id, "host": host, "sync": False, "container": image}


def _local_paths(options: Options) -> dict[str, str]:
    paths = {}
    if options.workdir:
        paths["workdir"] = os.path.abspath(os.path.expanduser(options.workdir))
        if not os.path.isdir(paths["workdir"]):
            raise OptionError(f"The working folder {paths['workdir']} does not exist. Create it first.")
    if options.container:
        paths["container"] = images.locate(options.container)
        if options.backend == "local" and not (options.setup or options.on or "PATH" in options.env):
            images.find_program()
    if options.python:
        python = os.path.expanduser(options.python)
        paths["python"] = os.path.abspath(python) if os.sep in python else python
        if options.backend == "local" and not options.setup and not shutil.which(paths["python"]):
            raise OptionError(f"There is no program {paths['python']}. Give `python` an interpreter's path.")
    return paths


def _jobs_of(after: Sequence[Any]) -> Iterator[JobHandle]:
    for item in after:
        if isinstance(item, str):
            try:
                yield from search.find(item).jobs
            except UnknownJob as error:
                raise _UnknownUpstream(f"Bad value for 'after': {error}") from None
        elif isinstance(item, JobHandle):
            yield item
        elif isinstance(item, HasCard) and isinstance(item, Future | Sequence):  # a Job or a JobGroup
            yield from map(handle_of, item if isinstance(item, Sequence) else [item])
        else:
            raise OptionError(f"Bad value for 'after': expected jobs, sweeps or their names, got {item!r}.")


class _UnknownUpstream(OptionError, UnknownJob):
    """The option `after` names no job."""


def warm_up() -> None:
    """Get the default backend ready for this kernel's next job. This does not wait until it is."""
    with contextlib.suppress(NbexecError, OSError):  # a submit will meet the same, and say so
        store = current_store()
        if (store, "local", None) not in watcher.drivers:
            options = config.combine([])
            if options.backend == "local" and not options.host:
                watcher.driver(store, options)
        for (its_store, *_), driver in list(watcher.drivers.items()):
            if its_store is store:
                driver.warm_up()


def submit(
    tasks: Sequence[Task],
    options: Options,
    limit_key: str | None = None,
    sweep: tuple[str, str] | None = None,
) -> list[JobHandle]:
    """Make jobs of tasks. `options` are from `prepare`, and `sweep` is their group's id and name."""
    drafts = _drafts(tasks, options, limit_key or current_store().client_id)
    if sweep:
        for index, draft in enumerate(drafts):
            draft.record.group = {"id": sweep[0], "name": sweep[1], "index": index, "size": len(tasks)}
            draft.record.name = f"{sweep[1]}[{index}]"
    _environment_blob(current_store(), options)  # clean-up soon takes one that no job names
    jobs = start(drafts, options)
    for job, task in zip(jobs, tasks, strict=True):
        if task.kept:
            job.when_ended(functools.partial(len, task.kept))
    return jobs


def submitter(store: Store) -> dict[str, Any]:
    parent = os.environ.get(environment.JOB_VARIABLE)
    return {"client": store.client_id, "host": processes.HOST, "confinement": CONFINEMENT, "parent": parent}


def _drafts(tasks: Sequence[Task], options: Options, limit_key: str) -> list[Draft]:
    store = current_store()
    shared = {
        **submitter(store),
        "backend": options.backend,
        "options": options.for_record(),
        "cwd": options.workdir or ("" if options.host else os.getcwd()),
        "python": sys.executable,
        "python_version": boot.VERSION,
        "environment": _environment_blob(store, options),
        "custom_environment": bool(options.env or options.setup),
        "limit_key": limit_key if options.limit else None,
    }
    of_ranks = Meta(seeded=seeded.names_for_ranks()) if layout.of(shared["options"]) else Meta()
    drafts = []
    last: Task | None = None
    proof = proofs.for_submit(store, options) if options.cache else None
    recorder = Recorder({**options.env, **secrets.named(options.notify)}, len(tasks))
    for task in tasks:
        for job in (*task.needs, *options.after):
            if job.folder.store is not store:
                raise StoreError(
                    f"{job.title} is in another store, so a job in {store.root} cannot wait for it."
                )
        needs = list(dict.fromkeys(job.id for job in task.needs))
        awaited = [*(job for job in task.needs if job.id not in task.unawaited), *options.after]
        after = list(dict.fromkeys(job.id for job in awaited))
        if not (last and task.needs is last.needs and task.meta is last.meta):  # as in a sweep of a cell
            meta = task.meta | of_ranks
            if task.basis:
                meta.basis = task.basis.for_record()
            remote_inputs.bring_upstream(options, task.needs, after, task.files, task.blobs_read)
            meta = remote_inputs.with_folder(meta, options, task.needs, shared["limit_key"])
        last = task
        record = JobRecord(
            id=task.id or store.new_id(),
            kind=task.kind.name,
            name=options.name or task.label,
            label=task.label,
            created=0.0,
            needs=needs,
            after=after,
            meta=recorder.meta(task.origin) | meta,
            stream=task.stream,
            **shared,
        )
        drafts.append(Draft(record, task.payload, checkpoint=task.checkpoint))
        if proof and task.basis and task.basis.content:
            record.cache_key = reuse.cache_key(task.basis.content, record, options.env, options.setup)
            # A hit ends at once, which must not be ahead of its release or of the jobs that it follows.
            if not options.hold and all(job.state == "done" for job in awaited):
                drafts[-1].copy_of, miss = reuse.find(store, record.cache_key, record, proof)
            else:
                miss = "it is held, or waits for another job"
            record.meta |= Meta(miss=miss).trimmed()
    return drafts


def _environment_blob(store: Store, options: Options) -> str:
    """Encoding the environment for every job would cost more than the rest of a submit."""
    global _last_environment
    raw = private_names.raw_environment()
    seen, blob = _last_environment
    same = store, options.host, options.setup, options.notify
    if seen != (*same, options.env, raw) or not store.blobs.keep(blob):
        kernel = proofs.variables_for(options)
        blob = store.put_environment(
            Environment(kernel, list(options.setup), dict(options.env), options.notify)
        )
        _last_environment = (*same, dict(options.env), dict(raw)), blob
    return blob


def start(drafts: Sequence[Draft], options: Options, store: Store | None = None) -> list[JobHandle]:
    """Store the jobs and hand them over. If that fails or is interrupted, none is left behind."""
    global _last_created
    store = store or current_store()
    driver = watcher.driver(store, options)
    folders: list[JobFolder] = []
    jobs: list[JobHandle] = []
    if options.notify:  # a hit in the cache never reaches `host`, so it counts only if all are hits
        notifications.share([each.record for each in [each for each in drafts if not each.copy_of] or drafts])
    with driver.launching:  # else the driver might launch them first, and keep a refusal to itself
        try:
            for draft in drafts:
                draft.record.created = _last_created = max(time.time(), _last_created + 1e-6)
                folders.append(_create(store, draft, options.hold))
            if notifications.expect(folders):
                watcher.notifier.watch(store)
            for draft, folder in zip(drafts, folders, strict=True):
                jobs.append(watcher.follow(folder, driver=None if draft.copy_of else driver))
            driver.launch([job for job in jobs if not job.ended])
        except BaseException as error:
            _take_back(jobs, folders)
            if isinstance(error, OSError):
                raise files.unwritable(store.root, error) from None
            raise
    return jobs


def _create(store: Store, draft: Draft, held: bool) -> JobFolder:
    def fill(folder: JobFolder) -> None:
        if held:
            folder.set_held(True)
        folder.waive(draft.waived)
        if draft.checkpoint:
            folder.inherit_checkpoint(draft.checkpoint)
        if draft.copy_of:
            folder.copy_outcome(*draft.copy_of)

    if draft.copy_of:
        draft.record.cached_from = draft.copy_of[0].record.cached_from or draft.copy_of[0].id
    folder = store.create(draft.record, draft.payload, fill)
    if draft.record.cache_key:
        store.index.add(draft.record.cache_key, folder.id)
        if draft.record.meta.basis and not job_kinds.of(draft.record).has_variables:
            store.index.add(draft.record.meta.basis.work, folder.id)
    return folder


def _take_back(jobs: Sequence[JobHandle], folders: Sequence[JobFolder]) -> None:
    with contextlib.suppress(OSError, NbexecError):
        control.request_cancel(jobs)
    for job in jobs:
        watcher.forget(job)
    for folder in folders:
        folder.store.discard(folder)


# Making new jobs from the stored code and inputs of old ones


def resubmit(
    jobs: Sequence[JobHandle], given: Mapping[str, Any], *, in_place: bool = False
) -> list[JobHandle]:
    """Submit jobs again. With `in_place`, the new ones take the old ones' places in their sweep."""
    changes = parse(given)
    if "ship" in changes:
        raise OptionError(
            "A job's files were frozen when it was submitted. To change `ship`, submit it anew."
        )
    if not jobs:
        return []
    if job_kinds.of(jobs[0].record).keeps_variables:
        raise OptionError("A resident cannot be resubmitted. The next job with its name in `on` starts one.")
    if "resident" in jobs[0].record.options or changes.get("on"):
        raise OptionError(
            "A job cannot be resubmitted on a resident, or from one, since it is sent only what is new "
            "there. Run its cell, or submit its function, again."
        )
    if job_kinds.of(jobs[0].record).is_service:
        raise OptionError("A pilot cannot be resubmitted. Start a new one with nbexec.Pilot(...).")
    options = prepare(_options_again(jobs[0].folder, changes))
    drafts = [_draft_again(job, options, changes, in_place) for job in jobs]
    fresh = start(drafts, options, jobs[0].folder.store)
    if in_place:
        for old, new in reversed(list(zip(jobs, fresh, strict=True))):
            old.folder.mark_replaced(new.id)  # the first goes last, since other kernels watch that one
    return fresh


def _options_again(old: JobFolder, changes: Mapping[str, Any]) -> Options:
    if old.dropped:
        old.read_input()  # says why it cannot be done
    kept = old.read_environment()
    first = {**join_steps(old.record.options), "backend": old.record.backend, "env": kept.env}
    first |= {"setup": tuple(kept.setup), "notify": tuple(kept.notify)}
    if not changes.get("sync"):  # it runs again in the environment that was built for it
        first.pop("sync", None)
    first.pop("pilot", None)  # a pilot of that name may have taken the place of the old one
    return config.combine([dict(changes)], defaults=[first])


def _draft_again(job: JobHandle, options: Options, changes: Mapping[str, Any], in_place: bool) -> Draft:
    old, store = job.folder, job.folder.store
    payload = old.read_input()
    if not all(map(store.blobs.keep, payload.blobs)):
        raise StoreError(f"The inputs of job {old.id} are gone from the store. Run its code again.")
    environment = old.read_environment()._replace(setup=list(options.setup), env=dict(options.env))
    environment = environment._replace(notify=options.notify)
    same_work = not changes.keys() & {"env", "setup", "python", "container", "host", "workdir"}
    same_work = same_work and layout.of(vars(options)) == layout.of(old.record.options)
    after = [other.id for other in options.after] if "after" in changes else old.record.after
    if old.scan().attempts and "after" not in changes:
        after = []  # they have succeeded, and clean-up may have removed them since
    after = list(dict.fromkeys([*(each for each in old.record.needs if each in old.record.after), *after]))
    moved = options.host != old.record.replica.host
    needs = [watcher.follow(store.folder(job_id)) for job_id in old.record.needs] if moved else []
    record = dataclasses.replace(
        old.record,
        **submitter(store),
        id=store.new_id(),
        name=old.record.name if in_place else options.name or old.record.name,
        backend=options.backend,
        options=options.for_record(),
        cwd=options.workdir or ("" if moved else old.record.cwd),
        environment=store.put_environment(environment),
        custom_environment=bool(options.env or options.setup),
        after=after,
        limit_key=(old.record.limit_key or search.listed_id(old.record)) if options.limit else None,
        group=old.record.group if in_place else None,
        cache_key=old.record.cache_key if same_work else None,
        cached_from=None,
        meta=_meta_again(old, options, needs, after, moved=moved),
        resubmits=old.record.resubmits or old.id,
    )
    waived = old.waived() - {job.id for job in options.after}
    late = old.late_outcome() if job.state is JobState.FAILED and same_work else None
    checkpoint = None if job.state is JobState.DONE else old.last_checkpoint(old.scan().attempt)
    if checkpoint and not job_kinds.of(old.record).is_service and (why := _objection(old)):
        warn(f"The new job starts afresh, not from the checkpoint of job {old.id}: {why}.")
        checkpoint = None
    if in_place:
        old.mark_delivered()  # nobody will collect a job that was replaced
    return Draft(record, payload, (old, late) if late else None, checkpoint, waived)


def _meta_again(
    old: JobFolder, options: Options, needs: Sequence[JobHandle], after: list[str], *, moved: bool
) -> Meta:
    meta = (old.record.meta | Meta(miss=None, remote=RemoteFolder(), notice="", notice_size=0)).trimmed()
    if moved:
        remote_inputs.bring_upstream(options, needs, after, (), {})
        return remote_inputs.with_folder(meta, options, needs, None)
    if remote := old.record.meta.remote:  # it finds the files that the old job wrote, as it would on one disk
        meta.remote = remote | RemoteFolder(inherits=[*remote.inherits, old.id])
    return meta


def _objection(old: JobFolder) -> str:
    root = old.record.replica.home or old.workdir
    return proofs.of(old.store, root, old.read_environment().kernel).objection(old, Purpose.RESUME)
