"""The ways in which code can use a path."""

from __future__ import annotations

import enum
import os


class Use(enum.Enum):
    LOOK = enum.auto()  # it asks whether the path exists, or for its size
    READ = enum.auto()
    LIST = enum.auto()
    UPDATE = enum.auto()  # it may read the content, and change any of it
    APPEND = enum.auto()
    CREATE = enum.auto()  # it fails if there is a file
    MOVE = enum.auto()  # away from this path
    REWRITE = enum.auto()  # it opens the file, and empties it
    DISCARD = enum.auto()  # it removes the path, or puts another file in its place
    MAKE = enum.auto()  # a folder

    @classmethod
    def of_flags(cls, flags: int) -> Use:
        if flags & os.O_DIRECTORY:
            return cls.LOOK
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return cls.CREATE
        if flags & os.O_TRUNC:
            return cls.REWRITE
        if not flags & (os.O_WRONLY | os.O_RDWR):
            return cls.READ
        return cls.APPEND if flags & os.O_APPEND and not flags & os.O_RDWR else cls.UPDATE


#: These need the file's content to be there.
NEED_CONTENT = (Use.READ, Use.UPDATE, Use.APPEND, Use.MOVE)
#: These leave nothing of what the path held.
REPLACING = (Use.REWRITE, Use.DISCARD, Use.MAKE)
