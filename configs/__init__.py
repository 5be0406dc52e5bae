"""The YAML presets, a folder a model. Installed as `jaxsocial.configs`."""
