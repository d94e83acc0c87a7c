from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401
