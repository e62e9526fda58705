"""Activations and layer normalization with their gradients, in place on (batch, width) arrays."""

from typing import Any

import numpy as np

from ..jit import njit

F32 = np.float32
TANH, RELU, ELU = range(3)
ACTIVATION_CODES = {"tanh": TANH, "relu": RELU, "elu": ELU}
LAYER_NORM_EPSILON = 1e-5  # torch's default

# Sums may be reordered, and division by zero does not raise, so that the loops vectorize.
compile_kernel = njit(cache=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@compile_kernel
def _approximate_tanh(value: Any) -> Any:
    """Lambert's continued fraction at `value / 2`, then the doubling formula. Error < 1e-6."""
    half = min(max(value * F32(0.5), F32(-4.5)), F32(4.5))
    square = half * half
    numerator = half * (F32(135135) + square * (F32(17325) + square * (F32(378) + square)))
    denominator = F32(135135) + square * (F32(62370) + square * (F32(3150) + square * F32(28)))
    return F32(2) * numerator * denominator / (numerator * numerator + denominator * denominator)


@compile_kernel
def _approximate_elu(value: Any) -> Any:
    """Taylor's series of expm1 at `value / 16`, then four doublings. Error < 1e-5."""
    result = max(value, F32(-16)) * F32(1 / 16)
    result *= F32(1) + result * (F32(1 / 2) + result * (F32(1 / 6) + result * F32(1 / 24)))
    for _ in range(4):
        result *= result + F32(2)
    return value if value > 0 else result


@compile_kernel
def _activate(value: Any, activation: int) -> Any:
    if activation == RELU:
        return max(value, F32(0))
    return _approximate_elu(value) if activation == ELU else _approximate_tanh(value)


@compile_kernel
def _compute_derivative(output: Any, activation: int) -> Any:
    if activation == RELU:
        return F32(output > 0)
    return min(output + F32(1), F32(1)) if activation == ELU else F32(1) - output * output


@compile_kernel
def apply_activation(hidden: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """Add `bias` to `hidden`, and apply the activation."""
    for index in range(len(hidden)):
        row = hidden[index]
        for unit in range(len(bias)):
            row[unit] = _activate(row[unit] + bias[unit], activation)


@compile_kernel
def backpropagate_activation(
    gradient: np.ndarray, outputs: np.ndarray, activation: int, grad_bias: np.ndarray
) -> None:
    """Multiply `gradient` by the activation's derivative, and sum its rows into `grad_bias`."""
    grad_bias[:] = 0
    for index in range(len(gradient)):
        grad_row = gradient[index]
        output_row = outputs[index]
        for unit in range(len(grad_bias)):
            grad_row[unit] *= _compute_derivative(output_row[unit], activation)
            grad_bias[unit] += grad_row[unit]


@compile_kernel
def apply_normalized_activation(
    hidden: np.ndarray, bias: np.ndarray, activation: int, z_scores: np.ndarray, scales: np.ndarray
) -> None:
    """As `apply_activation`, but each row is normalized first, with no learned gain or shift.

    `z_scores` receives the normalized rows, and `scales` their inverse standard deviations.
    """
    width = len(bias)
    for index in range(len(hidden)):
        row = hidden[index]
        z_row = z_scores[index]
        total = F32(0)
        for unit in range(width):
            total += row[unit] + bias[unit]
        mean = total / F32(width)
        total = F32(0)
        for unit in range(width):
            z_row[unit] = row[unit] + bias[unit] - mean
            total += z_row[unit] * z_row[unit]
        scale = scales[index] = F32(1) / np.sqrt(total / F32(width) + F32(LAYER_NORM_EPSILON))
        for unit in range(width):
            z_row[unit] *= scale
            row[unit] = _activate(z_row[unit], activation)


@compile_kernel
def backpropagate_normalized_activation(
    gradient: np.ndarray,
    outputs: np.ndarray,
    activation: int,
    grad_bias: np.ndarray,
    z_scores: np.ndarray,
    scales: np.ndarray,
) -> None:
    """As `backpropagate_activation`, for `apply_normalized_activation`."""
    width = len(grad_bias)
    grad_bias[:] = 0
    for index in range(len(gradient)):
        grad_row = gradient[index]
        output_row = outputs[index]
        z_row = z_scores[index]
        total = weighted_total = F32(0)
        for unit in range(width):
            grad_row[unit] *= _compute_derivative(output_row[unit], activation)
            total += grad_row[unit]
            weighted_total += grad_row[unit] * z_row[unit]
        mean = total / F32(width)
        slope = weighted_total / F32(width)
        scale = scales[index]
        for unit in range(width):
            grad_row[unit] = (grad_row[unit] - mean - slope * z_row[unit]) * scale
            grad_bias[unit] += grad_row[unit]
