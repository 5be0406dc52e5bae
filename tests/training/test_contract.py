"""Stages, turns, samplers, fitted arrays and examples' state, against a NumPy loop."""

import jax
import numpy as np
import pytest
from jaxsocial.training.placement import training_program
from scipy.special import softmax

import jaxsocial
from jaxsocial.config.files import load_config
from jaxsocial.data.loading.sampler import training_plans
from jaxsocial.errors import UserError
from jaxsocial.models import MODELS
from jaxsocial.runtime import devices
from jaxsocial.training.commands import task_for
from jaxsocial.training.constants import constants_of, cumulative_weights, fit_buffers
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
    params, own = jax.tree.map(np.float64, params), np.zeros((30, 3))
    centre = np.eye(7) - coupled / 7

    def errors(rows, state):
        inputs = centre @ (x[rows] + state)
        logits = sum(inputs @ layer["kernel"] + layer["bias"] for layer in params.values())
        return inputs, softmax(logits + np.log1p(hot[ROWS].sum(0)), axis=1) - hot[rows]

    for step, rows in enumerate(plans):
        state = own[rows]
        if step < 3:
            kernel = params["first"]["kernel"] + params["second"]["kernel"]
            change = -0.5 * centre @ errors(rows, state)[1] @ kernel.T
            np.add.at(own, rows, change)
            state = state + change
        inputs, error = errors(rows, state)
        layer = params["first" if step < 3 else "second"]
        layer["kernel"] -= 0.3 * inputs.T @ error / 7
        layer["bias"] -= 0.3 * error.mean(0)
    return params, own


@pytest.mark.parametrize(
    ("count", "changes"),
    [(4, {"model.coupled": True}), (2, {"train.accumulate": 2, "data.placement": "stream"})],
)
def test_two_stages_with_turns_follow_numpy(dataset, config_file, count, changes):
    config = load_config(config_file, SETTINGS | changes)
    task = task_for(config, dataset)
    program = training_program(task, dataset, 1, devices.make_mesh(1, jax.devices()[:count]))
    constants = program.stack(
        [constants_of(config, 25, {}, fit_buffers(config, task.spec, dataset, ROWS))]
    )
    state = program.start(constants)
    [first] = program.unstack(state.params)
    for step, begin, steps in zip(program.steps, (0, 3), (5, 8), strict=True):  # past their ends
        for inputs in program.training_inputs([ROWS], [0], [begin], steps):
            state, _ = step(state, constants, program.resident, inputs)
    weights = [cumulative_weights(task.config, task.spec, dataset, ROWS)]
    [plan] = training_plans([ROWS], [0], np.arange(9)[None], 7, weights)
    [got] = program.unstack(state)
    want = numpy_training(first, dataset, plan.example, config.model.coupled)
    assert_close((got.params, got.examples), want)


def test_a_sampler_balances_classes(dataset, config_file):
    task = task_for(load_config(config_file, SETTINGS), dataset)
    weights = [cumulative_weights(task.config, task.spec, dataset, ROWS)]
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
