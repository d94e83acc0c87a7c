"""Stores and source of earlier releases, put where a test can use them."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from nbexec.store import Environment, current_store

same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its pickled code is Python 3.11's")


def _extract(archive, folder):
    for member in filter(tarfile.TarInfo.isfile, archive):
        (path := folder / member.name).parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_bytes(archive.extractfile(member).read())


def unpack_store(commit, store_dir):
    with tarfile.open(Path(__file__).with_name(f"store-{commit}.tar.xz")) as archive:
        _extract(archive, store_dir)
    for folder in (store_dir, store_dir / "jobs"):
        folder.chmod(0o700)


def move_in(commit, store_dir):
    """Unpack a store, and give its jobs this machine's interpreter, folder and variables."""
    unpack_store(commit, store_dir)
    store = current_store()
    store.prepare()
    here = {"python": sys.executable, "cwd": os.getcwd()}
    here["environment"] = store.put_environment(Environment(dict(os.environ), [], {}))
    for path in store_dir.glob("jobs/*/job.json"):
        record = json.loads(path.read_text())
        if "host" not in record["options"]:
            path.write_text(json.dumps(record | here))


def unpack_source(commit, folder):
    """Put that commit's package into the folder. It comes from the repository's history."""
    done = subprocess.run(
        ["git", "archive", commit, "nbexec"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if done.returncode:
        pytest.skip(f"needs a clone that has the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        _extract(archive, folder)
