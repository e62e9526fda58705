"""Seg and Reg: networks from the input of `build_network_input` to the field that a decoder reads.

Both work at 256 x 256. A square of another size is resized at the input and at the output.
The backbones are ConvNeXt-V2 Atto (Woo et al., 2023) and RepViT-M1 (Wang et al., 2024) without
their classifiers. Each has four stages, with output strides of 4, 8, 16 and 32 cells.
"""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from .config import GRID_SIZE
from .decoders import WEIGHT
from .problem import CELL_SIZE_M, COST_SCALE, HEIGHT_WEIGHT

CONVNEXT_WIDTHS = (40, 80, 160, 320)
CONVNEXT_DEPTHS = (2, 2, 6, 2)
REPVIT_WIDTHS = (48, 96, 192, 384)
REPVIT_DEPTHS = (2, 2, 14, 2)
HEAD_WIDTHS = {16: 128, 8: 96, 4: 64, 2: 32}  # channels by stride
ATTENTION_LAYERS = 6
TERRAIN_CHANNELS = 4
ENDPOINT_CHANNELS = 4
START_MARKER = 0
GOAL_MARKER = 1


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class ChannelsLast(nn.Sequential):
    """Applies layers that expect (batch, rows, columns, channels) to an NCHW tensor."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GlobalResponseNorm(nn.Module):
    keep_float32 = True  # a sum of thousands of squares can exceed float16's 65,504

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = x.float() if self.keep_float32 else x
        norms = ((values * values).sum((1, 2), keepdim=True) + 1e-6).sqrt()
        response = norms / norms.mean(-1, keepdim=True)
        return x * (1 + self.weight * response).to(x.dtype) + self.bias.to(x.dtype)


def build_convnext_stages(in_channels: int) -> nn.ModuleList:
    def build_block(width: int) -> nn.Module:
        mlp = ChannelsLast(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            GlobalResponseNorm(4 * width),
            nn.Linear(4 * width, width),
        )
        return Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), mlp)

    stages = nn.ModuleList()
    for width, depth in zip(CONVNEXT_WIDTHS, CONVNEXT_DEPTHS, strict=True):
        if stages:
            stem = [ChannelsLast(nn.LayerNorm(in_channels)), nn.Conv2d(in_channels, width, 2, 2)]
        else:
            stem = [nn.Conv2d(in_channels, width, 4, 4), ChannelsLast(nn.LayerNorm(width))]
        stages.append(nn.Sequential(*stem, *(build_block(width) for _ in range(depth))))
        in_channels = width
    return stages


class ConvNorm(nn.Sequential):
    def __init__(
        self, in_channels: int, out_channels: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        conv = nn.Conv2d(
            in_channels, out_channels, size, stride, size // 2, groups=groups, bias=False
        )
        super().__init__(conv, nn.BatchNorm2d(out_channels))


class TokenMixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise_conv = ConvNorm(width, width, 3, groups=width)
        self.identity_norm = nn.BatchNorm2d(width)  # absorbs the paper's depthwise 1 x 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.depthwise_conv(x) + self.identity_norm(x)


class SqueezeExcite(nn.Sequential):
    def __init__(self, width: int) -> None:
        hidden = (width // 4 + 4) // 8 * 8
        super().__init__(
            nn.Conv2d(width, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, width, 1), nn.Sigmoid()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x.mean((2, 3), keepdim=True))


def build_repvit_stages(in_channels: int) -> nn.ModuleList:
    def build_channel_mixer(width: int) -> nn.Module:
        projection = ConvNorm(2 * width, width)
        nn.init.zeros_(projection.get_parameter("1.weight"))
        return Residual(ConvNorm(width, 2 * width), nn.GELU(), projection)

    def build_block(width: int, has_excitation: bool) -> nn.Module:
        excitation = SqueezeExcite(width) if has_excitation else nn.Identity()
        return nn.Sequential(TokenMixer(width), excitation, build_channel_mixer(width))

    stages = nn.ModuleList()
    for width, depth in zip(REPVIT_WIDTHS, REPVIT_DEPTHS, strict=True):
        if stages:
            downsample = ConvNorm(in_channels, in_channels, 3, 2, groups=in_channels)
            stem = [
                build_block(in_channels, has_excitation=False),
                downsample,
                ConvNorm(in_channels, width),
                build_channel_mixer(width),
            ]
        else:
            hidden = width // 2
            stem = [ConvNorm(in_channels, hidden, 3, 2), nn.GELU(), ConvNorm(hidden, width, 3, 2)]
        blocks = [build_block(width, index % 2 == 0) for index in range(depth)]
        stages.append(nn.Sequential(*stem, *blocks))
        in_channels = width
    return stages


def compute_step_factors(heights: torch.Tensor) -> torch.Tensor:
    """Return the passage cost's factors: 1 at each scene's lowest cell and 63.4 at its highest."""
    lowest = heights.amin((2, 3), keepdim=True)
    highest = heights.amax((2, 3), keepdim=True)
    return 1 + HEIGHT_WEIGHT * (heights - lowest) / (highest - lowest).clamp(min=1e-12)


def resize_grids(grids: torch.Tensor, size: int) -> torch.Tensor:
    """Resize to `size` x `size`. Shrinking uses average pooling whose size is static in ONNX."""
    pool_size = math.ceil(grids.shape[-1] / size)
    if grids.shape[-1] != pool_size * size:
        grids = functional.interpolate(grids, (pool_size * size,) * 2, mode="bilinear")
    return functional.avg_pool2d(grids, pool_size) if pool_size > 1 else grids


def encode_terrain(x: torch.Tensor) -> torch.Tensor:
    """Return the step factor, its logarithm, its local contrast and the obstacles as channels."""
    factors = resize_grids(compute_step_factors(x[:, :1]), GRID_SIZE)
    free = 1 - resize_grids(x[:, 2:], GRID_SIZE)
    log_factors = factors.log()
    contrast = log_factors - functional.avg_pool2d(log_factors, 5, 1, 2, count_include_pad=False)
    features = torch.cat([factors / 16 - 4, log_factors - 4, (12 * contrast).asinh()], dim=1)
    return torch.cat([features * free, 2 - 2 * free], dim=1)  # at 0, an obstacle is like a summit


def compute_endpoint_offsets(x: torch.Tensor, marker: int) -> tuple[torch.Tensor, ...]:
    """Return each working-grid cell's row offset, column offset and distance from an endpoint."""
    one_hot = (x[:, 1:2] == marker).float()
    size = x.shape[-1]
    positions = (torch.arange(size, device=x.device) + 0.5) * (GRID_SIZE / size) - 0.5
    grid = torch.arange(GRID_SIZE, device=x.device)
    rows = grid[:, None] - (one_hot * positions[:, None]).sum((2, 3), keepdim=True)
    columns = grid - (one_hot * positions).sum((2, 3), keepdim=True)
    return rows, columns, (rows * rows + columns * columns).sqrt()


def encode_endpoint(x: torch.Tensor, marker: int) -> torch.Tensor:
    """Return the direction from an endpoint, the distance and the inverse distance as channels."""
    rows, columns, distances = compute_endpoint_offsets(x, marker)
    directions = [rows / (distances + 1), columns / (distances + 1)]
    return torch.cat([*directions, distances / 64 - 2, 16 / (distances + 4)], dim=1)


def build_conv_block(width: int) -> nn.Module:
    first_conv = nn.Conv2d(width, width, 3, padding=1)
    second_conv = nn.Conv2d(width, width, 3, padding=1)
    nn.init.zeros_(second_conv.weight)
    # Without the norm, the blocks' gains multiply, and a long training run overflows float16.
    return Residual(ChannelsLast(nn.LayerNorm(width)), first_conv, nn.SiLU(), second_conv)


class GlobalAttention(nn.Module):
    """A transformer over all cells, because choosing a valley depends on the whole map."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.position_embedding = nn.Parameter(0.2 * torch.randn(1, size * size, width))
        layers = [
            nn.TransformerEncoderLayer(
                width, 4, 2 * width, 0.0, activation="gelu", batch_first=True, norm_first=True
            )
            for _ in range(ATTENTION_LAYERS)
        ]
        self.layers = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(2).transpose(1, 2) + self.position_embedding.to(x.dtype)
        return self.layers(tokens).transpose(1, 2).reshape(x.shape)


class FeaturePyramid(nn.Module):
    """A backbone, and a top-down head that upsamples to stride 2 with lateral connections."""

    def __init__(self, stages: nn.ModuleList, widths: tuple[int, ...], in_channels: int) -> None:
        super().__init__()
        self.backbone = stages
        head_widths = list(HEAD_WIDTHS.values())
        self.lateral_convs = nn.ModuleList(
            nn.Conv2d(*pair, 1) for pair in zip(widths[2::-1], head_widths, strict=False)
        )
        self.lateral_convs.append(nn.Conv2d(in_channels, head_widths[-1], 4, 2, 1))
        self.top_down_convs = nn.ModuleList(
            nn.Conv2d(*pair, 1) for pair in pairwise([widths[-1], *head_widths])
        )
        conv_blocks = [
            nn.Sequential(build_conv_block(width), build_conv_block(width))
            for width in head_widths[1:]
        ]
        attention = GlobalAttention(head_widths[0], GRID_SIZE // 16)
        self.blocks = nn.ModuleList([attention, *conv_blocks])

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Return the features at each stride of `HEAD_WIDTHS`, coarsest first."""
        dtype = next(self.parameters()).dtype
        skips = [x.to(dtype).contiguous(memory_format=torch.channels_last)]
        for stage in self.backbone:
            skips.append(stage(skips[-1]))
        levels = [skips.pop()]
        layers = zip(self.top_down_convs, self.lateral_convs, self.blocks, strict=True)
        for top_down_conv, lateral_conv, block in layers:
            lateral = lateral_conv(skips.pop())
            upsampled = resize_grids(top_down_conv(levels[-1]), lateral.shape[-1])
            levels.append(block(lateral + upsampled.to(lateral.dtype)))
        return levels[1:]


class Seg(nn.Module):
    """Predicts the logit that each cell is on the optimal route.

    Unless `raw_logits` is set, a fixed last layer makes it a hybrid: the output is the terrain's
    own cost, multiplied outside the corridor of cells whose logit is above `MIN_CORRIDOR_LOGIT`.
    """

    MIN_CORRIDOR_LOGIT = -8
    COST_MULTIPLIER = 16  # per unit of logit below the corridor's edge
    raw_logits = False

    def __init__(self) -> None:
        super().__init__()
        in_channels = TERRAIN_CHANNELS + 2 * ENDPOINT_CHANNELS
        stages = build_convnext_stages(in_channels)
        self.trunk = FeaturePyramid(stages, CONVNEXT_WIDTHS, in_channels)
        self.classifier = nn.Sequential(
            nn.Conv2d(HEAD_WIDTHS[2], 16, 3, padding=1), nn.PixelShuffle(2)
        )

    def compute_outputs(self, x: torch.Tensor) -> torch.Tensor:
        """Return (batch, 4, 256, 256). Channel 1 is the logit; the others are auxiliary outputs."""
        channels = [
            encode_terrain(x),
            encode_endpoint(x, GOAL_MARKER),
            encode_endpoint(x, START_MARKER),
        ]
        outputs = self.classifier(self.trunk(torch.cat(channels, dim=1))[-1]).float()
        # The decoder prices each cell against the highest logit, so without a ceiling of 0 the
        # certain endpoints would make every detour expensive. The bias of 6 is the class prior.
        logits = -functional.softplus(6 - outputs[:, 1:2])
        return torch.cat([outputs[:, :1], logits, outputs[:, 2:]], dim=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits = resize_grids(self.compute_outputs(x)[:, 1:2], x.shape[-1])
        if self.raw_logits:
            return logits
        multipliers = 1 + self.COST_MULTIPLIER * (self.MIN_CORRIDOR_LOGIT - logits).relu()
        costs = compute_step_factors(x[:, :1]) * multipliers
        # With the goal as the highest cell, at 0, the decoder turns this back into `costs`.
        return ((1 - costs) / WEIGHT).masked_fill(x[:, 1:2] == GOAL_MARKER, 0)


class Reg(nn.Module):
    """Predicts the cost-to-go as the scaled distance to the goal plus a residual for each level.

    Finer levels have smaller gains, so their rounding errors stay below the field's gradient.
    """

    LEVEL_GAINS = (256, 64, 16, 4)
    TYPICAL_FACTOR = 16
    OWN_FACTOR_FRACTION = 0.5  # added to each cell, because the decoder's steps ignore the terrain

    def __init__(self) -> None:
        super().__init__()
        in_channels = TERRAIN_CHANNELS + ENDPOINT_CHANNELS
        self.trunk = FeaturePyramid(build_repvit_stages(in_channels), REPVIT_WIDTHS, in_channels)
        self.classifier = nn.ModuleList(
            nn.Conv2d(width, 4 if stride == 2 else 1, 1) for stride, width in HEAD_WIDTHS.items()
        )
        for parameter in self.classifier.parameters():
            nn.init.zeros_(parameter)

    def compute_outputs(self, x: torch.Tensor) -> torch.Tensor:
        """Return the (batch, 1, 256, 256) cost-to-go over CELL_SIZE_M in the classifier's dtype."""
        levels = self.trunk(torch.cat([encode_terrain(x), encode_endpoint(x, GOAL_MARKER)], dim=1))
        dtype = next(self.classifier.parameters()).dtype
        with torch.autocast(x.device.type, enabled=False):
            costs, *residuals, finest = [
                gain * conv(level.to(dtype))
                for gain, conv, level in zip(self.LEVEL_GAINS, self.classifier, levels, strict=True)
            ]
            for residual in residuals:
                costs = resize_grids(costs, residual.shape[-1]) + residual
            costs = resize_grids(resize_grids(costs, GRID_SIZE // 2), GRID_SIZE)
            costs = costs + functional.pixel_shuffle(finest, 2)
            distances = compute_endpoint_offsets(x, GOAL_MARKER)[2].to(dtype)
            costs = costs + self.TYPICAL_FACTOR * distances
            costs = self.TYPICAL_FACTOR * functional.softplus(costs / self.TYPICAL_FACTOR)
            factors = resize_grids(compute_step_factors(x[:, :1]), GRID_SIZE).to(dtype)
            return costs + self.OWN_FACTOR_FRACTION * factors

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        size = x.shape[-1]
        scale = size / GRID_SIZE * CELL_SIZE_M / COST_SCALE
        return (resize_grids(self.compute_outputs(x), size) * scale).float()


NETWORKS: dict[str, type[Seg | Reg]] = {"seg": Seg, "reg": Reg}
