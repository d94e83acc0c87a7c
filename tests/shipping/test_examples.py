"""The notebooks, and the examples in the README and the docs, run as they are written."""

import re
from pathlib import Path

import nbformat
import pytest

import nbexec
from nbexec import backends, config
from tests.support.kernel import Kernel

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_all(kernel, name):
    cells = [cell for cell in nbformat.read(ROOT / "notebooks" / name, 4).cells if cell.cell_type == "code"]
    return "".join(kernel.run(cell.source, cell_id=cell.id).stdout for cell in cells)


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path, load=False, env={"OMP_NUM_THREADS": "1"}) as kernel:
        yield kernel


def test_quickstart(kernel):
    assert re.search(r"120 epochs, test accuracy 0\.9", run_all(kernel, "quickstart.ipynb"))


def test_sweep(kernel):
    assert re.search(
        r"best: C=10, gamma=0.001(.|\n)*rbf: 0.9\d+\nno such kernel: failed", run_all(kernel, "sweep.ipynb")
    )


def test_pipeline_survives_a_restart(kernel):
    first = run_all(kernel, "pipeline.ipynb")
    kernel.restart(kill=True)
    second = run_all(kernel, "pipeline.ipynb")
    assert re.search(r"test accuracy 0\.9\d+", first)[0] in second
    assert "train ran" in first and "train came from the cache" in second


@pytest.mark.parametrize(
    "page", ["README.md", "docs/functions.md", "docs/options.md", "docs/why-did-my-job-stop.md"]
)
def test_the_python_on_a_page_runs_top_to_bottom(kernel, page):
    sources = blocks(ROOT / page, "python")
    assert sources
    for source in sources:
        kernel.run(source)


def test_every_config_example_is_valid(store_dir):
    examples = [text for page in PAGES for text in blocks(page, "toml") if "[project" not in text]
    assert examples
    for text in examples:
        Path("nbexec.toml").write_text(text)
        for profile in [None, *config.profiles()]:
            assert config.resolve({"backend": profile}).backend


def test_links_between_pages_lead_somewhere():
    links = [
        (page, to) for page in PAGES for to in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links and [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []


def test_only_the_intended_names_are_public():
    assert " ".join(nbexec.__all__) == (
        "Executor Job JobFailed JobGroup JobLost JobState JobTimeout NbexecError Pilot SubmitError "
        "checkpoint configure get_group get_job get_pilot jobs launcher pilots progress restore submit"
    )
    assert " ".join(backends.__all__) == "Backend Capability Cause JobSpec QueueFull Status Unreachable"
    assert all(getattr(nbexec, name) for name in nbexec.__all__)
