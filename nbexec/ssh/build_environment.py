"""This builds an environment on the other machine, as `python -c SOURCE MARKER KEY`.

It must run on any Python 3.6 or later, and may import nothing of nbexec. Each build has a folder of its own,
and the first that ends makes the link `envs/KEY`. So two at once, or one that is cut short, do no harm.
"""

import sys

sys.path[:] = [entry for entry in sys.path if entry]  # no file in the home folder may pass for a module

import configparser  # noqa: E402
import hashlib  # noqa: E402
import html  # noqa: E402
import io  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import platform  # noqa: E402
import re  # noqa: E402
import shutil  # noqa: E402
import subprocess  # noqa: E402
import tempfile  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402
import urllib.parse  # noqa: E402
import urllib.request  # noqa: E402
import zipfile  # noqa: E402
from typing import Any  # noqa: E402

_NO_INDEX = (
    "no package index answers there ({}). Name a mirror with --env UV_DEFAULT_INDEX=URL, or a proxy with "
    "--env HTTPS_PROXY=URL. Or leave out --sync, and point --python at an environment that you have made "
    "there."
)


class Refusal(Exception):
    """Says what went wrong, and how to go on."""


class Report:
    """Repeats the step under way, so that the client can tell a slow build from a dead link."""

    def __init__(self, marker: str) -> None:
        self.marker, self.step, self._lock = marker, "", threading.Lock()

    def say(self, **facts: Any) -> None:
        with self._lock:
            print("\n" + self.marker + json.dumps(facts), flush=True)

    def repeat(self) -> None:
        began = time.monotonic()
        while True:
            time.sleep(1.0)
            try:
                self.say(step=f"{self.step} ({time.monotonic() - began:.0f} s)")
            except OSError:  # the client has gone, and will find the environment next time
                return


def _index() -> str:
    """uv does not read pip's settings, which is where most sites name their mirror."""
    settings = configparser.RawConfigParser(strict=False)
    settings.read(map(os.path.expanduser, ["/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf"]))
    own = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    of_pip = os.environ.get("PIP_INDEX_URL") or settings.get("global", "index-url", fallback="")
    if of_pip and not own:
        os.environ["UV_DEFAULT_INDEX"] = of_pip
    return (own or of_pip or "https://pypi.org/simple").rstrip("/")


def _get(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.read()
    except (OSError, ValueError) as error:
        raise Refusal(_NO_INDEX.format(getattr(error, "reason", error))) from None


def _uv(root: str, index: str) -> str:
    """Return the machine's own, or else take the program out of its wheel."""
    kept = f"{root}/tools/uv-{platform.machine()}"
    found = shutil.which("uv") or shutil.which(kept)
    if found:
        return found
    page = f"{index}/uv/"
    links = [
        urllib.parse.urljoin(page, html.unescape(e))
        for e in re.findall(r'href="([^"]+)"', _get(page).decode())
    ]
    kinds = ["macosx"] if sys.platform == "darwin" else ["musllinux", "manylinux_2_17"]  # the first is static
    wheel = rf"/uv-([\d.]+)-py3-none-[^/]*({'|'.join(kinds)})[\d_]*_{platform.machine()}[^/]*\.whl"
    matches = [(re.search(wheel, link), link) for link in links]
    ranked = [([*map(int, m[1].split("."))], -kinds.index(m[2]), link) for m, link in matches if m]
    if not ranked:
        raise Refusal(f"the index has no uv for {platform.machine()}. Install uv there, on the PATH.")
    url, _, expected = max(ranked)[2].partition("#sha256=")
    data = _get(url)
    if expected and hashlib.sha256(data).hexdigest() != expected:
        raise Refusal("the download of uv was damaged. Try again.")
    os.makedirs(os.path.dirname(kept), 0o700, exist_ok=True)
    archive = zipfile.ZipFile(io.BytesIO(data))
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(kept), delete=False) as file:
        file.write(archive.read(next(name for name in archive.namelist() if name.endswith("/scripts/uv"))))
    os.chmod(file.name, 0o700)
    os.replace(file.name, kept)
    return kept


class Build:
    def __init__(self, uv: str, folder: str, report: Report) -> None:
        self._uv, self._folder, self._report = uv, folder, report
        self.python = f"{folder}/bin/python"

    def _run(self, *words: str) -> str:
        """Return uv's complaint, if it has one."""
        argv = [self._uv, "--quiet", "--color=never", *words]
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd="/"
        )
        said = " ".join(re.sub(r"[^ -~]", " ", done.stdout.decode(errors="replace")).split())
        return (said or f"uv exited with {done.returncode}") if done.returncode else ""

    def create(self, version: str) -> None:
        minor, complaint = version.rpartition(".")[0], ""
        self._report.step = f"Python {version}"
        for download in (["--no-python-downloads"], []):
            for wanted in (version, minor):
                complaint = self._run(
                    "venv", "--no-project", "--allow-existing", "--python", wanted, *download, self._folder
                )
                if not complaint:
                    return
        raise Refusal(
            f"it has no Python {minor}, and uv cannot download one ({complaint[:300]}). Load one with "
            f"`setup`, as in --setup 'module load python/{minor}'."
        )

    def _install(self, requirements: Any, *flags: str) -> str:
        return self._run("pip", "install", "--python", self.python, *flags, "--", *requirements)

    def check_index(self) -> None:
        complaint = self._install(["xxhash"], "--dry-run", "--reinstall")
        if complaint:
            raise Refusal(_NO_INDEX.format(complaint[:300]))

    def _each_that_can(self, pins: Any, names: Any, flags: Any) -> Any:
        """Install as many as can be had, and return the complaints about the others."""
        complaint = self._install([pins[name] for name in names], *flags) if names else ""
        if not complaint or len(names) == 1:
            return dict.fromkeys(names, complaint[:200]) if complaint else {}
        self._report.step = "finding out which packages cannot be had"
        blamed = [name for name in names if re.search(rf"(?<![\w-]){re.escape(name)}(==| @|/)", complaint)]
        first = blamed if 0 < len(blamed) < len(names) else names[: len(names) // 2]
        others = [name for name in names if name not in first]
        return {**self._each_that_can(pins, others, flags), **self._each_that_can(pins, first, flags)}

    def install(self, pins: Any, sources: Any) -> Any:
        """Dependencies are resolved anew, since they differ between platforms, but the pins outrank them."""
        self._report.step = f"installing {len(pins) + len(sources)} packages"
        missing = self._each_that_can(sources, sorted(sources), ["--no-deps"])
        failed, overrides = dict.fromkeys(pins, ""), f"{self._folder}/pins.txt"
        left_out = set()  # type: Any
        for flags in (["--override", overrides], ["--override", overrides], ["--no-deps"]):
            with open(overrides, "w") as file:
                file.writelines(f"{pin}\n" for name, pin in pins.items() if name not in left_out)
                # These are here already, and an index may have a stranger's under the same name.
                file.writelines(f"{name}; sys_platform == 'none'\n" for name in sources)
            failed = self._each_that_can(pins, sorted(failed), flags)
            left_out = set(failed)  # one that needs any of these takes another version of it
        if failed:
            self.check_index()  # a passing fault of the network must not leave a lasting gap
        return {**missing, **failed}

    def complete(self, modules: Any) -> None:
        """Where the kernel's version of what nbexec itself needs cannot be had, another will do."""
        complaint = self._install(modules)
        if complaint:
            raise Refusal(f"what nbexec needs cannot be installed ({complaint[:500]}).")


def _build(root: str, link: str, report: Report) -> None:
    report.say(needs=True)
    wanted = json.loads(sys.stdin.buffer.readline().decode())
    os.environ.update(wanted["env"])
    folder = tempfile.mkdtemp(prefix=os.path.basename(link) + "-", dir=os.path.dirname(link))
    try:
        os.mkdir(f"{folder}/sources")
        sources = {}
        for name, (file_name, size) in wanted["archives"].items():
            data, sources[name] = sys.stdin.buffer.read(size), f"{folder}/sources/{file_name}"
            if len(data) < size:
                raise Refusal("the link was cut.")
            with open(sources[name], "wb") as file:
                file.write(data)
        report.step = "fetching uv"
        threading.Thread(target=report.repeat, daemon=True).start()
        build = Build(_uv(root, _index()), folder, report)
        build.create(wanted["python"])
        build.check_index()
        missing = build.install(wanted["pins"], sources)
        build.complete(wanted["needed"])
        with open(f"{folder}/missing.json", "w") as note:
            json.dump(missing, note)
        shutil.rmtree(f"{folder}/sources")
        if os.path.islink(link) and not os.path.exists(f"{link}/bin/python"):
            os.unlink(link)
        os.symlink(os.path.basename(folder), link)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if not isinstance(error, FileExistsError):  # else another build was quicker
            raise


def main(marker: str, key: str) -> None:
    root = os.path.realpath(os.path.expanduser(os.environ.get("NBEXEC_REMOTE_HOME") or "~/.nbexec-remote"))
    link, report = f"{root}/envs/{key}", Report(marker)
    os.umask(0o077)
    try:
        for folder in (root, f"{root}/envs"):
            os.makedirs(folder, exist_ok=True)
        if not os.path.exists(f"{link}/bin/python"):
            _build(root, link, report)
        os.utime(link)
        with open(f"{link}/missing.json") as note:
            report.say(python=f"{os.path.realpath(link)}/bin/python", missing=json.load(note))
    except Refusal as refusal:
        report.say(error=str(refusal))
    except OSError as error:
        report.say(error=f"{error}. Set NBEXEC_REMOTE_HOME there to a folder with room.")


if __name__ == "__main__":
    main(*sys.argv[1:])
