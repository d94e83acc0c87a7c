"""Grid Engine lists little more of a job than its name, so the name must lead back to the job."""

import re

import pytest

from nbexec.backends.sge.backend import _owner, job_name
from nbexec.store import Store


@pytest.mark.parametrize("name", ["fit", "2nd try: a/b @ c.d", "sweep[12]", "é" * 300, ""])
def test_any_name_becomes_one_that_qsub_takes_and_that_tells_its_job(name):
    job_id = Store.new_id()
    given = job_name(name, f"/store/jobs/{job_id}")
    assert re.fullmatch(r"[A-Za-z_][\w.-]{,80}", given, re.ASCII)
    assert _owner(given, "", "/arrays") == job_id


def test_a_job_of_another_program_is_not_taken_for_ours():
    assert _owner("run.sh", "", "/arrays") == "another job"
