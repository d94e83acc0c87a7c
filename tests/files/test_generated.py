"""A generated notebook ends with a plain run's folder and values, or with a warning and no byte lost.

NBEXEC_TEST_SEEDS=0:500 runs more of them.
"""

import os
import random
import re

import pytest

from tests.files import generator

SEEDS = range(*map(int, os.environ.get("NBEXEC_TEST_SEEDS", "0:8").split(":")))
VALUES = "{k: v for k, v in vars(__import__('__main__')).items() if k[1:].isdigit() and k[0] == 'v'}"
UNOBSERVED = " --env NBEXEC_TRACE=0"


def run(kernel, folder, cells, flags):
    """Run up to the first warning or error. Return how many cells ran, the values, and what was said."""
    generator.fill(folder)
    kernel.reset(folder)
    kernel.run(generator.PRELUDE)
    said, count = [], 0
    for code, is_submitted in cells:
        magic = f"%%submit {flags}\n" * (is_submitted and flags is not None)
        cell = kernel.run(magic + code, check=flags is None)
        count += 1
        if said := [*re.findall(r"nbexec: .*", kernel.text), *filter(None, [cell.error])]:
            break
    said += filter(None, [kernel.run("%jobs wait", check=False).error])
    kernel.run(
        ", ".join(re.findall(r"\b(v\d+) =", "\n".join(code for code, _ in cells[:count]))), check=False
    )
    return count, kernel.value(VALUES), sorted({*said, *re.findall(r"nbexec: .*", kernel.text)})


def check(kernel, tmp_path, flags, times=1):
    quiet = 0
    for seed in SEEDS:
        cells = generator.generate(random.Random(f"{seed}{flags}"))
        cells = [*cells, ("%jobs wait", False), *cells] if times == 2 else cells
        plain, submitted = tmp_path / f"plain{seed}", tmp_path / f"submitted{seed}"
        count, values, said = run(kernel, submitted, cells, flags.format(f"r{os.urandom(4).hex()}"))
        _, expected, _ = run(kernel, plain, cells[:count], None)
        story = "\n---\n".join([f"seed {seed}", *("%%submit\n" * each + code for code, each in cells), *said])
        if said:
            assert generator.tokens(plain) <= generator.tokens(submitted), story
        else:
            assert (values, generator.picture(submitted)) == (expected, generator.picture(plain)), story
            quiet += 1
    assert quiet >= len(SEEDS) // (4 * times), "Warnings must not be the rule."


@pytest.mark.parametrize("flags", ["", "--on {}"])
def test_here(kernel, tmp_path, flags):
    check(kernel, tmp_path, flags)


@pytest.mark.parametrize("flags", ["", UNOBSERVED])
def test_twice_with_the_cache(kernel, tmp_path, flags):
    check(kernel, tmp_path, f"--cache{flags}", times=2)


@pytest.mark.ssh
@pytest.mark.parametrize(("flags", "times"), [("", 1), (" --on {}", 1), (" --cache", 2), (UNOBSERVED, 1)])
def test_behind_host(sshd, own_kernel, tmp_path, flags, times):
    check(own_kernel, tmp_path, f"--host cluster{flags}", times)
