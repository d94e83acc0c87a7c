"""IPython's own syntax: turning it into Python, and finding the names in magics and shell lines."""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import re
import tokenize
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

WORD = re.compile(r"[^\W\d]\w*")
AT_NAME = re.compile(r"@([^\W\d]\w*)")
_CALLS = frozenset({"run_line_magic", "run_cell_magic", "system", "getoutput"})
_EXPANSION = re.compile(r"\$([^\W\d][\w.]*)|\{([^{}]*)\}")
_OPTIONS = re.compile(r"(?:\s*(?:-[nrp]\s*\d+|-[lsTDv]\s+\S+|--?[a-z][a-z-]*)(?=\s|$))*\s*")
_RUN_CODE = {"time", "prun", "capture", "debug"}
_RUN_CODE_IN_OWN_SCOPE = {"timeit", "memit"}  # what they assign stays inside
_READ_NOTHING = {"submit", "jobs", "load_ext", "reload_ext", "matplotlib", "config", "pip", "cd", "env"}
_READ_NOTHING |= {"writefile", "bash", "sh", "script", "html", "markdown", "latex", "javascript", "run"}
_SHELL = {"bash", "sh", "sx", "cat", "ls", "cp", "mv", "rm", "mkdir"}
_transformer = TransformerManager()


@functools.lru_cache(256)
def parse(source: str) -> ast.Module:
    """Return a cell's tree. It is shared, so it must not be changed."""
    return ast.parse(_transformer.transform_cell(source), "<cell>")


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
    """A magic, or a shell line, whose name is "!"."""

    name: str
    line: str
    body: str = ""
    code: Sequence[ast.stmt] = ()  # that it runs
    words: Collection[str] = ()  # that it may read as names
    binds: Sequence[str] = ()

    @property
    def command(self) -> str:
        """Return what it gives to the shell, if anything."""
        if self.name == "!":
            return self.line
        return (self.body or f"{self.name} {self.line}") if self.name in _SHELL else ""

    @property
    def has_own_scope(self) -> bool:
        return self.name in _RUN_CODE_IN_OWN_SCOPE

    @property
    def is_transformed(self) -> bool:
        """Tell whether its code passes through the shell's AST transformers."""
        return self.name in ("time", "capture")


def escape_in(call: ast.Call) -> Escape | None:
    """Return the magic or the shell line that IPython has turned into this call, if it is one."""
    match call.func:
        case ast.Attribute(ast.Call(ast.Name("get_ipython")), method) if method in _CALLS:
            strings = strings_in(call.args)
        case _:
            return None
    if method in ("system", "getoutput"):
        return Escape("!", " ".join(strings), words=expanded_names(" ".join(strings)))
    name, line, body = (*strings, "", "", "")[:3]
    if name in _RUN_CODE | _RUN_CODE_IN_OWN_SCOPE:
        rest = line[_OPTIONS.match(line).end() :]  # type: ignore[union-attr]
        binds = WORD.findall(rest)[:1] if name == "capture" else []
        with contextlib.suppress(SyntaxError):
            code = [node for text in ("" if binds else rest, body) for node in parse(text).body]
            return Escape(name, line, body, code, binds=binds)
    words = expanded_names(line) if name in _READ_NOTHING else set(WORD.findall(f"{line}\n{body}"))
    return Escape(name, line, body, (), words, re.findall(r"--(?:out|err)[ =](\w+)", line) if body else [])


def strings_in(nodes: Iterable[ast.AST]) -> list[str]:
    found = (inner for node in nodes for inner in ast.walk(node))
    return [node.value for node in found if isinstance(node, ast.Constant) and isinstance(node.value, str)]
