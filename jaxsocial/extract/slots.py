"""Between a scene's list of boxes and the fixed slots that the networks work on."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float32, Int32, Shaped

from jaxsocial.core.boxes import iou
from jaxsocial.data.records import Scene
from jaxsocial.extract.decode import Frames
from jaxsocial.extract.detect import DUPLICATE_OVERLAP, Seen
from jaxsocial.extract.given import unions, with_objects
from jaxsocial.extract.tracks import Identities, link_tracks

_FEWEST_SLOTS, _GROWTH = 16, 4  # each number of slots costs a compilation


class Slots(NamedTuple):
    boxes: Float32[np.ndarray, "frames slots 4"]  # as fractions of the frame
    filled: Bool[np.ndarray, "frames slots"]
    places: tuple[np.ndarray, np.ndarray]  # the frame and the slot of each listed box


def build_scene(frames: Frames | Scene, seen: Seen, identities: Identities | None = None) -> Scene:
    """Links tracks and drops empty slots."""
    on_host = jax.device_get(seen)
    (boxes, category, score, filled), colours, box_features, frame_features = on_host
    people = colours.shape[1]
    track = np.full(filled.shape, -1, np.int32)
    track[:, :people] = _link(
        frames.source_frames, boxes[:, :people], colours, filled[:, :people], identities
    )
    frame, slot = np.nonzero(filled)
    return Scene(
        size=frames.size,
        source_frames=frames.source_frames,
        frame=frame.astype(np.int32),
        boxes=boxes[filled] * np.array(frames.size * 2, np.float32),
        is_person=slot < people,
        category=category[filled].astype(np.int32),
        track=track[filled],
        score=score[filled],
        box_features=None if box_features is None else box_features[filled],
        frame_features=frame_features,
    )


def with_proposals(scene: Scene, found: Scene, most: int) -> Scene:
    """With each frame's `most` confident of the boxes `found` that the scene lacks."""
    rows = []
    for frame in range(scene.num_frames):
        own = np.flatnonzero(found.frame == frame)
        overlaps = iou(found.boxes[own, None], scene.boxes[None, scene.frame == frame])
        new = own[(overlaps <= DUPLICATE_OVERLAP).all(1)]
        rows.append(new[np.argsort(-found.score[new], kind="stable")[:most]])
    return with_objects(scene, found, np.concatenate(rows))


def of_untracked(scene: Scene) -> Slots:
    """Returns the slots of the people who have no track."""
    rows = scene.is_person & (scene.track < 0)
    return _slots(scene, scene.frame[rows], scene.boxes[rows])


def with_tracks(
    scene: Scene,
    colours: Float32[np.ndarray, "frames slots colours"],
    identities: Identities | None = None,
) -> Scene:
    """Gives tracks to the people who have none, from the colours in the slots `of_untracked`."""
    boxes, filled, places = of_untracked(scene)
    linked = _link(scene.source_frames, boxes, colours, filled, identities)
    track = scene.track.copy()
    track[scene.is_person & (track < 0)] = linked[places]
    return replace(scene, track=track)


def _link(
    frames: Int32[np.ndarray, " frames"],
    boxes: Float32[np.ndarray, "frames slots 4"],
    colours: Float32[np.ndarray, "frames slots colours"],
    filled: Bool[np.ndarray, "frames slots"],
    identities: Identities | None,
) -> Int32[np.ndarray, "frames slots"]:
    tracks = link_tracks(boxes, colours, filled)
    return identities.rename(tracks, frames, boxes, colours) if identities else tracks


def of_regions(scene: Scene) -> Slots:
    """The boxes, and then the unions of the pairs."""
    frame = np.concatenate([scene.frame, scene.frame[scene.pairs[:, 0]]])
    return _slots(scene, frame, np.concatenate([scene.boxes, unions(scene)]))


def with_features(
    scene: Scene,
    regions: Shaped[np.ndarray, "frames slots width"],
    frames: Shaped[np.ndarray, "frames frame_width"],
    has_pairs: bool,
) -> Scene:
    """From the features in the slots `of_regions`."""
    boxes, pairs = np.split(regions[of_regions(scene).places], [len(scene.boxes)])
    pair_features = pairs if has_pairs else None
    return replace(scene, box_features=boxes, frame_features=frames, pair_features=pair_features)


def _slots(scene: Scene, frame: np.ndarray, boxes: np.ndarray) -> Slots:
    order, slot = np.argsort(frame, kind="stable"), np.zeros(len(frame), int)
    slot[order] = np.arange(len(frame)) - np.searchsorted(frame[order], frame[order])
    count = _FEWEST_SLOTS
    while count <= slot.max(initial=0):
        count *= _GROWTH
    slots = np.zeros((scene.num_frames, count, 4), np.float32)
    filled = np.zeros(slots.shape[:2], bool)
    slots[frame, slot], filled[frame, slot] = boxes / np.array(scene.size * 2), True
    return Slots(slots, filled, (frame, slot))
