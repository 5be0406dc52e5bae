"""What a video's packets say about its frames, read without decoding any."""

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
_NO_STAMP = np.iinfo(np.int64).min
_PACKET = np.dtype([("pts", "i8"), ("dts", "i8"), ("key", "?"), ("hidden", "?")])


@dataclass(frozen=True)
class Timeline:
    """Packets are numbered as stored, frames as shown. Only decoding proves a count."""

    packets: np.ndarray  # of _PACKET
    packet_of: Int64[np.ndarray, " frames"]
    seconds: Float64[np.ndarray, " frames"]  # from the first frame
    entry_packets: Int64[np.ndarray, " entries"]  # where decoding can start; the first is 0
    entry_frames: Int64[np.ndarray, " entries"]  # the first frame that it then gives
    stamped: bool  # every packet has a timestamp of its own

    def entry_before(self, frame: int) -> tuple[int, int]:
        """The latest packet from which `frame` can be decoded, and that packet's frame."""
        entry = np.searchsorted(self.entry_frames, frame, side="right") - 1
        return int(self.entry_packets[entry]), int(self.entry_frames[entry])

    def packets_from(self, container: InputContainer, first: int) -> Iterator[av.Packet]:
        """The packets of a newly opened video, from number `first` on."""
        stream = video_stream(container)
        if first == 0 or not self.stamped:
            return itertools.islice(_packets(container), first, None)
        pts, dts = int(self.packets["pts"][first]), int(self.packets["dts"][first])
        # Containers seek by either stamp, so aim at the earlier and read on to the packet.
        container.seek(pts if dts == _NO_STAMP else min(pts, dts), stream=stream)
        return itertools.dropwhile(lambda packet: packet.pts != pts, _packets(container))


def open_video(path: Path) -> InputContainer:
    # An absolute path is never taken for a URL, and the whitelist keeps playlists local.
    options = {"protocol_whitelist": "file"}
    return av.open(str(path.absolute()), container_options=options, **_ANY_TAGS)


def video_stream(container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic and stream.codec_context:
            return stream
    raise UserError(f"{container.name}: This file holds no video that can be decoded. Replace it.")


def timeline(path: Path) -> Timeline:
    """Read once for all clips of a film, also when threads ask at the same time."""
    status = path.stat()
    lock, read = _reader(path.absolute(), status.st_mtime_ns, status.st_size)
    with lock:
        return read()


@functools.lru_cache(maxsize=64)
def _reader(
    path: Path, *_version: int
) -> tuple[threading.Lock, "functools._lru_cache_wrapper[Timeline]"]:
    return threading.Lock(), functools.cache(lambda: _read(path))


def _packets(container: InputContainer) -> Iterator[av.Packet]:
    stream = video_stream(container)
    # Xvid writes one byte in place of a frame that it delays or drops.
    empty = 1 if stream.codec_context.name == "mpeg4" else 0
    return (packet for packet in container.demux(stream) if packet.size > empty)


def _read(path: Path) -> Timeline:
    with open_video(path) as container:
        stream = video_stream(container)
        tick, rate = float(stream.time_base or 0), float(stream.guessed_rate or 25)
        rows = (
            (_stamp(packet.pts), _stamp(packet.dts), packet.is_keyframe, packet.is_discard)
            for packet in _packets(container)
        )
        packets = np.fromiter(rows, _PACKET)
    pts = packets["pts"]
    stamped = bool(_NO_STAMP not in pts and len(np.unique(pts)) == len(pts))
    order = pts if stamped else np.arange(len(pts))
    shown = np.flatnonzero(~packets["hidden"])
    packet_of = shown[np.argsort(order[shown])]
    stamps = order[packet_of]
    seconds = (stamps - stamps[:1]) * (tick if stamped else 1 / rate)
    keys = np.flatnonzero(packets["key"] & ~packets["hidden"])
    key_frames = np.searchsorted(stamps, order[keys])
    later = key_frames > 0
    entries = np.append(0, keys[later]), np.append(0, key_frames[later])
    return Timeline(packets, packet_of, seconds, *entries, stamped)


def _stamp(value: int | None) -> int:
    return _NO_STAMP if value is None else value
