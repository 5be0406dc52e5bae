"""What boxes alone tell of a person. Lengths are in people's heights, which undoes perspective."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from jaxsocial.graph.sub_groups import divide_sub_groups
from jaxsocial.models.msir.config import MSIRConfig

Values = Float32[Array, "batch frames people"]
Frames = Int32[Array, "batch chosen"] | None  # None: all
NEIGHBOURS = 3
DEPTH = 2.0  # about the heights that a person walks away from the camera to shrink by a factor e


class People(NamedTuple):
    """Boxes in units of the frame's height, with x from its middle. Empty slots are harmless."""

    x: Values
    foot: Values
    log_height: Values
    log_aspect: Values
    mask: Bool[Array, "batch frames people"]
    track: Int32[Array, "batch frames people"]

    @classmethod
    def of(cls, boxes: Array, mask: Array, track: Array, size: Array) -> "People":
        size = jnp.maximum(size, 1)[:, None, None]
        boxes = jnp.where(mask[..., None], boxes / size[..., 1:], 0)
        left, top, right, foot = jnp.unstack(boxes, axis=-1)
        width, height = (jnp.log(jnp.maximum(s, 1e-3)) for s in (right - left, foot - top))
        x = (left + right - size[..., 0] / size[..., 1]) / 2
        return cls(x, foot, height, width - height, mask, jnp.where(mask, track, -1))

    def at(self, frames: Frames) -> "People":
        """Those of these frames. There is nobody before the clip or after it."""
        if frames is None:
            return self
        inside = ((frames >= 0) & (frames < self.x.shape[1]))[..., None]
        own = People(*(jnp.take_along_axis(v, frames[..., None], 1, mode="clip") for v in self))
        return own._replace(mask=own.mask & inside, track=jnp.where(inside, own.track, -1))

    @property
    def number(self) -> Int32[Array, "batch frames 1"]:
        return jnp.maximum(self.mask.sum(-1, keepdims=True), 1)

    @property
    def on_the_right(self) -> Bool[Array, "batch frames people"]:
        """The right half of the people, which stands for a team."""
        return self.rank(self.x) > 0

    def mean(self, values: Array) -> Float32[Array, "... batch frames 1"]:
        return values.sum(-1, where=self.mask, keepdims=True) / self.number

    def rank(self, values: Values) -> Values:
        """From -1 for the least to 1 for the greatest, nearly."""
        return -jnp.sign(_offsets(values)).sum(-1, where=self.mask[..., None, :]) / self.number


def describe(
    clip: People, frames: Frames, config: MSIRConfig
) -> Float32[Array, "batch chosen people features"]:
    """The people of these `frames`. Motion comes from all of the clip's."""
    own, cues = clip.at(frames), config.cues
    features, carried = [own.log_aspect], [own.log_aspect]
    if "place" in cues:
        features += [own.x, own.foot, own.log_height]
    if "count" in cues:
        features += [jnp.log(own.number)]
    if "crowd" in cues:
        features += _in_the_crowd(own)
    if "sides" in cues:
        features += _on_a_side(own)
    if "motion" in cues and config.spans and clip.x.shape[1] > 1:
        moves, velocity = _motion(clip, own, frames, sorted(config.spans))
        features, carried = features + moves, carried + velocity
    if "neighbours" in cues:
        features += _neighbours(own, carried)
    return jnp.where(own.mask[..., None], jnp.stack(jnp.broadcast_arrays(*features), -1), 0)


def _relative(own: People) -> list[Values]:
    """Place, size and shape against the frame's mean, and stature."""
    unit = jnp.exp(-own.mean(own.log_height))
    x, foot, height, aspect = (v - own.mean(v) for v in own[:4])
    x, foot = x * unit, foot * unit
    # Height follows from where the feet are, unless the person jumps or crouches.
    stature = height - foot * own.mean(foot * height) / (own.mean(foot * foot) + 0.01)
    return [x, foot, height, aspect, stature]


def _in_the_crowd(own: People) -> list[Values]:
    x, foot, *_ = relative = _relative(own)
    wide, deep = (jnp.sqrt(own.mean(v * v) + 0.01) for v in (x, foot))
    ends = [x - end(x, -1, where=own.mask, initial=0, keepdims=True) for end in (jnp.min, jnp.max)]
    placed = [x / wide, foot / deep, own.rank(own.x), own.rank(own.foot), *ends]
    return [*relative, *placed, wide, deep, own.mean(x * foot) / (wide * deep)]


def _on_a_side(own: People) -> list[Values]:
    """Against one's team, and both teams' means and spreads."""
    values, right = jnp.stack(_relative(own)), own.on_the_right

    def summary(team: Array) -> Array:
        mean = own._replace(mask=own.mask & team).mean
        return jnp.concatenate([mean(values), jnp.sqrt(mean((values - mean(values)) ** 2) + 1e-4)])

    teams = summary(right), summary(~right)
    ours, theirs = jnp.where(right, *teams), jnp.where(~right, *teams)
    return [right * 1.0, *(values - ours[: len(values)]), *ours, *theirs]


def _neighbours(own: People, carried: list[Values]) -> list[Values]:
    """The way to each of the nearest people, and how they differ in what is `carried`."""
    height = jnp.exp(own.log_height)
    unit = 2 / (height[..., None] + height[..., None, :])
    across, down = _offsets(own.x) * unit, _offsets(own.foot) * unit
    taller = _offsets(own.log_height)
    distance = across**2 + down**2 + (DEPTH * taller) ** 2
    nearest = divide_sub_groups(-distance, own.mask, NEIGHBOURS + 1)[..., 1:]
    chosen = nearest[..., None] == jnp.arange(own.mask.shape[-1])
    between = [jnp.arcsinh(across), down, taller, jnp.exp(-distance), *map(_offsets, carried)]
    picked = jnp.einsum(
        "...ikj,...ijc->...ikc", chosen * 1.0, jnp.stack(between, -1), precision="highest"
    )
    return list(jnp.unstack(picked.reshape(*own.x.shape, -1), axis=-1))


def _motion(
    clip: People, own: People, frames: Frames, spans: list[int]
) -> tuple[list[Values], list[Values]]:
    """Change a frame along a track, within each span; and the velocity within the longest."""
    longest = min(spans[-1], clip.x.shape[1] - 1)
    gaps = np.outer(1 << np.arange(longest.bit_length()), (-1, 1)).ravel()  # 1, 2, 4, ... each way
    if frames is None:
        frames = jnp.broadcast_to(jnp.arange(clip.x.shape[1]), clip.x.shape[:2])
    other = clip.at((frames[..., None] + gaps).reshape(len(frames), -1))
    other = People(*(v.reshape(*frames.shape, len(gaps), -1) for v in other))
    same = (own.track[:, :, None, :, None] == other.track[..., None, :]) & other.mask[..., None, :]
    same &= own.track[:, :, None, :, None] >= 0
    count = same.sum(-1)
    seen = count > 0
    there = jnp.einsum(
        "...ij,...jc->c...i", same * 1.0, jnp.stack(other[:4], -1), precision="highest"
    )
    change = jnp.where(seen, there / jnp.maximum(count, 1) - jnp.stack(own[:4])[:, :, :, None], 0)
    unit = jnp.exp(-own.log_height)[:, :, None]
    x, foot, height, aspect = change[0] * unit, change[1] * unit, change[2], change[3]

    def slope(change: Array, used: np.ndarray) -> Values:
        """Of the least-squares line through the person's own box."""
        weights = (gaps * used)[:, None]
        return (change * weights).sum(2) / jnp.maximum((seen * weights**2).sum(2), 1)

    features, velocity = [seen.mean(2)], []
    for span in spans:
        velocity = [_compressed(slope(v, abs(gaps) <= span)) for v in (x, foot, height)]
        features += [*velocity, *map(jnp.abs, velocity)]
    # Walking legs make a box pulse, also where the camera follows the person.
    pulses = [jnp.abs(v).sum(2) / jnp.maximum(seen.sum(2), 1) for v in (aspect, height)]
    apart = [v - own.mean(v) for v in velocity]
    return [*features, *pulses, *apart, *map(jnp.abs, apart)], velocity


def _compressed(speed: Values) -> Values:
    """Standing and strolling differ more than strolling and running."""
    return jnp.arcsinh(30 * speed)


def _offsets(values: Values) -> Float32[Array, "batch frames people people"]:
    return values[..., None, :] - values[..., :, None]
