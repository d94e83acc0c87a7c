"""The readers of what `condor_q`, `condor_history` and `condor_status` print, which need no HTCondor."""

import contextlib
import json
import types
from unittest import mock

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from nbexec.backends.htcondor import events, pool
from tests.support.properties import seeded

# An attribute that is undefined is left out, or null; one that is an expression is text.
UNEVALUATED = st.sampled_from([None, "/Expr(ifThenElse(MemoryUsage =!= undefined,MemoryUsage,1))/"])
ads = st.fixed_dictionaries(
    {"ClusterId": st.integers(1, 10**9), "ProcId": st.integers(0, 10**5), "JobStatus": st.integers(0, 9)},
    optional={
        **dict.fromkeys(["NumJobStarts", "ExitCode"], st.integers(0, 3)),
        **dict.fromkeys(["HoldReasonCode", "LastHoldReasonCode", "ExitSignal"], st.integers(1, 50)),
        **dict.fromkeys(["HoldReason", "LastHoldReason", "LastRejMatchReason"], st.text()),
        **dict.fromkeys(["RequestCpus", "RequestMemory", "RequestGPUs"], st.integers(0, 9) | UNEVALUATED),
        "RemoveReason": st.text() | st.just("The job attribute PeriodicRemove expression"),
        "ExitBySignal": st.booleans(),
    },
)


@contextlib.contextmanager
def answering(text):
    with mock.patch.object(pool, "run", lambda *_, **__: types.SimpleNamespace(stdout=text)):
        yield


def printed(listed):
    return json.dumps(listed, indent=2) if listed else ""


@seeded
@given(st.lists(ads, max_size=3, unique_by=lambda ad: (ad["ClusterId"], ad["ProcId"])))
def test_every_job_is_read_back_under_its_id(listed):
    with answering(printed(listed)):
        found = pool.queued(["1.0"])
    assert [(*map(int, key.split(".")), ad) for key, ad in found.items()] == [
        (ad["ClusterId"], ad["ProcId"], ad) for ad in listed
    ]


@seeded
@given(st.lists(ads, min_size=1, max_size=3), st.data())
def test_an_answer_that_is_cut_short_is_an_error_and_not_a_shorter_queue(listed, data):
    whole = printed(listed)
    with answering(whole[: data.draw(st.integers(1, len(whole) - 1))]), pytest.raises(ValueError):
        pool.queued(["1.0"])


@seeded
@given(ads)
def test_only_a_clean_exit_is_done_and_a_job_on_a_machine_has_not_ended(ad):
    status, number = events.of_ad(ad), ad["JobStatus"]
    if ad.get("ExitBySignal"):
        assume("ExitSignal" in ad)
    assert (status.state == "done") == (number == 4 and not (ad.get("ExitBySignal") or ad.get("ExitCode")))
    assert (status.state is None) == (number not in range(1, 8))
    assert (status.state in ("running", "suspended")) == (number in (2, 6, 7))


@seeded
@given(
    ads, st.lists(st.tuples(*[st.integers(0, 9)] * 3), max_size=4), st.text().filter(lambda t: "\t" not in t)
)
def test_a_job_is_hopeless_only_if_no_one_machine_has_all_that_it_asks_for(ad, machines, noise):
    wants = [ad.get(key) for key in ("RequestCpus", "RequestMemory", "RequestGPUs")]
    rows = [f"{cpus}\t{memory}\t{gpus or 'undefined'}\tdomain\ttrue" for cpus, memory, gpus in machines]
    with answering("\n".join([noise, *rows])):
        obstacle = pool.Machines().obstacle(ad, "")
    fits = any(
        all(has >= want for has, want in zip(machine, wants, strict=True) if isinstance(want, int))
        for machine in machines
    )
    assert bool(obstacle) == (bool(machines) and not fits)
