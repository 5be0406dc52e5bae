"""The loss of a global batch and its gradient, at once or accumulated over parts of the batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsocial.graph.rows import Rows
from jaxsocial.models.contract import Term
from jaxsocial.training.devices import DATA

# From the weights that move, the examples' own state, and a batch.
Terms = Callable[[Any, Any, Any], dict[str, Term]]


def loss_and_gradients(
    terms: Terms, params: Any, own: Any, batch: Any, parts: int
) -> tuple[Array, Any, Any]:
    """The global loss, its gradient for `params`, and that for this device's examples."""

    def weights(own: Any, batch: Any) -> dict[str, Array]:
        # The compiler drops the network from this pass, unless a weight depends on it.
        return {name: term.weights.sum() for name, term in terms(params, own, batch).items()}

    def share_of_loss(params: Any, own: Any, batch: Any, totals: Any) -> Array:
        loss = jnp.float32(0)
        for name, (values, weights) in terms(params, own, batch).items():
            total = totals[name] if totals else lax.psum(weights.sum(), DATA)
            loss += (values * weights).sum(where=weights > 0) / jnp.where(total > 0, total, 1)
        return loss

    differentiated = jax.value_and_grad(share_of_loss, (0, 1))
    if parts == 1:
        loss, (gradients, of_own) = differentiated(params, own, batch, None)
    else:

        def add(sums: Any, part: Array) -> Any:
            loss, (gradients, of_own) = differentiated(
                params, *_part((own, batch), part, parts), totals
            )
            return jax.tree.map(jnp.add, sums, (loss, gradients)), of_own

        each = lax.map(lambda part: weights(*_part((own, batch), part, parts)), jnp.arange(parts))
        totals = lax.psum(jax.tree.map(jnp.sum, each), DATA)
        zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
        (loss, gradients), of_own = lax.scan(add, zeros, jnp.arange(parts))
        of_own = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), of_own)
    if lax.axis_size(DATA) > 1:  # a CPU would copy all gradients even for one device
        loss, gradients = lax.psum((loss, gradients), DATA)
    return loss, gradients, of_own


def _part(batch: Any, part: Array, parts: int) -> Any:
    def cut(x: Any) -> Any:
        if isinstance(x, Rows):
            return Rows(x.table, cut(x.at))
        return x.reshape(parts, len(x) // parts, *x.shape[1:])[part]

    return jax.tree.map(cut, batch, is_leaf=lambda x: isinstance(x, Rows))
