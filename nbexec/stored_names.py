from nbexec.migrations import renames


def home(module: str, name: str) -> str:
    return (found if (found := renames.locate(module, name))[1] == name else (module, name))[0]
