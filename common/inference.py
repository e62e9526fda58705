"""Multilayer perceptrons on NumPy, for the fly's policies and the simulations' actors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Layers = list[tuple[np.ndarray, np.ndarray]]  # each (weight (outputs, inputs), bias (outputs,))


def apply_silu(values: np.ndarray) -> np.ndarray:
    """x * sigmoid(x), written with tanh, which cannot overflow."""
    halves = values / 2
    return halves * (1 + np.tanh(halves))


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
    "silu": apply_silu,
}


@dataclass(frozen=True)
class MLP:
    layers: Layers
    activation: str  # a key of ACTIVATIONS, applied after every layer but the last

    @classmethod
    def from_state_dict(
        cls, tensors: Mapping[str, np.ndarray], activation: str, prefix: str = ""
    ) -> MLP:
        """Take, as float32, the linear layers whose keys start with `prefix`, in stored order."""
        arrays = [
            np.asarray(tensor, np.float32)
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        ]
        return cls(list(zip(arrays[::2], arrays[1::2], strict=True)), activation)

    @property
    def parameter_count(self) -> int:
        return sum(weight.size + bias.size for weight, bias in self.layers)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Map (..., inputs) to (..., outputs)."""
        activate = ACTIVATIONS[self.activation]
        for weight, bias in self.layers[:-1]:
            inputs = activate(inputs @ weight.T + bias)
        weight, bias = self.layers[-1]
        return inputs @ weight.T + bias
