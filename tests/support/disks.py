"""A real file system that a test can fill."""

import contextlib
import fnmatch
import os
import subprocess
from pathlib import Path

from tests.support.rigs import require


@contextlib.contextmanager
def mounted(folder, megabytes):
    folder.mkdir(exist_ok=True)
    argv = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "tmpfs", folder]
    require(subprocess.run(argv, capture_output=True).returncode == 0, "mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def full(folder):
    with contextlib.suppress(OSError), open(folder / "ballast", "wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    try:
        yield
    finally:
        (folder / "ballast").unlink()


def each_in(folder, look, pattern="*"):
    """Map each path in a store to what `look` gives. Its processes may be removing files meanwhile."""
    found = {}
    for parent, folders, names in os.walk(folder):
        for name in fnmatch.filter([*folders, *names], pattern):
            with contextlib.suppress(FileNotFoundError):
                found[path] = look(path := Path(parent, name))
    return found


def with_mode(store, bits):
    """The store and the paths in it that have any of these permissions."""
    infos = {store: store.stat(), **each_in(store, Path.stat)}
    return [path for path, info in infos.items() if info.st_mode & bits]


def holding(store, text, pattern="*"):
    """The files in a store that have this text."""
    has = each_in(store, lambda path: path.is_file() and text.encode() in path.read_bytes(), pattern)
    return [path for path in has if has[path]]


def size_of(store):
    """The bytes in a store, but for its copy of nbexec."""
    sizes = each_in(store, lambda path: path.stat().st_size if path.is_file() else 0)
    return sum(size for path, size in sizes.items() if path.relative_to(store).parts[0] != "code")
