"""PBS, LSF, Flux, Cobalt and others, through PSI/J."""

from nbexec.backends.psij.backend import PsijBackend

__all__ = ["PsijBackend"]
