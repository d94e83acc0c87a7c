"""On the machine that `host` names, a job asks through its folder for files that it was not sent.

    job writes need-TOKEN -> agent passes it on -> client sends blobs -> agent writes met-TOKEN

While the client works at it, the agent adds to `meeting-TOKEN`. So a job can tell a long transfer from a link
that is down.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

from nbexec.store import files
from nbexec.store.folder import JobFolder
from nbexec.system.file_versions import Version

PATIENCE_S = 20.0
_PATIENCE_AGAIN_S = 2.0  # once the link has been found down
_NEED, _MEETING, _MET = "need-", "meeting-", "met-"


class Asker:
    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._patience = folder, PATIENCE_S

    def ask(self, names: Sequence[str]) -> dict[str, Version | str]:
        """Return each file's version, whose digest names a blob here, or else why it has not come."""
        folder, token = self._folder, os.urandom(8).hex()
        if not folder.record.replica.has_link:
            return dict.fromkeys(names, "this node has no link to the notebook")
        files.publish(folder.file(_NEED + token), [files.encode({"names": names})])
        try:
            answer = self._await(token)
        finally:
            for kind in (_NEED, _MEETING, _MET):
                files.remove(folder.file(kind + token))
        self._patience = _PATIENCE_AGAIN_S if isinstance(answer, str) else PATIENCE_S
        if isinstance(answer, str):
            return dict.fromkeys(names, answer)
        return {name: each if isinstance(each, str) else Version(*each) for name, each in answer.items()}

    def _await(self, token: str) -> dict[str, Any] | str:
        began = heard = time.monotonic()
        signs = ""
        while _MET + token not in (names := files.names_in(self._folder.path)):
            now = time.monotonic()
            if (
                _MEETING + token in names
                and (more := files.read_text(self._folder.file(_MEETING + token))) != signs
            ):
                signs, heard = more, now
            if now - heard > (PATIENCE_S if signs else self._patience):
                return "the link to the notebook is down"
            if (scan := self._folder.scan()).cancelling or scan.stop_asked:
                return "the job is being stopped"
            time.sleep(min(0.002 + (now - began) / 20, 0.25))
        return files.read_note(self._folder.file(_MET + token)) or "the answer cannot be read"


def unmet(folder: JobFolder) -> dict[str, list[str]]:
    """Return the names that the job is waiting for, by the token of each request."""
    found = {}
    for name in files.names_in(folder.path):
        is_need = name.startswith(_NEED) and not name.endswith(files.TEMPORARY_SUFFIX)
        if is_need and (note := files.read_note(folder.file(name))):
            found[name.removeprefix(_NEED)] = note["names"]
    return found


def reply(folder: JobFolder, token: str, answer: dict[str, Any] | None) -> None:
    """Give the answer or, with None, say that it is on its way."""
    with contextlib.suppress(FileNotFoundError):
        os.stat(folder.file(_NEED + token))  # else the job has given up
        if answer is None:
            files.append(folder.file(_MEETING + token), b".")
        else:
            files.publish(folder.file(_MET + token), [files.encode(answer)])
