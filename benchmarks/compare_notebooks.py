"""Run notebooks plain, with %%submit on every cell, and on a seeded half; compare their variables.

    python benchmarks/compare_notebooks.py FOLDER [--most 50] [--cache DIR]

Cells are sent as a front end would send them, so jobs overlap. In all three runs, a plain
cell at the top seeds the global generators, once. What differs between plain runs, such as times, is left
out, as is what an object leaves out of its own `__getstate__`. Notebooks that download anything are
skipped. Exits with 1 if a run differs silently, or fewer than 95% of the notebooks end equal.
"""

from __future__ import annotations

import argparse
import contextlib
import gzip
import hashlib
import json
import pickle
import random
import re
import sys
import tempfile
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DOWNLOADS = re.compile(
    r"fetch_|download|urlopen|urlretrieve|urllib|requests|https?://|install|scipy\.datasets|skimage"
)
SEED = "__import__('numpy').random.seed(0); __import__('random').seed(0)\n"
SEED_TORCH = "__import__('torch').manual_seed(0);"
SECONDS = re.compile(r"\d+\.\d+ ?s\b")  # in a title; rounded, so two plain runs may agree on it
SAVE = "__import__('runpy').run_path({tool!r})['save'](get_ipython(), {path!r})"
TIDY = """\
import sys
if matplotlib := sys.modules.get("matplotlib"):
    kept = {"backend": matplotlib.get_backend(), "interactive": matplotlib.is_interactive()}
    matplotlib.rcParams.update(matplotlib.rcParamsDefault | kept)
if sklearn := sys.modules.get("sklearn"):
    sklearn.set_config(transform_output="default", enable_metadata_routing=False)
"""
Leaves = dict[str, Any]  # of one variable, by path
_DEEPEST = 12
_EXTRA_RUNS = 2


# In the kernel. This shares no code with nbexec, so that it cannot share a blind spot.


def leaves(value: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    import numpy as np

    module = type(value).__module__
    if id(value) in above or len(above) > _DEEPEST:
        return
    above = (*above, id(value))
    parts: Any
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
        yield path, value.item() if isinstance(value, np.generic) else value
        return
    if isinstance(value, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType):
        yield path, value.__name__
        return
    yield f"{path}.__class__", type(value).__qualname__
    if isinstance(value, np.ndarray) and value.dtype != object and not value.dtype.names:
        yield path, np.array(np.ma.filled(value, 0))
        return
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        tensor = value.detach().rename(None) if hasattr(value, "rename") else value.detach()
        gradient = value.grad if value.is_leaf else None
        parts = [("", np.array(tensor.tolist())), (".dtype", str(value.dtype)), (".grad", gradient)]
    elif module.startswith(("matplotlib", "mpl_toolkits")):
        parts = [
            (f".{name}()", getattr(value, name)())
            for name in ("get_title", "get_xydata", "get_axes")
            if hasattr(value, name)
        ]
        parts += [(".text", value._text)] if hasattr(value, "_text") else []
        parts += (
            [(".lines", list(value.lines))] if hasattr(value, "get_title") and hasattr(value, "lines") else []
        )
    elif isinstance(value, np.ndarray):
        parts = (
            [(f"[{n}]", value[n]) for n in value.dtype.names] if value.dtype.names else [("", value.tolist())]
        )
    elif module.startswith("pandas") and hasattr(value, "to_numpy"):
        columns = (
            [(f"[{i}:{key}]", column.to_numpy()) for i, (key, column) in enumerate(value.items())]
            if value.ndim == 2
            else []
        )
        parts = [
            *(columns or [("", value.to_numpy())]),
            (".index", list(map(str, getattr(value, "index", ())))),
        ]
    elif module.startswith("scipy.sparse") and hasattr(value, "tocoo"):
        entries = value.tocoo(copy=True)
        entries.sum_duplicates()
        parts = [(".row", entries.row), (".col", entries.col), (".data", entries.data)]
    elif isinstance(value, dict):
        parts = [(f"[{re.sub('0x[0-9a-f]+', '', repr(key))}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"[{position}]", item) for position, item in enumerate(value)]
    elif isinstance(value, set | frozenset):
        parts = [("", sorted(map(repr, value)))]
    elif isinstance(value, np.random.RandomState | np.random.Generator):
        parts = [
            (".state", value.bit_generator.state if hasattr(value, "bit_generator") else value.get_state())
        ]
    elif hasattr(value, "__dict__") and not module.startswith("pandas"):
        state = value.__getstate__() if hasattr(value, "__getstate__") else None
        parts = [(f".{name}", item) for name, item in (state if type(state) is dict else vars(value)).items()]
    else:
        parts = []
        with contextlib.suppress(Exception):
            parts = [(".state", value.__getstate__())] if module.startswith("sklearn") else []
    for step, part in parts:
        yield from leaves(part, path + step, above)


def save(shell: Any, path: str) -> None:
    names = [name for name in shell.user_ns if not name.startswith("_") and name not in shell.user_ns_hidden]
    values = {name: shell.user_ns[name] for name in names}
    values["generators"] = random.random(), sys.modules["numpy"].random.rand()
    if torch := sys.modules.get("torch"):
        values["generators"] += (torch.rand(1),)
    Path(path).write_bytes(pickle.dumps({name: dict(leaves(value, name)) for name, value in values.items()}))


# In the tool


class Run(NamedTuple):
    variables: dict[str, Leaves]
    error: str = ""
    said: str = ""  # what nbexec said of variables
    seconds: float = 0.0


def equal(first: Any, second: Any, tolerance: float) -> bool:
    import numpy as np

    one, other = np.asarray(first), np.asarray(second)
    if isinstance(first, str) and isinstance(second, str):
        return SECONDS.sub("", first) == SECONDS.sub("", second)
    if type(first) is not type(second) or one.shape != other.shape:
        return False
    if one.dtype.kind in "fc":  # a job may have another number of BLAS threads
        return one.dtype == other.dtype and bool(
            np.allclose(one, other, tolerance, tolerance / 1000, equal_nan=True)
        )
    return bool(np.array_equal(one, other))


def differences(plain: Run, other: Run, tolerance: float = 0) -> dict[str, set[str]]:
    """The paths that differ, for each variable that has some."""
    found = {}
    for name in plain.variables.keys() | other.variables.keys():
        ours, theirs = plain.variables.get(name, {}), other.variables.get(name, {})
        both = ours.keys() & theirs.keys()
        if paths := (ours.keys() ^ theirs.keys()) | {
            p for p in both if not equal(ours[p], theirs[p], tolerance)
        }:
            found[name] = paths
    return found


def unexplained(plain: Run, noisy: list[Run], run: Run) -> dict[str, set[str]]:
    found = differences(plain, run, 1e-6)
    for other in noisy:
        for name, paths in differences(plain, other).items():
            if name in found and name in run.variables:
                reshaped = plain.variables.get(name, {}).keys() != other.variables.get(name, {}).keys()
                found[name] = set() if reshaped else found[name] - paths
    return {name: paths for name, paths in found.items() if paths}


def code_cells(path: Path) -> list[str]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    sources = ("".join(cell["source"]) for cell in json.loads(data)["cells"] if cell["cell_type"] == "code")
    return [source for source in sources if source.strip()]


def downloads(cells: list[str]) -> bool:
    return any(DOWNLOADS.search(re.sub(r"(?m)^\s*#.*", "", cell)) for cell in cells)


class Runner:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self._folder, self._arguments = folder, arguments
        self._kernels: dict[bool, Any] = {}

    def _kernel(self, submitting: bool) -> Any:
        sys.path.insert(0, str(ROOT))
        from tests.support.kernel import Kernel

        folder = Path(tempfile.mkdtemp(dir=self._folder))
        if submitting in self._kernels:
            self._kernels[submitting].run(TIDY, silent=True)
            if submitting:
                self._kernels[submitting].reset(folder)
            else:
                self._kernels[submitting].run("%reset -f", silent=True)
        else:
            threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
            self._kernels[submitting] = Kernel(folder, env=threads, load=submitting)
        return self._kernels[submitting]

    def close(self, only: bool | None = None) -> None:
        for submitting in [each for each in self._kernels if only in (None, each)]:
            kernel = self._kernels.pop(submitting)
            with contextlib.suppress(Exception):
                if submitting:  # its jobs would outlive it
                    kernel.interrupt()
                    kernel.reset()
            kernel.close()

    def run(self, cells: list[str], submitted: set[int]) -> Run:
        if self._arguments.fresh:
            self.close()  # a first import may draw random numbers
        kernel, start = self._kernel(bool(submitted)), time.monotonic()
        limit = self._arguments.timeout * (20 if submitted else 1)
        seed = SEED + SEED_TORCH * any(re.search("torch|transformers", cell) for cell in cells)
        texts = [f"%%submit\n{cell}" if number in submitted else cell for number, cell in enumerate(cells)]
        try:
            for text in (seed, *texts, "%jobs wait" if submitted else ""):
                cell = kernel.run(text, check=False, timeout=max(limit - (time.monotonic() - start), 1))
                if not cell.ok:
                    return Run({}, cell.error[:3000])
            saved = kernel.folder / "variables.pickle"
            kernel.run(SAVE.format(tool=__file__, path=str(saved)), silent=True, timeout=300)
        except (TimeoutError, AssertionError) as error:
            self.close(only=bool(submitted))
            return Run({}, f"{type(error).__name__}: {error}"[:300])
        said = "\n".join(line for line in kernel.text.splitlines() if re.search("nbexec: |come back", line))
        variables = pickle.loads(saved.read_bytes())
        saved.unlink()
        return Run(variables, "", said, time.monotonic() - start)

    def plain(self, cells: list[str], number: int) -> Run:
        key = hashlib.sha256(repr(cells).encode()).hexdigest()[:16]
        path = Path(self._arguments.cache or self._folder) / f"{key}.{number}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if number == _EXTRA_RUNS:
                self.close(only=False)  # another process has another order for its sets
            run = self.run(cells, set())
            if run.error.startswith("TimeoutError: Waited"):
                return run
            path.write_bytes(pickle.dumps(tuple(run)))
        return Run(*pickle.loads(path.read_bytes()))

    def verdict(self, cells: list[str], submitted: set[int]) -> tuple[str, str]:
        plain, run, noisy = self.plain(cells, 0), self.run(cells, submitted), []
        if run.error:
            return "error", run.error
        while (found := unexplained(plain, noisy, run)) and len(noisy) < _EXTRA_RUNS:
            noisy.append(self.plain(cells, len(noisy) + 1))
            if noisy[-1].error:
                return "error", f"in another plain run: {noisy[-1].error}"
        if not found:
            return "equal", run.said
        named = (
            name for name in found if "random numbers" in run.said or re.search(rf"\b{name}\b", run.said)
        )
        silent = {name: found[name] for name in found.keys() - set(named)}
        shown = ", ".join(min(paths) for paths in (silent or found).values())
        return ("SILENTLY DIFFERENT" if silent else "different, and said so"), f"{shown}\n{run.said}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="searched for *.ipynb and *.ipynb.gz")
    parser.add_argument("--only", default="", help="a pattern for the notebooks' names")
    parser.add_argument("--most", type=int, help="stop after this many that run plain")
    parser.add_argument("--cells", type=int, default=5, help="skip notebooks with fewer code cells")
    parser.add_argument(
        "--timeout", type=float, default=60, help="skip those that take longer plain, in seconds"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the half")
    parser.add_argument("--cache", help="a folder that keeps the plain runs")
    parser.add_argument("--fresh", action="store_true", help="start a new kernel for each run")
    arguments = parser.parse_args(argv)
    verdicts: list[list[str]] = []
    paths = sorted(arguments.folder.rglob("*.ipynb*"), key=lambda path: path.name)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(Runner(Path(folder), arguments)) as runner,
    ):
        for path in (path for path in paths if path.is_file() and re.search(arguments.only, path.name)):
            cells = code_cells(path)
            if len(cells) < arguments.cells or downloads(cells) or len(verdicts) == arguments.most:
                continue
            if error := runner.plain(cells, 0).error:
                print(f"{path.name}: does not run plain ({error.splitlines()[0][:80]})", flush=True)
                continue
            every = range(len(cells))
            half = random.Random(f"{arguments.seed}{path.name}").sample(every, (len(cells) + 1) // 2)
            results = [runner.verdict(cells, set(chosen)) for chosen in (every, half)]
            verdicts.append([verdict for verdict, _ in results])
            print(f"{path.name}: all {results[0][0]}; half {results[1][0]}", flush=True)
            for details in dict.fromkeys(details for _, details in results if details):
                print("    " + details[:1500].replace("\n", "\n    "), flush=True)
    good = verdicts.count(["equal", "equal"])
    silent = sum("SILENTLY DIFFERENT" in pair for pair in verdicts)
    print(f"{good} of {len(verdicts)} notebooks end equal both ways; {silent} differ silently.")
    return int(not verdicts or silent > 0 or good < 0.95 * len(verdicts))


if __name__ == "__main__":
    sys.exit(main())
