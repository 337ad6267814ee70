"""As much of PyTorch's shape as the probe touches. It imports in milliseconds, on any Python."""

from torch import _C, distributed, optim

__all__ = ["_C", "distributed", "optim"]
