"""The audio view: how a clip's MFCCs, and their changes, are distributed."""

import contextlib
import itertools

import av
import kaldi_native_fbank as kaldi
import numpy as np
from jaxtyping import Float32

from jaxsocial.extract.decode import IMAGE_SUFFIXES, Clip
from jaxsocial.extract.media.video import opened_video

RATE = 16_000
COEFFICIENTS, QUANTILES = 32, 32
WIDTH = 2 * COEFFICIENTS * QUANTILES
SILENCE = 1e-3  # of full scale: -60 dB


def audio_view(clip: Clip) -> Float32[np.ndarray, " width"] | None:
    """Returns quantiles over time of the MFCCs and their changes, or None for a silent clip.

    Neither the clip's length nor the order of its sounds changes quantiles.
    """
    samples = read_samples(clip)
    if np.abs(samples).max(initial=0) < SILENCE or len(frames := mfcc(samples)) < 2:
        return None
    levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
    parts = [np.quantile(x, levels, axis=0).T for x in (frames, np.diff(frames, axis=0))]
    return np.concatenate(parts, dtype=np.float32).ravel()


def mfcc(samples: Float32[np.ndarray, " samples"]) -> Float32[np.ndarray, "frames coefficients"]:
    """Returns Kaldi's MFCCs, of 25 ms every 10 ms."""
    options = kaldi.MfccOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = RATE, 0
    options.mel_opts.num_bins, options.num_ceps = 40, COEFFICIENTS
    stream = kaldi.OnlineMfcc(options)
    for start in range(0, len(samples), 60 * RATE):  # as a list, an hour would take 2 GB
        stream.accept_waveform(RATE, (samples[start : start + 60 * RATE] * 2**15).tolist())
    stream.input_finished()
    return np.array([stream.get_frame(n) for n in range(stream.num_frames_ready)], np.float32)


def read_samples(clip: Clip) -> Float32[np.ndarray, " samples"]:
    """Returns the clip's part of the first sound track, in mono. Without one it is empty."""
    parts = [np.zeros(0, np.float32)]
    if clip.path.is_dir() or clip.path.suffix.lower() in IMAGE_SUFFIXES:
        return parts[0]
    first, stop = round((clip.start or 0) * RATE), (clip.end or np.inf) * RATE
    with opened_video(clip.path) as container:
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        resampler, done = av.AudioResampler("flt", "mono", RATE), 0
        for packet in itertools.chain(container.demux(streams[0]), [None]) if streams else ():
            # A damaged packet is passed over, and so is a stretch in another format.
            with contextlib.suppress(av.InvalidDataError, ValueError):
                for frame in [None] if packet is None else packet.decode():
                    for mono in resampler.resample(frame):
                        end = int(np.clip(stop - done, 0, mono.samples))
                        samples: np.ndarray = mono.to_ndarray()[0, :end]
                        parts.append(np.nan_to_num(samples[max(first - done, 0) :]))
                        done += mono.samples
            if done >= stop:
                break
    return np.concatenate(parts)
