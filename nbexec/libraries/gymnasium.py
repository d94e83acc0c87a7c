"""Gymnasium: an environment pickles as its constructor's arguments, which would put it back at its start."""

from nbexec.serialization.left_out import WithAttributes


class _Environments(WithAttributes):
    starts_anew = True


ADAPTERS = {"EzPickle": _Environments()}
