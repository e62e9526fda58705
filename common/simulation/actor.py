"""Portable actors: an observation encoder and a deterministic MLP policy, on NumPy alone.

No encoder searches the map or sees a reward.
"""

import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..inference import MLP
from ..storage import compute_file_sha256, parse_json, write_atomically, write_text

SCHEMA_VERSION = 1

SUMMARY_SIZE = 19  # values after the grid in a fully observed maze's observation
MISSION_SIZE = 128  # hash buckets for the mission text in a partial MiniGrid observation
CODE_COUNTS = (11, 6, 3)  # MiniGrid's objects, colors and states
WALL_CODE = 2
OBJECT_CODES = np.array([WALL_CODE, 4, 5, 8])  # wall, door, key and goal
FOUR_ROOMS_SIZE = 19
CENTER = 9
_WALL_HALVES = np.arange(1, CENTER), np.arange(CENTER + 1, FOUR_ROOMS_SIZE - 1)
# Flat indices of each doorway's candidate cells: west, east, north and south of the center.
DOORWAY_CELLS = np.array(
    [half * FOUR_ROOMS_SIZE + CENTER for half in _WALL_HALVES]
    + [CENTER * FOUR_ROOMS_SIZE + half for half in _WALL_HALVES]
)
DOORWAY_POSITIONS = np.stack(np.divmod(DOORWAY_CELLS, FOUR_ROOMS_SIZE), axis=-1)
CLOCKWISE_DOORWAYS = np.array([1, 3, 0, 2])  # in the order of MiniGrid's headings
NEIGHBOR_OFFSETS = np.array([(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)])
# For each heading, the forward and right axes in map coordinates.
AXES = np.array([[(1, 0), (0, 1)], [(0, 1), (-1, 0)], [(-1, 0), (0, -1)], [(0, -1), (1, 0)]])
ONE_HOT_4 = np.eye(4, dtype=np.float32)
# Typical magnitudes while running: height, pitch, six joint angles, then nine velocities.
HALF_CHEETAH_SCALES = np.array([0.15, 0.3, *[0.5] * 6, 5, 1, 2, *[10] * 6], np.float32)


class _MazeBatch:
    """Integer cell positions, decoded from full observations. Positions are (batch, 1, 2)."""

    def __init__(self, observations: np.ndarray) -> None:
        self.summary = observations[:, -SUMMARY_SIZE:]
        self.objects = np.rint(10 * observations[:, :-SUMMARY_SIZE:3])
        self.size = math.isqrt(self.objects.shape[1])
        self.summary_cells = np.rint((self.size - 1) * self.summary).astype(int)
        self.agent = self.summary_cells[:, None, :2]
        self.goal = self.agent + self.summary_cells[:, None, 7:9]
        self.rows = np.arange(len(observations))[:, None]

    def find_doorways(self) -> np.ndarray:
        if self.size != FOUR_ROOMS_SIZE:
            raise ValueError(f"doorways require the 19 x 19 grid of FourRooms, not {self.size}")
        walls = self.objects[:, DOORWAY_CELLS] == WALL_CODE
        return DOORWAY_POSITIONS[np.arange(4), walls.argmin(axis=2)]

    def get_objects(self, offsets: np.ndarray) -> np.ndarray:
        """Return the object codes at `offsets` from the agent."""
        return self.objects[self.rows, (self.agent + offsets) @ (self.size, 1)]


def _concatenate_features(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float32)


def encode_geometry(observations: np.ndarray) -> np.ndarray:
    """The summary, the agent's and goal's rooms, the doorways and the 3 x 3 walls, in map axes."""
    mazes = _MazeBatch(observations)
    rooms = [ONE_HOT_4[(position > CENTER) @ (2, 1)] for position in (mazes.agent, mazes.goal)]
    doorways = (mazes.find_doorways() - mazes.agent) / (FOUR_ROOMS_SIZE - 1)
    walls = mazes.get_objects(NEIGHBOR_OFFSETS) == WALL_CODE
    return _concatenate_features(mazes.summary, *rooms, doorways, walls)


def encode_egocentric(observations: np.ndarray) -> np.ndarray:
    """Landmark offsets in the agent's frame, so that all four headings share one policy."""
    mazes = _MazeBatch(observations)
    heading = mazes.summary[:, 2:6].argmax(axis=1)
    center = (mazes.size - 1) / 2
    offsets = [mazes.goal - mazes.agent, center - mazes.agent]
    if mazes.size == FOUR_ROOMS_SIZE:
        order = CLOCKWISE_DOORWAYS[(heading[:, None] + np.arange(4)) % 4]
        doorways = mazes.find_doorways()[mazes.rows, order]
        offsets += [doorways - mazes.agent, doorways - mazes.goal, center - mazes.goal]
    else:  # the key and the door
        offsets += [mazes.summary_cells[:, None, 10:12], mazes.summary_cells[:, None, 13:15]]
    local_offsets = np.concatenate(offsets, axis=1) @ AXES[heading].transpose(0, 2, 1)
    return _concatenate_features(
        local_offsets / center,
        np.abs(local_offsets) / center,
        np.sign(local_offsets),
        mazes.get_objects(NEIGHBOR_OFFSETS @ AXES[heading])[..., None] == OBJECT_CODES,
        mazes.summary[:, [6, 16, 17]],  # carrying, door open and door locked
    )


def encode_partial_view(observations: np.ndarray) -> np.ndarray:
    """One-hot codes of the visible cells and the heading, followed by the mission's buckets."""
    cells = observations[:, : -MISSION_SIZE - 1].reshape(len(observations), -1, 3)
    return _concatenate_features(
        *(cells[..., [channel]] == np.arange(count) for channel, count in enumerate(CODE_COUNTS)),
        observations[:, [-MISSION_SIZE - 1]] == np.arange(4),
        observations[:, -MISSION_SIZE:],
    )


ENCODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda observations: observations,
    "fourrooms_geometry_v1": encode_geometry,
    "maze_egocentric_v1": encode_egocentric,
    "halfcheetah_scaled_v1": lambda observations: observations / HALF_CHEETAH_SCALES,
    "minigrid_one_hot_v1": encode_partial_view,
}
METADATA_CHOICES = {
    "schema_version": (SCHEMA_VERSION,),
    "algorithm": ("PPO", "SAC"),
    "encoder": tuple(ENCODERS),
    "activation": ("tanh", "relu"),
    "action_type": ("discrete", "box"),
}


def encode_observations(encoder: str, observations: ArrayLike) -> np.ndarray:
    """Return float32 features of one observation (size,) or of a batch (batch, size)."""
    batch = np.asarray(observations, np.float32)
    return ENCODERS[encoder](batch) if batch.ndim == 2 else ENCODERS[encoder](batch[None])[0]


def apply_softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def scale_actions(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Map `actions` from [-1, 1] to [low, high]."""
    return low + (actions + 1) * (high - low) / 2


class ActorCase(TypedDict):
    env: str
    algorithm: str
    profile: str
    steps: int
    n_envs: int


class ActorMetadata(TypedDict):
    """The JSON file beside an actor's weights."""

    schema_version: int
    case: ActorCase
    algorithm: str
    encoder: str
    observation_dimension: int
    dimensions: list[int]  # the MLP's inputs, hidden widths and outputs
    activation: str
    action_type: str
    checkpoint_sha256: str
    inference: str  # this and the next are descriptions, which no code reads
    observation_factory: str
    action_low: NotRequired[list[float]]
    action_high: NotRequired[list[float]]
    weights_sha256: NotRequired[str]  # added by `Actor.save`


@dataclass(frozen=True)
class Actor:
    metadata: ActorMetadata
    network: MLP

    def predict(self, observation: ArrayLike) -> np.ndarray:
        """Return the deterministic action for one observation, or one for each row of a batch."""
        metadata = self.metadata
        size = metadata["observation_dimension"]
        shape = np.shape(observation)
        if len(shape) not in (1, 2) or shape[-1] != size:
            raise ValueError(f"expected shape ({size},) or (batch, {size}), got {shape}")
        if not np.isfinite(observation).all():
            raise ValueError("the observation contains NaN or infinity")
        outputs = self.network(encode_observations(metadata["encoder"], observation))
        if metadata["action_type"] == "discrete":
            # As in SB3: logits that differ can round to equal probabilities.
            return apply_softmax(outputs).argmax(axis=-1)
        low, high = np.array([metadata["action_low"], metadata["action_high"]], np.float32)
        if metadata["algorithm"] == "SAC":
            return scale_actions(np.tanh(outputs), low, high)
        return outputs.clip(low, high)

    def save(self, path: str | Path) -> None:
        """Write the weights to `path` (NAME.npz) and the metadata to NAME.json."""
        path = Path(path)
        arrays: dict[str, Any] = {}
        for index, (weight, bias) in enumerate(self.network.layers):
            arrays |= {f"weight_{index}": weight, f"bias_{index}": bias}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **arrays)
        metadata = {**self.metadata, "weights_sha256": compute_file_sha256(path)}
        write_text(path.with_suffix(".json"), json.dumps(metadata, indent=1) + "\n")


def load_actor(path: str | Path) -> Actor:
    """Read NAME.npz and NAME.json. `path` is either one. Raise `InputError` if they are invalid."""
    weights_path = Path(path).with_suffix(".npz")
    metadata_path = Path(path).with_suffix(".json")
    weights_sha256 = compute_file_sha256(weights_path)
    metadata = parse_json(metadata_path)
    try:
        for key, choices in METADATA_CHOICES.items():
            if metadata[key] not in choices:
                raise InputError(
                    f"{metadata_path}: unknown {key}={metadata[key]!r}; expected one of {choices}"
                )
        if metadata["weights_sha256"] != weights_sha256:
            raise InputError(f"{weights_path} does not match its JSON's hash; restore both files")
        shapes = [(outputs, inputs) for inputs, outputs in pairwise(metadata["dimensions"])]
        with np.load(weights_path, allow_pickle=False) as arrays:
            layers = [(arrays[f"weight_{i}"], arrays[f"bias_{i}"]) for i in range(len(shapes))]
        for (weight, bias), shape in zip(layers, shapes, strict=True):
            if (weight.shape, bias.shape) != (shape, shape[:1]):
                raise InputError(f"{weights_path} does not have the dimensions in its JSON")
            if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
                raise InputError(f"{weights_path} has weights that are not finite; export it again")
        actor = Actor(metadata, MLP(layers, metadata["activation"]))
        # Fails unless the encoder, the layers and the action bounds have matching shapes.
        actor.predict(np.zeros(metadata["observation_dimension"]))
    except (KeyError, TypeError, ValueError, IndexError, zipfile.BadZipFile) as error:
        raise InputError(f"{weights_path} and its JSON are not an actor ({error!r})") from error
    return actor
