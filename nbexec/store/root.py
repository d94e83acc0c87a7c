"""The store: its jobs, its blobs, its index and its copies of the package."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator

import xxhash

from nbexec.errors import StoreError, warn
from nbexec.store import files
from nbexec.store.blobs import Blobs, digest
from nbexec.store.clients import Clients
from nbexec.store.code_copies import CodeCopies
from nbexec.store.folder import INPUT, RECORD, JobFolder
from nbexec.store.records import JOB_ID, Environment, JobRecord, Payload

_KEY = re.compile(r"[0-9a-f]{32}")
_PARTS = ("jobs", "blobs", "index", "clients", "run")


class Index:
    """Finds job ids by key. An answer is only a hint, so check the job that it names."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, key: str) -> str:
        return f"{self.folder}/{xxhash.xxh3_128_hexdigest(key.encode(errors='replace'))}"

    def add(self, key: str, job_id: str) -> None:
        files.append(self._path(key), f"{job_id}\n".encode())

    def find(self, key: str) -> list[str]:
        """Return the ids that were added under this key, newest first."""
        path = self._path(key)
        text = files.read_text(path) if os.path.exists(path) else ""  # a read would list the whole folder
        return [word for word in text.split() if JOB_ID.fullmatch(word)][::-1]

    def prune(self, existing: set[str]) -> None:
        """Remove the keys whose jobs are all gone."""
        if os.path.islink(self.folder):
            return
        for name in files.names_in(self.folder):
            path = f"{self.folder}/{name}"
            with contextlib.suppress(OSError):
                if _KEY.fullmatch(name) and not existing & set(files.read_text(path).split()):
                    files.remove(path)


class Store:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.path.realpath(root)
        self.jobs_path = f"{self.root}/jobs"
        self.run_path = f"{self.root}/run"  # backends' own state, which no later release need read
        self.clients = Clients(f"{self.root}/clients")
        self.blobs = Blobs(f"{self.root}/blobs", self.prepare, self.clients.pin_while)
        self.index = Index(f"{self.root}/index")
        self.code = CodeCopies(f"{self.root}/code", self.clients.pin)
        self.origin = 0
        self._own_code = (0, "")  # the origin at which this process has left a copy here, and its name

    def __repr__(self) -> str:
        return f"Store({self.root!r})"

    @property
    def client_id(self) -> str:
        return self.clients.own_id

    def client_alive(self, client_id: str) -> bool:
        return self.clients.alive(client_id)

    def check(self) -> bool:
        """Tell whether the store exists. One that others can write is refused."""
        try:
            files.check_private(self.root, os.stat(self.root))
            jobs = os.stat(self.jobs_path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        files.check_private(self.jobs_path, jobs)
        self.origin = jobs.st_ino
        return True

    def prepare(self) -> None:
        try:
            if not (self.check() and os.path.isdir(self.run_path)):
                self._create()
            if self.clients.pinning:
                self.clients.announce()
        except OSError as error:
            raise StoreError(
                f"Cannot create the job store at {self.root}: {error.strerror}. "
                "Set NBEXEC_HOME to a folder that you can write."
            ) from None

    def _create(self) -> None:
        os.makedirs(self.root, 0o700, exist_ok=True)
        self._own_code = (0, "")
        # NBEXEC_HOME may name a folder with other things in it: leave its mode, and its git status, alone.
        only_ours = {*os.listdir(self.root)} <= {*_PARTS, ".gitignore"}
        if only_ours and not files.trusted():
            # Where quota goes by group, its files must get the group of the project's folder.
            os.chmod(self.root, 0o700 | os.stat(self.root).st_mode & stat.S_ISGID)
        for part in _PARTS:
            os.makedirs(f"{self.root}/{part}", 0o700, exist_ok=True)
        for folder in [self.root] if only_ours else [f"{self.root}/{part}" for part in _PARTS]:
            with contextlib.suppress(FileExistsError):
                files.write_new(f"{folder}/.gitignore", [b"*\n"])
        self.check()
        self._warn_of_open_parents()

    def _warn_of_open_parents(self) -> None:
        parent = self.root
        while parent != (parent := os.path.dirname(parent)):
            mode = os.stat(parent).st_mode
            if mode & stat.S_IWOTH and not mode & stat.S_ISVTX and not files.trusted():
                warn(
                    f"Any user can rename things in {parent}, and so take away the job store at "
                    f"{self.root}. Run `chmod +t` on that folder, or set NBEXEC_HOME."
                )
                return

    @staticmethod
    def new_id() -> str:
        return os.urandom(6).hex()

    def folder(self, job_id: str) -> JobFolder:
        if not JOB_ID.fullmatch(job_id):
            raise StoreError(f"{job_id!r} is not a job id.")
        return JobFolder(self, job_id)

    def ids(self) -> list[str]:
        return [name for name in files.names_in(self.jobs_path) if JOB_ID.fullmatch(name)]

    def folders(self, problems: list[str] | None = None, ids: list[str] | None = None) -> Iterator[JobFolder]:
        """Yield every readable job, in no order. What is wrong with the others goes into `problems`."""
        if not self.check():
            return
        for job_id in self.ids() if ids is None else ids:
            folder = JobFolder(self, job_id)
            try:
                folder.record  # noqa: B018
            except StoreError as error:
                if problems is not None and folder.exists():  # else it is being created or removed
                    problems.append(str(error))
            else:
                yield folder

    def put_environment(self, environment: Environment) -> str:
        return self.blobs.put(files.encode(environment._asdict()))

    def read_environment(self, blob: str) -> Environment:
        return Environment(**json.loads(self.blobs.read(blob)))

    def create(
        self, record: JobRecord, payload: Payload, fill: Callable[[JobFolder], None] | None = None
    ) -> JobFolder:
        """Add a job; call `prepare` first. It exists for others once its record does."""
        record.blobs, record.input, record.origin = list(payload.blobs), digest(payload.data), self.origin
        if self._own_code[0] != self.origin:
            self._own_code = self.origin, self.code.keep_own()
        record.code = self._own_code[1]
        folder = JobFolder(self, record.id, record)
        os.mkdir(folder.path, 0o700)
        try:
            files.write_new(folder.file(INPUT), [payload.data])
            if fill:
                fill(folder)
            files.publish(folder.file(RECORD), [files.encode(vars(record))])
        except BaseException:
            self.discard(folder)
            raise
        return folder

    def discard(self, folder: JobFolder) -> None:
        if not os.path.islink(folder.path):
            files.remove(folder.file(RECORD))
            shutil.rmtree(folder.path, ignore_errors=True)


_stores: dict[str, Store] = {}
_default_root: str | None = None


def open_store(root: str) -> Store:
    """Return this process's one Store for that folder, however the path is spelt."""
    if root not in _stores:
        store = Store(root)
        _stores[root] = _stores.setdefault(store.root, store)
    return _stores[root]


def set_default_root(root: str) -> None:
    global _default_root
    _default_root = root


def current_store() -> Store:
    """Return the store at `NBEXEC_HOME`, or else `.nbexec` in the folder where this was first called."""
    if home := os.environ.get("NBEXEC_HOME"):
        return open_store(os.path.expanduser(home))
    if _default_root is None:
        set_default_root(os.path.abspath(".nbexec"))
    return open_store(str(_default_root))
