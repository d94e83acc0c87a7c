"""Steps of memory and time."""

import os
import re
import time
from datetime import timedelta

import pytest

import nbexec
from nbexec.configuration import config
from nbexec.notebook import flags
from nbexec.states import Cause
from nbexec.store.steps import Allowance, memory_to_try
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON

M, G = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    "mem",
    ["2G,8G,32G", " 2 GiB, 8g ,32GB, ", ["2G", "8G", "32G"], ("2G", "8G", "32G"), "['2G', '8G', '32G']"],
)
def test_steps_as_people_write_them(mem):
    options = config.resolve({"mem": mem, "time": ["1h", timedelta(hours=4)]})
    assert (options.mem, options.time) == (2 * G, 3600)
    assert options.steps == {"mem": [8 * G, 32 * G], "time": [14400]}


def test_steps_in_flags_and_profiles(tmp_path):
    (tmp_path / "work/nbexec.toml").write_text('[profiles.big]\nmem = ["1G", "2G"]\ntime = "1h,2h"\n')
    assert config.resolve({"backend": "big"}).steps == {"mem": [2 * G], "time": [7200]}
    given = flags.parse("-b big --mem 4G --time 1h 30m, 1-00:00:00", {}).options
    options = config.resolve(given)
    assert (options.mem, options.time, options.steps) == (4 * G, 5400, {"time": [86400]})
    assert config.resolve(flags.parse("--mem {sizes}", {"sizes": ["1G", "3G"]}).options).steps == {
        "mem": [3 * G]
    }
    assert "steps" not in config.resolve({"mem": ["1G"]}).for_record()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"mem": "8G,2G"}, "each step must be above the last, but 2G follows 8G"),
        ({"mem": "1G,1024M"}, "1024M follows 1G"),
        ({"time": "1h, 30m"}, "write one amount without any"),
        ({"mem": "2,8G"}, "'2' has no unit"),
        ({"mem": "2G,,8G"}, "is not a size"),
        ({"time": []}, "the list is empty"),
        ({"mem": "1G,2G", "on": "there"}, "A resident cannot start again with more"),
    ],
)
def test_bad_steps_are_refused(options, said):
    with pytest.raises(nbexec.SubmitError, match=re.escape(said)):
        nbexec.Executor(**options)


def test_what_cannot_start_again_gets_the_last_step_of_a_default():
    with pytest.raises(nbexec.SubmitError, match="A pilot cannot start again with more"):
        nbexec.Pilot(time="1h,2h")
    nbexec.configure(mem="1G,2G")
    options = config.resolve({}).without_steps("A resident")
    assert (options.mem, options.steps) == (2 * G, {})


def test_each_limit_steps_apart_and_uses_no_retry():
    asked = config.resolve({"mem": "1G,2G,4G", "time": "1h,2h", "retries": 1}).for_record()
    now = Allowance.after(asked, [Cause.MEMORY, Cause.TIMEOUT])
    assert (now.options["mem"], now.options["time"], now.attempts_left) == (2 * G, 7200, 2)
    assert now.grants(Cause.TIMEOUT) and not now.grants(Cause.EXCEPTION)
    now = now.next(Cause.TIMEOUT)  # past the last step, that is a retry
    assert now.options["time"] == 7200 and now.grants(Cause.MEMORY)
    assert not now.grants(Cause.TIMEOUT) and not now.grants(Cause.PREEMPTED)
    assert [*map(memory_to_try, (50 * M, 510 * M, 2 * G, 33 * G))] == ["256M", "1G", "4G", "64G"]


def hold(megabytes):
    """Take memory once, and keep it until the limit has been looked at. Return the number of the attempt."""
    nbexec.checkpoint(attempt := nbexec.restore(0) + 1)
    taken = b"x" * (megabytes << 20)
    if nbexec.get_job(os.environ["NBEXEC_JOB_ID"]).as_dict()["resources"]["mem"] < len(taken):
        time.sleep(600)
    return attempt


@pytest.mark.slow
def test_each_item_takes_the_steps_that_it_needs():
    group = nbexec.Executor(mem="150M,400M").sweep(hold, [1, 200, 450])
    slow = nbexec.Executor(time="3s,1h").submit(work.outstay_once)
    assert group.wait(SOON) and [job.result() for job in group[:2]] == [1, 2]
    facts = [job.as_dict() for job in group]
    assert [each["resources"]["mem"] for each in facts] == [150 * M, 400 * M, 400 * M]
    assert facts[2]["cause"] == "memory" and facts[2]["peak_memory"] >= 400 * M
    with pytest.raises(nbexec.JobFailed, match=r"after 2 attempts: .* limit of 400 MiB. .* Try 1G\."):
        group[2].result()
    group.retry_failed(mem="1G")
    assert group.results(SOON) == [1, 2, 3]
    assert slow.result(SOON) == "resumed" and slow.as_dict()["resources"]["time"] == 3600
    assert slow.resubmit(hold=True)._folder.record.options["steps"] == {"time": [3600]}
