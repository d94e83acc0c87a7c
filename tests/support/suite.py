"""The conformance suite, with what needs a kernel."""

from nbexec.testing import BackendSuite
from tests.support.kernel import Kernel


class SuiteWithKernel(BackendSuite):
    def test_cells_follow_a_module_that_is_reloaded(self, options, scratch, home):
        """A backend that reuses a process must not reuse its modules."""
        defaults = {**options, "backend": getattr(options["backend"], "name", options["backend"])}
        (scratch / "lib.py").write_text("V = 1\n")
        with Kernel(scratch, env={"NBEXEC_HOME": str(home)}) as kernel:
            kernel.run(f"import importlib, lib, nbexec; nbexec.configure(**{defaults!r})")
            kernel.run("%%submit\na = lib.V")
            assert kernel.value("a") == 1
            (scratch / "lib.py").write_text("V = 22\n")
            kernel.run("importlib.reload(lib)")
            kernel.run("%%submit -n reloaded\nb = lib.V")
            assert kernel.value("b, nbexec.get_job('reloaded').backend") == (22, defaults["backend"])

    def test_a_cell_is_joined_at_its_breakpoint_stopped_and_debugged(self, options, scratch, home):
        defaults = {**options, "backend": getattr(options["backend"], "name", options["backend"])}
        with Kernel(scratch, env={"NBEXEC_HOME": str(home)}) as kernel:
            kernel.run(f"import nbexec, time; nbexec.configure(**{defaults!r}); seen = []")
            kernel.run(
                "%%submit -n cell\nseen.append(1)\nbreakpoint()\nprint('sle' + 'eps'); time.sleep(600)"
            )
            kernel.shows("paused at a breakpoint|cannot pause this job")
            if "cannot pause this job" in kernel.text:  # its node has a copy of the job
                assert kernel.value("nbexec.get_job('cell')._folder.start_of(1)['reachable']") is False
                return
            kernel.converse("%jobs debug cell", "seen.append(2)", "c")
            kernel.shows("sleeps")
            kernel.run("%jobs stop cell")
            assert kernel.value("seen") == [1, 2]
            assert "[1, 2, 1, 2]" in kernel.converse("%debug", "p seen * 2", "q").stdout
            kernel.run("%%submit --time 15s\nseen.append(3); time.sleep(600)")
            assert kernel.run("seen", check=False).error.startswith("JobTimeout")
            assert kernel.value("seen") == [1, 2, 3]
