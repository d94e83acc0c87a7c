"""Carries what has changed in modules and classes, to a job and back.

    each import -> imports -> baseline: what every object that the module made holds
    at submit, and at a cell's end: differences -> selection, with bookkeeping and first_use -> packing
    (`outgoing` does this for the kernel, within the job's `extent`)
    on the other side, once it has imported that module: applying -> writing

`constants` gives a job what the user's modules computed at import. `earlier` finds what was changed before
nbexec was loaded.
"""
