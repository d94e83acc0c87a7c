"""Notes in a job's outcome what it made, and the inputs that its submitter could not know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbexec.cells.messages import CellInput
from nbexec.configuration import secrets
from nbexec.functions import describing
from nbexec.functions.packing import Call
from nbexec.objects import descriptions
from nbexec.store import Notes
from nbexec.worker.attempt import Attempt


def inputs_of_cell(attempt: Attempt, sent: CellInput, namespace: Mapping[str, Any]) -> Notes:
    """Describe a cell's inputs again, just before it runs, if another job or a resident has had a say."""
    if not (sent.upstream or sent.update):
        return Notes()
    names = [name for name in attempt.record.meta.inputs if name in namespace]
    found = _without_secrets(attempt, descriptions.describe_all({name: namespace[name] for name in names}))
    news = {name: each for name, each in found.items() if each != attempt.record.meta.inputs.get(name)}
    return Notes(inputs=news, made_by=_makers(attempt, sent, names)).trimmed()


def _makers(attempt: Attempt, sent: CellInput, names: Sequence[str]) -> dict[str, str]:
    """Return the last upstream job or sweep that has set or changed each input."""
    found, waived = {}, attempt.folder.waived()
    for link in sent.upstream:
        if not (link.part or link.superseded or link.is_borrowed or link.ids[0] in waived):
            folder = attempt.store.folder(link.ids[0])
            made = outcome.notes.outputs if (outcome := folder.outcome()) else {}
            for name in (name for name in names if name in made and name not in link.overruled):
                found[name] = folder.record.group["id"] if link.sweep and folder.record.group else folder.id
    return found


def inputs_of_call(attempt: Attempt, fn: Any, calls: Sequence[Call]) -> Notes:
    """Describe a function's arguments again, just before it runs, if some are other jobs' results."""
    if not attempt.record.needs:
        return Notes()
    return Notes(inputs=_without_secrets(attempt, describing.Arguments(fn).of(calls)))


def outputs_of_cell(attempt: Attempt, described: dict[str, Any], gathered: Sequence[str] = ()) -> Notes:
    """Note what a cell has set or changed. Of a name in --gather, this rank has only one of the values."""
    described = described | {name: {"type": "list", "size": None} for name in gathered}
    return Notes(outputs=_without_secrets(attempt, described)).trimmed()


def outputs_of_call(attempt: Attempt, values: Sequence[Any]) -> Notes:
    """Describe what a function returned. There is a value for each call, and a batch has several calls."""
    described = describing.describe_result(values[0] if len(values) == 1 else values)
    return Notes(outputs=_without_secrets(attempt, described))


def _without_secrets(attempt: Attempt, described: dict[str, Any]) -> dict[str, Any]:
    plain = {name: secrets.without_text(each) for name, each in described.items()}
    if plain == described and all(map(str.isidentifier, described)):
        return described
    record = attempt.record
    if record.meta.has_secret and record.replica.home:  # this machine does not know which text that is
        described = plain
    given = attempt.folder.read_environment()  # the code may have unset some
    return secrets.here(given.kernel, given.env, secrets.named(given.notify)).in_descriptions(described)
