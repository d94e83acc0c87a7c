from nbexec.serialization.results import load_result  # noqa: F401
