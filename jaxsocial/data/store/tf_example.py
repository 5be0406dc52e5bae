"""Writes and reads `tf.train.Example` messages whose features are all single byte strings.

The protobuf library copies each value twice as it parses, and a record is megabytes of features.
Here a value is a view into the record. On the wire, everything is a length-prefixed field:

    Example.features { feature { key, value { bytes_list { value } } } ... }
"""

from collections.abc import Mapping
from functools import lru_cache

_FIRST, _SECOND = b"\x0a", b"\x12"  # the tags of length-prefixed fields 1 and 2
# Lengths are written at full width, which protobuf allows, so that offsets are known beforehand.
_HEADER = 6
_ALIGNMENT = 4  # the widest stored type; NumPy is slow on unaligned views
_FILLER = "_"  # the key of the features that only align the next one; tfds skips them


def encode(features: Mapping[str, bytes | memoryview]) -> bytes:
    """Returns a serialised Example with these features, whose values are flat bytes."""
    pieces: list[bytes | memoryview] = []
    size = 0
    for key, value in features.items():
        prefix = _prefix(key, len(value))
        start = _HEADER + size + len(prefix)
        if start % _ALIGNMENT:
            gap = -(start + len(_prefix(_FILLER, 0))) % _ALIGNMENT
            prefix = _prefix(_FILLER, gap) + bytes(gap) + prefix
        pieces += [prefix, value]
        size += len(prefix) + len(value)
    return b"".join([_header(_FIRST, size), *pieces])


def decode(record: bytes) -> dict[str, memoryview]:
    """Returns the features of a record that `encode` wrote, as views into it."""
    view, features, offset = memoryview(record), {}, _HEADER
    while offset < len(record):
        key_start = offset + _HEADER + 2
        key_end = key_start + record[key_start - 1]
        # The entry's length is a varint of five bytes, unrolled here for speed.
        a, b, c, d, e = record[offset + 1 : offset + _HEADER]
        offset += _HEADER + (a & 127 | (b & 127) << 7 | (c & 127) << 14 | (d & 127) << 21 | e << 28)
        features[record[key_start:key_end].decode()] = view[key_end + 3 * _HEADER : offset]
    features.pop(_FILLER, None)
    return features


def _header(tag: bytes, size: int) -> bytes:
    return tag + bytes([*(size >> shift & 127 | 128 for shift in (0, 7, 14, 21)), size >> 28])


@lru_cache(maxsize=1024)
def _prefix(key: str, size: int) -> bytes:
    """Returns all bytes of a feature that precede its value of `size` bytes."""
    named = _FIRST + bytes([len(key)]) + key.encode()
    value = _header(_SECOND, size + 2 * _HEADER) + _header(_FIRST, size + _HEADER)
    inside = named + value + _header(_FIRST, size)
    return _header(_FIRST, len(inside) + size) + inside
