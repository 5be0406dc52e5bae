"""Features of a person from boxes alone, which stand in for appearance. They are not in the paper.

Lengths are in people's heights, which undoes perspective.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from jaxsocial.data.batch import SceneBatch
from jaxsocial.graph.sub_groups import divide_sub_groups
from jaxsocial.models.msir.config import MSIRConfig

Values = Float32[Array, "batch frames people"]
Frames = Int32[Array, "batch chosen"] | None  # some frames of each clip; None: all
NEIGHBOURS = 3
DEPTH = 2.0  # about the heights that a person walks away from the camera to shrink by a factor e


class People(NamedTuple):
    """Boxes in units of the frame's height, with x from its middle. Empty slots are finite."""

    x: Values
    foot: Values
    log_height: Values
    log_aspect: Values
    mask: Bool[Array, "batch frames people"]
    track: Int32[Array, "batch frames people"]

    @classmethod
    def from_batch(cls, batch: SceneBatch) -> "People":
        """Converts a batch whose slots all hold people."""
        size, mask = jnp.maximum(batch.size, 1)[:, None, None], batch.mask
        boxes = jnp.where(mask[..., None], batch.boxes / size[..., 1:], 0)
        left, top, right, foot = jnp.unstack(boxes, axis=-1)
        log_width, log_height = (jnp.log(jnp.maximum(s, 1e-3)) for s in (right - left, foot - top))
        x = (left + right - size[..., 0] / size[..., 1]) / 2
        track = jnp.where(mask, batch.track, -1)
        return cls(x, foot, log_height, log_width - log_height, mask, track)

    def in_frames(self, frames: Frames) -> "People":
        """Returns the people of these frames. A frame outside the clip has nobody."""
        if frames is None:
            return self
        inside = ((frames >= 0) & (frames < self.x.shape[1]))[..., None]
        taken = People(*(jnp.take_along_axis(v, frames[..., None], 1, mode="clip") for v in self))
        return taken._replace(mask=taken.mask & inside, track=jnp.where(inside, taken.track, -1))

    @property
    def coordinates(self) -> tuple[Values, Values, Values, Values]:
        """The four numbers that describe a box."""
        return self.x, self.foot, self.log_height, self.log_aspect

    @property
    def per_frame(self) -> Int32[Array, "batch frames 1"]:
        """The number of people in each frame, or 1 if there are none."""
        return jnp.maximum(self.mask.sum(-1, keepdims=True), 1)

    @property
    def on_the_right(self) -> Bool[Array, "batch frames people"]:
        """Whether a person is in the right half of the people, which stands for a team."""
        return self.rank(self.x) > 0

    def mean(self, values: Array) -> Float32[Array, "... batch frames 1"]:
        """Returns the mean of `values` over each frame's people."""
        return values.sum(-1, where=self.mask, keepdims=True) / self.per_frame

    def rank(self, values: Values) -> Values:
        """Returns each person's rank in the frame, from nearly -1 for the least to nearly 1."""
        return -jnp.sign(_offsets(values)).sum(-1, where=self.mask[..., None, :]) / self.per_frame


def box_cues(
    clip: People, frames: Frames, config: MSIRConfig
) -> Float32[Array, "batch chosen people features"]:
    """Returns `config.cues` for the people of `frames`. Motion is measured on the whole clip."""
    people, cues = clip.in_frames(frames), config.cues
    features, compared = [people.log_aspect], [people.log_aspect]
    if "place" in cues:
        features += [people.x, people.foot, people.log_height]
    if "count" in cues:
        features += [jnp.log(people.per_frame)]
    if "crowd" in cues:
        features += _crowd_cues(people)
    if "sides" in cues:
        features += _side_cues(people)
    if "motion" in cues and config.spans and clip.x.shape[1] > 1:
        motion, velocity = _motion_cues(clip, people, frames, sorted(config.spans))
        features += motion
        compared += velocity
    if "neighbours" in cues:
        features += _neighbour_cues(people, compared)
    return jnp.where(people.mask[..., None], jnp.stack(jnp.broadcast_arrays(*features), -1), 0)


def _relative(people: People) -> list[Values]:
    """Returns position, size and shape relative to the frame's mean, and stature."""
    scale = jnp.exp(-people.mean(people.log_height))
    x, foot, height, aspect = (v - people.mean(v) for v in people.coordinates)
    x, foot = x * scale, foot * scale
    # Height follows from where the feet are, unless the person jumps or crouches.
    stature = height - foot * people.mean(foot * height) / (people.mean(foot * foot) + 0.01)
    return [x, foot, height, aspect, stature]


def _crowd_cues(people: People) -> list[Values]:
    """Returns where a person stands in the crowd, and the crowd's spread and slant."""
    relative = _relative(people)
    x, foot = relative[:2]
    std_x, std_foot = (jnp.sqrt(people.mean(v * v) + 0.01) for v in (x, foot))
    ranks = [people.rank(people.x), people.rank(people.foot)]
    from_left = x - x.min(-1, where=people.mask, initial=0, keepdims=True)
    from_right = x - x.max(-1, where=people.mask, initial=0, keepdims=True)
    position = [x / std_x, foot / std_foot, *ranks, from_left, from_right]
    correlation = people.mean(x * foot) / (std_x * std_foot)
    return [*relative, *position, std_x, std_foot, correlation]


def _side_cues(people: People) -> list[Values]:
    """Returns how a person differs from their team, and both teams' means and deviations."""
    values, right = jnp.stack(_relative(people)), people.on_the_right

    def mean_and_std(team: Array) -> Array:
        mean = people._replace(mask=people.mask & team).mean
        return jnp.concatenate([mean(values), jnp.sqrt(mean((values - mean(values)) ** 2) + 1e-4)])

    teams = mean_and_std(right), mean_and_std(~right)
    team, opponents = jnp.where(right, *teams), jnp.where(~right, *teams)
    return [right * 1.0, *(values - team[: len(values)]), *team, *opponents]


def _neighbour_cues(people: People, compared: list[Values]) -> list[Values]:
    """Returns the offset to each of the nearest people, and their differences in `compared`."""
    height = jnp.exp(people.log_height)
    scale = 2 / (height[..., None] + height[..., None, :])
    dx, dy = _offsets(people.x) * scale, _offsets(people.foot) * scale
    log_ratio = _offsets(people.log_height)
    distance = dx**2 + dy**2 + (DEPTH * log_ratio) ** 2
    nearest = divide_sub_groups(-distance, people.mask, NEIGHBOURS + 1)[..., 1:]
    one_hot = nearest[..., None] == jnp.arange(people.mask.shape[-1])
    pairwise = [jnp.arcsinh(dx), dy, log_ratio, jnp.exp(-distance), *map(_offsets, compared)]
    features = jnp.einsum(
        "...ikj,...ijc->...ikc", one_hot * 1.0, jnp.stack(pairwise, -1), precision="highest"
    )
    return list(jnp.unstack(features.reshape(*people.x.shape, -1), axis=-1))


def _motion_cues(
    clip: People, people: People, frames: Frames, spans: list[int]
) -> tuple[list[Values], list[Values]]:
    """Returns features of the motion within each span, and the velocity within the longest."""
    longest = min(spans[-1], clip.x.shape[1] - 1)
    gaps = np.outer(1 << np.arange(longest.bit_length()), (-1, 1)).ravel()  # 1, 2, 4, ... each way
    if frames is None:
        frames = jnp.broadcast_to(jnp.arange(clip.x.shape[1]), clip.x.shape[:2])
    other = clip.in_frames((frames[..., None] + gaps).reshape(len(frames), -1))
    other = People(*(v.reshape(*frames.shape, len(gaps), -1) for v in other))
    track = people.track[:, :, None, :, None]
    same_track = (track == other.track[..., None, :]) & other.mask[..., None, :] & (track >= 0)
    matches = same_track.sum(-1)
    visible = matches > 0
    matched = jnp.einsum(
        "...ij,...jc->c...i",
        same_track * 1.0,
        jnp.stack(other.coordinates, -1),
        precision="highest",
    )
    change = matched / jnp.maximum(matches, 1) - jnp.stack(people.coordinates)[:, :, :, None]
    change = jnp.where(visible, change, 0)
    scale = jnp.exp(-people.log_height)[:, :, None]
    x, foot, height, aspect = change[0] * scale, change[1] * scale, change[2], change[3]

    def slope(change: Array, span: int) -> Values:
        """Returns the slope of the least-squares line through the person's current box."""
        weights = (gaps * (abs(gaps) <= span))[:, None]
        return (change * weights).sum(2) / jnp.maximum((visible * weights**2).sum(2), 1)

    features, velocity = [visible.mean(2)], []
    for span in spans:
        # Compressed, since standing and strolling differ more than strolling and running.
        velocity = [jnp.arcsinh(30 * slope(v, span)) for v in (x, foot, height)]
        features += [*velocity, *map(jnp.abs, velocity)]
    # Walking legs make a box pulse, even where the camera follows the person.
    pulses = [jnp.abs(v).sum(2) / jnp.maximum(visible.sum(2), 1) for v in (aspect, height)]
    relative = [v - people.mean(v) for v in velocity]
    return [*features, *pulses, *relative, *map(jnp.abs, relative)], velocity


def _offsets(values: Values) -> Float32[Array, "batch frames people people"]:
    return values[..., None, :] - values[..., :, None]
