"""The fly's networks as torch modules, for training. Episodes run them through `inference.MLP`."""

from itertools import pairwise

import torch
from torch import nn

from .connectome_tables import PFL3_CELL_COUNT
from .observation import FEATURE_COUNT
from .policy import VIEW_FEATURE_INDICES


def build_mlp(sizes: list[int], activation: type[nn.Module]) -> nn.Sequential:
    """Return linear layers with the given `sizes`, and `activation` between them."""
    layers = [layer for shape in pairwise(sizes) for layer in (nn.Linear(*shape), activation())]
    return nn.Sequential(*layers[:-1])


class SelectViewFeatures(nn.Module):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features[:, VIEW_FEATURE_INDICES]


def build_sensory_adapter(width: int, view_only: bool = False) -> nn.Sequential:
    """Map features to the cue's cosine and sine: V6 and V7, or with `view_only` V2 and V3."""
    if view_only:
        sizes = [len(VIEW_FEATURE_INDICES), width, width, 2]
        return nn.Sequential(SelectViewFeatures(), build_mlp(sizes, nn.SiLU))
    return build_mlp([FEATURE_COUNT, width, width, width // 2, 2], nn.SiLU)


def build_motor_network(input_count: int = PFL3_CELL_COUNT) -> nn.Sequential:
    """Return the motor adapter of V2 and V3, or the motor actor of V5 and V8."""
    return build_mlp([input_count, 64, 64, 2], nn.Tanh)
