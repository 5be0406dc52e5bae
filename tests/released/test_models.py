"""Runs and datasets of all five models, as the release with run format 2 wrote them.

For each model the archive holds a synthetic dataset, a run of 4 steps at a constant rate, what
`evaluate --split all` gave, and the weights that the release reached when it trained on to step 7.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsocial
from jaxsocial.runs.checkpoints import Checkpoints
from jaxsocial.runs.run import Run

pytestmark = pytest.mark.usefixtures("quick_compilation")

MODELS = ("msgrm", "msir", "dual_glance", "film_tagger", "subspace")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("five_models.tar.xz"), folder, filter="data")
    return folder


def assert_contains(now, then, where="result"):
    """Later versions may add keys to a result."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_contains(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for index, (got, want) in enumerate(zip(now, then, strict=True)):
            assert_contains(got, want, f"{where}[{index}]")
    else:
        assert now == pytest.approx(then, abs=1e-5), where


@pytest.mark.parametrize("model", MODELS)
def test_a_released_run_gives_the_same_scores_and_trains_on_to_the_same_weights(released, model):
    run, dataset = released / model / "run", released / model / "dataset"
    then = json.loads((released / model / "scores.json").read_text())
    # For single-label groups it had another definition.
    then["metrics"] = {k: v for k, v in then["metrics"].items() if "balanced_accuracy" not in k}
    now = json.loads(json.dumps(jaxsocial.evaluate(run, data=dataset, split="all")))
    assert_contains(now, then)

    assert jaxsocial.train(run / "config.yaml", "train.steps=7", data=dataset, out=run)["step"] == 7
    leaves = jax.tree.leaves_with_path(Checkpoints(Run(run)).load_weights(7).params)
    weights = {jax.tree_util.keystr(key, simple=True, separator="/"): x for key, x in leaves}
    with np.load(released / model / "weights_at_step_7.npz") as expected:
        assert weights.keys() == set(expected)
        for name, value in weights.items():
            np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-5, err_msg=name)
