"""Bringing a file home never destroys one of the user's."""

import contextlib
import os
import sqlite3
import zipfile
from pathlib import Path

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON

pytestmark = pytest.mark.ssh
FAR = "%%submit --host cluster"
MB = 1 << 20
BOTH = pytest.mark.parametrize("far", [FAR, f"{FAR} --env NBEXEC_TRACE=0"], ids=["observed", "unobserved"])


def database(path, rows, *script):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(";".join([*script, "create table t(a)", *["insert into t values (1)"] * rows]))
    return connection


def count(connection):
    return connection.execute("select count(*) from t").fetchone()[0]


def rows_in(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return count(connection)


def add_row(name):
    connection = sqlite3.connect(name[::-1], isolation_level=None)
    connection.execute("insert into t values (2)")
    connection.close()


@BOTH
def test_a_job_goes_on_from_a_file_whatever_its_name_and_size(laptop, tmp_path, far):
    ours = database(tmp_path / "res.db", 100)
    (tmp_path / "state.txt").write_text("one")
    (tmp_path / "large.bin").write_bytes(bytes(17 * MB))
    (tmp_path / "big.log").write_bytes(bytes(20 * MB))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("first", os.urandom(20 * MB))
    laptop.run(f"""{far} --wait
import sqlite3, zipfile
sqlite3.connect("file:" + "bd.ser"[::-1], uri=True, isolation_level=None).execute("insert into t values (2)")
for path in (Path("txt.etats"[::-1]), Path("large.bin")):
    path.write_bytes((path.read_bytes() if path.exists() else b"") + b"two")
with zipfile.ZipFile("a.zip", "a") as archive: archive.writestr("second", "x")
!echo new >> big.log
del archive""")
    assert count(ours) == 101 and (tmp_path / "state.txt").read_text() == "onetwo"
    assert [(tmp_path / name).stat().st_size for name in ("large.bin", "big.log")] == [
        17 * MB + 3,
        20 * MB + 4,
    ]
    assert zipfile.ZipFile(tmp_path / "a.zip").namelist() == ["first", "second"]
    assert "nbexec:" not in laptop.text.replace("nbexec: sending", "")


@pytest.mark.parametrize("before", [None, "earlier"])
@pytest.mark.parametrize("change", ["move", "rewrite"])
def test_a_file_that_the_user_has_put_there_meanwhile_is_kept(ex, gate, before, change):
    out, mine = Path("out.txt"), Path("mine.txt")
    mine.write_text("my work")
    os.utime(mine, ns=(1, 1))
    if before:
        out.write_text(before)
        os.utime(out, ns=(1, 1))
    job = ex.submit(lambda: gate.block(None) or Path("txt.tuo"[::-1]).write_text("job"))
    if change == "move":
        mine.rename(out)
    else:
        out.write_text("my work")
        os.utime(out, ns=(1, 1))
    gate.open()
    with pytest.warns(UserWarning, match=f"out.txt was changed here .* is kept. .* is out.{job.id}.txt"):
        job.result(SOON)
    assert (out.read_text(), Path(f"out.{job.id}.txt").read_text()) == ("my work", "job")


@pytest.mark.parametrize("atomic", [False, True])
def test_it_writes_through_a_link_and_keeps_the_mode(ex, tmp_path, atomic):
    def write(name):
        Path("new" if atomic else name).write_text("job")
        return atomic and os.replace("new", name)

    (target := tmp_path / "elsewhere.txt").write_text("old")
    target.chmod(0o660)
    Path("out.txt").symlink_to(target)
    ex.submit(write, "out.txt").result(SOON)
    assert (
        Path("out.txt").is_symlink()
        and target.read_text() == "job"
        and target.stat().st_mode & 0o777 == 0o660
    )


def test_a_file_that_never_came_is_written_over_only_if_no_read_of_it_can_have_failed(ex):
    def write():
        return Path("txt.tuo"[::-1]).write_text("job")

    Path("out.txt").write_text("old")
    job = ex.options(env={"NBEXEC_TRACE": "0"}).submit(write)
    with pytest.warns(UserWarning, match="wrote out.txt without having yours, which is kept"):
        job.result(SOON)
    assert Path("out.txt").read_text() == "old"
    ex.submit(write).result(SOON)
    assert Path("out.txt").read_text() == "job"


def test_a_database_whose_log_is_in_use_here_is_kept(ex):
    ours = database("w.db", 3, "pragma journal_mode=wal")
    job = ex.submit(add_row, "bd.w")
    with pytest.warns(UserWarning, match=f"The job's version is w.{job.id}.db"):
        job.result(SOON)
    ours.execute("insert into t values (3)")
    ours.close()
    assert [rows_in(name) for name in ("w.db", f"w.{job.id}.db")] == [4, 4]
    ex.submit(add_row, "bd.w").result(SOON)
    assert rows_in("w.db") == 5


def test_jobs_that_update_one_file_side_by_side_lose_no_row(ex, gate):
    database("a.db", 1).close()
    group = ex.options(ship="a.db").sweep(lambda _: gate.block(None) or add_row("bd.a"), range(2))
    gate.open()
    with pytest.warns(UserWarning, match="The job's version is a"):
        group.results(SOON)
    assert [rows_in(path) for path in Path().glob("a*.db")] == [2, 2]


def test_jobs_that_each_add_a_header_side_by_side_are_told_of(ex, gate):
    def add(row):
        header = "" if os.path.exists("rows.csv") else "n\n"
        gate.block()
        with open("rows.csv", "a") as file:
            file.write(f"{header}{row}\n")

    jobs = [ex.submit(add, row) for row in (1, 2)]
    gate.await_entered(2)
    gate.open()
    with pytest.warns(UserWarning, match="a header may stand twice"):
        assert [job.result(SOON) for job in jobs] == [None, None]
    assert sorted(Path("rows.csv").read_text().split()) == ["1", "2", "n", "n"]


@BOTH
def test_items_that_take_turns_find_each_others_files(laptop, tmp_path, far):
    database(tmp_path / "a.db", 1).close()
    laptop.run(f"""{far} --each n=range(3) --limit 1 --wait
is_new = not os.path.exists("rows.csv")
with open("rows.csv", "a") as rows: rows.write("n\\n" * is_new + f"{{n}}\\n")
__import__("sqlite3").connect("a.db", isolation_level=None).execute("insert into t values (1)")
del rows""")
    assert (tmp_path / "rows.csv").read_text() == "n\n0\n1\n2\n" and rows_in(tmp_path / "a.db") == 4
    assert "nbexec:" not in laptop.text


def test_functions_that_take_turns_and_a_job_that_is_submitted_again(ex, gate):
    def grow():
        gate.block()
        Path("n").write_text(Path("n").read_text() + "x")

    Path("n").write_text("")
    jobs = [(one := ex.options(limit=1)).submit(grow), one.submit(grow), one.submit(grow)]
    gate.open()
    assert [job.result(SOON) for job in jobs] == [None] * 3 and Path("n").read_text() == "xxx"
    jobs[-1].resubmit().result(SOON)
    assert Path("n").read_text() == "xxxx"


@BOTH
@pytest.mark.parametrize("buffering", [1, -1])
def test_a_log_that_a_resident_holds_open_gets_every_line(laptop, tmp_path, far, buffering):
    there = f"{far} --on r{os.urandom(4).hex()} --wait"
    laptop.run(f"{there}\nlog = open('run.log', 'a', {buffering}); print(1, file=log)")
    laptop.run("print(2, file=open('run.log', 'a'), flush=True)")
    laptop.run(f"{there}\nseen = open('run.log').read(); print(3, file=log)")
    laptop.run("print(4, file=open('run.log', 'a'), flush=True)")
    laptop.run(f"{there}\nprint(5, file=log, flush=True); later = open('gol.nur'[::-1]).read()")
    laptop.run(f"{there}\nprint(6, file=log)")
    assert laptop.value("seen.split(), later.split()") == ([*"12"], [*"12345"])
    laptop.run("nbexec.residents()[-1].cancel()")
    assert (tmp_path / "run.log").read_text().split() == [*"123456"]


def test_a_residents_folder_follows_the_notebooks(laptop, tmp_path):
    there = f"{FAR} --on r{os.urandom(4).hex()}"
    look = "found = {p.name: p.read_text() for p in Path().glob('*.' + 'txt'[::-1])}"
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("old")
    laptop.run(f"{there} --wait\n{look}; Path('d.txt').write_text('job')")
    (tmp_path / "a.txt").write_text("new")
    for name in "bd":
        (tmp_path / f"{name}.txt").unlink()
    laptop.run(f"{there}\n{look}")
    assert laptop.value("found") == {"a.txt": "new", "c.txt": "old"}
    laptop.run("nbexec.residents()[-1].cancel()")


def test_fetch_from_a_workdir_replaces_only_its_own_earlier_copy(ex):
    there = ex.options(workdir=f"~/made/{os.urandom(4).hex()}", fetch="out.txt")
    for text in ("one", "two"):
        there.submit(Path("out.txt").write_text, text).result(SOON)
        assert Path("out.txt").read_text() == text
    Path("out.txt").write_text("mine")
    with pytest.warns(UserWarning, match="without having yours"):
        there.submit(Path("out.txt").write_text, "three").result(SOON)
    assert Path("out.txt").read_text() == "mine"


def test_a_killed_jobs_files_come_home_too(ex):
    def work():
        Path("n").write_text(Path("n").read_text() + "x")
        os.kill(os.getpid(), 9)

    Path("n").write_text("x")
    assert isinstance(ex.submit(work).exception(SOON), nbexec.JobFailed) and Path("n").read_text() == "xx"
