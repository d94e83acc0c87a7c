"""A disk whose hosts cache what they have seen, as NFS's do. bindfs stands in for it."""

import fcntl
import os
import struct
import subprocess
import sys

import pytest

import nbexec
from nbexec.store import files
from nbexec.system import file_versions
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.clusters import client, outcome
from tests.support.kernel import Kernel
from tests.support.rigs import installed, require

# The job takes another host's name, and goes to the true files by the same path, past this host's cache.
ELSEWHERE = """#!/bin/sh
exec unshare --uts --mount sh -c 'hostname other; mount --bind {true} {cached}; exec "$@"' sh {python} "$@"
"""


@pytest.fixture
def cached(tmp_path):
    require(os.geteuid() == 0 and installed("bindfs", "unshare"), "needs root, and bindfs")
    true, cached = tmp_path / "true", tmp_path / "cached"
    true.mkdir(), cached.mkdir()
    timeouts = "attr_timeout=600,entry_timeout=600,negative_timeout=600"
    subprocess.run(["bindfs", "--multithreaded", "-o", timeouts, true, cached], check=True)
    yield cached
    subprocess.run(["umount", "--lazy", cached], check=True)


@pytest.mark.slurm
@pytest.mark.filterwarnings("ignore:The job store")
def test_what_a_job_wrote_on_another_host_shows_to_cells_and_jobs_that_waited(
    slurm, cached, tmp_path, store_dir
):
    (python := tmp_path / "python").write_text(
        ELSEWHERE.format(true=tmp_path / "true", cached=cached, python=sys.executable)
    )
    python.chmod(0o700)
    for name in ("gone.txt", "grown.txt"):
        (cached / name).write_text("1")
    look = (
        "[os.path.exists(p) and os.path.getsize(p) for p in ('b.txt', 'new/c.txt', 'gone.txt', 'grown.txt')]"
    )
    with Kernel(tmp_path) as kernel:
        kernel.run(f"import os; from pathlib import Path; os.chdir({str(cached)!r})")
        assert kernel.value(look) == [False, False, 1, 1]
        kernel.run(
            f"%%submit -b slurm --python {python}\n"
            "os.mkdir('new'); os.remove('gone.txt')\n"
            "for name in ('b.txt', 'new/c.txt', 'grown.txt'): Path(name).write_text('123')\n"
            "wrote = True"
        )
        assert kernel.value(f"wrote and {look}") == [3, 3, False, 3]

    # With no client alive, only the job itself can look again.
    assert not (cached / "d.txt").exists()
    code = f"""
        import os
        os.chdir({str(cached)!r})
        ex = nbexec.Executor(backend="slurm")
        other = ex.options(python={str(python)!r})
        writer = other.options(native=dict(begin="now+1hour")).submit(Path("d.txt").write_text, "4")
        between = other.submit(abs, writer)
        print(writer.native_id, ex.options(after=[between]).submit(Path("d.txt").read_text).id)
    """
    writer, reader = client(code)
    slurm.run("scontrol", "update", f"JobId={writer}", "StartTime=now")
    assert outcome(reader).state == "done" and nbexec.get_job(reader).result(SOON) == "4"


def test_looking_again_makes_no_file(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("folder")
    files.refresh(f"{tmp_path}/link/removed")
    assert not os.listdir(tmp_path / "folder")


@pytest.mark.parametrize("query", ["F_OFD_GETLK", "F_GETLK"], ids=["NFS", "BSD"])
def test_a_file_is_not_called_locked_where_both_kinds_of_lock_are_one(tmp_path, monkeypatch, query):
    """On NFS and the BSDs, `flock` locks all of a file's bytes, and the other kind meets that (flock(2))."""

    def flock(fd, how):
        lock = (fcntl.F_UNLCK if how & fcntl.LOCK_UN else fcntl.F_RDLCK, 0, 0, 0, 0)
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", *lock))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(file_versions, "_GET_LOCK", getattr(fcntl, query))
    monkeypatch.setattr(file_versions, "_parked", [])
    with open(path := tmp_path / "data", "w+") as file:
        assert [file_versions.is_locked(str(path)) for _ in range(2)] == [False, False]
        flock(file, fcntl.LOCK_EX)
        assert file_versions.is_locked(str(path))
