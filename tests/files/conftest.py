from tests.cells.conftest import latch  # noqa: F401
from tests.support.kernels import kernel, own_kernel, prelude, shared_kernel  # noqa: F401
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401
