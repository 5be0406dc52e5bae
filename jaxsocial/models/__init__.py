"""The registry of models."""

from jaxsocial.models import msgrm
from jaxsocial.models.contract import Model

MODELS: dict[str, Model] = {"msgrm": msgrm.MODEL}
