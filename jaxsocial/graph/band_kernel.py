"""Pallas kernels for sum_v ReLU(A_v Y_scale(v)) and its gradient.

A program owns a tile of a few frames. It reads that part of the band as a small dense matrix, so
propagation, ReLU and the means cost one pass over Y. The backward pass needs one bit for
each variant: whether its ReLU was active.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsocial.core.backend import Backend, Ref, has_triton

if has_triton():
    import jax.experimental.pallas.triton as plt

STAGES = 3  # of loads in flight
MAX_NEAR = 128
MAX_SHARED = 200 << 10  # bytes, of a multiprocessor's 227 KiB
MAX_VARIANTS = 8  # the bits of a byte

ScaleOf = tuple[int, ...]  # each variant's scale
Formula = Callable[[Array, Array, ScaleOf], Array]


class Tiling(NamedTuple):
    """How a clip's nodes and channels are divided among programs."""

    nodes: int  # in a clip
    slots: int
    reach: int
    frames: int  # that a program owns
    local: int  # the nodes of those frames, rounded up to a power of two
    near: int  # the same, with `reach` more frames on either side
    width: int
    channels: int  # taken at a time; 0 where none fit

    @classmethod
    def of(cls, projected: Array, variants: Array, scale_of: ScaleOf) -> "Tiling":
        """Returns the tiling for these arrays, with as many channels as fit in shared memory."""
        (_, _, frames, slots, offsets, _), scales = variants.shape, scale_of[-1] + 1
        width, near = projected.shape[-1] // scales, max(32, pl.next_power_of_2(offsets * slots))
        owned_frames = near // slots - (offsets - 1)
        local = max(16, pl.next_power_of_2(owned_frames * slots))

        def fits(channels: int) -> bool:
            # Shared memory holds the stages of each scale's tile, and each variant's edges.
            values = near * (STAGES * scales * channels + len(scale_of) * local)
            return width % channels == 0 and values * projected.dtype.itemsize <= MAX_SHARED

        channels = next(filter(fits, (128, 64) if near == 32 else (64, 32)), 0)
        return cls(frames * slots, slots, offsets // 2, owned_frames, local, near, width, channels)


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


def _tile(
    band: Ref, tile: Tiling, variants: int, *, local_sends: bool
) -> tuple[_Nodes, _Nodes, list[Array]]:
    """Returns this program's nodes, those near them, and each variant's edges between the two."""
    clip, span, halo = pl.program_id(1), tile.frames * tile.slots, tile.reach * tile.slots
    first = pl.program_id(0) * span
    stop = jnp.minimum(first + span, tile.nodes)
    local, near = first + jnp.arange(tile.local), first - halo + jnp.arange(tile.near)
    is_local, is_near = local < stop, (near >= 0) & (near < jnp.minimum(stop + halo, tile.nodes))

    sender, receiver = (local[:, None], near[None]) if local_sends else (near[None], local[:, None])
    columns = tile.slots + 2 * halo
    column = sender - lax.div(receiver, tile.slots) * tile.slots + halo
    is_edge = is_local[:, None] & is_near[None] & (column >= 0) & (column < columns)
    edges = [
        plt.load(
            band.at[clip, (v * tile.nodes + receiver) * columns + column], mask=is_edge, other=0
        )
        for v in range(variants)
    ]
    return (
        _Nodes(clip, local, is_local, tile.channels),
        _Nodes(clip, near, is_near, tile.channels),
        edges,
    )


def _forward(y: Ref, band: Ref, out: Ref, signs: Ref, *, tile: Tiling, scale_of: ScaleOf) -> None:
    local, near, edges = _tile(band, tile, len(scale_of), local_sends=False)

    @pl.loop(0, tile.width // tile.channels)
    def _(chunk: Array) -> None:
        start = chunk * tile.channels
        scales = [near.load(y, k * tile.width + start) for k in range(scale_of[-1] + 1)]
        total = zeros = jnp.zeros((tile.local, tile.channels), jnp.float32)
        positive = jnp.zeros(total.shape, jnp.int32)
        for v, index in enumerate(scale_of):
            aggregated = jnp.dot(edges[v], scales[index], preferred_element_type=jnp.float32)
            total += jnp.where(
                aggregated <= 0, zeros, aggregated
            )  # keeps NaN, so that divergence shows
            positive |= (aggregated > 0).astype(jnp.int32) << v
        local.store(out, start, total)
        local.store(signs, start, positive)


def _backward(
    d_out: Ref, signs: Ref, band: Ref, d_y: Ref, *, tile: Tiling, scale_of: ScaleOf
) -> None:
    local, near, edges = _tile(band, tile, len(scale_of), local_sends=True)

    @pl.loop(0, tile.width // tile.channels)
    def _(chunk: Array) -> None:
        start = chunk * tile.channels
        d_total, positive = near.load(d_out, start), near.load(signs, start).astype(jnp.int32)
        for scale in range(scale_of[-1] + 1):
            total = jnp.zeros((tile.local, tile.channels), jnp.float32)
            for v in (v for v, index in enumerate(scale_of) if index == scale):
                passed = jnp.where(positive & (1 << v) != 0, d_total, jnp.zeros_like(d_total))
                total += jnp.dot(edges[v], passed, preferred_element_type=jnp.float32)
            local.store(d_y, scale * tile.width + start, total)


def fits(projected: Array, variants: Array, scale_of: ScaleOf) -> bool:
    """Returns whether the kernels take these shapes."""
    tile = Tiling.of(projected, variants, scale_of)
    return tile.channels > 0 and tile.near <= MAX_NEAR and len(scale_of) <= MAX_VARIANTS


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def sum_variants(
    projected: Float[Array, "batch frames slots scales_x_width"],
    variants: Float[Array, "batch variants frames slots offsets slots"],
    scale_of: ScaleOf,
    formula: Formula,
    backend: Backend,
) -> Float[Array, "batch frames slots width"]:
    """Returns `formula(projected, variants, scale_of)` in one kernel."""
    return _sum_forward(projected, variants, scale_of, formula, backend)[0]


def _sum_forward(
    projected: Array, variants: Array, scale_of: ScaleOf, formula: Formula, backend: Backend
) -> tuple[Array, tuple[Array, ...]]:
    tile = Tiling.of(projected, variants, scale_of)
    outputs = [(tile.width, projected.dtype), (tile.width, jnp.int8)]
    out, signs = _launch(tile, variants, scale_of, backend, _forward, [projected], outputs)
    return out, (projected, variants, signs)


def _sum_backward(
    scale_of: ScaleOf,
    formula: Formula,
    backend: Backend,
    residuals: tuple[Array, ...],
    d_out: Array,
) -> tuple[Array, Array]:
    projected, variants, signs = residuals
    tile, outputs = (
        Tiling.of(projected, variants, scale_of),
        [(projected.shape[-1], projected.dtype)],
    )
    [d_projected] = _launch(tile, variants, scale_of, backend, _backward, [d_out, signs], outputs)
    # Only a learned graph needs this; otherwise the compiler drops it, and `projected` with it.
    _, vjp_fn = jax.vjp(lambda variants: formula(projected, variants, scale_of), variants)
    return d_projected, vjp_fn(d_out)[0]


sum_variants.defvjp(_sum_forward, _sum_backward)


def _launch(
    tile: Tiling,
    variants: Array,
    scale_of: ScaleOf,
    backend: Backend,
    kernel: Callable[..., None],
    arrays: list[Array],
    outputs: Sequence[tuple[int, DTypeLike]],
) -> list[Array]:
    batch, _, frames, slots = variants.shape[:4]
    results = backend.launch(
        partial(kernel, tile=tile, scale_of=scale_of),
        name=f"band{kernel.__name__}",
        grid=(pl.cdiv(frames, tile.frames), batch),
        out_shape=[jax.ShapeDtypeStruct((batch, tile.nodes, n), dtype) for n, dtype in outputs],
        warps=4,
        stages=STAGES,
    )(*(array.reshape(batch, tile.nodes, -1) for array in arrays), variants.reshape(batch, -1))
    return [result.reshape(batch, frames, slots, -1) for result in results]
