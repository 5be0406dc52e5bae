"""The film tagger's two stages as one model."""

from collections.abc import Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxsocial.core.backend import Backend
from jaxsocial.core.rng import randint
from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.losses import probabilities
from jaxsocial.metrics import Metrics
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.metrics.tagging import TOP, tagging_metrics
from jaxsocial.models.base import Context, LabelCounts, LossTerm, Model, Outputs, Stage
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.film_tagger import additions
from jaxsocial.models.film_tagger.catalogue import (
    Catalogue,
    Titles,
    catalogue_arrays,
    distinct,
    take,
)
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig, Stream
from jaxsocial.models.film_tagger.corrector import Correction, Corrector, correct, draw_question
from jaxsocial.models.film_tagger.explain import explain, extra_metrics
from jaxsocial.models.film_tagger.losses import class_of, tagger_loss
from jaxsocial.models.film_tagger.ranking import Prior, Ranking
from jaxsocial.models.film_tagger.tagger import Tagger, TaggerOutputs, view_tokens
from jaxsocial.plugins.source import Sources

MAX_DENSE = 1000  # titles; in a larger catalogue only the best get a score


class FilmTagger(Model):
    """Tags a sample's type, genre and title, and corrects the title by the sample's actors.

    Besides the usual outputs, it gives the best titles as `candidates`, their probabilities
    `before` and `after` stage 2, and in `support` which of the `actors` each title's cast has.
    """

    config: FilmTaggerConfig

    Config = FilmTaggerConfig
    reads_views = True
    param_groups = ("tagger", "corrector")

    @nn.compact
    def __call__(self, batch: ViewsBatch, context: Context) -> Outputs:
        config = self.config
        corrector = self.make_corrector(context) if config.corrector else None
        if context.training and corrector and (context.stage or not config.tagger):
            return {"losses": self.corrector_loss(corrector, batch)}
        tagged = self.tag(batch, context) if config.tagger else None
        if context.training and tagged:
            return {"losses": tagger_loss(self, tagged, batch, context)}

        outputs: Outputs = {"logits": {}, "scores": {}, "losses": {}, "measured": {"features": {}}}
        if tagged:
            self.add_tags(outputs, tagged, batch, context)
        if TITLE in self.spec.schema.labels:
            self.add_titles(outputs, tagged, corrector, batch, context)
        if not context.deterministic:
            # A user's own loop trains both stages at once, on the examples that have a seed.
            terms = tagger_loss(self, tagged, batch, context) if tagged else {}
            if corrector:
                corrector_terms = self.corrector_loss(corrector, batch)
                terms |= {f"corrector/{name}": term for name, term in corrector_terms.items()}
            trains = batch.seed != 0
            outputs["losses"] = _masked(outputs["losses"], ~trains) | _masked(terms, trains)
        return outputs

    def tag(self, batch: ViewsBatch, context: Context) -> TaggerOutputs:
        """Runs stage 1."""
        schema = self.spec.schema
        sizes = {
            name: len(_sampled_titles(schema) if name == TITLE else group.names)
            for name, group in schema.labels.items()
        }
        classes = tuple((name, size) for name, size in sizes.items() if size)
        return Tagger(self.config, classes, self.backend, name="tagger")(batch, context.stats)

    def make_corrector(self, context: Context) -> Corrector:
        """Returns the module of stage 2."""
        catalogue = Catalogue.of(self.spec.schema.tables, context.buffers)
        return Corrector(self.config, catalogue, self.backend, name="corrector")

    def add_tags(
        self, outputs: Outputs, tagged: TaggerOutputs, batch: ViewsBatch, context: Context
    ) -> None:
        """Adds to `outputs` what stage 1 decides alone: the embedding, and all but the titles."""
        outputs["embedding"] = tagged.embedding
        for name, level in tagged.levels.items():
            multi = self.spec.schema.labels[name].multi
            if name != TITLE:
                outputs["scores"][name] = probabilities(level.logits, multi=multi)
                outputs["logits"][name] = level.logits
                outputs["losses"][name] = self.label_loss(
                    name, level.logits, batch.labels[name], batch.labelled[name], context
                )
            if not multi:
                features = jnp.concatenate([level.features, level.similarity_features], axis=1)
                outputs["measured"]["features"][name] = features

    def add_titles(
        self,
        outputs: Outputs,
        tagged: TaggerOutputs | None,
        corrector: Corrector | None,
        batch: ViewsBatch,
        context: Context,
    ) -> None:
        """Adds to `outputs` the titles' scores, after stage 2 if the model has one."""
        config, titles = self.config, len(self.spec.schema.labels[TITLE].names)
        prior, candidates = self.prior(tagged, batch, context)
        ranking = Ranking.from_prior(prior, candidates)
        if corrector:
            correction = correct(corrector, prior, candidates, batch.ids["actors"], config.reach)
            ranking = correction.ranking
            outputs.setdefault("embedding", correction.embedding)  # if there is no tagger
            outputs["measured"]["answers"] = _baseline_answers(correction, config.tagger)

        best, logits = ranking.top_k(min(max(TOP), titles))
        outputs |= {"candidates": best, "before": prior.of(best), "after": jnp.exp(logits)}
        if corrector:
            outputs["actors"] = batch.ids["actors"]
            outputs["support"] = corrector.catalogue.billing(best, batch.ids["actors"]) >= 0
        if titles <= MAX_DENSE:
            logits = ranking.dense(titles)
            outputs["scores"][TITLE] = nn.softmax(logits)
        else:
            outputs["scores"][TITLE] = Ranked(best, outputs["after"])
        outputs["logits"][TITLE] = logits
        losses = ranking.cross_entropy(class_of(batch.labels[TITLE]))
        outputs["losses"][TITLE] = LossTerm(losses, batch.labelled[TITLE] * 1.0)

    def prior(
        self, tagged: TaggerOutputs | None, batch: ViewsBatch, context: Context
    ) -> tuple[Prior, Titles]:
        """Returns stage 1's probabilities of the titles, and its candidates."""
        config, buffers, rows = self.config, context.buffers, len(batch.example)
        titles, count = len(self.spec.schema.labels[TITLE].names), max(config.candidates, *TOP)
        fillers = jnp.tile(jnp.arange(min(count, titles)), (rows, 1))  # so that enough are ranked
        if tagged is None or TITLE not in tagged.levels:
            return Prior(jnp.full((rows, 1), 1 / titles)), fillers

        counts, logits = buffers["title_counts"], tagged.levels[TITLE].logits
        can_answer = (tagged.has_view & counts.any())[:, None]
        mass = (1 - additions.new_title_probability(config, counts)) * can_answer
        probs = mass * additions.calibrated_probabilities(logits, tagged.calibration, counts > 0)
        best_probs, columns = jax.lax.top_k(probs, min(count, len(counts)))
        best = jnp.where(best_probs > 0, take(buffers["sampled"], columns), -1)
        candidates = distinct(jnp.concatenate([best, fillers], axis=1))
        return Prior((1 - mass) / titles, probs, buffers["slots"]), candidates

    def corrector_loss(self, corrector: Corrector, batch: ViewsBatch) -> dict[str, LossTerm]:
        """Returns the loss of stage 2, which trains with all titles equally likely.

        Stage 1 is always right on its training samples, so its scores would teach the corrector to
        ignore the actors.
        """
        config, catalogue, seed = self.config, corrector.catalogue, batch.seed
        title = jnp.where(batch.labelled[TITLE], class_of(batch.labels[TITLE]), -1)
        title = jnp.where(catalogue.cast_of(title)[1] > 0, title, -1)
        actors = catalogue.rarest_first(batch.ids["actors"])[:, : config.actors]
        title, actors = draw_question(config, catalogue, title, actors, seed)
        candidates = distinct(randint(seed, Stream.CANDIDATES, config.candidates, catalogue.titles))
        flat = Prior(jnp.full((len(seed), 1), 1 / catalogue.titles))
        correction = correct(corrector, flat, candidates, actors, config.training_reach)
        terms = {TITLE: LossTerm(correction.ranking.cross_entropy(title), jnp.ones(len(seed)))}
        if config.tokens == "learned":
            terms["masked"] = corrector.masked_node_loss(correction.graph, seed)
        return _masked(terms, batch.example >= 0)

    @nn.nowrap
    def loss(self, outputs: Outputs, batch: ViewsBatch, context: Context) -> dict[str, LossTerm]:
        """Returns the terms that `__call__` made, since they need the weights."""
        return outputs["losses"]

    @nn.nowrap
    def inputs_to_normalize(self, batch: ViewsBatch) -> dict[str, tuple[Array, Array]]:
        return view_tokens(batch) if self.config.tagger and self.config.standardize else {}

    @classmethod
    def create(
        cls, config: FilmTaggerConfig, spec: BatchSpec, backend: Backend, sources: Sources
    ) -> Self:
        schema = spec.schema
        if not (config.tagger or config.corrector):
            raise UserError(
                "model.tagger and model.corrector are both false. Keep one of the stages."
            )
        if config.tagger and not schema.views:
            raise UserError(
                "The dataset has no images or texts to tag. Train the preset "
                "film_tagger/corrector, or set model.tagger=false."
            )
        if config.corrector and not ("cast" in schema.tables and TITLE in schema.labels):
            raise UserError(
                "The corrector needs the label group 'title' and a catalogue of casts. Prepare the "
                "dataset with catalogue=FILE, or set model.corrector=false."
            )
        if not config.tagger and len(schema.labels) > 1:
            raise UserError("The corrector alone names only titles. Set data.labels=title.")
        if TITLE in schema.labels and schema.labels[TITLE].multi:
            raise UserError("A sample has one 'title'. Rename that label group, which has several.")
        return cls(config, spec, backend)

    @classmethod
    def is_head(cls, path: tuple[str, ...]) -> bool:
        if path[0] == "corrector":  # its head scores any title, and only its table names them
            return path[1] == "table"
        return path[1].startswith(("head", "centres", "calibration"))

    @classmethod
    def stages(cls, config: FilmTaggerConfig) -> tuple[Stage, ...]:
        stages = []
        if config.tagger:
            stages.append(Stage(1 - config.corrector_share, frozen=("corrector",)))
        if config.corrector:
            stages.append(Stage(config.corrector_share, frozen=("tagger",)))
        return tuple(stages)

    @classmethod
    def fit(
        cls, config: FilmTaggerConfig, spec: BatchSpec, labels: LabelCounts, records: object
    ) -> dict[str, np.ndarray]:
        """Returns the catalogue's arrays, and the titles that stage 1 has classes for."""
        schema = spec.schema
        buffers = catalogue_arrays(schema.tables) if config.corrector else {}
        if config.tagger and TITLE in schema.labels and len(sampled := _sampled_titles(schema)):
            columns = np.full(len(schema.labels[TITLE].names), -1, np.int32)
            columns[sampled] = np.arange(len(sampled))
            buffers["sampled"], buffers["slots"] = sampled.astype(np.int32), columns
            buffers["title_counts"] = labels[TITLE].sum(0)[sampled].astype(np.int32)
        return buffers

    @classmethod
    def couples_batch(cls, config: FilmTaggerConfig) -> bool:
        return config.tagger and config.similarity == "triplet"

    @classmethod
    def metrics(cls, scores: Any, truth: np.ndarray, group: LabelGroup) -> Metrics:
        return tagging_metrics(scores, truth, group.multi)

    @classmethod
    def extra_metrics(cls, inferred: dict[str, Any]) -> Metrics:
        return extra_metrics(inferred)

    @classmethod
    def explain(
        cls, config: FilmTaggerConfig, spec: BatchSpec, example: Example
    ) -> Sequence[Figure]:
        return explain(config, spec, example)


def _sampled_titles(schema: Schema) -> np.ndarray:
    """Returns the titles that have samples. Stage 1's cost follows them, not the catalogue."""
    return schema.tables.get("sampled", np.arange(len(schema.labels[TITLE].names)))


def _baseline_answers(correction: Correction, has_tagger: bool) -> dict[str, Array]:
    """Returns the title that each simpler method names, for `extra_metrics`."""
    prior, titles, _ = correction.ranking
    uncorrected = Ranking.from_prior(prior, titles)
    has_most_hits = correction.hits == correction.hits.max(-1, keepdims=True)
    rankings = {"tagger": uncorrected} if has_tagger else {}
    rankings["rule"] = Ranking(
        prior, titles, jnp.where(has_most_hits, uncorrected.logits, -jnp.inf)
    )
    rankings["evidence"] = correction.by_evidence
    return {method: ranking.top_k(1)[0][:, 0] for method, ranking in rankings.items()}


def _masked(terms: dict[str, LossTerm], mask: Bool[Array, " batch"]) -> dict[str, LossTerm]:
    """Returns the terms with no weight for the examples outside `mask`."""
    return {
        name: LossTerm(values, weights * mask.reshape(-1, *[1] * (weights.ndim - 1)))
        for name, (values, weights) in terms.items()
    }
