"""The base of the dataclasses that go to a job and come back."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any, TypeVar

from nbexec.migrations import renames
from nbexec.store import Blobs

M = TypeVar("M", bound="Message")


@dataclasses.dataclass
class Message:
    """A dataclass that is stored as a plain dict, so no class is named. A reader skips unknown keys.

    A field that is added needs a default. One that has a default is not stored while it is None.
    """

    def to_dict(self) -> dict[str, Any]:
        defaults = vars(type(self))
        return {name: value for name, value in vars(self).items() if not (value is None and name in defaults)}

    @classmethod
    def from_dict(cls: type[M], data: dict[str, Any]) -> M:
        names: tuple[str, ...] = cls.__match_args__
        earlier = renames.EARLIER_KEYS.get(cls.__name__, {})
        keys = ((name, name if name in data else earlier.get(name)) for name in names)
        return cls(**{name: data[key] for name, key in keys if key in data})

    def dumps(self) -> bytes:
        return pickle.dumps(self.to_dict(), 5)

    @classmethod
    def loads(cls: type[M], data: bytes) -> M:
        return cls.from_dict(pickle.loads(data))


def read_shared(shared: bytes | str, blobs: Blobs) -> bytes:
    return shared if isinstance(shared, bytes) else blobs.read(shared)
