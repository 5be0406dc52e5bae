"""The whole step with all kernels, on every device that there is."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest

import jaxsocial
from jaxsocial.config.files import load_config
from jaxsocial.data.store import Dataset
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.compile import compile_training
from jaxsocial.training.constants import make_run_params
from tests.kernels import KERNELS, needs_triton

pytestmark = needs_triton

SETTINGS = {"model.width": 128, "model.layers": 1, "model.scales": [2], "train.batch_size": 7}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "data"
    jaxsocial.prepare("synthetic", out=path, clips=16, frames=6, box_features=128)
    fns = make_step_fns(load_config("msgrm/benchmark", SETTINGS), dataset := Dataset(path))
    compiled = compile_training(dataclasses.replace(fns, backend=KERNELS), dataset)
    return compiled, compiled.without_kernels()


def test_kernels_change_gradients_by_no_more_than_rounding(pair):
    rows, gradients = np.arange(16), []
    plain = pair[1]
    run_params = make_run_params(plain.fns.config, 16, plain.measure_stats([rows])[0])
    for compiled in pair:
        stacked = compiled.sharding.stack([run_params])
        [inputs] = compiled.feed.training_inputs([rows], [0], [0], 1)
        state, _ = compiled.steps[0](plain.mesh_fns.init(stacked), stacked, plain.resident, inputs)
        # After one step, Adam's average is a tenth of the gradient.
        gradients.append(jax.tree.leaves(optax.tree_utils.tree_get(state.optimizer, "mu")))
    for got, want in zip(*gradients, strict=True):
        assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_the_plain_step_has_no_kernel_and_no_second_copy_of_the_data(pair):
    traced = [p.mesh_fns.jit_step(0).trace(*p.mesh_fns.step_shapes()) for p in pair]
    assert ["pallas_call" in str(step.jaxpr) for step in traced] == [True, False]
    assert pair[1].resident is pair[0].resident


@pytest.mark.skipif(jax.device_count() == 1, reason="needs several devices")
def test_devices_exchange_gradients_and_no_activations(pair):
    text = pair[0].steps[0].as_text()
    for kernel in ("rows", "band", "lstm", "gate"):
        assert re.search(f"{kernel}_(backward|gradient)", text)
    assert set(re.findall(r" (all-\w+|all-to-all|collective-\w+)[(-]", text)) == {"all-reduce"}
