"""Reads and writes the files in a resident's folder: what it says of itself, and who is using it."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from nbexec.store import files, requests

if TYPE_CHECKING:
    from nbexec.store.folder import JobFolder

HOLDINGS = "holdings.json"
_RESERVE_BYTES = 1 << 16


class ResidentFiles:
    def __init__(self, carrier: JobFolder) -> None:
        self.carrier = carrier

    # From a client

    def owner(self) -> str:
        return files.read_text(self.carrier.file("owner"))

    def set_owner(self, client: str) -> None:
        files.publish(self.carrier.file("owner"), [client.encode()])

    def knock(self) -> None:
        """Announce a job. A client knocks, then looks if it is ending; the resident does the reverse."""
        files.append(self.carrier.file("knocks"), b".")

    def knocks(self) -> int:
        return len(files.read_text(self.carrier.file("knocks")))

    @property
    def is_ending(self) -> bool:
        """Tell whether it is ending, or has ended."""
        scan = self.carrier.scan()
        is_noted = scan.noticed and requests.read_notice(self.carrier, 1).phase == requests.Phase.ENDING
        return bool(scan.outcome or scan.cancelling or scan.empty or is_noted)

    def follow_refusal(self) -> None:
        """Withdraw this folder's cancel too, once a resident behind `host` has turned down its own."""
        notice = files.read_note(self.carrier.file(requests.NOTICE, 1)) or {}
        refusals, path = notice.get("refusals", 0), self.carrier.file("refusals")
        if (new := refusals - len(files.read_text(path))) > 0:
            if not self.is_forced:
                self.carrier.withdraw_cancel()
            files.append(path, b"." * new)

    def force(self) -> None:
        """Have the next cancel end it, even if it cannot save its variables."""
        try:
            requests.request_stop(self.carrier)
        except OSError:
            if not self.is_forced:  # on a full disk, an empty file will do
                raise

    @property
    def is_forced(self) -> bool:
        return self.carrier.scan().stop_asked

    # From the resident

    def reserve_room(self) -> None:
        """Set aside a few blocks, so that it can still say what has happened when the disk is full."""
        with contextlib.suppress(OSError):
            files.write_new(self.carrier.file("reserve"), [os.urandom(_RESERVE_BYTES)])

    def free_room(self) -> None:
        files.remove(self.carrier.file("reserve"))

    def check_room(self, result: bytes) -> None:
        """Raise unless this result, and an outcome after it, can be written now."""
        path = self.carrier.file(f"trial{files.TEMPORARY_SUFFIX}")
        try:
            files.write_new(path, [result, bytes(_RESERVE_BYTES // 4)])
        except OSError as error:
            raise files.unwritable(self.carrier.path, error) from None
        files.remove(path)

    def set_activity(self, **facts: Any) -> None:
        """Note the id of the `job` that is running, or else `idle_since`."""
        files.overwrite_note(self.carrier.file("activity.json"), facts)

    def activity(self) -> dict[str, Any]:
        return files.read_note(self.carrier.file("activity.json")) or {}

    def set_holdings(self, facts: dict[str, Any]) -> None:
        files.publish(self.carrier.file(HOLDINGS), [files.encode(facts)])

    def holdings(self) -> dict[str, Any] | None:
        """Return its `names`, `variables`, `shared` and `blobs`, or None until it has what it starts from."""
        return files.read_note(self.carrier.file(HOLDINGS))

    def names(self) -> set[str]:
        """Return the variables that it has, or saved, or starts from."""
        source = self.last_state()
        if (outcome := source.outcome()) and outcome.result:
            return set() if source.dropped else set(outcome.notes.names)
        return set((self.holdings() or {}).get("names", ()))

    def shared(self) -> dict[str, Any]:
        """Return the type and size of each value that it has or saved, and that a kernel has fetched too."""
        found = (ResidentFiles(self.last_state()).holdings() or {}).get("shared", {})
        return {name: found[name] for name in found.keys() & self.names()} if found else {}

    def last_state(self) -> JobFolder:
        """Return the resident that last had the values: one that never took them leaves its forerunner's."""
        earlier = self.carrier.record.meta.restores
        if earlier and self.holdings() is None and (folder := self.carrier.store.folder(earlier)).exists():
            return folder
        return self.carrier
