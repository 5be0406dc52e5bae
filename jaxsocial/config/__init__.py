"""A run's config: its sections, the presets, and reading and writing YAML."""

from jaxsocial.config.files import load_config, presets
from jaxsocial.config.schema import Config, DataConfig, TrainConfig

__all__ = ["Config", "DataConfig", "TrainConfig", "load_config", "presets"]
