"""Users' libraries read and write files in their own ways: here, with the cache, and behind `host`."""

import os
import re
from pathlib import Path

import pytest

from nbexec.testing.gate import until
from tests.cells import notebooks
from tests.libraries.test_notebooks import need_libraries
from tests.support import account
from tests.support.kernel import Kernel
from tests.support.rigs import public_folder
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401

pytestmark = pytest.mark.libraries
NOTEBOOKS = notebooks.read("../libraries/file_notebooks")
THERE = ("duckdb", "h5py", "mlflow", "optuna", "pandas", "polars", "pyarrow", "sqlalchemy")


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path, env={"XDG_CONFIG_HOME": str(tmp_path)}) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def far_python(sshd_rig):  # noqa: F811
    need_libraries([f"import {', '.join(THERE)}"])
    with public_folder() as folder:
        yield account.make_python(folder, *THERE)


@pytest.fixture
def far(sshd, far_python):  # noqa: F811
    return f"%%submit --host cluster --python {far_python}"


@pytest.mark.parametrize("mode", ["as written", *os.environ.get("NBEXEC_TEST_MODES", "").split()])
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook(kernel, name, mode):
    need_libraries(NOTEBOOKS[name])
    notebooks.run_in_mode(kernel, NOTEBOOKS[name], mode, name)


def test_the_cache_on_what_compiled_libraries_read_and_write(kernel):
    need_libraries(["import h5py, joblib, matplotlib, polars, pyarrow, torch"])
    kernel.run(
        "import h5py, joblib, nbexec, os, torch, matplotlib.pyplot as plt, pandas as pd, polars as pl\n"
        "def fill(n):\n"
        "    pl.DataFrame({'a': [n]}).write_parquet('in/lazy.parquet')\n"
        "    pd.DataFrame({'a': [n]}).to_parquet('in/arrow.parquet')\n"
        "    with h5py.File('in/a.h5', 'w') as file: file['a'] = n\n"
        "os.mkdir('in'); fill(1); lazy = pl.scan_parquet('in/lazy.parquet')"
    )
    cells = [
        "value = lazy.collect().item()",
        "value = int(pd.read_parquet('in/arrow.parquet').a[0])",
        "value = int(h5py.File('in/a.h5')['a'][()])",
        "value = sum(joblib.Parallel(2)(joblib.delayed(lambda p: int(pd.read_parquet(p).a[0]))(p) "
        "for p in ['in/arrow.parquet']))",
        "value = 1; os.makedirs('out/a', exist_ok=True); torch.save(torch.ones(2), 'out/a/m.pt')\n"
        "pd.DataFrame({'a': [1]}).to_parquet('out/t.parquet'); joblib.dump(1, 'out/m.pkl')\n"
        "plt.savefig('out/p.png')\n"
        "pl.DataFrame({'a': [1]}).write_parquet('out/l.parquet')",
    ]

    def run():
        found = []
        for cell in cells:
            kernel.run(f"%%submit --cache -n cell\n{cell}")
            found.append(kernel.value("value, nbexec.get_job('cell').as_dict()['cache_miss']"))
        return found

    assert [value for value, _ in run()] == [1] * 5
    (kernel.folder / "notes.md").write_text("unrelated")
    assert run() == [(1, None)] * 5
    kernel.run("fill(2); lazy = pl.scan_parquet('in/lazy.parquet')")
    assert [value for value, _ in run()] == [2, 2, 2, 2, 1]


@pytest.mark.parametrize(
    "read", ["duckdb.sql(f\"select sum(a) from '{name}'\").fetchall()[0][0]", "pl.read_csv(name)['a'].sum()"]
)
def test_a_cell_is_not_rejoined_once_a_librarys_pattern_matches_a_new_file(kernel, gate, read):
    need_libraries(["import duckdb, polars"])
    kernel.run("import duckdb, os, pathlib, polars as pl; os.mkdir('in'); name = 'in/*.csv'")
    (kernel.folder / "in/a.csv").write_text("a\n1\n")
    cell = f"%%submit\nvalue = {read}\nos.mkdir(os.getcwd() + '-read' + str(value))\n"
    cell += notebooks.blocked(gate.folder / "open")
    kernel.run(cell, cell_id="same")
    until(Path(f"{kernel.folder}-read1").exists, "the job's read")
    (kernel.folder / "in/notes.md").write_text("unrelated")
    assert "Rejoined" in kernel.run(cell, cell_id="same").text
    (kernel.folder / "in/b.csv").write_text("a\n2\n")
    assert "in has other files now" in kernel.run(cell, cell_id="same").text
    gate.open()
    assert kernel.value("value") == 3


@pytest.mark.ssh
def test_a_database_that_a_url_names_keeps_its_rows_behind_host(far, kernel):
    kernel.run(
        "from sqlalchemy import create_engine, text\nours = create_engine('sqlite:///res.db')\n"
        "with ours.begin() as c:\n    c.execute(text('create table t(v)'))\n"
        "    for _ in range(100): c.execute(text('insert into t values (1)'))"
    )
    kernel.run(
        f"{far} --wait\nwith create_engine('sqlite:///res.db').begin() as w: "
        "w.execute(text('insert into t values (2)'))\ndel w"
    )
    assert kernel.value("ours.connect().execute(text('select count(*) from t')).scalar()") == 101


def test_a_notebooks_own_mapped_classes_work_in_jobs_and_here(kernel):
    (kernel.folder / "tables.py").write_text(
        "from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column\n"
        "class Base(DeclarativeBase): pass\n"
        "class Run(Base):\n    __tablename__ = 'runs'\n"
        "    id: Mapped[int] = mapped_column(primary_key=True)\n"
    )
    add = (
        "with Session(create_engine('sqlite:///runs.db')) as s:\n"
        "    s.add(tables.Run()); s.commit(); count = s.query(tables.Run).count()\ndel s"
    )
    kernel.run("import tables; from sqlalchemy import create_engine; from sqlalchemy.orm import Session")
    kernel.run("tables.Base.metadata.create_all(create_engine('sqlite:///runs.db'))")
    for number, magic in enumerate(["", "%%submit\n", "%%submit\n", ""], 1):
        kernel.run(magic + add)
        assert kernel.value("count") == number


@pytest.mark.ssh
def test_optuna_keeps_its_earlier_trials_behind_host(far, kernel):
    search = (
        "optuna.create_study(study_name='s', storage='sqlite:///study.db', load_if_exists=True)"
        ".optimize(lambda trial: trial.suggest_float('x', 0, 1), n_trials=3)"
    )
    kernel.run(f"import optuna\n{search}")
    for _ in range(2):
        kernel.run(f"{far} --wait\n{search}")
    assert kernel.value("len(optuna.load_study(study_name='s', storage='sqlite:///study.db').trials)") == 9
    assert not re.findall("nbexec: .*", kernel.text)


@pytest.mark.ssh
def test_mlflow_keeps_its_earlier_runs_behind_host(far, kernel):
    log = "with mlflow.start_run(): mlflow.log_metric('loss', {})"
    kernel.run(f"import mlflow\nmlflow.set_tracking_uri('sqlite:///mlflow.db')\n{log.format(1)}")
    for loss in (2, 3):
        kernel.run(f"{far} --wait\n{log.format(loss)}")
    assert kernel.value("sorted(mlflow.search_runs()['metrics.loss'])") == [1, 2, 3]


@pytest.mark.ssh
def test_compiled_code_gets_files_by_computed_names_behind_host(far, kernel):
    kernel.run(
        "import duckdb, h5py, numpy as np, os, polars as pl\nos.mkdir('parts'); np.savez('a.npz', a=10)\n"
        "for n in (1, 2): pl.DataFrame({'a': [n]}).write_parquet(f'parts/{n}.parquet')\n"
        "with h5py.File('parts/a.h5', 'w') as file: file['a'] = 20\n"
        "file, archive = h5py.File('parts/a.h5'), np.load('a.npz')"
    )
    kernel.run(
        f"{far}\npattern = 'teuqrap.*/strap'[::-1]\n"
        "sums = duckdb.sql(f\"select sum(a) from '{pattern}'\").fetchall()[0][0], "
        "pl.read_parquet(pattern)['a'].sum()\n"
        "sums += int(archive['a']), int(file['a'][()])"
    )
    assert kernel.value("sums") == (3, 3, 10, 20)


@pytest.mark.ssh
def test_a_dataset_that_maps_its_cache_refuses_the_submit_behind_host(far, kernel, tmp_path_factory):
    need_libraries(["import datasets"])
    kernel.run(
        "import datasets, nbexec\nopen('rows.csv', 'w').write('a\\n1\\n2\\n')\n"
        f"rows = datasets.Dataset.from_csv('rows.csv', cache_dir={str(tmp_path_factory.mktemp('cache'))!r})"
    )
    error = kernel.run(f"{far}\nn = len(rows)", check=False).error
    assert re.search(r"opens \S+\.arrow, which cluster does not have", error) and not kernel.value(
        "nbexec.jobs()"
    )
