"""The simulations' notebooks run from top to bottom."""

import nbformat
import pytest
from nbclient import NotebookClient

from common.paths import ROOT


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("train_a_policy", "PPO_tuned minus BFS is -0."),
        ("use_an_actor", "100 of 100 returns equal the stored ones"),
    ],
)
def test_notebook_executes(name, expected_text, tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    monkeypatch.setenv("DECISION_LAB_WORKSPACE", str(tmp_path))
    NotebookClient(notebook).execute(cwd=ROOT / "notebooks")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert expected_text in text
    assert "error:" not in text  # %run reports a script's failure without raising
    assert any(key.startswith("image/") for output in outputs for key in output.get("data", {}))
