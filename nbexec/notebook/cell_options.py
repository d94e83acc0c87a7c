"""A cell's options come from the defaults, then its `#SBATCH` lines, then its flags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbexec.configuration import config, options
from nbexec.configuration.options import Options


def resolve(flags: Mapping[str, Any], source: str) -> tuple[Options, list[str]]:
    """Return a cell's options, and the notes for its card."""
    asked = config.resolve(flags)
    if "#SBATCH" not in source:
        return asked, []
    from nbexec.backends.slurm import directives

    if not (lines := directives.lines(source)):
        return asked, []
    if asked.backend != "slurm":
        return asked, [f"The #SBATCH lines are unused, since the backend is {asked.backend}, not slurm."]
    own, notes = directives.options(lines, flags)
    given = options.parse(flags)
    backend = {"backend": given.pop("backend")} if "backend" in given else {}  # it may name a profile
    return config.combine([backend, options.parse(own, where="In an #SBATCH line: "), given]), notes
