"""How much two boxes overlap."""

from typing import Any


def iou(a: Any, b: Any) -> Any:
    """Intersection over union of boxes that broadcast, in NumPy or JAX arrays."""
    xp = a.__array_namespace__()
    sides = xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2])
    shared = xp.maximum(sides, 0).prod(-1)
    both = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return shared / xp.maximum(both - shared, 1e-12)
