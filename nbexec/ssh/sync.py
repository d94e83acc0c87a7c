"""The client's side of `sync`: it has the other machine build an environment like this one, once."""

from __future__ import annotations

import base64
import contextlib
import gzip
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import os
import re
import sys
import tarfile
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

from nbexec import boot
from nbexec.configuration.options import Options
from nbexec.errors import SubmitError, warn
from nbexec.job_context.tracking import origins
from nbexec.ssh.login import Login, RemotePython
from nbexec.ssh.openssh import LinkDown
from nbexec.store import digest, files
from nbexec.system import user_files
from nbexec.system.units import format_size

_TRUSTED_S = 3600.0  # after that it is looked up again, which also saves it from clean-up
_MOST_NAMED = 20

_lock = threading.Lock()
_packages: Packages | None = None
_key = ""
_built: dict[tuple[object, ...], tuple[str, float]] = {}
_MOST_BYTES = 256 << 20  # of one package's source
_COMPILED = (".so", ".pyd", ".dylib")
_NOT_SOURCE = {"__pycache__", "build", "dist", "target", "node_modules", "venv", "site-packages"}
_GPU_BUILD = re.compile(r"cu\d+|rocm[\d.]+|xpu")  # what follows the plus in its version
_GPU_LIBRARY = re.compile(r"(nvidia|cuda|rocm|intel|onemkl)-.*|(pytorch-)?triton(-.*)?")


def python_for(host: str, options: Options) -> str:
    global _packages, _key
    with _lock:
        if _packages is None or not _packages.is_current():
            _packages = _read_packages()
            _key = _packages.key
        remote = RemotePython.of(None, options.setup, options.env)
        settings = sorted(pair for pair in options.env.items() if pair[0].startswith(("UV_", "PIP_")))
        asked = (host, remote, _key, *settings)
        python, checked = _built.get(asked, ("", 0.0))
        if not python or time.time() - checked > _TRUSTED_S:
            login = Login(host, remote, "build_environment.py", [_key])
            answer = _build(login, _packages, options, tries_again=not python)
            if not python:
                _mention(host, _packages.skipped | answer["missing"])
            python, _ = _built[asked] = answer["python"], time.time()
        return python


def _mention(host: str, missing: dict[str, str]) -> None:
    if missing:
        lines = [f"  {name}: {why}" for name, why in sorted(missing.items())[:_MOST_NAMED]]
        lines += [f"  and {', '.join(sorted(missing)[_MOST_NAMED:])}"] if len(missing) > _MOST_NAMED else []
        lead = f"These packages cannot be had on {host} as they are here."
        warn("\n".join([f"{lead} Only a job that needs one is affected:", *lines]))


def _build(login: Login, packages: Packages, options: Options, *, tries_again: bool) -> dict[str, Any]:
    host, answer, shown = login.host, login.open(), ""
    try:
        if not answer:
            raise SubmitError(
                f"`sync` needs some Python 3.6 or later on {host}, to fetch uv with, and there is none. Load "
                "one with `setup`, as in --setup 'module load python'. Nothing was submitted."
            )
        wanted = {
            "python": boot.VERSION,
            "pins": packages.pins,
            "archives": {name: [file, len(data)] for name, (file, data) in packages.archives.items()},
            "gpu_builds": packages.gpu_builds,
            "summaries": packages.summaries,
            "needed": boot.NEEDED,
            "env": dict(options.env),
            "tries_again": tries_again,  # the packages that an earlier build had to leave out
        }
        files.write_all(login.shell.fd, json.dumps(wanted).encode() + b"\n")
        while answer and not answer.keys() & {"python", "error"}:
            for name in answer.get("needs", ()):
                files.write_all(login.shell.fd, packages.archives[name][1])
            if "step" in answer:
                text = f"building an environment on {host}: {answer['step']}"
                print(f"\rnbexec: {text.ljust(len(shown))}", end="", file=sys.stderr, flush=True)
                shown = text
            answer = login.reply() or {}
    except OSError:
        answer = {}
    finally:
        printed = login.shell.stderr_tail()
        login.shell.close()
        print(end="\n" * bool(shown), file=sys.stderr, flush=True)
    if not answer:
        raise LinkDown(
            f"The link to {host} broke off while an environment was built. Try again. {printed}".strip()
        )
    if "error" in answer:
        raise SubmitError(f"Cannot build an environment on {host}: {answer['error']} Nothing was submitted.")
    return answer


# This Python's packages


class Packages(NamedTuple):
    pins: dict[str, str]  # a requirement for each package that an index or a repository has
    archives: dict[str, tuple[str, bytes]]  # a file's name and content for each that only this machine has
    gpu_builds: dict[str, str]  # such as cu126, for each that is built for one kind of GPU
    summaries: dict[str, tuple[str, str]]  # a version and how it describes itself, for each from an index
    skipped: dict[str, str]  # with the reason
    stamps: dict[str, int]  # the times of the files and folders that all this was read from

    @property
    def key(self) -> str:
        sources = {name: digest(data) for name, (_, data) in self.archives.items()}
        wanted = [boot.VERSION, self.pins, sources, self.gpu_builds]
        return digest(json.dumps(wanted, sort_keys=True).encode())[:16]

    def is_current(self) -> bool:
        """Tell whether nothing has changed, but for imported modules, which each job is sent."""
        changed = {path for path, then in self.stamps.items() if _time_of(path) != then}
        imported = (origins.attributes(each).get("__file__") for each in list(sys.modules.values()))
        return not (changed and changed.difference(each for each in imported if type(each) is str))


def _time_of(path: str) -> int:
    try:
        info = os.stat(path)
    except OSError:
        return 0
    # An editor that saves through a new file changes the time of the folder, but not what it lists.
    names = set(os.listdir(path)) - {"__pycache__"} if os.path.isdir(path) else None
    return info.st_mtime_ns if names is None else hash(frozenset(n for n in names if n[:1] != "."))


def _read_packages() -> Packages:
    found = Packages({}, {}, {}, {}, {}, {})
    for entry in filter(origins.installed, sys.path):
        found.stamps[entry] = _time_of(entry)
    for each in sorted(importlib.metadata.distributions(), key=lambda each: not _is_installed(each)):
        name = _normal(str(each.metadata["Name"] or ""))
        if name and name not in (*found.pins, *found.archives, *found.skipped):
            try:
                _add(found, name, each)
            except (OSError, ValueError) as error:
                found.skipped[name] = str(error)
    _unpin_gpu_libraries(found)
    return found


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.lower())


def _unpin_gpu_libraries(found: Packages) -> None:
    """Leave out what a build for a GPU has brought. The build that is had there brings its own."""
    users = list(found.gpu_builds)
    for user in users:
        for requirement in importlib.metadata.requires(user) or ():
            name = _normal(re.split(r"[^\w.-]", requirement)[0])
            if _GPU_LIBRARY.fullmatch(name) and found.pins.pop(name, None):
                found.gpu_builds.pop(name, None)
                users.append(name)


def _is_installed(distribution: Any) -> bool:
    return origins.installed(os.path.abspath(distribution.locate_file("")))


def _add(found: Packages, name: str, distribution: Any) -> None:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    url, installer = urlparse(origin.get("url", "")), (distribution.read_text("INSTALLER") or "").strip()
    is_conda = installer == "conda"
    metadata = distribution.metadata
    # PyPI refuses such a package, so the name there is a stranger's. So is the name nbexec.
    is_private = any(each.startswith("Private ::") for each in metadata.get_all("Classifier", ()))
    is_local = name == "nbexec" or (url.scheme == "file" and not is_conda) or not _is_installed(distribution)
    if is_local or is_private:
        is_wheel = url.path.endswith(".whl") and name != "nbexec"  # a folder of wheels stands in for an index
        paths = _files_of(distribution, is_editable=origin.get("dir_info", {}).get("editable", False))
        if not any(path.endswith(_COMPILED) for path in paths):
            found.archives[name] = _wheel(name, distribution, paths)
            found.stamps.update(
                {p: _time_of(p) for path in paths.values() for p in (path, os.path.dirname(path))}
            )
            return
        if is_local and not is_wheel:
            found.archives[name] = _source(
                name, unquote(url.path) or str(distribution.locate_file("")), found
            )
            return
    if (vcs := origin.get("vcs_info")) and not is_conda:
        inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        found.pins[name] = f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{inside}"
    elif url.scheme.startswith("http") and (not url.path.endswith(".whl") or url.path.endswith("-any.whl")):
        found.pins[name] = f"{name} @ {origin['url']}"
    else:  # what follows the plus names a build, as in 2.3.0+cpu
        version, _, build = distribution.version.partition("+")
        found.pins[name] = f"{name}=={version}"
        if _GPU_BUILD.fullmatch(build):
            found.gpu_builds[name] = build
        # conda and the system's package manager may write a package's metadata themselves.
        if not build and installer.lower().startswith(("pip", "uv", "poetry", "pdm")):
            found.summaries[name] = version, " ".join(metadata.get_all("Summary", [""])[0].splitlines()[:1])


def _files_of(distribution: Any, *, is_editable: bool) -> dict[str, str]:
    """Return the path of each file, by the name that it has once installed."""
    recorded = [str(path) for path in distribution.files or ()]
    if _is_installed(distribution) and not is_editable:
        own = (name for name in recorded if not re.search(r"^\.\.|\.dist-info/|\.pyc$", name))
        return {name: str(distribution.locate_file(name)) for name in own}
    tops = {
        *(distribution.read_text("top_level.txt") or "").split(),
        distribution.metadata["Name"].replace("-", "_"),
    }
    for name in (name for name in recorded if name.endswith(".pth")):
        for line in Path(distribution.locate_file(name)).read_text().splitlines():
            tops.update(path.parent.name for path in Path(line).glob("*/__init__.py") if os.path.isabs(line))
    paths: dict[str, str] = {}
    for top in sorted(filter(str.isidentifier, tops)):
        with contextlib.suppress(ImportError, ValueError):
            if (spec := importlib.util.find_spec(top)) is None:
                continue
            for root in spec.submodule_search_locations or [str(spec.origin)]:
                paths |= {
                    os.path.relpath(path, os.path.dirname(root)): path for path in _under(str(root), ())
                }
    if not paths:
        raise ValueError("its modules cannot be found here")
    return paths


def _under(root: str, left_out: Any) -> Iterator[str]:
    total = 0
    for path in user_files.under(root, lambda name: name[:1] == "." or name in ("__pycache__", *left_out)):
        if os.path.basename(path)[:1] != ".":
            if (total := total + os.path.getsize(path)) > _MOST_BYTES:
                raise ValueError(f"{root} holds more than {format_size(_MOST_BYTES)}")
            yield path


def _wheel(name: str, distribution: Any, paths: dict[str, str]) -> tuple[str, bytes]:
    """Pure Python needs no build, which might need the project's history or tools."""
    stem = f"{name.replace('-', '_')}-{distribution.version}"
    metadata = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    contents = {relative: Path(path).read_bytes() for relative, path in sorted(paths.items())}
    contents[f"{stem}.dist-info/METADATA"] = metadata.encode()
    contents[f"{stem}.dist-info/entry_points.txt"] = (
        distribution.read_text("entry_points.txt") or ""
    ).encode()
    contents[f"{stem}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    hashes = {
        n: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode() for n, data in contents.items()
    }
    rows = [f'"{n}",sha256={hashes[n].rstrip("=")},{len(data)}\n' for n, data in contents.items()]
    contents[f"{stem}.dist-info/RECORD"] = "".join([*rows, f"{stem}.dist-info/RECORD,,\n"]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for relative, data in contents.items():
            info = zipfile.ZipInfo(relative)
            info.external_attr = (0o100755 if os.access(paths.get(relative, ""), os.X_OK) else 0o100644) << 16
            wheel.writestr(info, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", packed.getvalue()


def _source(name: str, root: str, found: Packages) -> tuple[str, bytes]:
    """Pack the source of a package with compiled code, which is built again there."""
    if os.path.isfile(root):
        return os.path.basename(root), Path(root).read_bytes()
    if not any(os.path.exists(f"{root}/{each}") for each in ("pyproject.toml", "setup.py")):
        raise ValueError(f"its source is no longer in {root}")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for path in _under(root, _NOT_SOURCE):
            if not path.endswith((*_COMPILED, ".o", ".ipynb")) and ".egg-info/" not in path:
                data, info = Path(path).read_bytes(), tarfile.TarInfo(f"{name}/{os.path.relpath(path, root)}")
                info.size, info.mode, info.mtime = len(data), os.stat(path).st_mode & 0o755, 10**9
                tar.addfile(info, io.BytesIO(data))
                found.stamps[path] = _time_of(path)
    return f"{name}.tar.gz", gzip.compress(packed.getvalue(), 1, mtime=0)  # the same bytes each time
