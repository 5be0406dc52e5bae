"""MSGRM: a multi-scale graph reasoning model for social relations in video."""

from jaxsocial.models.msgrm.config import MSGRMConfig
from jaxsocial.models.msgrm.network import MSGRM

__all__ = ["MSGRM", "MSGRMConfig"]
