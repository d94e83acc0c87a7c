"""A sweep of a function with `keep_going`."""

import os
import re

import pytest

import nbexec
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON


def size_of(path):
    return os.path.getsize(path)


@pytest.mark.slow
def test_a_failed_item_gives_none_and_is_never_reused(tmp_path):
    (tmp_path / "work/there").write_text("four")
    ex = nbexec.Executor(backend="minimal", keep_going=True, cache=True)
    group = ex.options(hold=True).sweep(size_of, ["there", "absent"])
    listed, after = ex.submit(list, group), ex.options(after=group).submit(abs, -1)
    group.release()
    gap = re.escape("None stands for item 1 (path='absent') of the sweep 'size_of', which failed: FileNot")
    for read in (group.results, listed.result):
        with pytest.warns(UserWarning, match=gap) as caught:
            assert read(SOON) == [4, None]
        assert len(caught) == 1
    assert after.result(SOON) == 1 and ex.submit(bool, group[1]).wait(timeout=SOON) == "done"
    assert isinstance(group[1].exception(), FileNotFoundError)

    (tmp_path / "work/absent").write_text("x")
    group.retry_failed()
    assert ex.submit(list, group).result(SOON) == group.results(SOON) == [4, 1]


@pytest.mark.slow
def test_it_excuses_only_a_failure_in_a_sweep():
    ex = nbexec.Executor(keep_going=True)
    group = ex.options(hold=True).sweep(abs, [1])
    followers = [ex.submit(list, group), ex.submit(abs, ex.submit(work.invert, 0))]
    group.cancel()
    assert [job.wait(timeout=SOON) for job in followers] == ["cancelled"] * 2
    with pytest.raises(nbexec.SubmitError, match="Use `sweep`"):
        ex.map(abs, [1])
