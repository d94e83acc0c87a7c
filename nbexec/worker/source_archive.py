"""Packs nbexec's own source. Another machine runs this copy, so both sides always match."""

from __future__ import annotations

import functools
import gzip
import io
import tarfile
from pathlib import Path

from nbexec import boot


@functools.cache
def archive() -> bytes:
    """Return a tar.gz of the folder `nbexec`. Equal source gives equal bytes."""
    root, packed = Path(boot.PATH).parent, io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for path in sorted(root.rglob("*")):
            if path.is_file() and "__pycache__" not in path.relative_to(root).parts:
                data, info = path.read_bytes(), tarfile.TarInfo(f"nbexec/{path.relative_to(root)}")
                info.size, info.mode, info.mtime = len(data), 0o600, 10**9
                tar.addfile(info, io.BytesIO(data))
    return gzip.compress(packed.getvalue(), 6, mtime=0)
