"""The client's side of `sync`: it has the other machine build an environment like this one, once."""

from __future__ import annotations

import json
import sys
import threading
import time
from typing import Any

from nbexec import boot
from nbexec.configuration.options import Options
from nbexec.errors import SubmitError, warn
from nbexec.ssh import kernel_packages
from nbexec.ssh.kernel_packages import Packages
from nbexec.ssh.login import NEEDED, Login, RemotePython
from nbexec.ssh.openssh import LinkDown
from nbexec.store import files

_TRUSTED_S = 3600.0  # after that it is looked up again, which also saves it from clean-up
_MOST_NAMED = 20

_lock = threading.Lock()
_packages: Packages | None = None
_key = ""
_built: dict[tuple[str, RemotePython, str], tuple[str, float]] = {}


def python_for(host: str, options: Options) -> str:
    global _packages, _key
    with _lock:
        if _packages is None or not _packages.is_current():
            _packages = kernel_packages.read()
            _key = _packages.key
        remote = RemotePython.of(None, options.setup, options.env)
        python, checked = _built.get((host, remote, _key), ("", 0.0))
        if not python or time.time() - checked > _TRUSTED_S:
            answer = _build(Login(host, remote, "build_environment.py", [_key]), _packages, options)
            if not python:
                _mention(host, _packages.skipped | answer["missing"])
            python, _ = _built[host, remote, _key] = answer["python"], time.time()
        return python


def _mention(host: str, missing: dict[str, str]) -> None:
    if missing:
        lines = [f"  {name}: {why}" for name, why in sorted(missing.items())[:_MOST_NAMED]]
        lines += [f"  and {', '.join(sorted(missing)[_MOST_NAMED:])}"] if len(missing) > _MOST_NAMED else []
        lead = f"These packages cannot be had on {host} as they are here."
        warn("\n".join([f"{lead} Only a job that needs one is affected:", *lines]))


def _build(login: Login, packages: Packages, options: Options) -> dict[str, Any]:
    host, answer, shown = login.host, login.open(), ""
    try:
        if not answer:
            raise SubmitError(
                f"`sync` needs some Python 3.6 or later on {host}, to fetch uv with, and there is none. Load "
                "one with `setup`, as in --setup 'module load python'. Nothing was submitted."
            )
        if "needs" in answer:
            archives = {name: [file, len(data)] for name, (file, data) in packages.archives.items()}
            wanted = {"python": boot.VERSION, "pins": packages.pins, "archives": archives, "needed": NEEDED}
            files.write_all(login.shell.fd, json.dumps(wanted | {"env": dict(options.env)}).encode() + b"\n")
            for _, data in packages.archives.values():
                files.write_all(login.shell.fd, data)
        while answer and not answer.keys() & {"python", "error"}:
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
