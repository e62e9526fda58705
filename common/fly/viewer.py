"""The data that the browser viewer draws, and its HTML pages."""

import base64
from typing import Any, TypedDict

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..paths import ASSETS
from ..storage import Record
from .calibration import PreparedBrain
from .connectome import Connectome
from .environment import ACTION_S, GOAL_RADIUS_M, MAX_SPEED, MAX_TURN_RATE
from .navmesh import NavMesh
from .observation import IMAGE_HEIGHT, IMAGE_WIDTH, compute_log_depth, invert_log_depth
from .records import PolicyRecord
from .renderer import build_wall_quads
from .rollout import Frame, get_displayed_cells
from .versions import VERSION_SPECS, ExperimentContext

TEMPLATE_DIRECTORY = ASSETS / "viewer" / "templates"
STATIC_DIRECTORY = ASSETS / "viewer" / "static"

VERSION_DESCRIPTIONS = {
    "v1": "heads straight for the goal",
    "v2": "cue learned from depth and bearing",
    "v3": "as V2, with tuned PFL3 inputs",
    "v4": "map-assisted: follows stored routes",
    "v5": "map-assisted, with a PPO motor residual",
    "v6": "cue learned by imitation",
    "v7": "cue learned by imitation and DAgger",
    "v8": "cue and motor learned by PPO",
}
DEFAULT_VERSIONS = ("v7", "v6", "v4")  # a page opens with the first that has weights
DISPLAYED_EDGE_COUNT = 240

# Soma levels are logarithmic between these rates.
MIN_SOMA_RATE = 1e-5
MAX_SOMA_RATE = 1.0
SOMA_COORDINATE_RANGE = 4_095


class FrameRecord(TypedDict):
    """A `Frame` as JSON, in recordings, showcases and the lab's messages."""

    time: float  # seconds
    pose: list[float]  # x, y, z and heading
    goal: list[float]
    depth: str  # base64 of one byte for each pixel: 255 at the camera, 0 at the far limit
    rates: list[float]  # of the displayed cells
    cue: float | None
    turn: float
    speed: float
    silenced: list[str]
    ending: str | None


class TrackRecord(TypedDict):
    """One version's frames in a walk."""

    policy: PolicyRecord
    frames: list[FrameRecord]


def encode_frame(frame: Frame) -> FrameRecord:
    gray_levels = np.rint(255 * (1 - compute_log_depth(frame.depth))).astype(np.uint8)
    return {
        "time": frame.time_s,
        "pose": frame.pose.round(8).tolist(),  # the precision of a run's paths
        "goal": frame.goal.round(5).tolist(),
        "depth": base64.b64encode(gray_levels.tobytes()).decode(),
        "rates": [float(f"{rate:.3g}") for rate in frame.rates.astype(float).round(7).tolist()],
        "cue": None if frame.cue is None else round(frame.cue, 4),
        "turn": round(frame.turn, 3),
        "speed": round(frame.speed, 3),
        "silenced": list(frame.silenced),
        "ending": frame.ending,
    }


def decode_frame(record: FrameRecord) -> Frame:
    """Invert `encode_frame`, up to its rounding."""
    gray_levels = np.frombuffer(base64.b64decode(record["depth"]), np.uint8)
    return Frame(
        time_s=record["time"],
        pose=np.array(record["pose"], float),
        goal=np.array(record["goal"], float),
        depth=invert_log_depth(1 - gray_levels.reshape(IMAGE_HEIGHT, IMAGE_WIDTH) / 255),
        rates=np.array(record["rates"], float),
        cue=record["cue"],
        turn=record["turn"],
        speed=record["speed"],
        ending=record["ending"],
        silenced=tuple(record["silenced"]),
    )


def find_soma_cells(connectome: Connectome) -> np.ndarray:
    """Return the sorted indices of the cells that have a soma position."""
    return np.flatnonzero(np.isfinite(connectome.soma_positions).all(axis=1))


def encode_soma_levels(rates: np.ndarray) -> bytes:
    """Return one byte for each rate: 0 up to `MIN_SOMA_RATE`, and 255 from `MAX_SOMA_RATE`."""
    log_ratios = np.log(rates.clip(MIN_SOMA_RATE, MAX_SOMA_RATE) / np.float32(MIN_SOMA_RATE))
    scale = np.float32(255 / np.log(MAX_SOMA_RATE / MIN_SOMA_RATE))
    return np.rint(scale * log_ratios).astype(np.uint8).tobytes()


def list_available_versions(context: ExperimentContext) -> list[str]:
    """Return the versions that have weights or need none, with the default version first."""
    versions = dict.fromkeys([*DEFAULT_VERSIONS, *VERSION_SPECS])
    return [version for version in versions if context.has_weights(version)]


def build_scene(mesh: NavMesh, prepared: PreparedBrain, with_somata: bool = False) -> Record:
    """Return everything that is the same for all walks, which the scripts know as `SCENE`."""
    return {
        "map": _describe_map(mesh),
        "brain": _describe_brain(prepared, with_somata),
        "agent": {
            "actionS": ACTION_S,
            "goalRadius": GOAL_RADIUS_M,
            "maxSpeed": MAX_SPEED,
            "maxTurn": MAX_TURN_RATE,
        },
        "camera": {"width": IMAGE_WIDTH, "height": IMAGE_HEIGHT},
        "versions": VERSION_DESCRIPTIONS,
    }


def render_page(template_name: str, scene: Record, **variables: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template_name).render(scene=scene, **variables)


def _describe_map(mesh: NavMesh) -> Record:
    triangle_areas, triangles = mesh.triangles
    is_reachable = mesh.reachable[triangle_areas]
    wall_edges, wall_ends = mesh.walls
    is_boundary = mesh.reachable[mesh.corner_areas[wall_edges]]
    return (
        mesh.fingerprint
        | {
            "floors": triangles[is_reachable].round(3).tolist(),
            "unreachable": triangles[~is_reachable].round(3).tolist(),
            "boundaries": wall_ends[is_boundary].round(3).tolist(),  # segments where the floor ends
            "walls": build_wall_quads(mesh)[is_boundary, :2]
            .round(3)
            .tolist(),  # one for each boundary
            "landmarks": {name: xyz.tolist() for name, xyz in sorted(mesh.landmarks.items())},
        }
    )


def _describe_brain(prepared: PreparedBrain, with_somata: bool) -> Record:
    connectome = prepared.anatomical.connectome
    interfaces = connectome.interfaces
    roles: dict[int, Record] = {cell: {"group": "PFL2"} for cell in interfaces.pfl2}
    for cell, angle in zip(interfaces.epg, interfaces.epg_angles, strict=True):
        roles[cell] = {"group": "EPG", "angle": angle}
    for cell, angle in zip(interfaces.fc2, interfaces.fc2_angles, strict=True):
        roles[cell] = {"group": "FC2", "angle": angle}
    # PFL3 is drawn as the motor readout sees it, with each cell scaled by its calibration.
    scales = prepared.anatomical.scales
    for cell, side, scale in zip(interfaces.pfl3, interfaces.pfl3_side, scales, strict=True):
        roles[cell] = {"group": "PFL3", "side": int(side), "scale": float(scale)}
    for cell, side in zip(interfaces.dna02, (1, -1), strict=True):
        roles[cell] = {"group": "DNa02", "side": side}

    cells = get_displayed_cells(interfaces)
    soma_cells = find_soma_cells(connectome) if with_somata else np.empty(0, int)
    has_soma = np.isin(cells, soma_cells)
    edges = connectome.synapse_counts[cells][:, cells].tocoo()
    strongest = np.argsort(edges.data, kind="stable")[::-1][:DISPLAYED_EDGE_COUNT]
    return connectome.fingerprint | {
        "source": connectome.source,
        "displayedCells": [
            {
                "name": str(connectome.instances[cell]),
                "bodyId": str(connectome.body_ids[cell]),
                "somaIndex": int(np.searchsorted(soma_cells, cell)) if has_soma[index] else None,
                **roles[cell],
            }
            for index, cell in enumerate(cells)
        ],
        # Presynaptic and postsynaptic indices into `displayedCells`, and the synapse count.
        "displayedEdges": np.c_[edges.col, edges.row, edges.data][strongest].tolist(),
        "somata": _project_somata(connectome.soma_positions[soma_cells]),
    }


def _project_somata(positions: np.ndarray) -> Record | None:
    """Project (somata, 3) `positions` onto their x and z axes, in MaleCNS a dorsal view."""
    if not len(positions):
        return None
    projected = positions[:, [0, 2]] - positions[:, [0, 2]].min(axis=0)
    coordinates = (projected * (SOMA_COORDINATE_RANGE / max(projected.max(), 1))).astype("<u2")
    return {
        "count": len(coordinates),
        "extent": (coordinates.max(axis=0) + 1).tolist(),
        "coordinates": base64.b64encode(coordinates.tobytes()).decode(),
        "rateRange": [MIN_SOMA_RATE, MAX_SOMA_RATE],
    }
