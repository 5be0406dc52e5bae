"""The papers' metrics, in NumPy."""

from jaxsocial.metrics.classification import classification_metrics

__all__ = ["classification_metrics"]
