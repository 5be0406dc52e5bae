"""Finds frame rates: that of each clip, and the one that a new dataset is sampled at."""

import statistics
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import ASSUMED_FPS, IMAGE_SUFFIXES
from jaxsocial.extract.media.video import video_rate
from jaxsocial.extract.sampling import is_same_rate
from jaxsocial.runtime.progress import log


def frame_rates(paths: Iterable[Path], fps: float | None) -> dict[Path, float]:
    """Returns the rate of each video and folder of frames. Photos have none.

    It reads every header, so a file that is no video is found before hours of extraction.
    """
    paths = list(dict.fromkeys(paths))
    folders = [path for path in paths if path.is_dir()]
    files = (path for path in paths if path.suffix.lower() not in IMAGE_SUFFIXES)
    rates = {path: rate for path in files if not path.is_dir() and (rate := video_rate(path))}
    return rates | dict.fromkeys(folders, fallback_rate(fps, rates.values(), folders))


def stated_rate(path: Path) -> float | None:
    """Returns the rate of a video, or None for anything else, such as a missing or damaged one."""
    with suppress(UserError, OSError):
        if path.suffix.lower() not in IMAGE_SUFFIXES and path.is_file():
            return video_rate(path)
    return None


def fallback_rate(
    fps: float | None, stated: Iterable[float], unstated: Collection[object]
) -> float:
    """Returns the rate of the `unstated` clips, beside videos whose rates are `stated`.

    Raises:
        UserError: if `fps` applies to no clip, and a video contradicts it.
    """
    if fps is None:
        if unstated:
            log.info(
                f"{next(iter(unstated))} states no frame rate. Assuming {ASSUMED_FPS:g} frames a "
                "second; for another rate, add fps=RATE."
            )
        return ASSUMED_FPS
    others = (rate for rate in stated if not is_same_rate(rate, fps))
    if not unstated and (other := next(others, None)):
        raise UserError(
            f"fps={fps:g} is for folders of frames and for boxes without their video. These videos "
            f"state their own rates, such as {other:.4g}. Leave out fps."
        )
    return fps


def usual_rate(rates: Iterable[float]) -> float | None:
    """Returns the median rate, which is always one of the clips' own, or None without any."""
    rates = list(rates)
    return statistics.median_high(rates) if rates else None
