import glob
import os
import shutil
from pathlib import Path

import pytest

from nbexec.observing import python_events
from nbexec.observing.uses import Use

pytestmark = pytest.mark.kernel_matrix


@pytest.fixture
def heard(tmp_path, monkeypatch):
    """Give a function that runs an action, and returns what a listener heard of it."""
    monkeypatch.chdir(tmp_path)
    Path("old").mkdir()
    for name in ("log.txt", "old/log.txt"):
        Path(name).write_text("line")

    def run(action):
        events = []

        def note(use, path, patterns):
            if use is not Use.LOOK and path.startswith(str(tmp_path)):
                events.append((use, os.path.relpath(path), *(sorted(patterns) if use is Use.LIST else ())))

        python_events.listen("test", note)
        try:
            action()
        finally:
            python_events.stop("test")
        return events

    return run


@pytest.mark.parametrize(
    ("mode", "use"),
    [("r", Use.READ), ("a", Use.APPEND), ("a+", Use.UPDATE), ("r+", Use.UPDATE), ("w", Use.REWRITE)],
)
def test_each_mode_is_a_use(heard, mode, use):
    assert heard(lambda: open(Path("log.txt"), mode).close()) == [(use, "log.txt")]


def test_a_rename_is_heard_at_both_ends(heard):
    assert heard(lambda: os.replace("log.txt", b"new")) == [(Use.MOVE, "log.txt"), (Use.DISCARD, "new")]


def test_removing_a_folder_says_nothing_of_a_file_with_the_same_name_outside_it(heard):
    removed = [each for each in heard(lambda: shutil.rmtree("old")) if each[0] is Use.DISCARD]
    assert removed == [(Use.DISCARD, "old/log.txt"), (Use.DISCARD, "old")]


@pytest.mark.parametrize("expand", [glob.glob, lambda pattern: list(Path().glob(pattern))])
def test_a_listing_is_heard_with_the_pattern_that_it_is_made_for(heard, expand):
    assert (Use.LIST, "old", "*.txt", "old") in heard(lambda: expand("old/*.txt"))
    assert heard(lambda: list(Path("old").iterdir())) == [(Use.LIST, "old", "*")]


def test_what_a_listener_does_itself_is_not_heard(heard):
    python_events.listen("reader", lambda *_: Path("old/log.txt").read_text())
    try:
        assert heard(Path("log.txt").read_text) == [(Use.READ, "log.txt")]
    finally:
        python_events.stop("reader")
