"""Converts between a scene's list of boxes and the fixed slots that the networks work on."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float32, Int32, Shaped

from jaxsocial.core.boxes import iou
from jaxsocial.data.records import Scene, rank_within_group
from jaxsocial.extract.decode import Frames
from jaxsocial.extract.detect import DUPLICATE_IOU, FrameOutputs
from jaxsocial.extract.given import unions, with_objects
from jaxsocial.extract.tracks import Identities, link_tracks

_FEWEST_SLOTS, _GROWTH = 16, 4  # each number of slots costs a compilation


class Slots(NamedTuple):
    """Boxes padded to the same number in each frame."""

    boxes: Float32[np.ndarray, "frames slots 4"]  # as fractions of the frame
    filled: Bool[np.ndarray, "frames slots"]
    indices: tuple[np.ndarray, np.ndarray]  # the frame and the slot of each listed box


def build_scene(
    frames: Frames | Scene, outputs: FrameOutputs, identities: Identities | None = None
) -> Scene:
    """Returns the scene of the detector's `outputs`, with tracks and without empty slots."""
    on_host = jax.device_get(outputs)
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


def with_proposals(scene: Scene, proposals: Scene, max_count: int) -> Scene:
    """Adds to each frame the `max_count` most confident `proposals` that it lacks."""
    rows = []
    for frame in range(scene.num_frames):
        candidates = np.flatnonzero(proposals.frame == frame)
        ious = iou(proposals.boxes[candidates, None], scene.boxes[None, scene.frame == frame])
        new = candidates[(ious <= DUPLICATE_IOU).all(1)]
        rows.append(new[np.argsort(-proposals.score[new], kind="stable")[:max_count]])
    return with_objects(scene, proposals, np.concatenate(rows))


def untracked_slots(scene: Scene) -> Slots:
    """Returns the slots of the people who have no track."""
    rows = scene.is_person & (scene.track < 0)
    return _to_slots(scene, scene.frame[rows], scene.boxes[rows])


def with_tracks(
    scene: Scene,
    colours: Float32[np.ndarray, "frames slots colours"],
    identities: Identities | None = None,
) -> Scene:
    """Gives tracks to the people who have none, from the colours in `untracked_slots`."""
    boxes, filled, indices = untracked_slots(scene)
    linked = _link(scene.source_frames, boxes, colours, filled, identities)
    track = scene.track.copy()
    track[scene.is_person & (track < 0)] = linked[indices]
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


def region_slots(scene: Scene) -> Slots:
    """Returns the slots of all regions to embed: the boxes, and then the unions of the pairs."""
    frame = np.concatenate([scene.frame, scene.frame[scene.pairs[:, 0]]])
    return _to_slots(scene, frame, np.concatenate([scene.boxes, unions(scene)]))


def with_features(
    scene: Scene,
    regions: Shaped[np.ndarray, "frames slots width"],
    frames: Shaped[np.ndarray, "frames frame_width"],
    has_pairs: bool,
) -> Scene:
    """Returns the scene with its features, given those of `region_slots` and of the frames."""
    boxes, pairs = np.split(regions[region_slots(scene).indices], [len(scene.boxes)])
    pair_features = pairs if has_pairs else None
    return replace(scene, box_features=boxes, frame_features=frames, pair_features=pair_features)


def _to_slots(scene: Scene, frame: np.ndarray, boxes: np.ndarray) -> Slots:
    order, slot = np.argsort(frame, kind="stable"), np.zeros(len(frame), int)
    slot[order] = rank_within_group(frame[order])
    count = _FEWEST_SLOTS
    while count <= slot.max(initial=0):
        count *= _GROWTH
    slots = np.zeros((scene.num_frames, count, 4), np.float32)
    filled = np.zeros(slots.shape[:2], bool)
    slots[frame, slot], filled[frame, slot] = boxes / np.array(scene.size * 2), True
    return Slots(slots, filled, (frame, slot))
