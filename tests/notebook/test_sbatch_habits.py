"""`#SBATCH` lines, and what else people who come from a batch script expect."""

import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbexec
from nbexec.notebook.flags import options_of as resolve
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.kernel import Kernel
from tests.support.properties import seeded
from tests.support.rigs import private_slurm


def asked(lines, **flags):
    options, notes = resolve(
        {"backend": "slurm", **flags}, "".join(f"#SBATCH {e}\n" for e in lines) + "x = 1"
    )
    return options.for_record(), notes


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("--time=90", {"time": 5400}),
        ("-t 2:30", {"time": 150}),
        ("--time 1-12", {"time": 36 * 3600}),
        ("-t01:02:03  # an hour", {"time": 3723}),
        ("--mem=4000", {"mem": 4000 << 20}),
        ("--mem 4G -c 2 -p gpu -A lab", {"mem": 4 << 30, "cpus": 2, "queue": "gpu", "account": "lab"}),
        ("--gres=gpu:2", {"gpus": 2}),
        ("--gres=gpu:a100:2 --exclusive", {"gpus": 2, "native": {"gres": "gpu:a100:2", "exclusive": True}}),
        ("--gres=gpu,lscratch:50", {"gpus": 1, "native": {"gres": "lscratch:50"}}),
        ("-G 2", {"gpus": 2}),
        ("-N 2 --gpus=8", {"native": {"nodes": "2", "gpus": "8"}}),
        ("--mem=0 --comment='a b'", {"native": {"mem": "0", "comment": "a b"}}),
    ],
)
def test_a_line_means_what_it_does_to_sbatch(store_dir, line, meant):
    assert asked([line]) == (meant, [])


def test_flags_outrank_lines_which_outrank_a_profile(store_dir):
    Path("nbexec.toml").write_text(
        '[profiles.gpu]\nbackend = "slurm"\ncpus = 8\nmem = "1G"\nqueue = "a"\ngpus = 1'
    )
    found, notes = asked(
        ["-c 4 --mem-per-cpu=2G", "-p b --gres=gpu:v100:1 -o x.log"], backend="gpu", queue="c", gpus=2
    )
    assert found == {
        "cpus": 4,
        "queue": "c",
        "gpus": 2,
        "native": {"mem-per-cpu": "2G", "gres": "gpu:v100:2"},
    }
    assert notes == ["#SBATCH --output is unused: the card and `%jobs logs` have the output."]
    assert resolve({"backend": "slurm"}, "x = 1\n#SBATCH -c 4")[0].cpus is None
    for line, said in (("--array=0-9", "--each"), ("-c many", "#SBATCH line: .*'cpus'"), ("mem=4G", "dash")):
        with pytest.raises(nbexec.SubmitError, match=said):
            asked([line])


@pytest.fixture(scope="module")
def typed_rig():
    """Two nodes, each with four pretend GPUs of one type, and some scratch space."""
    with private_slurm(nodes=2, gpus=4) as rig:
        conf = (rig.folder / "slurm.conf").read_text().replace("Gres=gpu:4", "Gres=gpu:a100:4,lscratch:100")
        (rig.folder / "slurm.conf").write_text(conf.replace("GresTypes=gpu", "GresTypes=gpu,lscratch"))
        lines = (rig.folder / "gres.conf").read_text().replace("Name=gpu", "Name=gpu Type=a100")
        (rig.folder / "gres.conf").write_text(f"{lines}Name=lscratch Count=100 Flags=CountOnly\n")
        for daemon in ("slurmctld", "node1", "node2"):
            rig.kill(daemon)
        rig.up()
        yield rig


@pytest.mark.slurm
@pytest.mark.filterwarnings("ignore:The job store")
def test_lines_and_flags_together_give_the_allocation_that_both_ask_for(typed_rig, store_dir, monkeypatch):
    slurm = typed_rig.use(monkeypatch)

    def executor(lines, **flags):
        return nbexec.Executor(backend="slurm", **asked([lines], **flags)[0])

    for lines, flags, meant in [  # nodes, tasks, and what each node has
        ("--nodes=2 --gres=gpu:4", {"ranks": 8}, "2 8 gres:gpu:4"),
        ("--nodes=2 --ntasks=2", {"ranks": 4}, "2 4 N/A"),
        ("--nodes=1 --ntasks=6", {"nodes": 2}, "2 6 N/A"),
        ("--tasks-per-node=3", {"nodes": 2}, "2 6 N/A"),
        ("--ntasks-per-node=3", {"ranks": 6}, "2 6 N/A"),
        ("--gpus=8", {"nodes": 2}, "2 8 gres:gpu:4"),
        ("--gpus=a100:4", {"nodes": 2}, "2 4 gres:gpu:a100:2"),
        ("--gres=gpu:a100:4", {"nodes": 2}, "2 8 gres:gpu:a100:4"),
        ("--gpus-per-node=a100:3", {"nodes": 2, "gpus": 1}, "2 2 gres:gpu:a100:1"),
        ("--gres=gpu:2,lscratch:50", {"gpus": 1}, "1 1 gres:gpu:1,gres:lscratch:50"),
    ]:
        job = executor(lines, **flags).options(hold=True).submit(abs, 1)
        shown = dict(re.findall(r"(\w+)=(\S*)", slurm.run("scontrol", "show", "job", job.native_id)))
        found = f"{shown['NumNodes'][0]} {shown['NumTasks']} {shown.get('TresPerNode', 'N/A')}"
        assert found.replace("gres/", "gres:") == meant, (lines, flags)
        job.cancel()
    typed = nbexec.Executor(backend="slurm", nodes=2, native={"gres": "gpu:a100:2"})
    job = typed.submit(lambda: (os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"]))
    assert job.results(SOON) == [("node1", "0,1")] * 2 + [("node2", "0,1")] * 2
    for lines, said in (("--gpus=3", "3 GPUs do not divide"), ("--ntasks=2-4", "one number")):
        with pytest.raises(nbexec.SubmitError, match=said):
            executor(lines, nodes=2)


def test_a_line_that_ranks_cannot_follow_is_named_and_one_of_another_resource_is_kept(store_dir):
    found, notes = asked(["--ntasks-per-node=1 --ntasks-per-socket=2"], ranks=4, nodes=2)
    assert found == {"ranks": 4, "nodes": 2} and len(notes) == 2 and all("is unused" in e for e in notes)
    assert asked(["--gres=gpumem:20g --cluster=north"], gpus=1) == (
        {"gpus": 1, "native": {"gres": "gpumem:20g", "clusters": "north"}},
        [],
    )
    assert "add --ranks 8" in asked(["--ntasks-per-node=1 --gres=gpu:a100:4"], nodes=2)[1][0]
    Path("nbexec.toml").write_text('[profiles.two]\nbackend = "slurm"\nnodes = 2')
    assert asked(["--gpus=8"], backend="two")[0]["gpus"] == 4


@pytest.mark.slurm
def test_slurm_gets_them_and_another_backend_says_so(slurm, tmp_path):
    body = "#!/bin/bash\n#SBATCH -J fitted -c 2\n#SBATCH --comment=why\nimport os\nseen = dict(os.environ)"
    with Kernel(tmp_path) as kernel:
        kernel.run(f"%%submit -b slurm\n{body}")
        assert kernel.value("seen['SLURM_JOB_NAME'], seen['SLURM_CPUS_PER_TASK']") == ("fitted", "2")
        assert "#SBATCH lines are unused" in kernel.run(f"%%submit\n{body}").text


def test_a_sweep_does_not_starve_a_lone_job(store_dir, gate):
    sweep = nbexec.Executor().sweep(gate.block, range(200))
    gate.await_entered(2)
    assert nbexec.submit(abs, -1).result(SOON) == 1 and not any(job.done() for job in sweep)
    sweep.cancel()


def test_the_folder_of_another_python_comes_first_on_the_path(store_dir, tmp_path):
    (python := tmp_path / "python").symlink_to(sys.executable)
    job = nbexec.Executor(
        python=python, setup=f"export PYTHONPATH={':'.join(filter(None, sys.path))}"
    ).command(["sh", "-c", "command -v python"])
    assert job.result(SOON).stdout == f"{python}\n"


WORDS = [
    "--time",
    "-t",
    "--mem",
    "--gres",
    "gpu:",
    "--gpus",
    "-c",
    "--nodes",
    "--ntasks",
    "--tasks-per-node",
    "-N",
    "--array",
    "--hold",
    "-J",
]


@seeded
@given(
    st.lists(st.sampled_from([*WORDS, *"   =-:'\"\\#01G\u00b2\0", "9" * 30, "\n#SBATCH "]), max_size=10),
    st.sampled_from([{}, {"ranks": 2}, {"nodes": 2, "gpus": 1}]),
)
def test_any_jumble_in_such_lines_gives_options_or_is_refused_in_words(pieces, flags):
    try:
        assert resolve({"backend": "slurm", **flags}, "#SBATCH " + "".join(pieces))[0].backend == "slurm"
    except nbexec.SubmitError as error:
        assert str(error)
