"""This package alone knows the disk format, which docs/reference/store.md describes.

    folder (a store and its jobs) -> records and sections (their JSON), blobs (large values) -> files -> disk

`dependencies` reads one job's end for the jobs that wait for it. `cleanup` frees space, but keeps the blobs
that live `clients` have mapped. `sync` copies jobs to and from a store on another file system.
"""

from nbexec.store.blobs import Blobs, digest
from nbexec.store.folder import JobFolder, Scan, Store, current_store, open_store
from nbexec.store.records import FORMAT, Environment, JobRecord, Outcome, Payload
from nbexec.store.sections import Meta, Notes

__all__ = [
    "FORMAT",
    "Blobs",
    "Environment",
    "JobFolder",
    "JobRecord",
    "Meta",
    "Notes",
    "Outcome",
    "Payload",
    "Scan",
    "Store",
    "current_store",
    "digest",
    "open_store",
]
