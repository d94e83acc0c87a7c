"""Values to bytes and back.

Stored pickles name the `rebuild_*` and `fill_*` functions: they must stay importable from where they are.
"""
