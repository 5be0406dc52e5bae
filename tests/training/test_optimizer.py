import jax
import numpy as np
import optax
import pytest

from jaxsocial.config.files import load_config
from jaxsocial.config.schema import TrainConfig
from jaxsocial.training.optimizer import (
    base_rate,
    lr_schedule,
    make_optimizer,
    with_pretrained_rates,
)


def rates(config, steps, examples):
    return config.learning_rate * np.asarray(
        lr_schedule(config, np.arange(steps), np.int32(examples), np.int32(steps))
    )


@pytest.mark.parametrize("examples", [64, 100, 2987])
def test_the_papers_rate_drops_tenfold_every_20_epochs(examples):
    steps = 80 * examples // 32
    want = 0.01 * 0.1 ** (np.arange(steps) * 32 // (20 * examples))
    np.testing.assert_allclose(rates(load_config("msgrm/sriv").train, steps, examples), want, 1e-5)


def test_warmup_and_cosine():
    step = np.arange(50)
    warm = np.minimum((step + 1) / 10, 1)
    np.testing.assert_allclose(rates(TrainConfig(warmup=0.2), 50, 9), 1e-3 * warm, 1e-6)
    cosine = rates(TrainConfig(warmup=0.2, schedule="cosine"), 50, 9)
    np.testing.assert_allclose(cosine, 1e-3 * warm * np.cos(np.pi * step / 100) ** 2, 1e-4)


def test_adam_moves_the_graph_and_sgd_the_rest_and_only_matrices_decay():
    config = TrainConfig(
        optimizer="sgd",
        optimizers={"graph": "adam"},
        weight_decay=0.1,
        learning_rate=1.0,
        learning_rates={"head": 0.5},
    )
    rng, groups = np.random.default_rng(0), {"graph": "graph", "head": "head"}

    def draw():
        return {
            g: {"w": rng.normal(size=(3, 2)), "b": rng.normal(size=2)} for g in ("graph", "head")
        }

    @jax.jit
    def update(params, state, gradients, rate):
        updates, state = make_optimizer(config, groups, rate).update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = draw()
    state, want = make_optimizer(config, groups, 0.0).init(params), jax.tree.map(np.copy, params)
    first, second = (jax.tree.map(np.zeros_like, params) for _ in range(2))
    for step in range(1, 11):
        gradients, rate = draw(), 0.1 / step
        params, state = update(params, state, gradients, rate)
        for group, key in [(group, key) for group in want for key in "wb"]:
            g, m, v = (tree[group][key] for tree in (gradients, first, second))
            if group == "graph":
                m[:], v[:] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
                move = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
            else:
                move = m[:] = 0.9 * m + g
            want[group][key] -= (
                rate
                * (0.5 if group == "head" else 1)
                * (move + 0.1 * (key == "w") * want[group][key])
            )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), params, want)


@pytest.mark.parametrize(("common", "slow"), [(4e-3, 1e-4), (1e-5, 1e-5)])
def test_pretrained_groups_learn_slowly_unless_they_have_a_rate(common, slow):
    config = TrainConfig(learning_rate=common, learning_rates={"union": 0.01})
    config = with_pretrained_rates(config, ["backbone", "union"])
    got = [float(base_rate(config, group)) for group in ("head", "backbone", "union")]
    assert got == pytest.approx([common, slow, 0.01])
