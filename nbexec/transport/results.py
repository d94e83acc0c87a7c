from nbexec.functions.results import load_result  # noqa: F401
