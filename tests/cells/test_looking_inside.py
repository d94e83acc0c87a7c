"""peek, stack, the debugger, and the names of cells in tracebacks."""

import re

import pytest

pytestmark = pytest.mark.kernel_matrix


@pytest.fixture
def prelude():
    return "import ctypes, nbexec, os, threading, time"


def number_of(cell):
    return cell.reply["execution_count"]


def test_peek_gives_copies_of_variables_and_of_the_users_locals(kernel, latch):
    waiting = "".join(f"\n    {line}" for line in str(latch).splitlines())
    kernel.run(
        f"class Box: pass\ndef train(box):\n    epoch, losses = 7, 'inner'\n    open('in', 'w'){waiting}"
    )
    kernel.run("%%submit -n 'my job'\nlosses, box, lock = [3, 2, 1], Box(), threading.Lock()\ntrain(box)")
    kernel.until((kernel.folder / "in").exists)
    kernel.run("job = nbexec.get_job('my job'); job.peek('losses').clear()")
    assert kernel.value("job.peek('[x * epoch for x in losses]'), type(job.peek('box')) is Box") == (
        [21, 14, 7],
        True,
    )
    assert "{'$a': '#'}" in kernel.run("%jobs peek 'my job' {'$a': '#'} if losses else 0").text
    for expression, said in {
        "lock": "`lock` is of type .*lock.*its repr",
        "nothing": "NameError.*once it has set them",
        "1 +": "SyntaxError",
        "__import__('sys').exit(3)": "JobFailed.*sys.exit",
    }.items():
        assert re.search(said, kernel.run(f"job.peek({expression!r})", check=False).error)
    assert (
        "gave no answer in 0.2 s"
        in kernel.run("job.peek('__import__(\"time\").sleep(60)', 0.2)", check=False).error
    )
    assert kernel.value("job.peek('epoch')") == 7
    latch.open()
    assert kernel.value("losses") == [3, 2, 1]
    assert "it has ended (done)" in kernel.run("job.peek('1')", check=False).error
    assert not kernel.value(
        "[p.name for p in job.folder.iterdir() if p.name.startswith(('question', 'answer'))]"
    )


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["lock released", "lock held"])
def test_stack_and_stop_while_it_hangs_in_compiled_code(kernel, library):
    helper = kernel.run(f"""def hang():
    libc, mutex = ctypes.{library}(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex); libc.creat(b"in", 0o600); libc.pthread_mutex_lock(mutex)""")
    cell = kernel.run("%%submit -n stuck\nx = 1\nhang()")
    kernel.until((kernel.folder / "in").exists)
    stack = kernel.run("%jobs stack stuck").stdout
    assert re.search(
        rf"In\[{number_of(cell)}\], line 3\n.*In\[{number_of(helper)}\], line 3, in hang", stack, re.S
    )
    assert not re.search("ipykernel|nbexec/|IPython", stack)
    assert "has not yielded" in kernel.run("%jobs stop stuck").stdout
    kernel.shows("compiled code.*Cancel ends it now")
    assert kernel.value("nbexec.get_job('stuck').cancel()")


FAILING = """def step(batch, scale=2):
    lock, huge, alias = threading.Lock(), bytearray(70 << 20), batch
    return batch[5] * scale + OFFSET"""


@pytest.mark.parametrize(
    "met", ["%jobs wait", "y", "nbexec.get_job('bad').wait()", "nbexec.get_job('bad').result()"]
)
def test_debug_opens_the_failed_jobs_frames(kernel, met):
    kernel.run("1 / 0", check=False)
    helper = kernel.run(f"OFFSET = 40\n{FAILING}")
    cell = kernel.run("%%submit -n bad\ndata = [1, 2, 3]\ny = step(data)")
    kernel.run(met, check=False)
    lines = (
        "p sum(batch) * 1000 + OFFSET, alias is batch",
        "lock",
        "huge",
        "args",
        "ll",
        "up",
        "p data * 2",
        "q",
    )
    said = kernel.converse("%debug", *lines).text
    assert "(6040, True)" in said and "[1, 2, 3, 1, 2, 3]" in said and "scale = 2" in said
    assert re.search(r"lock object.*cannot be pickled.*bytearray.*64 MiB", said, re.S)
    assert f"In[{number_of(helper)}]>(4)step()" in said and f"In[{number_of(cell)}]>(3)<module>()" in said
    assert "y = step(data)" in said and "ipykernel_" not in said
    kernel.run("def own(mine): mine / 0\nown(77)", check=False)
    assert "154" in kernel.converse("%debug", "p mine * 2", "q").stdout
    assert "6" in kernel.converse("%jobs debug bad", "p sum(batch)", "c").stdout


@pytest.mark.parametrize("magic", ["%debug", "%jobs debug slow"])
def test_debug_waits_for_a_job_that_has_shown_its_traceback_and_still_saves(kernel, magic):
    kernel.run("class Slow:\n    def __reduce__(self): time.sleep(1); return list, ()")
    kernel.run("1 / 0", check=False)
    kernel.run(f"%%submit -n slow\nslow, mine = Slow(), 21\nraise ValueError('wrong for ' + {magic!r})")
    kernel.shows(f"wrong for {magic}")  # the card of an earlier test's job may still be updated
    assert "42" in kernel.converse(magic, "p mine * 2", "q").stdout


def test_debug_after_a_function_and_after_wait(kernel):
    kernel.run(f"OFFSET = 0\n{FAILING}")
    kernel.run("nbexec.submit(step, [111]).result()", check=False)
    assert "[111, 111]" in kernel.converse("%debug", "p batch * scale", "q").stdout
    kernel.run("%%submit --wait\nstep([222])", check=False)
    assert "[222, 222]" in kernel.converse("%debug", "p batch * scale", "q").stdout
    kernel.run("%%submit -n crashed\nos._exit(3)")
    assert (
        "no frames to debug"
        in kernel.run("nbexec.get_job('crashed').wait()\n%jobs debug crashed", check=False).error
    )


@pytest.mark.parametrize("pause", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_a_breakpoint_pauses_the_job_until_someone_joins(kernel, pause):
    cell = kernel.run(f"%%submit -n paused\ntotal = 0\nfor n in (10, 20):\n    {pause}\n    total += n")
    kernel.shows(rf"paused at a breakpoint in Cell In\[{number_of(cell)}\], line [45]")
    assert "%jobs debug" in kernel.run("total", check=False).error
    assert kernel.value("nbexec.get_job('paused').peek('n')") == 10
    said = kernel.converse(
        "%jobs debug paused", "p n * 3", "where", "total = 1000", "c", "p n * 3", "next", "c"
    ).stdout
    assert re.search(r"30\n.*60\n", said, re.S) and not re.search("nbexec/|IPython|<cell", said)
    assert kernel.value("total") == 1030


def test_a_paused_job_can_be_left_and_stopped(kernel):
    kernel.run("%%submit -n left\nbefore = 1\nbreakpoint()\nafter = 2")
    kernel.shows("paused at a breakpoint")
    cell = kernel.start("%jobs debug left")
    kernel.until(kernel.client.stdin_channel.msg_ready)
    kernel.client.stdin_channel.get_msg()
    kernel.interrupt()
    assert "Left the debugger" in kernel.finish(cell).stdout
    kernel.run("%jobs stop left")
    assert kernel.value("before, 'after' in globals(), str(nbexec.get_job('left').state)") == (
        1,
        False,
        "cancelled",
    )


def test_with_wait_a_breakpoint_gives_its_prompt_in_the_cell(kernel):
    assert "42" in kernel.converse("%%submit --wait\nx = 6\nbreakpoint()\ny = x", "p x * 7", "c").stdout
    assert kernel.value("y") == 6
    assert "paused" in kernel.run("%%submit\nbreakpoint()\nz = 1", headless=True, check=False).error
    kernel.run("%%submit --wait --env PYTHONBREAKPOINT=0\nbreakpoint()")


def test_with_wait_a_job_that_pauses_before_the_cell_follows_it_is_joined_too(own_kernel):
    own_kernel.run("""
from nbexec.notebook import submitting
from nbexec.testing.gate import until
def late(session, submission, follow=submitting._follow):
    until(lambda: "paused" in submission.target.reason)
    follow(session, submission)
submitting._follow = late
""")
    code = "%%submit --wait\nx = 6\nbreakpoint()\ny = x"
    assert "42" in own_kernel.converse(code, "p x * 7", "c").stdout
    assert own_kernel.value("y") == 6
    assert "paused" in own_kernel.run(code, headless=True, check=False).error


def test_tracebacks_name_cells_and_lines_as_the_notebook_does(kernel):
    helper = kernel.run("def outer(f):\n    return f()")
    maker = kernel.run("%%submit\n\ndef inner():\n    raise ValueError('deep')")
    kernel.run("inner")
    cell = kernel.run("%%submit -n traced\nx = 1\nouter(inner)")
    frames = [(number_of(cell), 3), (number_of(helper), 2), (number_of(maker), 4)]
    pattern = ".*".join(rf"Cell In\[{number}\], line {line}\b" for number, line in frames)
    kernel.shows(r"ValueError")
    events = kernel.value(
        "(nbexec.get_job('traced').wait() and nbexec.get_job('traced').folder / '1.events').read_text()"
    )
    for text in (kernel.run("x", check=False).error, re.sub(r"\\u001b\[[\d;]*m", "", events)):
        assert re.search(pattern, text, re.S) and not re.search("ipykernel_|<cell", text), text
    for code in ("outer(inner)", "nbexec.submit(outer, inner).result()"):
        assert re.search(pattern.partition(".*")[2], kernel.run(code, check=False).error, re.S)


def test_peek_knows_the_notebooks_names_for_what_the_job_has(kernel, latch):
    kernel.run(
        "import statistics as st; from math import hypot; losses, old = [], [9]; run = {'losses': losses}"
    )
    kernel.run(f"%%submit -n train\nrun['losses'] += 3, 4\nopen('in', 'w')\n{latch}\nold = [1]")
    kernel.until((kernel.folder / "in").exists)
    assert "(3.5, 5.0)" in kernel.run("%jobs peek train st.mean(losses), hypot(*losses)").text
    assert "NameError" in kernel.run("%jobs peek train old", check=False).error
    latch.open()
    assert kernel.value("old, losses") == ([1], [3, 4])
