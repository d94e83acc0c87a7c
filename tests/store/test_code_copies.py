"""The store's copies of the package: made once, run only where they were made, and removed when unused."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nbexec
from nbexec import boot
from nbexec.store import Store, cleanup, code_copies, current_store
from tests.support.programs import script

OTHER = "0" * 32 + "-1"


def copies(store):
    return sorted(Path(store.code.folder).iterdir())


@pytest.fixture
def store(store_dir):
    (store := current_store()).prepare()
    return store


def test_it_is_made_once_with_its_bytecode(store):
    with ThreadPoolExecutor(3) as pool:
        started = set(pool.map(lambda _: Store(store.root).code.boot_file(), range(3)))
    (copy,) = copies(store)
    assert started == {f"{copy}/nbexec/boot.py"}
    bytecode = {path: path.stat().st_ino for path in copy.rglob("*.pyc")}
    assert len(bytecode) == len([*copy.rglob("*.py")]) == len([*Path(boot.FOLDER).rglob("*.py")])
    assert nbexec.submit(lambda: sys.modules["nbexec.boot"].PATH).result() in started
    assert {path: path.stat().st_ino for path in copy.rglob("*.pyc")} == bytecode


def test_a_traceback_leaves_out_the_copys_frames(store):
    error = nbexec.submit(lambda: 1 / 0).exception()
    assert "1 / 0" in str(error.__cause__) and store.code.folder not in str(error.__cause__)


def test_the_code_in_a_copied_store_is_not_run(store, tmp_path):
    Path(store.code.boot_file()).write_text("planted")
    shutil.copytree(store.root, tmp_path / "clone")
    started = Store(tmp_path / "clone").code.boot_file(code_copies.own_name())
    assert Path(started).read_text() == Path(boot.PATH).read_text()


def test_a_copy_that_a_power_cut_has_emptied_is_made_again(store):
    Path(started := store.code.boot_file()).write_text("")
    os.utime(*copies(store), (1, 1))
    assert store.code.boot_file() == started and Path(started).read_text() == Path(boot.PATH).read_text()


@pytest.mark.parametrize(
    "user", ["nobody", "job", "job with no copy", "finished job", "client", "supervisor"]
)
def test_clean_up_removes_only_unused_copies(store, user):
    job = nbexec.Executor(hold=True).submit(abs, 1)
    (own,) = copies(store)
    (other := own.with_name(own.name.replace(code_copies.own_name(), OTHER))).mkdir()
    (users := own.with_name("my project")).mkdir()
    record = Path(store.folder(job.id).file("job.json"))
    if "job" in user:
        record.write_text(record.read_text().replace(code_copies.own_name(), "" if "no" in user else OTHER))
    if user == "finished job":
        job.cancel()
    if user == "client":
        store.clients.pin(OTHER)
    long_ago = own.stat().st_mtime - 7200
    for folder in (own, users) if user == "supervisor" else (own, users, other):
        os.utime(folder, (long_ago, long_ago))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(code_copies.processes, "boot_time", float)  # this machine may be younger
        cleanup.trim(store, 0, 0)
    assert own.exists() and users.exists()
    assert other.exists() == (user not in ("nobody", "finished job"))


def test_a_jobs_subprocess_gets_the_frozen_modules_where_the_stores_path_has_a_colon(store_dir, monkeypatch):
    monkeypatch.setenv("NBEXEC_HOME", f"{store_dir}:a")
    Path("mine.py").write_text("V = 1")
    assert (
        script("""
        import mine, subprocess, sys
        argv = [sys.executable, "-c", "import mine; print(mine.V)"]
        job = nbexec.Executor(hold=True).submit(lambda: subprocess.check_output(argv, text=True))
        open("mine.py", "w").write("V = 222")
        job.release()
        print(job.result())
    """)
        == "1"
    )
