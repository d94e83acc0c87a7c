"""The files that code names go with it, and those that it writes come back."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nbexec
from nbexec.job_context import shipping
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until

pytestmark = pytest.mark.ssh
FAR = "%%submit --host cluster"
MB = 1 << 20


def write(folder, **texts):
    for name, text in texts.items():
        path = folder / name.replace("__", "/").replace("_", ".")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_what_a_cell_or_its_inputs_name_goes_and_nothing_else(laptop, tmp_path):
    write(
        tmp_path, data__a_csv="1", data__b_csv="2", data__notes_txt="x", secret_csv="x", images__c__d_png="4"
    )
    write(tmp_path, result_csv="old", log_txt="one\n", extra_json="8", train__x_bin="x", out__earlier_txt="x")
    laptop.run(
        "class Config:\n    pass\ncfg = Config(); cfg.root = Path('images'); words = ['train', 'test']\n"
        "def load(name):\n    return int(open(name + '.json').read())"
    )
    laptop.run(
        f"{FAR}\ntotal = sum(int(open(p).read()) for p in glob.glob('data/*.csv')) + load('extra') + "
        f"len(words)\n"
        "total += sum(int(p.read_text()) for p in getattr(cfg, 'ro' + 'ot').rglob('*.png'))\n"
        "Path('result.csv').write_text(str(total)); Path('out/new.txt').write_text('new'); "
        "os.mkdir('empty')\n"
        "with open('log.txt', 'a') as log:\n    log.write('two\\n')\ndel log"
    )
    assert laptop.value("open('result.csv').read(), open('log.txt').read()") == ("17", "one\ntwo\n")
    sent = ["data/a.csv", "data/b.csv", "extra.json", "images/c/d.png", "log.txt", "result.csv"]
    laptop.shows(f"files sent to cluster: {', '.join(sent)}\n")
    assert (tmp_path / "out/new.txt").read_text() == "new" and (tmp_path / "empty").is_dir()
    assert "nbexec:" not in laptop.text


def test_a_job_finds_what_its_text_does_not_name_and_removes_nothing_here(laptop, tmp_path):
    write(tmp_path, data__a_csv="1", lone_txt="2", gone_txt="3")
    laptop.run(f"{FAR}\nfound = glob.glob('atad'[::-1] + chr(47) + '*.csv'); os.remove('gone.txt')")
    assert "removed gone.txt" in laptop.run("found").stderr
    assert laptop.value("found") == ["data/a.csv"] and (tmp_path / "gone.txt").exists()
    for reader in ("open(name).read()", "__import__('subprocess').check_output(['cat', name], text=True)"):
        laptop.run(f"{FAR} --wait\nname = 'txt.enol'[::-1]\ntext = {reader}")
        assert laptop.value("text") == "2"


def test_a_job_that_misses_a_file_is_told(ex, tmp_path):
    write(tmp_path, beside_txt="1", work__lone_txt="2")
    for name, there in (("../beside.txt", ex), ("lone.txt", ex.options(workdir=f"~/{os.urandom(4).hex()}"))):
        with pytest.warns(
            UserWarning, match=f"looked for {name}, which exists here but not on cluster.* --ship"
        ):
            assert there.submit(os.path.exists, name).result(SOON) is False


def test_a_cell_that_read_a_file_too_early_is_told(laptop, tmp_path, gate):
    wait = f"while not os.path.exists({str(gate.folder / 'open')!r}): __import__('time').sleep(0.05)"
    write(tmp_path, n_txt="old")
    laptop.run(f"{FAR}\n{wait}\ndone = Path('txt.n'[::-1]).write_text('new')")
    assert laptop.value("Path('n.txt').read_text()") == "old"
    gate.open()
    assert "`n.txt` was written by" in laptop.run("done").stderr


def test_what_jobs_add_to_a_file_is_added_here(laptop, tmp_path):
    write(tmp_path, rows_csv="n\n", logs__run_log="earlier\n", anew_txt="old")
    laptop.run(
        "import logging; log = logging.getLogger('study')\n"
        "log.addHandler(logging.FileHandler('logs/run.log'))"
    )
    add = "log.warning(n); print(n, file=open('rows.csv', 'a'), flush=True)"
    laptop.run(f"{FAR} --each n=[1,2]\n{add}; Path('last.txt').write_text(str(n)); done = True")
    laptop.run("log.warning('meanwhile')")
    assert "Several items of the sweep wrote last.txt" in laptop.run("done").stderr
    for n in (3, 4):
        laptop.run(f"%%submit --on r --host cluster --wait\nn = {n}; {add}")
    laptop.run(f"{FAR} --wait\nopen('anew.txt', 'w').write('a'); open('anew.txt', 'a').write('b')")
    laptop.run("log.warning('later'); nbexec.get_resident('r').cancel()")
    rows, logged = ((tmp_path / name).read_text().split() for name in ("rows.csv", "logs/run.log"))
    assert sorted(rows) == [*"1234n"] and sorted(logged) == [*"1234", "earlier", "later", "meanwhile"]
    assert [(tmp_path / name).read_text() for name in ("last.txt", "anew.txt")] == ["2", "ab"]


def test_a_job_that_writes_to_a_path_of_this_machine_is_told(laptop):
    laptop.run("root = os.path.abspath('out')")
    said = laptop.run(f"{FAR} --wait\nos.makedirs(root)", check=False).stderr
    assert "is a path on this machine" in said


def test_files_pass_between_cells_on_both_machines(laptop, tmp_path, wire, gate):
    wait = f"while not os.path.exists({str(gate.folder / 'open')!r}): __import__('time').sleep(0.05)"
    write(tmp_path, n_txt="0")
    add = "Path('n.txt').write_text(Path('n.txt').read_text() + '{}')"
    laptop.value("far.submit(int).result()")
    before = wire.moved
    laptop.run(f"{FAR}\n{wait}\n{add.format(1)}\nnp.save('big.npy', np.ones(5 << 20))")
    laptop.run(f"{FAR}\n{add.format(2)}\nfirst = float(np.load('big.npy').sum())")
    gate.open()
    laptop.run(f"%%submit\n{add.format(3)}")
    laptop.run(
        f"{FAR}\n{add.format(4)}\nnp.save('big.npy', np.load('big.npy') * 2); "
        f"np.save('b2.npy', np.ones(5 << 20))"
    )
    assert laptop.value("Path('n.txt').read_text(), first") == ("01234", 5 << 20)
    laptop.shows(r"left on cluster, until a cell names them: .*big.npy \(40 MiB\)")
    assert wire.moved - before < MB and not (tmp_path / "big.npy").exists()
    assert laptop.value("float(np.load('big.npy')[0])") == 2.0
    assert not (tmp_path / "b2.npy").exists()
    assert laptop.value("float(np.load('ypn.2b'[::-1])[0])") == 1.0  # its text does not show the name


def test_functions_and_commands(ex):
    write(
        Path(),
        a_txt="a",
        b_txt="b",
        parts__1_csv="1",
        parts__2_csv="2",
        tool_py="print(open('parts/1.csv').read())",
    )
    assert list(ex.map(lambda path: Path(path).read_text(), ["a.txt", Path("b.txt")])) == ["a", "b"]
    assert ex.options(ship="parts/*.csv").command(["python3", "tool.py"]).result(SOON).stdout == "1\n"
    assert ex.command(["sh", "-c", "cat a.txt b.txt >c.txt"]).result(SOON).returncode == 0
    assert Path("c.txt").read_text() == "ab"
    with pytest.raises(nbexec.SubmitError, match="nothing matches"):
        ex.options(ship="*.absent").command(["true"])


def test_past_the_limit_it_refuses(ex, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_BYTES", 3)
    write(Path(), data__a="12", data__b="34")
    with pytest.raises(nbexec.SubmitError, match=r"names data, .* limit of 3 B.* --ship.* --workdir"):
        ex.submit(os.listdir, "data")
    assert sorted(ex.options(ship="data").submit(os.listdir, "data").result(SOON)) == ["a", "b"]


def test_two_versions_of_a_file_in_one_workdir(ex, sshd, gate):
    there = ex.options(workdir=f"~/made/{os.urandom(4).hex()}", ship="v.txt")

    def read():
        return gate.block(None) or Path("v.txt").read_text()

    Path("v.txt").write_text("1")
    first, same = there.submit(read), there.submit(read)
    Path("v.txt").write_text("2")
    with pytest.raises(nbexec.SubmitError, match=r"another version of v\.txt"):
        there.submit(read)
    second = there.options(after=[first, same]).submit(read)
    gate.open()
    assert [job.result(SOON) for job in (first, same, second)] == ["1", "1", "2"]


def test_fetch_while_it_runs_and_a_file_that_the_user_has_changed(ex, gate):
    def work():
        for name in ("log.txt", "notes.txt"):
            Path(name).write_text("early")
        with open("steps.txt", "a", buffering=1) as steps:
            print("one", file=steps)
            gate.block()
            print("two", file=steps)
        Path("log.txt").write_text("late")

    job = ex.submit(work)
    gate.await_entered()
    assert [path.read_text() for path in job.fetch("l*.txt", "steps.txt")] == ["early", "one\n"]
    fetched = subprocess.run(
        [sys.executable, "-m", "nbexec", "fetch", job.id, "notes.txt"], capture_output=True, text=True
    )
    assert fetched.stdout == f"{Path('notes.txt').resolve()}\n"
    with pytest.raises(nbexec.NbexecError, match="Nothing matches absent"):
        job.fetch("absent")
    Path("notes.txt").write_text("mine")
    gate.open()
    until(job.done, "its end")
    with pytest.warns(UserWarning, match="notes.txt was changed here while the job ran, and is kept"):
        job.result()
    texts = [Path(name).read_text() for name in ("log.txt", "notes.txt", f"notes.{job.id}.txt")]
    assert texts == ["late", "mine", "early"] and Path("steps.txt").read_text() == "one\ntwo\n"
