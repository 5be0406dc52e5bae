"""Both names now live in `jaxsocial.plugins.modules`."""

from jaxsocial.plugins.modules import blamed, explain

__all__ = ["blamed", "explain"]
