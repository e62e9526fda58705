"""Train the motor adapter (V2), and the weights of the edges onto PFL3 (V3), with torch."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import nn

from ..cache import Arrays
from .brain import Brain
from .networks import build_motor_network
from .policy import ACTIVITY_GAIN
from .probing import Responses, build_pfl3_weights, find_pfl3_inputs

SEED = 130_944
BATCH_SIZE = 256
LEARNING_RATE = 1e-2
WARMUP_STEPS = 50
ADAPTER_STEPS = 2_500
TUNING_STEPS = 500
MAX_LOG_CHANGE = 1.0  # before normalization, an edge changes by at most a factor of e


def train_motor_adapter(
    activity: np.ndarray, heading_errors: np.ndarray, initial_tensors: Arrays | None = None
) -> Arrays:
    """Return the state dict of a network from (rows, inputs) `activity` to (rows,) radians."""
    torch.manual_seed(SEED)
    network = _build_adapter(activity.shape[1], initial_tensors)
    inputs = torch.from_numpy(ACTIVITY_GAIN * activity)
    _minimize_error(
        network.parameters(), lambda rows: network(inputs[rows]), heading_errors, ADAPTER_STEPS
    )
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}


def tune_pfl3_weights(
    brain: Brain, adapter_tensors: Arrays, responses: Responses, heading_errors: np.ndarray
) -> np.ndarray:
    """Rescale the edges onto PFL3 for a frozen adapter, keeping signs and each cell's total.

    `responses.rates` are those of the presynaptic cells. Return values for `build_pfl3_weights`.
    """
    presynaptic, dense_weights = find_pfl3_inputs(brain.connectome)
    anatomical_weights = torch.tensor(dense_weights, dtype=torch.float32)
    totals = anatomical_weights.abs().sum(1, keepdim=True)
    log_changes = torch.zeros_like(anatomical_weights, requires_grad=True)
    activity, rates = map(torch.from_numpy, responses)
    thresholds = torch.from_numpy(brain.thresholds)
    scales = torch.from_numpy(brain.scales)
    network = _build_adapter(activity.shape[1], adapter_tensors).requires_grad_(False)

    def compute_tuned_weights() -> torch.Tensor:
        weights = anatomical_weights * (MAX_LOG_CHANGE * log_changes.tanh()).exp()
        return weights * totals / weights.abs().sum(1, keepdim=True).clamp(1e-12)

    def compute_steady_state(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (rates[rows] @ weights.T - thresholds).relu() * scales

    def predict(rows: torch.Tensor) -> torch.Tensor:
        # The graph is not differentiated: the recorded activity shifts with its steady state.
        shifted = activity[rows] + compute_steady_state(rows, compute_tuned_weights())
        return network(ACTIVITY_GAIN * (shifted - compute_steady_state(rows, anatomical_weights)))

    _minimize_error([log_changes], predict, heading_errors, TUNING_STEPS)
    edges = build_pfl3_weights(brain.connectome).tocoo()
    tuned_weights = compute_tuned_weights().detach().numpy()
    return tuned_weights[edges.row, np.searchsorted(presynaptic, edges.col)]


def _build_adapter(input_count: int, tensors: Arrays | None) -> nn.Module:
    network = build_motor_network(input_count)
    if tensors:
        network.load_state_dict({name: torch.from_numpy(array) for name, array in tensors.items()})
    return network


def _minimize_error(
    parameters: Iterable[torch.Tensor],
    predict: Callable[[torch.Tensor], torch.Tensor],
    heading_errors: np.ndarray,
    step_count: int,
) -> None:
    """Regress `predict(rows)` on the cosine and sine of `heading_errors[rows]`."""
    unit_vectors = np.stack([np.cos(heading_errors), np.sin(heading_errors)], axis=1)
    targets = torch.tensor(unit_vectors, dtype=torch.float32)
    optimizer = torch.optim.Adam(parameters, fused=True)
    batches = np.random.default_rng(SEED).integers(len(targets), size=(step_count, BATCH_SIZE))
    for step, rows in enumerate(torch.from_numpy(batches)):
        schedule = min(step / WARMUP_STEPS, 1 - step / step_count)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
        optimizer.zero_grad()
        (predict(rows) - targets[rows]).square().mean().backward()
        optimizer.step()
