"""As much of PyTorch's shape as the probe touches. It imports in milliseconds, on any Python."""

from torch import _C, cuda, distributed, optim
from torch._device import Tensor

__all__ = ["_C", "Tensor", "cuda", "distributed", "optim"]
