"""Every kind of submit file, through the real `condor_submit -dry-run`. No pool is needed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.rigs import require

pytestmark = [pytest.mark.htcondor, pytest.mark.filterwarnings("ignore:The job store")]
AWKWARD = "a b 'q' \"d\" %j $(x) $ENV(HOME) $$ é,; #"
_WRAPPER = """\
#!/bin/bash
export CONDOR_CONFIG=/dev/null _CONDOR_NETWORK_INTERFACE=127.0.0.1
[ "$1" = -terse ] || exec {real} "$@"
{real} -dry-run {folder}/ads - >/dev/null 2>{folder}/warnings || {{ cat {folder}/warnings >&2; exit 1; }}
echo "1.0 - 1.0"
"""


@pytest.fixture
def ads(tmp_path, store_dir, monkeypatch):
    """Makes each submit a dry run. Call it for the job ads of the last one."""
    prefixes = filter(None, map(os.environ.get, ("CONDOR_UTILS", "CONDOR_PREFIX")))
    real = shutil.which("condor_submit", path=":".join([*(f"{p}/bin" for p in prefixes), os.environ["PATH"]]))
    require(real, "needs condor_submit: set CONDOR_UTILS to an install of conda-forge's htcondor-utils")
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "condor_submit").write_text(_WRAPPER.format(real=real, folder=folder))
    for program in ("condor_q", "condor_history", "condor_status", "condor_rm"):
        (folder / program).write_text("#!/bin/sh\necho there is no pool >&2; exit 1\n")
    for program in folder.iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def read():
        assert "unused" not in (folder / "warnings").read_text()
        found, ad = [], {}
        for block in re.split(r"\n\n+", (folder / "ads").read_text().strip()):
            ad = {**ad, **dict(re.findall(r"^(\w+) ?= ?(.*)$", block, re.MULTILINE))}
            found.append(ad)
        return found

    return read


def quoted(text):
    return '"' + str(text).replace('"', '\\"') + '"'


def submit(**options):
    return nbexec.Executor(backend="htcondor", **options).submit(abs, 1)


def test_resources(ads):
    job = submit(cpus=4, mem="1.5G", gpus=2, time="1h", account="physics", hold=True)
    (ad,) = ads()
    expected = {
        "RequestCpus": "4",
        "RequestMemory": "1536",
        "RequestGPUs": "2",
        "AllowedExecuteDuration": "3660",
        "AcctGroup": '"physics"',
        "JobStatus": "5",
        "NbexecJob": quoted(job.id),
        "ShouldTransferFiles": '"NO"',
        "TransferExecutable": "false",
        "Iwd": quoted(job.folder),
    }
    assert {key: ad[key] for key in expected} == expected
    assert job.native_id == "1.0"


def test_defaults_keep_secrets_out_and_run_a_job_once(ads):
    submit(env={"TOKEN": "hunter2"}, setup="echo hunter2")
    (ad,) = ads()
    assert "hunter2" not in str(ad) and (ad["RequestMemory"], ad["JobStatus"]) == ("2048", "1")
    assert "NumJobStarts == 0" in ad["Requirements"] and "HoldReasonCode" in ad["PeriodicRemove"]


def test_native_options(ads):
    native = {
        "Requirements": 'OpSysAndVer == "Alma9" || Memory > 9',
        "periodic_remove": "JobPrio < -5",
        "RequestMemory": "3GB",
        "priority": 7,
        "+WantFlocking": True,
        "+Note": quoted(AWKWARD),
    }
    submit(native=native)
    (ad,) = ads()
    assert '(NumJobStarts == 0) && (OpSysAndVer == "Alma9" || Memory > 9)' in ad["Requirements"]
    assert "JobPrio < -5" in ad["PeriodicRemove"] and "HoldReasonCode" in ad["PeriodicRemove"]
    found = ad["RequestMemory"], ad["JobPrio"], ad["WantFlocking"], ad["Note"]
    assert found == ("3072", "7", "true", quoted(AWKWARD))


@pytest.mark.parametrize("transfer", ["no", "yes"])
def test_a_sweep_in_an_awkward_store_is_one_cluster(ads, tmp_path, monkeypatch, transfer):
    monkeypatch.setenv("NBEXEC_HOME", str(tmp_path / AWKWARD))
    options = {"name": AWKWARD, "native": {"should_transfer_files": transfer}}
    group = nbexec.Executor(backend="htcondor", **options).sweep(abs, range(3))
    assert [job.native_id for job in group] == ["1.0", "1.1", "1.2"]
    for job, ad in zip(group, ads(), strict=True):
        assert (ad["JobBatchName"], ad["ShouldTransferFiles"]) == (quoted(AWKWARD), quoted(transfer.upper()))
        assert ad["Iwd"].startswith(quoted(job.folder)[:-1]) and ad["NbexecJob"] == quoted(job.id)


@pytest.mark.parametrize("name", ["ends in \\", "$$(Memory)"])
def test_a_name_cannot_change_the_next_line_or_be_expanded_later(ads, name):
    job = submit(name=name)
    (ad,) = ads()
    assert ad["NbexecJob"] == quoted(job.id) and ad["JobBatchName"] == quoted(name.replace("$(", "$ ("))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"queue": "gpu"}, "cannot honour 'queue'"),
        ({"native": {"reqest_disk": "1G"}}, "reqest_disk = 1G' was unused"),
        ({"native": {"requirements": "Memory >"}}, "Parse error"),
        ({"native": {"priority": "1\nqueue 100"}}, "newline"),
        ({"native": {"a b": "1"}}, "not a submit command"),
        ({"native": {"+X": "$$(Memory)"}}, "cannot take"),
        ({"native": {"Executable": "/bin/true"}}, "nbexec sets"),
        ({"native": {"max_retries": 2}}, "`retries`"),
        ({"native": {"request_cpus": 2}, "cpus": 1}, "same as the option `cpus`"),
        ({"native": {"should_transfer_files": "maybe"}}, "YES or NO"),
    ],
)
def test_refusals(ads, options, said):
    with pytest.raises(nbexec.SubmitError, match=said):
        submit(**options)
    assert nbexec.jobs() == []


def test_no_htcondor_here(store_dir, monkeypatch):
    monkeypatch.setenv("PATH", "/absent")
    with pytest.raises(nbexec.SubmitError, match=r"no `condor_submit`.*`host`"):
        submit()


def test_what_is_transferred_is_enough_to_run_the_job(ads, tmp_path):
    """The test moves the files that the ad names, as HTCondor would, and runs its command."""
    upstream = nbexec.submit(bytearray, 1 << 20)
    upstream.result(SOON)
    ex = nbexec.Executor(backend="htcondor", native={"should_transfer_files": "YES"}, fetch="made")
    job = ex.submit(lambda data: (print("out"), Path("made").write_text("x"), data + b"!")[2], upstream)
    ad = {key: value.strip('"') for key, value in ads()[0].items()}
    sandbox, scratch = Path(ad["Iwd"]), tmp_path / "scratch"
    scratch.mkdir()
    subprocess.run(["cp", "-r", *ad["TransferInput"].split(","), scratch], cwd=sandbox, check=True)
    with open(sandbox / ad["Out"], "ab") as out:
        out.write(b"a site's banner\n42\nand no newline")
        out.flush()
        subprocess.run([ad["Cmd"], ad["Args"]], cwd=scratch, env={}, stdout=out, check=True)
    shutil.copy(scratch / ad["TransferOutput"], sandbox)
    Path(sandbox, ad["UserLog"]).write_text(
        Path(__file__).with_name("samples").joinpath("success.log").read_text()
    )
    assert job.result(SOON) == bytearray(1 << 20) + b"!"
    assert (job.stdout, Path("made").read_text()) == ("out\n", "x")
