"""Steps, and a sweep that keeps going, behind `host`."""

import pytest

pytestmark = pytest.mark.ssh

SWEEP = """%%submit --host cluster --each kind=['fine', 'hungry', 'bad'] --mem 300M,600M --keep-going
import nbexec, time
nbexec.checkpoint(attempt := nbexec.restore(0) + 1)
if kind == 'hungry' and attempt == 1:
    _ = b'x' * (350 << 20), time.sleep(600)
large = np.full(2_500_000, attempt)
assert kind != 'bad'
"""
READ = "%%submit {}\n{} = [each if each is None else int(each[0]) for each in large]"


def test_jobs_there_and_here_go_on_after_a_step_and_a_gap(laptop):
    laptop.run(SWEEP)
    laptop.run(READ.format("--host cluster --readonly large", "there"))
    laptop.run(READ.format("--readonly large", "here"))
    said = laptop.run("assert there == here == attempt == [1, 2, None]").stderr
    assert "None stands for item 2 (kind='bad')" in said
    assert "`large` is incomplete: item 2" in laptop.run("assert large[2] is None").stderr
