"""Makes notebooks that use files, by literal and computed names, in Python, SQLite and a shell.

Each piece of content is a token of its own, so that a lost one can be told.
"""

import re
import sqlite3
from pathlib import Path

TEXTS = ("a.txt", "b.txt", "data/c.txt", "data/d e.txt")
DATABASES = ("runs.db", "data/more.db")
TOKEN = re.compile(rb"<\d+>")

PRELUDE = """\
import glob, os, shutil, sqlite3, subprocess, time
from contextlib import closing
def computed(text): return text[::-1]
def sh(line, *words):
    return subprocess.run(["sh", "-c", line, "sh", *words], capture_output=True, text=True).stdout
"""
_ON_A_TEXT = (
    "with open({one}, 'w') as f: f.write({token})",
    "with open({one}, 'a') as f: f.write({token})",
    "{v} = open({one}).read() if os.path.exists({one}) else None",
    "{v} = os.path.exists({one}) and os.path.getsize({one})",
    "old = open({one}).read() if os.path.isfile({one}) else ''\n"
    "with open({one}, 'w') as f: f.write({token} + old)",
    "if os.path.exists({one}): os.replace({one}, {two})",
    "if os.path.exists({one}): shutil.copyfile({one}, {two})",
    "if os.path.exists({one}): os.remove({one})",
    "{v} = sorted(os.listdir('data'))",
    "{v} = sorted(glob.glob(computed('txt.*')))",
    "{v} = sh('cat \"$1\"', {one})",
    'sh(\'echo "$1" >> "$2"\', {token}, {one});',
    'sh(\'echo "$1" > "$2"\', {token}, {one});',
    'sh(\'mv "$1" "$2"\', {one}, {two});',
    "{v} = sh('ls \"$1\"', computed('atad'))",
)
_ON_A_DATABASE = (
    "with closing(sqlite3.connect({one})) as c, c: c.execute('insert into t values (?)', [{token}])\ndel c",
    "with closing(sqlite3.connect({one})) as c: {v} = c.execute('select * from t').fetchall()\ndel c",
)


def fill(folder):
    (folder / "data").mkdir(parents=True)
    for number, name in enumerate(TEXTS[1:]):
        (folder / name).write_text(f"<{number}>")
    for number, name in enumerate(DATABASES, len(TEXTS)):
        with sqlite3.connect(folder / name) as database:
            database.execute("create table t(token)")
            database.execute("insert into t values (?)", [f"<{number}>"])
        database.close()


def generate(rng):
    """Return the cells, each with whether it is to be submitted. Their values are in `v0`, `v1` and so on."""
    cells, count = [], 10
    for _ in range(rng.randint(3, 6)):
        lines = []
        for _ in range(rng.randint(1, 2)):
            steps, names = (_ON_A_DATABASE, DATABASES) if rng.random() < 0.25 else (_ON_A_TEXT, TEXTS)
            one, two = (
                rng.choice([repr(each), f"computed({each[::-1]!r})"]) for each in rng.sample(names, 2)
            )
            count += 1
            lines.append(rng.choice(steps).format(one=one, two=two, token=repr(f"<{count}>"), v=f"v{count}"))
        is_submitted = rng.random() < 0.6
        pause = [f"time.sleep({rng.choice([0, 0.1])})"] * is_submitted  # so that later cells meet it pending
        cells.append(("\n".join([*pause, *lines]), is_submitted))
    return cells


def _files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path for path in paths}


def picture(folder, only=None):
    def content(path):
        if path.suffix != ".db":
            return path.read_text()
        database = sqlite3.connect(path)
        rows = database.execute("select * from t").fetchall()
        database.close()
        return rows

    return {name: content(path) for name, path in _files(folder).items() if not only or name in only}


def tokens(folder):
    return {token for path in _files(folder).values() for token in TOKEN.findall(path.read_bytes())}
