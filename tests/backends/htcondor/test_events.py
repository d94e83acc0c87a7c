"""The log reader, on logs that a real pool wrote."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbexec.backends.htcondor import events
from tests.support.properties import seeded

SAMPLES = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("samples").glob("*.log"))}
ENDINGS = {
    "success": ("done", None, 0, ""),
    "exit-3": ("failed", None, 3, ""),
    "signal-9": ("failed", None, -9, ""),
    "max-retries": ("failed", None, 3, ""),
    "three-procs": ("failed", None, 3, ""),
    "removed": ("cancelled", "cancelled", None, "via condor_rm"),
    "held-bad-executable": ("failed", "setup", None, "Failed to execute '/nope'"),
    "held-memory": ("failed", "memory", None, "exceeded request_memory"),
    "held-missing-output": ("failed", "exit", None, "Transfer output files failure"),
    "held-time-limit": ("failed", "timeout", None, "allowed execute duration"),
    "suspend-vacate-hold-release": ("failed", "preempted", None, "vacated"),
}
TIDIED = "The job attribute PeriodicRemove expression '...' evaluated to TRUE"
logs = st.sampled_from(list(SAMPLES.values()))


def statuses(log):
    return {native_id: events.replay(found) for native_id, found in events.parse(log).items()}


def records(log):
    return [record + "\n...\n" for record in log.split("\n...\n")[:-1]]


@pytest.mark.parametrize("name", SAMPLES)
def test_how_each_sample_ends(name):
    *expected, words = ENDINGS[name]
    found = statuses(SAMPLES[name])
    assert len(found) == (3 if name == "three-procs" else 1)
    for status in found.values():
        assert [status.state, status.cause, status.exit_code] == expected and words in status.reason


def test_the_states_on_the_way():
    def states(parts):
        return [statuses("".join(parts[: n + 1]))["14.0"].state for n in range(len(parts))]

    parts = records(SAMPLES["suspend-vacate-hold-release"])
    assert states(parts[:6]) == ["queued", "running", "running", "suspended", "running", "failed"]
    assert states([parts[0], parts[8], parts[9]]) == ["queued", "held", "queued"]
    assert states([parts[0], parts[8], parts[9], parts[8]])[-1] == "held"


def test_old_dates_unknown_events_and_a_lost_node():
    log = (
        "001 (007.000.000) 12/25 10:13:13 Job executing on host: <x>\n...\n"
        "099 (007.000.000) 12/25 10:13:14 Something new\n...\n"
    )
    assert statuses(log)["7.0"].state == "running"
    log += (
        "024 (007.000.000) 2026-12-25T10:13:15Z Job reconnection failed\n    Job disconnected too long\n...\n"
    )
    assert statuses(log)["7.0"].cause == "node"


def test_an_evicted_job_that_was_taken_off_the_queue_at_once_was_not_cancelled():
    started = "".join(records(SAMPLES["success"])[:2])
    removed = f"009 (001.000.000) 2026-12-25 10:13:13 Job was aborted.\n\t{TIDIED}\n...\n"
    assert statuses(started + removed)["1.0"].cause == "preempted"


@seeded
@given(logs, st.data())
def test_repeats_and_order_do_not_change_the_ending(log, data):
    repeats = data.draw(st.lists(st.sampled_from(records(log))))
    assert statuses("".join(data.draw(st.permutations(records(log) + repeats)))) == statuses(log)


@seeded
@given(logs, st.data())
def test_a_torn_record_counts_for_nothing(log, data):
    parts = records(log)
    index = data.draw(st.integers(0, len(parts) - 1))
    torn = parts[index][: data.draw(st.integers(0, len(parts[index]) - 1))]
    before, after = "".join(parts[:index]), "".join(parts[index + 1 :])
    assert statuses(before + torn) == statuses(before)
    assert statuses(before + torn + after) == statuses(before + after)


@pytest.mark.parametrize("name", SAMPLES)
def test_an_ending_stays(name):
    parts, ended = records(SAMPLES[name]), {}
    for count in range(len(parts) + 1):
        now = statuses("".join(parts[:count]))
        assert {job: (now[job].state, now[job].cause) for job in ended} == ended
        ended = {job: (status.state, status.cause) for job, status in now.items() if status.state.final}


@pytest.mark.parametrize(
    ("ad", "expected"),
    [
        ({"JobStatus": 1}, ("queued", None, None)),
        ({"JobStatus": 1, "NumJobStarts": 1}, ("failed", "preempted", None)),
        ({"JobStatus": 6}, ("running", None, None)),
        ({"JobStatus": 3}, ("cancelled", "cancelled", None)),
        ({"JobStatus": 3, "RemoveReason": TIDIED, "NumJobStarts": 1}, ("failed", "preempted", None)),
        ({"JobStatus": 3, "RemoveReason": TIDIED, "LastHoldReasonCode": 47}, ("failed", "timeout", None)),
        ({"JobStatus": 4, "ExitCode": 0}, ("done", None, 0)),
        ({"JobStatus": 4, "ExitCode": 3}, ("failed", None, 3)),
        ({"JobStatus": 4, "ExitBySignal": True, "ExitSignal": 9}, ("failed", None, -9)),
        ({"JobStatus": 5, "HoldReasonCode": 15}, ("held", None, None)),
        ({"JobStatus": 5, "HoldReasonCode": 16}, ("queued", None, None)),
        ({"JobStatus": 5, "HoldReasonCode": 34}, ("failed", "memory", None)),
        ({"JobStatus": 5, "HoldReasonCode": 46}, ("failed", "timeout", None)),
        ({"JobStatus": 5, "HoldReasonCode": 14, "HoldReason": "/memory"}, ("failed", "setup", None)),
        ({"JobStatus": 7}, ("suspended", None, None)),
        ({"JobStatus": 99}, (None, None, None)),
    ],
)
def test_job_ads(ad, expected):
    status = events.of_ad(ad)
    assert (status.state, status.cause, status.exit_code) == expected


@seeded
@given(logs, st.text() | st.text("0123456789 ().:/-\n"), st.data())
def test_noise_between_records_changes_nothing(log, noise, data):
    parts = records(log)
    parts.insert(data.draw(st.integers(0, len(parts))), noise + data.draw(st.sampled_from(["", "\n...\n"])))
    assert statuses("".join(parts)) == statuses(log)


@seeded
@given(st.lists(st.tuples(st.integers(0, 45), st.text() | st.sampled_from(["x\n\tCode 34 Subcode 0", ""]))))
def test_no_event_but_a_normal_termination_is_a_success(found):
    log = "".join(f"{kind:03} (001.000.000) 2026-01-02 03:04:05 {text}\n...\n" for kind, text in found)
    assert [status.state != "done" for status in statuses(log).values()] == [True] * bool(found)
