"""The former home of names that are now in `multi_scale.py`."""

from jaxsocial.layers.multi_scale import BuiltGraph, MultiScaleOperator

__all__ = ["BuiltGraph", "MultiScaleOperator"]
