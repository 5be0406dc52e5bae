"""The keys of `prepare video_views`."""

from dataclasses import dataclass

from jaxsocial.config.fields import setting
from jaxsocial.sources.common.label_words import WordOptions
from jaxsocial.sources.videos import VideoOptions


@dataclass(frozen=True)
class ViewConfig:
    """The settings that decide a clip's views. A run keeps them, to read new videos alike."""

    backbone: str = "timm/resnet50.a1_in1k"  # a hub name, or local safetensors
    size: int = setting(224, low=32, high=1024)  # frames are stretched to this square
    frames: int = setting(15, low=1, high=256)  # key frames
    # Points are followed through stretches of successive frames.
    stretches: int = setting(3, low=1, high=32)
    trajectory_frames: int = setting(15, low=2, high=64)
    # Frames are counted at this rate. None, as in older runs: at each video's own.
    sample_rate: float | None = setting(25.0, low=0.001, high=10_000)
    fps: float | None = setting(None, low=0.001, high=10_000)  # of folders of frames


@dataclass(frozen=True)
class VideoViewOptions(ViewConfig, WordOptions, VideoOptions):
    """All keys of `prepare video_views`."""

    test_file: str | None = None  # a second annotation file
