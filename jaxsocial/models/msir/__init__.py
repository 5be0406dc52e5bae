"""MSIR: group activity from interactions between sub-groups of several sizes."""

from jaxsocial.models.msir.config import MSIRConfig
from jaxsocial.models.msir.network import MSIR

__all__ = ["MSIR", "MSIRConfig"]
