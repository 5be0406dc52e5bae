"""A pre-norm transformer encoder whose heads may each have their own mask."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.layers.dense import Dense

Tokens = Float[Array, "batch tokens width"]
Heads = Float[Array, "batch tokens heads head_width"]
# Whether a token (rows) may attend to another (columns). It is broadcast.
Visible = Bool[Array, "#batch #heads #tokens tokens"]

INIT = nn.initializers.normal(0.02)


def attend(query: Heads, key: Heads, value: Heads, visible: Visible) -> Heads:
    """Returns softmax(Q K^T / sqrt(d)) V over the visible tokens. Every token sees itself too."""
    tokens, head_width = query.shape[1], query.shape[-1]
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    few = tokens <= 4  # thousands of 2 x 2 matrix products are slower than one fused sum
    scores = (query[:, :, :, None] * key[:, :, None]).sum(-1) if few else query @ key.mT
    visible = visible | jnp.eye(tokens, dtype=bool)[None, None]
    scores = jnp.where(visible, scores.astype(jnp.float32) * head_width**-0.5, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    mixed = (weights[..., None] * value[:, :, None]).sum(3) if few else weights @ value
    return mixed.swapaxes(1, 2)


class Encoder(nn.Module):
    """Applies `layers` of x + attention(norm(x)) and x + MLP(norm(x)), and a last norm.

    `hidden` is the MLP's width. Where `heads` does not divide the width of x, a head's width is
    rounded up.
    """

    layers: int
    heads: int
    hidden: int
    backend: Backend = PORTABLE
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, x: Tokens, visible: Visible) -> Tokens:
        batch, tokens, width = x.shape
        dense = partial(Dense, backend=self.backend, kernel_init=INIT)
        norm = partial(nn.LayerNorm, 1e-5, dtype=self.backend.dtype)
        inner = width + -width % self.heads
        x = x.reshape(batch * tokens, width)
        for i in range(self.layers):
            projected = dense(3 * inner, name=f"qkv{i}")(norm(name=f"attention_norm{i}")(x))
            query, key, value = jnp.unstack(
                projected.reshape(batch, tokens, 3, self.heads, -1), axis=2
            )
            x += dense(width, name=f"out{i}")(attend(query, key, value, visible).reshape(-1, inner))
            hidden = dense(self.hidden, name=f"up{i}")(norm(name=f"mlp_norm{i}")(x))
            x += dense(width, name=f"down{i}")(self.activation(hidden))
        return norm(name="norm")(x).reshape(batch, tokens, width)
