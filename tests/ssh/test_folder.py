"""A job behind `host` sees the notebook's folder as it is, and no secret goes there unasked."""

import glob
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

import nbexec
from nbexec.store import digest
from nbexec.store.sync import manifest
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until

pytestmark = pytest.mark.ssh
FAR = "%%submit --host cluster"


def has_gone(sshd, text):
    return (sshd.store / "blobs" / digest(text.encode())).exists()


def test_every_file_exists_and_comes_when_it_is_opened(ex, sshd, tmp_path):
    def survey():
        paths = sorted(Path().rglob("*"))
        return [(str(p), p.is_dir(), p.is_file() and (p.stat().st_size, p.stat().st_mtime_ns)) for p in paths]

    texts = {name: os.urandom(8).hex() for name in ("a b/é.txt", "a b/$(x)", "-rf", "unused")}
    os.makedirs("a b/empty")
    for name, text in texts.items():
        Path(name).write_text(text)
    Path("tool").write_text("#!/bin/sh\ncat ./-r* a*/*.txt\n")
    Path("tool").chmod(0o755)
    Path("latest").symlink_to("a b")
    assert ex.submit(survey).result(SOON) == survey()
    assert not any(has_gone(sshd, text) for text in texts.values())
    assert ex.submit(lambda: Path(")x($/tsetal"[::-1]).read_text()).result(SOON) == texts["a b/$(x)"]
    said = ex.submit(lambda: subprocess.getoutput("loot/."[::-1])).result(SOON)
    assert said == texts["-rf"] + texts["a b/é.txt"] and not has_gone(sshd, texts["unused"])


def test_many_files_and_several_processes(ex):
    def total():
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(3) as pool:
            return sum(map(int, pool.map(Path.read_text, [*Path("strap"[::-1]).iterdir()] * 2)))

    os.mkdir("parts")
    for number in range(300):
        Path(f"parts/{number}.txt").write_text(str(number))
    assert ex.submit(total).result(SOON) == 2 * sum(range(300))
    assert ex.options(ranks=2).submit(total).results(SOON) == [2 * sum(range(300))] * 2


def test_with_the_link_down_an_open_fails_and_the_file_does_not_look_empty(wire, ex, sshd, gate):
    def update():
        gate.block()
        name = "txt.ni"[::-1]
        said = subprocess.run(["cat", name], capture_output=True)
        try:
            old = Path(name).read_text()
        except OSError as error:
            old = str(error)
        Path(name).write_text("afresh")
        return os.path.exists(name), said.returncode, said.stdout, old

    Path("in.txt").write_text("years of work")
    job = ex.submit(update)
    gate.await_entered()
    wire.cut()
    gate.open()
    until((sshd.store / "jobs" / job.id / "1.outcome.json").exists, "its end")
    wire.mend()
    with pytest.warns(UserWarning) as said:
        *seen, error = job.result(SOON)
    assert seen == [True, 1, b""] and re.search("in.txt was not sent .* link .* --ship in.txt", error)
    assert Path("in.txt").read_text() == "years of work" and "without having yours" in str(
        said[0].message
    ) + str(said[-1].message)


def test_where_calls_are_not_observed_a_program_is_refused_and_the_user_is_told(ex):
    Path("in.txt").write_text("text")
    job = ex.options(env={"NBEXEC_TRACE": "0"}).command(["sh", "-c", "cat $(echo in).txt"])
    with pytest.warns(UserWarning, match="cannot open a file that was not sent ahead.* --ship in.txt"):
        assert isinstance(job.exception(SOON), subprocess.CalledProcessError)


def test_a_job_gets_a_file_as_it_was_at_its_submit(laptop, tmp_path, gate):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("old")
    wait = f"while not os.path.exists({str(gate.folder / 'open')!r}): __import__('time').sleep(0.05)"
    laptop.run(f"{FAR}\n{wait}\nseen = [open(name + 'txt.'[::-1]).read() for name in map(chr, (97, 98))]")
    laptop.run("Path('txt.a'[::-1]).write_text('new')")
    (tmp_path / "b.txt").write_text("new")
    gate.open()
    assert laptop.value("seen") == ["old", "new"]
    assert re.findall(r"nbexec: (\S+) was changed here after job", laptop.text) == ["b.txt"]


def test_a_folder_past_the_limit_is_unreadable_and_loudly_so(ex, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_ENTRIES", 5)
    os.mkdir("many")
    for number in range(9):
        Path(f"many/{number}").write_text("x")
    for look in (os.listdir, lambda name: glob.glob(name + "/*"), lambda name: os.path.exists(name + "/1")):
        with pytest.warns(UserWarning, match="cannot read the folder many.* --ship many"):
            error = ex.submit(lambda look=look: look("ynam"[::-1])).exception(SOON)
        assert re.search("cannot read the folder many.* --ship many", str(error))
    with pytest.warns(UserWarning, match="cannot read the folder many"):
        assert ex.command(["sh", "-c", "cat $(echo ynam | rev)/1"]).exception(SOON).returncode == 1
        assert ex.submit(lambda: open("many/1").read()).result(SOON) == "x"  # noqa: SIM115
    assert len(ex.options(ship="many").submit(lambda: os.listdir("ynam"[::-1])).result(SOON)) == 9


def test_a_hidden_file_goes_only_if_it_is_named_or_opened(laptop, tmp_path, sshd):
    secrets = {name: os.urandom(8).hex() for name in (".env", "conf/.key", ".named", ".shipped", ".opened")}
    (tmp_path / "conf").mkdir()
    for name, text in (secrets | {"conf/a.yaml": "a"}).items():
        (tmp_path / name).write_text(text)
    laptop.run(
        "settings = {'env_file': '.env', 'folder': Path('conf')}; os.environ['HF_TOKEN'] = 'hf_secret'"
    )
    laptop.run(f"{FAR} --ship . --ship .shipped\nn = len(settings), '.named', open('denepo.'[::-1]).read()")
    laptop.value("n")
    assert [name for name, text in secrets.items() if has_gone(sshd, text)] == [
        ".named",
        ".shipped",
        ".opened",
    ]
    laptop.shows(r"files sent to cluster: \.named, \.shipped, \.opened, conf/a\.yaml")
    laptop.shows("variables of the environment sent to cluster: .*HF_TOKEN")
    assert "hf_secret" not in laptop.text


def test_an_input_that_needs_a_file_from_elsewhere_refuses_the_submit(ex, tmp_path):
    class Table:
        def __init__(self, path):
            self.path, self.file = path, open(path)  # noqa: SIM115

        def __reduce__(self):
            return type(self), (self.path,)

    (tmp_path / "cache.arrow").write_text("rows")
    table = Table(str(tmp_path / "cache.arrow"))
    with pytest.raises(nbexec.SubmitError, match=r"opens \S+/cache.arrow, which cluster does not have"):
        ex.submit(repr, table)
    table.file.close()
    assert not nbexec.jobs()


def test_the_cache_and_rejoining_ask_both_machines(laptop, tmp_path, shared, gate):
    def run(flags="--cache", more=""):
        value = f"os.popen('cat $(echo in).txt {shared}/far').read(), os.urandom(4)"
        cell = f"{FAR} {flags}\nvalue = {value}\n{more}"
        return laptop.run(cell, cell_id="same").text

    values = []
    for near, far in ("aa", "aa", "ba", "bb"):
        (tmp_path / "in.txt").write_text(near)
        (shared / "far").write_text(far)
        (shared / "far").chmod(0o644)
        run()
        values.append(laptop.value("value"))
    assert [text for text, _ in values] == ["aa", "aa", "ba", "bb"] and values[0] == values[1]
    wait = f"__import__('pathlib').Path({str(gate.folder)!r}, os.urandom(4).hex()).touch()\n"
    wait += f"while not os.path.exists({str(gate.folder / 'open')!r}): __import__('time').sleep(0.05)"
    run("", wait)
    until(lambda: any(gate.folder.iterdir()), "the job's read")
    (tmp_path / "notes.md").write_text("unrelated")
    assert "Rejoined" in run("", wait)
    (tmp_path / "in.txt").write_text("c")
    assert "in.txt has changed" in run("", wait)
    gate.open()
    assert laptop.value("value[0]") == "cb"


def test_a_cell_that_rejoined_a_waiting_job_is_told_if_that_then_reads_an_older_file(laptop, tmp_path):
    cell = f"{FAR} --hold -n cell\nvalue = open('txt.ni'[::-1]).read()"
    (tmp_path / "in.txt").write_text("old")
    laptop.run(cell, cell_id="same")
    laptop.run("Path('in.txt').write_text('new')")
    assert "Rejoined" in laptop.run(cell, cell_id="same").text
    laptop.run("%jobs release cell")
    assert re.search(
        "rejoined job 'cell'.* used `in.txt` as that was at the first", laptop.run("value").stderr
    )


def test_a_set_uid_program_is_said_to_lack_its_rights_and_can_have_them(ex):
    program = shutil.which("su")
    assert os.stat(program).st_mode & stat.S_ISUID
    line = f"{program} --version >/dev/null; grep NoNewPrivs /proc/self/status"
    observed = ex.submit(subprocess.getoutput, line)
    assert observed.result(SOON).endswith("1")
    assert f"{program} runs without its set-uid rights" in observed.stderr
    free = ex.options(env={"NBEXEC_TRACE": "0"}).submit(subprocess.getoutput, line)
    assert free.result(SOON).endswith("0") and free.stderr == ""
