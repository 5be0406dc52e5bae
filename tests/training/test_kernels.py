"""The whole step with all kernels, on every device that there is."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest
from jaxsocial.training.grid import measure_moments
from jaxsocial.training.program import Program

import jaxsocial
from jaxsocial.config.files import load_config
from jaxsocial.data.loading.resident import ResidentLoader
from jaxsocial.data.store import Dataset
from jaxsocial.runtime import devices
from jaxsocial.training.commands import task_for
from jaxsocial.training.constants import constants_of
from tests.kernels import KERNELS, needs_triton

pytestmark = needs_triton

SETTINGS = {"model.width": 128, "model.layers": 1, "model.scales": [2], "train.batch_size": 7}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "data"
    jaxsocial.prepare("synthetic", out=path, clips=16, frames=6, box_features=128)
    task = task_for(load_config("msgrm/benchmark", SETTINGS), dataset := Dataset(path))
    task = dataclasses.replace(task, target=KERNELS)
    program = Program(task, ResidentLoader, dataset, 1, devices.make_mesh(1))
    return program, program.without_kernels()


def test_kernels_change_gradients_by_no_more_than_rounding(programs):
    rows, gradients = np.arange(16), []
    constants = constants_of(programs[0].task.config, 16, measure_moments(programs[1], [rows])[0])
    for program in programs:
        stacked, [inputs] = program.stack([constants]), program.training_inputs([rows], [0], [0], 1)
        state, _ = program.steps[0](
            programs[1].start(stacked), stacked, programs[1].resident, inputs
        )
        # After one step, Adam's average is a tenth of the gradient.
        gradients.append(jax.tree.leaves(optax.tree_utils.tree_get(state.optimizer, "mu")))
    for got, want in zip(*gradients, strict=True):
        assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_the_plain_program_has_no_kernel_and_no_second_copy_of_the_data(programs):
    assert ["pallas_call" in str(p.trace_step(0).jaxpr) for p in programs] == [True, False]
    assert programs[1].resident is programs[0].resident


@pytest.mark.skipif(jax.device_count() == 1, reason="needs several devices")
def test_devices_exchange_gradients_and_no_activations(programs):
    text = programs[0].steps[0].as_text()
    for kernel in ("rows", "band", "lstm", "gate"):
        assert re.search(f"{kernel}_(backward|gradient)", text)
    assert set(re.findall(r" (all-\w+|all-to-all|collective-\w+)[(-]", text)) == {"all-reduce"}
