"""Lets a node queue its own job anew, for a scheduler that cannot change a job which it runs again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.worker.admission import open_folder


def _are_queued(backend: Any, jobs: Collection[JobHandle]) -> bool:
    ids = [job.native_id for job in jobs if job.native_id]
    statuses = backend.poll(ids).values() if ids else ()
    return sum(bool(each.state and not each.state.final) for each in statuses) == len(jobs)


def main(argv: Sequence[str]) -> int:
    """Hand over the job in the folder `argv[0]` as any client would, unless another has."""
    folder = open_folder(argv[0])
    driver = watcher.driver(folder.store, Options.from_record(folder.record.backend, folder.record.options))
    with driver.launching:  # the driver's own thread would take a refusal for the job's end
        job = watcher.follow(folder)
        try:
            if _are_queued(driver.backend, job.upstream):  # else it would start too early again, for ever
                driver.launch([job])
        except NbexecError as error:  # say, this node is no submit host
            print(f"nbexec: the next attempt is left to a client, because {error}", flush=True)
        finally:
            for each in list(watcher.tracked.values()):
                watcher.forget(each)
    return 0
