"""Cross-entropy and probabilities for a group of labels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Logits = Float[Array, "batch classes"]


def cross_entropy(
    logits: Logits, labels: Bool[Array, "batch classes"], *, multi: bool
) -> Float[Array, " batch"]:
    """Sigmoid cross-entropy summed over classes if `multi`, and softmax cross-entropy if not."""
    if multi:
        return -jax.nn.log_sigmoid(jnp.where(labels, logits, -logits)).sum(-1)
    return -(jax.nn.log_softmax(logits) * labels).sum(-1)


def probabilities(logits: Logits, *, multi: bool) -> Float[Array, "batch classes"]:
    return jax.nn.sigmoid(logits) if multi else jax.nn.softmax(logits)
