import os
import subprocess
import sys

import pytest

from nbexec.observing import notices

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives notices")


@pytest.mark.parametrize("interface", ["fanotify", "inotify"])
@pytest.mark.slow
def test_reads_and_writes_are_heard_in_old_and_new_folders(tmp_path, monkeypatch, interface):
    if interface == "inotify":
        monkeypatch.setattr(notices, "_FAN_INIT", -1)  # as in a container, where it is refused
    (tmp_path / "old").mkdir()
    (tmp_path / "old/in").write_text("x")
    watching = notices.Notices(str(tmp_path), str(tmp_path / "store"))
    (tmp_path / "old/in").read_text()
    subprocess.run(
        "mkdir new store; touch store/a; cat old/in > new/out", shell=True, cwd=tmp_path, check=True
    )
    heard = watching.drain()
    watching.close()
    read, written = ({os.path.relpath(e.path, tmp_path) for e in heard if e[at]} for at in (1, 2))
    assert (read, written, watching.unwatched) == ({"old/in"}, {"new/out"}, set())
    assert {each.is_ours for each in heard} == ({None} if interface == "inotify" else {True, False, None})


def test_what_it_has_no_time_for_is_unwatched(tmp_path, monkeypatch):
    monkeypatch.setattr(notices, "_MOST_FOLDERS", 2)
    (tmp_path / "a/b/c").mkdir(parents=True)
    watching = notices.Notices(str(tmp_path), "")
    watching.close()
    assert watching.unwatched == {str(tmp_path / "a/b")}
