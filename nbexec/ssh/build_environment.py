"""This builds an environment on the other machine, as `python -c SOURCE MARKER KEY`.

It must run on any Python 3.6 or later, and may import nothing of nbexec. Each build has a folder of its own,
and the first that ends makes the link in `envs/`. So two at once, or one that is cut short, do no harm.
"""

import sys

sys.path[:] = [entry for entry in sys.path if entry]  # no file in the home folder may pass for a module

import configparser  # noqa: E402
import contextlib  # noqa: E402
import glob  # noqa: E402
import hashlib  # noqa: E402
import html  # noqa: E402
import http.client  # noqa: E402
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
_PYPI = "https://pypi.org/simple"
_PUBLIC = ["pypi.org", "download.pytorch.org"]
_NO_ROOM = "No space left on device|Dis[ck] quota exceeded|Quota exceeded"


class Refusal(Exception):
    """Says what went wrong, and how to go on."""


def _without_passwords(text: str) -> str:
    return re.sub(r"://\S*@", "://***@", text)


class Report:
    """Repeats the step under way, so that the client can tell a slow build from a dead link."""

    def __init__(self, marker: str) -> None:
        self.marker, self.step, self._lock = marker, "looking for it", threading.Lock()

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


def _text_of(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _config_files(name: str) -> Any:
    """Return where a tool's settings may be, from the site's to the user's."""
    folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [f"{folder}/{name}" for folder in (*folders, os.environ.get("XDG_CONFIG_HOME") or "~/.config")]


def _settings_of_pip() -> Any:
    """Return the words of each setting that `pip install` would see."""
    *sites, own = _config_files("pip/pip.conf")
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    paths = [*sites, "/etc/pip.conf", *([] if os.path.exists(chosen) else ["~/.pip/pip.conf", own]), chosen]
    parser = configparser.RawConfigParser(strict=False)
    for path in [] if chosen == os.devnull else paths:
        try:
            parser.read_string(_text_of(path))
        except configparser.Error:  # its text quotes the line
            raise Refusal(f"pip's settings in {path} cannot be read. Mend that file.") from None
    found = [pair for part in ("global", "install") if part in parser for pair in parser.items(part)]
    found += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-"): value.split() for name, value in found}


class Indexes:
    """Says where uv looks for packages.

    uv's own settings hold. It does not read pip's, which is where most sites name their indexes, so those are
    added. It takes a name from the first index that has it, so the public ones must come last.
    """

    def __init__(self) -> None:
        own_files = [os.environ.get("UV_CONFIG_FILE", "")]
        if not own_files[0] and not os.environ.get("UV_NO_CONFIG"):
            own_files = [*_config_files("uv/uv.toml")[::-1], "/etc/uv/uv.toml"]
        self.uv_toml = re.sub(r"(?m)(^|\s)#.*", "", "\n".join(map(_text_of, own_files)))
        pip, default = _settings_of_pip(), self._own_default()
        extra = pip.get("extra-index-url", [])
        if default:
            extra = [url for url in extra if not self._publicity(url)]
        else:
            *extra, default = sorted([*extra, *(pip.get("index-url") or [_PYPI])], key=self._publicity)
            os.environ["UV_DEFAULT_INDEX"] = default
        self._add("UV_INDEX", " ", extra)
        self._add("UV_FIND_LINKS", ",", map(os.path.expanduser, pip.get("find-links", [])))
        self.urls = [default, *extra]
        is_closed = "".join(pip.get("no-index", [])).lower() in ("1", "true", "yes", "on")
        self.flags = ["--no-index"] if is_closed else []

    def _own_default(self) -> str:
        """Python 3.6 has no reader of TOML, and uv may have yet to be fetched."""
        tables = re.split(r"(?m)^\s*\[|[{}]", self.uv_toml)
        marked = "\n".join(table for table in tables if re.search(r"\bdefault\s*=\s*true", table))
        found = [os.environ.get("UV_DEFAULT_INDEX"), os.environ.get("UV_INDEX_URL")]
        found += re.findall(r"""\burl\s*=\s*["']([^"']+)""", marked)
        found += re.findall(r"""(?<!extra-)index-url\s*=\s*["']([^"']+)""", self.uv_toml)
        return re.sub(r"^[\w.-]+=", "", next(filter(None, found), ""))  # a variable may say NAME=URL

    @staticmethod
    def _publicity(url: str) -> int:
        return next((rank for rank, host in enumerate(_PUBLIC, 1) if f"//{host}/" in f"{url}/"), 0)

    @staticmethod
    def _add(variable: str, separator: str, values: Any) -> None:
        joined = separator.join(filter(None, [os.environ.get(variable), *values]))
        if joined:
            os.environ[variable] = joined

    def is_set(self, setting: str) -> bool:
        variable = "UV_" + setting.upper().replace("-", "_")
        return bool(os.environ.get(variable) or re.search(rf"(?m)^\s*{setting}\s*=", self.uv_toml))

    @property
    def key(self) -> str:
        """Other settings may give other packages under the same names. A new password does not."""
        chosen = r"UV_.*(INDEX|INDEX_URL|INDEX_STRATEGY|FIND_LINKS|TORCH_BACKEND)$"
        variables = sorted(f"{name}={value}" for name, value in os.environ.items() if re.match(chosen, name))
        text = _without_passwords(json.dumps([variables, self.uv_toml.split(), self.flags]))
        return hashlib.sha256(text.encode()).hexdigest()[:8]


def _get(url: str, index: str) -> bytes:
    """Fetch a page or a file. A password in the index's address goes in a header, and to that server only."""
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    login = re.match(r"(\w+://)([^/:]*):?([^/]*)@([^/]+)", index)
    if login:
        user, password = map(urllib.parse.unquote, login.group(2, 3))
        passwords.add_password(None, f"{login[1]}{login[4]}/", user, password, is_authenticated=True)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
    try:
        with opener.open(url, timeout=30) as response:
            return response.read()
    except (ValueError, http.client.InvalidURL):  # these quote a part of the address
        why = "its address cannot be read. In a password, write / as %2F and # as %23"  # type: Any
    except (OSError, http.client.HTTPException) as error:
        why = getattr(error, "reason", error)
    raise Refusal(_NO_INDEX.format(f"{_without_passwords(index)}: {why}"))


def _wheel_of_uv(index: str) -> bytes:
    page = re.sub(r"://[^/]*@", "://", index.rstrip("/")) + "/uv/"
    listed = re.findall(r'href="([^"]+)"', _get(page, index).decode())
    links = [urllib.parse.urljoin(page, html.unescape(each)) for each in listed]
    kinds = ["macosx"] if sys.platform == "darwin" else ["musllinux", "manylinux_2_17"]  # the first is static
    wheel = rf"/uv-([\d.]+)-py3-none-[^/]*({'|'.join(kinds)})[\d_]*_{platform.machine()}[^/]*\.whl"
    matches = [(re.search(wheel, link), link) for link in links]
    ranked = [([*map(int, m[1].split("."))], -kinds.index(m[2]), link) for m, link in matches if m]
    if not ranked:
        raise Refusal(f"the index has no uv for {platform.machine()}. Install uv there, on the PATH.")
    url, _, expected = max(ranked)[2].partition("#sha256=")
    data = _get(url, index)
    if expected and hashlib.sha256(data).hexdigest() != expected:
        raise Refusal("the download of uv was damaged. Try again.")
    return data


def _uv(root: str, indexes: Indexes) -> str:
    """Return the machine's own, or else take the program out of its wheel."""
    kept = f"{root}/tools/uv-{platform.machine()}"
    found = shutil.which("uv") or shutil.which(kept)
    if found:
        return found
    refusals = []
    for index in indexes.urls:
        try:
            archive = zipfile.ZipFile(io.BytesIO(_wheel_of_uv(index)))
            break
        except Refusal as refusal:
            refusals.append(refusal)
    else:
        raise refusals[0]
    os.makedirs(os.path.dirname(kept), 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(kept)) as partial:
        path = archive.extract(next(e for e in archive.namelist() if e.endswith("/scripts/uv")), partial)
        os.chmod(path, 0o700)
        os.replace(path, kept)
    return kept


class Build:
    """Fills one environment. `wanted` is what the client has sent, and `state` is kept with the result."""

    def __init__(self, root: str, folder: str, wanted: Any, indexes: Indexes, report: Report) -> None:
        self._root, self._folder, self._wanted = root, folder, wanted
        self._indexes, self._report = indexes, report
        self._python, self._state_file = f"{folder}/bin/python", f"{folder}/nbexec.json"
        # Each of the three gives a reason by the package's name. Only the missing ones are tried again.
        empty = {"missing": {}, "strangers": {}, "other_builds": {}, "flags": []}  # type: Any
        self.state = json.loads(_text_of(self._state_file) or "{}") or empty
        self._uv = ""

    def _run(self, *words: str, **variables: str) -> str:
        """Return uv's complaint, if it has one."""
        if not self._uv:
            step, self._report.step = self._report.step, "fetching uv"
            self._uv, self._report.step = _uv(self._root, self._indexes), step
        if not self._indexes.is_set("cache-dir"):  # a home folder is often small
            variables["UV_CACHE_DIR"] = f"{self._root}/tools/cache"
        argv, env = [self._uv, "--quiet", "--color=never", *words], {**os.environ, **variables}
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd="/", env=env
        )
        if not done.returncode:
            return ""
        said = " ".join(re.sub(r"[^ -~]", " ", done.stdout.decode(errors="replace")).split())
        said = _without_passwords(said) or f"uv exited with {done.returncode}"
        if re.search(_NO_ROOM, said):  # it is no fault of a package
            raise OSError(_short(said))
        return said

    def create(self) -> None:
        version = self._wanted["python"]
        minor, complaint = version.rpartition(".")[0], ""
        self._report.step = f"Python {version}"
        home = os.environ.get("UV_PYTHON_INSTALL_DIR") or f"{self._root}/tools/python"
        for flags, variables in ((["--no-python-downloads"], {}), ([], {"UV_PYTHON_INSTALL_DIR": home})):
            for wanted in (version, minor):
                words = ["--no-project", "--allow-existing", "--python", wanted, *flags, self._folder]
                complaint = self._run("venv", *words, **variables)
                if not complaint:
                    return
        raise Refusal(
            f"it has no Python {minor}, and uv cannot download one ({_short(complaint)}). Load one with "
            f"`setup`, as in --setup 'module load python/{minor}'."
        )

    def _install(self, requirements: Any, *flags: str) -> str:
        flags = (*self._indexes.flags, *self.state["flags"], *flags)
        return self._run("pip", "install", "--python", self._python, *flags, "--", *requirements)

    def check_index(self) -> None:
        complaint = self._install(["xxhash"], "--dry-run", "--reinstall")
        if complaint:
            raise Refusal(_NO_INDEX.format(_short(complaint)))

    def choose_gpu_build(self) -> None:
        """Ask for the kernel's build, such as cu126. It has an index of its own, which a site may block."""
        builds = self._wanted["gpu_builds"]
        if not builds or self._indexes.is_set("torch-backend"):
            return
        name = min(builds, key=len)  # the framework, rather than one of its add-ons
        flag, self._report.step = f"--torch-backend={builds[name]}", f"looking for the build {builds[name]}"
        complaint = self._install([self._wanted["pins"][name]], flag, "--dry-run", "--no-deps")
        if complaint:
            why = f"it has the index's usual build there, and not {builds[name]} ({_short(complaint)})"
            self.state["other_builds"][name] = why
        else:
            self.state["flags"].append(flag)

    def _each_that_can(self, pins: Any, names: Any, flags: Any) -> Any:
        """Install as many as can be had, and return the complaints about the others."""
        complaint = self._install([pins[name] for name in names], *flags) if names else ""
        if not complaint or len(names) == 1:
            return dict.fromkeys(names, _short(complaint)) if complaint else {}
        self._report.step = "finding out which packages cannot be had"
        blamed = [name for name in names if re.search(rf"(?<![\w-]){re.escape(name)}(==| @|/)", complaint)]
        first = blamed if 0 < len(blamed) < len(names) else names[: len(names) // 2]
        others = [name for name in names if name not in first]
        return {**self._each_that_can(pins, others, flags), **self._each_that_can(pins, first, flags)}

    def install(self, names: Any) -> None:
        """Install these of the packages, and note which are missing."""
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            sources = self._receive([name for name in names if name in self._wanted["archives"]], scratch)
            self._report.step = f"installing {len(names)} packages"
            missing = self._each_that_can(sources, sorted(sources), ["--no-deps"])
            missing.update(self._install_pins([name for name in names if name not in sources], scratch))
        self.state["missing"] = missing
        self._remove_strangers()

    def _receive(self, names: Any, folder: str) -> Any:
        """Take these packages' archives from the client, and return their paths."""
        self._report.step = "sending local packages"
        self._report.say(needs=names)
        paths = {}
        for name in names:
            file_name, size = self._wanted["archives"][name]
            data, paths[name] = sys.stdin.buffer.read(size), f"{folder}/{file_name}"
            if len(data) < size:
                raise Refusal("the link was cut.")
            with open(paths[name], "wb") as file:
                file.write(data)
        return paths

    def _install_pins(self, names: Any, scratch: str) -> Any:
        """Dependencies are resolved anew, since they differ between platforms, but the pins outrank them.

        An override loses the extras that a package asks of another, so the pins are first only constraints.
        """
        pins, strangers = self._wanted["pins"], self.state["strangers"]
        failed, left_out = dict.fromkeys(names, ""), set()  # type: Any, Any
        # An index may have a stranger's package under the name of one that came from the client.
        barred = [f"{name}; sys_platform == 'none'" for name in (*self._wanted["archives"], *strangers)]
        # uv would split the paths at their spaces.
        files = [f"{scratch}/barred.txt", f"{scratch}/pins.txt"]
        barring, pinning = ("file://" + urllib.parse.quote(path) for path in files)
        for how in ("--constraint", "--override", "--override", ""):
            kept = [pin for name, pin in pins.items() if name not in left_out and name not in strangers]
            for path, lines in ((files[0], barred), (files[1], kept)):
                with open(path, "w") as file:
                    file.writelines(f"{line}\n" for line in lines)
            flags = ["--override", barring, how, pinning] if how else ["--no-deps"]
            failed = self._each_that_can(pins, sorted(failed), flags)
            if how == "--override":
                left_out = set(failed)  # one that needs any of these takes another version of it
        return failed

    def _remove_strangers(self) -> None:
        """Nothing records which index a package came from, but a namesake describes itself otherwise."""
        for path in glob.glob(f"{glob.escape(self._folder)}/lib/*/site-packages/*.dist-info/METADATA"):
            head = dict(re.findall(r"(?m)^(Name|Version|Summary):(.*)", _text_of(path).partition("\n\n")[0]))
            name = re.sub(r"[-_.]+", "-", head.get("Name", "").strip().lower())
            version, summary = self._wanted["summaries"].get(name, (None, ""))
            found, is_pinned = head.get("Summary", ""), head.get("Version", "").strip() == version
            if is_pinned and _words(found) != _words(summary):
                self._run("pip", "uninstall", "--python", self._python, name)
                self.state["strangers"][name] = (
                    f"the index there has another package under this name ({found.strip()[:100]!r}). "
                    "Name the index that has yours, as in --env UV_INDEX=URL"
                )

    def complete(self) -> None:
        """Where the kernel's version of what nbexec itself needs cannot be had, another will do."""
        complaint = self._install(self._wanted["needed"])
        if complaint:
            raise Refusal(f"what nbexec needs cannot be installed ({_short(complaint)}).")

    def save(self) -> None:
        with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
            json.dump(self.state, file)
        os.replace(file.name, self._state_file)


def _words(text: str) -> Any:
    return re.findall("[a-z0-9]+", text.replace("UNKNOWN", "").lower())  # old tools write that for none


def _short(complaint: str) -> str:
    """uv says first what failed, and last why."""
    return complaint if len(complaint) < 500 else f"{complaint[:150]} ... {complaint[-350:]}"


def _build(root: str, link: str, wanted: Any, indexes: Indexes, report: Report) -> None:
    folder = tempfile.mkdtemp(prefix=os.path.basename(link) + "-", dir=os.path.dirname(link))
    try:
        build = Build(root, folder, wanted, indexes, report)
        build.create()
        build.check_index()
        build.choose_gpu_build()
        build.install([*wanted["pins"], *wanted["archives"]])
        build.complete()
        build.save()
        if os.path.islink(link) and not os.path.exists(f"{link}/bin/python"):
            os.unlink(link)
        os.symlink(os.path.basename(folder), link)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if not isinstance(error, FileExistsError):  # else another build was quicker
            raise


def _environment(root: str, key: str, wanted: Any, report: Report) -> Any:
    os.environ.update(wanted["env"])
    for folder in (root, f"{root}/envs"):
        os.makedirs(folder, exist_ok=True)
    indexes = Indexes()
    link = f"{root}/envs/{key}{indexes.key}"
    is_new = not os.path.exists(f"{link}/bin/python")
    if is_new:
        _build(root, link, wanted, indexes, report)
    os.utime(link)
    build = Build(root, os.path.realpath(link), wanted, indexes, report)
    if build.state["missing"] and wanted["tries_again"] and not is_new:
        with contextlib.suppress(Refusal, OSError):  # what is there still serves
            build.check_index()
            build.install(sorted(build.state["missing"]))
            build.save()
    gaps = {**build.state["other_builds"], **build.state["missing"], **build.state["strangers"]}
    return {"python": f"{os.path.realpath(link)}/bin/python", "missing": gaps}


def main(marker: str, key: str) -> None:
    root = os.path.realpath(os.path.expanduser(os.environ.get("NBEXEC_REMOTE_HOME") or "~/.nbexec-remote"))
    report = Report(marker)
    os.umask(0o077)
    report.say(ready=True)
    wanted = json.loads(sys.stdin.buffer.readline().decode())
    threading.Thread(target=report.repeat, daemon=True).start()
    try:
        report.say(**_environment(root, key, wanted, report))
    except Refusal as refusal:
        report.say(error=str(refusal))
    except OSError as error:
        report.say(error=f"{error}. Set NBEXEC_REMOTE_HOME there to a folder with room.")


if __name__ == "__main__":
    main(*sys.argv[1:])
