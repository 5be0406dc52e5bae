"""The whole recurrence as one persistent Pallas kernel for each direction.

A program keeps the weights of a few units on its multiprocessor for all frames. The programs that
share a clip trade results through a mailbox in the GPU's cache. Each value there carries a stamp,
so a reader polls the data itself and needs no flag or fence. Two boxes in turn are enough: nobody
can post step s + 2 until everybody has read step s.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxsocial.core.backend import Backend, Ref, has_triton
from jaxsocial.layers.lstm import cell

if has_triton():
    import jax.experimental.pallas.triton as plt

CLIPS = 8  # for each program
MAX_CLIPS = 128  # the most at which it was measured to beat the scan
FEW_PROGRAMS = 64  # half of an H100: the graph layers run on the rest meanwhile
MAX_POLLS = 1 << 20  # then the result is NaN, so no GPU hangs, and the plain path redoes the work

# Values travel as bfloat16, times an exact power of two that frees their exponent's top bit.
_SHRINK = 2.0**-64
_STAMP_BIT = 1 << 14

_Frame = tuple[Array, list[Array], Array]  # the output's gradient, the gates and the cell state


def fits(clips: int, weights: Array) -> bool:
    """Returns whether the kernels take this many clips and these weights."""
    width = len(weights)
    return weights.dtype == jnp.bfloat16 and width in (64, 128, 256, 512) and clips <= MAX_CLIPS


def _stamp(step: Array) -> Array:
    """Returns a stamp that differs from that of a box's last use, and at first from its zeros."""
    return ((2 - (step & 2)) * (_STAMP_BIT // 2)).astype(jnp.int16)


def post(box: Ref, value: Array, step: Array) -> None:
    """Writes a step's values into a box of the mailbox, each with the step's stamp."""
    bits = lax.bitcast_convert_type((value * _SHRINK).astype(jnp.bfloat16), jnp.int16)
    box[...] = bits & ~_STAMP_BIT | _stamp(step)


def collect(box: Ref, step: Array) -> tuple[Array, Array]:
    """Waits for all of a step's values. Returns them as bfloat16, and the scale to multiply by."""

    def poll(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bits = plt.load(box, volatile=True) ^ _stamp(step)
        return bits, (bits & _STAMP_BIT).astype(jnp.int32).reshape(-1).max(), state[2] + 1

    nothing = jnp.zeros(box.shape, jnp.int16), jnp.int32(1), jnp.int32(0)
    bits, stale, _ = lax.while_loop(lambda s: (s[1] != 0) & (s[2] < MAX_POLLS), poll, nothing)
    scale = lax.select(stale == 0, jnp.float32(1 / _SHRINK), jnp.float32(jnp.nan))
    return lax.bitcast_convert_type(bits, jnp.bfloat16), scale


def _forward(
    inputs: Ref,
    weights: Ref,
    _: Ref,
    outputs: Ref,
    gates: Ref,
    cells: Ref,
    mail: Ref,
    *,
    count: int,
) -> None:
    """Each program reads every unit's last output, and posts those of its `count` units."""
    units, clips = pl.ds(pl.program_id(0) * count, count), pl.ds(pl.program_id(1) * CLIPS, CLIPS)
    frames = inputs.shape[1]
    # Weights go on the left: the tensor cores want more rows than there are clips.
    local_weights = weights[:, :, units].reshape(-1, 4 * count).T

    def step(t: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        c, incoming = state
        upcoming = inputs[clips, jnp.minimum(t + 1, frames - 1), :, units]  # arrives as we wait
        h, scale = collect(mail.at[t & 1, clips, :], t)
        recurrent = jnp.dot(local_weights, h.T, preferred_element_type=jnp.float32) * scale
        total = incoming + recurrent.T.reshape(incoming.shape)
        output, next_c = cell(jnp.split(total.reshape(CLIPS, -1), 4, axis=1), c)
        post(mail.at[(t + 1) & 1, clips, units], output, t + 1)
        gates[clips, t, :, units] = total.astype(gates.dtype)
        cells[clips, t, units] = c
        outputs[clips, t, units] = output.astype(outputs.dtype)
        return next_c, upcoming

    zeros = jnp.zeros((CLIPS, count))
    post(mail.at[0, clips, units], zeros, jnp.int32(0))
    lax.fori_loop(0, frames, step, (zeros, inputs[clips, 0, :, units]))


def _backward(
    d_outputs: Ref,
    gates: Ref,
    cells: Ref,
    weights: Ref,
    _: Ref,
    d_gates: Ref,
    mail: Ref,
    *,
    count: int,
) -> None:
    """Each program posts what its gates add to every unit's gradient, and sums what it gets."""
    program, team = pl.program_id(0), pl.program_id(1)
    frames, programs = gates.shape[1], weights.shape[0] // count
    local_weights = weights[:, :, pl.ds(program * count, count)].reshape(-1, 4 * count)
    # All four columns of a unit repeat its arithmetic: cheaper than moving values between threads.
    column = jnp.arange(4 * count)[None]
    clip = team * CLIPS + jnp.arange(CLIPS)[:, None]
    unit, gate = program * count + (column & (count - 1)), lax.div(column, count)

    def read(t: Array | int) -> _Frame:
        saved = [gates[clip, t, g, unit] for g in range(4)]
        return d_outputs[clip, t, unit], saved, cells[clip, t, unit]

    def step(done: Array, state: tuple[Array, _Frame]) -> tuple[Array, _Frame]:
        t, (dc, (d_output, saved, c)) = frames - 1 - done, state
        upcoming = read(jnp.maximum(t - 1, 0))
        _, vjp_fn = jax.vjp(cell, [part.astype(jnp.float32) for part in saved], c)
        terms, scale = collect(mail.at[done & 1, team, program, :, :], done)
        dh = terms.astype(jnp.float32).sum(0).reshape(count, CLIPS).T * scale
        dh = jnp.broadcast_to(dh[:, None], (CLIPS, 4, count)).reshape(CLIPS, -1)
        (d_gate, *others), dc = vjp_fn((d_output + dh, dc))
        for g, other in enumerate(others, start=1):
            d_gate = jnp.where(gate == g, other, d_gate)
        d_gate = d_gate.astype(local_weights.dtype)
        terms = jnp.dot(local_weights, d_gate.T, preferred_element_type=jnp.float32).reshape(
            programs, -1
        )
        post(mail.at[(done + 1) & 1, team, :, program, :], terms, done + 1)
        d_gates[clip, t, gate * weights.shape[0] + unit] = d_gate
        return dc, upcoming

    post(mail.at[0, team, :, program, :], jnp.zeros((programs, count * CLIPS)), jnp.int32(0))
    lax.fori_loop(0, frames, step, (jnp.zeros((CLIPS, 4 * count)), read(frames - 1)))


@dataclass(frozen=True)
class KernelLoops:
    """The two loops of `lstm.recurrence`, for `clips` clips and these `weights`."""

    clips: int
    weights: Array
    backend: Backend

    def forward(self, inputs: Array) -> tuple[Array, Array, Array]:
        """Returns the outputs, each frame's gates, and the cell state that it began with."""
        width, dtype = len(self.weights), self.weights.dtype
        outputs = [((width,), dtype), ((4, width), dtype), ((width,), jnp.float32)]
        mail = (2, self._teams * CLIPS, width)
        states, gates, cells = self._launch(_forward, [self._by_gate(inputs)], outputs, mail)
        return states, gates, cells

    def backward(self, d_outputs: Array, gates: Array, cells: Array) -> Array:
        """Returns the gradient of the gates."""
        width, programs = len(self.weights), len(self.weights) // self._count
        mail = (2, self._teams, programs, programs, self._count * CLIPS)
        arrays = [d_outputs, self._by_gate(gates), cells]
        return self._launch(_backward, arrays, [((4 * width,), self.weights.dtype)], mail)[0]

    @property
    def _count(self) -> int:
        """The number of units that a program computes."""
        # The interpreter runs programs one after another, so they could not wait for each other.
        width = len(self.weights)
        if self.backend.platform == "cpu":
            return width
        return 16 if self._teams * width // 16 <= FEW_PROGRAMS else 32

    @property
    def _teams(self) -> int:
        return pl.cdiv(self.clips, CLIPS)

    def _by_gate(self, array: Array) -> Array:
        return array.reshape(*array.shape[:-1], 4, -1)

    def _launch(
        self,
        kernel: Callable[..., None],
        arrays: list[Array],
        outputs: list[tuple[tuple[int, ...], DTypeLike]],
        mail: tuple[int, ...],
    ) -> list[Array]:
        padded, frames = self._teams * CLIPS, arrays[0].shape[1]
        arrays = [jnp.pad(x, [(0, padded - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
        shapes = [jax.ShapeDtypeStruct((padded, frames, *shape), t) for shape, t in outputs]
        *results, _ = self.backend.launch(
            partial(kernel, count=self._count),
            name=f"lstm{kernel.__name__}",
            # A team's programs are neighbours in the order of launch, so they start together.
            grid=(len(self.weights) // self._count, self._teams),
            out_shape=[*shapes, jax.ShapeDtypeStruct(mail, jnp.int16)],
            input_output_aliases={len(arrays) + 1: len(shapes)},
            warps=self._count // 4,
            stages=1,
        )(*arrays, self._by_gate(self.weights), jnp.zeros(mail, jnp.int16))
        return [result[: self.clips].reshape(self.clips, frames, -1) for result in results]
