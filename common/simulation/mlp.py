"""SB3's MLPs, trained with manual gradients to avoid autograd's overhead.

The SB3 modules keep their parameters, which become views of one flat array per optimizer.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ..inference import MLP
from ..simd import allocate_aligned_zeros
from . import activations
from .activations import ACTIVATION_CODES, F32, compile_kernel
from .matmul import multiply_dense, select_backend
from .presets import Settings


@compile_kernel
def _compute_dot_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return left @ right.T, where `right` has few rows."""
    out = np.empty((len(left), len(right)), np.float32)
    for row in range(len(left)):
        for column in range(len(right)):
            total = F32(0)
            for unit in range(left.shape[1]):
                total += left[row, unit] * right[column, unit]
            out[row, column] = total
    return out


@compile_kernel
def _fold_constants(weight: np.ndarray, bias: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """Return bias + constants @ weight, where most `constants` are zero."""
    total = bias.copy()
    for row in np.flatnonzero(constants):
        for unit in range(len(total)):
            total[unit] += constants[row] * weight[row, unit]
    return total


@compile_kernel
def _compute_outer_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(left)):
        for column in range(len(right)):
            out[row, column] = left[row] * right[column]


@compile_kernel
def _apply_adam_step(
    values: np.ndarray,
    gradients: np.ndarray,
    moments: np.ndarray,
    step: int,
    learning_rate: float,
    epsilon: float,
    gradient_scale: float,
) -> None:
    """Apply torch.optim.Adam's update for `gradient_scale * gradients`. `step` counts from 1."""
    bias_correction = np.sqrt(1 - 0.999**step)
    step_size = F32(learning_rate * bias_correction / (1 - 0.9**step))
    corrected_epsilon = F32(epsilon * bias_correction)
    first_moments = moments[0]
    second_moments = moments[1]
    for index in range(len(values)):
        gradient = gradients[index] * F32(gradient_scale)
        first = F32(0.9) * first_moments[index] + F32(0.1) * gradient
        second = F32(0.999) * second_moments[index] + F32(0.001) * gradient * gradient
        # A dead unit's moments would decay into denormals, which are slow.
        first_moments[index] = first if abs(first) > F32(1e-30) else F32(0)
        second_moments[index] = second if second > F32(1e-30) else F32(0)
        values[index] -= step_size * first / (np.sqrt(second) + corrected_epsilon)


@compile_kernel
def apply_polyak_update(targets: np.ndarray, values: np.ndarray, tau: float) -> None:
    for index in range(len(targets)):
        targets[index] += F32(tau) * (values[index] - targets[index])


class TensorGroup(NamedTuple):
    """Tensors that are concatenated into one `ParameterBlock`."""

    tensors: list[torch.Tensor]
    transposed: bool = False  # store as (inputs, outputs), so that one input's weights are a row


class ParameterBlock(NamedTuple):
    values: np.ndarray
    gradient: np.ndarray


class FlatParameters:
    """The parameters, gradients and moments of one Adam optimizer, each as a flat array."""

    def __init__(self, groups: list[TensorGroup]) -> None:
        sizes = [sum(tensor.numel() for tensor in group.tensors) for group in groups]
        offsets = np.cumsum([0] + [size + -size % 16 for size in sizes])  # on cache lines
        self.values, self.gradient = allocate_aligned_zeros((2, offsets[-1]), np.float32)
        self.moments = allocate_aligned_zeros((2, offsets[-1]), np.float32)
        self.step_count = np.zeros(1, np.int64)
        self.blocks = []
        for (tensors, transposed), offset, size in zip(groups, offsets[:-1], sizes, strict=True):
            stacked = torch.cat(tensors).detach().numpy()
            shape = stacked.T.shape if transposed else stacked.shape
            values = self.values[offset : offset + size].reshape(shape)
            gradient = self.gradient[offset : offset + size].reshape(shape)
            self.blocks.append(ParameterBlock(values, gradient))
            view = values.T if transposed else values
            view[:] = stacked
            for tensor, part in zip(tensors, np.split(view, len(tensors)), strict=True):
                tensor.data = torch.from_numpy(part)

    def step(
        self, learning_rate: float, epsilon: float = 1e-8, max_grad_norm: float | None = None
    ) -> None:
        scale = 1.0
        if max_grad_norm is not None:
            scale = min(1.0, max_grad_norm / (float(np.linalg.norm(self.gradient)) + 1e-6))
        self.step_count[0] += 1
        step = self.step_count[0]
        _apply_adam_step(
            self.values, self.gradient, self.moments, step, learning_rate, epsilon, scale
        )

    def get_state_arrays(self) -> list[np.ndarray]:
        return [self.values, self.moments, self.step_count]


def group_parameters(*modules: nn.Module, head_count: int = 1) -> list[TensorGroup]:
    """Return the groups of one `Network`. The last `head_count` linear layers are merged."""
    layers = [layer for module in modules for layer in module.modules() if type(layer) is nn.Linear]
    groups = []
    for layer in layers[:-head_count]:
        groups += [TensorGroup([layer.weight], transposed=True), TensorGroup([layer.bias])]
    heads = layers[-head_count:]
    weights = TensorGroup([head.weight for head in heads])
    return [*groups, weights, TensorGroup([head.bias for head in heads])]


class ScratchBuffers:
    """Memory that all networks of one run share, so that it stays in the CPU cache."""

    def __init__(self, settings: Settings, bfloat16: bool) -> None:
        self.shape = settings["batch_size"], settings["width"]
        # One backend for each activation, because ReLU's products can skip zeros.
        self.get_backend = cache(partial(select_backend, *self.shape, bfloat16=bfloat16))
        self.gradients = tuple(allocate_aligned_zeros((2, *self.shape), np.float32))


class HiddenLayers:
    """The activations of one minibatch, from `Network.forward` until its backward pass."""

    def __init__(
        self, scratch: ScratchBuffers, depth: int, activation: str, layer_norm: bool = False
    ) -> None:
        self.scratch = scratch
        self.activation = activation
        self.code = ACTIVATION_CODES[activation]
        self.layer_norm = layer_norm
        self.outputs = list(allocate_aligned_zeros((depth, *scratch.shape), np.float32))
        if layer_norm:
            self.z_scores = allocate_aligned_zeros((depth, *scratch.shape), np.float32)
            self.scales = np.zeros((depth, scratch.shape[0]), np.float32)

    def apply_activation(self, index: int, bias: np.ndarray) -> None:
        arguments = self.outputs[index], bias, self.code
        if self.layer_norm:
            statistics = self.z_scores[index], self.scales[index]
            activations.apply_normalized_activation(*arguments, *statistics)
        else:
            activations.apply_activation(*arguments)

    def backpropagate_activation(
        self, index: int, gradient: np.ndarray, grad_bias: np.ndarray
    ) -> None:
        arguments = gradient, self.outputs[index], self.code, grad_bias
        if self.layer_norm:
            statistics = self.z_scores[index], self.scales[index]
            activations.backpropagate_normalized_activation(*arguments, *statistics)
        else:
            activations.backpropagate_activation(*arguments)


class Network:
    """`blocks` are those of `group_parameters`. A target network can share its `hidden`."""

    def __init__(self, blocks: Sequence[ParameterBlock], hidden: HiddenLayers) -> None:
        *self.weights, self.output_weight = blocks[::2]
        *self.biases, self.output_bias = blocks[1::2]
        self.hidden = hidden
        self.scratch = hidden.scratch
        self.backend = hidden.scratch.get_backend(hidden.activation)
        self.constants: np.ndarray | None = None

    @cached_property
    def predict(self) -> MLP:
        """Takes any number of rows, in float32 like the exported actor. It has no layer norm."""
        pairs = zip(self.weights, self.biases, strict=True)
        layers = [(weight.values.T, bias.values) for weight, bias in pairs]
        output_layer = self.output_weight.values, self.output_bias.values
        return MLP([*layers, output_layer], self.hidden.activation)

    def set_constant_inputs(self, constants: np.ndarray, varying_columns: np.ndarray) -> None:
        """Make `forward` take only `varying_columns`. The other inputs equal `constants`."""
        self.constants = constants
        self.varying_columns = varying_columns
        shape = len(varying_columns), self.scratch.shape[1]
        self.varying_rows = allocate_aligned_zeros(shape, np.float32)  # of the first weight

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """Map (batch_size, inputs) to (batch_size, outputs)."""
        self.inputs = inputs
        outputs = self.hidden.outputs
        weight = self.weights[0].values
        bias = self.biases[0].values
        if self.constants is not None:
            bias = _fold_constants(weight, bias, self.constants)
            weight = weight.take(self.varying_columns, axis=0, out=self.varying_rows, mode="clip")
        multiply_dense(inputs, weight, outputs[0])
        self.hidden.apply_activation(0, bias)
        for index in range(1, len(outputs)):
            self.backend.matmul(outputs[index - 1], self.weights[index].values, outputs[index])
            self.hidden.apply_activation(index, self.biases[index].values)
        products = _compute_dot_products(outputs[-1], self.output_weight.values)
        return products + self.output_bias.values

    def backward(self, grad_outputs: np.ndarray) -> None:
        """Set the gradient of every parameter."""
        multiply_dense(grad_outputs.T, self.hidden.outputs[-1], self.output_weight.gradient)
        grad_outputs.sum(axis=0, out=self.output_bias.gradient)
        gradient = self._backpropagate_hidden(grad_outputs, with_weights=True)
        grad_weight = self.weights[0].gradient
        if self.constants is None:
            multiply_dense(self.inputs.T, gradient, grad_weight)
        else:
            multiply_dense(self.inputs.T, gradient, self.varying_rows)
            _compute_outer_product(self.constants, self.biases[0].gradient, grad_weight)
            grad_weight[self.varying_columns] = self.varying_rows

    def compute_input_gradient(self, grad_outputs: np.ndarray, first_column: int) -> np.ndarray:
        """Return the gradient of `inputs[:, first_column:]`. This overwrites the bias gradients."""
        gradient = self._backpropagate_hidden(grad_outputs, with_weights=False)
        return _compute_dot_products(gradient, self.weights[0].values[first_column:])

    def _backpropagate_hidden(self, grad_outputs: np.ndarray, with_weights: bool) -> np.ndarray:
        """Return the gradient with respect to the first layer's product."""
        gradient, spare = self.scratch.gradients
        multiply_dense(grad_outputs, self.output_weight.values, gradient)
        for index in reversed(range(1, len(self.weights))):
            weight = self.weights[index]
            self.hidden.backpropagate_activation(index, gradient, self.biases[index].gradient)
            if with_weights:
                self.backend.matmul_tn(self.hidden.outputs[index - 1], gradient, weight.gradient)
            self.backend.matmul_nt(gradient, weight.values, spare)
            gradient, spare = spare, gradient
        self.hidden.backpropagate_activation(0, gradient, self.biases[0].gradient)
        return gradient


def drop_constant_columns(features: np.ndarray, *networks: Network) -> np.ndarray:
    """If most columns of `features` are constant, fold those into the biases of `networks`.

    Return the columns that their `forward` now takes. Most of a maze is constant in a rollout.
    """
    is_constant = (features == features[0]).all(axis=0)
    if is_constant.mean() <= 0.5:
        for network in networks:
            network.constants = None
        return features
    varying_columns = np.flatnonzero(~is_constant)
    for network in networks:
        network.set_constant_inputs(np.where(is_constant, features[0], 0), varying_columns)
    return features.take(varying_columns, axis=1)
