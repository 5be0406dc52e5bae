"""Mean, spread and confidence interval of runs that repeat a setting over seeds and folds."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    std: float  # of single runs, with n - 1; 0 for one run
    interval: tuple[float, float] | None  # Student's t; None for one run


def estimate(runs: Iterable[tuple[str | None, float]]) -> Estimate:
    """Of each run's fold and value.

    Seeds on one fold share their test clips, so they are not independent samples: with several
    folds, the samples are the folds' means. With one, they are the seeds.
    """
    by_fold = defaultdict(list)
    for fold, value in runs:
        by_fold[fold].append(value)
    values = [value for own in by_fold.values() for value in own]
    samples = [fmean(own) for own in by_fold.values()] if len(by_fold) > 1 else values
    mean, count = fmean(samples), len(samples)
    if count == 1:
        return Estimate(mean, 0.0, None)
    half = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * stdev(samples) / math.sqrt(count)
    return Estimate(mean, stdev(values), (mean - half, mean + half))
