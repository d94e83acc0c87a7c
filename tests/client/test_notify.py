"""`notify` tells each address once, with or without a client, and keeps the address to itself."""

import json
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import nbexec
from nbexec.errors import OptionError
from nbexec.notebook import flags
from nbexec.store import cleanup, current_store, notifications
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support import account
from tests.support.disks import holding
from tests.support.kernel import Kernel
from tests.support.listener import Listener
from tests.support.rigs import public_folder
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401


@pytest.fixture
def listener():
    with Listener() as found:
        yield found


def leave_jobs(listener, code, folder=".", **options):
    """Submit from a script that ends at once. Its jobs wait in `hold()` until it has."""
    gone = os.path.abspath(f"{folder}/{os.urandom(4).hex()}")
    script = f"""
import nbexec, os, sys, time
told = nbexec.Executor(notify=sys.stdin.read(), **{options!r})
def hold():
    while not os.path.exists({gone!r}):
        time.sleep(0.05)
{textwrap.dedent(code)}"""
    subprocess.run([sys.executable, "-c", script], input=listener.address(), text=True, check=True)
    Path(gone).touch()


def cli(*words):
    return subprocess.run([sys.executable, "-m", "nbexec", *words], capture_output=True, text=True).stdout


def await_all_sent():
    until(lambda: not notifications.pending(current_store()), "the last notification")


def assert_kept_secret(store, listener):
    """It is only in private blobs that hold an environment."""
    for path in holding(store, listener.secret):
        assert path.parent.name == "blobs" and listener.secret in str(json.loads(path.read_text())["notify"])


def test_each_end_is_told_once_with_no_client(store_dir, listener):
    leave_jobs(
        listener,
        """
        def wrong():
            hold()
            raise ValueError("first line\\nlast line " + os.environ.get("TOKEN", ""))
        def flaky():
            hold()
            if not os.path.exists("tried"):
                open("tried", "w").close()
                os.abort()
        first = told.options(notify=None).submit(wrong)
        told.options(name="third").submit(abs, told.options(notify=None).submit(abs, first))
        grid = told.options(name="grid", env={"TOKEN": "0-" + os.urandom(8).hex()})
        grid.sweep(lambda n: hold() or n or wrong(), [1, 0, 2])
        items = told.options(name="items").map(lambda n: hold() or 1 / n, [1, 0], chunksize=2)
        told.options(retries=1).submit(flaky)
        told.options(name="late", time="0.5s").submit(time.sleep, 600)
        told.options(name="ranks", ranks=2).submit(hold)
        told.options(name="guest", on="kept").submit(lambda: hold() or 1 / 0)
        """,
    )
    await_all_sent()
    assert listener.titles() == [
        "flaky: done",
        "grid: failed",
        "guest: failed",
        "items: failed",
        "late: failed",
        "ranks: done",
        "third: cancelled",
    ]
    assert listener.body("grid").splitlines()[1:] == [
        "Its jobs: 2 done, 1 failed",
        "grid[1]: ValueError: last line <$TOKEN>",
    ]
    assert "failed, ran " in listener.body("guest") and listener.body("guest").endswith("division by zero")
    assert listener.body("items").endswith("an item raised ZeroDivisionError: division by zero")
    assert "time limit" in listener.body("late")
    assert_kept_secret(store_dir, listener)
    cli("cancel", "kept")


def test_the_cache_ignores_it_and_a_resubmit_keeps_it(store_dir, listener):
    Path("nbexec.toml").write_text(f'[profiles.told]\nnotify = ["{listener.address()}"]\n')
    first = nbexec.Executor(cache=True).submit(abs, -1)
    assert first.result(SOON) and not (store_dir / "notify").exists()
    told = nbexec.Executor(backend="told")
    hit = told.options(cache=True).submit(abs, -1)
    assert hit.result(SOON) and hit.as_dict()["cached_from"] == first.id
    job = told.options(hold=True, name="echo").submit(str, listener.address())
    job.cancel()
    assert job.resubmit().result(SOON) == listener.address()
    await_all_sent()
    assert listener.titles() == ["abs: done", "echo: cancelled", "echo: done"]
    assert "apprise" not in sys.modules
    assert listener.secret not in repr(told) + json.dumps([each.as_dict() for each in nbexec.jobs()])
    until(lambda: cleanup.trim(current_store(), 0, 0) and not holding(store_dir / "blobs", listener.secret))


def test_a_bad_address_is_refused_and_not_quoted(store_dir):
    for given, advice in [
        ("hush", "such as ntfy://my-topic"),
        (["json://127.0.0.1/a", b"json://hush"], "as text"),
        ("json://127.0.0.1/hush\nmore", "on one line"),
        (["json://127.0.0.1/a", "ntfi://hush"], "address 2 .*Did you mean 'ntfy'"),
    ]:
        with pytest.raises(OptionError, match=advice) as caught:
            nbexec.Executor(notify=given)
        assert "hush" not in str(caught.value)
    for line in (
        "--notify 'a://hush",
        "--notify a://hush/$unset",
        "--notify a://b c://hush",
        "--notfy=a://hush",
    ):
        with pytest.raises(OptionError) as caught:
            flags.parse(line, {})
        assert "hush" not in str(caught.value)
    assert not nbexec.jobs()


@pytest.mark.quick
def test_of_many_senders_one_gets_each_try(store_dir):
    (store := current_store()).prepare()
    os.mkdir(store.folder(lead := store.new_id()).path)
    each = notifications.Notification(store, f"{lead}.{lead}")
    last, won = each.last_try(), []
    threads = [threading.Thread(target=lambda: won.append(each.begin(last))) for _ in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    (own,) = filter(None, won)
    assert each.begin(each.last_try()) is None and each.hand_over() is not None  # the lead is no job here
    own.settled["a"] = "no answer"
    own.sender["birth"] = -1  # as if it had been killed
    each.save(own)
    assert each.begin(each.last_try()).settled == {"a": "no answer"}


def test_a_failed_send_shows_on_the_card_and_only_that_one_is_repeated(tmp_path, store_dir, listener, gate):
    listener.refusing.add("down")
    given = " ".join(f"--notify {each}" for each in map(listener.address, ("main", "down", "slow")))
    cell = f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.05)\nx = 1"
    with Kernel(tmp_path, env={"NBEXEC_HOME": str(store_dir)}) as kernel:
        kernel.run(f"%%submit -n fit\n{cell}", cell_id="fit")
        kernel.run(f"%%submit -n fit {given}?rto=0.2\n{cell}", cell_id="fit")  # it rejoins that job
        (tmp_path / "go").touch()
        assert kernel.value("x, len(__import__('nbexec').jobs())") == (1, 1)
        kernel.shows(r"to json://\.\.\. was not sent from .*status 503\. It will be tried again")
        kernel.shows("may not have arrived")
        typed = f"nbexec.Executor(notify={listener.address('typed')!r}).submit(lambda: 1 / 0).wait()"
        kernel.run(f"import nbexec\n{typed}")  # that line is the function's source, and in its traceback
        assert listener.secret not in json.dumps(
            [m["content"] for m in kernel.messages if "code" not in m["content"]]
        )
    listener.refusing.clear()
    assert "fit" in cli("ls")
    await_all_sent()
    assert sorted(topic for topic, *_ in listener.got) == ["down", "main", "slow", "typed"]
    assert "status 503" in nbexec.get_job("fit").stderr
    assert_kept_secret(store_dir, listener)


@pytest.mark.slurm
@pytest.mark.dask
def test_slurms_nodes_tell_with_no_client(store_dir, slurm, listener):
    Path("blocked/apprise.py").parent.mkdir()
    Path("blocked/apprise.py").write_text("raise ImportError")
    leave_jobs(
        listener,
        """
        quiet = told.options(notify=None)
        first = quiet.submit(lambda: hold() or os.abort())
        told.options(name="third").submit(abs, quiet.submit(abs, first))
        told.options(name="grid").sweep(lambda n: hold(), [1, 2])
        told.options(name="dropped").submit(lambda: open("began", "w").close() or time.sleep(600))
        nbexec.Pilot("crew", backend="slurm", cpus=1)
        told.options(name="carried", backend="crew").submit(hold)
        """,
        backend="slurm",
    )
    assert listener.secret not in slurm.run("scontrol", "show", "job")
    until(Path("began").exists)
    slurm.run("scancel", "--name", "dropped")
    await_all_sent()
    assert listener.titles() == ["carried: done", "dropped: cancelled", "grid: done", "third: cancelled"]
    assert "SIGABRT" in listener.body("third")
    slurm.run("scancel", "--me")
    until(lambda: not slurm.queue())
    code = 'told.options(name="lacking", env={"PYTHONPATH": os.path.abspath("blocked")}).submit(hold)'
    leave_jobs(listener, code, backend="slurm")
    until(lambda: not slurm.queue())
    assert len(listener.got) == 4 and "lacking" in cli("ls")
    await_all_sent()
    assert len(listener.got) == 5 and "has no Apprise" in nbexec.get_job("lacking").stderr
    assert_kept_secret(store_dir, listener)


@pytest.mark.ssh
def test_behind_host_that_machine_tells_or_else_this_one(store_dir, sshd, listener):  # noqa: F811
    with public_folder() as folder:
        python = str(account.make_python(folder, "apprise"))
        leave_jobs(
            listener,
            f"""
            told.options(name="there", python={python!r}).sweep(lambda n: hold(), [1, 2])
            told.options(name="here").submit(hold)  # the usual Python there has no Apprise
            """,
            folder,
            host="cluster",
        )
        assert "2 done" in listener.body("there")
        cli("wait", "there"), cli("wait", "here")
        await_all_sent()
    assert listener.titles() == ["here: done", "there: done"]
    assert_kept_secret(store_dir, listener)
    assert_kept_secret(sshd.store, listener)
