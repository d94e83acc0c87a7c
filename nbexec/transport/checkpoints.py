from nbexec.worker.checkpoints import load, save  # noqa: F401
