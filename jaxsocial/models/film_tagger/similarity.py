"""The three losses of the similarity task, a value for each example."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Features = Float[Array, "batch width"]
Centres = Float[Array, "classes width"]
Labels = Bool[Array, "batch classes"]
Losses = Float[Array, " batch"]


def unit(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def triplet(
    anchors: Features,
    others: Float[Array, "others width"],
    positive: Bool[Array, "batch others"],
    negative: Bool[Array, "batch others"],
    margin: float,
) -> Losses:
    """Equation 4 with the farthest positive and the nearest negative; 0 without one of each.

    The distance is the squared one between unit vectors, which is at most 4.
    """
    distance = 2 - 2 * jnp.matmul(unit(anchors), unit(others).T, precision="highest")
    farthest = jnp.where(positive, distance, 0).max(-1)
    nearest = jnp.where(negative, distance, 4).min(-1)
    return jax.nn.relu(farthest - nearest + margin) * (positive.any(-1) & negative.any(-1))


def sphereface(x: Features, centres: Centres, labels: Labels, margin: int, blend: float) -> Losses:
    """Liu et al., 2017: a true class's angle counts `margin` times, and a logit has x's length."""
    cosine = _cosines(x, centres)
    angle = margin * jnp.arccos(cosine)
    update_order = jnp.floor(angle / jnp.pi)
    falling = (1 - 2 * (update_order % 2)) * jnp.cos(angle) - 2 * update_order
    logits = jnp.where(labels, (blend * cosine + falling) / (blend + 1), cosine)
    return _cross_entropy(logits * (x * unit(x)).sum(-1, keepdims=True), labels)


def arcface(x: Features, centres: Centres, labels: Labels, margin: float, scale: float) -> Losses:
    """Deng et al., 2019: `margin` is added to a true class's angle."""
    cosine = _cosines(x, centres)
    angle = jnp.arccos(cosine) + margin
    # Past pi the cosine would rise again.
    falling = jnp.where(angle < jnp.pi, jnp.cos(angle), cosine - margin * jnp.sin(margin))
    return _cross_entropy(scale * jnp.where(labels, falling, cosine), labels)


def _cosines(x: Features, centres: Centres) -> Float[Array, "batch classes"]:
    cosine = jnp.matmul(unit(x), unit(centres).T, precision="highest")
    return jnp.clip(cosine, -1 + 1e-6, 1 - 1e-6)  # where arccos has a finite slope


def _cross_entropy(logits: Float[Array, "batch classes"], labels: Labels) -> Losses:
    """The mean over an example's true classes."""
    return -(jax.nn.log_softmax(logits) * labels).sum(-1) / jnp.maximum(labels.sum(-1), 1)
