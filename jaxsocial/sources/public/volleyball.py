"""The Volleyball dataset (Ibrahim et al., 2016), with its tracks (Sendo and Ukita, 2019) and its
corrected labels (Demirel and Ozkan, 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.config.fields import setting
from jaxsocial.core.boxes import iou
from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.given import given_scene
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.annotated import Annotated, annotated_contents
from jaxsocial.sources.common.listing import Contents, children
from jaxsocial.sources.public.box_rows import (
    AnnotationRow,
    check_annotation_files,
    divide_frame_options,
    left_to_right_order,
    match_boxes,
    read_annotation_rows,
    renumbered_tracks,
    with_images,
)

PLAYS = ("pass", "set", "spike", "winpoint")
ACTIVITIES = tuple(f"{side}_{play}" for side in "lr" for play in PLAYS)
ACTIONS = (
    "blocking",
    "digging",
    "falling",
    "jumping",
    "moving",
    "setting",
    "spiking",
    "standing",
    "waiting",
)
GROUPS = {
    "activity": LabelGroup(ACTIVITIES, False, mirrored=ACTIVITIES[4:] + ACTIVITIES[:4]),
    "action": LabelGroup(ACTIONS, False, "person"),
}
VALIDATION = {0, 2, 8, 12, 17, 19, 24, 26, 27, 28, 30, 33, 46, 49, 51}
TEST = {4, 5, 9, 11, 14, 20, 21, 25, 29, 34, 35, 37, 43, 44, 45, 47}
FULL_HD = {2, 37, 38, 39, 40, 41, 44, 45}
ORIGINAL, CORRECTED = "annotations.txt", "annotations_corrected.txt"
TRACKS = "volleyball_tracking_annotation"
SAME_PLAYER = 0.2  # the least overlap of two annotators' boxes
EXTRACTION = {"backbone_size": 960, "image_size": (1280, 720), "people": 12}


@dataclass(frozen=True)
class VolleyballOptions:
    """The keys of `prepare volleyball`."""

    corrected: str | None = None  # the folder of the corrected labels, to use in the others' place
    tracking: str | None = None  # the folder of the tracks; None: beside the videos, if it is there
    offsets: tuple[int, ...] = setting((-10, 0, 9), low=-10, high=9)  # from the key frame
    skip_missing: bool = False  # leave out the clips that lack an image, and say how many


class Players(NamedTuple):
    """The players of a clip, with a row for each box."""

    frame: np.ndarray
    boxes: np.ndarray
    track: np.ndarray
    action: np.ndarray

    def take(self, rows: np.ndarray) -> "Players":
        """Returns the rows that an index or a mask selects."""
        return Players(*(column[rows] for column in self))


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns a clip around each key frame, in the official splits."""
    options, config = divide_frame_options(VolleyballOptions(), values, EXTRACTION)
    if 0 not in options.offsets:
        raise UserError("'offsets' must include 0, the key frame, as in offsets=-10,0,9.")
    videos, files = _annotation_files(source, options.corrected)
    tracking = _tracking_folder(videos, options)
    clips, untracked = [], []
    for path in files:
        video = int(path.parent.name)
        for key, (activity, players) in _key_frames(path).items():
            frames = [key]
            if tracking and (tracks := tracking / f"{video}/{key}/{key}.txt").is_file():
                frames = sorted({key + offset for offset in options.offsets})
                players = _tracked(tracks, players, key, frames)
            elif tracking:
                untracked.append(tracks)
            images = [videos / f"{video}/{key}/{frame}.jpg" for frame in frames]
            clips.append(_clip(video, key, activity, players, frames)._replace(pixels=images))
    if len(untracked) == len(clips):
        raise UserError(f"{untracked[0]} does not exist, nor any clip's tracks. Check 'tracking'.")
    if untracked:
        log.warning(
            f"{len(untracked):,} of {len(clips):,} clips have no tracks, such as {untracked[0]}, "
            "and hold their key frame alone."
        )
    clips = with_images(clips, options.skip_missing) if config.reads_images else clips
    return annotated_contents(clips, GROUPS, config)


def _clip(video: int, key: int, activity: int, players: Players, frames: list[int]) -> Annotated:
    players = players.take(left_to_right_order(players.boxes))
    players = players.take(np.argsort(players.frame, kind="stable"))
    labels = {
        "activity": np.arange(len(ACTIVITIES)) == activity,
        "action": np.where(players.frame == key, players.action, -1).astype(np.int32),
    }
    size, frame = (1920, 1080) if video in FULL_HD else (1280, 720), players.frame
    track = renumbered_tracks(players.track)
    scene = given_scene(
        size, frames, np.searchsorted(frames, frame), players.boxes, track=track, labels=labels
    )
    split = "test" if video in TEST else "validation" if video in VALIDATION else "train"
    return Annotated(f"{video}/{key}", split, str(video), scene)


def _key_frames(path: Path) -> dict[int, tuple[int, Players]]:
    clips = {}
    for where, cells in read_annotation_rows(path):
        row = AnnotationRow(where, [cells[0].casefold().removesuffix(".jpg"), *cells[1:]])
        row.expect(len(cells) % 5 == 2, "FRAME.jpg and an activity, then x y w h action a player")
        if (key := row.integer(0, "frame")) in clips:
            raise UserError(f"{where}: Frame {key} is listed twice. Remove one of its lines.")
        starts = range(2, len(cells), 5)
        boxes = np.array([row.box(n, corners=False) for n in starts], np.float32).reshape(-1, 4)
        actions = np.array([row.choice(n + 4, "action", ACTIONS) for n in starts], int)
        players = Players(np.full(len(boxes), key), boxes, np.arange(len(boxes)), actions)
        clips[key] = row.choice(1, "activity", ACTIVITIES), players
    return dict(sorted(clips.items()))


def _tracked(path: Path, listed: Players, key: int, frames: list[int]) -> Players:
    """Returns the tracks' boxes with the actions of the `listed` ones, matched by overlap.

    The tracks' annotators drew their boxes anew, and in another order.
    """
    boxes, last = {}, 0
    for row in read_annotation_rows(path):
        row.expect(len(row.cells) == 10, "player x1 y1 x2 y2 frame lost grouping generated action")
        last = max(last, frame := row.integer(5, "frame"))
        if frame in frames:
            if (frame, player := row.integer(0, "player")) in boxes:
                raise UserError(f"{row.where}: Player {player} is in frame {frame} twice.")
            action, lost = row.choice(9, "action", ACTIONS), row.integer(6, "'lost' flag", high=1)
            boxes[frame, player] = frame, row.box(1, corners=True), player, action, lost
    if not any(frame == key for frame, _ in boxes):
        raise UserError(f"{path} has no boxes of its key frame, {key}. Get the file again.")
    *columns, is_lost = map(np.array, zip(*boxes.values(), strict=True))
    players = Players(*columns)
    # Every track is marked as lost where it ends, though the player is in view.
    players = players.take((is_lost == 0) | (players.frame == last))
    at_key = np.flatnonzero(players.frame == key)
    in_tracks, in_listed = match_boxes(
        iou(players.boxes[at_key, None], listed.boxes[None]), SAME_PLAYER
    )
    players.action[at_key[in_tracks]] = listed.action[in_listed]
    return players


def _annotation_files(source: Path, corrected: str | None) -> tuple[Path, list[Path]]:
    """Returns the folder of the videos, and a file of labels for each video."""
    videos, files = _find(source, (ORIGINAL, CORRECTED))
    if corrected is None:
        if files[0].name == ORIGINAL and files[0].with_name(CORRECTED).exists():
            log.warning(f"Reading the original labels. For the others, add corrected={videos}.")
        return videos, files
    folder, others = _find(Path(corrected).expanduser(), (CORRECTED, ORIGINAL))
    by_video = {int(path.parent.name): path for path in others}
    for video in (numbers := [int(path.parent.name) for path in files]):
        if video not in by_video:
            raise UserError(f"{folder} has no labels of video {video}. Check 'corrected'.")
    return videos, [by_video[video] for video in numbers]


def _find(source: Path, names: tuple[str, ...]) -> tuple[Path, list[Path]]:
    """Returns the folder of numbered folders, and in each the first of `names` that any has.

    That folder is `source`, or lies just below it.
    """
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Give the one that holds 0/{names[0]}.")
    folders = [source, *(p for p in children(source) if p.is_dir() and not p.name.isdecimal())]
    for name in names:
        for folder in folders:
            files = [p / name for p in children(folder) if p.is_dir() and p.name.isdecimal()]
            if any(path.is_file() for path in files):
                check_annotation_files(files)
                return folder, files
    raise UserError(f"{source} holds no numbered folders of videos, such as 0/{names[0]}.")


def _tracking_folder(videos: Path, options: VolleyballOptions) -> Path | None:
    if options.tracking is None:
        beside = (folder / TRACKS for folder in (videos, videos.absolute().parent))
        return next((folder for folder in beside if folder.is_dir()), None)
    folder = Path(options.tracking).expanduser()
    if not folder.is_dir():
        raise UserError(f"tracking={options.tracking} is not a folder. Give {TRACKS}.")
    return folder / TRACKS if (folder / TRACKS).is_dir() else folder
