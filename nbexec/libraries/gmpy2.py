"""gmpy2: compiled code keeps its context, which has the precision and the rounding."""

from __future__ import annotations

from typing import Any

from nbexec.job_context import settings
from nbexec.job_context.standard_settings import Setting, Values

_OPTIONS = """
    precision real_prec imag_prec round real_round imag_round emax emin subnormalize allow_complex
    rational_division trap_underflow trap_overflow trap_inexact trap_invalid trap_erange trap_divzero
    """.split()  # noqa: SIM905


def _options(context: Any) -> Values:
    return {key: getattr(context, key) for key in _OPTIONS if hasattr(context, key)}


SETTING = Setting(
    lambda gmpy2: _options(gmpy2.get_context()),
    settings.for_each_key(lambda gmpy2, key, value: setattr(gmpy2.get_context(), key, value)),
    lambda gmpy2: _options(gmpy2.context()),
    bool,
)
