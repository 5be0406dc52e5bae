"""Subspace encoding with a label graph (Jing, Li and Su): many labels from several views."""

from jaxsocial.models.subspace.config import SubspaceConfig
from jaxsocial.models.subspace.network import Subspace

__all__ = ["Subspace", "SubspaceConfig"]
