"""Gives a job's Python subprocesses its frozen modules, then runs the sitecustomize that this one hides."""

import os
import sys


def _start() -> None:
    import nbexec_frozen

    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    archive = os.environ.get(nbexec_frozen.VARIABLE)
    if archive and os.path.exists(archive):
        with open(archive, "rb") as file:
            nbexec_frozen.Finder(file.read(), in_job=False).install()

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
