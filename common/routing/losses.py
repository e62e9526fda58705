"""The loss terms of Seg and Reg, and their coefficients. docs/route-learning.md defines them.

A batch is as `generate_batches` yields it. A grid is (scenes, channels, 256, 256).
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from .decoders import KAPPA, NEIGHBOR_STEPS
from .networks import compute_step_factors

ROLLOUT_COUNT = 128  # per scene
POINTER_JUMPS = 9  # so each rollout takes 2 ** 9 steps
STALL_WEIGHT = 0.08  # a stalled rollout stays about 400 steps, and costs about as much as 30
MIN_DESCENT_RATE = 1.5  # cost per cell, below which Reg's field is penalized as too flat
LARGE_VALUE = 1e6  # in place of infinity, which would make gradients NaN

LossTerms = dict[str, torch.Tensor]


class LossStage(NamedTuple):
    end_progress: float  # fraction of the updates
    coefficients: dict[str, float]


LOSS_STAGES: dict[str, tuple[LossStage, ...]] = {
    "seg": (
        LossStage(0.5, {"bce": 1, "auxiliary": 1}),
        LossStage(0.85, {"bce": 1, "auxiliary": 0.5, "structured_path": 0.01}),
        LossStage(1, {"bce": 1, "bottleneck": 0.006, "structured_path": 0.01}),
    ),
    "reg": (
        LossStage(0.15, {"mse": 1, "bellman": 0.5}),
        LossStage(0.3, {"mse": 1, "bellman": 0.5, "local_policy": 0.1}),
        LossStage(1, {"mse": 1, "bellman": 0.5, "local_policy": 0.1, "optimal_set": 0.0074688654}),
    ),
}


def sum_per_scene(grids: torch.Tensor) -> torch.Tensor:
    return grids.sum((1, 2, 3))


def compute_weighted_mean(grids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Average with `weights` within each scene, and then equally over the scenes."""
    return (sum_per_scene(grids * weights) / sum_per_scene(weights).clamp(min=1)).mean()


def compute_seg_terms(outputs: torch.Tensor, batch: torch.Tensor) -> LossTerms:
    cost_to_go, cost_from_start, route = batch[:, 3:].split(1, dim=1)
    logits = outputs[:, 1:2]
    reachable = cost_to_go >= 0
    # The relative excess cost of the best route through each cell.
    cost_through = torch.where(reachable, cost_from_start + cost_to_go, LARGE_VALUE)
    excess = cost_through / cost_through.amin((2, 3), keepdim=True) - 1
    normalizer = sum_per_scene(route) + 16  # the constant limits the weight of very short routes

    log_costs = (batch[:, 3:5].clamp(min=0) / 64).log1p() - 3
    targets = torch.cat([(excess + 0.002).log() / 2 + 1, log_costs], dim=1)
    predictions = torch.cat([outputs[:, :1], outputs[:, 2:]], dim=1)
    errors = functional.smooth_l1_loss(predictions, targets, reduction="none", beta=0.05)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, route, reduction="none")
    expected_excess = logits.sigmoid() * 1e3 * excess.clamp(max=0.1)
    return {
        "bce": (sum_per_scene(cross_entropy) / normalizer).mean(),
        "auxiliary": compute_weighted_mean(errors, reachable),
        "bottleneck": torch.where(route > 0, -logits, -LARGE_VALUE).logsumexp((1, 2, 3)).mean(),
        "structured_path": (sum_per_scene(expected_excess) / normalizer).mean(),
    }


def gather_neighbors(grids: torch.Tensor, padding_value: float) -> torch.Tensor:
    """Turn (scenes, 1, size, size) into (scenes, 8, size, size), ordered as `NEIGHBOR_STEPS`."""
    size = grids.shape[-1]
    padded = functional.pad(grids, (1, 1, 1, 1), value=padding_value)
    shifted = [padded[..., 1 + row :, 1 + column :] for row, column in NEIGHBOR_STEPS]
    return torch.cat([grid[..., :size, :size] for grid in shifted], dim=1)


def get_window_indices(directions: torch.Tensor) -> torch.Tensor:
    """Turn indices of `NEIGHBOR_STEPS` into indices of a 3 x 3 window, whose center is 4."""
    return torch.where(directions > 3, directions + 1, directions)


@torch.compiler.disable
def count_visits(
    directions: torch.Tensor, can_move: torch.Tensor, start_offsets: torch.Tensor
) -> torch.Tensor:
    """Count the visits to each cell by rollouts that follow `directions` where `can_move`.

    The starts are a golden-ratio sequence over the grid, shifted by each scene's start offset.
    """
    scene_count, _, _, size = directions.shape
    device = directions.device
    window_indices = get_window_indices(directions)
    offsets = (window_indices // 3 - 1) * size + window_indices % 3 - 1
    successors = torch.where(can_move, offsets, 0).flatten(1) + torch.arange(size**2, device=device)
    starts = torch.arange(ROLLOUT_COUNT, device=device) * round(0.618034 * size**2)
    visited = (starts + start_offsets.long().view(scene_count, 1)) % size**2
    for _ in range(POINTER_JUMPS):
        visited = torch.cat([visited, successors.gather(1, visited)], dim=1)
        successors = successors.gather(1, successors)
    counts = torch.zeros(successors.shape, device=device)
    counts.scatter_add_(1, visited, torch.ones_like(visited, dtype=counts.dtype))
    return counts.view_as(directions)


def compute_reg_terms(predicted: torch.Tensor, batch: torch.Tensor) -> LossTerms:
    # The optimal step from each cell, and what each other step adds to the optimum.
    exact = batch[:, 3:4]
    factors = compute_step_factors(batch[:, :1])
    is_active = exact > 0  # reachable, and not the goal
    neighbor_exact = gather_neighbors(exact, -1)
    is_free = neighbor_exact >= 0
    directions = torch.arange(8, device=batch.device).view(1, 8, 1, 1)
    lengths = torch.where(get_window_indices(directions) % 2 == 0, 2**0.5, 1.0)
    step_costs = lengths * gather_neighbors(factors, 1)
    excess = torch.where(is_free, step_costs + neighbor_exact - exact, LARGE_VALUE)
    best_direction = excess.argmin(1, keepdim=True)
    is_best = directions == best_direction
    best_step_cost = torch.where(is_best, step_costs, 0).sum(1, keepdim=True)

    # The decoder's scores as a softmax policy. The decoder reads the goal as 0.
    decreases = predicted - gather_neighbors(torch.where(is_active, predicted, 0), 0)
    scores = torch.where(is_free, decreases - KAPPA * lengths, -LARGE_VALUE)
    log_policy = (scores / (0.1 * (factors + KAPPA))).log_softmax(1)
    descent_rate = torch.where(is_free, decreases / lengths, -LARGE_VALUE).amax(1, keepdim=True)

    # Cells are weighted by visits, on or near the optimal routes and on the decoder's own.
    can_descend = is_active & (descent_rate > 0)
    start_offsets = exact.amax((1, 2, 3))
    greedy_direction = torch.where(decreases > 0, scores, -LARGE_VALUE).argmax(1, keepdim=True)
    policy_visits = count_visits(greedy_direction, can_descend, start_offsets)
    optimal_visits = count_visits(best_direction, is_active, start_offsets)
    optimal_visits = torch.where(is_active, optimal_visits, 0)
    weights = torch.where(is_active, functional.avg_pool2d(optimal_visits, 5, 1, 2) + 0.02, 0)
    weights = weights + torch.where(can_descend, policy_visits, 0)
    stall_weights = torch.where(is_active & ~can_descend, policy_visits * STALL_WEIGHT, 0)

    expected_excess = torch.where(is_free, log_policy.exp() * excess, 0).sum(1, keepdim=True)
    total_cost = sum_per_scene(best_step_cost * weights).clamp(min=1)
    policy_regret = sum_per_scene(expected_excess * weights) / total_cost
    flatness = functional.softplus(2 * (MIN_DESCENT_RATE - descent_rate)) / 2
    total_weight = sum_per_scene(weights).clamp(min=1)
    stall_penalty = sum_per_scene(flatness * (weights + stall_weights)) / total_weight
    best_decrease = torch.where(is_best, decreases, 0).sum(1, keepdim=True)
    residuals = (best_decrease - best_step_cost) / (best_step_cost + KAPPA)
    zeros = torch.zeros_like(residuals)
    bellman = functional.smooth_l1_loss(residuals, zeros, reduction="none", beta=0.25)
    is_optimal = (excess < 0.01) | is_best
    log_optimal = torch.where(is_optimal, log_policy, -LARGE_VALUE).logsumexp(1, keepdim=True)
    return {
        "mse": compute_weighted_mean(((predicted - exact) / 1_024).square(), exact >= 0),
        "bellman": compute_weighted_mean(bellman, torch.where(is_active, optimal_visits + 0.2, 0)),
        "local_policy": 10 * (policy_regret + stall_penalty).mean(),
        "optimal_set": compute_weighted_mean(-log_optimal, weights),
    }


LOSS_FUNCTIONS = {"seg": compute_seg_terms, "reg": compute_reg_terms}
