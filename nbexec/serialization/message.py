"""The base of the dataclasses that go to a job and come back."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any, ClassVar, TypeVar

from nbexec.store import Blobs

M = TypeVar("M", bound="Message")


@dataclasses.dataclass
class Message:
    """It is stored as a plain dict, so no class is named, and a reader skips the keys that it does not know.

    A field that is added needs a default. One that has a default is not stored while it is None.
    """

    STORED_KEYS: ClassVar[dict[str, str]] = {}  # by field, where the two differ

    def to_dict(self) -> dict[str, Any]:
        keys, defaults = self.STORED_KEYS, vars(type(self))
        return {keys.get(n, n): v for n, v in vars(self).items() if not (v is None and n in defaults)}

    @classmethod
    def from_dict(cls: type[M], data: dict[str, Any]) -> M:
        names: tuple[str, ...] = cls.__match_args__
        keys = ((name, cls.STORED_KEYS.get(name, name)) for name in names)
        return cls(**{name: data[key] for name, key in keys if key in data})

    def dumps(self) -> bytes:
        return pickle.dumps(self.to_dict(), 5)

    @classmethod
    def loads(cls: type[M], data: bytes) -> M:
        return cls.from_dict(pickle.loads(data))


def read_shared(shared: bytes | str, blobs: Blobs) -> bytes:
    return shared if isinstance(shared, bytes) else blobs.read(shared)
