"""The types in which arrays are stored."""

from typing import Any

import ml_dtypes
import numpy as np

FEATURE_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
Arrays = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]  # type, and shape past the first axis
Features = dict[str, bytes | memoryview]  # of a tf.train.Example

_BFLOAT16_INFINITY = 0x7F80


def as_bytes(values: Any, dtype: Any) -> memoryview:
    return np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data


def is_finite(array: np.ndarray) -> bool:
    if array.dtype != FEATURE_DTYPES["bfloat16"]:
        return bool(np.isfinite(array).all())
    # NumPy has no vector code for bfloat16. As integers, the largest values of each sign tell.
    positive, negative = array.view(np.int16).max(initial=0), array.view(np.uint16).max(initial=0)
    return bool(positive < _BFLOAT16_INFINITY and negative < 0x8000 | _BFLOAT16_INFINITY)
