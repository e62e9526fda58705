"""The connectome in a walk: how observations drive its cells, and how PFL3 activity is read."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from .connectome import Connectome, find_cells
from .connectome_tables import Interfaces
from .engine import Precision, make_engine
from .observation import compute_log_depth

NEURAL_STEPS = 10  # per action, of 10 ms each
LAMINA_DRIVE = 0.5  # photoreceptors inhibit, so the lamina needs a drive for them to lower
MAX_BATCH_RATES = 25_000_000  # cells x cases, which bounds the memory of a large split
MAX_BATCH_SIZE = 2_048


@dataclass(frozen=True)
class Brain:
    """A connectome with its calibration and lesions. `create_state` starts a simulation."""

    connectome: Connectome
    thresholds: np.ndarray  # (24,) of the PFL3 cells; no other cell has one
    scales: np.ndarray  # (24,) factors from a PFL3 rate to its activity, whose mean is 0.1
    pfl3_weights: csr_array | None = None  # V3's tuned rows, which replace the anatomical ones
    device: str = "cpu"
    connected: bool = True  # false sets all weights between cells to zero
    silenced: tuple[str, ...] = ()  # selectors of lesioned cells
    precision: Precision = "auto"  # passed to `make_engine`
    background_input: np.ndarray | None = None  # (cells,) constant added to each cell's input

    @property
    def max_batch_size(self) -> int:
        return int(np.clip(MAX_BATCH_RATES // self.connectome.cell_count, 1, MAX_BATCH_SIZE))

    def create_state(self, batch: int) -> BrainState:
        return BrainState(self, batch)


class BrainState:
    """The firing rates of a brain for `batch` cases, starting at zero."""

    def __init__(self, brain: Brain, batch: int) -> None:
        self._brain = brain
        self.cells = brain.connectome.interfaces
        tuned_weights = brain.pfl3_weights
        self.engine = make_engine(
            brain.connectome,
            inputs=get_input_cells(self.cells),
            batch=batch,
            device=brain.device,
            replaced_rows=None if tuned_weights is None else (self.cells.pfl3, tuned_weights),
            connected=brain.connected,
            precision=brain.precision,
        )
        self.silence(brain.silenced)

    def silence(self, selectors: tuple[str, ...]) -> None:
        """Lesion the cells that `selectors` match from now on, and restore all others."""
        brain = self._brain
        bias = np.zeros(brain.connectome.cell_count, np.float32)
        bias[self.cells.lamina] = LAMINA_DRIVE
        # A negative threshold offsets recurrent inhibition, so it is removed with the weights.
        bias[self.cells.pfl3] = -(brain.thresholds if brain.connected else brain.thresholds.clip(0))
        if brain.background_input is not None:
            bias += brain.background_input
        for selector in selectors:
            bias[find_cells(brain.connectome, selector)] = -np.inf
        self.engine.set_bias(bias)

    def advance(self, depth: np.ndarray, headings: np.ndarray, cues: np.ndarray) -> np.ndarray:
        """Run one action's steps on the drive of `encode_drive`. Return (cases, 24) activity."""
        self.engine.advance(encode_drive(self.cells, depth, headings, cues), NEURAL_STEPS)
        return self.engine.rates(self.cells.pfl3) * self._brain.scales

    def keep_cases(self, mask: np.ndarray) -> None:
        """Remove the cases for which the boolean `mask` is false."""
        self.engine.keep(mask)

    def reset(self, mask: np.ndarray) -> None:
        """Set the rates to zero in the cases for which the boolean `mask` is true."""
        self.engine.reset(mask)


class NoBrain:
    """The stateless control that passes heading and cue directly to the motor network."""

    max_batch_size = MAX_BATCH_SIZE

    def create_state(self, batch: int) -> NoBrain:
        return self

    def advance(self, depth: np.ndarray, headings: np.ndarray, cues: np.ndarray) -> np.ndarray:
        """Return the (cases, 4) cosines and sines, shifted and scaled like PFL3 activity."""
        components = [np.cos(headings), np.sin(headings), np.cos(cues), np.sin(cues)]
        return 0.1 * (1 + np.stack(components, axis=1, dtype=np.float32))

    def keep_cases(self, mask: np.ndarray) -> None:
        pass


def get_input_cells(interfaces: Interfaces) -> np.ndarray:
    """Return the cells that a walk drives, in the order of the columns of `encode_drive`."""
    return np.concatenate([interfaces.epg, interfaces.fc2, interfaces.retina])


def encode_drive(
    interfaces: Interfaces, depth: np.ndarray, headings: np.ndarray, cues: np.ndarray
) -> np.ndarray:
    """Return the (cases, inputs) float32 drive.

    `depth` is (cases, height, width) in meters. `headings` and `cues` are (cases,) radians.
    """
    drives = [
        _encode_angles(interfaces.epg_angles, headings),
        _encode_angles(interfaces.fc2_angles, cues),
        1 - compute_log_depth(depth.reshape(len(depth), -1)[:, interfaces.retina_pixels]),
    ]
    return np.concatenate(drives, axis=1, dtype=np.float32)


def _encode_angles(preferred_angles: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the (cases, cells) rectified cosine tuning of cells to `angles`, in radians."""
    differences = preferred_angles.astype(np.float32) - angles.astype(np.float32)[:, None]
    return np.maximum(np.cos(differences), 0)
