"""Runs a whole notebook as a job, for `nbexec run`.

    runner -> cell_loop (papermill) -> a kernel, set up by `in_kernel` -> its cells' jobs, on their backends
                  |                                                              |
             output_file  <---------------- job_outputs  <---------------- their folders

The kernel only says which jobs a cell has started (`widgets/relayed.py`), and goes on to the next cell.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nbexec.store import JobFolder


def load_output_path(folder: JobFolder, bind: Any = None) -> Path:
    """Return a run's result, which is the notebook that it wrote."""
    return Path(folder.record.meta.output)
