import numpy as np
import pytest
from scipy import stats

from jaxsocial.reports.statistics import estimate


def of(table, **bounds):
    """`table` is seeds by folds."""
    return estimate({(s, str(f)): float(v) for (s, f), v in np.ndenumerate(table)}, **bounds)


@pytest.mark.parametrize("shape", [(5, 1), (1, 7), (2, 1)])
def test_seeds_alone_or_folds_alone_give_students_interval(shape):
    values = np.random.default_rng(0).random(shape)
    mean, std, interval = of(values)
    assert (mean, std) == pytest.approx((values.mean(), values.std(ddof=1)))
    assert interval == pytest.approx(stats.ttest_1samp(values.ravel(), 0).confidence_interval())


def test_repeating_a_fold_or_a_seed_does_not_narrow_the_interval():
    values = np.random.default_rng(1).random(6)
    expected = pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert of(np.tile(values, (4, 1))).interval == expected
    assert of(np.tile(values, (4, 1)).T).interval == expected


def test_both_effects_follow_the_analysis_of_variance():
    rng = np.random.default_rng(2)
    table = rng.normal(size=(4, 6)) + 3 * rng.normal(size=(4, 1)) + 2 * rng.normal(size=6)
    design = np.hstack([np.repeat(np.eye(4), 6, axis=0), np.tile(np.eye(6), (4, 1))])
    residuals = table.ravel() - design @ np.linalg.lstsq(design, table.ravel())[0]
    folds = stats.sem(table.mean(0)) ** 2
    seeds = stats.sem(table.mean(1)) ** 2 - (residuals**2).sum() / 15 / 24
    half = np.hypot(
        stats.t.ppf(0.975, 5, scale=folds**0.5), stats.t.ppf(0.975, 3, scale=seeds**0.5)
    )
    assert of(table).interval == pytest.approx((table.mean() - half, table.mean() + half))


@pytest.mark.parametrize(("fold", "seed"), [(0, 0), (1, 0), (0, 0.5), (0, 3), (1, 1)])
def test_the_interval_covers_the_truth(fold, seed):
    rng = np.random.default_rng(3)
    tables = rng.normal(size=(1000, 3, 10))
    tables += fold * rng.normal(size=(1000, 1, 10)) + seed * rng.normal(size=(1000, 3, 1))
    covered = [low < 0 < high for low, high in (of(table).interval for table in tables)]
    assert 0.91 <= np.mean(covered) <= 0.99


def test_a_fold_that_lost_a_seed_weighs_as_much_as_the_others():
    assert estimate({(0, "a"): 1.0, (1, "a"): 1.0, (0, "b"): 0.0}).mean == 0.5


def test_edge_cases():
    assert of([[0.3]]) == (0.3, 0.0, None)
    assert of(np.ones((2, 3))) == (1.0, 0.0, (1.0, 1.0))
    assert of([[0.1, 0.9]], low=0, high=1).interval == (0, 1)
