"""The image counts in the proof of reuse, and so do the files that a job read through its mounts."""

import pytest

from nbexec.configuration import images
from tests.support.images import site_packages

CACHED = """
def read():
    texts = [Path(name).read_text() for name in ("/opt/fact", "/data/in.txt")]
    return np.__name__, *texts, os.path.exists("/data/more")

def ran(**options):
    job = ex.options(cache=True, env={"APPTAINER_BIND": f"{Path.home()}:/data"}, **options).submit(read)
    return job.result(100)[1:], not job.as_dict()["cached_from"]

Path.home().joinpath("in.txt").write_text("one")
"""


@pytest.mark.slurm
def test_the_cache_follows_the_image_and_the_files_behind_a_mount(kernel, image):
    (image / "opt/fact").write_text("a")
    kernel.run(CACHED)
    assert kernel.value("ran(), ran()") == ((("a", "one", False), True), (("a", "one", False), False))
    kernel.run("Path.home().joinpath('more').touch()")
    assert kernel.value("ran()") == (("a", "one", True), True)
    (site_packages(image) / "numpy/version.py").touch()
    assert kernel.value("ran()") == (("a", "one", True), True)
    assert "its image" in kernel.value("nbexec.jobs()[-1].as_dict()['cache_miss']")


def test_what_counts_as_the_same_image(tmp_path):
    (first := tmp_path / "v1.sif").write_text("1")
    (tmp_path / "v2.sif").write_text("2")
    (link := tmp_path / "latest.sif").symlink_to(first)
    then = images.identity(str(link))
    assert images.change(then, 0) == ""
    link.unlink()
    link.symlink_to("v2.sif")
    assert "has changed" in images.change(then, 0)
    assert "@sha256" in images.change(images.identity("docker://python:3.12"), 0)
    assert images.change(images.identity(f"docker://python@sha256:{'0' * 64}"), 0) == ""
