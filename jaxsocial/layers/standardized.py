"""The former home of two classes of `dense.py`."""

from jaxsocial.layers.dense import FeatureStats, StandardizedDense

__all__ = ["FeatureStats", "StandardizedDense"]
