"""What a card says of asking for more, or for less."""

import time

from nbexec.client.handle import JobHandle
from nbexec.notebook.widgets.summary import usage_advice
from nbexec.states import JobState
from nbexec.store import JobRecord, Outcome, Payload, Store

HUNGRY = """%%submit --mem 150M,200M
held = b'x' * (220 << 20)
pause('fed')
taken = len(held)
del held
"""


def test_a_card_shows_the_step_and_offers_a_size(kernel, run, resume):
    card = run(HUNGRY)
    card.shows(r"failed.*attempt 2 of 2.*mem raised to 200 MiB.*peak 2\d\d.*Try 512M")
    resume("fed")
    card.click("Run again")
    card.shows("done")
    assert kernel.value("taken, nbexec.jobs()[-1].as_dict()['resources']['mem']") == (220 << 20, 512 << 20)


def test_only_a_job_of_a_minute_or_more_is_told_to_ask_for_less(tmp_path):
    def advice(seconds):
        record = JobRecord(
            store.new_id(), "call", "f", "slurm", now, options={"mem": 12 << 30, "time": 28800}
        )
        job = JobHandle(store.create(record, Payload(b"")))
        job.folder.conclude(1, Outcome(JobState.DONE, started=now - seconds, ended=now, peak_memory=1 << 30))
        job.scan = job.folder.scan()
        return usage_advice([job])

    store, now = Store(tmp_path / "store"), time.time()
    store.prepare()
    assert advice(5) == ""
    assert advice(120) == "It used 1 GiB of 12 GiB, 2m of 8h. `--mem 2G --time 5m` would fit."
