"""What `sync` installs, and from where: a real uv behind a real sshd, with made-up packages and indexes."""

import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import nbexec
from nbexec.boot import NEEDED
from nbexec.configuration import config
from nbexec.ssh import sync
from tests.support import account
from tests.support.index import Indexes, metadata, wheel, wheel_of_uv
from tests.support.rigs import installed, require

pytestmark = pytest.mark.ssh
PYPI = "pypi.org/simple"


class Rig:
    """This process plays a kernel that has only the packages which a test gives it."""

    def __init__(self, sshd, shared, indexes, site):
        self.indexes, self.site, self.root, self.home = indexes, site, shared / "store", shared / "home"
        self.home.mkdir()
        os.chown(self.home, account.account().pw_uid, -1)
        self._sshd = sshd
        self.profile("")

    def profile(self, more):
        own = f"export HOME={self.home} NBEXEC_REMOTE_HOME='{self.root}'\n"
        self._sshd.profile(self.indexes.settings + own + more)

    def configure(self, name, text):
        (path := self.home / ".config" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        account.run("chmod", "-R", "a+rX", self.home)

    def has(self, name, version, *fields, files=(), source=None):
        (folder := self.site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(metadata(name, version, *fields))
        (folder / "INSTALLER").write_text("pip\n")
        (folder / "RECORD").write_text("".join(f"{file},,\n" for file in files))
        for file in files:
            (self.site / file).write_text("VERSION = 'the kernel has it'")
        if source:
            (folder / "direct_url.json").write_text(json.dumps({"url": source.as_uri(), "dir_info": {}}))

    def sync(self, **env):
        """Do so as a new kernel would, and return its warnings."""
        sync._built.clear()
        sync._packages = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.python = sync.python_for("cluster", config.resolve({"env": env}))
        return "\n".join(str(each.message) for each in caught if each.category is not ResourceWarning)

    def version(self, module):
        return account.run(self.python, "-Bc", f"import {module}; print({module}.VERSION)")

    def installed(self):
        site = next(Path(self.python).parents[1].glob("lib/*/site-packages"))
        found = (each.stem for each in site.glob("*.dist-info"))
        return {each for each in found if each.partition("-")[0] not in map(str.lower, NEEDED)}


@pytest.fixture(scope="module")
def uv_wheel():
    require(importlib.util.find_spec("uv") and installed("openssl"), "needs openssl, and uv from PyPI")
    return [wheel_of_uv(importlib.import_module("uv").find_uv_bin())]


@pytest.fixture
def rig(sshd, shared, store_dir, tmp_path, monkeypatch, uv_wheel):
    (site := tmp_path / "site-packages").mkdir()
    discover = importlib.metadata.Distribution.discover
    only_ours = classmethod(lambda cls, **asked: discover(**asked, path=[str(site)]))
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", only_ours)
    monkeypatch.setattr(sync, "_built", {})
    monkeypatch.setattr(sync, "_packages", None)
    with Indexes(shared) as indexes:
        for index in (PYPI, "/mirror"):
            indexes.add(index, *uv_wheel, *(wheel(name.lower(), "1.0") for name in NEEDED))
        yield Rig(sshd, shared, indexes, site)


def test_a_password_opens_its_index_and_is_never_shown(rig, capfd):
    rig.indexes.logins["/mirror"] = "me:S3CRET/@x"
    for login in ("me:S3CRET", "me:S3CRET/@x", "me:S3CRET#x"):
        with pytest.raises(nbexec.SubmitError, match="no package index answers") as refused:
            rig.sync(UV_DEFAULT_INDEX=rig.indexes.url("/mirror", login))
        assert "S3CRET" not in str(refused.value)
    rig.configure("pip/pip.conf", f"index-url = {rig.indexes.url('/mirror', 'me:S3CRET')}")
    with pytest.raises(nbexec.SubmitError, match=r"pip\.conf cannot be read") as refused:
        rig.sync()
    right = rig.indexes.url("/mirror", "me:S3CRET%2F%40x")
    rig.configure("pip/pip.conf", f"[global]\nindex-url = {right}")
    rig.has("absent", "1.0")
    said = rig.sync() + str(refused.value)
    assert "absent: " in said and rig.version("xxhash") == "1.0"
    rig.has("another", "1.0")
    with pytest.raises(nbexec.SubmitError) as refused:  # now uv is there, and the complaint is its own
        rig.sync(UV_DEFAULT_INDEX=rig.indexes.url("/mirror", "me:S3CRET/@x"))
    assert "S3CRET" not in f"{said} {refused.value} {capfd.readouterr()}"
    assert subprocess.run(["grep", "-rlF", "S3CRET", rig.root], capture_output=True).stdout == b""


SETTINGS = {
    "pip's extra index": {"pip/pip.conf": "[install]\nextra_index_url =\n  {empty}\n  {lab}"},
    "PyPI as pip's extra": {"pip/pip.conf": "[global]\nindex-url = {lab}\nextra-index-url = https://" + PYPI},
    "uv's over pip's": {
        "pip/pip.conf": "[global]\nindex-url = {mirror}",
        "uv/uv.toml": "# index-url = '{mirror}'\n[[index]]\ndefault = true\nurl = '{lab}'  # ours",
    },
    "uv's with pip's extra": {
        "pip/pip.conf": "[global]\nextra-index-url = {lab}",
        "uv/uv.toml": 'index-url = "{mirror}"',
    },
    "pip's folder of wheels": {"pip/pip.conf": "[global]\nno-index = true\nfind-links = {folder}"},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_private_name_is_never_asked_of_a_public_index(rig, uv_wheel, shared, settings):
    own = [wheel("labkit", "1.0", files={"labkit.py": "VERSION = 'ours'"})]
    own += [wheel(name.lower(), "1.0") for name in NEEDED]
    rig.indexes.add("/lab", *own, *uv_wheel)
    for index in (PYPI, "/mirror"):
        rig.indexes.add(index, wheel("labkit", "1.0"))
    for file, data in own:
        (rig.home / file).write_bytes(data)
    urls = {name: rig.indexes.url(f"/{name}") for name in ("lab", "mirror", "empty")}
    for name, text in settings.items():
        rig.configure(name, text.format(**urls, folder=rig.home))
    rig.has("labkit", "1.0")
    assert rig.sync() == "" and rig.version("labkit") == "ours"
    assert {f"{PYPI}/labkit/", "/mirror/labkit/"}.isdisjoint(rig.indexes.asked)


def test_a_package_of_an_index_that_only_the_kernel_knows_is_not_replaced_by_a_namesake(rig):
    rig.has("labkit", "1.0", "Summary: Tools of our lab")
    rig.has("marked", "1.0", "Classifier: Private :: Do Not Upload", files=["marked.py"])
    rig.indexes.add(PYPI, wheel("labkit", "1.0", "Summary: A kit for labradors"), wheel("marked", "1.0"))
    rig.indexes.add("/lab", wheel("labkit", "1.0", "Summary: Tools of our lab."))
    for _ in range(2):
        assert re.search("labkit: .*another package.*labradors.*UV_INDEX=URL", rig.sync())
        assert rig.installed() == {"marked-1.0"} and rig.version("marked") == "the kernel has it"
    assert rig.sync(UV_INDEX=rig.indexes.url("/lab")) == "" and rig.version("labkit") == "1.0"
    assert not [each for each in rig.indexes.asked if "marked" in each]


# It is its own build backend, so that the index needs no setuptools.
BACKEND = """
import os, subprocess, zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    subprocess.run([os.environ["CC"], "-shared", "-o", "fast.so", "fast.c"], check=True)
    with zipfile.ZipFile(f"{folder}/fast-0.1-py3-none-any.whl", "w") as wheel:
        wheel.write("fast.so", "libfast.so")
        wheel.write("fast.py")
        wheel.writestr("fast-0.1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: fast\\nVersion: 0.1")
        wheel.writestr("fast-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("fast-0.1.dist-info/RECORD", "")
    return "fast-0.1-py3-none-any.whl"
"""


def test_compiled_code_is_built_there_and_a_new_kernel_tries_again_what_was_missing(rig, tmp_path):
    require(installed("gcc"), "needs gcc")
    (project := tmp_path / "fast").mkdir()
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    module = "import ctypes\nVERSION = ctypes.CDLL(__file__[:-7] + 'libfast.so').answer()"
    source = {"pyproject.toml": system, "backend.py": BACKEND, "fast.py": module}
    for name, text in {**source, "fast.c": "int answer(void) { return 42; }"}.items():
        (project / name).write_text(text)
    rig.has("fast", "0.1", files=["fast.py", "libfast.so"], source=project)
    rig.has("late", "1.0")
    rig.root = rig.root.with_name("my store")
    rig.profile("")
    assert re.search("fast: .*'no-compiler'.*late: ", rig.sync(CC="no-compiler"), re.DOTALL)
    first = rig.python
    rig.indexes.add(PYPI, wheel("late", "1.0"))
    assert rig.sync(CC="gcc") == "" and rig.python == first
    assert (rig.version("fast"), rig.version("late")) == ("42", "1.0")
    rig.indexes.asked.clear()
    assert rig.sync() == "" and not rig.indexes.asked and not (rig.home / ".cache").exists()


def test_a_full_disk_fails_the_build_and_leaves_nothing(rig, shared):
    require(os.geteuid() == 0 and installed("unshare"), "only root can mount a small disk")
    rig.has("large", "1.0")
    rig.indexes.add(PYPI, wheel("large", "1.0", files={"large.py": "VERSION = 1" + " " * 3_000_000}))
    (small := shared / "small").mkdir()
    account.run("mount", "-t", "tmpfs", "-o", "size=1m,mode=777", "tmpfs", small)
    try:
        with pytest.raises(nbexec.SubmitError, match=r"No space left.*NBEXEC_REMOTE_HOME"):
            rig.sync(UV_CACHE_DIR=str(small))
    finally:
        account.run("umount", small)
    assert not os.listdir(rig.root / "envs")
    assert rig.sync() == "" and rig.version("large") == "1"


def pytorch(version, cuda):
    """The requirements are of the form that PyTorch 2.13 has."""
    return [
        (
            "torch",
            version,
            f"Requires-Dist: cuda-toolkit[cufft]=={cuda}.0",
            f"Requires-Dist: triton==3.{cuda}",
        ),
        (
            "cuda-toolkit",
            f"{cuda}.0",
            "Provides-Extra: cufft",
            f"Requires-Dist: nvidia-cufft-cu{cuda}==1.0; extra == 'cufft'",
        ),
        (f"nvidia-cufft-cu{cuda}", "1.0"),
        ("triton", f"3.{cuda}"),
    ]


@pytest.mark.parametrize("cuda", [12, 13], ids=["its index answers", "its index is blocked"])
def test_pytorch_comes_with_the_libraries_of_its_build(rig, cuda):
    usual, own = pytorch("2.13.0", 13), pytorch("2.13.0+cu126", 12)
    for each in [*own, ("nvidia-ml-py", "1.0")]:
        rig.has(*each)
    rig.indexes.add(PYPI, *(wheel(*each) for each in [*usual, *own[1:], ("nvidia-ml-py", "1.0")]))
    rig.indexes.add("download.pytorch.org/whl/cu126", *(wheel(*each) for each in own))
    if cuda == 13:
        rig.indexes.reachable.remove("download.pytorch.org")
    said = rig.sync()
    expected = [*(own if cuda == 12 else usual), ("nvidia-ml-py", "1.0")]
    assert rig.installed() == {f"{name.replace('-', '_')}-{version}" for name, version, *_ in expected}
    assert re.search("torch: .*usual build there, and not cu126", said) if cuda == 13 else said == ""


def test_an_extra_brings_what_only_that_platform_needs_and_pins_outrank_requirements(rig):
    extra = [
        "Provides-Extra: fast",
        f"Requires-Dist: loop; extra == 'fast' and sys_platform == '{sys.platform}'",
    ]
    kernel = [("app", "1.0", "Requires-Dist: server[fast]"), ("server", "1.0", *extra)]
    kernel += [("old", "1.0", "Requires-Dist: base<2"), ("base", "2.0")]
    for each in kernel:
        rig.has(*each)
    rig.indexes.add(PYPI, *(wheel(*each) for each in [*kernel, ("loop", "1.0"), ("base", "1.0")]))
    assert rig.sync() == ""
    assert rig.installed() == {"app-1.0", "server-1.0", "loop-1.0", "old-1.0", "base-2.0"}
