"""Turns values into bytes and back, and pairs each object with its copy.

    value -> dumping.Dump -> a pickle, with large buffers in blobs -> loading.Loader -> copy

The pickler asks `adapters` how each type travels. Both sides number objects alike (`object_pairs`).
When something fails, `find_unpicklable` names the part, and a `tolerant` load gives the rest.
"""
