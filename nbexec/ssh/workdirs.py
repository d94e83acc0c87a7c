"""Jobs that share a `workdir` share the files that they ship, so those must be the same."""

from __future__ import annotations

from collections.abc import Sequence

from nbexec.errors import SubmitError
from nbexec.store import JobRecord, Store
from nbexec.store.sync.manifest import Manifest


def refuse_clashes(store: Store, records: Sequence[JobRecord]) -> None:
    """The jobs are alike. One that they wait for has ended before their files are put in place."""
    if not (records and (first := records[0]).cwd and (own := _shipped(store, first))):
        return
    for other in map(store.folder, store.index.find(f"workdir:{first.cwd}")):
        if other.exists() and not other.outcome() and other.id not in first.after:
            in_turn = first.options.get("resident", first.id) == other.record.options.get("resident")
            differing = [
                name for name, blob in _shipped(store, other.record).items() if own.get(name, blob) != blob
            ]
            if differing and not in_turn:
                raise SubmitError(
                    f"Job {other.record.name!r} ({other.id}) has not ended, and has another version of "
                    f"{differing[0]} in {first.cwd}. Nothing was submitted. Add --after {other.id}, or "
                    "choose another --workdir, or leave that out, so that each job has a folder of its own."
                )
    for record in records:
        store.index.add(f"workdir:{first.cwd}", record.id)


def _shipped(store: Store, record: JobRecord) -> dict[str, str]:
    sent = Manifest.read(store.blobs, record.meta.files)
    return {file.relative: file.blob for file in sent.files} | sent.left_by
