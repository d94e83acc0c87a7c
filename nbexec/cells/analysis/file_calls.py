"""Notes in a Footprint the paths that a call or a shell line may read or write."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from nbexec.cells.analysis import footprint, guesses
from nbexec.cells.analysis import known_effects as known
from nbexec.cells.analysis.footprint import Footprint
from nbexec.cells.analysis.guesses import Guess, Library


def note_call(
    found: Footprint, name: str, callees: Guess, receiver: Guess, args: list[Guess], named: dict[str, Guess]
) -> None:
    paths = [each for each in receiver if issubclass(type(each), PurePath)]
    if name in known.NAMES_NO_FILE or (guesses.texts(receiver) and not paths):
        return
    is_library = any(type(each) is Library for each in callees)
    if name in ("system", "run", "call", "check_call", "check_output", "Popen") and is_library and args:
        words = [" ".join(guesses.texts(each)) for each in args[0] if type(each) is list]
        note_command(found, [*guesses.texts(args[0]), *words])
        return
    modes = guesses.texts([*named.get("mode", ()), *(each for arg in args[not paths :][:1] for each in arg)])
    is_writer = known.WRITES_FILE.fullmatch(name) and (paths or is_library or name not in known.AMBIGUOUS)
    given = [paths] if paths and not name.startswith(("rename", "replace")) else [paths, *args]
    given += [guess for key, guess in named.items() if re.search("path|file|name|dir|^f$|dst|store", key)]
    first = next((guess for guess in given if guesses.texts(guess)), [])
    if name in known.LISTS_FOLDER:
        pattern = [["**"]] * (name == "rglob") + args[:1] if paths else []
        note_paths(found, found.reads, guesses.joined([first or ["."], *pattern]), is_listed=True)
    elif name in known.MAKES_FOLDER:
        note_paths(found, found.makes, first)
    elif is_writer or any(map(known.WRITING_MODE.fullmatch, modes)):
        moves = name in ("rename", "replace", "move")
        note_paths(found, found.writes, [each for guess in given for each in guess] if moves else first)
    else:
        if known.COPIES_FILE.fullmatch(name) and is_library and args[1:]:
            note_paths(found, found.writes, args[1])
        everything = [each for guess in (paths, *args, *named.values()) for each in guess]
        note_paths(
            found, found.reads, [*everything, *guesses.items([e for e in everything if type(e) is list])]
        )
    # A connection may write whatever its first query is.
    databases = guesses.texts(first) if name == "connect" and is_library else []
    urls = (
        known.DATABASE_URL.match(text) for guess in (*args, *named.values()) for text in guesses.texts(guess)
    )
    databases = [*filter(known.FILE_NAME.fullmatch, databases), *(match[1] for match in urls if match)]
    note_paths(found, found.writes, databases)
    for key in filter(known.OUTPUT_NAME.fullmatch, named):
        note_paths(found, found.writes, named[key])


def note_paths(found: Footprint, into: set[str], guess: Guess, *, is_listed: bool = False) -> None:
    """`into` is one of the footprint's own sets."""
    for text in guesses.texts(guess):
        if "\0" not in text and "\n" not in text and (is_listed or any(map(str.isalnum, text))):
            path = os.path.abspath(os.path.expanduser(text))
            if is_listed or not os.path.join(os.getcwd(), "").startswith(os.path.join(path, "")):
                into.add(path)
                found.listed.update([path] if is_listed else ())
                found.uses.update(() if os.path.isabs(text) else [footprint.FOLDER])


def note_command(found: Footprint, lines: Iterable[str]) -> None:
    found.uses.add(footprint.FOLDER)
    for line in lines:
        if re.fullmatch(r"\s*(ls|du|tree|find)(\s+-\S+|\s+\.)*\s*", line):
            note_paths(found, found.reads, ["."], is_listed=True)
        for how, word in known.words_of_command(line):
            note_paths(found, getattr(found, how), [word] if not word.startswith("/dev/") else [])
