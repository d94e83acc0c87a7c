"""What the name of a call tells of its effect on its arguments, on files, on generators and on settings.

The table here has Python's own names, and the words that many libraries share. A library's file adds its own
as `CALLS`. Every file counts, whether or not its library is imported: a cell may import that itself, and the
text does not tell whose method `to_csv` is.
"""

from __future__ import annotations

import functools
import itertools
import re
import shlex
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from nbexec.serialization.adapters import LIBRARIES, library_file

_STORES = "add append appendleft extend extendleft insert setdefault update __setitem__"
#: For each effect, patterns for the names that have it. A keyword's name ends in "=".
_CALLS = {
    # On its object and its arguments
    "stores": _STORES,  # it puts its arguments into its object
    "writes": _STORES
    + """
        clear difference_update discard intersection_update move_to_end pop popitem popleft remove reverse
        rotate sort subtract symmetric_difference_update __delitem__ __iadd__ __imul__ __ior__ __setattr__""",
    "writes_first": """
        shuffle heapify heappop heappush heappushpop heapreplace insort insort_left insort_right
        setattr delattr setitem delitem iadd""",
    "may_be_pure": "add shuffle sort subtract",  # some give a new value, so they do not write if that is used
    "is_in_place": "",  # it writes to its object, or to its first argument if it has none
    "is_module": "",  # the usual name of a module, whose functions have no object
    "is_written": "out=",
    "writes_arguments": "",  # unless the keyword is false
    "spares_arguments": "copy=",  # likewise
    "notices_copies": "",  # see `Adapter.caveat`
    "takes_in_order": "list tuple enumerate zip iter join",
    # The result may be its object or a part of that, a new container of the same items, or tuples of those
    "gives_own_part": "get pop popitem popleft setdefault __getitem__",
    "gives_own_items": "copy keys split values",
    "gives_own_pairs": "items",
    # The same for its arguments
    "gives_argument": "get setdefault",
    "gives_part": "choice getattr max min next vars memoryview",
    "gives_items": """
        chain copy cycle deque dict filter islice iter list reversed sample set sorted split tqdm tuple
        OrderedDict""",
    "gives_pairs": "combinations enumerate pairwise permutations product zip zip_longest",
    # On files
    "is_harmless": "print display len repr isinstance append split chdir get_ipython",
    "writes_file": r"""
        \w*save\w* \w*write\w* dump export\w* download\w* urlretrieve extract(all)? make_archive touch unlink
        remove rmtree rmdir rename replace move truncate \w*Writer to_(file|netcdf|onnx|zarr)""",
    # These are also methods of lists and strings, so they write a file only on a module or a path.
    "is_ambiguous": "remove replace rename move extract write writelines writerow truncate",
    "moves_file": "rename replace move",
    "copies_file": "copy copy2 copyfile copytree unpack_archive symlink link",  # the second path is written
    "makes_folder": "mkdir makedirs",
    "lists_folder": "listdir scandir walk iterdir glob iglob rglob",
    "runs_command": "system run call check_call check_output Popen",
    "fills_outputs": r"(train|fit|save)\w*",  # it may write to the output folder that its object has
    "is_path": r"\w*(path|file|name|dir|dst|store)\w*= f=",
    "is_output": r"""
        (out(put)?|save|log(ging)?|checkpoint|ckpt|default_root)_?(dir|path|file|folder)= dirpath=""",
    # On the global generators
    "is_of_generator": r"random\.(?!getstate$)[a-z]\w*",  # by full name, whose package names the generator
    "seeds": "seed setstate",  # if it is of a generator
    "seeds_all": "seed_everything set_(random_)?seeds?",
    "is_own_seed": "random_state= seed= rng= random_seed= generator=",
    "draws_from_numpy": "",
    "spares_numpy": "",  # by full name. Any other call of a library that is not imported may draw from it
    # On a library's settings, if it is the library's function and a statement by itself
    "changes_settings": r"""
        (set|reset|use|enable|disable|(un)?register|configure|add|bind|define)(_\w+|[A-Z]\w*)? set[a-z]+
        update filterwarnings simplefilter remove""",
    "sets_compiled_state": "",  # by full name, where `job_context/state/hidden.py` cannot tell
    "is_of_process": "set_num_threads set_device setrlimit set_trace",  # so it changes none that travels
}
_SHELL_WRITERS = {"touch", "rm", "tee", "gzip", "gunzip", "mv", "truncate"}
_OUTPUT_FLAG = re.compile(r"-[oOdCP]|--(out|save|log|dest|checkpoint)[\w-]*")


class LibraryCall(NamedTuple):
    """What a library's `drawn_by_call` is told of a call that has no seed of its own."""

    name: str
    full_name: str  # or "", if it is not known
    function: Any  # or None, as when its library is not imported
    keywords: Collection[str]  # those that have a value
    packages: Collection[str]  # that the code has used so far


@functools.cache
def of_libraries(member: str) -> list[Any]:
    """Return what each library's file defines under this name."""
    return [found for name in LIBRARIES if (found := getattr(library_file(name), member, None))]


@functools.cache
def patterns() -> dict[str, re.Pattern[str]]:
    """Return the whole table, with the libraries' rules."""
    words = {effect: text.split() for effect, text in _CALLS.items()}
    for calls in of_libraries("CALLS"):
        for effect, text in calls.items():
            words[effect] += text.split()
    return {effect: re.compile("|".join(each)) for effect, each in words.items() if each}


@functools.lru_cache(maxsize=4096)
def effects_of(name: str) -> frozenset[str]:
    return frozenset(effect for effect, pattern in patterns().items() if pattern.fullmatch(name))


def words_of_command(line: str) -> Iterable[tuple[str, str]]:
    """Yield each word of a shell line that may be a path, after "reads", "writes" or "makes"."""
    lexer = shlex.shlex(line.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = [*lexer, ";"]
    except ValueError:
        words = [*line.split(), ";"]
    command, previous = "", ""
    for word, following in itertools.pairwise(words):
        flag, _, value = word.partition("=")
        is_last = not following.strip(";&|")
        if not word.strip(";&|()"):
            command = ""
        elif not command:
            command = word
            yield "reads", word
        elif value:
            yield "writes" if _OUTPUT_FLAG.fullmatch(flag) or flag == "of" else "reads", value
        elif word[:1] not in "-<>&":
            redirected = ">" in previous and (previous[-1] != "&" or not word.isdecimal())
            is_target = command in ("cp", "ln", "rsync") and is_last
            writes = redirected or is_target or command in _SHELL_WRITERS or _OUTPUT_FLAG.fullmatch(previous)
            yield "makes" if command == "mkdir" else "writes" if writes else "reads", word
        previous = word
