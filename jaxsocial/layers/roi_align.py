"""RoIAlign as two matrix products."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def roi_align(
    features: Float[Array, "height width channels"],
    boxes: Float[Array, "boxes 4"],
    size: tuple[int, int],
    *,
    samples: int = 2,
) -> Float[Array, "boxes rows columns channels"]:
    """Pools each box to `size` = (rows, columns) bins, as torchvision does with `aligned=True`.

    Boxes are x1, y1, x2, y2 in cells of `features`. A bin is the mean of `samples` x `samples`
    bilinear samples. Those are separable, so pooling is `rows @ features @ columns.T`, with no
    gather.
    """
    height, width, _ = features.shape
    rows = _weights(boxes[:, 1], boxes[:, 3], size[0], samples, height).astype(features.dtype)
    columns = _weights(boxes[:, 0], boxes[:, 2], size[1], samples, width).astype(features.dtype)
    return jnp.einsum("nrh,hwd,ncw->nrcd", rows, features, columns)


def pool_regions(
    image: Float[Array, "height width channels"],
    boxes: Float[Array, "boxes 4"],
    size: tuple[int, int],
    samples: int = 2,
) -> Float[Array, "boxes rows columns channels"]:
    """Returns `roi_align` of boxes that are given as fractions of the image."""
    height, width, _ = image.shape
    return roi_align(image, boxes * jnp.array([[width, height] * 2]), size, samples=samples)


def _weights(
    low: Float[Array, " boxes"], high: Float[Array, " boxes"], bins: int, samples: int, cells: int
) -> Float[Array, "boxes bins cells"]:
    """Returns the weight of each cell in each bin, along one axis."""
    steps = (jnp.arange(bins * samples) + 0.5) / (bins * samples)
    points = (low[:, None] + (high - low)[:, None] * steps[None] - 0.5)[..., None]
    distance = jnp.abs(jnp.clip(points, 0, cells - 1) - jnp.arange(cells)[None, None])
    weights = jnp.where((points >= -1) & (points <= cells), jnp.maximum(1 - distance, 0), 0)
    return weights.reshape(len(low), bins, samples, cells).mean(2)
