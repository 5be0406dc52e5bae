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

Mask = Bool[Array, "*batch people"]
Pairwise = Float32[Array, "*batch people people"]
Members = Int32[Array, "*batch people size"]
EPSILON = 1e-5


def squash(x: Array | float) -> Array:
    """Returns the paper's h(x) = (tanh x + 1) / 2."""
    return (jnp.tanh(x) + 1) / 2


def squared_distances(p: Float[Array, "*batch people channels"], mask: Mask) -> Pairwise:
    """Returns |p_i - p_j|^2. An empty slot lies at the origin.

    >>> squared_distances(jnp.array([[1.0, 1], [4, 5]]), jnp.array([True, True])).tolist()
    [[0.0, 25.0], [25.0, 0.0]]
    """
    p = jnp.where(mask[..., None], p, 0).astype(jnp.float32)
    squares = [jnp.square(c[..., :, None] - c[..., None, :]) for c in jnp.unstack(p, axis=-1)]
    return reduce(jnp.add, squares)


def divide_sub_groups(similarity: Pairwise, mask: Mask, size: int, dilation: int = 1) -> Members:
    """Returns the slots of each person's sub-group of `size`.

    Row a lists person a and then the others by falling `similarity[a]`, and keeps every
    `dilation`-th of that list. Ties go to the lower slot. Where people run out, and in the row of
    an empty slot, it holds -1.

    >>> positions = jnp.array([[0.0], [1.0], [5.0], [9.0]])
    >>> mask = jnp.array([True, True, True, False])
    >>> divide_sub_groups(-squared_distances(positions, mask), mask, 2).tolist()
    [[0, 1], [1, 0], [2, 1], [-1, -1]]
    """
    people = mask.shape[-1]
    score = jnp.where(jnp.eye(people, dtype=bool), jnp.inf, lax.stop_gradient(similarity))
    score = jnp.where(_pair_mask(mask), score, -jnp.inf)
    best, members = lax.top_k(score, min((size - 1) * dilation + 1, people))
    members = jnp.where(best > -jnp.inf, members, -1)[..., ::dilation]
    padding = [*[(0, 0)] * mask.ndim, (0, size - members.shape[-1])]
    return jnp.pad(members, padding, constant_values=-1)


def relation_matrix(
    similarity: Pairwise,
    positions: Float[Array, "*batch people channels"],
    mask: Mask,
    *,
    alpha: Array | float = 0.5,
    threshold: Array | float = 0.5,
) -> Pairwise:
    """Returns the paper's relation matrix, RAM, between all people.

    RAM = alpha h(similarity) + (1 - alpha) exp(-|p_i - p_j|^2 / channels), or 0 where that is less
    than `threshold`. The RAM of two sub-groups is the block of their rows and columns.

    >>> positions, mask = jnp.array([[0.0], [3.0]]), jnp.array([True, True])
    >>> relation_matrix(jnp.zeros((2, 2)), positions, mask).tolist()
    [[0.75, 0.0], [0.0, 0.75]]
    """
    near = jnp.exp(-squared_distances(positions, mask) / positions.shape[-1])
    relations = alpha * squash(jnp.where(_pair_mask(mask), similarity, 0)) + (1 - alpha) * near
    return jnp.where(_pair_mask(mask) & (relations >= threshold), relations, 0)


def normalize_relations(
    block: Float[Array, "*batch rows columns"],
) -> Float[Array, "*batch rows columns"]:
    """Returns RAM_ij / sqrt(rowsum_i colsum_j + 1e-5). Unlike a softmax, it keeps zeros at zero.

    >>> [round(x, 3) for x in normalize_relations(jnp.array([[1.0, 3.0, 0.0]]))[0].tolist()]
    [0.5, 0.866, 0.0]
    """
    return block * lax.rsqrt(block.sum(-1, keepdims=True) * block.sum(-2, keepdims=True) + EPSILON)


def sub_group_gcn(
    x: Float[Array, "*batch people width"],
    relations: Pairwise,
    members: Members,
    *,
    normalize: bool = True,
    pool_first: bool = False,
    unroll: bool = False,
    backend: Backend = PLAIN,
) -> Float32[Array, "*batch people width"]:
    """Returns the state of each sub-group's centre, after a GCN between all pairs of sub-groups.

    The members of sub-group a get Z_a = mean over b != a of ReLU(RAM_ab x_b). Its centre then
    aggregates Z_a through D^-1/2 A D^-1/2, where A is the star with self-loops.

    Args:
        x: the people's features, already projected.
        relations: from `relation_matrix`.
        members: from `divide_sub_groups`.
        normalize: whether each RAM_ab goes through `normalize_relations`.
        pool_first: takes the mean inside the ReLU, which is `people` times less work.
        unroll: unrolls the loop over b, which is faster on an accelerator.
        backend: one with custom gradients trains faster on a CPU, but does not allow `jax.jvp`.

    >>> x, alone = jnp.array([[1.0], [2.0]]), jnp.array([[0], [1]])
    >>> sub_group_gcn(x, jnp.ones((2, 2)), alone, normalize=False).tolist()
    [[2.0], [1.0]]
    """
    matmul = _matmul if backend.custom_gradients else jnp.matmul
    people, size = members.shape[-2:]
    present, filled = members[..., 0] >= 0, members >= 0
    x, relations = jnp.where(present[..., None], x, 0), jnp.where(_pair_mask(present), relations, 0)
    one_hot = (members[..., None] == jnp.arange(people)).astype(jnp.float32)
    count = jnp.maximum(filled.sum(-1, keepdims=True), 1)
    star = jnp.where(jnp.arange(size) == 0, 1 / count, (2 * count) ** -0.5)
    # The star's and the mean's weights are positive, so they may go inside the ReLU.
    weights = star / jnp.maximum(present.sum(-1) - 1, 1)[..., None, None]
    rows = _exact_einsum("...aim,...mn->...ain", one_hot * weights[..., None], relations)
    if pool_first:
        return _aggregate(rows * _pooled_scale(relations, one_hot, normalize), x, matmul)

    blocks = _exact_einsum("...ain,...bjn->b...aij", rows, one_hot)
    if normalize:
        weights = weights[..., None]
        blocks = normalize_relations(blocks / weights) * weights
    blocks *= 1 - jnp.eye(people).reshape(people, *[1] * (x.ndim - 2), people, 1, 1)
    partners = jnp.moveaxis(one_hot.astype(x.dtype), -3, 0)

    # A partner at a time, computed again for the gradient: all at once is people^2 size width.
    @partial(jax.checkpoint, prevent_cse=unroll)
    def from_partner(block: Array, partner: Array) -> Array:
        return _aggregate(block, matmul(partner, x), matmul)

    def add(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        return total + from_partner(*inputs), None

    return lax.scan(add, jnp.zeros(x.shape), (blocks, partners), unroll=unroll)[0]


def _pooled_scale(relations: Pairwise, one_hot: Array, normalize: bool) -> Array:
    """Returns at [a, i, n] the factor that normalises RAM_ab, summed over the b that hold n.

    With the 1e-5 in each of the two sums, the factor splits, and no block is ever formed.
    """
    inside = one_hot.sum(-2)
    by_row = by_column = jnp.ones_like(relations)
    if normalize:
        by_row = lax.rsqrt(_exact_einsum("...mn,...bn->...mb", relations, inside) + EPSILON)
        by_column = lax.rsqrt(_exact_einsum("...am,...mn->...an", inside, relations) + EPSILON)
    partners = _exact_einsum("...aim,...mb->...aib", one_hot, by_row)
    partners *= 1 - jnp.eye(relations.shape[-1])[:, None]
    return _exact_einsum("...aib,...bn->...ain", partners, inside) * by_column[..., None, :]


def _aggregate(
    edges: Float[Array, "*batch people size senders"],
    x: Array,
    matmul: Callable[[Array, Array], Array],
) -> Array:
    """Returns the sum of ReLU(edges @ x) over each sub-group's members."""
    *leading, people, size, senders = edges.shape
    states = jax.nn.relu(matmul(edges.astype(x.dtype).reshape(*leading, people * size, senders), x))
    states = states.reshape(*leading, people, size, -1).astype(jnp.float32)
    return reduce(jnp.add, jnp.unstack(states, axis=-2))


@jax.custom_vjp
def _matmul(weights: Array, x: Array) -> Array:
    return weights @ x


def _matmul_backward(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Transposes the small `weights`. Autodiff would transpose the wide gradient, which is slow."""
    weights, x = residuals
    return jnp.einsum("...id,...jd->...ij", dy, x), weights.mT @ dy


_matmul.defvjp(lambda weights, x: (weights @ x, (weights, x)), _matmul_backward)


def _exact_einsum(formula: str, *operands: Array) -> Array:
    return jnp.einsum(formula, *operands, precision="highest")


def _pair_mask(mask: Mask) -> Bool[Array, "*batch people people"]:
    return mask[..., :, None] & mask[..., None, :]
