"""Carries the changes that `tracking` finds in modules and classes, to a job and back.

    at a submit, and at a cell's end: observing -> selection, by the `rule` -> packing
    (`outgoing` does this for the kernel, within the job's `extent`)
    on the other side, once it has imported that module: applying -> objects/patches

`earlier` finds what was changed before nbexec was loaded, and `hidden` announces what no comparison sees.
"""
