"""JupyterLab and Notebook 7 on loopback, in Chromium. The browser tests and docs/screenshot.py share it."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = int(os.environ.get("NBEXEC_TEST_PATIENCE_MS", 90_000))
_EXTENSION = Path(__file__).parents[2] / "nbexec-lab/labextension"
_SETTINGS = {
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
    "@jupyter-notebook/notebook-extension:scroll-output": {"autoScrollOutputs": False},
}


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Notebook:
    """An open notebook. Cells are numbered from 0."""

    def __init__(self, page, path):
        self.page, self.path = page, path

    def command(self, name, **args):
        self.page.evaluate(
            "([name, args]) => jupyterapp.commands.execute(name, args).then(() => 0)", [name, args]
        )

    def ready(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def start(self, source):
        """Add a cell and run it, without waiting. Gives its output area."""
        index = self.page.evaluate(
            """async source => {
                const notebook = jupyterapp.shell.currentWidget.content, model = notebook.model.sharedModel;
                if (model.cells.at(-1).getSource())
                    model.addCell({cell_type: 'code', metadata: {trusted: true}});
                const index = notebook.activeCellIndex = model.cells.length - 1;
                model.cells[index].setSource(source);
                await notebook.widgets[index].ready;
                window.ended = undefined;
                const run = window.latest = jupyterapp.commands.execute('notebook:run-cell');
                run.then(() => window.ended = run);
                return index;
            }""",
            source,
        )
        return self.area(index)

    def area(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index).locator(".jp-Cell-outputArea")

    def run(self, source):
        output = self.start(source)
        self.page.wait_for_function("window.ended === window.latest")
        return output

    def rerun(self, index, source):
        self.page.evaluate(
            """([index, source]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.model.sharedModel.cells[notebook.activeCellIndex = index].setSource(source);
                return jupyterapp.commands.execute('notebook:run-cell').then(() => 0);
            }""",
            [index, source],
        )

    def clear(self):
        self.page.evaluate(
            """() => {
                const model = jupyterapp.shell.currentWidget.content.model.sharedModel;
                model.addCell({cell_type: 'code', metadata: {trusted: true}});
                model.deleteCellRange(0, model.cells.length - 1);
            }"""
        )

    def save(self):
        self.command("docmanager:save")
        return nbformat.read(self.path, as_version=4)

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f'body[data-jp-theme-name="JupyterLab {name}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def reload(self):
        self.page.reload()
        self.ready()

    def leave(self):
        """Close the page, as far as the kernel can tell. `come_back` opens it again."""
        self._url = self.page.url
        self.page.goto("about:blank")

    def come_back(self):
        self.page.goto(self._url)
        self.ready()

    def reopen_with_a_new_kernel(self):
        self.save()
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.reload()

    def answer(self, area, line):
        prompt = area.locator("input.jp-Stdin-input")
        prompt.fill(line)
        typed = prompt.element_handle()
        prompt.press("Enter")
        typed.wait_for_element_state("hidden")


class Lab:
    def __init__(self, root, browser, url, token):
        self.root, self._browser, self._url, self._token = root, browser, url, token

    def api(self, path, body=None, method=None, *, token=True):
        """Call the server, and return its status and its answer."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"token {self._token}"} if token else {}
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        with reply:
            return reply.status, json.loads(reply.read() or "null")

    def shut_down_kernels(self):
        for session in self.api("api/sessions")[1]:
            self.api(f"api/sessions/{session['id']}", method="DELETE")

    @contextlib.contextmanager
    def notebook(self, name, app="lab", width=1100, height=900, scale=1, cells=("",)):
        """Open a new notebook with these cells, or with `cells=None` the one that is there."""
        path = self.root / f"{name}.ipynb"
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        if cells is not None:
            cells = [*map(nbformat.v4.new_code_cell, cells)]
            nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
        page = self._browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
        page.set_default_timeout(PATIENCE_MS)
        page.on("dialog", lambda dialog: dialog.accept())  # about leaving a page with unsaved changes
        try:
            place = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
            page.goto(f"{self._url}{place}/{name}.ipynb?token={self._token}")
            notebook = Notebook(page, path)
            notebook.ready()
            yield notebook
        finally:
            page.close()


@contextlib.contextmanager
def serve(folder, env=None, python=sys.executable, *, server_python=None, extension=True):
    """Everything that the server and its kernels write stays in `folder`.

    With `server_python`, the extension is whatever that environment has installed.
    """
    folder = Path(folder)
    root, runtime, spec = folder / "notebooks", folder / "runtime", folder / "data/kernels/python3"
    for made in (root, runtime, spec):
        made.mkdir(parents=True)
    argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"})
    )
    for plugin, values in _SETTINGS.items():
        file = folder / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    if not server_python:  # an environment may have been made before the extension's files changed
        (folder / "data/labextensions").mkdir()
        (folder / "data/labextensions/nbexec").symlink_to(_EXTENSION)
        (folder / "config").mkdir(exist_ok=True)
        switch = {"ServerApp": {"jpserver_extensions": {"nbexec.lab": extension}}}
        (folder / "config/jupyter_server_config.json").write_text(json.dumps(switch))
    token = secrets.token_hex(16)
    places = {
        "JUPYTER_PATH": "data",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
        "XDG_CONFIG_HOME": "config",
        "NBEXEC_HOME": "store",
    }
    environment = {**os.environ, **{key: str(folder / name) for key, name in places.items()}, **(env or {})}
    environment = {key: value for key, value in environment.items() if value is not None}
    environment.pop("PYTEST_CURRENT_TEST", None)
    command = [
        *(server_python or sys.executable, "-m", "jupyterlab"),
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        # Or each page would have the server start Node, to learn whether JupyterLab needs a build.
        '--ServerApp.tornado_settings={"page_config_data": {"buildCheck": False}}',
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with open(folder / "lab.log", "w") as log:
        server = subprocess.Popen(
            command, cwd=root, env={**environment, "JUPYTER_TOKEN": token}, stdout=log, stderr=log
        )
    try:
        url = _address(server, runtime, folder / "lab.log")
        expect.set_options(timeout=PATIENCE_MS)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=find_chromium())
            yield Lab(root, browser, url, token)
            browser.close()
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()


def _address(server, runtime, log):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while server.poll() is None and time.monotonic() < deadline:
        for file in runtime.glob("jpserver-*.json"):
            with contextlib.suppress(ValueError):
                return json.loads(file.read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
