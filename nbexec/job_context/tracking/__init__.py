"""Knows each module as its import left it. `import nbexec` loads this package, so it stays light.

    import_hook -> imports -> baseline: what every object that a module owns held, found by `walking`
    a later look at those objects -> differences

The one `tracker` holds all of that. `origins` tells whose a module is, and `constants` gives a job what the
user's modules computed at import.
"""
