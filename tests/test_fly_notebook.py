import re

import nbformat
from nbclient import NotebookClient

from common.paths import ROOT


def test_fly_notebook_shows_what_its_text_claims():
    notebook = nbformat.read(ROOT / "notebooks/walk_the_fly.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook).execute(cwd=ROOT / "notebooks")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "intact: 8 of 8 goals" in text
    assert re.search(r"EPG silenced: [0-2] of 8 goals", text)
    assert float(re.search(r"correlation: (\S+)", text)[1]) > 0.8
    assert len([output for output in outputs if "image/png" in output.get("data", {})]) == 2
