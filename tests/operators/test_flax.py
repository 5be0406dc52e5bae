"""Dropout, batch statistics and what an operator sows, from the layer to a trained run."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import pytest

import jaxsocial
from jaxsocial.errors import UserError
from jaxsocial.graph import Scale
from jaxsocial.layers.operator_layers import Mode, MultiScaleOperator
from jaxsocial.models.figures import Edges
from jaxsocial.operators import MessagePassing
from jaxsocial.operators.adapter import Operator
from jaxsocial.prediction.scorer import Scorer
from tests.graph.reference import dense_of
from tests.operators.clips import PEOPLE, random_clip
from tests.operators.test_layers import graphs_of
from tests.training.tiny import TINY, checkpoint, lines

WIDTH, FRAMES, SCALE = 4, 12, Scale(8, 2)


def run_layer(module, seeds=(1, 2, 3), scale=SCALE):
    """Returns the clips, and the layer's result and new variables in training."""
    x, graphs = graphs_of([random_clip(FRAMES, seed=seed) for seed in seeds])
    layers = MultiScaleOperator(Operator(module, WIDTH), 1, (scale,), PEOPLE)

    def run():
        variables, mode = layers.init(jax.random.key(0), x, graphs), Mode(True, np.uint32(seeds))
        return layers.apply(variables, x, graphs, mode, mutable="batch_stats")

    return x, graphs, *jax.jit(run)()


class Normalized(MessagePassing):
    @nn.compact
    def __call__(self, x, graph, train):
        return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x + 5)


class DenseNormalized(nn.Module):
    @nn.compact
    def __call__(self, x, adjacency, mask, train):
        return nn.BatchNorm(momentum=0.9)(x + 5, use_running_average=not train)


@pytest.mark.parametrize("module", [Normalized(), DenseNormalized()])
def test_batch_norm_counts_each_real_node_once(module):
    x, graphs, result, changed = run_layer(module)
    real = x[graphs.mask] + 5
    expected = np.maximum((real - real.mean(0)) / np.sqrt(real.var(0) + 1e-5), 0)
    np.testing.assert_allclose(result.states[graphs.mask], expected, atol=1e-5)
    averages = changed["batch_stats"]["layer0_scale0"]["BatchNorm_0"]
    np.testing.assert_allclose(averages["mean"], 0.1 * real.mean(0), rtol=1e-5)
    np.testing.assert_allclose(averages["var"], 0.9 + 0.1 * real.var(0), rtol=1e-5)


def test_dropout_follows_each_examples_seed_alone():
    class Dropped(MessagePassing):
        @nn.compact
        def __call__(self, x, graph, train):
            return nn.Dropout(0.5, deterministic=not train)(x * 0 + 1)

    whole = Scale(FRAMES, FRAMES)
    _, graphs, together, _ = run_layer(Dropped(), scale=whole)
    alone = run_layer(Dropped(), seeds=(2,), scale=whole)[2]
    np.testing.assert_array_equal(together.states[1], alone.states[0])
    kept = np.asarray(together.states)[graphs.mask]
    assert set(kept.ravel()) == {0, 2} and 0.4 < (kept > 0).mean() < 0.6
    both = graphs.mask[0] & graphs.mask[1]
    assert (together.states[0][both] != together.states[1][both]).any()


def sow_all(module, x, weights):
    module.sow("losses", "nodes", jnp.square(x).sum(-1) + 1)
    module.sow("losses", "edges", weights + 1)
    module.sow("edges", "weights", jnp.stack([weights, 3 * weights], -1))
    return x


class Sowing(MessagePassing):
    def __call__(self, x, graph):
        return sow_all(self, x, graph.weights)


class DenseSowing(nn.Module):
    hops = 1

    def __call__(self, x, adjacency, mask):
        return sow_all(self, x, adjacency)


class JraphSowing(nn.Module):
    def __call__(self, graph: jraph.GraphsTuple):
        return sow_all(self, graph.nodes, graph.edges[:, 0])


@pytest.mark.parametrize("module", [Sowing(), DenseSowing(), JraphSowing()])
def test_sown_values_are_those_of_the_real_nodes_and_edges(module):
    x, graphs, result, _ = run_layer(module, scale=Scale(FRAMES, FRAMES))
    for clip, mask in enumerate(graphs.mask):
        adjacency = dense_of(graphs.adjacency[clip])[mask.ravel()][:, mask.ravel()]
        expected = {"nodes": np.square(x[clip][mask]).sum(-1), "edges": adjacency[adjacency > 0]}
        for name, values in expected.items():
            mean, weight = result.losses[f"layer0_scale0/{name}/0"]
            assert (mean[clip], weight[clip]) == pytest.approx((values.mean() + 1, len(values)))
    within = graphs.adjacency[..., 1, :] * graphs.mask[..., None] * graphs.mask[..., None, :]
    np.testing.assert_allclose(result.edges, 2 * within, rtol=1e-6)


class Step(nn.Module):
    def __call__(self, x, _):
        self.sow("losses", "size", x.sum(-1))
        return x, None


def test_nan_passes_the_relu_so_that_a_run_is_seen_to_diverge():
    class Broken(MessagePassing):
        def __call__(self, x, graph):
            return x * jnp.nan

    _, graphs, result, _ = run_layer(Broken())
    assert np.isnan(result.states[graphs.mask]).all()


def test_weights_that_only_training_uses_are_made():
    class Auxiliary(MessagePassing):
        @nn.compact
        def __call__(self, x, graph, train):
            if train:
                self.sow("losses", "guess", nn.Dense(1)(x)[..., 0])
            return x

    assert list(run_layer(Auxiliary())[2].losses) == ["layer0_scale0/guess/0"]


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda m, x: nn.scan(Step, length=2)()(x, None), "'size' would be dropped"),
        (lambda m, x: m.sow("aux", "size", x.sum()), "'size' in the collection 'aux' would be"),
        (lambda m, x: m.sow("intermediates", "my_loss", x.sum()), "Sow a loss into 'losses'"),
        (lambda m, x: m.sow("losses", "size", x), "Take the mean of its features"),
        (lambda m, x: m.sow("edges", "weights", x), "a weight for each edge"),
        (lambda m, x: m.variable("cache", "last", jnp.zeros, ()), "collection 'cache'"),
        (lambda m, x: m.variable("batch_stats", "mean", jnp.zeros, ()), "only nn.BatchNorm"),
        (lambda m, x: nn.BatchNorm(True)(x[..., None]), "one last axis of features"),
        (lambda m, x: nn.BatchNorm(False)(x), "use_running_average=not train"),
        (lambda m, x: nn.Dropout(0.5, deterministic=False)(x), "deterministic=not train"),
    ],
)
def test_what_would_have_no_effect_or_a_wrong_one_is_refused(function, message):
    class Refused(MessagePassing):
        @nn.compact
        def __call__(self, x, graph):
            function(self, x)
            return x

    with pytest.raises(UserError, match=message):
        Operator(Refused(), WIDTH).check_gradients()


def everything(penalty):
    class Everything(MessagePassing):
        @nn.compact
        def __call__(self, x, graph, train):
            weights = graph.softmax(nn.Dense(1)(graph.edge_features))[..., 0]
            self.sow("edges", "attention", weights)
            self.sow(
                "losses",
                "pull",
                penalty * (self.param("w", nn.initializers.ones, ()) * x[..., 0] ** 0),
            )
            x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(
                graph.propagate(x, weights)
            )
            return nn.Dropout(0.2, deterministic=not train)(x)

    return Everything


SETTINGS = TINY | {
    "model.lstm": False,
    "train.steps": 4,
    "train.optimizer": "sgd",
    "train.log_every": 1,
}


def test_a_run_on_four_devices_trains_as_a_plain_loop_does(clips, write, tmp_path):
    """The trainer pads each batch of 17 and divides it, and the loop does neither."""
    settings = SETTINGS | {"model.operator": everything(penalty=3.0), "train.momentum": 0}
    settings |= {"train.schedule": "constant", "data.mirror": False}
    result = jaxsocial.train("msgrm/demo", settings, data=clips, out=tmp_path / "run")

    model = jaxsocial.build("msgrm/demo", settings, data=clips)
    with pytest.raises(UserError, match="update_stats"):
        model.replace(params=model.params)

    @jax.jit
    def step(params, batch):
        loss, gradients = jax.value_and_grad(model.loss)(params, batch)
        moved = optax.apply_updates(params, optax.tree.scale(-0.01, gradients))
        return moved | {"batch_stats": model.update_stats(params, batch)["batch_stats"]}, loss

    params, losses = model.params, []
    for batch in trainers_batches(model, clips, steps=4):
        params, loss = step(params, batch)
        losses.append(loss)
    logged = [line["loss"] for line in lines(tmp_path / "run", "train")]
    np.testing.assert_allclose(logged, losses, rtol=1e-4)
    trained = checkpoint(tmp_path / "run")["params"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), trained, params)
    assert trained["graph"]["layer0_scale0"]["w"] == pytest.approx(1 - 4 * 0.01 * 3)

    loaded = jaxsocial.load(tmp_path / "run")
    test = next(jaxsocial.batches(clips, loaded, "test", batch_size=12))
    scores = jax.jit(loaded.apply)(loaded.params, test)["scores"]["act"]
    accuracy = (scores.argmax(-1) == test.labels["act"].argmax(-1)).mean()
    assert accuracy == pytest.approx(result["metrics"]["act/accuracy"])
    scorer = Scorer(loaded)
    [scored] = scorer.answers(loaded.params, [clips[int(test.example[0])]])
    np.testing.assert_allclose(scored.row["scores"]["act"], scores[0], atol=1e-5)
    [figure] = [figure for figure in scorer.explain(scored) if isinstance(figure, Edges)]
    assert figure.title == "Edge weights" and figure.weights.max() == pytest.approx(1)


def trainers_batches(model, dataset, steps):
    from jaxsocial.data.folds import split_rows
    from jaxsocial.data.loading.sampler import BatchIndices, training_plans
    from jaxsocial.prediction.batching import RecordBatcher

    rows = split_rows(dataset, model.config.data)["train"]
    [plan] = training_plans([rows], [0], np.arange(steps)[None], 17)
    batcher = RecordBatcher(model.spec, model.config.data, jnp.float32)
    for indices in map(BatchIndices, *plan):
        records = [dataset[row] for row in indices.example.tolist()]
        yield batcher.dense(batcher.pad(records, indices), indices)


def test_batch_norm_refuses_a_batch_in_parts(clips, write, tmp_path):
    settings = SETTINGS | {"model.operator": everything(penalty=0.0), "train.accumulate": 2}
    with pytest.raises(UserError, match="batch norm needs the whole batch"):
        jaxsocial.train("msgrm/demo", settings, data=clips, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
