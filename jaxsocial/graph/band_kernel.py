"""Pallas kernels for sum_v ReLU(A_v Y_scale(v)) and its gradient.

A program owns a tile of a few frames. It reads that part of the band as a small dense matrix, so
propagation, ReLU and the means cost one pass over Y. The backward pass needs a bit a variant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxsocial.core.backend import Backend, Ref, has_triton

if has_triton():
    import jax.experimental.pallas.triton as plt

STAGES = 3  # of loads in flight
MAX_NEAR = 128
MAX_SHARED = 200 << 10  # bytes, of a multiprocessor's 227 KiB
MAX_VARIANTS = 8  # the bits of a byte

Owners = tuple[int, ...]  # each variant's scale
Formula = Callable[[Array, Array, Owners], Array]


class Tiling(NamedTuple):
    nodes: int  # in a clip
    slots: int
    reach: int
    frames: int  # that a program owns
    own: int  # their nodes, rounded up to a power of two
    near: int  # the same, with `reach` more frames on either side
    width: int
    channels: int  # taken at a time; 0 where none fit

    @classmethod
    def of(cls, projected: Array, variants: Array, owners: Owners) -> "Tiling":
        (_, _, frames, slots, offsets, _), scales = variants.shape, owners[-1] + 1
        width, near = projected.shape[-1] // scales, max(32, pl.next_power_of_2(offsets * slots))
        owned = near // slots - (offsets - 1)
        own = max(16, pl.next_power_of_2(owned * slots))

        def fits(channels: int) -> bool:
            # Shared memory holds the stages of each scale's tile, and each variant's edges.
            values = near * (STAGES * scales * channels + len(owners) * own)
            return width % channels == 0 and values * projected.dtype.itemsize <= MAX_SHARED

        channels = next(filter(fits, (128, 64) if near == 32 else (64, 32)), 0)
        return cls(frames * slots, slots, offsets // 2, owned, own, near, width, channels)


class _Nodes(NamedTuple):
    """A run of one clip's nodes."""

    clip: Array
    number: Array
    exists: Array
    channels: int

    def load(self, ref: Ref, start: Array) -> Array:
        return plt.load(self._view(ref, start), mask=self.exists[:, None], other=0)

    def store(self, ref: Ref, start: Array, value: Array) -> None:
        plt.store(self._view(ref, start), value.astype(ref.dtype), mask=self.exists[:, None])

    def _view(self, ref: Ref, start: Array) -> Ref:
        return ref.at[self.clip, self.number[:, None], start + jnp.arange(self.channels)[None]]


def _tile(band: Ref, tile: Tiling, variants: int, *, own_send: bool) -> tuple[_Nodes, _Nodes, list]:
    """This program's nodes, those near them, and each variant's [own, near] matrix of edges."""
    clip, span, halo = pl.program_id(1), tile.frames * tile.slots, tile.reach * tile.slots
    first = pl.program_id(0) * span
    stop = jnp.minimum(first + span, tile.nodes)
    own, near = first + jnp.arange(tile.own), first - halo + jnp.arange(tile.near)
    is_own, is_near = own < stop, (near >= 0) & (near < jnp.minimum(stop + halo, tile.nodes))

    sender, receiver = (own[:, None], near[None]) if own_send else (near[None], own[:, None])
    columns = tile.slots + 2 * halo
    column = sender - lax.div(receiver, tile.slots) * tile.slots + halo
    real = is_own[:, None] & is_near[None] & (column >= 0) & (column < columns)
    edges = [
        plt.load(band.at[clip, (v * tile.nodes + receiver) * columns + column], mask=real, other=0)
        for v in range(variants)
    ]
    return (
        _Nodes(clip, own, is_own, tile.channels),
        _Nodes(clip, near, is_near, tile.channels),
        edges,
    )


def _forward(y: Ref, band: Ref, out: Ref, signs: Ref, *, tile: Tiling, owners: Owners) -> None:
    own, near, edges = _tile(band, tile, len(owners), own_send=False)

    @pl.loop(0, tile.width // tile.channels)
    def _(chunk: Array) -> None:
        start = chunk * tile.channels
        scales = [near.load(y, k * tile.width + start) for k in range(owners[-1] + 1)]
        total = zeros = jnp.zeros((tile.own, tile.channels), jnp.float32)
        positive = jnp.zeros(total.shape, jnp.int32)
        for v, owner in enumerate(owners):
            heard = jnp.dot(edges[v], scales[owner], preferred_element_type=jnp.float32)
            total += jnp.where(heard <= 0, zeros, heard)  # keeps NaN, so that divergence shows
            positive |= (heard > 0).astype(jnp.int32) << v
        own.store(out, start, total)
        own.store(signs, start, positive)


def _backward(d_out: Ref, signs: Ref, band: Ref, d_y: Ref, *, tile: Tiling, owners: Owners) -> None:
    own, near, edges = _tile(band, tile, len(owners), own_send=True)

    @pl.loop(0, tile.width // tile.channels)
    def _(chunk: Array) -> None:
        start = chunk * tile.channels
        incoming, positive = near.load(d_out, start), near.load(signs, start).astype(jnp.int32)
        for scale in range(owners[-1] + 1):
            total = jnp.zeros((tile.own, tile.channels), jnp.float32)
            for v in (v for v, owner in enumerate(owners) if owner == scale):
                passed = jnp.where(positive & (1 << v) != 0, incoming, jnp.zeros_like(incoming))
                total += jnp.dot(edges[v], passed, preferred_element_type=jnp.float32)
            own.store(d_y, scale * tile.width + start, total)


def fits(projected: Array, variants: Array, owners: Owners) -> bool:
    tile = Tiling.of(projected, variants, owners)
    return tile.channels > 0 and tile.near <= MAX_NEAR and len(owners) <= MAX_VARIANTS


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def sum_variants(
    projected: Float[Array, "batch frames slots scales*width"],
    variants: Float[Array, "batch variants frames slots offsets slots"],
    owners: Owners,
    formula: Formula,
    backend: Backend,
) -> Float[Array, "batch frames slots width"]:
    """`formula(projected, variants, owners)` in one kernel."""
    return _sum_forward(projected, variants, owners, formula, backend)[0]


def _sum_forward(
    projected: Array, variants: Array, owners: Owners, formula: Formula, backend: Backend
) -> tuple[Array, Any]:
    tile = Tiling.of(projected, variants, owners)
    outputs = [(tile.width, projected.dtype), (tile.width, jnp.int8)]
    out, signs = _launch(tile, variants, owners, backend, _forward, [projected], outputs)
    return out, (projected, variants, signs)


def _sum_backward(
    owners: Owners, formula: Formula, backend: Backend, saved: Any, d_out: Array
) -> tuple[Array, Array]:
    projected, variants, signs = saved
    tile, outputs = Tiling.of(projected, variants, owners), [(projected.shape[-1], projected.dtype)]
    [d_projected] = _launch(tile, variants, owners, backend, _backward, [d_out, signs], outputs)
    # Only a learned graph needs this; otherwise the compiler drops it, and `projected` with it.
    _, pull = jax.vjp(lambda variants: formula(projected, variants, owners), variants)
    return d_projected, pull(d_out)[0]


sum_variants.defvjp(_sum_forward, _sum_backward)


def _launch(
    tile: Tiling,
    variants: Array,
    owners: Owners,
    backend: Backend,
    kernel: Callable[..., None],
    arrays: list[Array],
    outputs: list[tuple[int, Any]],
) -> list[Array]:
    batch, _, frames, slots = variants.shape[:4]
    results = backend.launch(
        partial(kernel, tile=tile, owners=owners),
        name=f"band{kernel.__name__}",
        grid=(pl.cdiv(frames, tile.frames), batch),
        out_shape=[jax.ShapeDtypeStruct((batch, tile.nodes, n), dtype) for n, dtype in outputs],
        warps=4,
        stages=STAGES,
    )(*(array.reshape(batch, tile.nodes, -1) for array in arrays), variants.reshape(batch, -1))
    return [result.reshape(batch, frames, slots, -1) for result in results]
