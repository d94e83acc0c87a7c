"""Makes new jobs from the stored code and inputs of old ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from nbexec.client import proofs, remote_inputs, search, submission
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.configuration.options import Options, parse
from nbexec.errors import OptionError, StoreError, warn
from nbexec.states import JobState
from nbexec.store import JobFolder, Meta, job_kinds, layout
from nbexec.store.sections import RemoteFolder
from nbexec.worker.reuse import Purpose


def resubmit(
    jobs: Sequence[JobHandle], given: Mapping[str, Any], *, in_place: bool = False
) -> list[JobHandle]:
    """With `in_place`, the new jobs take the old ones' places in their sweep."""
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
    options = submission.prepare(_options(jobs[0].folder, changes))
    drafts = [_draft(job, options, changes, in_place) for job in jobs]
    fresh = submission.start(drafts, options, jobs[0].folder.store)
    for old, new in reversed(list(zip(jobs, fresh, strict=True))) if in_place else ():
        old.folder.mark_replaced(new.id)  # the first goes last, since other kernels watch that one
    return fresh


def _options(old: JobFolder, changes: Mapping[str, Any]) -> Options:
    if old.dropped:
        old.read_input()  # says why it cannot be done
    kept = old.read_environment()
    first = {**old.record.options, "backend": old.record.backend, "env": kept.env, "setup": tuple(kept.setup)}
    if not changes.get("sync"):  # it runs again in the environment that was built for it
        first.pop("sync", None)
    first.pop("pilot", None)  # a pilot of that name may have taken the place of the old one
    return config.combine([dict(changes)], defaults=[first])


def _draft(job: JobHandle, options: Options, changes: Mapping[str, Any], in_place: bool) -> submission.Draft:
    old, store = job.folder, job.folder.store
    payload = old.read_input()
    if not all(map(store.blobs.keep, payload.blobs)):
        raise StoreError(f"The inputs of job {old.id} are gone from the store. Run its code again.")
    environment = old.read_environment()._replace(setup=list(options.setup), env=dict(options.env))
    same_work = not changes.keys() & {"env", "setup", "python", "host", "workdir"}
    same_work = same_work and layout.of(vars(options)) == layout.of(old.record.options)
    after = [other.id for other in options.after] if "after" in changes else old.record.after
    if old.scan().attempts and "after" not in changes:
        after = []  # they have succeeded, and clean-up may have removed them since
    moved = options.host != old.record.replica.host
    needs = [watcher.follow(store.folder(job_id)) for job_id in old.record.needs] if moved else []
    record = dataclasses.replace(
        old.record,
        **submission.submitter(store),
        id=store.new_id(),
        name=old.record.name if in_place else options.name or old.record.name,
        backend=options.backend,
        options=options.for_record(),
        cwd=options.workdir or ("" if moved else old.record.cwd),
        environment=store.put_environment(environment),
        custom_environment=bool(options.env or options.setup),
        after=list(dict.fromkeys([*old.record.needs, *after])),
        limit_key=(old.record.limit_key or search.listed_id(old.record)) if options.limit else None,
        group=old.record.group if in_place else None,
        cache_key=old.record.cache_key if same_work else None,
        cached_from=None,
        meta=_meta(old, options, needs, moved=moved),
        resubmits=old.record.resubmits or old.id,
    )
    late = old.late_outcome() if job.state is JobState.FAILED and same_work else None
    checkpoint = None if job.state is JobState.DONE else old.last_checkpoint(old.scan().attempt)
    if checkpoint and not job_kinds.of(old.record).is_service and (why := _objection(old)):
        warn(f"The new job starts afresh, not from the checkpoint of job {old.id}: {why}.")
        checkpoint = None
    if in_place:
        old.mark_delivered()  # nobody will collect a job that was replaced
    return submission.Draft(record, payload, (old, late) if late else None, checkpoint)


def _meta(old: JobFolder, options: Options, needs: Sequence[JobHandle], *, moved: bool) -> Meta:
    meta = (old.record.meta | Meta(miss=None, remote=RemoteFolder())).trimmed()
    if moved:
        remote_inputs.bring_upstream(options, needs, (), {})
        return remote_inputs.with_folder(meta, options, needs, None)
    if remote := old.record.meta.remote:  # it finds the files that the old job wrote, as it would on one disk
        meta.remote = remote | RemoteFolder(inherits=[*remote.inherits, old.id])
    return meta


def _objection(old: JobFolder) -> str:
    root = old.record.replica.home or old.workdir
    return proofs.of(old.store, root, old.read_environment().kernel).objection(old, Purpose.RESUME)
