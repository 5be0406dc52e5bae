"""The two glances, for ordered pairs."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, UInt32

from jaxsocial.layers.pooling import dropout
from jaxsocial.layers.wide_dense import WideDense
from jaxsocial.models.dual_glance.config import DualGlanceConfig

Top = Float[Array, "images pairs width"]
Scores = Float32[Array, "images pairs classes"]


class FirstGlance(nn.Module):
    """v_top and S1, from the pair's appearance and box numbers."""

    config: DualGlanceConfig
    classes: int
    dtype: Any

    @nn.compact
    def __call__(
        self,
        appearance: dict[str, Float[Array, "images pairs features"]],
        numbers: Float32[Array, "images pairs numbers"] | None,
        seed: UInt32[Array, " images"] | None,
    ) -> tuple[Top, Scores]:
        config, parts = self.config, dict(appearance)
        if numbers is not None:
            layer = nn.Dense(config.box_width, precision="highest", name="boxes")
            parts["boxes"] = nn.relu(layer(numbers))
        for number in range(config.layers):
            top = nn.relu(WideDense(config.width, self.dtype, name=f"layer{number}")(parts))
            parts = {"kernel": top}
        kept = top if seed is None else dropout(top, config.dropout, seed, stream=0)
        return top, nn.Dense(self.classes, dtype=self.dtype, name="head")(kept).astype(jnp.float32)


class Regions(nn.Module):
    """v_i, once for all pairs of an image."""

    config: DualGlanceConfig
    dtype: Any

    @nn.compact
    def __call__(
        self,
        appearance: Float[Array, "images slots features"] | None,
        numbers: Float32[Array, "images slots numbers"],
    ) -> Float[Array, "images slots width"]:
        config, regions = self.config, jnp.zeros((), self.dtype)
        if appearance is not None:
            if config.context_backbone.name and appearance.shape[-1] == config.width:
                regions += appearance  # the backbone's own last layer, as in the paper
            else:
                project = WideDense(config.width, self.dtype, name="appearance")
                regions += project({"kernel": appearance})
        if appearance is None or config.relative:
            layer = nn.Dense(config.width, precision="highest", name="boxes")
            regions += layer(numbers).astype(self.dtype)
        return regions if config.relative else nn.relu(regions)


class SecondGlance(nn.Module):
    """alpha S2, and each region's attention."""

    config: DualGlanceConfig
    classes: int

    @nn.compact
    def __call__(
        self,
        regions: Float[Array, "images slots width"],
        context: Bool[Array, "images pairs slots"],
        top: Top | None,
        relations: Float32[Array, "images pairs slots numbers"] | None,
    ) -> tuple[Scores, Float32[Array, "images pairs slots"]]:
        width, dtype, v = self.config.width, regions.dtype, regions[:, None]
        if relations is not None:
            v = nn.relu(
                v + nn.Dense(width, use_bias=False, dtype=dtype, name="relations")(relations)
            )
        attention = context.astype(jnp.float32)
        if self.config.attention:
            h = v
            if top is not None:
                w = self.param("w", nn.initializers.ones, (width,))
                h = nn.relu(v + (w * top).astype(dtype)[:, :, None])
            gate = self.param("gate", nn.initializers.normal(0.1 / width**0.5), (width,))
            bias = self.param("gate_bias", nn.initializers.zeros, ())
            attention *= nn.sigmoid((h * gate).sum(-1) + bias)

        # From zero, so that all classes gain alike until this glance has trained.
        head = self.param("head", nn.initializers.zeros, (width, self.classes))
        bias = self.param("head_bias", nn.initializers.zeros, (self.classes,))
        # W (a v) = a (W v), and W v is the same for all pairs of an image.
        s = attention[..., None] * (v @ head.astype(dtype)) + bias
        s2 = _log1p_sum_exp(s, context[..., None])
        return self.param("alpha", nn.initializers.ones, ()) * s2, attention


def _log1p_sum_exp(s: Float32[Array, "... slots classes"], mask: Array) -> Array:
    """log(1 + sum exp s) over the masked slots, without overflow."""
    s = jnp.where(mask, s, -jnp.inf)
    peak = jax.lax.stop_gradient(s.max(-2, initial=0))
    return peak + jnp.log(jnp.exp(-peak) + jnp.exp(s - peak[..., None, :]).sum(-2))
