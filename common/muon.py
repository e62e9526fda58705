"""Muon (Jordan et al., 2024), an optimizer for weight matrices.

`torch.optim.Muon` always multiplies in bfloat16, which is 20 times slower on a CPU without it.
"""

from collections.abc import Iterable

import torch

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5


def compute_update_directions(
    gradients: torch.Tensor, momentum_buffers: torch.Tensor, momentum: float
) -> torch.Tensor:
    """Orthogonalize (matrices, rows, columns) Nesterov updates. Updates `momentum_buffers`."""
    momentum_buffers.lerp_(gradients, 1 - momentum)
    return _orthogonalize_matrices(gradients.lerp(momentum_buffers, momentum))


def _orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda:
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[torch.Tensor], lr: float, momentum: float) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            buffer = self.state[matrix].setdefault("mean", torch.zeros_like(matrix))
            updates = compute_update_directions(matrix.grad[None], buffer[None], group["momentum"])
            row_count, column_count = matrix.shape
            matrix.sub_(updates[0], alpha=group["lr"] * max(1, row_count / column_count) ** 0.5)
