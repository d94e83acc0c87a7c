"""What a cell's job or resident is sent, and what it sends back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.migrations import cell_results
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.message import Message, read_shared
from nbexec.store import JobFolder

#: Among a cell's inputs, this key has the notebook's subclasses, for code that lists them.
SUBCLASSES = "<subclasses>"
#: This one has, by pairing and by key, the kernel's objects that residents' answers may refer to.
PAIRED = "<paired>"
#: In an update for a resident, this one has the inputs and the objects of each upstream job.
UPSTREAM = "<upstream>"
#: It stands for the job's id in the names of the tables that its own result makes.
OWN = "."

PAIRS = "pairs"  # the name of the table that a resident's results refer to

Addresses = list[tuple[str, Sequence[int]]]  # some objects, as keys in each of some tables


@dataclass
class UpstreamJob(Message):
    """A job or sweep that was pending at submit, whose result the job applies before it runs."""

    ids: list[str]
    sweep: bool
    detached: bool  # its inputs were not in the kernel, so the job loads them from the store
    superseded: bool  # its objects may be referred to, but it sets no name
    overruled: list[str]  # the names that a later write took from it
    part: str | None = None  # the key of the only part to take, since the kernel has merged the first
    pairing: str = ""  # its result is an answer in this pairing with a resident
    number: int = 0  # of its update there
    is_borrowed: bool = False  # it is not waited for or applied, but a later answer may refer to its objects

    @property
    def id(self) -> str:
        """Return the id of the job, or of the part."""
        return self.ids[0] if self.part is None else f"{self.ids[0]}/{self.part}"

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> UpstreamJob:
        return super().from_dict(cell_results.link(data))


@dataclass
class CellInput(Message):
    """The part of a job's input that all items of a sweep share."""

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
    update: dict[str, Any] | None = None  # for a resident, an Update in place of `packed`
    gather: Sequence[str] | None = None  # from --gather
    remote: dict[str, str] | None = None  # the pairing of each input that only a resident has
    limit: int | None = None  # a larger value becomes a part of its own. With None, the result stays whole
    is_far: bool = False  # the kernel is on another machine, so a change in place is worth a part too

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
class Pickled(Message):
    """One pickle of a result, and the objects that it may refer to. A place is a position among those."""

    # New values, changed inputs, patches, replacements by place, and perhaps changes to modules.
    packed: Sequence[Any] = ()
    paired: Addresses = field(default_factory=list)
    padding: int = 0  # how many blanks the pickler was told of before those; see `Dump.referred`
    referred: Sequence[int] | None = None  # the places that it holds or changes. With None, any may be
    needs: Sequence[str] | None = None  # the ids of the upstream jobs' parts that it builds on, likewise
    reads: Sequence[str] = ()  # the globals of the functions in it

    def addresses(self, places: Iterable[int]) -> list[tuple[str, int]]:
        """Return the table and the key of each place."""
        everything = [(table, key) for table, keys in self.paired for key in keys]
        return [everything[place] for place in places]

    def referred_addresses(self) -> Iterator[tuple[str, int]]:
        if self.referred is None:
            yield from ((table, key) for table, keys in self.paired if table for key in keys)
        elif self.referred:
            yield from self.addresses(self.referred)


@dataclass
class PackedPart(Pickled):
    """A part of a result that stays in the store until something needs it. See `dividing`."""

    key: str = ""
    names: Sequence[str] = ()  # that it sets
    changed: Sequence[str] = ()
    targets: Sequence[int] = ()  # the places of the objects that it changes
    blobs: Sequence[str] | None = None  # with None, it may need any of the job's
    # The rest lets the kernel plan without loading it.
    size: int = 0  # in memory
    type: str = ""
    types: Sequence[str] = ()  # of the objects in it, with their modules
    is_data: bool = False  # it changes only where code visibly writes to it
    writes: Sequence[str] = ()  # the globals that its functions may set


@dataclass
class CellResult(Pickled):
    """The content of a cell job's `result` file: its first part, and the others."""

    deleted: list[str] = field(default_factory=list)
    imported: dict[str, tuple[str, str]] = field(default_factory=dict)  # by `from module import name`
    modules: Sequence[str] = ()  # submodules to import, since that changes their packages
    warnings: list[str] = field(default_factory=list)
    error: PackedError | None = None
    portable: list[int] | None = None  # with --cache: each paired object's position in `CellInput.canonical`
    missing: dict[str, str] = field(default_factory=dict)  # outputs that could not be pickled, and why
    kept: dict[str, str] | None = None  # inputs whose change could not, and why
    outside: dict[str, Any] | None = None  # an Outside
    holdings: dict[str, Any] | None = None  # from a resident, its Holdings
    # For each rank, by name from --gather: the packed value, or why there is none.
    gathered: list[dict[str, Sequence[Any] | str]] | None = None
    parts: Sequence[dict[str, Any]] = ()  # each is a PackedPart
    # These let a later kernel plan without loading it.
    sets: Sequence[str] = ()
    changes: Sequence[str] = ()
    holds: Sequence[str] = ()  # the inputs with a mutable object that it refers to

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> CellResult:
        return super().from_dict(cell_results.result(data))


# Between a kernel and a resident


class RemoteValue(NamedTuple):
    """What the kernel is told of a value that stays. It is stored as a plain tuple."""

    type: str = ""
    size: int = 0
    why: str = ""  # it cannot be pickled, if that is known
    keys: Sequence[int] = ()  # of the paired objects that it holds
    reads: Sequence[str] = ()  # the globals of the functions in it
    writes: Sequence[str] = ()


@dataclass
class Update(Message):
    """All that has changed in the kernel since the last one, as far as this cell can reach."""

    pairing: str  # a new kernel starts a new one
    number: int
    follows: int  # the number of the last one
    seeds: list[int]  # the keys of the pairs that the cell can reach, in the order that `packed` has them
    packed: Sequence[Any]  # values by name, patches and replacements
    unbound: list[str]  # these have another value in the kernel now, or none
    forgotten: list[int]  # the keys of pairs that the kernel has no use for
    remote: list[str]  # the names that the kernel takes to be held here
    # By the number of each cell that the kernel has not merged: the names that were written after it.
    unmerged: dict[int, list[str]]
    reaches_all: bool  # it uses values that the kernel cannot look into, so it may change any pair
    # A fetch asks for these names, and for the changes to these pairs.
    wanted: Sequence[str] = ()
    wanted_keys: Sequence[int] = ()
    only_small: bool = False
    for_job: bool = False  # that cannot ask again, so also for the changes to all that those lead to

    @property
    def is_fetch(self) -> bool:
        return bool(self.wanted or self.wanted_keys or self.for_job)


@dataclass
class Holdings(Message):
    pairing: str
    applied: int  # the number of the last update that it has
    refused: bool = False  # it could not take this job's update
    unpaired: Sequence[int] = ()  # keys that it lacks
    remote: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # a RemoteValue by name
    stayed: Sequence[str] = ()  # those among them that this cell has set
    fetched: Sequence[str] = ()  # these are among the result's values or deleted names, but were not set
    # The pairs whose changes stay, so that the kernel's objects are stale. Each has why it cannot be sent.
    stale: dict[int, str] = field(default_factory=dict)
    stale_names: Sequence[str] = ()  # the inputs that hold them
    deeper: Sequence[int] = ()  # other pairs that lead to more here than in the kernel, as through a graph
    within: tuple[Any, ...] = ()  # a RemoteValue of all that the stale and the deeper ones hold here
    saved: dict[str, Any] | None = None  # a Saved, in the result of the resident itself


@dataclass
class Saved(Message):
    packed: Sequence[Any]  # the values by name, and the paired objects by key
    remote: list[str]
    of_functions: list[str]
    states: dict[int, tuple[Any, ...]]  # of the stale pairs: see `Twins.describe_state`


def read_input(folder: JobFolder) -> tuple[CellInput, CellItem]:
    own = CellItem.loads(folder.read_input().data)
    return CellInput.loads(read_shared(own.shared, folder.store.blobs)), own
