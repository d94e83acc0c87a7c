"""The README and the docs, parsed."""

import re
from dataclasses import dataclass
from pathlib import Path

import mistune

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
_parse = mistune.create_markdown(renderer="ast", plugins=["table"])


@dataclass
class Block:
    page: str
    heading: str
    language: str
    text: str
    file: str | None  # from title="..." after the language
    prints: str | None = None  # the `text` block that follows it directly
    is_in_new_kernel: bool = False  # it has `new-kernel` after the language

    @property
    def name(self):
        return f"{self.page}: {self.heading}: {self.language}"


def _walk(nodes):
    for node in nodes:
        if node["type"] != "blank_line":
            yield node
            yield from _walk(node.get("children", ()))


def nodes(path):
    return list(_walk(_parse(path.read_text())))


def _words(node):
    return "".join(part.get("raw", "") for part in _walk([node]))


def blocks(page):
    found, heading, after_code = [], "", False
    for node in nodes(PAGES[page]):
        if node["type"] == "heading":
            heading = _words(node)
        elif node["type"] == "block_code":
            language, _, rest = node.get("attrs", {}).get("info", "").partition(" ")
            if language == "text" and after_code and found[-1].language == "python" and not found[-1].file:
                assert found[-1].prints is None, f"{found[-1].name} has two outputs"
                found[-1].prints = node["raw"]
            else:
                title = re.fullmatch(r'title="(.+)"', rest)
                found.append(Block(page, heading, language, node["raw"], title and title[1]))
                found[-1].is_in_new_kernel = rest == "new-kernel"
        after_code = node["type"] == "block_code"
    return found


def links(path):
    return [node["attrs"]["url"] for node in nodes(path) if node["type"] in ("link", "image")]


def anchors(path):
    """As GitHub makes them from headings."""
    headings = (_words(node) for node in nodes(path) if node["type"] == "heading")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
