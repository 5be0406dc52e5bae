import json

import numpy as np
import pytest
from scipy import stats

from jaxsocial import UserError
from jaxsocial.reports.formats import terminal
from jaxsocial.reports.results import summarize
from jaxsocial.reports.tables import overview
from jaxsocial.sweeps.folder import Repeat, Row, Sweep, read_sweep

NAN = float("nan")


@pytest.fixture
def results(tmp_path):
    def results(tests, validations=None, baseline=None, best_by="map"):
        """Each variant's score on each fold. NaN: diverged; None: unfinished."""
        rows = []
        for name, scores in tests.items():
            repeats = [Repeat(f"{name}{fold}", 0, str(fold)) for fold in range(len(scores))]
            rows.append(Row({"variant": name}, {}, repeats))
            for fold, score in enumerate(scores):
                validation = {best_by: validations[name][fold]} if validations else {}
                result = {"split": "test", "metrics": {"accuracy": score}, "validation": validation}
                (tmp_path / f"{name}{fold}").mkdir(exist_ok=True)
                if score is not None:
                    text = json.dumps({**result, "diverged": score is NAN})
                    (tmp_path / f"{name}{fold}" / "result.json").write_text(text)
        Sweep(tmp_path, rows, baseline, best_by).write()
        return summarize(read_sweep(tmp_path))

    return results


def text(results):
    return "\n".join(terminal(overview(results)))


def test_differences_are_paired(results):
    a, b = [0.2, 0.5, 0.8, 0.6], [0.22, 0.51, 0.83, 0.62]
    made = results({"a": a, "b": b}, baseline="a")
    first, second = made["rows"]
    assert first["difference"] is None
    expected = stats.ttest_rel(b, a).confidence_interval()
    assert second["difference"]["interval"]["accuracy"] == pytest.approx(expected)
    assert "+2.0 [+0.7, +3.3]" in text(made)
    assert f"52.5 ± {100 * np.std(a, ddof=1):.1f}" in text(made)


def test_lost_runs_are_counted_flagged_unpaired_and_never_best(results):
    tests = {"a": [0.1, 0.2, 0.3, 0.4], "b": [0.9, NAN, 0.7, None]}
    made = results(tests, {"a": [0.1] * 4, "b": [0.9] * 4}, baseline="a")
    row = made["rows"][1]
    assert (row["runs"], row["diverged"], row["unfinished"]) == (4, 1, 1)
    assert (row["difference"]["pairs"], row["difference"]["mean"]) == (
        2,
        {"accuracy": pytest.approx(0.6)},
    )
    assert made["best"]["name"] == "a"
    assert "2 of 4 †" in text(made) and "1 diverged and 1 unfinished" in text(made)


@pytest.mark.parametrize(("best_by", "best", "nested"), [("map", "b", 0.5), ("loss", "a", 0.55)])
def test_the_best_is_chosen_on_validation_data(results, best_by, best, nested):
    tests, validations = {"a": [0.9, 0.8], "b": [0.2, 0.2]}, {"a": [0.1, 0.6], "b": [0.9, 0.5]}
    made = results(tests, validations, best_by=best_by)["best"]
    assert made["name"] == best
    assert made["nested"]["mean"]["accuracy"] == pytest.approx(nested)


def test_without_validation_data_nothing_is_best(results):
    made = results({"a": [0.9], "b": [0.2]})
    assert made["best"] is None
    assert "No best row is chosen" in text(made) and "±" not in text(made)


@pytest.mark.parametrize("file", ["a0/result.json", "jaxsocial_sweep.json"])
def test_a_damaged_file_is_named(results, tmp_path, file):
    results({"a": [0.9]})
    (tmp_path / file).write_text("{")
    with pytest.raises(UserError, match=f"{file} is damaged"):
        summarize(read_sweep(tmp_path))
