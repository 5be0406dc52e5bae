"""Reports of runs whose metrics are undefined, or that held nothing out."""

import base64
import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import jaxsocial
from jaxsocial.data.records import LabelGroup
from jaxsocial.reports.plots import axis_plots
from jaxsocial.sweeps.folder import Repeat, Row, Sweep
from jaxsocial.text import fonts

GROUPS = {"label": LabelGroup(("a", "b"), False)}


@pytest.fixture
def report_of(made_up_run, tmp_path):
    def report_of(variants):
        """Takes each variant's mAP on each fold, or else a whole result."""
        rows = []
        for name, scores in variants.items():
            repeats = [Repeat(f"runs/{name}{fold}", 0, str(fold)) for fold in range(len(scores))]
            rows.append(Row({"variant": name}, {}, repeats))
            for repeat, score in zip(repeats, scores, strict=True):
                run = made_up_run(tmp_path / repeat.run, GROUPS, 0, repeat.fold, 1)
                metrics = {"accuracy": 0.5, "map": score}
                result = {"split": "test", "metrics": metrics, "validation": metrics}
                if isinstance(score, dict):
                    result = score | {"validation": {}}
                    (run.path / "scores.npz").unlink()
                elif score is None:
                    truth = np.array([[True, False]] * 2)
                    run.keep_scores([(np.array([[0.9, 0.1], [0.8, 0.2]]), truth)])
                    line = {"step": 3, "split": "validation", "map": None}
                    (run.path / "metrics.jsonl").write_text(json.dumps(line) + "\n\0\0\0\n")
                run.finish(result | {"diverged": False})
        Sweep(tmp_path, rows, rows[0].settings["variant"], "map").write()
        made = jaxsocial.report(tmp_path)
        return made, {Path(f).name: Path(f).read_text("utf-8-sig") for f in made["files"]}

    return report_of


def records(text):
    return list(csv.DictReader(text.splitlines()))


def test_an_undefined_metric_is_left_out_and_counted(report_of):
    made, files = report_of({"a": [0.2, 0.4, 0.3], "b": [0.9, None, 0.7], "c": [None] * 3})
    _, some, none = made["rows"]
    assert some["mean"]["map"] == pytest.approx(0.8) == some["validation"]["map"]
    assert some["counts"] == {"accuracy": 3, "map": 2} and some["diverged"] == 0
    assert some["difference"]["mean"]["map"] == pytest.approx(0.55)
    assert [none[key]["map"] for key in ("mean", "std", "interval", "validation")] == [None] * 4
    assert made["best"]["name"] == "a"

    markdown = files["results.md"]
    assert "80.0 ± 14.1 (n=2)" in markdown and "80.0 (n=2)" in markdown
    assert re.search(r"\+55\.0 .*\(n=2\)", markdown) and re.search(r"\| c .*\| +- \|", markdown)
    assert [(r["map_mean"][:3], r["map_count"]) for r in records(files["results.csv"])[1:]] == [
        ("0.8", "2"),
        ("", "0"),
    ]
    classes = records(files["classes.csv"])
    assert [row["average_precision_count"] for row in classes] == list("332200")
    assert [classes[-2]["average_precision"], classes[-1]["recall"]] == ["", ""]
    assert "b (2 of 3 runs)" in files["index.html"] and "None" not in files["index.html"]


@pytest.mark.parametrize(
    "result", [{"split": None, "metrics": {}}, {"split": "train", "metrics": {"accuracy": 0.987}}]
)
def test_runs_that_held_nothing_out_have_no_score(report_of, result):
    made, files = report_of({"a": [result] * 2, "b": [result] * 2})
    assert [row["mean"] for row in made["rows"]] == [{}, {}] and made["best"] is None
    assert made["rows"][0]["members"][0]["split"] is None
    assert "nothing was held out from their training: 4" in files["results.md"]
    assert not any(re.search(r"98\.7|0\.987", text) for text in files.values())


def test_plots_set_names_in_a_font_that_has_them(report_of):
    if not fonts.drawable("无图"):
        pytest.skip("no installed font has Chinese: install Noto Sans CJK")
    made, _ = report_of({"无图": [0.2], "full": [0.4]})
    [plot] = axis_plots(made["rows"], "map")
    svg = base64.b64decode(plot.image.partition(",")[2]).decode()
    assert re.search(f"{fonts.families_for('无')[-1]}[^>]*>无图<", svg)
