"""Gates on context, as in MSGRM's equations 5 and 6."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32


class GatedAttention(nn.Module):
    """a = sigmoid(W ReLU(x + w * query) + b), with w a vector."""

    gates: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "... width"], query: Float[Array, "... width"] | None
    ) -> Float32[Array, "... gates"]:
        width = x.shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, self.gates))
        bias = self.param("bias", nn.initializers.zeros, (self.gates,))
        if query is not None:
            weight = self.param("query_weight", nn.initializers.ones, (width,))
            x = x + (weight * query).astype(x.dtype)
        hidden = nn.relu(x)
        if self.gates == 1:
            # As a sum this fuses with its neighbours; as a product, `hidden` would be written out.
            return jax.nn.sigmoid((hidden * kernel[:, 0]).sum(-1, keepdims=True) + bias)
        scores = jnp.dot(hidden, kernel.astype(x.dtype), preferred_element_type=jnp.float32)
        return jax.nn.sigmoid(scores + bias)


def gated_mean(
    x: Float[Array, "batch frames slots width"],
    gates: Float[Array, "batch frames slots gates"],
    mask: Bool[Array, "batch frames slots"],
) -> Float32[Array, "batch gates width"]:
    """The mean of gate * x over the masked slots, for each gate. Zero where there are none."""
    x, gates = jnp.where(mask[..., None], x, 0), jnp.where(mask[..., None], gates, 0)
    count = jnp.maximum(mask.sum((1, 2)), 1)[:, None, None]
    if gates.shape[-1] == 1:
        return (gates * x).sum((1, 2))[:, None] / count
    total = jnp.einsum("btsg,btsw->bgw", gates.astype(x.dtype), x, preferred_element_type="f4")
    return total / count
