"""Pallas kernels for sum_v ReLU(A_v Y_scale(v)) and its gradient.

A program owns a tile of a few frames. It reads that part of the band as a small dense matrix, so
propagation, ReLU and the means cost one pass over Y. The backward pass needs a bit a variant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from jaxsocial.graph.target import Target

TUNE = dict(near=32, channels=128, warps=4, stages=2, split=1)
MOST_NEAR = 128
MOST_VARIANTS = 32


class Tiling(NamedTuple):
    nodes: int  # in a clip
    slots: int
    reach: int
    frames: int  # that a program owns
    own: int  # their nodes, rounded up to a power of two
    near: int  # the same with `reach` frames on either side
    width: int
    channels: int  # taken at a time

    @classmethod
    def of(cls, variants: Array, width: int) -> "Tiling":
        _, _, frames, slots, offsets, _ = variants.shape
        near = max(TUNE["near"], pl.next_power_of_2(offsets * slots))
        owned = near // slots - (offsets - 1)
        if TUNE.get("own"):
            owned = min(owned, max(TUNE["own"] // slots, 1))
        own = max(16, pl.next_power_of_2(owned * slots))
        channels = min(TUNE["channels"] * 32 // max(32, near // 2), width & -width)
        return cls(frames * slots, slots, offsets // 2, owned, own, near, width, channels)

    def rows(self) -> tuple[Array, Array, Array, Array]:
        """This program's own nodes and the nodes near them, each with which of them exist."""
        span, halo = self.frames * self.slots, self.reach * self.slots
        first = pl.program_id(0) * span
        own, near = first + jnp.arange(self.own), first - halo + jnp.arange(self.near)
        stop = jnp.minimum(first + span, self.nodes)
        return own, own < stop, near, (near >= 0) & (near < jnp.minimum(stop + halo, self.nodes))

    def edges(self, band: Any, variant: int, receiver: Array, sender: Array, real: Array) -> Array:
        column = sender - (jax.lax.div(receiver, self.slots) - self.reach) * self.slots
        real &= (column >= 0) & (column < (2 * self.reach + 1) * self.slots)
        at = (variant * self.nodes + receiver) * (2 * self.reach + 1) * self.slots + column
        return plt.load(band.at[pl.program_id(1), at], mask=real, other=0)

    def load(self, ref: Any, clip: Array, nodes: Array, real: Array, start: Array) -> Array:
        at = ref.at[clip, nodes[:, None], start + jnp.arange(self.channels)[None]]
        return plt.load(at, mask=real[:, None], other=0)

    def store(
        self, ref: Any, clip: Array, nodes: Array, real: Array, start: Array, value: Array
    ) -> None:
        at = ref.at[clip, nodes[:, None], start + jnp.arange(self.channels)[None]]
        plt.store(at, value.astype(ref.dtype), mask=real[:, None])


def fits(projected: Array, variants: Array, owners: tuple[int, ...]) -> bool:
    width = projected.shape[-1] // (owners[-1] + 1)
    near = Tiling.of(variants, width).near
    return width % 64 == 0 and near <= MOST_NEAR and len(owners) <= MOST_VARIANTS


def _forward(
    y: Any, band: Any, out: Any, signs: Any, *, tile: Tiling, owners: tuple[int, ...]
) -> None:
    clip = pl.program_id(1)
    own, is_own, near, is_near = tile.rows()
    real = is_own[:, None] & is_near[None, :]
    edges = [tile.edges(band, v, own[:, None], near[None, :], real) for v in range(len(owners))]

    @pl.loop(0, tile.width // tile.channels)
    def _(chunk: Array) -> None:
        start = chunk * tile.channels
        scales = [
            tile.load(y, clip, near, is_near, k * tile.width + start) for k in range(owners[-1] + 1)
        ]
        total = jnp.zeros((tile.own, tile.channels), jnp.float32)
        positive = jnp.zeros(total.shape, jnp.int32)
        for v, owner in enumerate(owners):
            heard = jnp.dot(edges[v], scales[owner], preferred_element_type=jnp.float32)
            total += jnp.where(heard <= 0, 0, heard)  # keeps NaN, so divergence shows
            positive |= jnp.where(heard > 0, jnp.int32(1) << v, 0)
        tile.store(out, clip, own, is_own, start, total)
        tile.store(signs, clip, own, is_own, start, positive)


def _backward(
    d_out: Any, signs: Any, band: Any, d_y: Any, *, tile: Tiling, owners: tuple[int, ...]
) -> None:
    clip = pl.program_id(1)
    own, is_own, near, is_near = tile.rows()
    real = is_own[:, None] & is_near[None, :]
    edges = [tile.edges(band, v, near[None, :], own[:, None], real) for v in range(len(owners))]

    @pl.loop(0, tile.width // tile.channels)
    def _(chunk: Array) -> None:
        start = chunk * tile.channels
        incoming = tile.load(d_out, clip, near, is_near, start)
        positive = tile.load(signs, clip, near, is_near, start).astype(jnp.int32)
        for scale in range(owners[-1] + 1):
            total = jnp.zeros((tile.own, tile.channels), jnp.float32)
            for v in (v for v, owner in enumerate(owners) if owner == scale):
                passed = jnp.where(positive & (jnp.int32(1) << v) != 0, incoming, 0)
                total += jnp.dot(edges[v], passed, preferred_element_type=jnp.float32)
            tile.store(d_y, clip, own, is_own, scale * tile.width + start, total)


def _launch(
    kernel: Callable[..., None],
    name: str,
    arrays: list[Array],
    variants: Array,
    outputs: list[tuple[int, Any]],
    width: int,
    owners: tuple[int, ...],
    target: Target,
) -> list[Array]:
    batch, _, frames, slots = variants.shape[:4]
    tile = Tiling.of(variants, width)
    results = target.launch(
        partial(kernel, tile=tile, owners=owners),
        name=name,
        grid=(pl.cdiv(frames, tile.frames), batch),
        out_shape=[jax.ShapeDtypeStruct((batch, tile.nodes, n), dtype) for n, dtype in outputs],
        warps=TUNE["warps"],
        stages=TUNE["stages"],
    )(*(array.reshape(batch, tile.nodes, -1) for array in arrays), variants.reshape(batch, -1))
    return [result.reshape(batch, frames, slots, -1) for result in results]


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def sum_variants(
    projected: Float[Array, "batch frames slots scales*width"],
    variants: Float[Array, "batch variants frames slots offsets slots"],
    owners: tuple[int, ...],
    formula: Callable[..., Array],
    target: Target,
) -> Float[Array, "batch frames slots width"]:
    """`formula(projected, variants, owners)` in one kernel."""
    return _sum_forward(projected, variants, owners, formula, target)[0]


def _sum_forward(
    projected: Array,
    variants: Array,
    owners: tuple[int, ...],
    formula: Callable[..., Array],
    target: Target,
) -> tuple[Array, Any]:
    width = projected.shape[-1] // (owners[-1] + 1)
    outputs = [(width, projected.dtype), (width, jnp.int8 if len(owners) <= 8 else jnp.int32)]
    out, signs = _launch(
        _forward, "band_forward", [projected], variants, outputs, width, owners, target
    )
    return out, (projected, variants, signs)


def _sum_backward(
    owners: tuple[int, ...], formula: Callable[..., Array], target: Target, saved: Any, d_out: Array
) -> tuple[Array, Array]:
    projected, variants, signs = saved
    outputs = [(projected.shape[-1], projected.dtype)]
    [d_projected] = _launch(
        _backward,
        "band_backward",
        [d_out, signs],
        variants,
        outputs,
        d_out.shape[-1],
        owners,
        target,
    )
    # Only a learned graph needs this; otherwise the compiler drops it, and `projected` with it.
    _, pull = jax.vjp(lambda variants: formula(projected, variants, owners), variants)
    return d_projected, pull(d_out)[0]


sum_variants.defvjp(_sum_forward, _sum_backward)
