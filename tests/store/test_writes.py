"""A kill, a full disk or a quota at each step of writing to the store."""

import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading

import psutil
import pytest

import nbexec
from nbexec.store import Store, current_store
from nbexec.testing.gate import until
from tests.support.programs import gone, supervisor

LARGE = 2 << 20  # such a value goes into a blob


def sabotage(step, code=None):
    """Make one of this thread's writes, links and renames fail with that code, or else kill the process.

    It leaves a file named `struck` when it does. A write that is killed gets half way.
    """
    steps, mine = itertools.count(), threading.current_thread()

    def wrap(real):
        def call(first, second):
            on_disk = not isinstance(first, int) or stat.S_ISREG(os.fstat(first).st_mode)
            if threading.current_thread() is not mine or not on_disk or next(steps) != step:
                return real(first, second)
            open("struck", "w").close()
            if code:
                raise OSError(code, os.strerror(code))
            if isinstance(first, int):
                real(first, second[: len(second) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        return call

    os.write, os.link, os.replace = map(wrap, (os.write, os.link, os.replace))


def each_step():
    """Counts up for as long as the last fault found a step to strike."""
    for step in itertools.count():
        yield step
        if not os.path.exists("struck"):
            assert step >= 5
            return
        os.unlink("struck")


def value_of(step):
    return bytes([step]) * LARGE


def test_a_worker_killed_at_each_step_is_retried_from_a_whole_checkpoint():
    def work(step):
        if (state := nbexec.restore()) is None:
            nbexec.checkpoint(b"old")
            sabotage(step)
            nbexec.checkpoint(value_of(step))
        return state, value_of(step)

    restored = set()
    for step in each_step():
        job = nbexec.Executor(retries=1).submit(work, step)
        state, value = job.result(60)
        assert value == value_of(step) and state in (None, b"old", value)
        assert job.attempts == 1 + os.path.exists("struck")
        restored.add(len(state or ""))
    assert restored == {0, len(b"old"), LARGE}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT], ids=errno.errorcode.get)
def test_a_result_outlasts_a_disk_that_is_full_for_a_moment_at_each_step(code):
    for step in each_step():
        job = nbexec.submit(lambda step: sabotage(step, code) or value_of(step), step)
        assert job.result(60) == value_of(step) and job.attempts == 1


def test_a_client_killed_at_each_step_of_a_submit_leaves_a_whole_job_or_none(store_dir):
    nbexec.submit(abs, 1).result()
    code = f"""if True:
        import sys; sys.path[:0] = {sys.path!r}
        import nbexec
        from tests.store.test_writes import sabotage, value_of
        step = int(sys.argv[1])
        executor = nbexec.Executor(name=f"step {{step}}")
        sabotage(step)
        executor.submit(sum, value_of(step))
    """
    for step in each_step():
        client = subprocess.run([sys.executable, "-c", code, str(step)], timeout=60)
        assert client.returncode == (-signal.SIGKILL if os.path.exists("struck") else 0)
    assert list(store_dir.rglob("*.tmp")) and len(current_store().ids()) > len(nbexec.jobs())
    left = {int(job.name.split()[1]): job for job in nbexec.jobs()[1:]}
    assert step in left and all(job.result(60) == n * LARGE for n, job in left.items())
    again = nbexec.Executor().sweep(sum, map(value_of, range(step)))
    assert again.results(60) == [n * LARGE for n in range(step)]


def test_a_write_that_fails_makes_the_supervisor_miss_no_other_jobs_end(store_dir, gate):
    jobs = [nbexec.submit(gate.block) for _ in range(2)]
    for job in jobs:
        nbexec.submit(abs, job)  # the end of each job means a write to this one's folder
    workers = list(map(psutil.Process, gate.await_entered(2)))
    (paused := supervisor()).suspend()  # so that it hears of both ends at once
    try:
        shutil.rmtree(store_dir)
        for worker in workers:
            worker.kill()
        until(lambda: not any(worker.is_running() for worker in workers), "both to be reaped")
        paused.resume()
        until(lambda: gone(paused), "the supervisor of a deleted store to exit", 30)
    finally:
        if not gone(paused):
            paused.kill()


def test_a_blob_that_another_writer_finished_first_is_not_replaced(tmp_path):
    ours, theirs, data, inodes = Store(tmp_path).blobs, Store(tmp_path).blobs, os.urandom(1000), []
    with ours.staging(lambda length: inodes.append(os.stat(theirs.path(theirs.put(data))).st_ino)):
        path = ours.path(ours.put(data))
    assert inodes == [os.stat(path).st_ino]
    os.truncate(path, 10)
    assert ours.read(ours.put(data)) == data
    assert not [name for name in os.listdir(ours.folder) if name.endswith(".tmp")]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to any group")
def test_the_store_keeps_the_group_of_a_projects_folder(tmp_path):
    os.chown(tmp_path, -1, 4242)
    tmp_path.chmod(0o2770)
    blobs = Store(tmp_path / "store").blobs
    info = os.stat(blobs.path(blobs.put(b"value")))
    assert (info.st_gid, info.st_mode & 0o777) == (4242, 0o600)
