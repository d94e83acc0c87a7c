"""Fixtures for the browser tests. Runs that select other tests can import this without playwright."""

import importlib.util
import os

import pytest

from tests.notebook.conftest import PRELUDE

MISSING = [name for name in ("playwright", "jupyterlab", "notebook") if not importlib.util.find_spec(name)]
expect = jupyterlab = None
if not MISSING:
    from playwright.sync_api import expect  # noqa: F401

    from tests.notebook import lab as jupyterlab


def serve(folder, **options):
    if MISSING or not jupyterlab.find_chromium():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"the browser tests need {' and '.join(MISSING) or 'Chromium'}")
    return jupyterlab.serve(folder, **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


in_both_front_ends = pytest.mark.parametrize("shared_notebook", ["lab", "notebook"], indirect=True)


@pytest.fixture(scope="module", params=["lab"])
def shared_notebook(server, request):
    """Notebook 7 has the same widgets as JupyterLab, so it gets only the tests that depend on the page."""
    with server.notebook(f"cards-{request.param}-{os.urandom(2).hex()}", request.param) as notebook:
        notebook.run(PRELUDE + "%load_ext nbexec")
        yield notebook
        notebook.run("import nbexec\nfor job in nbexec.jobs(): job.cancel()")


@pytest.fixture
def notebook(shared_notebook, tmp_path):
    shared_notebook.clear()
    shared_notebook.run(f"{PRELUDE}os.chdir({str(tmp_path)!r})\n%load_ext nbexec")
    yield shared_notebook
    print(shared_notebook.page.locator(".jp-Notebook").inner_text())  # pytest shows it after a failure


@pytest.fixture
def no_extension(notebook, server):
    """The kernel takes this page for one that lacks the extension."""
    pages = list(server.root.parent.glob("runtime/nbexec/page-*"))
    for page in pages:
        page.unlink()
    yield
    for page in pages:
        page.touch()


def button(area, label):
    return area.get_by_role("button", name=label, exact=True)
