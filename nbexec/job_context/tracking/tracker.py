"""Holds all that a process remembers of its modules, settings and generators.

Each field names the file under `job_context/` that works on it.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from nbexec.job_context.tracking.baseline import Baselines
from nbexec.job_context.tracking.constants import Constants
from nbexec.job_context.tracking.import_hook import ImportHook
from nbexec.job_context.tracking.imports import ImportWatch
from nbexec.objects.clock import Clock
from nbexec.serialization.owned import Place, Root, Step


class Sent:
    """What a process that submits keeps from one submit to the next."""

    def __init__(self) -> None:
        #: The attributes that a cell's text assigns, each after its owner's id (`state/rule.py`).
        self.assigned: set[tuple[int, str]] = set()
        self.refused: set[str] = set()  # the changes that a warning has named (`state/outgoing.py`)
        self.first_digests: weakref.WeakKeyDictionary[Root, dict[Place, Any]] = weakref.WeakKeyDictionary()
        self.additions: dict[str, tuple[Any, set[tuple[str, str]]]] = {}
        self.suspects: set[str] = set()  # packages that may have been changed before us (`state/earlier.py`)
        self.hidden_calls: dict[str, str] = {}  # by package: one that is yet to be told (`state/hidden.py`)
        self.settings: dict[str, Any] = {}  # each as it was last packed (`settings.py`)
        self.ever_set: dict[str, set[str]] = {}
        self.streams: dict[str, tuple[str, int]] = {}  # each generator's state and count (`randomness.py`)
        self.modules: Any = None  # what is imported here, and its frozen source (`context.py`)


class Received:
    """What has come from the other side: a job's from its kernel, and a kernel's from its jobs."""

    def __init__(self) -> None:
        self.context: Any = None  # of the job (`context.py`)
        self.link: Callable[[dict[str, Any]], None] | None = None
        self.waiting: list[Any] = []  # the changes that wait for an import (`state/applying.py`)
        self.made: dict[tuple[Place, Step | None], Any] = {}  # the kernel's patches
        #: In a job: the objects that parcels brought, with a digest. The cell may change them in place.
        self.brought: dict[tuple[Place, Step | None], Any] | None = None
        self.is_watched = False  # a job's cell has begun, so what is written now is no change of the cell's
        self.clock = Clock()  # orders the changes of a job's upstream jobs
        self.setting_hooks: list[tuple[str, Any]] = []  # the writes that wait for an import (`settings.py`)
        self.unwritten: dict[str, dict[str, Any]] = {}  # jobs' settings of libraries that are not imported
        self.shell: dict[str, Any] = {}  # what the kernel's IPython was set to
        self.read_modules: Callable[[], bytes] | None = None  # the kernel's (`modules/submodules.py`)
        self.tried_modules: set[str] = set()
        self.modules_seen = 0
        self.versions: dict[str, Any] = {}  # each module's code as the kernel had it (`modules/frozen.py`)
        self.definitions: dict[str, list[Any]] = {}  # of modules that were renewed (`modules/renewing.py`)


class Generators:
    """What is known of the global random generators (`seeded.py` and `randomness.py`)."""

    def __init__(self) -> None:
        self.owned: dict[str, Any] = {}  # the generator objects of libraries
        self.seeded: set[str] = set()
        self.arriving: dict[str, Any] = {}  # from a job, for a library that is not imported here
        self.restored: dict[str, str] = {}  # the position that each was last given by a job
        self.stream: str | None = None  # the job's
        self.of_rank: dict[str, str] = {}  # what sets this rank's stream of each generator apart
        self.start: Callable[[str, Any, int], object] | None = None
        self.is_watched = True
        self.first: dict[str, bytes] = {}  # each one's state as the job began
        self.drawn: set[str] = set()


class ModuleTracker:
    """Follows imports, knows each module as its import left it, and remembers what went out and came in."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # is held while a job's context is packed
        self.hook = ImportHook()
        self.baselines = Baselines()
        self.constants = Constants(self.baselines)
        self.imports = ImportWatch(self.baselines, self.constants.note_at_import)
        self.sent, self.received, self.generators = Sent(), Received(), Generators()
        self.everywhere: list[Any] = []  # the `%%everywhere` cells that have run here

    def start(self) -> None:
        """Begin to take baselines, with those of the modules that are there already."""
        is_new = self.imports.following not in self.hook.around
        self.hook.surround(self.imports.following)
        if is_new:
            self.imports.add_unseen(predate_us=True)

    def renew_locks(self) -> None:
        self.lock, self.baselines.lock = threading.RLock(), threading.RLock()


tracker = ModuleTracker()
when_imported = tracker.hook.when_imported
os.register_at_fork(after_in_child=tracker.renew_locks)
