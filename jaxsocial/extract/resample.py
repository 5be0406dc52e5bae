"""Moves a scene's frames to other instants, so that its motion is the same at any frame rate."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int, Shaped

from jaxsocial.data.records import LabelGroup, Scene
from jaxsocial.extract.given import BOX_COLUMNS
from jaxsocial.extract.sampling import TIME_TOLERANCE, nearest

Seconds = Float64[np.ndarray, " frames"]


def resample(
    scene: Scene, times: Seconds, instants: Seconds, groups: dict[str, LabelGroup] | None = None
) -> Scene:
    """Returns a scene with a frame for each of the `instants`, from one with frames at `times`.

    An instant gets the boxes, features and picture of the nearest frame. Tracked boxes are then
    moved along their tracks, unless the scene keeps its pictures, which they would no longer fit.
    `groups` describes the scene's labels, if it has any.
    """
    if len(times) == len(instants) and np.abs(times - instants).max() < TIME_TOLERANCE:
        return scene
    levels = {name: group.level for name, group in (groups or {}).items() if name in scene.labels}
    pair_frame = scene.frame[scene.pairs[:, 0]]
    frame_of = {"person": scene.frame, "pair": pair_frame}
    labelled = {
        frame
        for name, level in levels.items()
        if level != "clip"
        for frame in frame_of[level][scene.labels[name] >= 0].tolist()
    }
    chosen = _choose_frames(times, instants, labelled)
    frame, rows = _rows_of_frames(scene.frame, chosen)
    new_pair_frame, pair_rows = _rows_of_frames(pair_frame, chosen)
    shift = np.searchsorted(frame, np.arange(len(chosen))) - np.searchsorted(scene.frame, chosen)

    # A repeated frame is labelled once, so that no person counts twice in a score.
    is_counted = np.zeros(len(chosen), bool)
    by_distance = np.argsort(np.abs(times[chosen] - instants), kind="stable")
    is_counted[by_distance[np.unique(chosen[by_distance], return_index=True)[1]]] = True
    labels = dict(scene.labels)
    for name, level in levels.items():
        if level != "clip":
            taken, frames = (rows, frame) if level == "person" else (pair_rows, new_pair_frame)
            labels[name] = np.where(is_counted[frames], labels[name][taken], -1).astype(np.int32)

    columns = {key: getattr(scene, key)[rows] for key in BOX_COLUMNS}
    columns["frame"] = frame
    source_frames = scene.source_frames[chosen]
    if not scene.images and len(times) > 1:
        columns["boxes"] = _boxes_at(scene, rows, times, instants[frame])
        source_frames = np.interp(instants, times, scene.source_frames).round().astype(np.int32)
    return replace(
        scene,
        **columns,
        source_frames=source_frames,
        labels=labels,
        pairs=(scene.pairs[pair_rows] + shift[new_pair_frame, None]).astype(np.int32),
        box_features=_take(scene.box_features, rows),
        frame_features=_take(scene.frame_features, chosen),
        pair_features=_take(scene.pair_features, pair_rows),
        images=tuple(scene.images[index] for index in chosen) if scene.images else (),
    )


def _choose_frames(
    times: Seconds, instants: Seconds, labelled: Collection[int]
) -> Int[np.ndarray, " instants"]:
    """Returns the nearest frame to each instant. A labelled frame goes before an unlabelled one."""
    chosen = nearest(times, instants)
    for frame in sorted({*labelled} - {*chosen.tolist()}):
        instant = np.abs(instants - times[frame]).argmin()
        if chosen[instant] not in labelled:
            chosen[instant] = frame
    return chosen


def _rows_of_frames(
    frame: Int[np.ndarray, " rows"], chosen: Int[np.ndarray, " instants"]
) -> tuple[Int[np.ndarray, " taken"], Int[np.ndarray, " taken"]]:
    """Returns the new frame and the old row of each row in the `chosen` frames."""
    starts, stops = np.searchsorted(frame, [chosen, chosen + 1])
    new_frame = np.repeat(np.arange(len(chosen), dtype=np.int32), stops - starts)
    return new_frame, np.arange(len(new_frame)) + (stops - (stops - starts).cumsum())[new_frame]


def _boxes_at(
    scene: Scene,
    rows: Int[np.ndarray, " taken"],
    times: Seconds,
    when: Float64[np.ndarray, " taken"],
) -> Float32[np.ndarray, "taken 4"]:
    """Returns the boxes `rows` at the seconds `when`, on the line to the neighbouring frame's.

    Past the first or last frame a box keeps its speed and its size, for one step at most.
    """
    frame, boxes = scene.frame[rows], scene.boxes[rows]
    lag = when - times[frame]
    side = np.where(lag < 0, -1, 1)
    is_past_end = (frame + side < 0) | (frame + side == len(times))
    neighbour = frame + np.where(is_past_end, -side, side)
    other, is_found = _find_track(scene, neighbour, scene.track[rows])
    step = times[neighbour] - times[frame]
    moves = is_found & (np.abs(lag) >= TIME_TOLERANCE) & (step != 0)
    weight = np.divide(lag, step, out=np.zeros(len(rows)), where=moves).clip(-1, 1)
    change = scene.boxes[other] - boxes
    centre_change = np.tile((change[:, :2] + change[:, 2:]) / 2, 2)
    change = np.where(is_past_end[:, None], centre_change, change)
    return (boxes + weight[:, None] * change).astype(np.float32)


def _find_track(
    scene: Scene, frame: Int[np.ndarray, " taken"], track: Int[np.ndarray, " taken"]
) -> tuple[Int[np.ndarray, " taken"], Bool[np.ndarray, " taken"]]:
    """Returns the row of each `track` in its `frame`, and whether there is one."""
    keys = (scene.frame.astype(np.int64) << 32) + scene.track
    wanted = (frame.astype(np.int64) << 32) + track
    order = np.argsort(keys)
    rows = order.take(np.searchsorted(keys, wanted, sorter=order), mode="clip")
    return rows, (keys[rows] == wanted) & (track >= 0)


def _take(
    features: Shaped[np.ndarray, "rows width"] | None, rows: Int[np.ndarray, " taken"]
) -> Shaped[np.ndarray, "taken width"] | None:
    return None if features is None else features[rows]
