"""The overlap and the union of two boxes."""

from typing import Any


def iou(a: Any, b: Any) -> Any:
    """Intersection over union of boxes that broadcast, in NumPy or JAX arrays."""
    xp = a.__array_namespace__()
    sides = xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2])
    shared = xp.maximum(sides, 0).prod(-1)
    both = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return shared / xp.maximum(both - shared, 1e-12)


def union_box(a: Any, b: Any) -> Any:
    """Returns the smallest box around `a` and `b`, which are NumPy or JAX arrays of corners."""
    xp = a.__array_namespace__()
    return xp.concat([xp.minimum(a, b)[..., :2], xp.maximum(a, b)[..., 2:]], axis=-1)
