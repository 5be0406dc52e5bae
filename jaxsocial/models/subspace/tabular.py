"""What we added to the subspace model for small tables. None of it is in the paper.

The preset `subspace/tabular` uses all of it. `targets.py` has its quantile bins.
"""

from collections.abc import Sequence
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsocial.layers.norms import l2_normalize, squared_norm
from jaxsocial.layers.pooling import Seeds, dropout
from jaxsocial.models.base import Context
from jaxsocial.models.subspace.config import SubspaceConfig

Vectors = Float[Array, "batch width"]


def length_distortion(
    rebuilt: Sequence[Float[Array, "batch _"]], h: Vectors
) -> Float[Array, " batch"]:
    """Returns (|f(h)| - |h|)^2, the loss of `keep_lengths`.

    Without it, SGD stretches the decoders until the step on h overshoots.
    """
    return jnp.square(jnp.sqrt(squared_norm(*rebuilt) + 1e-12) - jnp.sqrt(squared_norm(h) + 1e-12))


def normalize_and_perturb(
    config: SubspaceConfig, h: Vectors, seed: Seeds, context: Context
) -> Vectors:
    """Applies `unit` and `noise` to h. An example with seed 0 gets no noise."""
    if config.unit:
        h = l2_normalize(h, eps=1e-4)
    if context.deterministic:
        return h
    normal = partial(jax.random.normal, shape=h.shape[1:])
    noise = jax.vmap(lambda seed: normal(jax.random.key(seed)))(seed)
    return h + jnp.where(seed == 0, 0, config.noise)[:, None] * noise


def with_prototypes(
    config: SubspaceConfig, features: Vectors, seed: Seeds, context: Context, dtype: DTypeLike
) -> Float[Array, "batch _"]:
    """Returns the scaled features, followed by a softmax of their products with the prototypes.

    The prototypes become a layer of the compact module that calls this.
    """
    init = nn.initializers.normal(0.5 / config.width**0.5)
    prototypes = nn.Dense(config.prototypes, dtype=dtype, kernel_init=init, name="prototypes")
    nearness = nn.softmax(prototypes(features).astype(jnp.float32)) * config.prototypes**0.5
    if not context.deterministic:
        nearness = dropout(nearness, config.dropout, seed, stream=1)
    # In sparse data a single word can decide a label, which takes a linear classifier. On dense
    # measurements, a linear classifier only overfits.
    gain = config.sparse_gain * context.buffers["sparsity"] ** 2
    return jnp.concatenate([gain * features, nearness], 1)
