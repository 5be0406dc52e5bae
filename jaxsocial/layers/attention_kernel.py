"""Pallas kernels for one gate and its pooling: one pass over the nodes in each direction.

Left to XLA, these steps fuse with the embedding, which makes the graph layers wait for the LSTM.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxsocial.core.backend import Backend, Ref, has_triton

if has_triton():
    import jax.experimental.pallas.triton as plt

SLOTS = 4  # taken at a time
NODES = 32  # for each program, in whole frames
Formula = Callable[..., tuple[Array, Array, Array]]
_SUBJECT, _CONTEXT = 1, 2


def fits(x: Array) -> bool:
    """Returns whether the kernels take nodes of this width."""
    return x.shape[-1] in (64, 128, 256, 512)


def _frames_each(slots: int) -> int:
    return max(NODES // slots, 1)


class _Block:
    """A few slots of one frame, and the formula's arguments there."""

    def __init__(self, inputs: tuple[Ref, ...], clip: Array, frame: Array, block: Array) -> None:
        x, states, offset, kernel, bias, roles = inputs
        slot = block * SLOTS + jnp.arange(SLOTS)
        self.in_range, self.slots = slot < x.shape[2], (clip, frame, slot)
        self.nodes = (clip, frame, slot[:, None], jnp.arange(x.shape[3])[None])
        role = plt.load(roles.at[self.slots], mask=self.in_range, other=0)
        self.masks = role == _SUBJECT, role == _CONTEXT
        self.values = (
            plt.load(x.at[self.nodes], mask=self.masks[1][:, None], other=0),
            plt.load(states.at[self.nodes], mask=(role > 0)[:, None], other=0),
            offset[clip, frame, :].astype(jnp.float32)[None],
            kernel[...][None],
            bias[0],
        )


def _over_frames(inputs: tuple[Ref, ...], part: Array, body: Callable, start: Any) -> Any:
    frames, count = inputs[0].shape[1], _frames_each(inputs[0].shape[2])
    return lax.fori_loop(part * count, jnp.minimum((part + 1) * count, frames), body, start)


def _forward(*refs: Ref, formula: Formula) -> None:
    inputs, (gates, subject_sums, gated_sums) = refs[:6], refs[6:]
    part, clip, (_, _, slots, width) = pl.program_id(0), pl.program_id(1), refs[0].shape

    def add_block(frame: Array, number: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        block = _Block(inputs, clip, frame, number)
        gate, subject_sum, gated = formula(*block.values, *block.masks)
        plt.store(gates.at[block.slots], gate, mask=block.in_range)
        return sums[0] + subject_sum, sums[1] + gated

    def add_frame(frame: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.fori_loop(0, pl.cdiv(slots, SLOTS), partial(add_block, frame), sums)

    subject_sum, gated = _over_frames(inputs, part, add_frame, (jnp.zeros((SLOTS, width)),) * 2)
    subject_sums[clip, part, :], gated_sums[clip, part, :] = subject_sum.sum(0), gated.sum(0)


def _backward(*refs: Ref, formula: Formula) -> None:
    inputs, (d_gates, d_subject_sum, d_gated) = refs[:6], refs[6:9]
    d_x, d_states, d_offset, d_kernel, d_bias = refs[9:]
    part, clip, (_, _, slots, width) = pl.program_id(0), pl.program_id(1), refs[0].shape
    shape = (SLOTS, width)
    d_sums = [jnp.broadcast_to(d[clip, :][None], shape) for d in (d_subject_sum, d_gated)]

    def add_block(frame: Array, number: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        block = _Block(inputs, clip, frame, number)
        x, states, offset, kernel, bias = block.values
        # Spread over the block, so that their gradients are summed once, outside the loop.
        spread = [
            jnp.broadcast_to(v, s) for v, s in ((offset, shape), (kernel, shape), (bias, shape[:1]))
        ]
        _, vjp_fn = jax.vjp(lambda *values: formula(*values, *block.masks), x, states, *spread)
        d_gate = plt.load(d_gates.at[block.slots], mask=block.in_range, other=0)
        dx_block, d_states_block, *terms = vjp_fn((d_gate, *d_sums))
        plt.store(d_x.at[block.nodes], dx_block, mask=block.in_range[:, None])
        plt.store(d_states.at[block.nodes], d_states_block, mask=block.in_range[:, None])
        return tuple(total + term for total, term in zip(sums, terms, strict=True))

    def add_frame(frame: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        blocks, start = pl.cdiv(slots, SLOTS), (jnp.zeros(shape), *sums)
        d_offset_block, *others = lax.fori_loop(0, blocks, partial(add_block, frame), start)
        d_offset[clip, frame, :] = d_offset_block.sum(0).astype(d_offset.dtype)
        return tuple(others)

    kernel, bias = _over_frames(inputs, part, add_frame, (jnp.zeros(shape), jnp.zeros(SLOTS)))
    d_kernel[clip, part, :], d_bias[clip, part] = kernel.sum(0), bias.sum()


def _partial_sums(x: Array, *shape: int) -> jax.ShapeDtypeStruct:
    """Returns the shape of a result for each program, to be added up."""
    batch, frames, slots, _ = x.shape
    return jax.ShapeDtypeStruct((batch, pl.cdiv(frames, _frames_each(slots)), *shape), jnp.float32)


def _launch(
    kernel: Callable[..., None],
    arrays: tuple[Array, ...],
    outputs: list[jax.ShapeDtypeStruct],
    formula: Formula,
    backend: Backend,
) -> tuple[Array, ...]:
    return backend.launch(
        partial(kernel, formula=formula),
        name=f"gate{kernel.__name__}",
        grid=_partial_sums(arrays[0]).shape[::-1],
        out_shape=outputs,
        warps=max(arrays[0].shape[-1] // 256, 1),
        stages=1,
    )(*arrays)


def gated_sums(
    x: Array,
    states: Array,
    offset: Array,
    kernel: Array,
    bias: Array,
    subjects: Array,
    context: Array,
    formula: Formula,
    backend: Backend,
) -> tuple[Array, Array, Array]:
    """Returns `formula`'s gates, and its other two results summed over each clip's nodes."""
    roles = subjects * _SUBJECT + context * _CONTEXT
    return _sums((x, states, offset, kernel, bias, roles), formula, backend)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _sums(
    inputs: tuple[Array, ...], formula: Formula, backend: Backend
) -> tuple[Array, Array, Array]:
    *slots, width = inputs[0].shape
    outputs = [jax.ShapeDtypeStruct(slots, jnp.float32), *[_partial_sums(inputs[0], width)] * 2]
    gates, subject_sum, gated = _launch(_forward, inputs, outputs, formula, backend)
    return gates, subject_sum.sum(1), gated.sum(1)


def _sums_backward(
    formula: Formula, backend: Backend, inputs: tuple[Array, ...], d_out: tuple[Array, ...]
) -> tuple[tuple[Array | None, ...]]:
    outputs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs[:3]]
    outputs += [_partial_sums(inputs[0], inputs[0].shape[-1]), _partial_sums(inputs[0])]
    *d_whole, d_kernel, d_bias = _launch(_backward, (*inputs, *d_out), outputs, formula, backend)
    return ((*d_whole, d_kernel.sum((0, 1)), d_bias.sum()[None], None),)


_sums.defvjp(lambda inputs, *static: (_sums(inputs, *static), inputs), _sums_backward)
