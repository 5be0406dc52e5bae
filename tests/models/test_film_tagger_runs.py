"""The film tagger through the commands."""

import json

import numpy as np
import pytest

import jaxsocial
from jaxsocial.config.files import load_config, presets
from jaxsocial.models.film_tagger import network
from tests.models import tiny_film_tagger as tiny


@pytest.mark.parametrize("preset", [name for name in presets() if name.startswith("film_tagger/")])
def test_presets_load(preset):
    assert load_config(preset).model.name == "film_tagger"


def test_the_corrector_learns_what_the_rule_cannot_know(tmp_path, monkeypatch):
    """Each actor leads one title and is second in another, and only leads are ever seen.

    No title that is tested has a training sample.
    """
    monkeypatch.setattr(network, "MAX_DENSE", 0)
    titles = 60
    rows = [{"title": f"T{n}", "cast": [f"A{n}", f"A{(n + 1) % titles}"]} for n in range(titles)]
    seen = [
        {"title": f"T{n}", "actors": [f"A{n}"], "split": "train" if n % 2 else "test"}
        for n in np.random.default_rng(0).permutation(titles).tolist()
    ]
    for name, table in (("catalogue", rows), ("samples", seen)):
        (tmp_path / f"{name}.json").write_text(json.dumps(table))
    data, run = tmp_path / "data", tmp_path / "run"
    jaxsocial.prepare(
        "films", tmp_path / "samples.json", catalogue=tmp_path / "catalogue.json", out=data
    )
    settings = {"train.steps": 60, "train.batch_size": 16, "train.learning_rate": 0.02}
    sizes = {"model": tiny.CONFIG[1]["model"] | {"corrector_layers": 0}, "data.validation": 0}
    metrics = jaxsocial.train("film_tagger/corrector", settings, sizes, data=data, out=run)[
        "metrics"
    ]
    assert metrics["accuracy"] == 1
    assert max(metrics["title/rule_accuracy"], metrics["title/evidence_accuracy"]) < 0.6
