"""The vendor's rounding."""

import numpy as np
from numpy.typing import ArrayLike

from stream_svc.topology.parallel.layout import Floats


def round3(values: ArrayLike) -> Floats:
    """To three decimals, halves away from zero. NumPy's own rounding sends halves to even."""
    scaled = np.asarray(values, dtype=np.float64) * 1000
    return np.asarray(np.copysign(np.floor(np.abs(scaled) + 0.5), scaled) / 1000)
