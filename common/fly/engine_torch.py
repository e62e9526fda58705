"""The rate engine on torch's sparse product, for a GPU without Triton."""

import warnings

import numpy as np
import torch
from scipy.sparse import csr_array

from ..devices import require_device
from .engine_base import DENORMAL_THRESHOLD, validate_bias, validate_drive


def convert_to_sparse_tensor(weights: csr_array, device: str) -> torch.Tensor:
    weights = weights.sorted_indices()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
        return torch.sparse_csr_tensor(
            torch.tensor(weights.indptr, dtype=torch.int32),
            torch.tensor(weights.indices, dtype=torch.int32),
            torch.tensor(weights.data, dtype=torch.float32),
            weights.shape,
            check_invariants=False,
        ).to(device)


class TorchEngine:
    def __init__(
        self, weights: csr_array, inputs: np.ndarray, batch: int, relaxation: float, device: str
    ) -> None:
        require_device(device)
        self._device = device
        self._relaxation = relaxation
        self._weights = convert_to_sparse_tensor(weights, device)
        self._cells = np.arange(weights.shape[0])
        self._inputs = self._to_tensor(inputs)
        self._bias = torch.zeros(weights.shape[0], 1, device=device)
        self._rates = torch.zeros(weights.shape[0], batch, device=device)

    @property
    def batch(self) -> int:
        return self._rates.shape[1]

    def set_bias(self, bias: np.ndarray) -> None:
        self._bias[:, 0] = self._to_tensor(validate_bias(bias, len(self._cells)))

    def advance(self, drive: np.ndarray, steps: int = 10) -> None:
        drive = validate_drive(drive, (self.batch, len(self._inputs)))
        if not self.batch:
            return
        external = self._bias.repeat(1, self.batch)
        external[self._inputs] += self._to_tensor(drive).T
        for _ in range(steps):
            targets = torch.addmm(external, self._weights, self._rates).relu_()
            torch.threshold_(self._rates.lerp_(targets, self._relaxation), DENORMAL_THRESHOLD, 0)

    def rates(self, cells: np.ndarray) -> np.ndarray:
        return self._rates[self._to_tensor(self._cells[cells])].T.contiguous().cpu().numpy()

    def reset(self, mask: np.ndarray) -> None:
        self._rates[:, self._to_tensor(mask)] = 0

    def keep(self, mask: np.ndarray) -> None:
        self._rates = self._rates[:, self._to_tensor(mask)].contiguous()

    def _to_tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self._device)
