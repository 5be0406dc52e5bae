"""Sub-groups of a frame's people, the relations between them, and a GCN over both (MSIR).

Every function takes any leading axes, such as batch and frames.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxsocial.core.backend import PLAIN, Backend

Mask = Bool[Array, "... people"]
Between = Float32[Array, "... people people"]
Members = Int32[Array, "... people size"]
EPSILON = 1e-5


def squash(x: Array | float) -> Array:
    """h(x) = (tanh x + 1) / 2."""
    return (jnp.tanh(x) + 1) / 2


def cosine_similarities(x: Float[Array, "... people width"], mask: Mask) -> Between:
    """cos(x_i, x_j), which is 0 for an empty slot or a vector of zeros.

    >>> x, mask = jnp.array([[2.0, 0], [-1, 0], [1, 1]]), jnp.array([True, True, False])
    >>> cosine_similarities(x, mask)[0].round().tolist()
    [1.0, -1.0, 0.0]
    """
    x = jnp.where(mask[..., None], x, 0)
    products = jnp.einsum(
        "...id,...jd->...ij", x, x, precision="highest", preferred_element_type=jnp.float32
    )
    scale = lax.rsqrt((products * jnp.eye(mask.shape[-1])).sum(-1) + 1e-12)
    return products * scale[..., :, None] * scale[..., None, :]


def squared_distances(p: Float[Array, "... people channels"], mask: Mask) -> Between:
    """|p_i - p_j|^2. An empty slot lies at the origin.

    >>> squared_distances(jnp.array([[1.0, 1], [4, 5]]), jnp.array([True, True])).tolist()
    [[0.0, 25.0], [25.0, 0.0]]
    """
    p = jnp.where(mask[..., None], p, 0).astype(jnp.float32)
    squares = [jnp.square(c[..., :, None] - c[..., None, :]) for c in jnp.unstack(p, axis=-1)]
    return reduce(jnp.add, squares)


def divide_sub_groups(similarity: Between, mask: Mask, size: int, dilation: int = 1) -> Members:
    """Row a is person a, then the others by falling `similarity[a]`: every `dilation`-th of those.

    -1 fills a row where people run out, and that of an empty slot. Ties go to the lower slot.

    >>> place = jnp.array([[0.0], [1.0], [5.0], [9.0]])
    >>> mask = jnp.array([True, True, True, False])
    >>> divide_sub_groups(-squared_distances(place, mask), mask, 2).tolist()
    [[0, 1], [1, 0], [2, 1], [-1, -1]]
    """
    people = mask.shape[-1]
    score = jnp.where(jnp.eye(people, dtype=bool), jnp.inf, lax.stop_gradient(similarity))
    score = jnp.where(_both(mask), score, -jnp.inf)
    best, members = lax.top_k(score, min((size - 1) * dilation + 1, people))
    members = jnp.where(best > -jnp.inf, members, -1)[..., ::dilation]
    padding = [*[(0, 0)] * mask.ndim, (0, size - members.shape[-1])]
    return jnp.pad(members, padding, constant_values=-1)


def relation_matrix(
    similarity: Between,
    positions: Float[Array, "... people channels"],
    mask: Mask,
    *,
    alpha: Array | float = 0.5,
    threshold: Array | float = 0.5,
) -> Between:
    """RAM = alpha h(similarity) + (1 - alpha) exp(-|p_i - p_j|^2 / channels), or 0 if it is less
    than `threshold`. The RAM of two sub-groups is the block of their rows and columns.

    >>> place, mask = jnp.array([[0.0], [3.0]]), jnp.array([True, True])
    >>> relation_matrix(jnp.zeros((2, 2)), place, mask).tolist()
    [[0.75, 0.0], [0.0, 0.75]]
    """
    near = jnp.exp(-squared_distances(positions, mask) / positions.shape[-1])
    relations = alpha * squash(jnp.where(_both(mask), similarity, 0)) + (1 - alpha) * near
    return jnp.where(_both(mask) & (relations >= threshold), relations, 0)


def normalize_relations(block: Float[Array, "... rows columns"]) -> Array:
    """RAM_ij / sqrt(rowsum_i colsum_j + 1e-5). Unlike a softmax, it leaves a zero at zero.

    >>> [round(x, 3) for x in normalize_relations(jnp.array([[1.0, 3.0, 0.0]]))[0].tolist()]
    [0.5, 0.866, 0.0]
    """
    return block * lax.rsqrt(block.sum(-1, keepdims=True) * block.sum(-2, keepdims=True) + EPSILON)


def sub_group_gcn(
    x: Float[Array, "... people width"],
    relations: Between,
    members: Members,
    *,
    normalize: bool = True,
    pool_first: bool = False,
    unroll: bool = False,
    backend: Backend = PLAIN,
) -> Float32[Array, "... people width"]:
    """For each sub-group a, what its centre hears of Z_a = mean over b != a of ReLU(RAM_ab x_b).

    The centre hears through D^-1/2 A D^-1/2, for the star A with self-loops. `x` is already
    projected. `pool_first` takes the mean inside the ReLU, which is `people` times less work.
    A `backend` with custom gradients trains faster on a CPU, but does not allow `jax.jvp`.

    >>> x, alone = jnp.array([[1.0], [2.0]]), jnp.array([[0], [1]])
    >>> sub_group_gcn(x, jnp.ones((2, 2)), alone, normalize=False).tolist()
    [[2.0], [1.0]]
    """
    matmul = _matmul if backend.custom_gradients else jnp.matmul
    people, size = members.shape[-2:]
    present, filled = members[..., 0] >= 0, members >= 0
    x, relations = jnp.where(present[..., None], x, 0), jnp.where(_both(present), relations, 0)
    chosen = (members[..., None] == jnp.arange(people)).astype(jnp.float32)
    count = jnp.maximum(filled.sum(-1, keepdims=True), 1)
    star = jnp.where(jnp.arange(size) == 0, 1 / count, (2 * count) ** -0.5)
    # The star's and the mean's weights are positive, so they may go inside the ReLU.
    weights = star / jnp.maximum(present.sum(-1) - 1, 1)[..., None, None]
    rows = _exact("...aim,...mn->...ain", chosen * weights[..., None], relations)
    if pool_first:
        heard = rows * _pooled_scale(relations, chosen, normalize)
        return _activated(heard, x, matmul)

    blocks = _exact("...ain,...bjn->b...aij", rows, chosen)
    if normalize:
        weights = weights[..., None]
        blocks = normalize_relations(blocks / weights) * weights
    blocks *= 1 - jnp.eye(people).reshape(people, *[1] * (x.ndim - 2), people, 1, 1)
    partners = jnp.moveaxis(chosen.astype(x.dtype), -3, 0)

    # A partner at a time, computed again for the gradient: all at once is people^2 size width.
    @partial(jax.checkpoint, prevent_cse=unroll)
    def from_partner(block: Array, partner: Array) -> Array:
        return _activated(block, matmul(partner, x), matmul)

    def add(total: Array, one: tuple[Array, Array]) -> tuple[Array, None]:
        return total + from_partner(*one), None

    return lax.scan(add, jnp.zeros(x.shape), (blocks, partners), unroll=unroll)[0]


def _pooled_scale(relations: Between, chosen: Array, normalize: bool) -> Array:
    """[a, i, n]: the sum over partners b that hold n of the factor that normalises RAM_ab there.

    With the 1e-5 in each of the two sums, the factor splits, and no block is ever formed.
    """
    inside = chosen.sum(-2)
    by_row = by_column = jnp.ones_like(relations)
    if normalize:
        by_row = lax.rsqrt(_exact("...mn,...bn->...mb", relations, inside) + EPSILON)
        by_column = lax.rsqrt(_exact("...am,...mn->...an", inside, relations) + EPSILON)
    partners = _exact("...aim,...mb->...aib", chosen, by_row)
    partners *= 1 - jnp.eye(relations.shape[-1])[:, None]
    return _exact("...aib,...bn->...ain", partners, inside) * by_column[..., None, :]


def _activated(
    heard: Float[Array, "... people size senders"],
    x: Array,
    matmul: Callable[[Array, Array], Array],
) -> Array:
    *leading, people, size, senders = heard.shape
    states = jax.nn.relu(matmul(heard.astype(x.dtype).reshape(*leading, people * size, senders), x))
    states = states.reshape(*leading, people, size, -1).astype(jnp.float32)
    return reduce(jnp.add, jnp.unstack(states, axis=-2))


@jax.custom_vjp
def _matmul(weights: Array, x: Array) -> Array:
    return weights @ x


def _matmul_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Turns the small `weights` around. Autodiff would turn the wide gradient, slowly on a CPU."""
    weights, x = saved
    return jnp.einsum("...id,...jd->...ij", dy, x), weights.mT @ dy


_matmul.defvjp(lambda weights, x: (weights @ x, (weights, x)), _matmul_backward)


def _exact(formula: str, *operands: Array) -> Array:
    return jnp.einsum(formula, *operands, precision="highest")


def _both(mask: Mask) -> Bool[Array, "... people people"]:
    return mask[..., :, None] & mask[..., None, :]
