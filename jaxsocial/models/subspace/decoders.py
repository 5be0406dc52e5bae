"""A network for each view that rebuilds it from h, and the fit of h to an example's views."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import Backend

Vectors = Float[Array, "batch width"]
Decode = Callable[[Vectors], list[Float[Array, "batch codes"]]]


class Decoders(nn.Module):
    """MLPs that begin by keeping lengths, so that one learning rate for h suits all sizes."""

    hidden: tuple[int, ...]
    backend: Backend

    @nn.compact
    def __call__(self, width: int, outputs: Sequence[int]) -> Decode:
        """A pure function, which a loop may differentiate."""
        dtype = self.backend.dtype

        def kernel(name: str, inputs: int, outputs: int) -> Array:
            # The gradient comes out this way round, and a CPU updates across it five times slower.
            return self.param(name, nn.initializers.orthogonal(), (outputs, inputs)).astype(dtype)

        def product(x: Array, kernel: Array) -> Array:
            return jnp.inner(x.astype(dtype), kernel, preferred_element_type=jnp.float32)

        # The views' first layers are one matrix: one product, and orthogonal to each other.
        sizes = [(*self.hidden, size) for size in outputs]
        ends = list(accumulate(own[0] for own in sizes))
        first = kernel("first", width, ends[-1])
        later = [
            [
                (
                    self.param(f"bias{view}_{layer}", nn.initializers.zeros, shape[:1]),
                    kernel(f"kernel{view}_{layer}", *shape),
                )
                for layer, shape in enumerate(pairwise(own))
            ]
            for view, own in enumerate(sizes)
        ]

        def decode(h: Vectors) -> list[Array]:
            rebuilt = []
            for x, layers in zip(jnp.split(product(h, first), ends[:-1], 1), later, strict=True):
                for bias, kernel in layers:
                    # Entries of a unit vector are too small to bend SiLU, so they are scaled for
                    # it. A ReLU would let rounding change the course of the fit.
                    scale = (len(bias) * len(later)) ** 0.5
                    x = product(nn.silu((x + bias) * scale) / scale, kernel)
                rebuilt.append(x)
            return rebuilt

        return decode


def residuals(
    decode: Decode, views: Sequence[Array], present: Sequence[Bool[Array, " batch"]], h: Vectors
) -> list[Float[Array, "batch codes"]]:
    """f_v(h) - x_v, and 0 for a view that is missing."""
    each = zip(decode(h), views, present, strict=True)
    return [jnp.where(has[:, None], rebuilt - view, 0) for rebuilt, view, has in each]


def squared_length(parts: Sequence[Float[Array, "batch codes"]]) -> Float[Array, " batch"]:
    return jnp.stack([jnp.square(part).sum(1) for part in parts]).sum(0)


def distortion(decode: Decode, h: Vectors) -> Float[Array, " batch"]:
    """(|f(h)| - |h|)^2. Unchecked, SGD stretches the decoders until h's own step overshoots."""
    rebuilt, own = (jnp.sqrt(squared_length(x) + 1e-12) for x in (decode(h), [h]))
    return jnp.square(rebuilt - own)


def fit_vectors(residual: Decode, start: Vectors, steps: int) -> Vectors:
    """Steepest descent on |residual(h)|^2, for each example by itself.

    A step of length |g|^2 / |J g|^2 along the gradient g is the best one for the linearised
    decoders J. So there is no rate to tune, however training has scaled them.
    """

    def descend(_: Array, h: Vectors) -> Vectors:
        error, linear = jax.linearize(residual, h)
        (gradient,) = jax.linear_transpose(linear, h)(error)
        slope, curvature = squared_length([gradient]), squared_length(linear(gradient)) + 1e-20
        # The quotient's derivative overflows where h has arrived, or the example has no views.
        moves = curvature > 1e-18
        length = jnp.where(
            moves, slope / jnp.where(moves, curvature, 1), lax.stop_gradient(slope / curvature)
        )
        return h - length[:, None] * gradient

    return lax.fori_loop(0, steps, descend, start)
