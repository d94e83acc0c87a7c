"""A real Apptainer, and an image for it that is made with no registry."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import account
from tests.support.rigs import public_folder, require

MINOR = "{}.{}".format(*sys.version_info)
_TOOLS = ("sh", "cat", "sleep")
_LEFT_OUT = ("site-packages", "test", "idlelib", "ensurepip", "lib2to3", "config-*", "*.opt-?.pyc")
_FOR_WHEELS = (
    "libpthread.so.0",
    "libdl.so.2",
    "librt.so.1",
    "libutil.so.1",
    "libgcc_s.so.1",
    "libstdc++.so.6",
)


def _copy(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def _add_libraries(root, programs):
    """Copy what they link to: the system's libraries to their own paths, and a Python's to beside it."""
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", listed)):
        is_the_systems = library.startswith(("/lib", "/usr/lib"))
        _copy(library, root / library[1:] if is_the_systems else root / "opt/py/lib" / Path(library).name)


def make_image(root, *, python=True):
    """A root folder with a few tools, and with this Python's standard library, but no package, in /opt/py."""
    for folder in ("tmp", "var/tmp", "proc", "sys", "dev", "etc", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / ".singularity.d/env/90-environment.sh").write_text(
        "export PATH=/opt/py/bin:/bin LD_LIBRARY_PATH=/opt/py/lib FLAVOUR=image\n"
    )
    programs = [shutil.which(tool, path=account.SYSTEM_PATH) for tool in _TOOLS]
    for program in programs:
        _copy(program, root / "bin" / Path(program).name)
    if python:
        library = root / f"opt/py/lib/python{MINOR}"
        shutil.copytree(Path(os.__file__).parent, library, ignore=shutil.ignore_patterns(*_LEFT_OUT))
        (library / "site-packages").mkdir()
        _copy(Path(sys.executable).resolve(), root / "opt/py/bin/python3")
        programs += [Path(sys.executable).resolve(), *Path(os.__file__).parent.glob("lib-dynload/*.so")]
    _add_libraries(root, programs)
    system = next(root.rglob("libc.so.6")).parent
    for name in _FOR_WHEELS:
        _copy(Path("/", system.relative_to(root), name), system / name)
    account.run("chmod", "-R", "a+rX", root)
    return root


def site_packages(image):
    return image / f"opt/py/lib/python{MINOR}/site-packages"


@pytest.fixture(scope="session")
def apptainer():
    """A folder for the PATH, with Apptainer and a stand-in for a file of the driver that --nv mounts."""
    program = os.environ.get("NBEXEC_TEST_APPTAINER") or shutil.which("apptainer")
    require(program, "needs Apptainer: put it on the PATH, or set NBEXEC_TEST_APPTAINER to its path")
    require(os.geteuid() == 0, "only root can run jobs as the test user")
    with public_folder() as folder:
        (folder / "apptainer").symlink_to(program)
        (folder / "nvidia-debugdump").touch()
        (folder / "nvidia-debugdump").chmod(0o755)
        yield folder


@pytest.fixture(scope="session")
def image(apptainer):
    """It has Python and NumPy, and neither nbexec nor anything that nbexec needs."""
    import numpy

    with public_folder() as folder:
        root = make_image(folder / "image")
        for part in Path(numpy.__file__).parents[1].glob("numpy*"):
            account.public_copy(part, site_packages(root) / part.name, "tests")
        yield root
