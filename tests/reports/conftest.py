"""Sweeps whose runs hold made-up scores, so that nothing has to be trained."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxsocial.config.files import load_config
from jaxsocial.data.records import SPLITS, LabelGroup, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.models import find_model
from jaxsocial.runs.run import Run
from jaxsocial.sweeps.folder import Repeat, Row, Sweep
from jaxsocial.training.evaluation import labelled_scores, metrics_of

CLIPS = 12
GROUPS = {
    "关系/kind": LabelGroup(("朋友", "=1+1", "<script>alert(1)</script>", "$a_$ & b"), False),
    "<b>mood</b>": LabelGroup(("@warm", "cold|dry", "never"), True),
}
VARIANTS = ("=full", "<img src=x onerror=alert(1)> 无图", "[a]|b_ $\\frac$ 5% #1\n{~^}")


def write_run(path, groups, seed, fold, skill):
    config = load_config("msgrm/demo", {"seed": seed, "data.fold": fold})
    index, rows = SimpleNamespace(seconds=np.zeros(1), frames=np.ones(1)), np.arange(0)
    dataset = SimpleNamespace(path=Path("gone"), fingerprint="0", index=index, digests=rows)
    spec = BatchSpec(4, 1, 0, Schema(groups, 0, 0, "float32"))
    run = Run.begin(path, config, dataset, spec, False, splits=dict.fromkeys(SPLITS, rows))
    clips, noise = np.random.default_rng(int(fold)), np.random.default_rng([seed, int(fold), skill])
    inferred = {"scores": {}, "labels": {}, "labelled": {}, "terms": {}}
    for name, group in groups.items():
        shape = (CLIPS, len(group.names))
        truth = np.eye(shape[1], dtype=bool)[clips.integers(shape[1], size=CLIPS)]
        if group.multi:
            truth = (clips.random(shape) < 0.5) & (np.array(group.names) != "never")
        scores = 1 / (1 + np.exp(noise.normal(size=shape) - skill * (truth - 0.5)))
        inferred["scores"][name], inferred["labels"][name] = scores.astype(np.float32), truth
        inferred["labelled"][name] = np.arange(CLIPS) > 0
    run.keep_scores([labelled_scores(inferred, name) for name in groups])
    metrics, validation = metrics_of(inferred, groups, find_model("msgrm")), {"map": skill / 10}
    lines = [{"step": step, "split": "train", "loss": 1 / (step + skill)} for step in (1, 2, 3)]
    lines.append({"step": 3, "split": "validation", **validation})
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = {"diverged": False, "split": "test", "left_out": 0}
    run.finish(result | {"metrics": metrics, "validation": validation})
    return run


@pytest.fixture(scope="session")
def made_up_run():
    return write_run


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """Three variants by two rates, over two seeds and three folds, with awkward names."""
    path, rows = tmp_path_factory.mktemp("reports") / "<i>扫描", []
    for n, (variant, rate) in enumerate(itertools.product(VARIANTS, (0.1, 0.01))):
        rows.append(Row({"variant": variant, "train.learning_rate": rate}, {"model.tau": 1}, []))
        for seed, fold in itertools.product((0, 1), "123"):
            rows[-1].repeats.append(Repeat(f"runs/{n}-{seed}-{fold}", seed, fold))
            run = write_run(path / rows[-1].repeats[-1].run, GROUPS, seed, fold, (n + 4) % 6)
    run.finish({**run.result, "diverged": True, "metrics": {}, "validation": {}})
    Sweep(path, rows, VARIANTS[0], "map").write()
    return SimpleNamespace(path=path, groups=GROUPS, variants=VARIANTS)


@pytest.fixture(scope="session")
def report(hostile):
    import jaxsocial

    return jaxsocial.report(hostile.path)
