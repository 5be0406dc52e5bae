"""MSIR: group activity from interactions between sub-groups of several sizes."""

from jaxsocial.models.backbone import fine_tuning_stages, pretrained_groups
from jaxsocial.models.contract import Model
from jaxsocial.models.msir.config import MSIRConfig
from jaxsocial.models.msir.network import network
from jaxsocial.models.msir.shown import explain

MODEL = Model(
    MSIRConfig,
    network,
    groups=("backbone", "sub_groups", "individuals"),
    levels=("clip", "person"),
    stages=lambda config: fine_tuning_stages(config.backbone),
    reads_features=lambda config: config.inputs != "geometry",
    reads_pixels=lambda config: bool(config.backbone.name),
    pretrained=lambda config: pretrained_groups(backbone=config.backbone),
    explain=explain,
)
