"""MSGRM: a multi-scale graph reasoning model for social relations in video."""

from jaxsocial.models.backbone import fine_tuning_stages, pretrained_groups
from jaxsocial.models.contract import Model
from jaxsocial.models.msgrm.config import MSGRMConfig
from jaxsocial.models.msgrm.network import network, plugins
from jaxsocial.models.msgrm.shown import explain

MODEL = Model(
    MSGRMConfig,
    network,
    ("graph", "builder", "lstm", "attention", "head", "backbone"),
    plugins,
    stages=lambda config: fine_tuning_stages(config.backbone),
    reads_pixels=lambda config: bool(config.backbone.name),
    pretrained=lambda config: pretrained_groups(backbone=config.backbone),
    explain=explain,
)
