"""Chooses and decodes a clip's frames, and attaches its given boxes. It does not import JAX."""

import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.extract.decode import (
    Clip,
    Frames,
    each_frame,
    frame_times,
    image_frames,
    read_frames,
)
from jaxsocial.extract.given import Boxed, at_frames, given_scene, shown_at, with_all_pairs
from jaxsocial.extract.media.video import Pixels
from jaxsocial.extract.sampling import Size, canvas, spread
from jaxsocial.extract.selection import Selection, Selector

JPEG_QUALITY = 90


class Pictured(NamedTuple):
    """An annotated scene that lacks only features, with the files that hold its pixels."""

    scene: Scene
    # An image for each frame, or a video, folder or photo that `scene.source_frames` count in.
    pixels: Sequence[str | Path] | Path

    @property
    def files(self) -> Sequence[str | Path]:
        """The files and folders that `pixels` names."""
        return [self.pixels] if isinstance(self.pixels, Path) else self.pixels


ClipSource = Clip | Boxed | Pictured


@dataclass(frozen=True)
class DecodedClip:
    """A clip's decoded frames, with the scene that each pass of the networks adds to."""

    source: ClipSource
    scene: Scene  # what is known so far of the decoded frames
    pixels: list[Pixels]  # at the networks' size
    selection: Selection | None = None  # None: the scene's frames and length are final


def decode_clip(source: ClipSource, config: ExtractionConfig) -> DecodedClip:
    """Decodes the sampled frames of a whole clip."""
    if isinstance(source, Pictured):
        return _make_decoded_clip(source, _annotated_frames(source, config), config)
    clip = clip_of(source, config)
    first, seconds = frame_times(clip)
    span = range(first, first + len(seconds))
    selection = _selector(source, config).select(span, clip.start, clip.end)
    is_spread = np.array_equal(selection.frames, first + spread(len(span), config.frames))
    if isinstance(source, Boxed) or config.offsets or not is_spread:
        return next(_decode_selections(source, [selection], config))
    # This way also finds the right frames where a file's packets miscount them.
    frames = read_frames(clip, config.frames, functools.partial(_decoded_size, config))
    decoded = _make_decoded_clip(source, frames, config)
    if np.array_equal(frames.source_frames, selection.frames):
        return replace(decoded, selection=selection)
    return replace(decoded, scene=replace(decoded.scene, seconds=selection.seconds))


def decode_spans(
    source: Clip | Boxed,
    spans: Sequence[range],
    config: ExtractionConfig,
    times: Sequence[Sequence[float]] = (),
) -> Iterator[DecodedClip]:
    """Yields a decoded clip for each span of a video's frames, in one pass over the video.

    The starts and ends of `spans` must ascend. `times` gives the start and end of each in seconds,
    where those fall between frames.
    """
    selector = _selector(source, config)
    cuts = zip(spans, times or [()] * len(spans), strict=True)
    return _decode_selections(source, [selector.select(span, *cut) for span, cut in cuts], config)


def _decode_selections(
    source: Clip | Boxed, selections: Sequence[Selection], config: ExtractionConfig
) -> Iterator[DecodedClip]:
    """Yields each selection, decoded. The frame before stands in for one that is damaged."""
    path = clip_of(source, config).path
    choices = [selection.frames for selection in selections]
    # The earliest frame that this span or a later one needs.
    needed = np.minimum.accumulate([numbers[0] for numbers in reversed(choices)])[::-1]
    scaled = functools.partial(_decoded_size, config)
    stream = each_frame(path, np.unique(np.concatenate(choices)), scaled)
    held: dict[int, Pixels] = {}  # by frame number
    latest, size = -1, (0, 0)
    for selection, numbers, earliest in zip(selections, choices, needed, strict=True):
        held = {n: pixels for n, pixels in held.items() if n >= min(earliest, latest)}
        while latest < numbers[-1] and (frame := next(stream, None)):
            latest, size, held[frame[0]] = frame
        if not held:
            raise UserError(f"{path}: No frame of this video can be decoded. Replace it.")
        known = np.array(list(held), np.int32)
        taken = known[np.maximum(np.searchsorted(known, numbers, "right") - 1, 0)]
        frames = Frames(size, taken, [held[n] for n in taken.tolist()])
        yield replace(_make_decoded_clip(source, frames, config), selection=selection)


def clip_of(source: Clip | Boxed, config: ExtractionConfig) -> Clip:
    """Returns the source's clip, with the config's `fps` unless it has its own."""
    clip = source.clip if isinstance(source, Boxed) else source
    return replace(clip, fps=clip.fps or config.fps)


def name_of(source: ClipSource) -> str | Path:
    """Returns the path that names a source in messages."""
    if isinstance(source, Pictured):
        return source.files[0]
    return source.clip.path if isinstance(source, Boxed) else source.path


def check_frames(path: Path, numbers: np.ndarray) -> None:
    """Refuses boxes in frames that the video lacks."""
    count = len(frame_times(Clip(path))[1])
    if len(numbers) and not 0 <= numbers.min() <= numbers.max() < count:
        raise UserError(
            f"{path} has frames 0 to {count - 1}, but its boxes lie in {numbers.min()} to "
            f"{numbers.max()}. Check that they are this file's, and how they count frames."
        )


def _selector(source: Clip | Boxed, config: ExtractionConfig) -> Selector:
    clip, listed = clip_of(source, config), np.zeros(0, np.int32)
    if isinstance(source, Boxed) and len(source.boxes.frame):
        listed = source.boxes.source_frames
        check_frames(clip.path, listed)
    return Selector(frame_times(replace(clip, start=None, end=None))[1], listed, config)


def _annotated_frames(source: Pictured, config: ExtractionConfig) -> Frames:
    numbers, scaled = source.scene.source_frames, functools.partial(_decoded_size, config)
    if isinstance(source.pixels, Path):
        wanted, stream = numbers.tolist(), each_frame(source.pixels, np.unique(numbers), scaled)
    else:
        files = list(map(Path, source.pixels))
        wanted, stream = range(len(numbers)), image_frames(files, None, scaled)
    decoded = {number: (size, pixels) for number, size, pixels in stream}
    if missing := set(wanted) - decoded.keys():
        raise UserError(
            f"{name_of(source)}: Frame {min(missing)} cannot be decoded. Replace the file."
        )
    return Frames(decoded[wanted[0]][0], numbers, [decoded[number][1] for number in wanted])


def _decoded_size(config: ExtractionConfig, shown: Size) -> Size:
    """Returns a size that is large enough for the networks and for the kept frames."""
    width, height = np.maximum(canvas(shown, config.frame_size), config.kept_size or 0).tolist()
    return width, height


def _make_decoded_clip(source: ClipSource, frames: Frames, config: ExtractionConfig) -> DecodedClip:
    if isinstance(source, Pictured):
        scene = source.scene
    elif isinstance(source, Boxed):
        scene = at_frames(source.boxes, frames.source_frames)
        scene = with_all_pairs(name_of(source), scene) if config.pairs else scene
    else:
        scene = given_scene(frames.size, frames.source_frames, (), ())
    scene = shown_at(name_of(source), scene, frames.size)
    if not config.kept_size:
        return DecodedClip(source, scene, frames.pixels)
    pictures = [Image.fromarray(pixels) for pixels in frames.pixels]
    images = tuple(_encode_jpeg(_resize(picture, config.kept_size)) for picture in pictures)
    size = canvas(frames.size, config.frame_size)
    pixels = [np.asarray(_resize(picture, size)) for picture in pictures]
    return DecodedClip(source, replace(scene, images=images), pixels)


def _resize(picture: Image.Image, size: Size) -> Image.Image:
    return picture.resize(size, Image.Resampling.BILINEAR)


def _encode_jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()
