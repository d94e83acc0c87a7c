"""Gives a job's Python subprocesses its frozen modules, and what its container has borrowed.

Then it runs the sitecustomize that this one hides.
"""

import os
import sys


def _excuse_imports(event: str, _: object) -> None:
    """Tell the job's observer when it is an import that lists a folder. See `observing/system_calls.py`."""
    if event == "os.listdir" and "importlib" in sys._getframe(1).f_code.co_filename:
        os.access("/proc/nbexec/patterns:", os.F_OK)


def _start() -> None:
    import nbexec_frozen

    if "NBEXEC_LENT" in os.environ:
        __import__("nbexec_lent").install()

    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    archive = os.environ.get(nbexec_frozen.VARIABLE)
    if archive and os.path.exists(archive):
        with open(archive, "rb") as file:
            nbexec_frozen.Finder(file.read(), in_job=False).install()

    if os.environ.get("NBEXEC_OBSERVED"):
        sys.addaudithook(_excuse_imports)

    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _start()
