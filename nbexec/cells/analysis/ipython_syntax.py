"""IPython's own syntax: turning it into Python, and finding the names in magics and shell lines."""

from __future__ import annotations

import ast
import functools
import io
import re
import tokenize
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

WORD = re.compile(r"[^\W\d]\w*")
AT_NAME = re.compile(r"@([^\W\d]\w*)")
CALLS = frozenset({"run_line_magic", "run_cell_magic", "system", "getoutput"})
_EXPANSION = re.compile(r"\$([^\W\d][\w.]*)|\{([^{}]*)\}")
_OPTIONS = re.compile(r"(?:\s*(?:-[nrp]\s*\d+|-[lsTDv]\s+\S+|--?[a-z][a-z-]*)(?=\s|$))*\s*")
_RUN_CODE = {"time", "prun", "capture", "debug"}
_RUN_CODE_IN_OWN_SCOPE = {"timeit", "memit"}  # what they assign stays inside
_READ_NOTHING = {"submit", "jobs", "load_ext", "reload_ext", "matplotlib", "config", "pip", "cd", "env"}
_READ_NOTHING |= {"writefile", "bash", "sh", "script", "html", "markdown", "latex", "javascript", "run"}
_transformer = TransformerManager()


def parse(source: str, filename: str = "<cell>") -> ast.Module:
    return ast.parse(_transformer.transform_cell(source), filename)


@functools.lru_cache(64)
def essence(source: str) -> str:
    """Return a cell's code without its comments and blank lines, which change nothing that it does."""
    if "#" not in source and not re.search(r"\s\n", source.strip()):
        return source.strip()
    code = _transformer.transform_cell(source)
    lines: list[str | None] = list(io.StringIO(code))
    try:
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            row, column = token.start
            if token.type in (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE) and row <= len(lines):
                kept = (lines[row - 1] or "")[:column].rstrip()
                lines[row - 1] = kept and f"{kept}\n"
    except (tokenize.TokenError, SyntaxError):
        return source.strip()
    return "".join(filter(None, lines)).strip()


def expanded_names(text: str) -> set[str]:
    return {word for match in _EXPANSION.findall(text) for word in WORD.findall(" ".join(match))}


class Escape(NamedTuple):
    code: list[ast.stmt]  # that it runs
    own_scope: bool
    words: set[str]  # that it may read as names
    binds: list[str]
    unseen: bool = False  # it runs code from elsewhere in this namespace
    transformed: bool = False  # its code passes through the shell's AST transformers


def read(method: str, strings: list[str]) -> Escape:
    if method in ("system", "getoutput"):
        return Escape([], False, expanded_names(" ".join(strings)), [])
    name, line, body = (*strings, "", "")[:3]
    words = expanded_names(line)
    if name in _RUN_CODE | _RUN_CODE_IN_OWN_SCOPE:
        line = line[_OPTIONS.match(line).end() :]  # type: ignore[union-attr]
        binds = WORD.findall(line)[:1] if name == "capture" else []
        try:
            code = [node for text in ("" if binds else line, body) for node in parse(text).body]
            return Escape(
                code, name in _RUN_CODE_IN_OWN_SCOPE, set(), binds, False, name in ("time", "capture")
            )
        except SyntaxError:
            pass
    if name == "run" and "-i" in line.split():
        return Escape([], False, words, [], unseen=True)
    if name not in _READ_NOTHING:
        words |= set(WORD.findall(f"{line}\n{body}"))
    return Escape([], False, words, re.findall(r"--(?:out|err)[ =](\w+)", line) if body else [])
