import pytest

DRAW = """
import random, numpy as np
def draw(_=None):
    return random.random(), float(np.random.rand())
"""


def test_each_job_and_item_has_its_own_numbers_and_the_kernel_does_not_advance(kernel):
    kernel.run(DRAW + "random.seed(1); np.random.seed(1); plain = draw(); random.seed(1); np.random.seed(1)")
    kernel.run(
        "got = [nbexec.submit(draw).result() for _ in 'ab'] + list(nbexec.Executor().map(draw, range(40)))"
    )
    got = kernel.value("got + [plain]")
    assert len({number for pair in got for number in pair}) == 2 * 43
    assert kernel.value("draw() == plain")


def test_running_again_from_a_seed_repeats_only_that_generator(kernel):
    kernel.run(DRAW)
    runs = []
    for _ in range(2):
        kernel.run("np.random.seed(5); random.random()")
        runs.append(kernel.value("[nbexec.submit(draw).result() for _ in 'ab']"))
    (python, numpy), (python_again, numpy_again) = (zip(*run, strict=True) for run in runs)
    assert numpy == numpy_again
    assert len({*python, *python_again}) == 4


def test_a_library_that_only_the_job_imports_is_seeded_too(own_kernel):
    own_kernel.run("import random\ndef late():\n    import numpy\n    return float(numpy.random.rand())")
    numbers = []
    for seed in (3, 3, 4):
        own_kernel.run(f"random.seed({seed})")
        numbers.append(own_kernel.value("nbexec.submit(late).result()"))
    assert numbers[0] == numbers[1] != numbers[2]


def test_the_cache_compares_only_the_streams_that_were_drawn_from(kernel):
    kernel.run(
        "import random, numpy as np\ncached = nbexec.Executor(cache=True)\ndef f(): return np.random.rand()"
    )

    def hit(before):
        kernel.run(before)
        kernel.run("job = cached.submit(f); job.result()")
        return kernel.value("job.as_dict()['cached_from'] is not None")

    assert [hit("np.random.seed(77)"), hit("pass"), hit("np.random.seed(77); random.random()")] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("method", ["map", "sweep"])
def test_a_generator_that_every_item_gets_a_copy_of_is_warned_of(kernel, method):
    kernel.run("import numpy as np; rng = np.random.default_rng(0); ex = nbexec.Executor()")
    said = kernel.run(f"ex.{method}(lambda _: rng.random(), range(8))").stderr
    assert "same random generator" in said and "`rng`" in said
    assert not kernel.run(f"ex.{method}(lambda own: own.random(), rng.spawn(2))").stderr


def test_a_draw_that_keeps_half_of_a_pair_is_no_seed(own_kernel):
    own_kernel.run("import random; from nbexec.job_context import seeded; random.gauss(0, 1)")
    assert "random" not in own_kernel.value("list(seeded.names())")
    own_kernel.run("random.seed(1)")
    assert "random" in own_kernel.value("list(seeded.names())")
