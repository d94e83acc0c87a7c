"""Takes in what a job changed outside its variables, and says where a cell should have waited for that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nbexec.cells.analysis import footprint
from nbexec.cells.kernel.file_order import FileUse
from nbexec.cells.kernel.name_table import Access, NameTable, titles_of
from nbexec.cells.kernel.submissions import Submission, SubmittedCell
from nbexec.cells.loaded_result import LoadedResult
from nbexec.job_context import seeded
from nbexec.job_context.state import outgoing, rule
from nbexec.job_context.tracking.tracker import tracker
from nbexec.objects import patches
from nbexec.serialization.owned import ENTRY


def merge(table: NameTable, job: Submission, result: LoadedResult) -> list[str]:
    """Take in a job's generators and files, and return the warnings. Call it before the job is committed."""
    outside, uses = result.outside, table.uses_since(job)
    others = [use for use in uses if use.job != job.id and job.id not in use.upstream]
    if outside.changes or outside.parcels or outside.settings:
        table.arrived.append((job, outside))
    warnings = [*_restore_generators(table, job, result, others), *_used_early(table, job, result, others)]
    warnings += _files_out_of_order(table, job)
    if result.error and result.error[1]["type"] == "FileNotFoundError" and job.beside:
        warnings.append(missing_file(job.beside))
    return warnings


def rebind_in_modules(new: Mapping[int, Any]) -> list[str]:
    """Give the new object to each module that was given a replaced one. Return warnings for deeper ones."""
    warnings = []
    for change, ids, *_ in outgoing.all_chosen():
        if change.how == ENTRY and change.step is not None and id(change.value) in new:
            patches.set_entry(change.place.value, change.step, new[id(change.value)])
        elif not ids.isdisjoint(new):
            warnings.append(
                f"A part of `{change}` could not be updated in place, so it has its old value there."
            )
    return warnings


def _files_out_of_order(table: NameTable, job: Submission) -> list[str]:
    is_alone = len(table.pending) == 1 and table.files.is_empty and not job.unknown_files
    if is_alone or not isinstance(job, SubmittedCell) or not (folders := job.folders()):
        return []
    use = FileUse.of_jobs(job.title, job.time, job.outside.reads | job.outside.writes, folders)
    return [*table.files.add(use), *(use.missed(job.unknown_files) if job.unknown_files else ())]


def missing_file(titles: Iterable[str]) -> str:
    return (
        f"A file was not found while {', '.join(titles)} had not ended. If that writes the file, run this "
        "again after `%jobs wait`, or submit it with --after."
    )


def _restore_generators(
    table: NameTable, job: Submission, result: LoadedResult, others: list[Access]
) -> Iterator[str]:
    clashes = []
    for generator, (before, state) in result.outside.generators.items():
        name, now = footprint.of_generator(generator), seeded.position(generator)
        is_reset = name in result.outside.resets
        if not table.may_write(job, name):  # a later cell has seeded it
            continue
        was_drawn_from = before is not None and now not in (
            before,
            tracker.generators.restored.get(generator),
        )
        follows = result.outside.follows(generator, now)
        if follows:
            seeded.restore(generator, seeded.State(*state))
            table.record_writes([name] if is_reset else (), job.time)
        if not follows or (was_drawn_from and others):
            clashes.append(footprint.shown(name))
    if clashes:
        yield (
            f"While {job.title} ran, another cell also drew from {' and '.join(clashes)}, so their random "
            "numbers differ from a plain run's. To get those, submit that job with --wait."
        )


def _changed_ids(result: LoadedResult) -> set[int]:
    """Return the ids of the inputs' objects that a job has changed, also where the change stays away."""
    tables, targets = result.sources, (each for part in result.parts for each in part.targets())
    later = (tables[table].objects.get(key) for table, key in targets if table in tables)
    return {
        *map(id, (*later, *result.stale, *(each.target for each in result.patches))),
        *result.replacements,
    }


def _used_early(
    table: NameTable, job: Submission, result: LoadedResult, others: list[Access]
) -> Iterator[str]:
    labels, claimed = dict(result.outside.labels), job.claims(table.namespace).outside.changes
    if others and tracker.baselines.users_roots and job.extent is None and (changed := _changed_ids(result)):
        for change, ids, *_ in outgoing.all_chosen():  # these objects went with the variables
            if rule.is_users(change) and not ids.isdisjoint(changed):
                labels.setdefault(footprint.of_package(change.place.root.name), f"`{change}`")
    for name, label in labels.items():
        users = (use for use in others if use.outside.state_in({name}))
        if name not in claimed and table.may_write(job, name) and (titles := titles_of(users)):
            yield (
                f"{label} was changed by {job.title}, which had not claimed it, and {titles} may have "
                "used the old value meanwhile. Run that again."
            )
