"""Bringing a value from one store to another, over a link that fails."""

import os
from pathlib import Path

import pytest

from nbexec.errors import StoreError
from nbexec.ssh import download
from nbexec.ssh.openssh import LinkDown
from nbexec.store import open_store

DATA = bytes(range(250))


class FaultyLink:
    """Reads the other store's files, until it is cut."""

    def __init__(self, store):
        self.root = self.place = store.root
        self.cut_at, self.asked = None, []

    def read(self, path, at, size):
        if at == self.cut_at:
            self.cut_at = None
            raise LinkDown("cut")
        self.asked.append(at)
        return Path(path).read_bytes()[at : at + size]


@pytest.fixture
def ends(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_PIECE", 100)
    here, there = open_store(str(tmp_path / "here")), open_store(str(tmp_path / "there"))
    here.prepare()
    there.prepare()
    return FaultyLink(there), here.blobs, there.blobs.put(DATA)


def bring(link, blobs, name):
    download.value(link, blobs, name, lambda size: None)
    return bytes(blobs.read(name))


def cut_short(link, blobs, name):
    link.cut_at = 200
    with pytest.raises(LinkDown):
        bring(link, blobs, name)
    assert not os.path.exists(blobs.path(name))


def test_a_copy_that_was_cut_goes_on_where_it_stopped(ends):
    cut_short(*ends)
    assert bring(*ends) == DATA
    assert ends[0].asked == [0, 100, 200]


def test_damaged_pieces_of_an_earlier_try_are_fetched_again(ends):
    link, blobs, name = ends
    cut_short(*ends)
    (partial,) = Path(blobs.path(name)).parent.glob(f"{name}.part*")
    partial.write_bytes(bytes(200))
    assert bring(*ends) == DATA
    assert link.asked == [0, 100, 200, 0, 100, 200]


def test_a_damaged_original_is_refused(ends):
    link, blobs, name = ends
    original = Path(link.root, "blobs", name)
    original.unlink()
    original.write_bytes(DATA[::-1])
    with pytest.raises(StoreError, match="damaged"):
        bring(*ends)
    assert not os.path.exists(blobs.path(name))
