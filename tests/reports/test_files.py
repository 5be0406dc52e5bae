import csv
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt
from sklearn import metrics

import jaxsocial
from jaxsocial import UserError
from jaxsocial.reports.classes import classes_of
from jaxsocial.reports.formats import to_latex
from jaxsocial.reports.tables import ResultTable

pytestmark = [pytest.mark.usefixtures("report"), pytest.mark.filterwarnings("error::UserWarning")]


def records(hostile, name):
    with (hostile.path / "report" / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def kept(hostile, members, key):
    return [np.load(hostile.path / member["run"] / "scores.npz")[key] for member in members]


def test_csv_holds_exact_numbers_and_no_formula(hostile, report):
    rows, runs = records(hostile, "results.csv"), records(hostile, "runs.csv")
    assert [row["variant"] for row in rows[::2]] == ["'=full", *hostile.variants[1:]]
    assert [row["best"] for row in rows] == ["false", "true", *["false"] * 4]
    assert float(rows[0]["map_mean"]) == pytest.approx(np.mean([float(r["map"]) for r in runs[:6]]))
    assert float(rows[2]["map_difference_mean"]) == report["rows"][2]["difference"]["mean"]["map"]
    assert float(rows[2]["map_difference_mean"]) < 0  # a negative number is no formula
    assert (runs[-1]["state"], runs[-1]["map"], rows[-1]["diverged"]) == ("diverged", "", "1")
    assert {"朋友", "'=1+1", "'@warm"} < {row["class"] for row in records(hostile, "classes.csv")}


def test_markdown_renders_names_as_text(hostile):
    text = (hostile.path / "report" / "results.md").read_text(encoding="utf-8")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text"}
    names = {variant.replace("\n", " ") for variant in hostile.variants}
    assert names | {"Test results for <b>mood</b>, in %"} < {child.content for child in inline}
    assert sum(token.type == "table_open" for token in tokens) == 3 + len(hostile.groups)
    assert not re.search(r"(?<!\\)\$", text)


def test_latex_escapes_names_and_sets_numbers():
    table = ResultTable("5%", ["a_b", "x"], [[r"[1] $\in$ & #~^ <{}>--", "-1.0 ± 2.0 †"]], 1)
    assert (
        r"{[}1] \$\textbackslash{}in\$ \& \#\textasciitilde{}\textasciicircum{} "
        r"\textless{}\{\}\textgreater{}{-}{-} & $-$1.0 $\pm$ 2.0 \dag{} \\"
    ) in to_latex([table])
    assert r"\caption{5\%.}" in to_latex([table])


@pytest.mark.parametrize("group", [0, 1])
def test_class_scores_equal_scikit_learns(hostile, report, group):
    row = report["rows"][3]
    scores, truth = (kept(hostile, row["members"], f"{key}{group}") for key in ("scores", "truth"))
    ours = classes_of(hostile.path, row)[group]
    all_scores, all_truth = np.concatenate(scores), np.concatenate(truth)
    pair = (all_truth, all_scores >= 0.5) if group else (all_truth.argmax(1), all_scores.argmax(1))
    expected = metrics.precision_recall_fscore_support(*pair, zero_division=np.nan)
    for key, values in zip(("precision", "recall", "f1"), expected, strict=False):
        np.testing.assert_allclose(np.array([entry[key] for entry in ours.scores], float), values)
    assert [entry["clips"] for entry in ours.scores] == list(expected[3] / 2)  # two seeds
    ranked = [(t[:, 0], s[:, 0]) for t, s in zip(truth, scores, strict=True) if t[:, 0].any()]
    precision = np.mean([metrics.average_precision_score(*entry) for entry in ranked])
    assert ours.scores[0]["average_precision"] == pytest.approx(precision)
    if not group:
        np.testing.assert_allclose(ours.confusion, metrics.confusion_matrix(*pair) / 2)


def test_the_command_reports_a_run_without_its_dataset_or_a_device(hostile):
    run = hostile.path / "runs" / "0-0-1"
    done = subprocess.run(
        [sys.executable, "-m", "jaxsocial", "report", run, "--json"],
        env=os.environ | {"JAX_PLATFORMS": "none"},
        capture_output=True,
        check=True,
    )
    result = json.loads(done.stdout)
    assert result["rows"][0]["mean"] == json.loads((run / "result.json").read_text())["metrics"]
    assert len(result["files"]) == 6 and all(map(os.path.getsize, result["files"]))


def test_mistakes_are_named(hostile, made_up_run, tmp_path):
    with pytest.raises(UserError, match="neither a run nor a sweep"):
        jaxsocial.report(tmp_path)
    with pytest.raises(UserError, match="Did you mean '=full'"):
        jaxsocial.report(hostile.path, baseline="ful")
    made_up_run(tmp_path, hostile.groups, 0, "1", 1)
    (tmp_path / "scores.npz").write_text("cut")
    with pytest.raises(UserError, match=r"scores\.npz is missing or damaged"):
        jaxsocial.report(tmp_path)
