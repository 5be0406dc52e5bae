"""An LSTM over frames, with everything that can leave the loop taken out of it."""

from functools import partial
from typing import Protocol, runtime_checkable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.graph.band import shift
from jaxsocial.layers.dense import FeatureStats, StandardizedDense

Gates = Float[Array, "batch frames gates"]  # four for each unit
States = Float[Array, "batch frames width"]
State = Float[Array, "batch width"]


class LSTM(nn.Module):
    """An LSTM whose gates are ordered as in PyTorch.

    Padding must follow a clip's frames, and gives zeros. `stats` standardise the input.
    """

    width: int
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch frames features"],
        mask: Bool[Array, "batch frames"],
        stats: FeatureStats | None = None,
    ) -> States:
        x = jnp.where(mask[..., None], x, 0)
        inputs = StandardizedDense(4 * self.width, self.backend, name="input")(x, stats)
        init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        weights = self.param("recurrent", init, (self.width, 4 * self.width))
        outputs = recurrence(inputs, weights.astype(inputs.dtype), self.backend)
        return jnp.where(mask[..., None], outputs, 0)


def cell(gates: list[State], c: State) -> tuple[State, State]:
    """Returns the output h and the next cell state c, for the scan and the kernel alike."""
    i, f, g, o = gates
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def recurrence(inputs: Gates, weights: Float[Array, "width gates"], backend: Backend) -> States:
    """Returns the outputs h_t of the cell on gates `inputs[t] + h_(t-1) @ weights`, from zeros."""
    if backend.custom_gradients:
        return _recurrence(inputs, weights, backend)
    return _Scans(len(inputs), weights, backend).forward(inputs)[0]


@runtime_checkable
class _Loops(Protocol):
    """The loops over frames, which `_Scans` and the kernels both implement."""

    def forward(self, inputs: Gates) -> tuple[States, Gates, States]:
        """Returns the outputs, each frame's gates, and the cell state that it began with."""

    def backward(self, d_outputs: States, gates: Gates, cells: States) -> Gates:
        """Returns the gradient of the gates."""


class _Scans:
    """The two loops in plain JAX. A GPU is bound by launches here, so it unrolls them."""

    def __init__(self, clips: int, weights: Array, backend: Backend) -> None:
        self.weights, self.zeros = weights, jnp.zeros((clips, len(weights)), jnp.float32)
        self.scan = partial(lax.scan, unroll=16 if backend.platform == "gpu" else 1)

    def forward(self, inputs: Gates) -> tuple[States, Gates, States]:
        dtype = self.weights.dtype

        def step(
            state: tuple[State, State], frame: Array
        ) -> tuple[tuple[State, State], tuple[State, Array, State]]:
            h, c = state
            gates = frame + jnp.dot(h, self.weights, preferred_element_type=jnp.float32)
            h, next_c = cell(jnp.split(gates, 4, axis=1), c)
            return (h.astype(dtype), next_c), (h.astype(dtype), gates.astype(dtype), c)

        _, stacked = self.scan(step, (self.zeros.astype(dtype), self.zeros), inputs.swapaxes(0, 1))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), stacked)

    def backward(self, d_outputs: States, gates: Gates, cells: States) -> Gates:
        transposed = self.weights.T

        def step(
            d_state: tuple[State, State], frame: list[Array]
        ) -> tuple[tuple[State, State], Array]:
            (dh, dc), (d_output, gates, c) = d_state, frame
            _, vjp_fn = jax.vjp(cell, jnp.split(gates.astype(jnp.float32), 4, axis=1), c)
            d_parts, dc = vjp_fn((d_output + dh, dc))
            d_gates = jnp.concatenate(d_parts, axis=1).astype(transposed.dtype)
            dh = jnp.dot(d_gates, transposed, preferred_element_type=jnp.float32)
            return (dh, dc), d_gates

        frames = [array.swapaxes(0, 1) for array in (d_outputs, gates, cells)]
        return self.scan(step, (self.zeros, self.zeros), frames, reverse=True)[1].swapaxes(0, 1)


def _loops(clips: int, weights: Array, backend: Backend) -> _Loops:
    if backend.kernels:
        from jaxsocial.layers import lstm_kernel

        if lstm_kernel.fits(clips, weights):
            return lstm_kernel.KernelLoops(clips, weights, backend)
    return _Scans(clips, weights, backend)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _recurrence(inputs: Gates, weights: Array, backend: Backend) -> States:
    return _forward(inputs, weights, backend)[0]


def _forward(inputs: Gates, weights: Array, backend: Backend) -> tuple[States, tuple[Array, ...]]:
    outputs, gates, cells = _loops(len(inputs), weights, backend).forward(inputs)
    return outputs, (outputs, gates, cells, weights)


def _backward(
    backend: Backend, residuals: tuple[Array, ...], d_outputs: States
) -> tuple[Gates, Array]:
    outputs, gates, cells, weights = residuals
    d_gates = _loops(len(gates), weights, backend).backward(d_outputs, gates, cells)
    # One large product, where autodiff would add up a small one for each frame.
    return d_gates, jnp.einsum("btw,btg->wg", shift(outputs, -1, axis=1), d_gates)


_recurrence.defvjp(_forward, _backward)
