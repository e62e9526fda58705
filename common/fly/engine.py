"""The rate model of a connectome, for a batch of independent cases.

Each 10 ms step is r += relaxation * (relu(W r + drive + bias) - r), over every cell and every edge.
"""

from typing import Literal, Protocol

import numpy as np
from scipy.sparse import csr_array, vstack

from .connectome import Connectome
from .engine_events import MAX_GAIN, EventEngine
from .engine_float import BlockEngine, SerialEngine

MAX_SMALL_GRAPH_EDGES = 500_000  # up to here, a block's rates stay in the CPU's caches
MAX_SERIAL_BATCH = 16  # with more cases, float32 blocks are faster on a large graph too

type Precision = Literal["auto", "float32"]


class Engine(Protocol):
    """Rates start at zero. A mask has one boolean for each case."""

    @property
    def batch(self) -> int: ...

    def set_bias(self, bias: np.ndarray) -> None:
        """Add (cells,) `bias` to the input in every case from now on. -inf silences a cell."""

    def advance(self, drive: np.ndarray, steps: int = 10) -> None:
        """Take `steps` steps with a constant `drive` of shape (batch, inputs)."""

    def rates(self, cells: np.ndarray) -> np.ndarray:
        """Return a (batch, cells) float32 copy. `cells` holds indices or is a boolean mask."""

    def reset(self, mask: np.ndarray) -> None:
        """Set the rates of the cases in `mask` to zero."""

    def keep(self, mask: np.ndarray) -> None:
        """Remove the cases outside `mask`, so that they no longer cost time."""


def make_engine(
    connectome: Connectome,
    *,
    inputs: np.ndarray,
    batch: int,
    device: str = "cpu",
    replaced_rows: tuple[np.ndarray, csr_array] | None = None,
    connected: bool = True,
    precision: Precision = "auto",
) -> Engine:
    """Return an engine for `batch` cases, whose drive goes to the cells in `inputs`.

    `replaced_rows` holds some cells and the (len(cells), all cells) weights onto them, which
    replace the connectome's. If `connected` is false, all weights are zero. With `precision="auto"`
    a large graph on the CPU propagates rounded rates, with errors below 2e-4 of the largest rate.
    "float32" is slower, and resolves weaker effects.
    """
    cell_count = connectome.cell_count
    if precision not in ("auto", "float32"):
        raise ValueError(f"precision is {precision!r}; expected 'auto' or 'float32'")
    inputs = _validate_cells(inputs, cell_count, "inputs")
    rows, row_weights = replaced_rows or (np.empty(0, np.int64), csr_array((0, cell_count)))
    rows = _validate_cells(rows, cell_count, "replaced_rows")
    if row_weights.shape != (len(rows), cell_count):
        raise ValueError(
            f"replaced_rows has weights of shape {row_weights.shape}; "
            f"expected {(len(rows), cell_count)}"
        )
    replaced_rows = rows, csr_array(row_weights)

    if device == "cpu" and connected and connectome.edge_count > MAX_SMALL_GRAPH_EDGES:
        if precision == "auto" and connectome.gain <= MAX_GAIN:
            return EventEngine(connectome, inputs, batch, replaced_rows)
        if batch <= MAX_SERIAL_BATCH:
            return SerialEngine(connectome, inputs, batch, replaced_rows)
    if device == "cuda" and connected:
        from ..devices import has_triton

        if has_triton():
            from .engine_triton import TritonEngine

            return TritonEngine(connectome, inputs, batch, replaced_rows)

    weights = csr_array((cell_count, cell_count))
    if connected:
        row_indices = np.arange(cell_count)
        row_indices[rows] = cell_count + np.arange(len(rows))
        weights = vstack([connectome.build_weight_matrix(), row_weights], "csr")[row_indices]
    if device == "cpu":
        return BlockEngine(weights, inputs, batch, connectome.relaxation)
    from .engine_torch import TorchEngine

    return TorchEngine(weights, inputs, batch, connectome.relaxation, device)


def _validate_cells(cells: np.ndarray, cell_count: int, name: str) -> np.ndarray:
    """Return distinct non-negative indices for `cells`, which are indices or a boolean mask."""
    indices = np.arange(cell_count)[cells]
    if len(np.unique(indices)) < len(indices):
        raise ValueError(f"{name} holds a cell twice")
    return indices
