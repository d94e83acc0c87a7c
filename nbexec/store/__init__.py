"""The only code that knows the disk format, which docs/store.md describes."""

from nbexec.store.blobs import Blobs, digest
from nbexec.store.folder import JobFolder, Scan
from nbexec.store.records import FORMAT, Environment, JobRecord, Outcome, Payload
from nbexec.store.root import Store, current_store, open_store

__all__ = [
    "FORMAT",
    "Blobs",
    "Environment",
    "JobFolder",
    "JobRecord",
    "Outcome",
    "Payload",
    "Scan",
    "Store",
    "current_store",
    "digest",
    "open_store",
]
