"""Dual-Glance: the social relation of two people in a photo, from the pair and its context."""

from jaxsocial.models.dual_glance.config import DualGlanceConfig
from jaxsocial.models.dual_glance.network import DualGlance

__all__ = ["DualGlance", "DualGlanceConfig"]
