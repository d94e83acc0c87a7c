"""`nbexec run` with real kernels, on the local backend."""

from pathlib import Path

import psutil
import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import Gate, until
from tests.support.programs import gone
from tests.unattended.notebooks import (
    await_printed,
    cell_with,
    code,
    command,
    errors,
    printed,
    read,
    tools,
    write,
)

SHOWS = """
from IPython.display import HTML, clear_output
print("gone", flush=True)
clear_output(wait=True)
print("héllo", THRESH, flush=True)
handle = display(HTML("<b>old</b>"), display_id=True)
for n in range(450):
    display({"application/x-mine+json": {"n": n}, "image/png": "AAAA"}, metadata={"k": n}, raw=True)
print("\\n".join(map(str, range(3000))), flush=True)
print("careful", file=sys.stderr, flush=True)
handle.update(HTML("<b>new</b>"))
del handle
THRESH * 2
"""


@pytest.fixture
def shared(store_dir):
    (folder := store_dir.parent / "shared").mkdir()
    return folder


def start(*words):
    done = command("run", *words)
    assert done.returncode == 0, done.stderr
    return nbexec.get_job(done.stdout.strip())


def as_seen(cell):
    """A kernel may send one stream in any number of pieces."""
    seen = []
    for output in cell.outputs:
        assert output.pop("execution_count", cell.execution_count) == cell.execution_count
        if seen and output.output_type == "stream" and seen[-1].get("name") == output.name:
            seen[-1].text += output.text
        else:
            seen.append(output)
    return seen


def test_cells_overlap_and_each_gets_the_outputs_of_a_plain_cell(shared):
    """The notebook is as Windows saves it, is from another machine, and never loads the extension."""
    path = write(
        "my work/an analysis.ipynb",
        code("THRESH = 1\nlow, LABEL = 0, 'a=b'", "parameters"),
        tools(shared) + "import sys, helper",
        "%%submit -n one\nmark('one'); print('waiting', flush=True); meet('two'); meet('go')\na = helper.A",
        "%%submit -n two\nmark('two'); meet('one')\nb = 2".replace("\n", "\r\n"),
        "# plain" + SHOWS,
        "%%submit -n shows" + SHOWS,
        "%%submit --each i=range(30)\nprint(i)",
        code("%%submit\n1 / 0", "raises-exception"),
        "print(a + b, low, LABEL, os.path.basename(os.environ['JPY_SESSION_NAME']))",
        "!{sys.executable} -c \"import nbexec; nbexec.Executor().command(['sh', '-c', 'sleep 1; >late'])\"",
        "%%submit -n last\ntime.sleep(0.5)\nprint('after the last cell')",
        kernelspec={"name": "conda-env-absent-py", "display_name": "absent", "language": "python"},
    )
    path.write_bytes(original := b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    Path("my work/helper.py").write_text("A = 40")
    job = start(path, "-p", "THRESH", "7", "-p", "low", "-1e-3", "-p", "LABEL", 'it\'s "x"')
    out = Path(f"my work/an analysis.{job.id}.ipynb")
    await_printed(out, "-n one", "waiting")
    assert cell_with(out, "-n one").metadata.papermill.status == "running"
    Gate(shared / "go").open()
    assert job.result(SOON) == out.resolve()

    plain, submitted = (as_seen(cell_with(out, words)) for words in ("# plain", "-n shows"))
    assert submitted == plain and len(plain) == 455 and plain[-1].data == {"text/plain": "14"}
    assert printed(cell_with(out, "--each")) == "".join(f"[item {i}: i={i}]\n{i}\n" for i in range(30))
    assert errors(cell_with(out, "1 / 0")) == [("ZeroDivisionError", "division by zero")]
    assert [each.text for each in cell_with(out, "print(a + b").outputs] == [
        '42 -0.001 it\'s "x" an analysis.ipynb\n'
    ]
    assert printed(read(out).cells[-1]) == "after the last cell\n"
    assert "widget" not in out.read_text() and "nbexec.run" not in out.read_text()
    assert path.read_bytes() == original and Path("my work/late").exists()
    assert "after the last cell" in job.stdout and "no kernel 'conda-env-absent-py'" in job.stderr


def test_a_failed_job_fails_the_run_and_resume_repeats_only_that(shared):
    cells = [
        code("N = 1", "parameters"),
        "%load_ext nbexec\n" + tools(shared),
        "%%submit -n slow\nmeet('failed'); mark('slow'); print('slow', N)\nx = N",
        "%%submit -n bad\nprint('so far')\nmark('failed'); raise ValueError('boom')\ny = 1",
        "print(x + y)",
        "mark('end')",
    ]
    done = command("run", write("a.ipynb", *cells), "-o", "out/a.ipynb", "-p", "N", "5", "--wait")
    assert done.returncode == 1 and "failed: ValueError: boom" in done.stderr
    bad = cell_with("out/a.ipynb", "-n bad")
    assert (printed(bad), errors(bad)) == ("so far\n", [("ValueError", "boom")])
    assert bad.metadata.papermill.status == "failed" and "In[5]" in "".join(bad.outputs[1].traceback)
    assert printed(cell_with("out/a.ipynb", "-n slow")) == "slow 5\n"
    assert len(read("out/a.ipynb").cells) == len(cells) + 1 and not (shared / "end").exists()
    with pytest.raises(nbexec.JobFailed, match=r"(?s)In cell 5 of .*out/a.ipynb.*ValueError: boom"):
        nbexec.get_job(done.stdout.strip()).result()

    cells[3] = "%%submit -n bad\ny = 1"
    done = command("run", write("a.ipynb", *cells), "-o", "a.ipynb", "-p", "N", "5", "--resume", "--wait")
    assert done.returncode == 0, done.stderr
    assert printed(cell_with("a.ipynb", "x + y")) == "6\n" and len(Gate(shared / "slow").entered) == 1
    assert printed(cell_with("a.ipynb", "-n slow")) == "slow 5\n"


def test_runs_leave_room_for_their_jobs_and_a_cancel_or_a_stop_reaches_those(shared, monkeypatch):
    """Two runs fill a machine of two CPUs, and one has its only GPU."""
    monkeypatch.setenv("NBEXEC_LOCAL_CPUS", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    write(
        "a.ipynb",
        code("NAME, GPUS = '', 0", "parameters"),
        tools(shared),
        "%%submit -n $NAME --gpus $GPUS\nmark(NAME); print('in', flush=True); meet('never')\nx = 1",
        "%%submit -n after-$NAME\ny = x",
        "mark(f'kernel-{NAME}')\nmeet('never')",
        "mark('end')",
    )
    cancelled = start("a.ipynb", "-p", "NAME", "c", "-p", "GPUS", "1", "-o", "c.ipynb", "--gpus", "1")
    stopped = start("a.ipynb", "-p", "NAME", "s", "-o", "s.ipynb")
    processes = []
    for name in "cs":
        await_printed(f"{name}.ipynb", "print('in'", "in")
        for mark in (name, f"kernel-{name}"):
            processes += map(psutil.Process, Gate(shared / mark).await_entered())
    assert command("cancel", cancelled.id).returncode == 0
    assert [nbexec.get_job(name).wait(timeout=0) for name in ("c", "after-c")] == ["cancelled"] * 2
    assert nbexec.get_job("s").state == "running"
    assert errors(cell_with("c.ipynb", "kernel-")) == [("JobFailed", "The run was cancelled.")]

    assert command("stop", stopped.id).returncode == 0
    assert stopped.wait(timeout=SOON) == "cancelled" and nbexec.get_job("s").state == "cancelled"
    for words in ("print('in'", "kernel-"):
        assert [name for name, _ in errors(cell_with("s.ipynb", words))] == ["KeyboardInterrupt"]
    until(lambda: all(map(gone, processes)), "the kernels and the jobs to end")
    assert not (shared / "end").exists()
