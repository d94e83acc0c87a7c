"""Works on a notebook over several kernels, and checks that no job is repeated without a reason."""

import json
import re

REASON = re.compile(r"Runs again|Did not rejoin|Runs, since")


class Days:
    """Has the notebook's cells. With `has_ids`, each keeps its id, as in JupyterLab."""

    def __init__(self, kernel, cells, *, has_ids=True):
        self.kernel, self.cells, self.has_ids = kernel, list(cells), has_ids
        self.story, self._ran, self._is_resuming = [], {}, False

    def save(self, path):
        cells = [
            {"cell_type": "code", "id": f"cell-{at:04}", "source": each} for at, each in enumerate(self.cells)
        ]
        path.write_text(json.dumps({"cells": cells}))

    def restart(self, *, kill=True):
        self.story.append("# restart")
        self.kernel.restart(kill=kill)
        self._is_resuming = False

    def resume(self):
        self._is_resuming = True
        self.story += ["%jobs resume", said := self.kernel.run("%jobs resume").stdout]
        return said

    def run_all(self, stop=None):
        """Run the cells from the top. Return what each submitted one said that has started a job."""
        started = {}
        for at, code in enumerate(self.cells[:stop]):
            before = self._jobs()
            cell = self.kernel.run(code, cell_id=f"cell-{at:04}" if self.has_ids else None)
            self.story.append(code)
            if code.startswith("%%submit") and self._jobs() - before:
                cards = (each["data"] for each in cell.outputs if each["type"] == "display_data")
                lines = (line for card in cards for line in card.get("text/plain", "").splitlines())
                started[at] = next(filter(REASON.match, lines), "")
                self.story.append(f"# {started[at] or 'a new job'}")
                is_repeat = self._ran.get(at) == code
                assert started[at] or not (is_repeat or self._is_resuming), str(self)
            self._ran[at] = code
        return started

    def _jobs(self):
        return set((self.kernel.folder / ".nbexec").glob("jobs/*"))

    def __str__(self):
        return "\n---\n".join(self.story)
