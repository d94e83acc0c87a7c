"""Splits and checks the line after `%%submit`, and expands `$name` and `{expr}` in it."""

from __future__ import annotations

import ast
import contextlib
import keyword
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.cells.analysis import ipython_syntax
from nbexec.cells.kernel.claims import Limits
from nbexec.configuration import config, options
from nbexec.configuration.config import BUILT_IN_BACKENDS
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, suggest

_SINGLE = ("name", "backend", "cpus", "mem", "gpus", "time", "queue", "account", "python", "workdir", "host")
_SINGLE += ("retries", "limit", "on", "idle", "ranks", "nodes", "mpi", "container")  # type: ignore[assignment]
_REPEATED = ("env", "setup", "native", "ship", "fetch", "after", "notify", "each")
_NAME_LISTS = ("in", "out", "readonly", "gather")
_OPTION_SWITCHES = ("hold", "cache", "refresh", "sync", "keep-going")
SWITCHES = (*_OPTION_SWITCHES, "wait", "no-wait", "dry-run")
_VERBATIM = ("setup", "each")
FLAGS = {f"--{name}": name for name in (*_SINGLE, *_REPEATED, *_NAME_LISTS, *SWITCHES)}
FLAGS |= {"--partition": "queue", "-n": "name", "-b": "backend", "-i": "in", "-o": "out"}
_OTHER_TOOLS = {
    "--mem": ["--memory"],
    "--cpus": ["--cores", "--cpus-per-task", "-c"],
    "--time": ["--timeout", "--walltime", "-t"],
    "--queue": ["-p", "-q"],
    "--account": ["-A"],
    "--name": ["--job-name", "-J"],
    "--gpus": ["--gres", "-G"],
    "--each": ["--array"],
    "--keep-going": ["-k", "--ignore-errors", "--continue-on-error", "--allow-errors"],
    "--container": ["--image", "--container-image", "--sif"],
    "--ranks": ["--ntasks", "--ntasks-per-node", "--nproc-per-node", "--nproc_per_node", "--np", "-np"],
    "--nodes": ["-N", "--nnodes"],
    "--after": ["--dependency"],
    "--notify": ["--mail-user", "--mail-type", "--email"],
}
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_STRING = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_PASTED = re.compile(
    rf"{_STRING.pattern}|[\u201c\u201e](?P<double>[^\u201c\u201d]*)[\u201c\u201d]"
    r"|\u2018(?P<single>[^\u2018\u2019]*)\u2019|(?<!\S)-?[\u2010-\u2015\u2212]{1,2}-?(?P<flag>[a-z][a-z-]*)"
)
_DOLLAR = re.compile(r"\$(?:\{([^\W\d]\w*)\}|([^\W\d]\w*))")


class Word(NamedTuple):
    text: str
    lenient: bool = False  # it was in single quotes: what cannot be expanded stays as typed
    typed: str = ""  # with its quotes


def _end_of_bracket(line: str, start: int) -> int | None:
    expected, at = [], start
    while at < len(line):
        if string := _STRING.match(line, at):
            at = string.end()
            continue
        if line[at] in _CLOSING:
            expected.append(_CLOSING[line[at]])
        elif line[at] == expected[-1]:
            expected.pop()
            if not expected:
                return at + 1
        at += 1
    return None


def _straightened(match: re.Match[str]) -> str:
    """Turn back the quotes and dashes that a word processor has changed, except inside plain quotes."""
    if match["flag"]:
        return next((each for each in (f"--{match['flag']}", f"-{match['flag']}") if each in FLAGS), match[0])
    if match["double"] is not None:
        return f'"{match["double"]}"'
    return match[0] if match["single"] is None else f"'{match['single']}'"


def split(line: str) -> list[Word]:
    """Split as a shell would, except that what is in brackets is Python, and stays as it is."""
    words: list[Word] = []
    text, lenient, at, start = None, False, 0, 0
    line = _PASTED.sub(_straightened, line)
    while at < len(line):
        char, stop = line[at], at + 1
        piece = char
        if char.isspace():
            if text is not None:
                words.append(Word(text, lenient, line[start:at]))
            text, lenient, at, start = None, False, stop, stop
            continue
        if char == "#" and text is None:
            break
        if char in "'\"":
            pattern = r"'([^']*)'" if char == "'" else r'"((?:\\.|[^"\\])*)"'
            if not (quoted := re.compile(pattern).match(line, at)):
                raise OptionError(f"The quote in {line[at:]} is never closed. Close it, or write \\{char}.")
            piece = quoted[1] if char == "'" else re.sub(r'\\(["\\])', r"\1", quoted[1])
            lenient, stop = lenient or char == "'", quoted.end()
        elif char == "\\" and stop < len(line):
            piece, stop = line[stop], stop + 1
        elif char in _CLOSING:
            stop = _end_of_bracket(line, at) or stop
            piece = line[at:stop]
        text, at = (text or "") + piece, stop
    return words if text is None else [*words, Word(text, lenient, line[start:at])]


def expand(word: Word, namespace: dict[str, Any]) -> str:
    text, pieces, at = word.text, [], 0
    while at < len(text):
        stop, piece = at + 1, text[at]
        if text[at : at + 2] in ("$$", "{{", "}}"):
            stop = at + 2
        elif dollar := _DOLLAR.match(text, at):
            stop, piece = dollar.end(), _variable(dollar, word, namespace)
        elif piece == "{" and (end := _end_of_bracket(text, at)) and end > at + 2:
            stop, piece = end, _expression(text[at:end], word, namespace)
        pieces.append(piece)
        at = stop
    return "".join(pieces)


def _variable(dollar: re.Match[str], word: Word, namespace: dict[str, Any]) -> str:
    name = dollar[1] or dollar[2]
    if name in namespace:
        return str(namespace[name])
    if word.lenient:
        return dollar[0]
    if name in os.environ:
        return os.environ[name]
    raise OptionError(f"Cannot expand {word.text}: `{name}` is not defined. Write $$ for a dollar sign.")


def _expression(braced: str, word: Word, namespace: dict[str, Any]) -> str:
    if re.match(r"""\{\s*(['"]).*?\1\s*:""", braced):  # JSON
        return braced
    try:
        return str(eval(f"f'''{braced}'''", namespace))
    except Exception as error:
        if word.lenient:
            return braced
        raise OptionError(
            f"Cannot expand {braced}: {type(error).__name__}: {error}. Write {{{{ and }}}} for braces."
        ) from None


@dataclass
class Flags:
    options: dict[str, Any] = field(default_factory=dict)  # for the configuration to check
    limits: Limits = field(default_factory=Limits)
    each: dict[tuple[str, ...], str] = field(default_factory=dict)  # names and expression
    wait: bool | None = None
    dry_run: bool = False

    @property
    def swept(self) -> tuple[str, ...]:
        return tuple(name for names in self.each for name in names)


def _flags_and_values(words: list[Word]) -> Iterator[tuple[str, Word | None]]:
    words = words[::-1]
    while words:
        word = words.pop()
        flag, equals, attached = word.text.partition("=")
        if (
            flag not in (*FLAGS, "-np")
            and word.text[:2] in FLAGS
            and len(word.text) > 2
            and f"-{flag}" not in FLAGS
        ):
            flag, equals, attached = word.text[:2], "=", word.text[2:]
        if (name := FLAGS.get(flag.replace("_", "-"))) is None:
            raise _unknown(flag)
        if name in SWITCHES:
            if equals:
                raise OptionError(f"{flag} takes no value.")
            yield name, None
            continue
        if not equals and (not words or words[-1].text.partition("=")[0] in FLAGS):
            raise OptionError(f"{flag} needs a value. See %%submit?")
        value = Word(attached, word.lenient, word.typed.partition("=")[2]) if equals else words.pop()
        while words and _continues(name, value.text, words[-1].typed):
            more = words.pop()
            value = Word(f"{value.text} {more.text}", value.lenient, f"{value.typed} {more.typed}")
        yield name, _as_python(value) if name == "each" else value


def _as_python(word: Word) -> Word:
    """Return `name=expression` with its quotes kept as Python's, unless one pair is around all of it."""
    target, _, expression = (part.strip() for part in word.typed.partition("="))
    if _STRING.fullmatch(expression) or re.search("['\"]", _STRING.sub("", target)):
        return word
    try:
        ast.parse(expression, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return word
    return word._replace(text=f"{word.text.partition('=')[0]}={expression}")


def _continues(name: str, value: str, following: str) -> bool:
    if following.startswith("-"):
        return False
    if name in _NAME_LISTS:
        return value.endswith(",") or following.startswith(",")
    return name in ("mem", "time", "each")  # as in `4 GiB`, `1h 30m` or `k=a + b`


def _unknown(flag: str) -> OptionError:
    if flag.partition(":")[0] in BUILT_IN_BACKENDS:
        return OptionError(f"Unexpected {flag!r} after %%submit. Write -b {flag}.")
    if not flag.startswith("-"):
        return OptionError(
            f"Unexpected {flag!r} after %%submit. Code starts on the next line, a name goes after -n, "
            "and a value with spaces goes in quotes."
        )
    meant = next((ours for ours, theirs in _OTHER_TOOLS.items() if flag in theirs), flag)
    hint = suggest(meant, FLAGS, cutoff=0.75)
    if not hint and flag.startswith("--"):
        hint = f" A scheduler's own option goes in --native {flag[2:]}=VALUE."
    return OptionError(f"Unknown flag {flag}.{hint} %%submit? lists them all.")


@contextlib.contextmanager
def _hiding_addresses() -> Iterator[None]:
    """An error may quote any part of the line, and an address of --notify is a secret."""
    try:
        yield
    except OptionError as error:
        error.args = (options.without_addresses(str(error)),)
        raise


@_hiding_addresses()
def names_expanded(line: str) -> set[str]:
    values = (value for name, value in _flags_and_values(split(line)) if value and name not in _VERBATIM)
    return {name for value in values for name in ipython_syntax.expanded_names(value.text)}


@_hiding_addresses()
def parse(line: str, namespace: dict[str, Any]) -> Flags:
    given: dict[str, list[str]] = {}
    for name, word in _flags_and_values(split(line)):
        text = "" if word is None else word.text if name in _VERBATIM else expand(word, namespace)
        given.setdefault(name, []).append(text)
    flags = Flags(dry_run="dry-run" in given)
    if "wait" in given and "no-wait" in given:
        raise OptionError("--wait and --no-wait contradict each other. Keep one.")
    flags.wait = True if "wait" in given else False if "no-wait" in given else None
    for text in given.pop("each", ()):
        target, equals, expression = (part.strip() for part in text.partition("="))
        names = _names("each", [_inside_brackets(target)]) if equals else ()
        if not names or not expression or len({*names} - {*flags.swept}) < len(re.findall(r"\w+", target)):
            raise OptionError(
                f"Bad value for --each: {text!r}. Write a new NAME=EXPRESSION, as in lr=rates or a,b=pairs."
            )
        flags.each[names] = expression
    if "limit" in given and not flags.each:
        raise OptionError("--limit caps the jobs of a sweep. Add --each, or leave it out.")
    if "keep-going" in given and not flags.each:
        raise OptionError("--keep-going lets items of a sweep fail. Put it on the cell that has --each.")
    also, out, readonly, gather = (_names(name, given.get(name, [])) for name in _NAME_LISTS)
    flags.limits = Limits(also, out if "out" in given else None, readonly, flags.swept, gather)
    flags.options = {name: texts[-1] for name, texts in given.items() if name in _SINGLE}
    flags.options |= {name: texts for name, texts in given.items() if name in _REPEATED}
    flags.options |= {name.replace("-", "_"): True for name in _OPTION_SWITCHES if name in given}
    return flags


def _inside_brackets(text: str) -> str:
    return text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text


def _names(flag: str, texts: list[str]) -> tuple[str, ...]:
    names = [name for text in texts for name in re.split(r"[,\s]+", text) if name]
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise OptionError(f"Bad value for --{flag}: {name!r} is not the name of a variable.")
    return tuple(dict.fromkeys(names))


def options_of(flags: Mapping[str, Any], source: str) -> tuple[Options, list[str]]:
    """Return a cell's options, from the defaults, its `#SBATCH` lines and its flags, and its card's notes."""
    asked = config.resolve(flags)
    if "#SBATCH" not in source:
        return asked, []
    from nbexec.backends.slurm import directives

    if not (lines := directives.lines(source)):
        return asked, []
    if asked.backend != "slurm":
        return asked, [f"The #SBATCH lines are unused, since the backend is {asked.backend}, not slurm."]
    own, notes = directives.options(lines, flags)
    given = options.parse(flags)
    backend = {"backend": given.pop("backend")} if "backend" in given else {}  # it may name a profile
    return config.combine([backend, options.parse(own, where="In an #SBATCH line: "), given]), notes
