"""The learned planners, and where their weights come from."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from ..devices import require_device
from ..errors import InputError
from ..paths import ASSETS, ROUTES
from ..storage import compute_file_sha256, read_json
from ..weights import Weights, find_selected_weights
from .config import MAX_GRID_SIZE, PLANNER_MODELS
from .decoders import PUBLISHED_SETTINGS, DecoderSettings, decode_field
from .networks import NETWORKS, Seg
from .problem import Plan, Scene, build_network_input

CHECKPOINT_DIRECTORY = ROUTES / "checkpoints"
BUNDLED_DIRECTORY = ASSETS / "routes"
MANIFEST_PATH = BUNDLED_DIRECTORY / "manifest.json"
# The entry of the weights' record in which calibration stores each planner's decoder settings.
DECODER_KEYS = {"seg-raw": "raw_decoder", "seg": "decoder", "reg": "decoder"}
# Parts of state-dict keys in files from earlier releases, and their current names.
RENAMED_KEYS = {
    "below": "top_down_convs",
    "beside": "lateral_convs",
    "gain": "weight",
    "places": "position_embedding",
    "point": "identity_norm",
    "wide": "depthwise_conv",
}

InferenceFunction = Callable[[np.ndarray], np.ndarray]  # (1, 3, size, size) to (1, 1, size, size)


class LearnedPlanner:
    """A network and its decoder. `name` is "seg-raw", "seg" or "reg"."""

    def __init__(self, name: str, weights: Weights, device: str = "cpu") -> None:
        require_device(device)
        self.name = name
        self.weights = weights
        self.device = device
        model = PLANNER_MODELS[name]
        calibrated_settings = weights.record.get(DECODER_KEYS[name], {})
        self.decoder_settings: DecoderSettings = PUBLISHED_SETTINGS[model] | calibrated_settings
        self.network = NETWORKS[model]().eval()
        if isinstance(self.network, Seg):
            self.network.raw_logits = name == "seg-raw"
        self.network.load_state_dict(weights.to_state_dict())
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._graph_input = torch.empty(0)

    def __call__(self, scene: Scene) -> Plan:
        return self.decode_field(self.predict_field(scene), scene)

    def predict_field(
        self, scene: Scene, run_network: InferenceFunction | None = None
    ) -> np.ndarray:
        """Return the (rows, columns) field, from `run_network` in place of torch if it is given.

        Missing heights become the lowest one, and obstacles pad the grid to a square.
        """
        row_count, column_count = scene.blocked.shape
        if (size := max(row_count, column_count)) > MAX_GRID_SIZE:
            raise InputError(
                f"{self.name} takes up to {MAX_GRID_SIZE:,} cells per side, and the terrain has "
                f"{row_count:,} x {column_count:,}; crop it or use --planner exact"
            )
        window = np.s_[:row_count, :column_count]
        heights = np.full((size, size), np.nanmin(scene.heights))
        np.fmax(heights[window], scene.heights, out=heights[window])
        blocked = np.ones((size, size), bool)
        blocked[window] = scene.blocked
        x = build_network_input(heights, blocked, scene.start, scene.goal)
        return (run_network or self._run_network)(x)[0, 0][window]

    def decode_field(
        self, field: np.ndarray, scene: Scene, settings: DecoderSettings | None = None
    ) -> Plan:
        settings = settings or self.decoder_settings
        return decode_field(self.name, field, scene.blocked, scene.start, scene.goal, **settings)

    @torch.inference_mode()
    def _run_network(self, x: np.ndarray) -> np.ndarray:
        if self.device == "cpu":
            return self.network(torch.from_numpy(x)).numpy()
        # One scene's kernels take less time than launching them, so a CUDA graph replays them.
        if self._graph_input.shape != x.shape:
            self._graph_input = torch.from_numpy(x).to(self.device)
            self._graph = torch.cuda.CUDAGraph()
            self.network(self._graph_input)
            with torch.cuda.graph(self._graph):
                self._graph_output = self.network(self._graph_input)
        self._graph_input.copy_(torch.from_numpy(x))
        self._graph.replay()
        return self._graph_output.cpu().numpy()


def get_selection_path(model: str) -> Path:
    return CHECKPOINT_DIRECTORY / f"{model}-selected.pt"


def find_weights_path(model: str, checkpoint: str | Path | None = None) -> Path:
    """Return `checkpoint`, or else the locally selected weights, or else the bundled ones."""
    if checkpoint:
        return Path(checkpoint)
    bundled_path = BUNDLED_DIRECTORY / f"{model}.pt"
    return find_selected_weights(get_selection_path(model), bundled_path) or bundled_path


def load_weights(model: str, checkpoint: str | Path | None = None) -> Weights:
    """Read the weights that `find_weights_path` names, with their keys under the current names."""
    path = find_weights_path(model, checkpoint)
    if not checkpoint and path.parent == BUNDLED_DIRECTORY:
        expected_sha256 = read_json(MANIFEST_PATH, "route manifest")[model]["sha256"]
        if compute_file_sha256(path) != expected_sha256:
            raise InputError(f"{path} differs from manifest.json beside it; restore both")
    weights = Weights.load(path, model)
    weights.tensors = {
        ".".join(RENAMED_KEYS.get(part, part) for part in key.split(".")): tensor
        for key, tensor in weights.tensors.items()
    }
    return weights


def load_planner(name: str, checkpoint: str | Path | None = None) -> LearnedPlanner:
    """Return a CPU planner. Calls with the same unchanged weights file share one instance."""
    path = find_weights_path(PLANNER_MODELS[name], checkpoint)
    return _load_cached_planner(name, checkpoint, path.resolve(), compute_file_sha256(path))


@lru_cache(len(PLANNER_MODELS))
def _load_cached_planner(
    name: str, checkpoint: str | Path | None, *cache_key: object
) -> LearnedPlanner:
    return LearnedPlanner(name, load_weights(PLANNER_MODELS[name], checkpoint))


def build_planners(weights: Weights, device: str) -> list[LearnedPlanner]:
    """Return each planner that uses `weights`: two for Seg and one for Reg."""
    names = [name for name, model in PLANNER_MODELS.items() if model == weights.record["model"]]
    return [LearnedPlanner(name, weights, device) for name in names]
