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
