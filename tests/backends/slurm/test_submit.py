"""What reaches Slurm, and what is refused."""

import os
import re
import signal
import subprocess
import sys
import time
import warnings

import pytest

import nbexec
from nbexec.backends import commands, this_machine
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support.clusters import client, failure
from tests.support.disks import with_mode
from tests.support.rigs import private_slurm

pytestmark = pytest.mark.slurm


def shown(slurm, job):
    return dict(re.findall(r"(\S+?)=(\S*)", slurm.run("scontrol", "show", "job", job.native_id)))


def test_resources_outrank_the_users_variables(ex, slurm, monkeypatch):
    for key, value in {"PARTITION": "main", "WAIT": "1", "ARRAY_INX": "0-3", "ERROR": "stray"}.items():
        monkeypatch.setenv(f"SBATCH_{key}", value)
    asked = {"cpus": 2, "mem": "1500M", "gpus": 1, "time": "61s", "queue": "debug", "account": "lab"}
    job = ex.options(**asked, hold=True).submit(work.surroundings, "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
    expected = {"CPUs/Task": "2", "MinMemoryNode": "1500M", "TimeLimit": "00:02:00", "Partition": "debug"}
    expected |= {"Account": "lab", "Requeue": "0", "Reason": "JobHeldUser", "JobId": job.native_id}
    assert expected.items() <= shown(slurm, job).items()
    assert slurm.queue() == [job.native_id] and shown(slurm, job)["StdErr"].endswith("launch.log")
    job.release()
    assert job.result(SOON)[1:] == ("0", "2")


def test_variables_that_a_site_sets_on_purpose_count(ex, slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "debug")
    assert slurm.field(ex.options(hold=True).submit(abs, 1).native_id, "%P") == "debug"


def test_native_options_in_ordinary_spellings(ex, slurm):
    comment = "a b 'q' \"d\" %j $(x) é"
    native = {"--comment": comment, "mem_per_cpu": "100M", "w": "node2", "contiguous": True, "reboot": False}
    job = ex.options(name=comment, native=native, hold=True).submit(abs, 1)
    assert slurm.field(job.native_id, "%j|%k|%m|%n|%O") == f"{comment}|{comment}|100M|node2|1"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"native": {"output": "x"}}, "job.stdout"),
        ({"native": {"-o": "x"}}, "job.stdout"),
        ({"native": {"outp": "x"}}, "may take it for 'output'"),
        ({"native": {"job_name": "x"}}, "use `name`"),
        ({"native": {"array": "0-3"}}, "sweep"),
        ({"native": {"export": "NONE"}}, "use `env`"),
        ({"native": ["requeue"]}, "use `retries`"),
        ({"native": ["test-only"]}, "could not follow"),
        ({"native": ["comment", "contiguous"]}, "needs a value"),
        ({"native": {"qos --hold": "x"}}, "NAME=VALUE"),
        ({"native": {"N": 1, "nodes": 2}}, "twice"),
        ({"native": {"t": 5}, "time": "1m"}, "`time` is set too"),
        ({"native": {"gres": "gpu:a100:2"}, "gpus": 1}, "`gpus` is set too"),
        ({"native": {"comment": "x\n#SBATCH --hold"}}, "newline"),
        ({"name": "x\n#SBATCH --hold"}, "newline"),
        ({"native": {"colour": "red"}}, "unrecognized option '--colour=red'"),
        ({"queue": "nowhere"}, "invalid partition specified: nowhere"),
        ({"mem": "1T"}, "Memory specification can not be satisfied"),
        ({"gpus": 9}, "9 GPU(s) on a node, and no node has more than 2"),
        ({"mem": "1000G"}, "Requested node configuration is not available"),
    ],
)
def test_a_refusal_says_why_and_queues_nothing(ex, slurm, options, said):
    before = slurm.queue()
    with pytest.raises(nbexec.SubmitError, match=re.escape(said)):
        ex.options(**options).submit(abs, 1)
    assert not nbexec.jobs() and set(slurm.queue()) <= set(before)


def test_a_refused_sweep_leaves_nothing(ex, store_dir):
    with pytest.raises(nbexec.SubmitError, match="invalid partition"):
        ex.options(queue="nowhere").sweep(abs, range(3))
    assert not nbexec.jobs() and not os.listdir(store_dir / "run/slurm")


def test_without_slurm_the_error_names_the_way_out(store_dir, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nbexec.SubmitError, match=r"no `sbatch`.*`host`"):
        nbexec.Executor(backend="slurm").submit(abs, 1)


def test_a_job_that_can_never_start_says_so_without_waiting_for_a_poll(ex, monkeypatch):
    monkeypatch.setenv("NBEXEC_POLL_INTERVAL", "1h")
    large, long = ex.options(cpus=99).submit(abs, 1), ex.options(queue="debug", time="2h").submit(abs, 1)
    until(lambda: "never start" in large.reason and "never start" in long.reason, "the verdict")
    assert "PartitionConfig" in large.reason and "PartitionTimeLimit" in long.reason
    assert large.state == "queued"


@pytest.mark.filterwarnings("ignore:The native option")
def test_slurms_warning_is_passed_on(ex):
    with pytest.warns(UserWarning, match="can't run 1 processes on 2 nodes"):
        ex.options(native={"nodes": 2, "ntasks": 1}, hold=True).submit(abs, 1)


@pytest.mark.parametrize("name", ['run 2 (lr="5%j") é $(touch x)', "back\\slash's %j"])
def test_a_store_in_an_awkward_folder(ex, slurm, tmp_path, monkeypatch, gate, name):
    folder = tmp_path / "work" / name
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NBEXEC_HOME", str(folder / ".nbexec"))
    job, doomed = ex.submit(print, 1), ex.options(setup="echo no luck; false").sweep(abs, [1, 2])
    assert (job.result(SOON), job.stdout) == (None, "1\n")
    assert all("no luck" in failure(item) for item in doomed)
    assert os.listdir(folder) == [".nbexec"] and os.listdir(folder.parent) == [name]


def test_a_newline_is_refused_in_the_stores_path_and_works_in_the_working_folder(ex, tmp_path, monkeypatch):
    (folder := tmp_path / "two\nlines").mkdir()
    monkeypatch.chdir(folder)
    assert ex.submit(os.getcwd).result(SOON) == str(folder)
    monkeypatch.setenv("NBEXEC_HOME", str(folder / ".nbexec"))
    with pytest.raises(nbexec.SubmitError, match=r"holds a newline\. Set NBEXEC_HOME"):
        ex.submit(abs, 1)


def test_a_working_folder_that_is_gone_fails_the_job(ex, tmp_path):
    (tmp_path / "brief").mkdir()
    job = ex.options(workdir=tmp_path / "brief", hold=True).submit(os.getcwd)
    (tmp_path / "brief").rmdir()
    job.release()
    assert "working folder" in failure(job)


def test_a_node_that_cannot_open_the_log_points_at_the_store(ex, spy, store_dir):
    spy.fault("sbatch", 'exec "$real" "${@:1:$#-1}" --output=/no/such/folder/log "${@: -1}"')
    assert f"nodes see {store_dir}" in failure(ex.submit(abs, 1))


def test_from_inside_an_allocation(ex, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    code = """
        ex = nbexec.Executor(backend="slurm", mem="900M", cpus=2)
        shell = "echo $SLURM_MEM_PER_NODE $SLURM_CPUS_ON_NODE x$SLURM_ARRAY_TASK_ID"
        job = ex.command(["srun", "sh", "-c", shell])
        print(os.environ["SLURM_MEM_PER_CPU"], job.result(120).stdout)
    """
    assert client(code, under=["salloc", "--mem-per-cpu=1000", "srun"]) == ["1000", "900", "2", "x"]


def test_variables_with_commas_and_secrets_stay_off_the_command_line(ex, slurm):
    job = ex.options(env={"LIST": "a,b=secret"}, hold=True).submit(work.surroundings, "LIST")
    assert "secret" not in slurm.run("scontrol", "show", "job", job.native_id)
    assert "secret" not in slurm.run("scontrol", "write", "batch_script", job.native_id, "-")
    job.release()
    assert job.result(SOON)[1] == "a,b=secret"


def test_slurms_warning_signal_reaches_the_code(ex, slurm, gate):
    def heed():
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("warned"))
        (gate.folder / f"entered-{os.getpid()}-").touch()
        while not heard:
            time.sleep(0.02)
        return heard

    job = ex.submit(heed)
    gate.await_entered()
    slurm.run("scancel", "--batch", "--signal=USR1", job.native_id)
    assert job.result(SOON) == ["warned"]


def test_a_python_that_cannot_run_jobs_shows_both_sides(ex, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "older").mkdir()
    (tmp_path / "older/sitecustomize.py").write_text("import sys; sys.version_info = (3, 8, 1, 'final', 0)")
    bare = ex.options(python=tmp_path / "bare/bin/python").submit(abs, 1)
    older = ex.options(python=tmp_path / "bare/bin/python", env={"PYTHONPATH": tmp_path / "older"})
    older, missing = older.submit(abs, 1), ex.options(python="/no/python").submit(abs, 1)
    ours = "submitted from Python {}.{}".format(*sys.version_info)
    assert all(part in failure(bare) for part in ("No module named", "bare/bin/python", ours))
    assert "Python 3.8.1" in failure(older) and ours in failure(older)
    assert "no Python at /no/python" in failure(missing)


def test_a_store_that_nodes_will_not_see_warns_once(ex, monkeypatch):
    monkeypatch.setattr(this_machine, "_disk_kind", lambda path: "tmpfs")
    monkeypatch.setattr(this_machine, "_checked_stores", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            ex.options(hold=True).submit(abs, 1)
    assert len([w for w in caught if "nodes will not see" in str(w.message)]) == 1


@pytest.mark.parametrize(
    ("kind", "export", "only_here", "warns"),
    [("nfs4", "", False, 0), ("ext4", "", False, 1), ("ext4", "", True, 0), ("xfs", "/home", False, 0)],
)
def test_which_disks_count_as_shared(tmp_path, monkeypatch, recwarn, kind, export, only_here, warns):
    (tmp_path / "etab").write_text(f"/hom\t*(rw)\n{export}\t*(rw)\n")
    monkeypatch.setattr(this_machine, "_NFS_EXPORTS", tmp_path / "etab")
    monkeypatch.setattr(this_machine, "_disk_kind", lambda path: kind)
    monkeypatch.setattr(this_machine, "_checked_stores", set())
    this_machine.warn_if_unshared("/home/someone/.nbexec", lambda: only_here)
    assert len(recwarn) == warns


def test_a_submit_whose_answer_is_lost_is_not_repeated(ex, spy, slurm):
    spy.fault("sbatch", '"$real" "$@" >/dev/null; echo "Socket timed out on send/recv operation" >&2; exit 1')
    job, group = ex.options(hold=True).submit(abs, 1), ex.options(hold=True).sweep(abs, [1, 2])
    held = slurm.run("squeue", "-hr", "-t", "pending", "-o", "%i").split()
    assert sorted(held) == sorted(j.native_id for j in (job, *group)) and spy.calls("sbatch") == 2


def test_a_job_that_was_queued_twice_is_followed_in_the_copy_that_runs(ex, spy, slurm, gate, monkeypatch):
    monkeypatch.setenv("NBEXEC_GRACE", "5s")  # longer than a listing of the queue is kept
    timed_out = 'echo "Socket timed out on send/recv operation" >&2; exit 1'
    # The first sbatch gets through unseen. That copy starts while the second sbatch is under way.
    first = f"{spy.folder}/first"
    spy.fault(
        "sbatch",
        f'[ -e {first} ] || {{ "$real" --hold "$@" >{first}; {timed_out}; }}\n'
        f"scontrol release $(cat {first}); until ls {gate.folder}/entered-* >&2; do sleep 0.1; done",
    )
    spy.fault("squeue", timed_out)
    earlier = nbexec.Executor(hold=True).submit(int)  # so that the submit is made in the background
    job = ex.options(after=earlier).submit(gate.block, 7)
    earlier.release()
    gate.await_entered()
    until(lambda: job.native_id, "the second copy")
    spy.fault("squeue")
    (running,) = until(lambda: len(found := slurm.queue()) == 1 and found, "the second copy to end")
    spy.await_calls("squeue", 25)
    assert (job.state, job.native_id, spy.calls("sbatch")) == ("running", running, 2)
    gate.open()
    assert job.result(SOON) == 7


def test_a_submit_that_hangs_gives_up(ex, spy, monkeypatch):
    ex.options(hold=True).submit(abs, 1)
    monkeypatch.setattr(commands, "TIMEOUT_S", 1.0)
    spy.fault("sbatch", "sleep 600")
    with pytest.raises(nbexec.SubmitError, match="no answer within 1 s"):
        ex.submit(abs, 2)
    assert len(nbexec.jobs()) == 1


def test_a_client_killed_in_mid_submit_leaves_jobs_that_are_found(ex, spy):
    spy.fault("sbatch", '"$real" "$@"; kill -9 $PPID')
    client("nbexec.Executor(backend='slurm', name='s', hold=True).sweep(abs, [-1, -2])", check=False)
    group = nbexec.get_group("s")
    until(lambda: all(job.native_id for job in group), "the ids")
    assert [job.native_id[-2:] for job in group] == ["_0", "_1"]
    for job in group:
        job.release()
    assert group.results(SOON) == [1, 2] and spy.calls("sbatch") == 1


def test_what_the_node_writes_is_private_whatever_the_umask(ex, store_dir):
    before = os.umask(0)  # Slurm passes it on
    try:
        jobs = [ex.submit(work.die_until, 1), *ex.sweep(bytes, [2 << 20, 1])]
        assert all(job.result(SOON) for job in jobs)
    finally:
        os.umask(before)
    assert with_mode(store_dir, 0o077) == []


def test_what_a_prolog_sets_for_the_new_job_wins_over_the_kernels(eager, tmp_path, monkeypatch):
    (prolog := tmp_path / "prolog").write_text(
        "#!/bin/sh\necho export LOCAL_SCRATCH=/scratch/$SLURM_JOB_ID\n"
    )
    prolog.chmod(0o755)
    names = ("LOCAL_SCRATCH", "ZE_AFFINITY_MASK", "SLURM_SACK_SOCKET", "MINE")
    with private_slurm(conf=[f"TaskProlog={prolog}"]) as rig:
        rig.use(monkeypatch)
        for name in names:
            monkeypatch.setenv(name, "kernel")
        for options in ({}, {"ranks": 1}):
            job = nbexec.Executor(backend="slurm", **options).submit(lambda: [*map(os.getenv, names)])
            assert job.result(SOON) == [f"/scratch/{job.native_id}", None, "kernel", "kernel"]


def test_native_options_for_several_tasks_name_ranks(ex):
    with pytest.warns(UserWarning, match="ntasks=4 asks for several tasks.*--ranks"):
        ex.options(native={"n": 4})
    with pytest.raises(nbexec.SubmitError, match="`ranks` and `nodes` decide that"):
        ex.options(ranks=2, native={"ntasks-per-node": 1})


def test_a_poll_asks_only_for_the_users_own_jobs(ex, spy, gate):
    """Without `--me`, squeue fetches the whole cluster's queue once it is given two ids."""
    spy.fault("squeue", f'echo "$@" >>{spy.folder}/asked')
    jobs = [ex.submit(gate.block) for _ in range(2)]
    spy.await_calls("squeue", 3)
    polls = [line for line in (spy.folder / "asked").read_text().splitlines() if "--jobs=" in line]
    assert all(job.native_id in polls[-1] for job in jobs) and all("--me" in line for line in polls)
