"""What only newer Pythons can write. CI runs these on the newest."""

import sys

import pytest

from tests.cells import notebooks

CASES = {
    "generics": (
        (3, 12),
        "class Box[T]:\n    item: T\ntype Pair[T] = tuple[T, Box[T]]\n"
        "def first[T](pair: Pair[T]) -> T: return pair[0]",
        "got = first((1, Box[int]())), Box.__type_params__[0].__name__, Pair.__value__.__origin__",
        "assert got == (1, 'T', tuple)",
    ),
    "annotations that are worked out late": (
        (3, 14),
        "import dataclasses, threading, typing\nlock = threading.Lock()\n"
        "@dataclasses.dataclass\nclass Node:\n    following: Node | None = None\n"
        "class Row(typing.TypedDict):\n    later: Undefined\ndef odd(x: 'A' | None): return Row(later=x)",
        "got = Node(Node()), odd(1), typing.get_type_hints(Node)",
        "assert got == (Node(Node()), {'later': 1}, {'following': Node | None})",
    ),
    "imports that have not been used yet": (
        (3, 15),
        "import decimal; decimal.getcontext().prec = 3\n"
        "lazy import fractions, xml.dom.minidom\nlazy from decimal import Decimal as D",
        "lazy import colorsys\nlazy from string import digits\n"
        "got = str(fractions.Fraction(2, 4)), xml.dom.minidom.Node.TEXT_NODE, str(D(1) / 3)",
        "assert (got, colorsys.ONE_THIRD, digits[-1]) == (('1/2', 3, '0.333'), 1 / 3, '9')",
    ),
    "sentinels": (
        (3, 15),
        "UNSET = sentinel('UNSET', repr='<unset>')\ndef pick(x=UNSET): return x is UNSET",
        "DONE = sentinel('DONE'); got = [UNSET, DONE, pick(), repr(UNSET), UNSET.__module__]",
        "assert got[0] is UNSET and got[1] is DONE and got[2:] == [True, '<unset>', '__main__'], got",
    ),
    "frozen dicts": (
        (3, 15),
        "rows = []; config = frozendict(rows=rows)",
        "config['rows'].append(1); got = config | {'n': 2}",
        "assert rows == [1] and got['rows'] is rows and type(got) is frozendict",
    ),
    "a pool that forks, where that is no longer the default": (
        (3, 10),
        "import multiprocessing\nmultiprocessing.set_start_method('fork', force=True)\n"
        "def square(x): return x * x",
        "with multiprocessing.Pool(2) as pool: got = pool.map(square, range(3))\ndel pool",
        "assert got == [0, 1, 4]",
    ),
    "iterators that pickle no longer takes": (
        (3, 10),
        "import itertools\nids = itertools.count(5, 2); next(ids)",
        "got = next(ids)",
        "assert (got, next(ids)) == (7, 9)",
    ),
}


@pytest.mark.kernel_matrix
@pytest.mark.parametrize("name", [name for name, (since, *_) in CASES.items() if sys.version_info >= since])
def test_notebook(kernel, name):
    _, setup, submitted, check = CASES[name]
    notebooks.run(kernel, [setup, f"%%submit\n{submitted}", check], "pending")
