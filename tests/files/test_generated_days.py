"""Generated notebooks are restarted, resumed and given edited files, and end as a plain run does.

NBEXEC_TEST_SEEDS=0:200 runs more of them.
"""

import os
import random

import pytest

from tests.files import generator
from tests.files.test_generated import VALUES
from tests.support.days import Days

SEEDS = range(*map(int, os.environ.get("NBEXEC_TEST_SEEDS", "0:2").split(":")))
NAMES = generator.TEXTS + generator.DATABASES
# With this first, the notebook does the same each time. It leaves alone the files that are as they should be.
FRESH = f"""\
for name in {NAMES}:
    if not os.path.exists(f"seed/{{name}}"):
        if os.path.exists(name): os.remove(name)
    elif not os.path.exists(name) or sh('cmp "$1" "$2" 2>&1', name, f"seed/{{name}}"):
        shutil.copyfile(f"seed/{{name}}", name)
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_restarts_resumes_and_edited_files(own_kernel, tmp_path, monkeypatch, seed):
    rng, kernel = random.Random(seed), own_kernel
    generated = generator.generate(rng)
    generator.fill(tmp_path / "seed")
    (tmp_path / "data").mkdir()
    # A cell cannot know of a computed name that a pending job writes, so each waits.
    cells = [generator.PRELUDE + FRESH, *("%%submit --wait\n" * is_job + code for code, is_job in generated)]
    days = Days(kernel, cells)
    days.run_all(rng.randint(2, len(cells)))
    days.restart()
    days.resume()
    for edit in (None, rng.choice(generator.TEXTS)):
        if edit:
            (tmp_path / "seed" / edit).write_text("<99>")
        days.run_all()
        values, files = kernel.value(VALUES), generator.picture(tmp_path, NAMES)
        plain = tmp_path / f"plain-{bool(edit)}"
        (plain / "data").mkdir(parents=True)
        monkeypatch.chdir(plain)
        os.symlink(tmp_path / "seed", "seed")
        exec("\n".join([cells[0], *(code for code, _ in generated)]), namespace := {})
        assert values == {name: namespace[name] for name in values} and files == generator.picture(
            plain, NAMES
        ), str(days)
