"""Imports a command's module at the least cost to the machine."""

import gc
import importlib
import os
from types import ModuleType

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
# Rows live in arrays and cycles are rare, so the collector's default of 700 mostly wastes time.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def load(name: str) -> ModuleType:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # NumPy would start a spinning thread for each core of a training node, for algebra that we never do.
    is_ours = _BLAS_THREADS not in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    try:
        module = importlib.import_module(name)
    finally:
        if is_ours:  # a job that `exec` starts must not inherit it
            del os.environ[_BLAS_THREADS]
    gc.freeze()
    return module
