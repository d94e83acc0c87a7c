"""Triton: a kernel travels as its function and options, and each process compiles it for its own GPU."""

from __future__ import annotations

from typing import Any

from nbexec.serialization.kinds import Adapter, Kind


def _reduce_kernel(kernel: Any) -> Any:
    spared = kernel.do_not_specialize, kernel.do_not_specialize_on_alignment
    options = kernel.debug, kernel.noinline, kernel._repr, kernel.launch_metadata
    return type(kernel), (kernel.fn, kernel.version, *spared, *options)


class _Kernels(Adapter):
    def children(self, value: Any) -> list[Any]:
        return [value.fn]


ADAPTERS = {"JITFunction": _Kernels(Kind.HOLDER, _reduce_kernel)}
NOT_CARRIED = r"triton\.(runtime|compiler|backends)\."
