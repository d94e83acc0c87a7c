"""A container behind `host`. The guide has the cell that goes through Slurm."""

import os
from pathlib import Path

import pytest

import nbexec
from nbexec.errors import OptionError
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401

pytestmark = pytest.mark.ssh


def test_files_travel_and_the_image_counts(sshd, store_dir, apptainer, image, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PATH", f"{apptainer}:{os.environ['PATH']}")  # a changed PATH travels
    sshd.profile(f"PATH={apptainer}:$PATH")
    far = nbexec.Executor(host="cluster", container=image)
    Path("named.txt").write_text("1")
    Path("unnamed.txt").write_text("2")

    def read():
        return [each.read_text() for each in sorted(Path().glob("*" + "named.tx?"))]

    def ran():
        job = far.options(cache=True).submit(read)
        assert job.result(100) == ["1", "2"]
        return not job.as_dict()["cached_from"]

    assert [ran(), ran()] == [True, False]
    (image / "etc/group").touch()
    assert ran()
    far.command(["sh", "-c", 'cat "$0" >copy.out', "named.txt"]).result(100)
    assert Path("copy.out").read_text() == "1"
    with pytest.raises(OptionError, match=f"There is no image {sshd.home}/none.sif"):
        far.options(container="~/none.sif").submit(abs, 1)
