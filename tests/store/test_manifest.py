"""The list of the notebook's folder that a job on another machine gets."""

import pytest

from nbexec.store.sync import manifest

pytestmark = pytest.mark.quick


@pytest.fixture
def root(tmp_path):
    for name in ("a.csv", "data/b.csv", ".cache/c", ".cache/d", "store/job.json"):
        (path := tmp_path / "notebook" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")
    return tmp_path / "notebook"


def survey(root):
    found = manifest.Manifest()
    found.survey(str(root), str(root / "store"))
    return found


def test_it_leaves_out_the_store_and_keeps_a_link_as_a_link(root):
    (root / "data/again").symlink_to(root / "a.csv")
    found = survey(root)
    assert set(found.entries) == {"a.csv", "data/b.csv", ".cache/c", ".cache/d"}
    assert found.links == {"data/again": "../a.csv"}


def test_a_hidden_folder_is_the_first_not_to_fit(root, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_ENTRIES", 5)
    found = survey(root)
    assert (set(found.entries), found.sealed) == ({"a.csv", "data/b.csv"}, [".cache"])


def test_it_tells_what_was_written_from_what_came_or_went(root):
    found = survey(root)
    (root / "a.csv").write_text("longer")
    (root / "data/b.csv").rename(root / "data/e.csv")
    written, moved = found.differences(str(root), str(root / "store"))
    assert (written, sorted(moved)) == (["a.csv"], ["data/b.csv", "data/e.csv"])
