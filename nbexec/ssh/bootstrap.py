"""This runs first on the other machine, as `python -c SOURCE MARKER CODE_NAME MODULE...`.

It says what it finds, takes a copy of nbexec's source if there is none yet, and becomes the agent.
It must run on any Python 3.6 or later, and may import nothing of nbexec.
"""

import sys

sys.path[:] = [entry for entry in sys.path if entry]  # no file in the home folder may pass for a module

import importlib.util  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402


def _store_problem(root: str) -> str:
    try:
        for folder in (root, root + "/code"):
            os.makedirs(folder, 0o700, exist_ok=True)
            info = os.stat(folder)
            trusted = os.environ.get("NBEXEC_TRUST_STORE", "").lower() in ("1", "true", "yes")
            if (info.st_uid != os.geteuid() or info.st_mode & 0o022) and not trusted:
                return f"other users can write to {folder}, and so could run code as you"
    except OSError as error:
        return str(error)
    return ""


def _unpack(data: bytes, code: str) -> None:
    import io
    import shutil
    import tarfile
    import tempfile

    partial = tempfile.mkdtemp(dir=os.path.dirname(code))
    umask = os.umask(0o077)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(partial)
    for folder in [folder for folder, _, _ in os.walk(partial)]:
        os.mkdir(folder + "/__pycache__")  # Python would make it under the login's umask
    os.umask(umask)
    try:
        os.rename(partial, code)
    except OSError:  # another login was quicker
        shutil.rmtree(partial)


def main(marker: str, code_name: str, *modules: str) -> None:
    root = os.path.realpath(os.path.expanduser(os.environ.get("NBEXEC_REMOTE_HOME") or "~/.nbexec-remote"))
    problem = _store_problem(root)
    # `store/code_copies.py` finds it under this name.
    code = "" if problem else f"{root}/code/{code_name}-{os.stat(root + '/code').st_ino}"
    facts = {
        "python": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "missing": [name for name in modules if importlib.util.find_spec(name) is None],
        "root": root,
        "store_problem": problem,
        "has_code": os.path.exists(code + "/nbexec/boot.py"),
    }
    print("\n" + marker + json.dumps(facts), flush=True)
    size = sys.stdin.buffer.readline()
    if not size:
        return
    if int(size):
        _unpack(sys.stdin.buffer.read(int(size)), code)
    os.utime(code)
    agent = [code + "/nbexec/boot.py", "nbexec.ssh.remote_agent", root, marker]
    os.execv(sys.executable, [sys.executable, *agent])


if __name__ == "__main__":
    main(*sys.argv[1:])
