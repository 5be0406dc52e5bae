"""Labels of people and pairs, ranked scores, and metrics that are errors or no fractions."""

import csv
import json

import numpy as np
import pytest
from sklearn import metrics

import jaxsocial
from jaxsocial.data.records import LabelGroup
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.sweeps.folder import Repeat, Row, Sweep


def read(path, name):
    return (path / "report" / name).read_text(encoding="utf-8-sig")


def test_ranked_scores_of_many_classes(made_up_run, tmp_path):
    rng = np.random.default_rng(0)
    names = tuple(f"pair {n}" for n in range(3000))
    run = made_up_run(tmp_path, {"g": LabelGroup(names, False, "pair")}, 0, "1", 0)
    truth = rng.integers(150, size=400)
    best = np.where(rng.random(400) < 0.5, truth, rng.integers(200, size=400))
    best[:7], truth[:7], best[7] = 2999, 5, -1
    run.keep_scores([(Ranked(np.stack([best, truth], 1), np.ones((400, 2))), truth)])
    jaxsocial.report(tmp_path)

    rows = list(csv.DictReader(read(tmp_path, "classes.csv").splitlines()))
    seen = np.union1d(best[best >= 0], truth)
    assert [row["class"] for row in rows] == [names[n] for n in seen]
    want = metrics.f1_score(truth, best, labels=seen, average=None)
    assert [float(row["f1"]) for row in rows] == pytest.approx(want)
    page = " ".join(read(tmp_path, "index.html").split())
    assert "100 commonest" in page and "<th>Pairs</th>" in page
    assert '<tbody> <tr> <td class="name">pair 5</td><td class="name">pair 2999</td> <td>7<' in page


def test_an_error_that_is_no_fraction_leads_and_chooses(made_up_run, tmp_path):
    rows = [Row({"variant": name}, {}, []) for name in "ab"]
    for row, coverage in zip(rows, (6.0, 2.5), strict=True):
        for seed in (0, 1):
            row.repeats.append(Repeat(f"runs/{coverage}-{seed}", seed, "1"))
            groups = {"g": LabelGroup(("x", "y"), True)}
            run = made_up_run(tmp_path / row.repeats[-1].run, groups, seed, "1", 0)
            scores = {"map": 0.5, "coverage": coverage + seed / 100}
            result = {**run.result, "metrics": scores, "validation": scores}
            (run.path / "result.json").write_text(json.dumps(result))
    Sweep(tmp_path, rows, "a", "coverage").write()
    assert jaxsocial.report(tmp_path)["best"]["name"] == "b"
    cells = [line.split("|")[1:-1] for line in read(tmp_path, "results.md").splitlines()]
    header, _, _, best = ([cell.strip() for cell in row] for row in cells[2:6])
    assert dict(zip(header[2:], best[2:], strict=True)) == {
        "Coverage ↓": "2.505 ± 0.007",
        "95% interval": "[2.441, 2.569]",
        "Difference": "-3.500 [-3.500, -3.500]",
        "mAP": "50.0 ± 0.0",
    }
    assert r"Coverage $\downarrow$" in read(tmp_path, "results.tex")
