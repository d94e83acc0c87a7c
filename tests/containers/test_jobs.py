"""Each kind of job in a real container, whose image has only Python and NumPy."""

import os

import nbformat
import pytest

from nbexec import cli
from tests.support import account
from tests.support.images import MINOR, make_image

pytestmark = pytest.mark.slurm

CELL = """%%submit --container $IMAGE --cpus 2 --env FLAVOUR='$(mine) "a b"'
import glob, helper, importlib.util
where = np.__file__, os.getuid()
data *= helper.twice(1)
read = Path("linked/in.txt").read_text()
Path("out.txt").write_text("made")
seen = {name: os.environ.get(name) for name in ("FLAVOUR", "OMP_NUM_THREADS", "VIRTUAL_ENV", "MINE")}
leaked = [name for name in ("ipykernel", "tornado") if importlib.util.find_spec(name)]
leaked += glob.glob("/usr/bin/nvidia*")
child = os.system("python3 -c 'import nbexec, cloudpickle'")
os.environ["BACK"] = "1"
!echo said inside
"""
LOOP = """
try:
    step = 7
    open("in the loop", "w").close()
    time.sleep(600)
except KeyboardInterrupt:
    time.sleep(0.3)  # a second interrupt would land here
    cleaned = True
"""


def in_the_loop(kernel):
    kernel.until((kernel.folder / "in the loop").exists)
    (kernel.folder / "in the loop").unlink()


def test_a_cell_has_the_images_libraries_and_the_notebooks_files(kernel):
    kernel.run(
        "Path('helper.py').write_text('def twice(x): return 2 * x')\n"
        "os.mkdir('../elsewhere'); Path('../elsewhere/in.txt').write_text('far')\n"
        "os.symlink('../elsewhere', 'linked')\n"
        "data = same = np.arange(3); os.environ['MINE'] = 'x'; before = dict(os.environ)"
    )
    kernel.run(CELL)
    numpy = f"/opt/py/lib/python{MINOR}/site-packages/numpy/__init__.py"
    assert kernel.value("where, leaked, child") == ((numpy, account.account().pw_uid), [], 0)
    assert kernel.value("same.tolist(), read, Path('out.txt').read_text()") == ([0, 2, 4], "far", "made")
    assert list(kernel.value("seen").values()) == ['$(mine) "a b"', "2", None, "x"]
    assert kernel.value("dict(os.environ.items() ^ before.items())") == {"BACK": "1"}
    assert kernel.value("nbexec.jobs()[-1].stdout.split(), nbexec.jobs()[-1].stderr") == (
        ["said", "inside"],
        "",
    )

    (hidden := kernel.folder.parent / "hidden.txt").touch()
    said = kernel.run(f"%%submit --wait --container $IMAGE\nnp.loadtxt({str(hidden)!r})", check=False).text
    assert f"The cell names {hidden}. The container does not see" in said
    fix = f"--env APPTAINER_BIND={hidden.parent}"
    assert fix in kernel.value(f"failure(ex.submit(open, {str(hidden)!r}))")[1]
    assert "Install the same in the image" in kernel.value("failure(ex.submit(__import__, 'tornado'))")[1]


def test_peek_stack_and_stop(kernel):
    kernel.run(f"%%submit -n loop --container $IMAGE{LOOP}")
    in_the_loop(kernel)
    kernel.run("job = nbexec.get_job('loop')")
    assert kernel.value("job.peek('step')") == 7
    assert "time.sleep(600)" in kernel.value("job.stack()")
    kernel.run("job.stop()")
    assert kernel.value("step, cleaned") == (7, True)

    kernel.run("job = ex.submit(lambda: (open('in the loop', 'w'), sum(range(10**12))))")
    in_the_loop(kernel)
    assert "Compiled code holds" in kernel.value("job.stack()")
    assert kernel.value("job.cancel(), str(job.wait())") == (True, "cancelled")
    jobs = kernel.value("str(job.folder.parent)")
    kernel.until(lambda: not account.processes_under(jobs), what="the container's processes to end")


def test_limits_and_crashes(kernel):
    kernel.run(
        "jobs = [ex.options(mem='150M').submit(lambda: (b'1' * (400 << 20), time.sleep(60))),\n"
        "        ex.options(time='1s').submit(time.sleep, 60),\n"
        "        ex.submit(lambda: os.kill(os.getpid(), 11)), ex.submit(os._exit, 78)]"
    )
    causes, reasons = zip(*kernel.value("list(map(failure, jobs))"), strict=True)
    assert causes == ("memory", "timeout", "signal", "exit")
    assert "SIGSEGV" in reasons[2] and "code 78" in reasons[3]


def test_a_command_needs_no_python_and_the_rest_get_errors_that_name_the_fix(kernel):
    bare = make_image(kernel.folder.parent / "bare", python=False)
    kernel.run(f"bare = nbexec.Executor(container={str(bare)!r})")
    assert (
        kernel.value("bare.command(['sh', '-c', 'echo $FLAVOUR $0', '$a b']).result().stdout")
        == "image $a b\n"
    )
    assert "exited with code 127" in kernel.value("failure(bare.command(['ls']))")[1]
    script = 'trap "echo once; sleep 0.3; exit" INT; : >"in the loop"; while :; do sleep 0.1; done'
    kernel.run(f"job = bare.command(['sh', '-c', {script!r}])")
    in_the_loop(kernel)
    kernel.run("job.stop(); job.wait()")
    assert kernel.value("job.stdout") == "once\n"

    cause, reason = kernel.value("failure(bare.submit(abs, 1))")
    assert cause == "setup" and f"has no Python on its PATH, and this code needs Python {MINOR}" in reason
    (bare / "bin/python3").write_text("#!/bin/sh\necho 3.6\n")
    (bare / "bin/python3").chmod(0o755)
    said = kernel.run(f"!{{sys.executable}} -m nbexec doctor --container {bare}").stdout
    assert "FAIL" in said and said.count("has Python 3.6 on its PATH") == 1
    kernel.run("Path('broken.sif').write_text('?')")
    cause, reason = kernel.value("failure(ex.options(container='broken.sif').submit(abs, 1))")
    assert cause == "setup" and "broken.sif" in reason and "image format not recognized" in reason
    cause, reason = kernel.value("failure(ex.options(setup='PATH=/bin').submit(abs, 1))")
    assert cause == "setup" and "module load apptainer" in reason

    def refusal(code):
        return kernel.run(code, check=False).error

    assert "There is no image" in refusal("ex.options(container='none.sif', backend='slurm').submit(abs, 1)")
    assert "write docker://python:3.11" in refusal("ex.options(container='python:3.11').submit(abs, 1)")
    assert "cannot submit jobs" in refusal("ex.submit(lambda: nbexec.submit(abs, 1)).result()")


def test_ranks_on_slurm_and_a_retry_that_only_the_node_can_ask_for(kernel):
    kernel.run(
        "%%submit -b slurm --container $IMAGE --ranks 2 --gather seen\n"
        "seen = os.environ['RANK'], os.environ['FLAVOUR'], sys.prefix"
    )
    kernel.run(
        "def twice():\n"
        "    if nbexec.restore() is None:\n"
        "        nbexec.checkpoint(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "        os.kill(os.getpid(), 9)\n"
        "    return nbexec.restore(), os.path.exists('/usr/bin/nvidia-debugdump')\n"
        "job = ex.options(backend='slurm', retries=1, gpus=1).submit(twice); first = job.native_id"
    )
    assert kernel.value("seen") == [("0", "image", "/opt/py"), ("1", "image", "/opt/py")]
    assert kernel.value("job.result(100), job.native_id == first") == (("0", True), True)


def test_a_resident_stays_in_its_container(kernel):
    kernel.run("%%submit --on box --container $IMAGE\nlarge = np.ones(10**6); pid = os.getpid()")
    kernel.run(f"%%submit --on box -n loop{LOOP}")
    in_the_loop(kernel)
    kernel.run("%jobs stop loop")
    kernel.run("%%submit --on box\nlarge += 1; same = pid == os.getpid(), sys.prefix, os.environ['PATH']")
    assert kernel.value("cleaned, same") == (True, (True, "/opt/py", "/opt/py/bin:/bin"))
    assert "--container is" in kernel.run("%%submit --on box --container .\n1", check=False).text
    kernel.run("%jobs cancel box")
    assert kernel.value("int(large.sum())") == 2 * 10**6


@pytest.mark.dask
def test_a_pilots_jobs_get_its_image(kernel):
    kernel.run("pilot = nbexec.Pilot('boxes', backend='local', cpus=1, container=IMAGE)")
    assert (
        kernel.value("nbexec.Executor(backend='boxes').submit(lambda: sys.prefix).result(100)") == "/opt/py"
    )


def test_a_missing_program_and_a_whole_notebook_are_refused_at_once(store_dir, monkeypatch, capsys):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1")]), "whole.ipynb")
    assert cli.main(["run", "whole.ipynb", "--container", "."]) == 2
    assert "Give --container to its cells" in capsys.readouterr().err
    monkeypatch.setenv("PATH", os.getcwd())
    assert cli.main(["doctor", "--container", "."]) == 1
    assert "FAIL  backend   --container needs `apptainer` or `singularity`" in capsys.readouterr().out
