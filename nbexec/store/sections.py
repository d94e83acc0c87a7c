"""What each feature keeps in a job's record (`Meta`) and in an outcome (`Notes`).

A section's attributes are its JSON keys. It holds only those that were set, so the class supplies the
defaults, reading converts nothing, and a key that this release does not know is written back as it came.
"""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(kw_only_default=True)
    class _Attributes: ...

else:
    _Attributes = types.SimpleNamespace

_S = TypeVar("_S", bound="Section")
_EMPTY: Mapping[str, Any] = types.MappingProxyType({})


class Section(_Attributes):
    def __bool__(self) -> bool:
        return bool(vars(self))

    def __or__(self: _S, other: _S) -> _S:
        return type(self)(**vars(self) | vars(other))

    def trimmed(self: _S) -> _S:
        """Return a copy with only what is not empty."""
        return type(self)(**{key: value for key, value in vars(self).items() if value})


def to_json(section: object) -> dict[str, Any]:
    if not isinstance(section, Section):
        raise TypeError(f"Object of type {type(section).__name__} is not JSON serializable")
    return vars(section)


# In a job's record


class SentFiles(Section):
    list: str = ""  # the blob of the manifest
    time: float = 0.0  # when the manifest was begun
    sent: Sequence[str] = ()  # the first few names
    count: int = 0


class RemoteFolder(Section):
    folder: str = ""  # the notebook's folder, which the job's own stands for
    inherits: Sequence[str] = ()  # the jobs on that machine whose files it begins with
    turns_from: float | None = None  # with `limit=1`, it also inherits from those sent since this time
    variables: Sequence[str] = ()  # of the environment, that were sent


class BasisKeys(Section):
    work: str = ""
    context: str = ""
    of_imports: Sequence[str] = ()  # the variables of the environment that imports had set


class _CodeMeta(Section):
    plain: bool = False  # it uses nothing but builtins
    standard: bool = False  # it uses only the standard library and NumPy
    apart: bool = False  # the items of a batch share no state
    seeded: Sequence[str] = ()  # the generators that start alike on every rank


class _CellMeta(Section):
    cell: str | None = None  # its id in the notebook
    sets: Sequence[str] = ()
    changes: Sequence[str] = ()  # the inputs that it may change in place
    swept: Sequence[str] = ()  # the names that `--each` binds
    items: str = ""  # the digest of a sweep's items
    beside: bool = False  # other cells may run while it does
    elsewhere: Sequence[str] = ()  # paths that it names, outside the working folder


class _OriginMeta(Section):
    notebook: str = ""  # the path of the one that submitted it
    run: str = ""  # under `nbexec run`: the digest of the notebook's parameters
    source: str = ""  # its code, with no secret in it
    inputs: Mapping[str, Any] = _EMPTY  # see `objects.descriptions`
    made_by: Mapping[str, str] = _EMPTY  # the job that had set each input, where one had
    git_commit: str = ""
    has_secret: bool = False  # one was left out of `source` or `inputs`


class _UnattendedMeta(Section):
    notice: str = ""  # with `notify`: the last of the jobs that share one notification
    notice_size: int = 0  # how many those are
    output: str = ""  # the path of the notebook that `nbexec run` writes, on the machine that submitted it
    output_name: str = ""  # behind `host`: its name in the job's folder
    replaces: Sequence[Any] | None = None  # behind `host`: the version that `output` had at the submit


class _ReuseMeta(Section):
    basis: BasisKeys = BasisKeys()
    miss: str | None = None  # why the cache had nothing for it


class _ReplicaMeta(Section):
    files: SentFiles = SentFiles()
    remote: RemoteFolder = RemoteFolder()
    transferred: bool = False  # this store is a copy that a scheduler has carried to a node
    own_python: bool = False  # `python` named its interpreter by path


class _ResidentMeta(Section):
    idle: float | None = None  # None for never
    line: str = ""  # shared by the residents that follow each other
    restores: str = ""  # the resident whose save it starts from
    kernel: str = ""  # of a job on a resident: the client that sent it
    queued: Sequence[str] = ()  # the jobs ahead of it on a resident behind `host`


class _PilotMeta(Section):
    engine: str = ""
    nodes: int = 1
    idle_timeout: float | None = None
    interface: str | None = None
    trust_network: bool = False


class Meta(
    _CodeMeta, _CellMeta, _OriginMeta, _UnattendedMeta, _ReuseMeta, _ReplicaMeta, _ResidentMeta, _PilotMeta
):
    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Meta:
        return cls(**{key: _NESTED[key](**value) if key in _NESTED else value for key, value in data.items()})


_NESTED = {"basis": BasisKeys, "files": SentFiles, "remote": RemoteFolder}


# In an outcome


class _RunNotes(Section):
    drew: Sequence[str] = ()  # the generators that it drew from
    exits: Sequence[tuple[str, int]] = ()  # the program and the code of each `!` line that failed
    frames: str = ""  # the blob of the error's frames
    disturbed: bool = False  # a stop reached its code
    daemons: Sequence[int] = ()  # the sessions that may outlive it
    rank: int | None = None  # the one that is to blame
    first: str = ""  # of a job whose upstream failed: the first failure in the chain
    item_error: str = ""  # of a batch that is told of: the last line of its first item's error
    gpus: Sequence[dict[str, Any]] = ()  # the `name`, `mean_use` and `peak_memory` of each
    inputs: Mapping[str, Any] = _EMPTY  # as the job found them, where the submitter could not know
    made_by: Mapping[str, str] = _EMPTY  # the upstream job that set each of those
    outputs: Mapping[str, Any] = _EMPTY


class _ReuseNotes(Section):
    cache_key: str = ""
    cached_from: str = ""
    miss: str | None = None
    read: Sequence[str] = ()  # all that a job with no trace noted of its files


class _ReplicaNotes(Section):
    later: Sequence[str] | None = None  # the blobs of the result that need not be sent at once
    deferred: Sequence[str] = ()  # those that were not sent
    due: Sequence[str] = ()  # those among them that are downloaded before the outcome counts
    root: str = ""  # the job's working folder, on its machine
    left: Mapping[str, int] = _EMPTY  # the size of each file that stayed there
    unlisted: int = 0  # how many more stayed
    asked: Mapping[str, tuple[str, int]] = _EMPTY  # the path and size of each file that is due
    folders: Sequence[str] = ()  # that it made
    removed: Sequence[str] = ()
    problems: Sequence[str] = ()
    follows: Sequence[str] = ()  # the job whose files it began with


class _ResidentNotes(Section):
    saved: Mapping[str, dict[str, Any]] = _EMPTY  # the type and size of each value that only the save has
    unsaved: Mapping[str, str] = _EMPTY  # why each could not be pickled
    names: Sequence[str] = ()  # all that are in the save
    unpaired: Sequence[int] = ()  # the paired objects that are not
    refusal: dict[str, Any] | None = None  # of a job: what the resident has, since it refused the update


class Notes(_RunNotes, _ReuseNotes, _ReplicaNotes, _ResidentNotes):
    pass
