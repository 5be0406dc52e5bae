"""Stages, turns, samplers, fitted arrays and examples' state, against a NumPy loop."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxsocial
from jaxsocial.config.files import load_config
from jaxsocial.data.loading.sampler import training_plans
from jaxsocial.errors import UserError
from jaxsocial.models import MODELS
from jaxsocial.runtime import devices
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.compile import compile_training
from jaxsocial.training.constants import cumulative_weights, fit_buffers, make_run_params
from tests.training import toy
from tests.training.tiny import assert_close

ROWS = np.arange(25)
SETTINGS = {
    "model.name": "toy",
    "data.labels": ["kind"],
    "train": {"batch_size": 7, "steps": 9, "optimizer": "sgd", "momentum": 0, "learning_rate": 0.3},
    "train.learning_rates.examples": 0.5,
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("toy") / "data")


@pytest.fixture
def config_file(monkeypatch, tmp_path):
    monkeypatch.setitem(MODELS, "toy", toy.Toy)
    (tmp_path / "empty.yaml").touch()
    return tmp_path / "empty.yaml"


def numpy_training(params, dataset, plans, coupled):
    x = np.array([dataset[row].vectors["画面"].sum(0) for row in range(30)], float)
    hot = np.eye(3)[[dataset[row].labels["kind"][0] for row in range(30)]]
    params, examples = jax.tree.map(np.float64, params), np.zeros((30, 3))
    centre = np.eye(7) - coupled / 7

    def errors(rows, state):
        inputs = centre @ (x[rows] + state)
        logits = sum(inputs @ layer["kernel"] + layer["bias"] for layer in params.values())
        return inputs, softmax(logits + np.log1p(hot[ROWS].sum(0)), axis=1) - hot[rows]

    for step, rows in enumerate(plans):
        state = examples[rows]
        if step < 3:
            kernel = params["first"]["kernel"] + params["second"]["kernel"]
            change = -0.5 * centre @ errors(rows, state)[1] @ kernel.T
            np.add.at(examples, rows, change)
            state = state + change
        inputs, error = errors(rows, state)
        layer = params["first" if step < 3 else "second"]
        layer["kernel"] -= 0.3 * inputs.T @ error / 7
        layer["bias"] -= 0.3 * error.mean(0)
    return params, examples


@pytest.mark.parametrize(
    ("count", "changes"),
    [(4, {"model.coupled": True}), (2, {"train.accumulate": 2, "data.placement": "stream"})],
)
def test_two_stages_with_turns_follow_numpy(dataset, config_file, count, changes):
    config = load_config(config_file, SETTINGS | changes)
    fns, mesh = make_step_fns(config, dataset), devices.make_mesh(1, jax.devices()[:count])
    compiled = compile_training(fns, dataset, mesh=mesh)
    sharding, buffers = compiled.sharding, fit_buffers(config, fns.spec, dataset, ROWS)
    run_params = sharding.stack([make_run_params(config, 25, {}, buffers)])
    state = compiled.mesh_fns.init(run_params)
    [first] = sharding.unstack(state.params)
    for step, begin, steps in zip(compiled.steps, (0, 3), (5, 8), strict=True):  # past their ends
        for inputs in compiled.feed.training_inputs([ROWS], [0], [begin], steps):
            state, _ = step(state, run_params, compiled.resident, inputs)
    weights = [cumulative_weights(config, fns.spec, dataset, ROWS)]
    [plan] = training_plans([ROWS], [0], np.arange(9)[None], 7, weights)
    [got] = sharding.unstack(state)
    want = numpy_training(first, dataset, plan.example, config.model.coupled)
    assert_close((got.params, got.examples), want)


def test_a_sampler_balances_classes(dataset, config_file):
    fns = make_step_fns(load_config(config_file, SETTINGS), dataset)
    weights = [cumulative_weights(fns.config, fns.spec, dataset, ROWS)]
    [plan] = training_plans([ROWS], [3], np.arange(300)[None], 10, weights)
    drawn = np.bincount(np.minimum(plan.example % 5, 2).ravel())
    np.testing.assert_allclose(drawn, 1000, atol=25)


def test_a_staged_run_on_views_trains_and_evaluates(dataset, config_file, tmp_path):
    result = jaxsocial.train(config_file, SETTINGS, data=dataset.path, out=tmp_path / "run")
    assert result["step"] == 9
    assert jaxsocial.evaluate(tmp_path / "run")["metrics"] == pytest.approx(result["metrics"])


def test_accumulation_is_refused_for_a_loss_that_couples_the_batch(config_file):
    with pytest.raises(UserError, match=r"train\.accumulate would change the result"):
        load_config(config_file, SETTINGS | {"model.coupled": True, "train.accumulate": 2})
