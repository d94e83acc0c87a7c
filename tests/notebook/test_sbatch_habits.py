"""`#SBATCH` lines, and what else people who come from a batch script expect."""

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
        ("--gres=gpu:a100:2 --exclusive", {"native": {"gres": "gpu:a100:2", "exclusive": True}}),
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
    assert found == {"cpus": 4, "queue": "c", "gpus": 2, "native": {"mem-per-cpu": "2G"}}
    assert notes == ["#SBATCH --output is unused: the card and `%jobs logs` have the output."]
    assert resolve({"backend": "slurm"}, "x = 1\n#SBATCH -c 4")[0].cpus is None
    for line, said in (("--array=0-9", "--each"), ("-c many", "#SBATCH line: .*'cpus'"), ("mem=4G", "dash")):
        with pytest.raises(nbexec.SubmitError, match=said):
            asked([line])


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
    "-N",
    "--array",
    "--hold",
    "-J",
]


@seeded
@given(st.lists(st.sampled_from([*WORDS, *"   =-:'\"\\#01G\u00b2\0", "9" * 30, "\n#SBATCH "]), max_size=10))
def test_any_jumble_in_such_lines_gives_options_or_is_refused_in_words(pieces):
    try:
        assert resolve({"backend": "slurm"}, "#SBATCH " + "".join(pieces))[0].backend == "slurm"
    except nbexec.SubmitError as error:
        assert str(error)
