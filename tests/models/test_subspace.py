"""Against the formulas in plain NumPy, in float64."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import expit, softmax

from jaxsocial.config.files import load_config
from jaxsocial.core.backend import PORTABLE
from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.records import LabelGroup, Views
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.models.base import Context
from jaxsocial.models.figures import Example
from jaxsocial.models.subspace import Subspace
from jaxsocial.models.subspace.config import SubspaceConfig
from jaxsocial.models.subspace.label_graph import fit_labels
from jaxsocial.models.subspace.network import fit_vectors
from jaxsocial.models.subspace.targets import fit_scales, targets
from jaxsocial.runtime.devices import DATA
from jaxsocial.training.constants import make_run_params
from jaxsocial.training.step import StepFns
from tests.models.tiny_subspace import CONFIG, SCHEMA, record

SPEC, RECORDS = BatchSpec(0, 0, 0, SCHEMA), [record(n) for n in range(12)]
RUN = load_config(CONFIG[0], CONFIG[1] | {"model.noise": 0, "model.label_weight": 0.3})


def batch_of(records):
    def padded(name, record):
        vectors = record.vectors.get(name, np.zeros((0, SCHEMA.views[name].width), "f4"))
        return np.pad(
            vectors, [(0, SCHEMA.views[name].most - len(vectors)), (0, 0)], constant_values=np.nan
        )

    vectors = {name: np.stack([padded(name, r) for r in records]) for name in SCHEMA.views}
    labels = {
        key: np.stack([np.isin(range(len(g.names)), r.labels.get(key, [])) for r in records])
        for key, g in SCHEMA.labels.items()
    }
    labelled = {key: np.array([key in r.labels for r in records]) for key in labels}
    present = {name: ~np.isnan(x[..., 0]) for name, x in vectors.items()}
    count = len(records)
    return ViewsBatch(
        vectors, present, {}, labels, labelled, np.zeros(count, "u4"), np.arange(count)
    )


BATCH = batch_of(RECORDS)
TRUTH = np.hstack(list(BATCH.labels.values()))
BUFFERS = Subspace.fit(
    RUN.model, SPEC, {k: csr_array(y * 1) for k, y in BATCH.labels.items()}, RECORDS
)
BUFFERS["sparsity"] = np.float32(0.5)
NETWORK = Subspace.create(RUN.model, SPEC, PORTABLE, {})


@pytest.fixture(scope="module")
def params():
    shapes = jax.eval_shape(
        lambda: NETWORK.init(jax.random.key(0), BATCH, Context(buffers=BUFFERS))
    )
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), shapes["params"])


@jax.jit
def infer(params, batch):
    return NETWORK.forward(params, batch, Context(buffers=BUFFERS))


def plain_graph(truth, threshold=0.4, share=0.2):
    count = truth.shape[1]
    graph = np.eye(count) * (1 - share)
    for i in np.flatnonzero(truth.any(0)):
        linked = [j for j in range(count) if j != i and truth[truth[:, i], j].mean() >= threshold]
        graph[i, linked] = share / max(len(linked), 1)
    scale = np.diag(graph.sum(1) ** -0.5)
    return scale @ graph.T @ scale


def dense(buffers):
    graph = np.zeros((len(buffers["prior"]),) * 2)
    np.add.at(graph, (buffers["receivers"], buffers["senders"]), buffers["weights"])
    return graph


def plain_residual(params, record, h):
    weights, parts = params["decoders"], []
    for view, name in enumerate(SCHEMA.views):
        if name in record.vectors:
            values = np.array(
                [r.vectors[name].mean(0) for r in RECORDS if name in r.vectors], float
            )
            target = (record.vectors[name].mean(0) - values.mean(0)) / values.std(0) / np.sqrt(8)
            x = weights["first"][6 * view : 6 * view + 6] @ h + weights[f"bias{view}_0"]
            parts.append(weights[f"kernel{view}_0"] @ (x * expit(x * np.sqrt(12))) - target)
    return np.concatenate(parts)


def plain_scores(params, h):
    graph, weights = plain_graph(TRUTH), params["graph"]
    h = h / np.sqrt(h @ h + 1e-4)
    x = graph @ weights["vectors"] @ weights["layer0"]["kernel"]
    classifiers = graph @ np.maximum(x, 0.2 * x) @ weights["layer1"]["kernel"] / np.sqrt(5)
    near = softmax(2 * h @ params["prototypes"]["kernel"] + params["prototypes"]["bias"])
    frequency = (TRUTH.sum(0) + 0.5) / 13
    prior = np.log(frequency / np.r_[1 - frequency[:4], 1, 1])
    logits = classifiers @ np.r_[4 * 0.5**2 * 2 * h, np.sqrt(7) * near] + prior + params["bias"]
    return expit(logits[:4]), softmax(logits[4:])


def jacobian(function, x):
    return np.transpose([function(x + d) - function(x - d) for d in 1e-6 * np.eye(len(x))]) / 2e-6


def test_inference_follows_the_formulas(params):
    outputs = infer(params, BATCH)
    for row, sample in enumerate(RECORDS):
        h, residual = np.zeros(4), partial(plain_residual, params, sample)
        for _ in range(3):
            linear = jacobian(residual, h)
            gradient = linear.T @ residual(h)
            h -= gradient * (gradient @ gradient) / np.square(linear @ gradient).sum()
        np.testing.assert_allclose(outputs["embedding"][row], h, atol=1e-4)
        for key, scores in zip(SCHEMA.labels, plain_scores(params, h), strict=True):
            np.testing.assert_allclose(outputs["scores"][key][row], scores, atol=1e-4)


def test_an_answer_depends_on_neither_the_batch_nor_labels(params):
    others = [Views(), *(record(n) for n in range(50, 60)), replace(RECORDS[4], labels={})]
    mixed, usual = infer(params, batch_of(others)), infer(params, BATCH)
    np.testing.assert_allclose(mixed["logits"]["tags"][11], usual["logits"]["tags"][4], atol=1e-5)
    assert not mixed["embedding"][0].any()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(mixed))


def test_a_step_moves_the_batch_s_vectors_down_their_own_losses(params):
    fns, run = StepFns(RUN, SPEC, PORTABLE, {}), make_run_params(RUN, 12, {}, BUFFERS)
    batch = batch_of(RECORDS[:8])._replace(example=np.arange(8) + 2)
    batch.labelled["kind"][:] = False
    table = np.random.default_rng(1).normal(0, 0.5, (12, 4)).astype("f4")
    shapes = jax.eval_shape(lambda: fns.init(run, batch, 12))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    state = state._replace(params=params, examples=table)
    step = jax.vmap(lambda state: fns.step(state, run, batch)[0], axis_name=DATA)
    moved = jax.jit(step)(jax.tree.map(lambda x: x[None], state)).examples[0]

    def loss(row, h):
        scores = plain_scores(params, h)[0]
        entropy = -np.log(np.where(TRUTH[row, :4], scores, 1 - scores)).sum()
        return np.square(plain_residual(params, RECORDS[row], h)).sum() / 2 + 0.3 * entropy

    expected = table.astype(float)
    for row in range(8):
        gradient = jacobian(partial(loss, row), expected[row + 2])
        expected[row + 2] -= RUN.train.learning_rates["examples"] * gradient
    np.testing.assert_allclose(moved, expected, atol=1e-4)


def test_the_fit_reaches_least_squares_at_any_scale():
    rng = np.random.default_rng(0)
    kernel, views = rng.normal(size=(3, 20)).astype("f4"), rng.normal(size=(4, 20)).astype("f4")
    fit = jax.jit(lambda w: fit_vectors(lambda h: [h @ w - views], np.zeros((4, 3), "f4"), 30))
    for scale in (1e-3, 1, 1e3):
        best = np.linalg.lstsq(kernel.T, views.T)[0].T
        np.testing.assert_allclose(fit(kernel * scale) * scale, best, atol=1e-4)


def graph_of(truth, tables=None, **settings):
    group = LabelGroup(tuple(map(str, range(truth.shape[1]))), True)
    spec = BatchSpec(0, 0, 0, replace(SCHEMA, labels={"g": group}, tables=tables or {}))
    return fit_labels(SubspaceConfig(**settings), spec, {"g": csr_array(truth * 1)})


@pytest.mark.parametrize("seed", range(6))
def test_label_graph(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random((10, 7)) < [0, 1, *rng.random(5)]
    buffers = graph_of(truth, threshold=0.1 * (seed + 2), neighbour_share=0.3)
    np.testing.assert_allclose(dense(buffers), plain_graph(truth, 0.1 * (seed + 2), 0.3), atol=1e-6)
    np.testing.assert_allclose(dense(graph_of(truth, graph=False)), np.eye(7), atol=1e-6)


def test_a_crowded_graph_keeps_its_strongest_links():
    truth = np.tril(np.ones((5, 5), bool))  # each label implies all before it
    links = dense(graph_of(truth, edges_per_label=3)).T > 0
    np.testing.assert_array_equal(links, truth)


def test_label_vectors_come_from_the_dataset_unless_learned():
    truth, tables = np.eye(2, dtype=bool), {"label_vectors.g": np.array([[3.0, 3], [-3, 3]])}
    assert graph_of(truth, tables)["label_vectors"].tolist() == [[1, 1], [-1, 1]]
    assert "label_vectors" not in graph_of(truth, tables, label_vectors="learned")


@pytest.mark.parametrize("bins", [0, 4])
def test_targets_ignore_units_and_have_length_one(bins):
    def coded(records):
        config = SubspaceConfig(bins=bins, views=("sound",))
        (view,), (present,) = targets(
            config, SPEC, batch_of(records), fit_scales(config, SPEC, records)
        )
        return np.asarray(view)[np.asarray(present)]

    units = np.array([1e-6, 1, 1e6], "f4")
    scaled = [Views({"sound": r.vectors["sound"] * units}) for r in RECORDS if len(r.vectors) > 1]
    np.testing.assert_allclose(coded(scaled), coded(RECORDS), atol=1e-4)
    assert coded(RECORDS).shape == (8, 3 * max(bins, 1))
    assert np.square(coded(RECORDS)).sum(1).mean() == pytest.approx(1, abs=1e-4)


def test_sparsity_is_the_fraction_of_zeros():
    records = [Views({"sound": np.eye(3, dtype="f4")[:1]})] * 2
    buffers = fit_scales(SubspaceConfig(views=("sound",)), SPEC, records)
    assert buffers["sparsity"] == pytest.approx(2 / 3)


def test_an_unknown_view_is_refused():
    with pytest.raises(UserError, match="Did you mean 'sound'"):
        fit_scales(SubspaceConfig(views=("sond",)), SPEC, [])


def test_explanation(params):
    outputs = jax.tree.map(lambda x: np.asarray(x[3]), infer(params, BATCH))
    bars, graph = Subspace.explain(RUN.model, SPEC, Example(outputs, RECORDS[3], BUFFERS))
    assert bars.values["sound"] is None and bars.values["画面"] > 0
    names = ["a", "b", "c", "never", "x", "y"]
    drawn = {tuple(names.index(graph.nodes[end].name) for end in e[:2]) for e in graph.edges}
    assert drawn == {(i, j) for j, i in np.argwhere(plain_graph(TRUTH)) if i != j}
