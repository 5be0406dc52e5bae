"""Synthetic videos for tests."""

import av
import numpy as np


def moving_pattern(frames, width=64, height=48, seed=0):
    """Blocks of random colour that drift to the left. No two frames are alike."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (height // 8 + 1, (width + 2 * frames) // 8 + 1, 3), np.uint8)
    strip = blocks.repeat(8, 0).repeat(8, 1)
    return [strip[:height, 2 * i : 2 * i + width] for i in range(frames)]


def write_video(path, frames, codec="libx264", pix_fmt="yuv420p", prepare=None, rate=10, **options):
    """Encodes at `rate` frames a second. `prepare` may change the stream first."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options=options)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = pix_fmt
        if prepare:
            prepare(stream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        container.mux(stream.encode())
    return path
