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

    A field that is added needs a default. One that is at a default of None is not stored.
    """

    STORED_KEYS: ClassVar[dict[str, str]] = {}  # by field, where the two differ

    def to_dict(self) -> dict[str, Any]:
        given = (f.name for f in dataclasses.fields(self) if not (f.default is getattr(self, f.name) is None))
        return {self.STORED_KEYS.get(name, name): getattr(self, name) for name in given}

    @classmethod
    def from_dict(cls: type[M], data: dict[str, Any]) -> M:
        keys = {f.name: cls.STORED_KEYS.get(f.name, f.name) for f in dataclasses.fields(cls)}
        return cls(**{name: data[key] for name, key in keys.items() if key in data})

    def dumps(self) -> bytes:
        return pickle.dumps(self.to_dict(), 5)

    @classmethod
    def loads(cls: type[M], data: bytes) -> M:
        return cls.from_dict(pickle.loads(data))


def read_shared(shared: bytes | str, blobs: Blobs) -> bytes:
    return shared if isinstance(shared, bytes) else blobs.read(shared)
