"""Cosines between people, within a frame and across frames. They are computed in float32."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

from jaxsocial.graph.band import shift


def cosine_similarities(
    x: Float[Array, "*batch people width"], mask: Bool[Array, "*batch people"]
) -> Float32[Array, "*batch people people"]:
    """Returns cos(x_i, x_j), which is 0 for an empty slot or a vector of zeros.

    >>> x, mask = jnp.array([[2.0, 0], [-1, 0], [1, 1]]), jnp.array([True, True, False])
    >>> cosine_similarities(x, mask)[0].round().tolist()
    [1.0, -1.0, 0.0]
    """
    x = jnp.where(mask[..., None], x, 0)
    products = _dot_products(x, x)
    squared_norms = jnp.where(jnp.eye(mask.shape[-1], dtype=bool), products, 0).sum(-1)
    return _cosines(products, squared_norms, squared_norms)


def cosine_distances(
    features: Float[Array, "*batch frames people width"], reach: int
) -> Float32[Array, "*batch frames reach people people"]:
    """Returns 1 - cos between people of nearby frames. A vector of zeros is at distance 1.

    `[t, r, i, j]` is between person i of frame t and person j of frame t + r + 1.

    >>> features = jnp.array([[[1.0, 0.0]], [[2.0, 0.0]], [[-1.0, 0.0]]])
    >>> cosine_distances(features, reach=1)[:2].ravel().tolist()
    [0.0, 2.0]
    """
    squared_norms = jnp.square(features.astype(jnp.float32)).sum(-1)
    distances = []
    for gap in range(1, reach + 1):
        products = _dot_products(features, shift(features, gap, axis=-3))
        distances.append(1 - _cosines(products, squared_norms, shift(squared_norms, gap, axis=-2)))
    return jnp.stack(distances, axis=-3)


def _dot_products(a: Array, b: Array) -> Array:
    return jnp.einsum(
        "...id,...jd->...ij", a, b, precision="highest", preferred_element_type=jnp.float32
    )


def _cosines(products: Array, row_squares: Array, column_squares: Array) -> Array:
    """Divides by the norms. A norm of 0 counts as 1, which keeps the derivatives finite."""
    rows, columns = (jnp.sqrt(jnp.where(x > 0, x, 1)) for x in (row_squares, column_squares))
    return products / (rows[..., :, None] * columns[..., None, :])
