from tests.notebook.conftest import kernel, own_kernel, prelude, resume, run, shared_kernel  # noqa: F401
