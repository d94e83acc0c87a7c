import json
import os
import subprocess
import sys

import pytest

import nbexec
from nbexec.cli import main
from nbexec.store import current_store
from nbexec.testing import work
from tests.support.programs import cli, script


def test_help_and_an_empty_store(store_dir):
    assert all(word in cli("--help").stdout for word in ("ls", "doctor", "Exit codes"))
    assert (cli("ls", "--json").stdout.strip(), cli("gc").returncode, cli().returncode) == ("[]", 0, 2)
    assert not store_dir.exists()


def test_ls_show_logs_and_wait():
    good = nbexec.Executor(name="go\x1b[2Jod", env={"TOKEN": "s3cret"}).submit(print, "hello")
    bad = nbexec.Executor(name="training").submit(int, "x")
    assert (cli("wait", good.id[:6]).returncode, cli("wait", "training").returncode) == (0, 1)
    good.wait(), bad.wait()
    listed = cli("ls", "--json").stdout
    assert json.loads(listed) == [good.as_dict(), bad.as_dict()]
    header, *rows = cli("ls", "--state", "failed").stdout.splitlines()
    assert header.split()[:3] == ["ID", "NAME", "STATE"] and [row.split()[:3] for row in rows] == [
        [bad.id, "training", "failed"]
    ]
    assert "\x1b" not in cli("ls").stdout and "s3cret" not in listed + cli("show", good.id).stdout
    assert json.loads(cli("show", bad.native_id, "--json").stdout)["id"] == bad.id
    assert "ValueError: invalid literal" in cli("show", "training").stdout
    assert cli("logs", good.id).stdout == "hello\n"
    for args, says in [
        (("show", "trainig"), "Did you mean 'training'"),
        (("ls", "--state", "don"), "'done'"),
    ]:
        refused = cli(*args)
        assert refused.returncode == 2 and says in refused.stderr and "Traceback" not in refused.stderr


def test_hold_release_cancel_and_follow(gate):
    first = nbexec.Executor(name="first").submit(work.chatter, gate)
    second, third = (nbexec.Executor(name=name).submit(len, first) for name in ("second", "third"))
    assert cli("hold", "second").returncode == cli("cancel", "third").returncode == 0
    assert (second.wait("held", 60), third.wait(timeout=60)) == ("held", "cancelled")
    assert cli("wait", "first", "--timeout", "0.1s").returncode == 1
    command = [sys.executable, "-m", "nbexec", "logs", "-f", "first"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline() == "out\n"
        gate.open()
        assert (follower.stdout.read(), follower.stderr.read(), follower.wait()) == ("shell\n", "err\n", 0)
    assert cli("release", "second").returncode == 0 and second.result(60) == 4
    assert [cli(verb, "first").returncode for verb in ("cancel", "hold", "release")] == [1, 1, 1]


def test_doctor():
    well = cli("doctor")
    assert well.returncode == 0 and "42 came back" in well.stdout and nbexec.jobs() == []
    with open("nbexec.toml", "w") as file:
        file.write('[profiles.broken]\nsetup = "module-that-is-missing"')
    ill = cli("doctor", "-b", "broken")
    assert ill.returncode == 1 and "FAIL  start" in ill.stdout and "module-that-is-missing" in ill.stdout


def test_names_are_looked_up_in_order():
    mine = nbexec.Executor(name="train").submit(abs, 1)
    theirs = script("print(nbexec.Executor(name='train').submit(abs, 2).id)")
    assert nbexec.get_job("train") is mine and script("print(nbexec.get_job('train').id)") == theirs
    impostor = nbexec.Executor(name=mine.id).submit(abs, 3)
    assert nbexec.get_job(mine.id) is mine
    assert [job.id for job in nbexec.jobs()] == [mine.id, theirs, impostor.id]
    with pytest.raises(nbexec.NbexecError, match="Did you mean 'train'"):
        nbexec.get_job("trian")


def test_the_record_tells_what_ran():
    import numpy

    job = nbexec.Executor(cpus=1, time="1h").submit(lambda: int(numpy.ones(200 << 17).sum()))
    job.result()
    facts = job.as_dict()
    assert facts["versions"]["numpy"] == numpy.__version__ and facts["peak_memory"] > 200 << 20
    assert facts["submitted"] <= facts["started"] <= facts["ended"]
    assert (facts["host"], facts["workdir"], facts["resources"]["time"]) == (
        os.uname().nodename,
        os.getcwd(),
        3600,
    )


def test_a_listing_that_is_kept_follows_the_store(store_dir, monkeypatch, capsys):
    def listed():
        assert main(["ls"]) == 0
        printed = capsys.readouterr()
        return [line.split()[1:3] for line in printed.out.splitlines()[1:]], printed.err

    monkeypatch.setattr("nbexec.client.history._WORTH_KEEPING", 1)
    monkeypatch.setattr("nbexec.client.history._SETTLED_NS", 0)
    monkeypatch.setattr("gc.disable", lambda: None)
    jobs = [nbexec.Executor(name=name, hold=name == "c").submit(int) for name in "abc"]
    jobs[0].wait(), jobs[1].wait()
    assert listed() == listed() == ([["a", "done"], ["b", "done"], ["c", "held"]], "")
    assert list((store_dir / "run").glob("listing*"))
    (jobs[0].folder / "job.json").write_text("")
    current_store().discard(jobs[1]._folder)
    jobs[2].cancel()
    rows, said = listed()
    assert rows == [["c", "cancelled"]] and "damaged" in said
