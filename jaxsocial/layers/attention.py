"""Gates on context, as in MSGRM's equations 5 and 6, and the pooling that they steer."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

from jaxsocial.core.backend import PORTABLE, Backend

Nodes = Float[Array, "*batch slots width"]
Mask = Bool[Array, "*batch slots"]


class Attended(NamedTuple):
    """The gates of a clip's nodes, and the states that are pooled with them."""

    gates: Float32[Array, "batch frames slots gates"]  # 0 outside the context
    subjects: Float32[Array, "batch width"]  # their mean state
    context: Float32[Array, "batch gates width"]  # its mean of gate * state


class GatedAttention(nn.Module):
    """Gates each `context` node by a = sigmoid(W ReLU(x + w * query) + b), and pools a * state.

    w is a vector. The layer pools the `subjects` too, so that the states are read once.
    """

    gates: int
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(
        self,
        x: Nodes,
        states: Nodes,
        query: Float[Array, " batch #frames width"] | None,
        subjects: Mask,
        context: Mask,
    ) -> Attended:
        batch, frames, _, width = x.shape
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, self.gates))
        bias = self.param("bias", nn.initializers.zeros, (self.gates,))
        offset = jnp.zeros((batch, frames, width), x.dtype)
        if query is not None:
            weight = self.param("query_weight", nn.initializers.ones, (width,))
            offset += (weight * query).astype(x.dtype)
        gates, subject_sum, context_sums = gated_sums(
            x, states, offset, kernel, bias, subjects, context, self.backend
        )
        subject_count, context_count = (
            jnp.maximum(mask.sum((1, 2)), 1)[:, None] for mask in (subjects, context)
        )
        return Attended(gates, subject_sum / subject_count, context_sums / context_count[..., None])


def gated_sums(
    x: Nodes,
    states: Nodes,
    offset: Float[Array, "batch frames width"],
    kernel: Float[Array, "width gates"],
    bias: Float[Array, " gates"],
    subjects: Mask,
    context: Mask,
    backend: Backend = PORTABLE,
) -> tuple[Array, Array, Array]:
    """Returns the gates, the sum of the subjects' states, and each gate's sum over the context."""
    if kernel.shape[1] == 1:
        if backend.kernels:
            from jaxsocial.layers import attention_kernel

            if attention_kernel.fits(x):
                gates, subject_sums, context_sums = attention_kernel.gated_sums(
                    x, states, offset, kernel[:, 0], bias, subjects, context, one_gate, backend
                )
                return gates[..., None], subject_sums, context_sums[:, None]
        gates, subject_sums, context_sums = one_gate(
            x, states, offset[:, :, None], kernel[:, 0], bias, subjects, context
        )
        return gates[..., None], subject_sums.sum((1, 2)), context_sums.sum((1, 2))[:, None]
    hidden = nn.relu(jnp.where(context[..., None], x, 0) + offset[:, :, None])
    scores = jnp.dot(hidden, kernel.astype(x.dtype), preferred_element_type=jnp.float32)
    gates = jnp.where(context[..., None], jax.nn.sigmoid(scores + bias), 0)
    weights = jnp.concatenate([subjects[..., None], gates], axis=-1).astype(x.dtype)
    states = jnp.where((subjects | context)[..., None], states, 0)
    sums = jnp.einsum("btsg,btsw->bgw", weights, states, preferred_element_type=jnp.float32)
    return gates, sums[:, 0], sums[:, 1:]


def one_gate(
    x: Nodes,
    states: Nodes,
    offset: Array,
    kernel: Array,
    bias: Array,
    subjects: Mask,
    context: Mask,
) -> tuple[Array, Array, Array]:
    """Returns each node's gate, and its terms of the two sums, with no matrix product."""
    zeros = jnp.zeros(x.shape, jnp.float32)
    total = jnp.where(context[..., None], x.astype(jnp.float32), zeros) + offset.astype(jnp.float32)
    hidden = jnp.where(total > 0, total, zeros)
    gates = jax.nn.sigmoid((hidden * kernel).sum(-1) + bias) * context.astype(jnp.float32)
    states = jnp.where((subjects | context)[..., None], states.astype(jnp.float32), zeros)
    return gates, subjects[..., None].astype(jnp.float32) * states, gates[..., None] * states
