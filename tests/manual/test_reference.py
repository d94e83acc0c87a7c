"""The manual's links lead somewhere, and it leaves out no flag, command or public name."""

import re
import subprocess
import sys

import pytest

import nbexec
from nbexec.configuration import options
from nbexec.notebook import flags, magics
from tests.manual.pages import PAGES, ROOT, anchors, links, nodes


def missing(words, text):
    assert words
    return [word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text)]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        file, _, heading = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not heading or heading in anchors(target)), link


def test_the_readme_links_to_every_page():
    assert set(PAGES.values()) - {ROOT / link for link in links(PAGES["README"])} == {PAGES["README"]}


def test_paths_in_the_text_exist():
    named = r"`((?:tests|nbexec|benchmarks|notebooks|docs)/[\w./-]*)`"
    paths = {path for page in PAGES.values() for path in re.findall(named, page.read_text())}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_every_flag_and_option_is_described():
    page = PAGES["options"].read_text()
    assert missing(flags.FLAGS, magics.JobMagics.submit.__doc__) == []
    assert missing([*flags.FLAGS, *options.PARSERS], page) == []


@pytest.mark.slow
def test_every_command_is_described():
    usage = subprocess.check_output([sys.executable, "-m", "nbexec", "--help"], text=True)
    commands = re.findall(r"^    ([a-z]+)  ", usage, re.MULTILINE)
    assert missing([f"`{command}" for command in commands], PAGES["command-line"].read_text()) == []
    assert missing(magics.VERBS, PAGES["widgets"].read_text()) == []


def test_every_public_name_is_described():
    code = [
        n["raw"] for page in PAGES.values() for n in nodes(page) if n["type"] in ("codespan", "block_code")
    ]
    assert missing(nbexec.__all__, " ".join(code)) == []
