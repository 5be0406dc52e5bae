"""Cross-entropy and probabilities for a group of labels."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

Logits = Float[Array, "*rows classes"]


def cross_entropy(
    logits: Logits,
    labels: Bool[Array, "*rows classes"],
    *,
    multi: bool,
    smoothing: float | Float[Array, ""] = 0.0,
    positive_weights: Float[Array, " classes"] | None = None,
) -> Float[Array, "*rows"]:
    """Returns sigmoid cross-entropy summed over classes if `multi`, and else softmax cross-entropy.

    Args:
        logits: of each class.
        labels: whether each class is true.
        multi: whether an example may have any number of classes.
        smoothing: the share of the target that is spread evenly over the possible outcomes.
        positive_weights: if `multi`, a factor for each class's loss where it is true.
    """
    outcomes = 2 if multi else labels.shape[-1]
    targets = (1 - smoothing) * labels.astype(jnp.float32) + smoothing / outcomes
    if not multi:
        return optax.softmax_cross_entropy(logits, targets)
    losses = optax.sigmoid_binary_cross_entropy(logits, targets)
    if positive_weights is not None:
        losses = jnp.where(labels, positive_weights * losses, losses)
    return losses.sum(-1)


def probabilities(logits: Logits, *, multi: bool) -> Float[Array, "*rows classes"]:
    """Returns each class's sigmoid if `multi`, and else the softmax over classes."""
    return jax.nn.sigmoid(logits) if multi else jax.nn.softmax(logits)
