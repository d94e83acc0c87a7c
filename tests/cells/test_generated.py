"""Generated notebooks end with the same values and `is` relations, whichever cells are submitted."""

import os
import random

import pytest

from tests.cells import notebooks

NAMES = "abcde"
START = """\
class Node:
    def __init__(self, *items): self.items = list(items)
    def append(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def __getitem__(self, i): return self.items[i]
    def __setitem__(self, i, item): self.items[i] = item
def f(): return a
def push(target, item): target.append(item)
a, b, c, d, e, n = [0], [[1]], Node([2]), {0: [3]}, [4], 0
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
]
# Every container is numbered when first met, so equal pictures mean equal values and equal `is` relations.
PICTURE = """\
def picture(names):
    seen = {}
    def draw(value):
        if isinstance(value, int): return value
        if id(value) in seen: return ("again", seen[id(value)])
        seen[id(value)] = len(seen)
        if isinstance(value, dict): return {key: draw(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)): return type(value)(map(draw, value))
        return ("node", type(value) is Node, len(type(value).__mro__), draw(value.items))
    return {name: draw(globals()[name]) for name in names if name in globals()}
"""
SHOW = f"picture({[*NAMES, 'n']})"


def runs(cells):
    namespace = {}
    try:
        exec("\n".join(cells), namespace)
    except Exception:
        return None
    return namespace


def generate(rng):
    cells = [START]
    for _ in range(rng.randint(4, 7)):
        lines, wanted = [], rng.randint(1, 3)
        while len(lines) < wanted:
            x, y, z = rng.sample(NAMES, 3)
            line = rng.choice(STATEMENTS).format(x=x, y=y, z=z, k=rng.randrange(100))
            if runs([*cells, *lines, line]):
                lines.append(line)
        cells.append("\n".join(lines))
    return cells


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("NBEXEC_TEST_SEEDS", "0:60").split(":"))))
def test_generated_notebook(kernel, seed):
    rng = random.Random(seed)
    cells = generate(rng)
    expected = eval(SHOW, runs([*cells, PICTURE]))
    marked = [f"%%submit\n{cell}" if rng.random() < 0.6 else cell for cell in cells]
    print("\n---\n".join(marked))
    notebooks.run(kernel, [*marked, "%jobs wait", PICTURE], "pending", rng)
    assert kernel.value(SHOW) == expected
