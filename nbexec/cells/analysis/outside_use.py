"""Applies the rules to a cell's sites, and to those of the user's functions that it calls, for a Footprint.

A site's arguments are guessed from the variables as they are now. With `def save(to): df.to_csv(to)` and
`name = "a"`, the site `save(f"{name}.csv")` leads to the sites of `save`, with "a.csv" as the guess for `to`.
There the rules say that `to_csv` writes a file. All this decides only who waits.
"""

from __future__ import annotations

import ast
import contextlib
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from nbexec.cells.analysis import footprint, guesses, rules, syntax
from nbexec.cells.analysis.facts import (
    Binding,
    Call,
    CellFacts,
    Import,
    Lookup,
    Loop,
    Read,
    Return,
    Sites,
    Store,
)
from nbexec.cells.analysis.footprint import Footprint
from nbexec.cells.analysis.guesses import Defined, Guess, GuessedCall, Guesser, Library, texts
from nbexec.cells.analysis.ipython_syntax import Escape
from nbexec.cells.analysis.rules import effects_of
from nbexec.job_context.randomness import GENERATORS
from nbexec.job_context.state import hidden
from nbexec.job_context.tracking.tracker import tracker
from nbexec.objects.reach import Reach
from nbexec.serialization import owned
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.owned import package_of

_MOST_CALLS = 150  # into functions
_EXPANSION = re.compile(r"\$\{?(\w+)\}?|\{([^{}]*)\}")
_DATABASE_URL = re.compile(r"(?:(?!file:)[\w+]+:///|file:(?!//))([^?]+)(?!.*mode=ro)(?:\?|$)")
_FILE_NAME = re.compile(r"[^:=]+\.\w+")
_WRITING_MODE = re.compile(r"[wax][bt+]*(-|:\w*)?|r[bt]?\+b?")


def read(
    facts: CellFacts, values: Mapping[str, Any], reach: Reach | None, coming: dict[str, Guess] | None = None
) -> Footprint:
    """Return a cell's footprint. `values` are the notebook's variables, and `reach` is what it has of them.

    `coming` has guesses for those that pending cells will set. It is left with the cell's own added.
    """
    cell = Guesser(values, {} if coming is None else coming, {})
    tracer = _Tracer(cell)
    with contextlib.suppress(*FAULTS):  # as for an expression that is too deep to follow
        if reach:
            tracer.note_packages(reach)
        tracer.follow(facts.sites, cell)
        if reach and tracer.acts:
            tracer.note_objects(reach)
    return tracer.found


def seeded_by(facts: CellFacts, values: Mapping[str, Any]) -> list[str]:
    """Return the generators that a cell surely seeds. Only a seeding call or the user's code can do that."""
    effects = {effect for name in facts.called for effect in effects_of(name)}
    named = (values.get(word, sys.modules.get(word)) for word in facts.words)
    if effects.isdisjoint(("seeds", "seeds_all")) and not any(map(_may_be_users, named)):
        return []
    resets = read(facts, values, None).resets
    return [name for name in GENERATORS if footprint.of_generator(name) in resets]


def _may_be_users(value: Any) -> bool:
    """Tell whether it is the user's module, definition or object, or a container that starts with one."""
    if type(value) in (list, tuple, dict):
        value = next(iter(value.values() if type(value) is dict else value), None)
    if issubclass(type(value), types.ModuleType):
        return owned.is_users(owned.namespace_of(value).get("__name__"))
    return owned.is_users((value if _is_own(value) else type(value)).__module__)


class _Tracer:
    def __init__(self, cell: Guesser) -> None:
        self.found = Footprint()
        self.acts = False  # it calls or iterates over something that is not known
        self._cell = cell
        self._is_sure = True  # of the present site, and of the calls that have led to it
        self._fills_outputs = False
        self._entered: set[Any] = set()

    def follow(self, sites: Sites, guesser: Guesser) -> Guess:
        """Apply the rules to each site, and return what the code may return."""
        was_sure, returned = self._is_sure, []
        for site, is_sure in sites:
            self._is_sure = was_sure and is_sure
            match site:
                case Read(name):
                    self.found.uses.update(_packages_of(guesser.of_name(name)))
                case Binding(name, origin):
                    guesser.bind(name, origin, is_sure=self._is_sure)
                case Call(node=node, is_statement=is_statement):
                    guesser.results[node] = self._call(guesser.call(node), is_statement, guesser)
                    if is_statement and isinstance(node.func, ast.Attribute) and node.func.attr[:3] == "set":
                        self._note_singleton(node.func.value, guesser)
                case Lookup(container, key):
                    self._read_variables(guesser.of(container), guesser.of(key))
                case Store(ast.Subscript(container, key)):
                    self._change(guesser.of(container), guesser.of(key), is_reset=True)
                case Store(ast.Attribute(owner, name)):
                    self._change(owners := guesser.of(owner), [], is_reset=True)
                    self._note_singleton(owner, guesser)
                    self.found.assigns |= {(id(each.value), name) for each in owners if type(each) is Library}
                case Loop():
                    self.acts = True
                case Return(value):
                    returned += guesser.of(value)
                case Escape():
                    self._escape(site, guesser)
        self._is_sure = was_sure
        return returned

    # Objects

    def note_packages(self, reach: Reach) -> None:
        for cls in {id(type(each)): type(each) for each in reach.objects.values()}.values():
            self.found.uses.update(footprint.of_package(base.__module__) for base in cls.__mro__)
        self.found.uses.update(map(footprint.of_package, {*reach.remote_types, *reach.packages}))

    def note_objects(self, reach: Reach) -> None:
        """Note what the objects may draw, since a library may call their methods. Ignore what those save."""
        classes = {id(each): each for each in reach.classes}
        states = {key: owned.namespace_of(value) for key, value in reach.objects.items()}
        states = {key: state for key, state in states.items() if type(state) is dict}
        for template_in in rules.of_libraries("template_in"):
            for template in [*map(template_in, states.values())]:
                states.pop(id(template), None)
        for key, state in states.items():
            cls = type(reach.objects[key])
            classes[id(cls)] = cls
            for drawn_by_use in rules.of_libraries("drawn_by_use"):
                self._draw(drawn_by_use(cls, state))
            if self._fills_outputs:
                outputs = [each for name, each in state.items() if "is_output" in effects_of(f"{name}=")]
                self._note_paths(self.found.writes, outputs)
        for dotted in reach.remote_types:  # its state is not here, so it counts as made without a seed
            module, _, name = dotted.rpartition(".")
            callees = guesses.attributes(self._cell.of(Import(module)), name)
            self._draw(self._drawn_by(GuessedCall(name, callees, [], [], {})))
        bases = (base for cls in classes.values() for base in cls.__mro__ if owned.is_users(base.__module__))
        methods = (each for base in bases for name, each in vars(base).items() if name != "__init__")
        whole, self.found, self._is_sure = self.found, Footprint(uses=set(self.found.uses)), False
        for function in (each for each in methods if type(each) is types.FunctionType):
            self._enter_function(function, [], {})
        self.found, drawn = whole, self.found.draws
        self._draw(drawn)

    # Calls

    def _call(self, call: GuessedCall, is_statement: bool, guesser: Guesser) -> Guess:
        if (built := guesses.built_by(call)) is not None:
            return built
        of_module = any(
            isinstance(each.value, types.ModuleType) for each in call.receiver if type(each) is Library
        )
        if "writes" in effects_of(call.name) and not of_module:
            self._change(call.receiver, call.first if call.args else [*call.named])
        elif is_statement and not any(map(_is_own, call.callees)):  # so it is called for its effect
            self._change([each for each in call.receiver if _is_of_a_users_module(each)], [])
        self._read_variables([*call.callees, *(each for arg in call.args for each in arg)], call.first)
        own = [each for each in call.callees if _is_own(each)]
        results = [result for each in own for result in self._enter(each, call, guesser)]
        if not own or isinstance(own[0], type):
            self._note_state(call, is_statement=is_statement)
            self._note_files(call)
        if not own:  # it may call the functions that it is given
            self._is_sure = False
            for each in filter(_is_own, call.given):
                self._enter(each, GuessedCall("", [], [], [], {}), guesser)
        return results

    def _enter(self, callee: Any, call: GuessedCall, guesser: Guesser) -> Guess:
        args, named = call.args, call.named
        if type(callee) is Defined:
            is_function = len(callee.nodes) == 1 and getattr(callee.nodes[0], "name", "") != "__init__"
            return self._enter_nodes(callee.nodes, args if is_function else [], named, guesser.values)
        if isinstance(callee, type):
            for initial in filter(_is_own, guesses.attributes([callee], "__init__")):
                self._enter_function(initial, [[], *args], named)
            return []
        is_method = any(not issubclass(type(each), types.ModuleType) for each in call.receiver)
        takes_self = is_method and callee.__code__.co_varnames[:1] in (("self",), ("cls",))
        return self._enter_function(callee, [call.receiver, *args] if takes_self else args, named)

    def _enter_function(
        self, function: types.FunctionType, args: list[Guess], named: dict[str, Guess]
    ) -> Guess:
        module, home = function.__globals__.get("__name__"), self._cell.values
        if module != "__main__":
            home = function.__globals__
            self.found.uses.add(footprint.of_package(module))
            if any(name[:1] != "_" or args or named for name in syntax.of_function(function).writes):
                self._change_package(module)
        results = self._enter_nodes(syntax.nodes_of(function), args, named, home)
        for wrapped in guesses.of_value(vars(function).get("__wrapped__")):
            if type(wrapped) is types.FunctionType and self._is_new(wrapped):
                results += self._enter_function(wrapped, args, named)
        return results

    def _enter_nodes(
        self, nodes: list[Any], args: list[Guess], named: dict[str, Guess], home: Mapping[str, Any]
    ) -> Guess:
        results, paths = [], [text for guess in (*args, *named.values()) for text in texts(guess)]
        for node in nodes:
            if self._is_new((node, *paths)):
                guesser = Guesser(home, {}, self._cell.own if home is self._cell.values else {})
                guesser.pass_arguments(node.args, args, named)
                results += self.follow(syntax.sites_of(node), guesser)
        return results

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._entered and len(self._entered) < _MOST_CALLS
        if is_new:
            self._entered.add(key)
        return is_new

    def _escape(self, escape: Escape, guesser: Guesser) -> None:
        def expand(match: re.Match[str]) -> str:
            guess: Guess = []
            with contextlib.suppress(SyntaxError, ValueError):
                guess = guesser.of(ast.parse(match[1] or match[2], mode="eval").body)
            if match[1] and not guess:
                self.found.uses.add(footprint.of_variable(match[1]))
            return (texts(guess) or ["*"])[0]

        if escape.command:
            self._note_commands([_EXPANSION.sub(expand, escape.command)])
        elif escape.name in ("writefile", "run"):
            into = self.found.writes if escape.name == "writefile" else self.found.reads
            self._note_paths(into, [word for word in escape.line.split() if word[:1] != "-"])
        elif escape.name == "cd":
            self.found.changes.add(footprint.FOLDER)
        elif escape.name in ("env", "set_env") and escape.line:
            key, *value = re.split(r"[= ]", escape.line.strip(), maxsplit=1)
            (self.found.changes if value else self.found.uses).add(footprint.of_variable(key))

    # Packages, the environment and generators

    def _note_state(self, call: GuessedCall, *, is_statement: bool) -> None:
        """Note what a call of a library's, or of something unknown, does to state outside the variables."""
        library, effects = call.library, effects_of(call.name)
        self._fills_outputs |= "fills_outputs" in effects
        if "is_of_generator" in effects_of(library.name):
            (self._seed if "seeds" in effects else self._draw)([package_of(library.name)])
            return
        is_listed = "sets_compiled_state" in effects_of(library.name)
        if is_listed or (is_statement and hidden.is_set_by(library.name, library.value, texts(call.first))):
            self.found.hidden.add(library.name)
        for hidden_calls in rules.of_libraries("HIDDEN_CALLS"):
            self.found.hidden.update(each for each in hidden_calls if each.endswith(f".{call.name}"))
        if library.name and "seeds" in effects and is_statement:  # a generator that its package owns
            self._change_package(library.name)
        if library.name and "seeds_all" in effects:
            self._seed(GENERATORS)
            return
        self.acts |= "is_harmless" not in effects
        self._draw(self._drawn_by(call))
        if library.name == "os.chdir":
            self.found.changes.add(footprint.FOLDER)
        elif package_of(library.name) in ("os", "pathlib", "glob"):
            self.found.uses.add(footprint.FOLDER)
        elif (
            library.name and is_statement and "changes_settings" in effects and "is_of_process" not in effects
        ):
            self._change_package(library.name)
            if call.name in sys.modules:  # as in tqdm.pandas()
                self._change_package(call.name)

    def _note_singleton(self, owner: ast.expr, guesser: Guesser) -> None:
        """Note a write to what a call gives, if compiled code keeps that."""
        if isinstance(owner, ast.Call) and not (owner.args or owner.keywords):
            name, function, _ = guesser.call(owner).library
            if hidden.is_set_through(name, function):
                self.found.hidden.add(name)

    def _drawn_by(self, call: GuessedCall) -> Iterable[str]:
        keywords = [key for key, guess in call.named.items() if [*map(type, guess)] != [type(None)]]
        if any("is_own_seed" in effects_of(f"{key}=") for key in keywords):
            return
        library = call.library
        is_unknown = library.is_unimported and "spares_numpy" not in effects_of(library.name)
        if is_unknown or "draws_from_numpy" in effects_of(call.name):
            yield "numpy"
        function = library.value
        if function is None:
            function = next((each for each in call.callees if isinstance(each, type)), None)
        packages = [name for name in GENERATORS if footprint.of_package(name) in self.found.uses]
        for drawn_by_call in rules.of_libraries("drawn_by_call"):
            yield from drawn_by_call(rules.LibraryCall(call.name, library.name, function, keywords, packages))

    def _seed(self, generators: Iterable[str]) -> None:
        for name in map(footprint.of_generator, generators):
            self.found.changes.add(name)
            if self._is_sure and name not in self.found.uses:
                self.found.resets.add(name)
            elif name not in self.found.resets:
                self.found.uses.add(name)

    def _draw(self, generators: Iterable[str]) -> None:
        for each in generators:
            self.found.draws.add(each)
            self.found.uses |= {footprint.of_generator(each)} - self.found.resets

    def _change(self, owners: Guess, keys: Guess, *, is_reset: bool = False) -> None:
        """Note a write to one of these values, if that is a module or belongs to one."""
        if any(type(each) is Library and each.name == "os.environ" for each in owners):
            self.found.changes |= _variables(keys)
            if is_reset and self._is_sure:
                self.found.resets |= _variables(keys) - self.found.uses
            return
        for each in owners:
            place = _place_of(each)
            if type(each) is Library:
                self._change_package(each.name)
            elif place and place.root.name in sys.modules and not _is_private(place):
                self._change_package(place.root.name)

    def _change_package(self, dotted: Any) -> None:
        self.found.uses.add(name := footprint.of_package(dotted))
        self.found.changes.add(name)

    def _read_variables(self, owners: Guess, keys: Guess) -> None:
        if any(
            type(each) is Library and each.name.startswith(("os.environ", "os.getenv")) for each in owners
        ):
            self.found.uses |= _variables(keys) - self.found.resets

    # Files

    def _note_files(self, call: GuessedCall) -> None:
        found, effects, args = self.found, effects_of(call.name), call.args
        paths = [each for each in call.receiver if issubclass(type(each), PurePath)]
        if "is_harmless" in effects or (texts(call.receiver) and not paths):
            return
        is_library = bool(call.library.name)
        if "runs_command" in effects and is_library and args:
            lines = [" ".join(texts(each)) for each in call.first if type(each) is list]
            self._note_commands([*texts(call.first), *lines])
            return
        modes = texts([*call.named.get("mode", ()), *(each for arg in args[not paths :][:1] for each in arg)])
        is_writer = "writes_file" in effects and (paths or is_library or "is_ambiguous" not in effects)
        given = [paths] if paths and "moves_file" not in effects else [paths, *args]
        given += [guess for key, guess in call.named.items() if "is_path" in effects_of(f"{key}=")]
        first = next((guess for guess in given if texts(guess)), [])
        if "lists_folder" in effects:
            pattern = args[:1] if paths else []
            if paths and call.name == "rglob":
                pattern.insert(0, ["**"])
            self._note_paths(found.reads, guesses.joined([first or ["."], *pattern]), is_listed=True)
        elif "makes_folder" in effects:
            self._note_paths(found.makes, first)
        elif is_writer and "moves_file" in effects:
            self._note_paths(found.writes, [each for guess in given for each in guess])
        elif is_writer or any(map(_WRITING_MODE.fullmatch, modes)):
            self._note_paths(found.writes, first)
        else:
            if "copies_file" in effects and is_library and args[1:]:
                self._note_paths(found.writes, args[1])
            lists = [each for each in call.given if type(each) is list]
            self._note_paths(found.reads, [*paths, *call.given, *guesses.items(lists)])
        # A connection may write whatever its first query is.
        if call.name == "connect" and is_library:
            self._note_paths(found.writes, [*filter(_FILE_NAME.fullmatch, texts(first))])
        self._note_paths(found.writes, [url[1] for url in map(_DATABASE_URL.match, texts(call.given)) if url])
        for key, guess in call.named.items():
            if "is_output" in effects_of(f"{key}="):
                self._note_paths(found.writes, guess)

    def _note_paths(self, into: set[str], guess: Guess, *, is_listed: bool = False) -> None:
        """Add the paths of a guess to `into`, which is one of the footprint's own sets."""
        for text in texts(guess):
            if "\0" not in text and "\n" not in text and (is_listed or any(map(str.isalnum, text))):
                path = os.path.abspath(os.path.expanduser(text))
                if is_listed or not os.path.join(os.getcwd(), "").startswith(os.path.join(path, "")):
                    into.add(path)
                    if is_listed:
                        self.found.listed.add(path)
                    if not os.path.isabs(text):
                        self.found.uses.add(footprint.FOLDER)

    def _note_commands(self, lines: Iterable[str]) -> None:
        self.found.uses.add(footprint.FOLDER)
        for line in lines:
            if re.fullmatch(r"\s*(ls|du|tree|find)(\s+-\S+|\s+\.)*\s*", line):
                self._note_paths(self.found.reads, ["."], is_listed=True)
            for how, word in rules.words_of_command(line):
                if not word.startswith("/dev/"):
                    self._note_paths(getattr(self.found, how), [word])


def _place_of(value: Any) -> owned.Place | None:
    """Find a module's object, also one that has taken the place of an object which takes no patch."""
    copied = (each for root in tracker.baselines.users_roots for each in root.copied)
    return owned.places.get(id(value)) or next((each for each in copied if each.now() is value), None)


def _is_of_a_users_module(value: Any) -> bool:
    return bool((place := _place_of(value)) and place.parent and place.root.origin is owned.Origin.USER)


def _packages_of(guess: Guess) -> Iterable[str]:
    for each in guess:
        place = _place_of(each)
        if home := each.name if type(each) is Library else place and place.root.name:
            yield footprint.of_package(home)


def _variables(keys: Guess) -> set[str]:
    """Return the environment's variables that these keys name, or else all of them."""
    return {*map(footprint.of_variable, texts(keys))} or {footprint.ENVIRONMENT}


def _is_own(value: Any) -> bool:
    """Tell whether it is the user's code. `guesses` has made a Library of any other function or class."""
    return type(value) in (Defined, types.FunctionType) or issubclass(type(value), type)


def _is_private(place: owned.Place) -> bool:
    return any(type(step) is str and step[:1] == "_" for step in place.path)
