import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxsocial import UserError
from jaxsocial.config.files import load_config
from jaxsocial.config.schema import TrainConfig
from jaxsocial.training.optimizer import (
    base_rate,
    lr_schedule,
    make_optimizer,
    with_pretrained_rates,
)
from tests.training import toy
from tests.training.tiny import assert_close, assert_same_run, checkpoint, kept, terminate_at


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


def optax_training(params, optimizer, steps=6):
    """Trains `toy.Plain` on its whole training split. Returns the weights and gradient norms."""
    x, kinds, tags = toy.arrays()

    def loss(params):
        hidden = jnp.tanh(x @ params["body"]["kernel"] + params["body"]["bias"])
        logits = hidden @ params["head"]["kernel"] + params["head"]["bias"]
        of_kinds = optax.softmax_cross_entropy_with_integer_labels(logits[:, :3], kinds)
        return of_kinds.mean() + optax.sigmoid_binary_cross_entropy(logits[:, 3:], tags).sum() / 25

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(gradients := jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), optax.tree.norm(gradients)

    (params, _), norms = jax.lax.scan(step, (params, optimizer.init(params)), length=steps)
    return params, norms


def matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        (
            "optimizer=AdamW weight_decay=0.3 optimizer_args.b2=0.9 schedule=cosine",
            optax.adamw(
                optax.cosine_decay_schedule(0.05, 6), b2=0.9, weight_decay=0.3, mask=matrices
            ),
        ),
        (
            "optimizer=sgd momentum=0.5 optimizer_args.nesterov=true",
            optax.sgd(0.05, 0.5, nesterov=True),
        ),
        ("optimizer=nadam", optax.nadam(0.05)),
        ("optimizer=lamb weight_decay=0.3", optax.lamb(0.05, weight_decay=0.3, mask=matrices)),
        (
            "optimizer=rmsprop weight_decay=0.3",
            optax.chain(optax.rmsprop(0.05), optax.add_decayed_weights(-0.05 * 0.3, matrices)),
        ),
        (
            "optimizers.head=lion learning_rates.head=0.01 optimizer_args.b1=0.5",
            optax.partition(
                {"body": optax.adam(0.05, 0.5), "head": optax.lion(0.01, 0.5, weight_decay=0)},
                {"body": "body", "head": "head"},
            ),
        ),
    ],
)
def test_a_run_follows_a_plain_optax_loop(plain, tmp_path, settings, reference):
    plain.train(*(f"train.{setting}" for setting in settings.split()), out=tmp_path / "run")
    want, _ = optax_training(plain.build().params, reference)
    assert_close(checkpoint(tmp_path / "run")["params"], want)


def test_a_sweep_gives_each_run_its_rate(plain, tmp_path):
    rates, out = [0.003, 0.03, 0.1], tmp_path / "sweep"
    rows = plain.sweep("train.optimizer=adabelief", grid={"train.learning_rate": rates}, out=out)
    for rate, row in zip(rates, rows["rows"], strict=True):
        want, _ = optax_training(plain.build().params, optax.adabelief(rate))
        assert_close(checkpoint(out / row["members"][0]["run"])["params"], want)


def test_clipping_is_by_the_norm_of_all_weights_over_the_whole_batch(plain, tmp_path):
    settings = {"optimizer": "sgd", "learning_rate": 0.5, "clip_norm": 0.3, "accumulate": 2}
    plain.train({"train": settings}, out=tmp_path / "run")  # on four devices
    reference = optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.5, 0.9))
    want, norms = optax_training(plain.build().params, reference)
    assert norms.min() < 0.3 < norms.max()
    assert_close(checkpoint(tmp_path / "run")["params"], want)


def test_other_optimisers_resume_bit_for_bit(plain, tmp_path):
    settings = {"optimizer": "adafactor", "optimizers.head": "adamw", "clip_norm": 0.3}
    settings = {"train": settings | {"optimizer_args.mu_dtype": "bfloat16", "steps": 30}}
    settings["train"]["checkpoint_every"] = 10
    plain.train(settings, out=tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        plain.train(settings, out=tmp_path / "run", callbacks=[terminate_at(2)])
    assert kept(tmp_path / "run")["latest"] < 30
    plain.train(settings, out=tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optimizer=adamww", "Unknown optimizer 'adamww'. Did you mean 'adamw'"),
        ("optimizers.head=lino", "train.optimizers.head: Unknown optimizer"),
        ("optimizer_args.esp=1", "Did you mean 'eps'"),
        ("optimizer_args.b1=high", "must be a number"),
        ("optimizer_args.b1=null", "cannot be used"),
        ("optimizer_args.nesterov=2", "must be true or false"),
        ("optimizer_args.mu_dtype=float7", "cannot be used"),
        ("optimizer=adamw optimizer_args.weight_decay=1", "Use train.weight_decay"),
        ("optimizer=lbfgs", "line search"),
        ("optimizer=schedule_free_adamw", "evaluates other weights"),
        ("clip_norm=0", "must be at least"),
    ],
)
def test_mistakes_are_refused_before_any_writing(plain, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        plain.train(*(f"train.{setting}" for setting in settings.split()), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
