"""Mean, spread and confidence interval of runs that repeat a setting over seeds and folds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from scipy.special import stdtrit

CONFIDENCE = 0.95
Values = Mapping[tuple[int, str | None], float]  # by seed and fold
_SEED, _FOLD = 0, 1


class Estimate(NamedTuple):
    """A metric's mean over runs, with its spread and confidence interval."""

    mean: float
    std: float  # of single runs, with n - 1; 0 for one run
    interval: tuple[float, float] | None  # None for one run


def estimate(values: Values, low: float = -math.inf, high: float = math.inf) -> Estimate:
    """Returns the mean with a Student's t interval, cut to the range from `low` to `high`.

    Runs are not independent samples: those of a fold share their test clips, and those of a seed
    their first weights. So the variance of the mean is that of the folds' means, plus what seeds
    add, each weighed by its own t quantile. On one fold, the seeds are the samples.
    """
    folds = _means(values, _FOLD)
    samples = list((folds if len(folds) > 1 else values).values())
    mean = fmean(samples)
    if len(samples) == 1:
        return Estimate(mean, 0.0, None)
    parts = [(_variance(samples) / len(samples), len(samples) - 1), _seed_part(values, folds)]
    # Pooling the degrees of freedom, as Welch does, covers too seldom with three seeds.
    half = math.sqrt(sum(part * stdtrit(free, (1 + CONFIDENCE) / 2) ** 2 for part, free in parts))
    interval = max(mean - half, low), min(mean + half, high)
    return Estimate(mean, math.sqrt(_variance(values.values())), interval)


def _seed_part(values: Values, folds: dict[Any, float]) -> tuple[float, int]:
    """Returns what seeds add to the mean's variance, and its degrees of freedom.

    That is how much more they differ over all folds than chance explains, as in a two-way analysis
    of variance.
    """
    centred = {run: value - folds[run[_FOLD]] for run, value in values.items()}
    seeds = _means(centred, _SEED)
    freedom = len(values) - len(folds) - len(seeds) + 1
    if freedom < 1:
        return 0.0, 1
    chance = sum((value - seeds[run[_SEED]]) ** 2 for run, value in centred.items()) / freedom
    return max(_variance(seeds.values()) / len(seeds) - chance / len(values), 0), len(seeds) - 1


def _means(values: Values, by: int) -> dict[Any, float]:
    groups = defaultdict(list)
    for run, value in values.items():
        groups[run[by]].append(value)
    return {key: fmean(members) for key, members in groups.items()}


def _variance(values: Iterable[float]) -> float:
    """Returns the sample variance. `statistics.variance` is too slow for thousands of rows."""
    values = list(values)
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)
