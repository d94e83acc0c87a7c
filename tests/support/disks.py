"""A real file system that a test can fill."""

import contextlib
import subprocess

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


def size_of(store):
    """The bytes in a store, but for its copy of nbexec."""
    paths = (path for part in store.iterdir() if part.name != "code" for path in part.rglob("*"))
    return sum(path.stat().st_size for path in paths if path.is_file())
