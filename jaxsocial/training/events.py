"""Scalars in TensorBoard's file format.

Its usual writers take seconds to import, as they load PyTorch and cloud clients, and start a
thread for each run. A file is a row of checksummed `Event` messages.
"""

import struct
import time
from collections.abc import Mapping

import google_crc32c

FILE_NAME = "events.out.tfevents.0.jaxsocial"


def first_record() -> bytes:
    return _record(_field(3, b"brain.Event:2"))


def scalar_record(step: int, scalars: Mapping[str, float]) -> bytes:
    values = [
        _field(1, _field(1, tag.encode()) + b"\x15" + struct.pack("<f", value))
        for tag, value in scalars.items()
    ]
    return _record(b"\x10" + _varint(step) + _field(5, b"".join(values)))


def _record(fields: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + fields
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFF_FFFF)


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
