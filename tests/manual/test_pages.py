"""Every code block of the README and the docs runs as it is written, or is named here with the reason."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from nbexec.testing.gate import until
from tests.backends.htcondor.test_submit_files import ads  # noqa: F401
from tests.manual.pages import PAGES, ROOT, blocks
from tests.manual.reader import LANGUAGES, expect
from tests.pilot.test_radical import _LOOPBACK
from tests.support.rigs import installed, require

RADICAL = "pilots: RADICAL-Pilot: python"
APART = {
    "README: nbexec: sh": "these install into .venv and start the tests, so .ci/run runs them, but for --lab",
    "architecture: One cell's life: text": "a diagram",
    "architecture: The trace: text": "a diagram",
    "in-a-container: Get an image: sh": "it needs a registry, so the tests make an image of their own",
    RADICAL: "it opens ports with no authentication, so it has a test of its own, in a network namespace",
}

# What a page takes for granted: fixtures, and the marks of their services.
SITES = {
    "add-a-backend": (["plugin_site"], []),
    "cluster": (["slurm_site"], ["slurm", "dask"]),
    "in-a-container": (["container_site"], ["slurm", "ssh"]),
    "htcondor": (["condor_site"], ["htcondor"]),
    "laptop": (["ssh_site"], ["slurm", "ssh"]),
    "many-gpus": (["torch_site", "slurm_site"], ["slurm"]),
    "overnight": (["overnight_site"], ["slurm", "ssh"]),
    "pilots": (["dask_site"], ["dask"]),
    "psij": (["psij_site"], ["slurm"]),
    "ranks": (["slurm_site"], ["slurm"]),
    "slurm": (["slurm_site"], ["slurm"]),
    "training": (["torch_site"], []),
}


def examples(page):
    return [block for block in blocks(page) if block.name not in APART]


def check_slurm(reader, site):
    asked = site.field(reader.kernel.value("__import__('nbexec').jobs()[0].native_id"), "%C %m %b %l")
    assert re.fullmatch(r"4 8G \S*gpu:1 2:00:00", asked)


def check_psij(reader, site):
    assert reader.kernel.value("[job.backend for job in __import__('nbexec').jobs()]") == ["psij:slurm"]


def check_htcondor(reader, site):
    assert reader.kernel.value("int(job.result()), int(np.load('squares.npy')[3])") == (999, 9)


def check_widgets(reader, site):
    kernel = reader.kernel
    kernel.click(next(key for key, state in kernel.widgets.items() if state.get("description") == "Submit"))
    kernel.shows("done")
    assert kernel.value("result") == "10 epochs of adam at 0.01"


def check_overnight(reader, messages):
    (message,) = until(lambda: messages, "the notice")
    assert "seven" in message and "done" in message


def check_container(reader, site):
    assert reader.kernel.value("np.__file__ != origin and origin.startswith('/opt/py/')")
    assert set(reader.kernel.value("[job.backend for job in nbexec.jobs()]")) == {"slurm"}


CHECKS = {
    "in-a-container": check_container,
    "overnight": check_overnight,
    "slurm": check_slurm,
    "psij": check_psij,
    "htcondor": check_htcondor,
    "widgets": check_widgets,
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[getattr(pytest.mark, mark) for mark in SITES.get(page, ([], []))[1]])
        for page in PAGES
        if examples(page)
    ],
)
def test_a_page_runs_from_top_to_bottom(page, reader, request):
    sites = [request.getfixturevalue(name) for name in SITES.get(page, ([], []))[0]]
    reader.follow(examples(page))
    if any(block.text.startswith("%%submit") for block in examples(page)):
        reader.kernel.run("%jobs wait")  # raises for a failure that no later block met
    if page in CHECKS:
        CHECKS[page](reader, sites and sites[0])


def test_no_block_is_left_out():
    every = [block for page in PAGES for block in blocks(page)]
    unrun = [b.name for b in every if b.name not in APART and not b.file and b.language not in LANGUAGES]
    assert unrun == [], "Give each a language that tests/manual/reader.py runs, or a reason in APART"
    assert sorted(block.name for block in every if block.name in APART) == sorted(APART)
    assert {*SITES, *CHECKS} <= {page for page in PAGES if examples(page)}


def test_ci_runs_the_commands_of_the_readme():
    (block,) = (block for block in blocks("README") if block.name in APART)
    commands = {line.partition("#")[0].strip() for line in block.text.splitlines()} - {"notebooks/run --lab"}
    in_ci = {line.split()[0] for line in (ROOT / ".ci/run").read_text().splitlines() if line.strip()}
    assert commands and commands <= in_ci


@pytest.mark.parametrize("printed", ["", "ran 1.0", "ran 1s: 0.50", "ran 1s: 0.5\nWarning"])
def test_another_output_than_the_stated_one_is_noticed(printed):
    expect("ran ...: 0.5", "ran 1s:  0.5\n")
    with pytest.raises(AssertionError, match="The page says"):
        expect("ran ...: 0.5", printed)


@pytest.mark.htcondor
def test_with_no_pool_condor_submit_still_accepts_the_examples(ads, reader):  # noqa: F811
    asked = []
    for block in examples("htcondor"):
        if block.prints is None:  # the others wait for a result
            reader.follow([block])
        if "submit" in block.text:
            asked += ads()
    cell, function, transfer = asked
    assert (cell["RequestCpus"], cell["RequestMemory"]) == ("4", "8192")
    assert function["JobFlavour"] == '"workday"' and 'OpSys == "LINUX"' in function["Requirements"]
    assert transfer["ShouldTransferFiles"] == '"YES"'


@pytest.mark.radical
@pytest.mark.slurm
@pytest.mark.timeout(600)
def test_the_radical_pilot_example(request, tmp_path):
    """Starts itself again in namespaces with no network, which nothing outlives."""
    python = os.environ.get("NBEXEC_TEST_RADICAL_PYTHON")
    require(python, "set NBEXEC_TEST_RADICAL_PYTHON to the Python of a venv that has nbexec[radical]")
    if os.environ.get("NBEXEC_TEST_APART"):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "RADICAL-Pilot must have no network"
        request.getfixturevalue("slurm_site")
        (Path.home() / "envs").mkdir()
        (Path.home() / "envs/radical").symlink_to(Path(python).parents[1])
        request.getfixturevalue("reader").follow(b for b in blocks("pilots") if b.name == RADICAL)
        return
    require(os.geteuid() == 0 and installed("unshare", "ip"), "only root can make a network namespace")
    apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", _LOOPBACK, "sh"]
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    env |= {"NBEXEC_TEST_APART": "1", "NBEXEC_TEST_RADICAL_PYTHON": python}
    again = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", request.node.nodeid]
    done = subprocess.run([*apart, *again], cwd=ROOT, env=env, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
