"""The whole recurrence as one persistent Pallas kernel for each direction.

A program keeps the weights of a few units on its multiprocessor for all frames. The programs that
share a clip trade results through a mailbox in the GPU's cache. Each 32-bit word there carries a
stamp in its two lowest bits, so a reader polls the data itself and needs no flag or fence. Two
boxes in turn are enough: nobody can post step s + 2 until everybody has read step s.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from jaxsocial.graph.target import Target
from jaxsocial.layers.lstm_cell import cell

TUNE = dict(units=16, clips=8, warps=4, alone=128)
MOST_POLLS = 1 << 20  # then the result is NaN: a run that stops, and never a GPU that hangs


def fits(width: int) -> bool:
    return width in (64, 128, 256, 512)


def _stamp(step: Array) -> Array:
    return lax.rem(step, 3) + 1


def post(box: Any, value: Array, step: Array) -> None:
    plt.store(box, lax.bitcast_convert_type(value, jnp.int32) & ~3 | _stamp(step))


def collect(box: Any, step: Array) -> Array:
    def poll(polls: Array) -> tuple[Array, Array, Array]:
        words = plt.load(box, volatile=True)
        return words, jnp.max(((words & 3) ^ _stamp(step)).max(0)), polls + 1

    words, stale, _ = lax.while_loop(
        lambda state: (state[1] != 0) & (state[2] < MOST_POLLS),
        lambda state: poll(state[2]),
        (jnp.zeros(box.shape, jnp.int32), jnp.int32(1), jnp.int32(0)),
    )
    return jnp.where(stale == 0, lax.bitcast_convert_type(words & ~3, jnp.float32), jnp.nan)


class Share(NamedTuple):
    """A program's part of the work."""

    units: int
    clips: int

    def slices(self) -> tuple[Any, Any]:
        return (
            pl.ds(pl.program_id(1) * self.clips, self.clips),
            pl.ds(pl.program_id(0) * self.units, self.units),
        )

    def weights(self, ref: Any) -> Array:
        return ref[:, :, self.slices()[1]].reshape(ref.shape[0], 4 * self.units)

    def split(self, gates: Array) -> list[Array]:
        return jnp.split(gates.reshape(self.clips, 4 * self.units), 4, axis=1)


def _forward(
    inputs: Any,
    weights: Any,
    _: Any,
    outputs: Any,
    gates: Any,
    memories: Any,
    mail: Any,
    *,
    share: Share,
) -> None:
    clips, units = share.slices()
    width, frames = weights.shape[0], inputs.shape[1]
    # Weights go on the left: the tensor cores want 64 rows, and a batch has too few.
    own = share.weights(weights).T

    def step(t: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        output, memory = state
        incoming = inputs[clips, t, :, units]
        if share.units < width:
            post(mail.at[t & 1, clips, units], output, t)
            output = collect(mail.at[t & 1, clips, :], t)
        heard = jnp.dot(own, output.astype(own.dtype).T, preferred_element_type=jnp.float32)
        total = incoming + heard.T.reshape(incoming.shape)
        output, updated = cell(share.split(total), memory)
        gates[clips, t, :, units] = total.astype(gates.dtype)
        memories[clips, t, units] = memory
        outputs[clips, t, units] = output.astype(outputs.dtype)
        return output, updated

    zeros = jnp.zeros((share.clips, share.units), jnp.float32)
    lax.fori_loop(0, frames, step, (zeros, zeros))


def _backward(
    d_outputs: Any,
    gates: Any,
    memories: Any,
    weights: Any,
    _: Any,
    d_gates: Any,
    mail: Any,
    *,
    share: Share,
) -> None:
    clips, units = share.slices()
    width, frames = weights.shape[0], gates.shape[1]
    own = share.weights(weights)
    me, tile = pl.program_id(0), pl.program_id(1)
    gate = lax.broadcasted_iota(jnp.int32, (share.clips, 4, share.units), 1)

    def step(done: Array, later: tuple[Array, Array]) -> tuple[Array, Array]:
        d_heard, d_memory = later  # [width, clips]: this program's term of the sum over all gates
        t = frames - 1 - done
        if share.units < width:
            post(mail.at[done & 1, tile, :, me, :], d_heard.reshape(width // share.units, -1), done)
        d_output = d_outputs[clips, t, units]
        parts = share.split(gates[clips, t, :, units].astype(jnp.float32))
        _, pull = jax.vjp(cell, parts, memories[clips, t, units])
        if share.units < width:
            terms = collect(mail.at[done & 1, tile, me, :, :], done)
            d_heard = terms.sum(0).reshape(share.units, share.clips)
        d_parts, d_memory = pull((d_output + d_heard.T, d_memory))
        joined = sum(jnp.where(gate == g, part[:, None, :], 0) for g, part in enumerate(d_parts))
        d_gates[clips, t, :, units] = joined = jnp.asarray(joined, own.dtype)
        flat = joined.reshape(share.clips, 4 * share.units)
        return jnp.dot(own, flat.T, preferred_element_type=jnp.float32), d_memory

    start = jnp.zeros((width, share.clips)), jnp.zeros((share.clips, share.units))
    lax.fori_loop(0, frames, step, start)


@dataclass(frozen=True)
class Loops:
    target: Target

    def _share(self, width: int) -> Share:
        # The interpreter runs programs one after another, so they could not wait for each other.
        alone = width <= TUNE["alone"] or self.target.platform == "cpu"
        return Share(width if alone else TUNE["units"], TUNE["clips"])

    def _launch(
        self,
        kernel: Any,
        name: str,
        arrays: list[Array],
        weights: Array,
        outputs: list[tuple[tuple[int, ...], Any]],
        mail: tuple[int, ...],
    ) -> list[Array]:
        (batch, frames), width = arrays[0].shape[:2], len(weights)
        share = self._share(width)
        spare = -batch % share.clips
        arrays = [jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1)) for array in arrays]
        shapes = [jax.ShapeDtypeStruct((batch + spare, frames, *shape), t) for shape, t in outputs]
        *results, _ = self.target.launch(
            partial(kernel, share=share),
            name=name,
            # Programs that wait for each other are neighbours in launch order, so they start together.
            grid=(width // share.units, (batch + spare) // share.clips),
            out_shape=[*shapes, jax.ShapeDtypeStruct(mail, jnp.int32)],
            input_output_aliases={len(arrays) + 1: len(shapes)},
            warps=TUNE["warps"],
            stages=1,
        )(*arrays, weights.reshape(width, 4, width), jnp.zeros(mail, jnp.int32))
        return [result[:batch].reshape(batch, frames, -1) for result in results]

    def forward(self, inputs: Array, weights: Array) -> list[Array]:
        (batch, frames, _), width, dtype = inputs.shape, len(weights), weights.dtype
        outputs = [((width,), dtype), ((4, width), dtype), ((width,), jnp.float32)]
        mail = (2, batch + -batch % TUNE["clips"], width)
        return self._launch(
            _forward,
            "lstm_forward",
            [inputs.reshape(batch, frames, 4, width)],
            weights,
            outputs,
            mail,
        )

    def backward(self, d_outputs: Array, gates: Array, memories: Array, weights: Array) -> Array:
        batch, frames, width = d_outputs.shape
        share = self._share(width)
        mail = (
            2,
            pl.cdiv(batch, share.clips),
            width // share.units,
            width // share.units,
            share.units * share.clips,
        )
        arrays = [d_outputs, gates.reshape(batch, frames, 4, width), memories]
        return self._launch(
            _backward, "lstm_backward", arrays, weights, [((4, width), weights.dtype)], mail
        )[0]
