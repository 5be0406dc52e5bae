"""Lists clips from a folder a class, under a folder a split or not."""

from pathlib import Path

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Clip
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.assign_splits import SPLIT_NAMES
from jaxsocial.sources.common.labels import DEFAULT_GROUP
from jaxsocial.sources.common.listing import Item, children
from jaxsocial.sources.common.media_paths import is_video


def list_folders(root: Path) -> tuple[list[Item], list[Clip]]:
    """Returns an item and a clip for each video or folder of frames under `root`."""
    top = _subfolders(root)
    splits = [folder for folder in top if folder.name.casefold() in SPLIT_NAMES]
    # One class may be called `train`, but then it holds clips and not classes.
    if len(splits) == 1 and len(top) > 1 and any(map(_is_clip, children(splits[0]))):
        splits = []
    if splits and (stray := [folder for folder in top if folder not in splits]):
        raise UserError(f"{stray[0]} lies beside the folders of splits. Move it into one, or away.")
    items, clips = [], []
    for parent in splits or [root]:
        for folder in _subfolders(parent):
            for path in _clips(folder):
                name, split = path.relative_to(root).as_posix(), parent.name if splits else ""
                items.append(Item(name, str(path), {DEFAULT_GROUP: (folder.name,)}, split))
                clips.append(Clip(path))
    return items, clips


def _subfolders(folder: Path) -> list[Path]:
    paths = children(folder)
    if video := next(filter(_is_video, paths), None):
        raise UserError(f"{video} is in no class's folder. Move it, or give a table as the source.")
    if not (folders := [path for path in paths if path.is_dir()]):
        raise UserError(f"{folder} holds no folder of a class. Expected CLASS/clip.mp4 in it.")
    return folders


def _clips(folder: Path) -> list[Path]:
    clips, others = [], []
    for path in children(folder):
        if _is_clip(path):
            clips.append(path)
        elif path.is_dir():
            raise UserError(f"{path} is not a folder of frames. For deeper folders, use a table.")
        else:
            others.append(path.name)
    if not clips:
        raise UserError(f"{folder} holds no video and no folder of frames. Fill it or remove it.")
    if others:
        log.info(f"{folder}: Skipping {len(others)} files that are not videos, such as {others[0]}")
    return clips


def _is_video(path: Path) -> bool:
    return is_video(path) and not path.is_dir()


def _is_clip(path: Path) -> bool:
    if not path.is_dir():
        return _is_video(path)
    suffixes = {child.suffix.lower() for child in path.iterdir() if not child.name.startswith(".")}
    return not suffixes.isdisjoint(IMAGE_SUFFIXES) and suffixes.isdisjoint(VIDEO_SUFFIXES)
