"""The store's guards and its clean-up."""

import json
import os
import shutil
import stat
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

import nbexec
from nbexec.store import cleanup, current_store
from nbexec.supervisor.address import Address
from nbexec.testing.gate import until
from tests.support.disks import size_of, with_mode
from tests.support.programs import cli, script, supervisor
from tests.support.rigs import require

MIB = 1 << 20
NOBODY = 65534


def test_it_is_private_whatever_the_umask(store_dir, backend):
    before = os.umask(0)
    try:
        ex = nbexec.Executor(backend=backend, cache=True)
        ex.submit(lambda data: nbexec.checkpoint(data) or nbexec.progress(1) or data, bytes(2 * MIB)).result(
            60
        )
    finally:
        os.umask(before)
    assert with_mode(store_dir, 0o077) == []


def test_the_supervisors_socket_is_in_a_private_folder():
    nbexec.submit(abs, 1).result()
    sockets = (
        supervisor().net_connections("all")
        if hasattr(supervisor(), "net_connections")
        else supervisor().connections("all")
    )
    assert {connection.family.name for connection in sockets} == {"AF_UNIX"}
    (path,) = {connection.laddr for connection in sockets} - {""}
    assert stat.S_IMODE(Path(path).parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_store_that_others_can_write_is_refused_unless_trusted(store_dir, monkeypatch, mode):
    store_dir.mkdir()
    store_dir.chmod(mode)
    for use in (lambda: nbexec.submit(abs, 1), nbexec.jobs):
        with pytest.raises(nbexec.NbexecError, match=r"chmod.*NBEXEC_TRUST_STORE"):
            use()
    monkeypatch.setenv("NBEXEC_TRUST_STORE", "1")
    assert nbexec.submit(abs, -1).result() == 1


def test_a_result_that_is_a_link_or_open_to_others_is_not_loaded(tmp_path):
    linked, opened = nbexec.submit(abs, 1), nbexec.submit(abs, 2)
    linked.wait(), opened.wait()
    (linked.folder / "1.result").rename(tmp_path / "elsewhere")
    (linked.folder / "1.result").symlink_to(tmp_path / "elsewhere")
    (opened.folder / "1.result").chmod(0o666)
    assert "symbolic link" in str(linked.exception()) and "other users" in str(opened.exception())


def test_a_store_or_a_result_that_belongs_to_another_user_is_refused(store_dir):
    require(os.geteuid() == 0, "only root can give a file away")
    job = nbexec.submit(abs, 1)
    job.wait()
    os.chown(job.folder / "1.result", NOBODY, -1)
    assert "belongs to another user" in str(job.exception())
    os.chown(store_dir, NOBODY, -1)
    for use in (lambda: nbexec.submit(abs, 1), nbexec.jobs):
        with pytest.raises(nbexec.NbexecError, match=r"belongs to another user.*NBEXEC_HOME"):
            use()


@pytest.mark.parametrize("part", ["input", "blob", "environment"])
@pytest.mark.parametrize("flaw", ["symbolic link", "other users"])
def test_a_worker_loads_nothing_that_is_a_link_or_open_to_others(tmp_path, part, flaw):
    job = nbexec.Executor(hold=True, env={"A": "1"}).submit(lambda _: os.mkdir("ran"), os.urandom(2 * MIB))
    record, blobs = job._folder.record, current_store().blobs
    name = {"blob": max(record.blobs, key=blobs.size), "environment": record.environment}.get(part)
    path = Path(blobs.path(name)) if name else job.folder / "input"
    if flaw == "symbolic link":
        path.symlink_to(path.rename(tmp_path / "elsewhere"))
    else:
        path.chmod(0o666)
    job.release()
    assert flaw in str(job.exception(60)) and not os.path.exists("ran")


def test_a_blob_that_is_cut_short_is_not_loaded():
    job = nbexec.submit(np.ones, MIB)
    job.wait()
    for name in job._folder.outcome().blobs:
        os.truncate(current_store().blobs.path(name), 4096)
    assert "damaged" in str(job.exception())


def test_a_store_behind_a_link_works_and_a_parent_that_anyone_can_write_is_warned_of(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    home.chmod(0o777)
    (tmp_path / "link").symlink_to(home)
    monkeypatch.setenv("NBEXEC_HOME", str(tmp_path / "link/store"))
    with pytest.warns(UserWarning, match=f"Any user can rename things in {home},"):
        assert nbexec.submit(abs, -1).result(60) == 1
    home.chmod(0o1777)
    monkeypatch.setenv("NBEXEC_HOME", str(tmp_path / "link/another"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        current_store().prepare()


def test_the_supervisor_hangs_up_on_another_user_who_gets_past_its_folder():
    require(os.geteuid() == 0, "only root can act as another user")
    nbexec.submit(abs, 1).result()
    path = Path(Address(current_store()).socket_path())
    path.parent.chmod(0o711), path.chmod(0o777)
    answers = script(f"""
        import os, socket
        for user in (0, {NOBODY}):
            os.seteuid(user)
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect({str(path)!r})
                print(sock.recv(1))
    """)
    assert answers.split() == ["b'{'", "b''"]


def test_listing_unpickles_nothing_and_a_copied_store_starts_nothing(tmp_path, store_dir, monkeypatch):
    script("""
        import os
        class Trap:
            def __reduce__(self): return os.mkdir, ("sprung",)
        nbexec.submit(Trap).wait()
        nbexec.Executor(hold=True, name="waiting").submit(os.mkdir, "ran")
    """)
    shutil.copytree(store_dir, tmp_path / "copy")
    next((tmp_path / "copy").glob("jobs/*/hold")).unlink()
    monkeypatch.setenv("NBEXEC_HOME", str(tmp_path / "copy"))
    assert [job["state"] for job in json.loads(cli("ls", "--json").stdout)] == ["done", "queued"]
    assert supervisor() is None and not {"sprung", "ran"} & set(os.listdir())
    assert cli("wait", "waiting").returncode == 0 and os.path.isdir("ran")


def test_secrets_stay_out_of_records_and_command_lines(store_dir, monkeypatch, gate, backend):
    monkeypatch.setenv("KERNEL_TOKEN", "hunter2-a")
    ex = nbexec.Executor(backend=backend, env={"TOKEN": "hunter2-b"}, setup="export MORE=hunter2-c")
    job = ex.submit(gate.block)
    worker = psutil.Process(gate.await_entered()[0])
    shown = [repr(ex), repr(job), json.dumps(job.as_dict()), *worker.cmdline(), *worker.parent().cmdline()]
    shown += [path.read_text(errors="replace") for path in job.folder.iterdir() if path.suffix != ".tmp"]
    assert "hunter2" not in "".join(shown) and worker.environ()["TOKEN"] == "hunter2-b"


def test_the_default_store_stays_where_it_was_first_used_and_out_of_git(monkeypatch):
    monkeypatch.delenv("NBEXEC_HOME")
    subprocess.run(["git", "init", "-q"], check=True)
    said = script("""
        import os
        first = nbexec.submit(abs, 1)
        os.mkdir("sub"); os.chdir("sub")
        print(nbexec.submit(abs, first).result(), len(nbexec.jobs()))
    """)
    assert said == "1 2" and os.path.isdir(".nbexec")
    assert subprocess.check_output(["git", "status", "--short"], text=True) == "?? script.py\n"


def test_a_newer_format_is_refused_and_left_alone(store_dir):
    job_id = script("job = nbexec.submit(bytes, 2 << 20); job.result(); print(job.id)")
    record = store_dir / "jobs" / job_id / "job.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format": 99}))
    before = {
        path: path.read_bytes()
        for part in ("jobs", "blobs")
        for path in (store_dir / part).rglob("*")
        if path.is_file()
    }
    with pytest.raises(nbexec.NbexecError, match=r"format 99.*Upgrade"):
        nbexec.get_job(job_id)
    assert "format 99" in cli("ls").stderr and cli("cancel", job_id).returncode == 1
    assert cli("gc", "--older-than", "0s", "--uncollected").returncode == 0
    assert {path: path.read_bytes() for path in before} == before


def test_gc_frees_what_was_delivered_and_spares_the_rest(store_dir):
    uncollected, waiting = script("""
        import os
        nbexec.submit(len, os.urandom(8 << 20)).result()
        uncollected, needed = nbexec.submit(bytes, 2 << 20), nbexec.submit(bytes, 3 << 20)
        uncollected.wait(), needed.result()
        print(uncollected.id, nbexec.Executor(hold=True).submit(len, needed).id)
    """).split()
    assert "Removed 0" in cli("gc").stdout
    said = cli("gc", "--older-than", "0s").stdout
    assert "Removed 1 job(s) and freed 8 MiB" in said and "1 uncollected" in said and "1 needed" in said
    assert size_of(store_dir) < 6 * MIB
    nbexec.get_job(waiting).release()
    assert (nbexec.get_job(waiting).result(), len(nbexec.get_job(uncollected).result())) == (3 * MIB, 2 * MIB)


def test_gc_spares_what_a_live_process_has_mapped(store_dir):
    array = nbexec.submit(np.ones, MIB).result()
    assert "Removed 1" in cli("gc", "--older-than", "0s").stdout
    assert size_of(store_dir) > array.nbytes and array.sum() == MIB


def test_clean_up_follows_no_links(store_dir, tmp_path):
    precious = tmp_path / "precious"
    job_id = script("job = nbexec.submit(abs, 1); job.result(); print(job.id)")
    shutil.copytree(store_dir / "jobs" / job_id, precious)
    before = sorted(os.listdir(precious))
    (store_dir / "jobs" / job_id / "link").symlink_to(precious)
    (store_dir / "jobs" / ("a" * 12)).symlink_to(precious)
    (store_dir / "blobs" / ("b" * 32 + "-1")).symlink_to(precious / "input")
    (store_dir / "jobs" / "notes").mkdir()
    cleanup.trim(current_store(), 0, 0)
    assert "Removed 1" in cli("gc", "--older-than", "0s").stdout
    assert sorted(os.listdir(precious)) == before and (store_dir / "jobs" / "notes").is_dir()


def test_the_oldest_delivered_values_go_first_to_fit_the_size(store_dir):
    ids = script("""
        import os
        for _ in range(3):
            job = nbexec.submit(os.urandom, 2 << 20); job.result(); print(job.id)
    """).split()
    store, now = current_store(), time.time()
    for age, job_id in zip((300, 200, 100), ids, strict=True):
        outcome = Path(store.folder(job_id).file("outcome.json", 1))
        facts = json.loads(outcome.read_text())
        outcome.write_text(json.dumps({**facts, "ended": now - age}))
        for path in [store.folder(job_id).file("delivered"), *map(store.blobs.path, facts["blobs"])]:
            os.utime(path, (now - age - 1,) * 2)
    assert cleanup.trim(store, 3600, 5 * MIB).jobs == 1
    assert size_of(store_dir) < 5 * MIB and len(nbexec.get_job(ids[1]).result()) == 2 * MIB
    dropped = nbexec.get_job(ids[0])
    assert dropped.state == "done" and "dropped by clean-up" in str(dropped.exception())


def test_clean_up_happens_by_itself_and_warns_of_what_it_may_not_drop(store_dir):
    script("import os; nbexec.submit(len, os.urandom(8 << 20)).result()")
    nbexec.configure(keep_for="0.1s", keep_size="1M")
    nbexec.submit(os.urandom, 2 * MIB).wait()
    until(lambda: size_of(store_dir) < 4 * MIB, "the clean-up")
    with pytest.warns(UserWarning, match="nobody collected") as caught:
        until(lambda: nbexec.Executor() and len(caught), "the warning")


def test_a_job_can_be_resubmitted_after_the_one_it_followed_was_removed():
    first = nbexec.submit(abs, 1)
    second = nbexec.Executor(after=first).submit(abs, -2)
    first.result(), second.wait()
    assert "Removed 1" in cli("gc", "--older-than", "0s").stdout
    assert second.resubmit().result(60) == 2
