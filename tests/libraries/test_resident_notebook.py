"""The example that tunes a pretrained model on a resident. It downloads that model."""

import re

import nbformat
import pytest

from tests.install.test_examples import ROOT
from tests.libraries.test_notebooks import need_libraries
from tests.support.kernel import Kernel

SIMILARITY = """\
from transformers import AutoModel
model = AutoModel.from_pretrained(NAME)
model.load_state_dict(torch.load("tuned.pt"))
here = (embed(questions) * embed(answers)).sum(1).mean().item()"""


@pytest.mark.libraries
def test_a_model_is_tuned_there_across_a_restart_and_comes_home(tmp_path):
    cells = nbformat.read(ROOT / "notebooks/resident.ipynb", 4).cells
    need_libraries([cell.source for cell in cells if cell.cell_type == "code"])
    printed = ""
    with Kernel(tmp_path, load=False, env={"XDG_CONFIG_HOME": str(tmp_path)}) as kernel:
        try:
            for cell in cells:
                if cell.cell_type == "code":
                    ran = kernel.run(cell.source, cell_id=cell.id)
                    printed += ran.stdout
                    assert "nbexec: " not in ran.stderr
                elif "## Restart the kernel" in cell.source:
                    kernel.restart(kill=True)
            before, after = map(float, re.findall(r"similarity \w+: (\S+)", printed))
            assert before < 0.5 < 0.8 < after and "held there: model tokenizer" in printed
            assert kernel.value("len(__import__('nbexec').residents())") == 1
            kernel.run(SIMILARITY)
            assert kernel.value("here") == pytest.approx(after, abs=0.01)
        finally:
            kernel.restart(kill=True, load=True)
            kernel.reset()
