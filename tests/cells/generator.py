"""Writes hostile little notebooks from a seed, and draws a picture of their variables to compare."""

import builtins

# Names that a shell, a builtin or a library also has.
NAMES = ["a", "b", "exit", "quit", "_", "open", "logging_utils", "id"]
MODULES = {
    name: "class Tracker(list): pass\nclass Box:\n    def __init__(self): self.items = []\n"
    "    def append(self, item): self.items.append(item)\n    def __len__(self): return len(self.items)\n"
    for name in ("logging_utils", "asyncio_helpers")
}
START = """\
import collections, asyncio_helpers as helpers
from logging_utils import Box, Tracker
class Node:
    def __init__(self, *items): self.items = list(items)
    def append(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def __getitem__(self, i): return self.items[i]
    def __setitem__(self, i, item): self.items[i] = item
class Slots:
    __slots__ = ("items",)
    def __init__(self, item): self.items = [item]
    def append(self, item): self.items = [*self.items, item]
def f(): return a
def push(target, item): target.append(item)
a, b, exit, quit, _, open, logging_utils, id, n = [0], [[1]], Node([2]), {0: [3]}, [4], Box(), [5], [6], 0
"""
STATEMENTS = [
    "{x} = [{k}]",
    "{x} = {y}",
    "{x} = [{y}, {z}]",
    "{x} = ({y}, {k})",
    "{x} = {{0: {y}}}",
    "{x} = Node({y})",
    "{x} = {y}[0]",
    "{x}, {y} = {y}, {x}",
    "{x}.append({k})",
    "{x}.append({y})",
    "{x}[0].append({k})",
    "{x}[0] = {y}",
    "{x} += [{k}]",
    "push({x}, {y})",
    "n += len({x})",
    "del {x}",
    "if n % 2: {x} = {y}",
    "if len({x}) > 1: {y}.append(n)",
    "for {x} in [{y}, {z}]: {x}.append({k})",
    "def f(): return {x}",
    "def f():\n    global n\n    n += 1\n    return {x}",
    "def f():\n    global {x}\n    {x} = [{y}]\n    return {x}",
    "def f():\n    {x}.append({k})\n    return {y}",
    "f = (lambda kept: lambda: kept)({x})",
    "{x} = f()",
    "f().append({k})",
    "{x} = f()[0]\ndel {y}",
    "f = lambda kept=[{x}]: kept",
    "try: {x}[1].append({k})\nexcept Exception: {y} = {z}",
    "{x} = [item for item in [{y}, {z}] if len(item) > 1] or {y}",
    "class Node(Node):\n    def __len__(self): return len(self.items) + len({x})",
    "{x}.append({x})",
    "{x} = Slots({y})",
    "{x} = Tracker([{y}])",
    "{x} = helpers.Box()",
    "{x} = collections.deque([{y}], 2)",
    "{x} = collections.OrderedDict({{0: {y}}})",
    "import logging_utils",
    "from logging_utils import Box as {x}; {x} = {x}()",
    "f = {x}.append; f({k}); f = lambda kept=f: kept.__self__",
    "{x} = {x}",
    "n = 0",
    "n = 1",
    "if len({x}) > 1: n = 0",
    "for n in range(len({x}) % 2): pass",
    "if len({x}) > 1 and (n := 1): pass",
    "def f():\n    global n\n    if len({x}) > 1: n = 0\n    return {y}",
    "try: {x}[2]\nexcept Exception as {y}: pass",
]
FAILURES = ["raise ValueError({x})", "n = 0; 1 / 0; {x} = [{k}]", "{x}.append({k}); {y}.missing; n = 1"]
# Every container is numbered when first met, so equal pictures mean equal values and equal `is` relations.
PICTURE = """\
def picture(names):
    import builtins
    seen = {}
    def draw(value):
        if isinstance(value, int): return value
        if builtins.id(value) in seen: return ("again", seen[builtins.id(value)])
        seen[builtins.id(value)] = len(seen)
        kind = type(value).__name__
        if isinstance(value, dict): return kind, {key: draw(item) for key, item in value.items()}
        if isinstance(value, (list, tuple, collections.deque)): return kind, list(map(draw, value))
        if not hasattr(value, "items"): return kind
        return kind, type(value) in (Node, Slots, Box), len(type(value).__mro__), draw(value.items)
    return {name: draw(globals()[name]) for name in names if name in globals()}
"""
SHOW = f"picture({[*NAMES, 'n']})"


def write_modules(folder):
    for name, source in MODULES.items():
        (folder / f"{name}.py").write_text(source)


def generate(rng, *, failures=False):
    """Return the cells. Without `failures`, none raises, and none reads a name that it has deleted."""
    cells, ran = [START], [compile(START, "", "exec")]
    for _ in range(rng.randint(4, 7)):
        lines, wanted = [], rng.randint(1, 3)
        while len(lines) < wanted:
            x, y, z = rng.sample(NAMES[: rng.choice([4, len(NAMES)])], 3)
            fails = failures and rng.random() < 0.08
            line = rng.choice(FAILURES if fails else STATEMENTS).format(x=x, y=y, z=z, k=rng.randrange(100))
            if fails:
                lines.append(line)
                break
            if _runs([*ran, code := compile(line, "", "exec")]):
                lines.append(line)
                ran.append(code)
        cells.append("\n".join(lines))
    return cells


_BUILTINS = {name: value for name, value in vars(builtins).items() if name not in NAMES}


def _runs(codes):
    namespace = {"__name__": "__main__", "__builtins__": _BUILTINS}
    try:
        for code in codes:
            exec(code, namespace)
    except Exception:
        return False
    return True
