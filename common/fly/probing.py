"""Open-loop probes of a brain, and the sub-circuit that answers them in place of a large graph."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from tqdm import tqdm

from .brain import Brain
from .connectome import Connectome, extract_subcircuit
from .environment import ACTION_S, MAX_TURN_RATE, World, wrap_angles
from .navmesh import load_map
from .observation import FAR_M, IMAGE_HEIGHT, IMAGE_WIDTH

PROBE_BATCH_SIZE = 128
JUMP_INTERVAL = 4  # actions; between jumps, heading and cue drift as they do in an episode
MAX_UNREDUCED_EDGES = 1_000_000
SUBCIRCUIT_SIZES = (2_048, 8_192, 32_768)  # cells chosen by influence; the first that matches wins
MAX_SUBCIRCUIT_ERROR = 0.01  # RMS error of a PFL3 cell's input over its standard deviation
INFLUENCE_PATH_LENGTH = 6  # edges
PILOT_ACTION_COUNT = 3
PILOT_BATCH_SIZE = 8


class Probes(NamedTuple):
    """Stimulus sequences. The leading axes of each array are (actions, batch)."""

    depth: np.ndarray  # (actions, batch, 36, 64) metres
    headings: np.ndarray  # radians
    cues: np.ndarray  # radians

    @property
    def heading_errors(self) -> np.ndarray:
        """(actions * batch,) radians, in the row order of `Responses`."""
        return wrap_angles(self.cues - self.headings).ravel()

    def take_first(self, action_count: int, batch_size: int) -> Probes:
        return Probes(*(values[:action_count, :batch_size] for values in self))

    def remove_images(self) -> Probes:
        return self._replace(depth=np.broadcast_to(np.float32(FAR_M), self.depth.shape))


class Responses(NamedTuple):
    activity: np.ndarray  # (actions * batch, 24) of PFL3
    rates: np.ndarray  # (actions * batch, recorded cells)


def sample_probes(seed: int, action_count: int, with_images: bool) -> Probes:
    """Draw random headings, cues and, if `with_images`, a new depth image at every jump.

    The images show the replica whatever the map, so that a brain is prepared only once.
    """
    rng = np.random.default_rng(seed)
    shape = (action_count, PROBE_BATCH_SIZE)
    jumps = rng.uniform(-np.pi, np.pi, (2, *shape))
    drifts = rng.uniform(-MAX_TURN_RATE, MAX_TURN_RATE, (2, *shape)).cumsum(axis=1) * ACTION_S
    jump_indices = np.arange(action_count) // JUMP_INTERVAL
    headings, cues = wrap_angles(jumps[:, jump_indices] + drifts)
    depth = np.broadcast_to(np.float32(FAR_M), (*shape, IMAGE_HEIGHT, IMAGE_WIDTH))
    if with_images:
        world = World(load_map(None))
        jump_headings = headings[::JUMP_INTERVAL]
        positions = world.mesh.sample_points(rng, jump_headings.size)
        images = world.renderer.render(positions.xyz, jump_headings.ravel())
        depth = images.reshape(-1, *depth.shape[1:])[jump_indices]
    return Probes(depth, headings, cues)


def record_responses(brain: Brain, probes: Probes, cells: np.ndarray | None = None) -> Responses:
    """Run `probes` from zero rates. Record PFL3 and the rates of `cells` after each action."""
    cells = np.empty(0, np.int64) if cells is None else cells
    state = brain.create_state(probes.headings.shape[1])
    activity = []
    rates = []
    for stimulus in tqdm(
        list(zip(*probes, strict=True)), "probing", leave=False, delay=2, disable=None
    ):
        activity.append(state.advance(*stimulus))
        rates.append(state.engine.rates(cells))
    return Responses(np.concatenate(activity), np.concatenate(rates))


def build_pfl3_weights(connectome: Connectome, values: np.ndarray | None = None) -> csr_array:
    """Return the (24, cells) weights onto PFL3, with `values` in place of the anatomical ones."""
    weights = connectome.build_weight_matrix(connectome.interfaces.pfl3)
    if values is None:
        return weights
    return csr_array((values, weights.indices, weights.indptr), shape=weights.shape)


def find_pfl3_inputs(connectome: Connectome) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells presynaptic to PFL3, and their dense (24, presynaptic) weights."""
    weights = build_pfl3_weights(connectome)
    presynaptic = np.unique(weights.indices)
    return presynaptic, weights[:, presynaptic].toarray()


def reduce_brain(brain: Brain, probes: Probes) -> Brain:
    """Return a sub-circuit that gives PFL3 the same input on the first `probes`, or else `brain`.

    It holds the steering cells, every cell presynaptic to PFL3, and the cells whose variation
    affects PFL3 most. Every omitted cell is replaced by its mean rate.
    """
    connectome = brain.connectome
    if connectome.edge_count <= MAX_UNREDUCED_EDGES:
        return brain
    pilot = probes.take_first(PILOT_ACTION_COUNT, PILOT_BATCH_SIZE)
    exact_brain = replace(brain, precision="float32")
    settled = slice(PILOT_BATCH_SIZE, None)  # the first action starts from zero rates
    rates = record_responses(exact_brain, pilot, np.arange(connectome.cell_count)).rates[settled]
    ranking = np.argsort(-_compute_pfl3_sensitivity(connectome) * rates.std(axis=0), kind="stable")
    presynaptic, weights = find_pfl3_inputs(connectome)
    expected_inputs = rates[:, presynaptic] @ weights.T
    interfaces = connectome.interfaces
    steering_cells = [interfaces.epg, interfaces.fc2, interfaces.pfl3, interfaces.pfl2]

    for size in SUBCIRCUIT_SIZES:
        cells = np.unique(np.r_[*steering_cells, interfaces.dna02, presynaptic, ranking[:size]])
        omitted_means = rates.mean(axis=0)
        omitted_means[cells] = 0
        background = connectome.build_weight_matrix(cells) @ omitted_means
        reduced_brain = replace(
            exact_brain,
            connectome=extract_subcircuit(connectome, cells),
            background_input=np.append(background, 0),  # a sub-circuit has one extra cell
        )
        responses = record_responses(reduced_brain, pilot, np.searchsorted(cells, presynaptic))
        differences = responses.rates[settled] @ weights.T - expected_inputs
        rms_errors = np.sqrt(np.square(differences).mean(axis=0))
        if (rms_errors <= MAX_SUBCIRCUIT_ERROR * expected_inputs.std(axis=0)).all():
            return reduced_brain
    return brain


def measure_retina_effect(brain: Brain, probes: Probes) -> float:
    """Return the largest change of a PFL3 rate when the images of the first `probes` are removed.

    This runs in float32, because the default engine rounds such weak effects away.
    """
    exact_brain = replace(brain, precision="float32")
    pilot = probes.take_first(2, PILOT_BATCH_SIZE // 2)
    both = Probes(*map(np.hstack, zip(pilot, pilot.remove_images(), strict=True)))
    rates = record_responses(exact_brain, both, brain.connectome.interfaces.pfl3).rates
    with_images, without_images = np.hsplit(rates.reshape(*both.headings.shape, -1), 2)
    return float(np.abs(with_images - without_images).max())


def _compute_pfl3_sensitivity(connectome: Connectome) -> np.ndarray:
    """Return (cells,) sums, over each cell's paths to PFL3, of the product of absolute weights."""
    outgoing_counts = connectome.synapse_counts.T
    frontier = np.zeros(connectome.cell_count, np.float32)
    frontier[connectome.interfaces.pfl3] = 1
    sensitivity = np.zeros(connectome.cell_count)
    for _ in range(INFLUENCE_PATH_LENGTH):
        frontier = outgoing_counts @ (frontier * connectome.synapse_weights).astype(np.float32)
        sensitivity += frontier
    return sensitivity
