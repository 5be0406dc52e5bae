"""An LSTM over frames, with everything that can leave the loop taken out of it."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.graph.band import shift
from jaxsocial.layers.dense import FeatureStats, StandardizedDense
from jaxsocial.layers.lstm_cell import cell

Gates = Float[Array, "batch frames 4*width"]
Sequence = Float[Array, "batch frames width"]


class LSTM(nn.Module):
    """Gates are ordered as in PyTorch. Padding follows a clip's frames, and gives zeros."""

    width: int
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch frames features"],
        mask: Bool[Array, "batch frames"],
        stats: FeatureStats | None = None,
    ) -> Sequence:
        x = jnp.where(mask[..., None], x, 0)
        inputs = StandardizedDense(4 * self.width, self.backend, name="input")(x, stats)
        shape = (self.width, 4 * self.width)
        weights = self.param(
            "recurrent", nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"), shape
        )
        outputs = recurrence(inputs, weights.astype(inputs.dtype), self.backend)
        return jnp.where(mask[..., None], outputs, 0)


class _Scans:
    """The two loops in plain JAX. A GPU is bound by launches here, so it unrolls them."""

    def __init__(self, clips: int, weights: Array, backend: Backend) -> None:
        self.weights, self.zeros = weights, jnp.zeros((clips, len(weights)), jnp.float32)
        self.scan = partial(lax.scan, unroll=16 if backend.platform == "gpu" else 1)

    def forward(self, inputs: Gates) -> tuple[Sequence, Gates, Sequence]:
        """The outputs, and for `backward` each frame's gates and the memory that it began with."""
        dtype = self.weights.dtype

        def step(state: Any, incoming: Array) -> Any:
            output, memory = state
            gates = incoming + jnp.dot(output, self.weights, preferred_element_type=jnp.float32)
            output, updated = cell(jnp.split(gates, 4, axis=1), memory)
            return (output.astype(dtype), updated), (
                output.astype(dtype),
                gates.astype(dtype),
                memory,
            )

        _, saved = self.scan(step, (self.zeros.astype(dtype), self.zeros), inputs.swapaxes(0, 1))
        return jax.tree.map(lambda stacked: stacked.swapaxes(0, 1), saved)

    def backward(self, d_outputs: Sequence, gates: Gates, memories: Sequence) -> Gates:
        transposed = self.weights.T

        def step(later: Any, frame: Any) -> Any:
            (d_heard, d_memory), (d_output, gates, memory) = later, frame
            _, pull = jax.vjp(cell, jnp.split(gates.astype(jnp.float32), 4, axis=1), memory)
            d_parts, d_memory = pull((d_output + d_heard, d_memory))
            d_gates = jnp.concatenate(d_parts, axis=1).astype(transposed.dtype)
            d_heard = jnp.dot(d_gates, transposed, preferred_element_type=jnp.float32)
            return (d_heard, d_memory), d_gates

        frames = [array.swapaxes(0, 1) for array in (d_outputs, gates, memories)]
        return self.scan(step, (self.zeros, self.zeros), frames, reverse=True)[1].swapaxes(0, 1)


def _loops(clips: int, weights: Array, backend: Backend) -> Any:
    if backend.kernels:
        from jaxsocial.layers import lstm_kernel

        if lstm_kernel.fits(clips, weights):
            return lstm_kernel.Loops(clips, weights, backend)
    return _Scans(clips, weights, backend)


def recurrence(inputs: Gates, weights: Float[Array, "width 4*width"], backend: Backend) -> Sequence:
    """Outputs h_t of the cell on gates `inputs[t] + h_(t-1) @ weights`, from a state of zeros."""
    if backend.custom_gradients:
        return _recurrence(inputs, weights, backend)
    return _Scans(len(inputs), weights, backend).forward(inputs)[0]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _recurrence(inputs: Gates, weights: Array, backend: Backend) -> Sequence:
    return _forward(inputs, weights, backend)[0]


def _forward(inputs: Gates, weights: Array, backend: Backend) -> tuple[Sequence, Any]:
    outputs, gates, memories = _loops(len(inputs), weights, backend).forward(inputs)
    return outputs, (outputs, gates, memories, weights)


def _backward(backend: Backend, saved: Any, d_outputs: Sequence) -> tuple[Gates, Array]:
    outputs, gates, memories, weights = saved
    d_gates = _loops(len(gates), weights, backend).backward(d_outputs, gates, memories)
    # One large product, where autodiff would add up a small one for each frame.
    return d_gates, jnp.einsum("btw,btg->wg", shift(outputs, -1, axis=1), d_gates)


_recurrence.defvjp(_forward, _backward)
