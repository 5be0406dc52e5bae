"""MSGRM: a multi-scale graph reasoning model for social relations in video."""

from jaxsocial.models.backbone import fine_tuning_stages, pretrained_groups
from jaxsocial.models.contract import Model
from jaxsocial.models.msgrm.config import MSGRMConfig
from jaxsocial.models.msgrm.network import network, plugins
from jaxsocial.models.msgrm.shown import explain

_GROUP_OF = {
    "appearance": "inputs",
    "geometry": "inputs",
    "query": "attention",
    "object_head": "head",
}

MODEL = Model(
    MSGRMConfig,
    network,
    ("inputs", "graph", "builder", "lstm", "attention", "head", "backbone"),
    plugins,
    group_of=lambda name: _GROUP_OF.get(name, name),
    stages=lambda config: fine_tuning_stages(config.backbone),
    reads_pixels=lambda config: bool(config.backbone.name),
    pretrained=lambda config: pretrained_groups(backbone=config.backbone),
    explain=explain,
)
