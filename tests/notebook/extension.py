"""What the tests of the JupyterLab extension share."""

import json
import os

import nbformat

from nbexec.testing.gate import until
from tests.notebook.conftest import PRELUDE

SETUP = PRELUDE + "%load_ext nbexec"


def job_named(folder, name):
    def find():
        records = sorted(folder.glob("**/jobs/*/job.json"), key=os.path.getmtime)
        return [path.parent for path in records if json.loads(path.read_text())["name"] == name]

    until(find)
    return find()[-1]


def wait_for_end(job):
    until((job / "1.outcome.json").exists)


def saved_outputs(path, index):
    """A cell's outputs in the file. If it has a card, those that stand between the card's own."""
    saved = nbformat.read(path, as_version=4)
    nbformat.validate(saved)
    outputs = saved.cells[index].outputs
    own = [place for place, each in enumerate(outputs) if "nbexec" in each.get("metadata", {})]
    return [outputs[place] for place in range(own[0], own[-1]) if place not in own] if own else outputs
