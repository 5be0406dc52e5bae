"""Decodes the sampled frames of a video, and as few others as its format allows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from jaxtyping import Float64, Int32, UInt8

from jaxsocial.errors import UserError
from jaxsocial.extract.media.hdr import HDR_TRANSFERS, tone_mapped
from jaxsocial.extract.media.images import MAX_PIXELS, too_large
from jaxsocial.extract.media.packets import PacketIndex, open_video, packet_index, video_stream
from jaxsocial.extract.sampling import Size, is_same_rate, spread

Pixels = UInt8[np.ndarray, "height width 3"]
Sample = tuple[Size, Int32[np.ndarray, " frames"], list[Pixels]]

# Tone mapping would magnify the rounding of the scaler's fast path.
_PRECISE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def read_video(
    path: Path, start: float | None, end: float | None, frames: int, scaled: Callable[[Size], Size]
) -> Sample:
    """Decodes at most `frames` frames, evenly spread over [start, end) in seconds.

    It returns the size at which the video is shown, the frames' numbers and their pixels.
    """
    with opened_video(path) as container:
        index = packet_index(path)
        first, stop = _frame_range(path, index, start, end)
        total = (len(index.seconds) if stop is None else stop) - first
        if index.exact:
            numbers = first + spread(total, frames)
            converter = _FrameConverter(container, scaled)
            pixels = [converter(frame) for frame in _decode_only(container, index, numbers)]
            if len(pixels) == len(numbers):
                return converter.size, numbers, pixels
    # A second pass is needed only where the packets miscounted the frames.
    for _ in range(2):
        numbers = first + spread(total, frames)
        wanted, pixels, decoded = set(numbers.tolist()), [], 0
        with opened_video(path) as container:
            converter = _FrameConverter(container, scaled)
            for frame in _decode_in_order(container, index, first, stop):
                if first + decoded in wanted:
                    pixels.append(converter(frame))
                decoded += 1
        if decoded == total:
            return converter.size, numbers, pixels
        if decoded == 0:
            break
        total = decoded
    raise UserError(f"{path}: No frame of this video can be decoded. Replace it.")


def video_times(
    path: Path, start: float | None, end: float | None
) -> tuple[int, Float64[np.ndarray, " frames"]]:
    """Returns the number of the first frame in [start, end), and each frame's seconds."""
    with opened_video(path):
        index = packet_index(path)
    first, stop = _frame_range(path, index, start, end)
    return first, index.seconds[first:stop]


def video_rate(path: Path) -> float | None:
    """Returns a video's mean number of frames a second, or None if it is a still.

    The packets are read only where the header contradicts itself, as at a variable rate.
    """
    with opened_video(path) as container:
        stream = video_stream(container)
        mean, nominal = float(stream.average_rate or 0), float(stream.guessed_rate or 0)
        if nominal and is_same_rate(mean, nominal):
            return nominal
        seconds = packet_index(path).seconds
    return (len(seconds) - 1) / float(seconds[-1]) if seconds.any() else None


def video_frames(
    path: Path, numbers: Int32[np.ndarray, " frames"] | None, scaled: Callable[[Size], Size]
) -> Iterator[tuple[int, Size, Pixels]]:
    """Yields the number, shown size and pixels of each of the ascending `numbers` that decodes.

    If `numbers` is None, it yields every frame.
    """
    with opened_video(path) as container:
        index, converter = packet_index(path), _FrameConverter(container, scaled)
        numbered: Iterator[tuple[int, av.VideoFrame]]
        if numbers is None:
            numbered = enumerate(_decode_in_order(container, index, 0, None))
        elif index.exact:
            numbers = numbers[numbers < len(index.seconds)]
            stamps = index.packets["pts"][index.packet_of[numbers]]
            number_of = dict(zip(stamps.tolist(), numbers.tolist(), strict=True))
            numbered = (
                (number_of[frame.pts], frame) for frame in _decode_only(container, index, numbers)
            )
        else:
            wanted, first = set(numbers.tolist()), int(numbers[0])
            frames = enumerate(
                _decode_in_order(container, index, first, int(numbers[-1]) + 1), first
            )
            numbered = ((number, frame) for number, frame in frames if number in wanted)
        for number, frame in numbered:
            pixels = converter(frame)
            yield number, converter.size, pixels


def count_frames(path: Path) -> int:
    """Returns the number of frames, by decoding all of them."""
    with opened_video(path) as container:
        return sum(1 for _ in _decode_in_order(container, packet_index(path), 0, None))


@contextmanager
def opened_video(path: Path) -> Iterator[InputContainer]:
    """Opens a video, checks its size, and turns FFmpeg's errors into a `UserError`."""
    try:
        with open_video(path) as container:
            stream = video_stream(container)
            codec, widening = stream.codec_context, max(stream.sample_aspect_ratio or 1, 1)
            if codec.width * widening * codec.height > MAX_PIXELS:
                raise too_large(path)
            # Clips are decoded side by side, which costs less than threads within a clip.
            codec.thread_count = 1
            yield container
    except av.FFmpegError as error:
        reason = error.strerror
        raise UserError(f"{path}: Cannot decode this video ({reason}). Replace it.") from None


def _frame_range(
    path: Path, index: PacketIndex, start: float | None, end: float | None
) -> tuple[int, int | None]:
    """Returns the first frame in [start, end), and the one after the last or None at the end."""
    if not len(index.seconds):
        raise UserError(f"{path}: This video has no frames. Replace it.")
    bounds = np.array([start or 0, np.inf if end is None else end])
    first, stop = np.searchsorted(index.seconds, bounds - 1e-6).tolist()
    if first >= stop:
        until = "the end" if end is None else f"{end:g} s"
        raise UserError(
            f"{path}: No frame lies from {bounds[0]:g} s to {until}."
            f" The last one is at {index.seconds[-1]:.2f} s; correct start and end."
        )
    return first, stop if stop < len(index.seconds) else None


def _decode_in_order(
    container: InputContainer, index: PacketIndex, first: int, stop: int | None
) -> Iterator[av.VideoFrame]:
    """Yields frames `first` to `stop`, as the decoder counts them and not by timestamp."""
    packet, entry = index.entry_before(first)
    frames = _decode(container, index.packets_from(container, packet), fill=True)
    if packet:  # frames shown before a key frame may depend on packets that were passed over
        frames = itertools.dropwhile(lambda frame: not frame.key_frame, frames)
    return itertools.islice(frames, first - entry, None if stop is None else stop - entry)


def _decode_only(
    container: InputContainer, index: PacketIndex, numbers: Int32[np.ndarray, " frames"]
) -> Iterator[av.VideoFrame]:
    """Yields the frames `numbers`, and decodes only those that they depend on."""
    runs: list[list[int]] = []  # first and last packet of each stretch that must be decoded
    for number in numbers:
        entry, packet = index.entry_before(number)[0], int(index.packet_of[number])
        if runs and entry <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], packet)
        else:
            runs.append([entry, packet])
    wanted = set(index.packets["pts"][index.packet_of[numbers]].tolist())
    codec = video_stream(container).codec_context

    def marked(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
        for packet in packets:
            codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield packet

    for entry, last in runs:
        packets = itertools.islice(index.packets_from(container, entry), last - entry + 1)
        yield from (frame for frame in _decode(container, marked(packets)) if frame.pts in wanted)
        codec.flush_buffers()


def _decode(
    container: InputContainer, packets: Iterable[av.Packet], fill: bool = False
) -> Iterator[av.VideoFrame]:
    """Yields the packets' frames. As in players, a damaged packet does not end a video.

    With `fill`, the frame before it stands in, so that those after it keep their numbers.
    """
    codec = video_stream(container).codec_context
    frames: list[av.VideoFrame] = []
    for packet in itertools.chain(packets, [None]):
        try:
            decoded = codec.decode(packet)
        except av.InvalidDataError:
            decoded = frames[-1:] if fill and packet else []
        frames = decoded or frames
        yield from decoded


class _FrameConverter:
    """Turns a clip's frames into upright RGB. One call of the scaler resizes and converts.

    Where the size changes along the way, all frames are stretched to the one that the file states.
    """

    size: Size

    def __init__(self, container: InputContainer, scaled: Callable[[Size], Size]) -> None:
        stream = video_stream(container)
        self._stated = stream.codec_context.width, stream.codec_context.height
        self._pixel_aspect = stream.sample_aspect_ratio or 1
        self._scaled = scaled
        self._scaler = VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        if not hasattr(self, "size"):
            self._orient(frame)
        is_hdr = frame.color_trc in HDR_TRANSFERS
        flags = _PRECISE if is_hdr else None
        rgb = self._scaler.reformat(
            frame, *self._target, "rgb24", interpolation=flags, threads=1
        ).to_ndarray()
        rgb = tone_mapped(rgb, frame.color_trc) if is_hdr else rgb
        return (rgb.swapaxes(0, 1) if self._turned else rgb)[:: self._down, :: self._right]

    def _orient(self, frame: av.VideoFrame) -> None:
        # The display matrix shows (x, y) at (a x + c y, b x + d y): turns and mirrors alike.
        tag = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(tag), np.int32)[:5].tolist() if tag else (1, 0, 0, 0, 1)
        self._turned = abs(b) > abs(a)
        self._right, self._down = (-1 if x < 0 else 1 for x in ((c, b) if self._turned else (a, d)))
        width, height = self._stated if all(self._stated) else (frame.width, frame.height)
        width = max(round(width * self._pixel_aspect), 1)
        self.size = (height, width) if self._turned else (width, height)
        width, height = self._scaled(self.size)
        self._target = (height, width) if self._turned else (width, height)
