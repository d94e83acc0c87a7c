"""What a cell's job is sent, and what it sends back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.message import Message, read_shared
from nbexec.store import JobFolder

#: Among a cell's inputs, this key has the notebook's subclasses, for code that lists them.
SUBCLASSES = "<subclasses>"


@dataclass
class UpstreamJob(Message):
    """A job or sweep that was pending at submit, whose result the job applies before it runs."""

    STORED_KEYS: ClassVar = {"superseded": "dropped"}
    ids: list[str]
    sweep: bool
    detached: bool  # its inputs were not in the kernel, so the job loads them from the store
    superseded: bool  # its objects may be referred to, but it sets no name
    overruled: list[str]  # the names that a later write took from it
    only_rest: bool | None = None  # the kernel has merged the first part of its result


@dataclass
class CellInput(Message):
    """The part of a job's input that all items of a sweep share."""

    STORED_KEYS: ClassVar = {"only_deleted": "doomed", "context_key": "modules"}
    source: str
    packed: Sequence[Any]  # the variables, and the inputs and paired objects of each upstream job
    reads: list[str]  # the names that the cell's own text may read
    names: list[str]  # those, and all that its functions and its upstream jobs' functions may read
    only_deleted: Sequence[str]  # these exist in the kernel, but their values are not needed
    left_out: dict[str, str]  # optional inputs that could not be pickled, and why
    out: Sequence[str] | None  # from --out
    swept: Sequence[str]
    upstream: list[UpstreamJob]
    canonical: list[int] | None  # with --cache: the inputs' memo keys, in the order of their fingerprint
    context: bytes = b""  # a JobContext
    context_key: str = ""
    cache: bool = False
    futures: int = 0  # the compiler's flags for `from __future__` imports
    filename: str = "<cell>"
    generators: dict[str, tuple[str, bytes]] | None = None  # the state of each that has been seeded
    resets: Sequence[str] = ()  # as in a Footprint
    entries: dict[str, list[Any]] | None = (
        None  # by dict that it has only entries of: the keys before its own
    )
    number: int | None = None  # as in In[3]
    update: dict[str, Any] | None = None  # for a resident, an Update in place of `packed` and `upstream`
    gather: Sequence[str] | None = None  # from --gather

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"upstream": [job.to_dict() for job in self.upstream]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> CellInput:
        return super().from_dict(data | {"upstream": [*map(UpstreamJob.from_dict, data["upstream"])]})


@dataclass
class CellItem(Message):
    """The content of a cell job's `input` file."""

    shared: bytes | str  # a CellInput, or its blob
    item: dict[str, Any]  # the packed value of each swept name
    digest: str  # of those values
    stream: str  # names the job's random numbers


@dataclass
class Rest(Message):
    """The remainder of a result, which stays on the other machine. See `dividing`."""

    names: list[str] = field(default_factory=list)  # that it sets
    changed: list[str] = field(default_factory=list)
    targets: list[tuple[str, int]] = field(default_factory=list)  # the table and key of each changed object
    needs: list[str] = field(default_factory=list)  # the jobs whose remainders it builds on
    paired: list[tuple[str, list[int]]] = field(default_factory=list)
    packed: Sequence[Any] = ()


@dataclass
class CellResult(Message):
    """The content of a cell job's `result` file. A position is one in the list of paired objects."""

    STORED_KEYS: ClassVar = {"paired": "seeds"}
    deleted: list[str]
    imported: dict[str, tuple[str, str]]  # names that `from module import name` bound
    modules: list[str]  # submodules to import, since that changes their packages
    warnings: list[str]
    error: PackedError | None
    portable: list[int] | None  # with --cache: each paired object's place in `CellInput.canonical`
    paired: list[tuple[str, list[int]]] = field(default_factory=list)  # each one's table and memo key
    # New values, changed inputs, patches, replacements by position, and perhaps changes to modules.
    packed: Sequence[Any] = ()
    missing: dict[str, str] = field(default_factory=dict)  # outputs that could not be pickled, and why
    spoiled: list[int] = field(default_factory=list)  # always empty; a process of format 1 needs the key
    kept: dict[str, str] | None = None  # inputs whose change could not, and why
    outside: dict[str, Any] | None = None  # an Outside
    holdings: dict[str, Any] | None = None  # from a resident, its Holdings
    # For each rank, by name from --gather: the packed value, or why there is none.
    gathered: list[dict[str, Sequence[Any] | str]] | None = None
    rest: dict[str, Any] | None = None


def read_input(folder: JobFolder) -> tuple[CellInput, CellItem]:
    own = CellItem.loads(folder.read_input().data)
    return CellInput.loads(read_shared(own.shared, folder.store.blobs)), own
