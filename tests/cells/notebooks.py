"""Runs small notebooks that must pass both as written and without their %%submit and %%everywhere lines.

In their text files, "=== name" starts a notebook and "---" the next cell. In a cell, "#! error REGEX" says
that it must fail with a matching message, and "#! shows REGEX" that such text must reach the front end.
"#! quiet REGEX" says that no such text may. No warning may appear but those that "#! warns REGEX" demands.
"#! notes REGEX" demands such text from a submitted cell, whose card may be all that shows it.
"#! or-says REGEX" lets its cell fail if, by then, a warning or a refusal has matched.
"#! fresh" marks a notebook that tests a limit of fresh jobs, which a resident does not have.
"""

import os
import random
import re
from pathlib import Path

import pytest

from nbexec.cells import measuring

_CHECK = "get_ipython().magics_manager.registry['JobMagics']._session.table.check()"
_NOTHING_IS_SMALL = """\
__import__("nbexec").Executor(on={!r}).submit(
    exec, "import nbexec.cells.measuring as m; m.SMALL = 0", {{}}
).result()"""
_SET_LIMIT = "__import__('nbexec.cells.measuring').cells.measuring.LARGE = {}"
_GATE = "import os as _os, time as _time\nwhile not _os.path.exists({path!r}): _time.sleep(0.01)\n"


def read(folder):
    """Return the cells of each notebook, by its name."""
    text = "".join(path.read_text() for path in sorted((Path(__file__).parent / folder).glob("*.txt")))
    _, *notebooks = re.split(r"^=== ", text, flags=re.M)
    return {text.split("\n", 1)[0]: text.split("\n", 1)[1].split("\n---\n") for text in notebooks}


def blocked(path):
    """Lines that keep a job running until the file exists."""
    return _GATE.format(path=str(path))


def on_residents(cells, rng=None, *, all_stay=False):
    """Put `--on` on each submitted cell. With `rng`, each is left plain, or fresh, or put on one of two.

    With `all_stay`, no value or change counts as small there.
    """
    name = f"r{os.urandom(4).hex()}"
    marked = [_NOTHING_IS_SMALL.format(name)] * all_stay
    for code in cells:
        first, _, body = code.partition("\n")
        if first.startswith("%%submit") and not re.search("--cache|--retries", first):
            # A cell whose flags or warnings matter stays a job.
            is_free = first == "%%submit" and not any("#! " in each for each in cells)
            home = rng.choice([name, name, f"{name}b", "", *["plain"] * is_free]) if rng else name
            code = body if home == "plain" else code.replace("%%submit", f"%%submit --on {home}", bool(home))
        marked.append(code)
    return marked


def run(kernel, cells, mode, rng=None):
    """In the mode "pending", no job ends before a cell waits for one. In "finished", each ends at once.

    With `rng`, some of the pending ones are let go early.
    """
    gates = []
    for number, code in enumerate(cells):
        first, _, body = code.partition("\n")
        if first.startswith(("%%submit", "%%everywhere")) and mode == "plain":
            code = body
        elif first.startswith("%%submit") and mode == "pending":
            gates.append(kernel.folder / f"gate-{number}")
            head = re.match(r"(%%.*\n)*", code).end()
            code = code[:head] + blocked(gates[-1]) + code[head:]
        if rng and gates and rng.random() < 0.2:
            gates.pop(0).touch()
        cell = kernel.start(code)
        kernel.until(lambda cell=cell: cell.idle or "Waiting for" in cell.text, 120, code)
        if not cell.idle:
            # A resident needs the kernel to pass on a write to an array that it has a separate view of.
            may_wait = "--each" in first or ("--on" in first and re.search("numpy|torch", "".join(cells)))
            assert not first.startswith("%%submit") or may_wait, f"This blocked:\n{code}"
            while gates:
                gates.pop().touch()
        kernel.finish(cell)
        errors = re.findall(r"^#! error (.*)", code, re.M)
        excuses = (
            re.search(f"nbexec: .*{each}", kernel.text)
            for each in re.findall(r"^#! or-says (.*)", code, re.M)
        )
        assert re.search(errors[0], cell.error) if errors else cell.ok or any(excuses), (
            f"{code}\n{cell.error}"
        )
        for pattern in re.findall(r"^#! shows (.*)", code, re.M):
            kernel.shows(pattern)
        for pattern in re.findall(r"^#! warns (.*)", code, re.M) if mode != "plain" else ():
            kernel.shows(f"nbexec: .*{pattern}")
        for pattern in re.findall(r"^#! notes (.*)", code, re.M) if mode != "plain" else ():
            kernel.shows(pattern)
        if first.startswith("%%submit") and mode == "finished":
            kernel.run("%jobs wait")
    kernel.run(_CHECK, silent=True)
    expected = re.findall(r"^#! (?:warns|notes|or-says) (.*)", "\n".join(cells), re.M)
    said = re.findall(r"nbexec: .*", kernel.text)
    unexpected = [text for text in said if not any(re.search(pattern, text) for pattern in expected)]
    assert not unexpected, unexpected
    for pattern in re.findall(r"^#! quiet (.*)", "\n".join(cells), re.M):
        assert not re.search(pattern, kernel.text)


def run_in_mode(kernel, cells, mode, seed):
    """Besides those of `run`, there are the modes "resident", "held" and "mixed", as in `on_residents`.

    In the mode "stored", every value counts as large, and stays in the store until a cell reads it.
    """
    if mode == "stored":
        if any('sys.modules["__main__"]' in code for code in cells):
            pytest.skip("that way to a large value raises an error")
        kernel.run(_SET_LIMIT.format(0), silent=True)
        try:
            run(kernel, cells, random.Random(seed).choice(["pending", "finished"]))
        finally:
            kernel.run(_SET_LIMIT.format(measuring.LARGE), silent=True)
    elif mode in ("resident", "held", "mixed"):
        if any("#! fresh" in code for code in cells):
            pytest.skip("it tests a limit of fresh jobs")
        rng = random.Random(f"{seed}{os.environ.get('NBEXEC_TEST_SEEDS')}") if mode == "mixed" else None
        cells = on_residents(cells, rng, all_stay=mode == "held")
        print("\n---\n".join(cells))
        run(kernel, cells, "pending", rng)
    else:
        run(kernel, cells, mode)


def waits(kernel, code):
    """Start a cell. Gives it once it has said that it waits, or None if it ran."""
    cell = kernel.start(code)
    kernel.until(lambda: cell.idle or "Waiting for" in cell.text, 60, code)
    if cell.idle:
        assert kernel.finish(cell).ok, cell.error
        return None
    return cell


def job_count(kernel):
    """Of the jobs that were submitted in the test's folder."""
    jobs = "__import__('nbexec').jobs()"
    return kernel.value(f"sum(job._folder.record.cwd == {str(kernel.folder)!r} for job in {jobs})")
