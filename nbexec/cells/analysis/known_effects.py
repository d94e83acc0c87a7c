"""What the name of a call tells of its effect on files, on global generators and on a library's settings."""

from __future__ import annotations

import inspect
import itertools
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


WRITES_FILE = _any_of(r"""
    \w*save\w* \w*write\w* dump export\w* sink_\w+ download\w* urlretrieve extract(all)? make_archive
    to_(csv|excel|feather|file|hdf|html|json|latex|markdown|netcdf|onnx|orc|parquet|pickle|sql|stata|xml|zarr)
    tofile touch unlink remove rmtree rmdir rename replace move truncate create_(array|group) \w*Writer
""")
#: These are also methods of lists and strings, so they count only on a module or a path.
AMBIGUOUS = {"remove", "replace", "rename", "move", "extract", "write", "writelines", "writerow", "truncate"}
COPIES_FILE = _any_of("copy copy2 copyfile copytree unpack_archive symlink link")  # the last path is written
MAKES_FOLDER = {"mkdir", "makedirs"}
LISTS_FOLDER = {"listdir", "scandir", "walk", "iterdir", "glob", "iglob", "rglob"}
NAMES_NO_FILE = {"print", "display", "len", "repr", "isinstance", "append", "info", "debug", "split", "chdir"}
DATABASE_URL = re.compile(r"(?:(?!file:)[\w+]+:///|file:(?!//))([^?]+)(?!.*mode=ro)(?:\?|$)")
FILE_NAME = re.compile(r"[^:=]+\.\w+")
WRITING_MODE = re.compile(r"[wax][bt+]*(-|:\w*)?|r[bt]?\+b?")
OUTPUT_NAME = _any_of(
    r"(out(put)?|save|log(ging)?|checkpoint|ckpt|default_root)_?(dir|path|file|folder) dirpath"
)

_CHANGES_SETTINGS = _any_of(r"""
    (set|reset|use|enable|disable|(un)?register|configure|add|bind|define)(_\w+|[A-Z]\w*)?
    set[a-z]+ update rc rcdefaults filterwarnings simplefilter basicConfig dictConfig fileConfig pandas remove
""")
_OF_THE_PROCESS = _any_of(
    "set_num_(interop_)?threads set_device set_sharing_strategy setrlimit setp set_trace"
)

SEEDS = _any_of("seed manual_seed(_all)? setstate set_state set_rng_state")
SEEDS_ALL = _any_of(r"seed_everything set_(random_)?seeds?")
_MAKES_GENERATOR = _any_of(r"default_rng get_?state get_bit_generator [A-Z]\w* bit_generator mtrand")
_OWN_SEED = ("random_state", "seed", "rng", "random_seed", "generator")
_DRAWS_FROM_NUMPY = {"sample", "rvs", "resample", "bootstrap"}
_DRAWS_FROM_TORCH = _any_of(r"""
    rand\w* \w*(normal|uniform|orthogonal)_? (bernoulli|poisson|exponential|geometric|cauchy|multinomial)_?
    \w*dropout\w* r?sample generate fit train gumbel_softmax reset_parameters from_(config|pretrained)
    DataLoader pca_lowrank svd_lowrank
""")
_TORCH_DRAWERS = re.compile(r"Dropout|RReLU|DataLoader|Sampler|Random|Lazy|Trainer")
_SHELL_WRITERS = {"touch", "rm", "tee", "gzip", "gunzip", "mv", "truncate"}
_OUTPUT_FLAG = re.compile(r"-[oOdCP]|--(out|save|log|dest|checkpoint)[\w-]*")


def changes_settings(name: str) -> bool:
    """Tell it of a library's function that is called as a statement by itself."""
    return bool(_CHANGES_SETTINGS.fullmatch(name) and not _OF_THE_PROCESS.fullmatch(name))


def generator_of(dotted: str) -> str | None:
    """Return the global generator that a function with this full name belongs to."""
    home, _, name = dotted.rpartition(".")
    if home in ("random", "numpy.random") and not _MAKES_GENERATOR.fullmatch(name):
        return home.partition(".")[0]
    return "torch" if home.partition(".")[0] == "torch" and SEEDS.fullmatch(name) else None


def drawn_by_call(name: str, function: Any, given: Collection[str], *, has_torch: bool) -> Iterator[str]:
    """`function` is a library's, or None if it is not known. `given` are the keywords that have a value."""
    if any(word in given for word in _OWN_SEED):
        return
    is_layer = isinstance(function, type) and any(base.__name__ == "Module" for base in function.__mro__)
    if has_torch and (is_layer or _DRAWS_FROM_TORCH.fullmatch(name)):
        yield "torch"
    if name in _DRAWS_FROM_NUMPY:
        yield "numpy"
    parameters = _parameters(function) or {}
    shuffles = "shuffle" in given or getattr(parameters.get("shuffle"), "default", True)
    if shuffles and any(_defaults_to_none(parameters, word) for word in _OWN_SEED[:4]):
        yield from ("numpy", "random") if "seed" in parameters else ("numpy",)


def drawn_by_unknown(dotted: str, given: Collection[str]) -> Iterator[str]:
    """The function or class is from a module that only a job has imported so far."""
    if re.match(r"torch\.nn\.[A-Z]", dotted):
        yield "torch"
    elif not dotted.startswith(("torch.", "numpy.", "matplotlib.")) and not any(
        word in given for word in _OWN_SEED
    ):
        yield "numpy"


def _parameters(function: Any) -> Any:
    if not isinstance(function, type) and not inspect.isfunction(function):
        return None
    try:
        return inspect.signature(function).parameters
    except Exception:
        return None


def _defaults_to_none(parameters: Any, name: str) -> bool:
    return name in parameters and parameters[name].default is None


def template_in(attributes: dict[str, Any]) -> Any:
    """An ensemble seeds the copies that it makes of its estimator."""
    return attributes.get("estimator") if "estimator_params" in attributes else None


def drawn_by_use(cls: type, attributes: dict[str, Any]) -> Iterator[str]:
    """Yield the generators that an object may draw from once it is called, fitted or iterated over."""
    is_unset = attributes.get("random_state", 0) is None and attributes.get("shuffle", True) is not False
    shared = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", attributes)
    if is_unset or any(attributes.get(name) is shared for name in ("random_state", "_random_state", "rng")):
        yield "numpy"
    names = " ".join(base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch"))
    rate = attributes.get("dropout")
    may_draw = (
        _TORCH_DRAWERS.search(names) or (names and type(rate) is float and rate) or cls.__name__ == "Trainer"
    )
    if may_draw and attributes.get("training", True) is not False and attributes.get("p", 1) != 0:
        yield "torch"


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
