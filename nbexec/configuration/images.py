"""What the option `container` names, what runs it, and whether it is still what a job ran in."""

from __future__ import annotations

import os
import re
import shutil

from nbexec.errors import OptionError
from nbexec.system import processes

#: In a job's container, it holds the image's `identity`.
VARIABLE = "NBEXEC_CONTAINER"
_ADDRESS = re.compile(r"[a-z][a-z0-9-]*://|(docker|oci)(-archive|-daemon)?:")
_BY_CONTENT = re.compile(r"[@:]sha256[:.][0-9a-f]{64}$")


def find_program() -> str:
    if program := shutil.which("apptainer") or shutil.which("singularity"):
        return program
    raise OptionError(
        f"--container needs `apptainer` or `singularity`, and {processes.HOST} has neither on the PATH. "
        'Install one, or load it with `setup`, as in --setup "module load apptainer".'
    )


def locate(image: str) -> str:
    """Return an address as it is, and a path in full. Raise if this machine has nothing at that path."""
    if _ADDRESS.match(image := image.strip()):
        return image
    path = os.path.abspath(os.path.expanduser(image))
    if os.path.exists(path):
        return path
    advice = "Give the path of a SIF file or a folder there, or an address such as docker://python:3."
    if re.fullmatch(r"\w[\w./-]*:\w[\w.-]*", image):
        advice = f"For an image in a registry, write docker://{image}."
    raise OptionError(f"There is no image {path} on {processes.HOST}. {advice}")


def refuse_inside() -> None:
    """Refuse to submit from a job's container, whose Python and programs the new job would not find."""
    if VARIABLE in os.environ:
        raise OptionError(
            "A job that runs with --container cannot submit jobs. Nothing was submitted. Submit them from "
            "the notebook, or from a job with no container."
        )


def not_mounted(path: str) -> str:
    """Say how to make a path of this machine's appear in the container."""
    folder = os.path.dirname(path)
    return (
        f"The container does not see this machine's {folder}. To mount it, add --env APPTAINER_BIND={folder}."
    )


def identity(image: str) -> str:
    """Name an image together with its present version, as far as one look tells that."""
    try:
        info = os.stat(image)
    except OSError:
        return f"{image}\n"
    return f"{image}\n{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"


def change(then: str, began: int) -> str:
    """Say why an image may not be what it was when a job `began`, or return nothing."""
    image = then.partition("\n")[0]
    if _ADDRESS.match(image):
        if _BY_CONTENT.search(image):
            return ""
        return f"{image} may name another image by now. Pull it into a file, or add its @sha256 digest"
    if identity(image) != then or _has_changed_within(image, began):
        return f"its image {image} has changed"
    return ""


def _has_changed_within(top: str, since: int) -> bool:
    """Search a folder, and follow no link: an absolute one leads out of the image."""
    for folder, folders, names in os.walk(top):
        for name in (*folders, *names):
            try:
                if os.lstat(os.path.join(folder, name)).st_ctime_ns >= since:
                    return True
            except FileNotFoundError:
                return True
            except PermissionError:  # the job could not read it either
                pass
    return False
