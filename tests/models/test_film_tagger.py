"""The network on random weights, against its formulas."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_expit, log_softmax, softmax

from jaxsocial.config.files import load_config
from jaxsocial.core.backend import PORTABLE
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.base import Context
from jaxsocial.models.figures import Example
from jaxsocial.models.film_tagger import FilmTagger, losses, network
from jaxsocial.models.film_tagger.catalogue import Catalogue, Subgraph, catalogue_arrays
from jaxsocial.models.film_tagger.corrector import Corrector, correct, draw_question
from jaxsocial.models.film_tagger.ranking import Prior
from tests.graph.reference import largest_array, random_like
from tests.models import film_tagger_reference as reference
from tests.models import tiny_film_tagger as tiny
from tests.models.harness import collate

ROWS = 22  # the last two are padding
DEFAULT = replace(load_config(*tiny.CONFIG).model, actors=2, candidates=3)
PAPER = replace(DEFAULT, standardize=False, evidence=False, tokens="learned", hidden=8)


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    dataset = tiny.dataset(tmp_path_factory.mktemp("films") / "data")
    spec, tables = BatchSpec(0, 0, 0, dataset.schema), dataset.schema.tables
    records = [dataset[row] for row in range(ROWS)]
    example = np.where(np.arange(ROWS) < ROWS - 2, np.arange(ROWS), -1)
    buffers = FilmTagger.fit(DEFAULT, spec, {"title": dataset.label_counts["title"][:10]}, ())
    random = np.random.default_rng(0)
    return SimpleNamespace(
        spec=spec,
        records=records[:-2],
        batch=collate(dataset, spec, None, example),
        buffers=buffers,
        casts=[cast.tolist() for cast in np.split(tables["cast"], tables["cast_starts"][1:-1])],
        stats={
            k: FeatureStats(*random.uniform(0.5, 1.5, (2, v.width)))
            for k, v in spec.schema.views.items()
        },
    )


def weights(config, films):
    model = FilmTagger.create(config, films.spec, PORTABLE, {})

    def init(buffers):
        return model.init(jax.random.key(0), films.batch, Context(films.stats, buffers))["params"]

    params = jax.tree.map(np.array, random_like(jax.eval_shape(init, films.buffers)))
    params["tagger"]["calibration"] = np.array([-0.03, 0.2], np.float32)
    return model, params


def infer(model, params, films, batch):
    def run(params, batch, buffers):
        return model.apply({"params": params}, batch, Context(films.stats, buffers))

    return jax.device_get(jax.jit(run)(params, batch, films.buffers))


@pytest.mark.parametrize("config", [DEFAULT, PAPER], ids=["default", "paper"])
def test_scores_follow_the_formulas_whatever_lies_in_the_padding(config, films):
    model, params = weights(config, films)
    present = films.batch.present
    garbage = {k: np.where(present[k][..., None], x, 7.0) for k, x in films.batch.vectors.items()}
    outputs = infer(model, params, films, films.batch._replace(vectors=garbage))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(outputs))
    scores, counts = outputs["scores"], films.buffers["title_counts"]
    for row, record in enumerate(films.records):
        logits, _ = reference.tag(config, params["tagger"], films.stats, record)
        np.testing.assert_allclose(scores["type"][row], softmax(logits[0]), atol=1e-4)
        np.testing.assert_allclose(scores["genre"][row], expit(logits[1]), atol=1e-4)
        before = reference.prior(
            config, params["tagger"], logits[2], counts, tiny.TITLES, bool(record.vectors)
        )
        names = record.ids.get("actors", np.array([])).tolist()
        after = reference.corrected(config, params["corrector"], films.casts, before, names)
        np.testing.assert_allclose(scores["title"][row], after, atol=1e-4)

        output = jax.tree.map(lambda x, row=row: x[row], outputs)
        np.testing.assert_allclose(output["after"], np.sort(after)[:-11:-1], atol=1e-4)
        np.testing.assert_allclose(output["before"], before[output["candidates"]], atol=1e-4)
        holds = [
            [actor in films.casts[t] for actor in output["actors"]] for t in output["candidates"]
        ]
        np.testing.assert_array_equal(output["support"], holds)
        for title in record.labels.get("title", ()):
            np.testing.assert_allclose(
                output["losses"]["title"].values, -np.log(after[title]), atol=1e-3
            )
        for graph in FilmTagger.explain(config, films.spec, Example(output, record, films.buffers))[
            1:
        ]:
            assert len(graph.edges) == np.sum(holds[:5])


def test_the_loss_of_stage_1_mines_triplets_over_all_devices(films):
    config = replace(DEFAULT, held_out=0.5)
    model, params = weights(config, films)

    def terms(batch):
        context = Context(films.stats, jax.tree.map(jnp.asarray, films.buffers), 0, axis="devices")
        return model.apply({"params": params}, batch, context)["losses"]

    halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), films.batch)
    terms = jax.device_get(jax.jit(jax.vmap(terms, axis_name="devices"))(halves))
    means = {name: np.average(values, weights=w) for name, (values, w) in terms.items()}
    held_out = np.flatnonzero(terms["calibration"].weights)
    tagged = [reference.tag(config, params["tagger"], films.stats, r) for r in films.records]

    counts, titles = (
        films.buffers["title_counts"],
        [films.records[r].labels["title"][0] for r in held_out],
    )
    assert counts[titles].min() >= 3 > counts.min()
    probs = [
        reference.calibrated(params["tagger"], tagged[r][0][2], counts)[t]
        for r, t in zip(held_out, titles, strict=True)
    ]
    assert means["calibration"] == pytest.approx(-np.log(probs).mean(), abs=1e-4)
    for level, name in enumerate(("type", "genre", "title")):
        errors, features, labels = [], [], []
        for row, (record, (logits, similar)) in enumerate(zip(films.records, tagged, strict=True)):
            if name in record.labels and row not in held_out:
                z = logits[level]
                hot = np.isin(np.arange(len(z)), record.labels[name])
                logs = log_expit(np.where(hot, z, -z)) if name == "genre" else log_softmax(z)[hot]
                errors.append(-logs.sum())
                if record.vectors:
                    features.append(similar[level])
                    labels.append(set(record.labels[name]))
        assert means[f"{name}/classes"] == pytest.approx(0.6 * np.mean(errors), abs=1e-4)
        expected = 0.4 * reference.triplet(features, labels, 0.2)
        assert means[f"{name}/similarity"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "settings"), [("sphereface", (4, 5.0)), ("arcface", (0.5, 30.0))])
def test_angular_losses_follow_their_papers(name, settings):
    random = np.random.default_rng(0)
    x, centres, labels = random.normal(size=(40, 2)), random.normal(size=(5, 2)), np.arange(40) % 5
    x[0] = centres[0]  # where the angle's slope is infinite

    def total(x):
        values = getattr(losses, name)(x, centres, np.eye(5, dtype=bool)[labels], *settings)
        return values.sum(), values

    gradient, ours = jax.jit(jax.grad(total, has_aux=True))(x)
    expected = [getattr(reference, name)(x[i], centres, labels[i], *settings) for i in range(1, 40)]
    np.testing.assert_allclose(ours[1:], expected, atol=2e-3)
    assert np.isfinite(gradient).all()


def test_a_masked_node_does_not_show_its_neighbours(films):
    catalogue = Catalogue.of(films.spec.schema.tables, films.buffers)
    corrector = Corrector(PAPER, catalogue, PORTABLE)
    # Two graphs that differ only in who title 0 and actor 0 are, and so in their edges.
    billing = np.array([[[0, 1], [-1, 0]], [[-1, -1], [2, 0]]])
    graph = Subgraph(np.array([[3, 5], [9, 5]]), np.array([[1, 2], [7, 2]]), billing)
    params = {"params": weights(PAPER, films)[1]["corrector"]}
    states = jax.jit(partial(corrector.apply, params, method="encode_masked"))
    first, second = states(graph, np.array([[True, False, True, False]] * 2))
    np.testing.assert_allclose(first, second, atol=1e-6)

    # The same edges do count where nothing is masked.
    alike = graph._replace(titles=graph.titles[[0, 0]], actors=graph.actors[[0, 0]])
    first, second = states(alike, np.zeros((2, 4), bool))
    assert np.abs(first - second).max() > 1e-2


def test_no_weights_rank_a_title_above_one_with_more_of_the_actors(films):
    """On a crowded catalogue with casts of 1 to 12, where a small cast is strong evidence."""
    random = np.random.default_rng(0)
    casts = [random.choice(15, 1 + n % 12, replace=False) for n in range(60)]
    tables = {"cast": np.concatenate(casts), "cast_starts": np.cumsum([0, *map(len, casts)])}
    tables["actors"] = np.arange(15)
    params = weights(DEFAULT, films)[1]["corrector"]
    params["head"] *= 1000

    def ask(seed):
        catalogue = Catalogue.of(tables, jax.tree.map(jnp.asarray, catalogue_arrays(tables)))
        corrector = Corrector(DEFAULT, catalogue, PORTABLE).bind({"params": params})
        none = jnp.full((len(seed), 6), -1)
        title, actors = draw_question(
            replace(DEFAULT, wrong=0.0), catalogue, none[:, 0], none, seed
        )
        prior = Prior(jnp.full((len(seed), 1), 1 / 60))
        return (
            title,
            actors,
            correct(corrector, prior, none[:, :1] + 1, actors, 4096).ranking.dense(60),
        )

    titles, actors, scores = jax.device_get(jax.jit(ask)(np.arange(1, 301, dtype=np.uint32)))
    assert len(set(titles)) > 50
    for title, names, logits in zip(titles, actors, scores, strict=True):
        hits = np.array([np.isin(cast, names).sum() for cast in casts])
        assert hits[title] == (names >= 0).sum() > 0
        assert (np.diff(hits[np.argsort(logits)]) >= 0).all()


def test_no_array_grows_with_both_the_titles_and_the_actors(films):
    titles, actors, schema = 2000, 10_000, films.spec.schema
    tables = {"cast": np.arange(actors), "cast_starts": 5 * np.arange(titles + 1)}
    tables = schema.tables | tables | {"actors": np.arange(actors)}
    groups = {"title": replace(schema.labels["title"], names=tuple(map(str, range(titles))))}
    spec = replace(films.spec, schema=replace(schema, labels=groups, tables=tables))
    batch = films.batch._replace(labels={"title": np.zeros((ROWS, titles), bool)})
    buffers = FilmTagger.fit(DEFAULT, spec, {"title": np.ones((2, titles))}, ())
    model = FilmTagger.create(DEFAULT, spec, PORTABLE, {})

    def run(buffers):
        return model.init_with_output(jax.random.key(0), batch, Context(films.stats, buffers))[0]

    traced, outputs = jax.make_jaxpr(run, return_shape=True)(buffers)
    assert largest_array(traced.jaxpr) <= ROWS * titles  # the labels
    assert titles > network.MAX_DENSE
    assert outputs["scores"]["title"].classes.shape == (ROWS, 10)


@pytest.mark.parametrize(
    ("settings", "without", "mend"),
    [
        ({}, {"views": {}}, "film_tagger/corrector"),
        ({}, {"tables": {}}, "catalogue=FILE"),
        ({"tagger": False}, {}, "data.labels=title"),
        ({"tagger": False, "corrector": False}, {}, "Keep one"),
    ],
)
def test_a_stage_without_its_data_is_refused(films, settings, without, mend):
    spec = replace(films.spec, schema=replace(films.spec.schema, **without))
    with pytest.raises(UserError, match=mend):
        FilmTagger.create(replace(DEFAULT, **settings), spec, PORTABLE, {})
