"""Counter-based random numbers, which are the same on the host and on any device."""

from typing import Any

import numpy as np


def hash32(*values: Any) -> Any:
    """Returns a 32-bit hash, the same in NumPy and JAX. The first value is a uint32 array."""
    state = values[0]
    for value in values[1:]:
        state = state * np.uint32(0x9E3779B1) + value + np.uint32(0x7F4A7C15)
        state = (state ^ (state >> 16)) * np.uint32(0x85EBCA6B)
        state = (state ^ (state >> 13)) * np.uint32(0xC2B2AE35)
        state = state ^ (state >> 16)
    return state
