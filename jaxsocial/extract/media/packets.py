"""Indexes a video's frames from its packets, without decoding them."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream
from jaxtyping import Float64, Int64

from jaxsocial.errors import UserError

# PyAV 18 refuses a title that is not UTF-8 unless told otherwise; 19 has no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
_TEXT_CODECS = {"ansi", "bintext", "idf", "xbin"}  # FFmpeg would play a text file
# In these, a packet is one frame and its timestamp says where the frame is shown.
_EXACT_CODECS = {"h264", "hevc", "vp9"}
_EXACT_CONTAINERS = {"mov", "matroska"}
_FARTHEST = 32  # frames between where one is stored and where it is shown
_NO_STAMP = np.iinfo(np.int64).min
_PACKET = np.dtype([("pts", "i8"), ("dts", "i8"), ("key", "?"), ("hidden", "?")])


@dataclass(frozen=True)
class PacketIndex:
    """An index of when each frame is shown, and from which packet it can be decoded.

    Packets are numbered as stored, and frames as shown. Only decoding proves the number of frames.
    """

    packets: np.ndarray  # records of the type _PACKET
    packet_of: Int64[np.ndarray, " frames"]
    seconds: Float64[np.ndarray, " frames"]  # from the first frame
    entry_packets: Int64[np.ndarray, " entries"]  # where decoding can start; the first is 0
    entry_frames: Int64[np.ndarray, " entries"]  # the first frame that it then gives
    stamped: bool  # every packet has a timestamp of its own
    exact: bool  # and each decoded frame can be told by it

    def entry_before(self, frame: int) -> tuple[int, int]:
        """Returns the latest packet from which `frame` can be decoded, and its frame."""
        entry = np.searchsorted(self.entry_frames, frame, side="right") - 1
        return int(self.entry_packets[entry]), int(self.entry_frames[entry])

    def packets_from(self, container: InputContainer, first: int) -> Iterator[av.Packet]:
        """Returns the packets of a newly opened video, from number `first` on."""
        stream = video_stream(container)
        if first == 0 or not self.stamped:
            return itertools.islice(_packets(container), first, None)
        pts, dts = int(self.packets["pts"][first]), int(self.packets["dts"][first])
        # Containers seek by either stamp, so aim at the earlier and read on to the packet.
        container.seek(pts if dts == _NO_STAMP else min(pts, dts), stream=stream)
        return itertools.dropwhile(lambda packet: packet.pts != pts, _packets(container))


def open_video(path: Path) -> InputContainer:
    """Opens a local media file. FFmpeg is allowed no other protocol."""
    # An absolute path is never taken for a URL, and the whitelist keeps playlists local.
    options = {"protocol_whitelist": "file"}
    return av.open(str(path.absolute()), container_options=options, **_ANY_TAGS)


def video_stream(container: InputContainer) -> VideoStream:
    """Returns the first video stream that is neither cover art nor rendered text."""
    for stream in container.streams.video:
        is_cover = stream.disposition & Disposition.attached_pic
        if not is_cover and stream.codec_context and stream.codec_context.name not in _TEXT_CODECS:
            return stream
    raise UserError(f"{container.name}: This file holds no video that can be decoded. Replace it.")


def packet_index(path: Path) -> PacketIndex:
    """Returns a video's index, which is read once for all of its clips and all threads."""
    status = path.stat()
    lock, read = _reader(path.absolute(), status.st_mtime_ns, status.st_size)
    with lock:
        return read()


@functools.lru_cache(maxsize=64)
def _reader(
    path: Path, *_version: int
) -> tuple[threading.Lock, "functools._lru_cache_wrapper[PacketIndex]"]:
    return threading.Lock(), functools.cache(lambda: _read(path))


def _packets(container: InputContainer) -> Iterator[av.Packet]:
    stream = video_stream(container)
    # Xvid writes one byte in place of a frame that it delays or drops.
    empty = 1 if stream.codec_context.name == "mpeg4" else 0
    return (packet for packet in container.demux(stream) if packet.size > empty)


def _read(path: Path) -> PacketIndex:
    with open_video(path) as container:
        stream = video_stream(container)
        tick, rate = float(stream.time_base or 0), float(stream.guessed_rate or 25)
        codec, kind = stream.codec_context.name, container.format.name.split(",")[0]
        reorders = stream.codec_context.has_b_frames
        rows = (
            (_stamp(packet.pts), _stamp(packet.dts), packet.is_keyframe, packet.is_discard)
            for packet in _packets(container)
        )
        packets = np.fromiter(rows, _PACKET)
    pts, stored = packets["pts"], np.arange(len(packets))
    moved = np.abs(np.argsort(pts, kind="stable") - stored).max(initial=0)
    # The clock starts again where recordings were joined. A browser's may repeat a stamp.
    timed = _NO_STAMP not in pts and moved <= _FARTHEST
    stamped = bool(timed and len(np.unique(pts)) == len(pts))
    order = pts if stamped else stored
    starts_whole = bool(packets["key"][:1].all())
    if not starts_whole or (kind != "avi" and (order < order[:1])[~packets["hidden"]].any()):
        packets["hidden"] |= order < order[_first_decoded(path)]
    shown = np.flatnonzero(~packets["hidden"])
    packet_of = shown[np.argsort(order[shown])]
    stamps = order[packet_of]
    ticks, tick = (np.sort(pts[shown]), tick) if timed else (stamps, 1 / rate)
    seconds = (ticks - ticks[:1]) * tick
    keys = np.flatnonzero(packets["key"] & ~packets["hidden"])
    key_frames = np.searchsorted(stamps, order[keys])
    later = key_frames > 0
    entries = np.append(0, keys[later]), np.append(0, key_frames[later])
    exact = stamped and starts_whole and codec in _EXACT_CODECS and kind in _EXACT_CONTAINERS
    # A raw stream that was copied into a container is stamped as it is stored.
    exact = exact and bool(moved or not reorders)
    return PacketIndex(packets, packet_of, seconds, *entries, stamped, exact)


def _first_decoded(path: Path) -> int:
    """Returns the first frame's packet. After a cut, earlier ones need what was cut off."""
    with open_video(path) as container:
        codec = video_stream(container).codec_context
        for number, packet in enumerate(_packets(container)):
            packet.pts = number
            with contextlib.suppress(av.InvalidDataError):
                for frame in codec.decode(packet):
                    return frame.pts or 0
    return 0


def _stamp(value: int | None) -> int:
    return _NO_STAMP if value is None else value
