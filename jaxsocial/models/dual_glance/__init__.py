"""Dual-Glance: the social relation of two people in a photo, from the pair and its context.

Junnan Li, Yongkang Wong, Qi Zhao and Mohan S. Kankanhalli. "Dual-Glance Model for Deciphering
Social Relationships". IEEE International Conference on Computer Vision (ICCV), 2017.

`network.py` is the paper's method, `inputs.py` what it reads, and `sampling.py` its balanced
batches. `relative.py` holds the box features that we added.
"""

from jaxsocial.models.dual_glance.config import DualGlanceConfig
from jaxsocial.models.dual_glance.network import DualGlance

__all__ = ["DualGlance", "DualGlanceConfig"]
