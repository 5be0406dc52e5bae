"""The two stages as one network."""

from collections.abc import Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsocial.core.backend import Backend
from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.layers.losses import probabilities
from jaxsocial.metrics import Metrics
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.metrics.tagging import TOP, tagging_metrics
from jaxsocial.models.base import Context, LabelCounts, LossTerm, Model, Stage
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.film_tagger.catalogue import Catalogue, catalogue_arrays, distinct, take
from jaxsocial.models.film_tagger.chance import Stream, integers
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig
from jaxsocial.models.film_tagger.corrector import Corrector
from jaxsocial.models.film_tagger.explain import explain, extra_metrics
from jaxsocial.models.film_tagger.objective import class_of, tagging_terms
from jaxsocial.models.film_tagger.ranking import Prior, Ranking, correct, question, uncorrected
from jaxsocial.models.film_tagger.tagger import Tagged, Tagger, title_probabilities, tokens_of
from jaxsocial.plugins.source import Sources

MAX_DENSE = 1000  # titles; of more, only the best are kept


def sampled_titles(schema: Schema) -> np.ndarray:
    """Those that stage 1 has a class for. Its cost follows them, and not the catalogue."""
    return schema.tables.get("sampled", np.arange(len(schema.labels[TITLE].names)))


def _only(terms: dict[str, LossTerm], examples: Array) -> dict[str, LossTerm]:
    """Returns the terms with no weight for all but the masked `examples`."""
    return {
        name: LossTerm(values, (weights.T * examples).T)
        for name, (values, weights) in terms.items()
    }


class FilmTagger(Model):
    config: FilmTaggerConfig

    Config = FilmTaggerConfig
    reads_views = True
    param_groups = ("tagger", "corrector")

    @nn.compact
    def __call__(self, batch: ViewsBatch, context: Context) -> dict[str, Any]:
        stats = dict(context.stats)
        config, groups = self.config, self.spec.schema.labels
        corrector = self.corrector(context) if config.corrector else None
        if context.training and corrector and (context.stage or not config.tagger):
            return {"losses": self.correction_terms(corrector, batch)}
        tagged = self.tag(batch, stats) if config.tagger else None
        if context.training and tagged:
            return {"losses": tagging_terms(self, tagged, batch, context)}

        outputs: dict[str, Any] = {"logits": {}, "scores": {}, "losses": {}}
        outputs["measured"] = {"features": {}}
        for name, level in tagged.levels.items() if tagged else ():
            multi = groups[name].multi
            if name != TITLE:
                outputs["scores"][name] = probabilities(level.logits, multi=multi)
                outputs["logits"][name] = level.logits
                outputs["losses"][name] = self.label_loss(
                    name, level.logits, batch.labels[name], batch.labelled[name], context
                )
            if not multi:
                features = jnp.concatenate([level.features, level.similar], axis=1)
                outputs["measured"]["features"][name] = features
        if TITLE in groups:
            self.name_titles(outputs, *self.prior(tagged, batch, context), batch, corrector)
        if tagged:
            outputs["embedding"] = tagged.embedding
        if not context.deterministic:
            # A user's own loop trains both stages at once, on the examples that have a seed.
            terms = tagging_terms(self, tagged, batch, context) if tagged else {}
            if corrector:
                corrections = self.correction_terms(corrector, batch)
                terms |= {f"corrector/{name}": term for name, term in corrections.items()}
            trains = batch.seed != 0
            outputs["losses"] = _only(outputs["losses"], ~trains) | _only(terms, trains)
        return outputs

    def tag(self, batch: ViewsBatch, stats: dict[str, FeatureStats]) -> Tagged:
        schema = self.spec.schema
        sizes = {
            name: len(sampled_titles(schema) if name == TITLE else group.names)
            for name, group in schema.labels.items()
        }
        classes = tuple((name, size) for name, size in sizes.items() if size)
        return Tagger(self.config, classes, self.backend.dtype, name="tagger")(batch, stats)

    def corrector(self, context: Context) -> Corrector:
        catalogue = Catalogue.of(self.spec.schema.tables, context.buffers)
        return Corrector(self.config, catalogue, self.backend.dtype, name="corrector")

    def prior(
        self, tagged: Tagged | None, batch: ViewsBatch, context: Context
    ) -> tuple[Prior, Array]:
        """Stage 1's view of the titles, and its candidates."""
        config, buffers, rows = self.config, context.buffers, len(batch.example)
        titles, count = len(self.spec.schema.labels[TITLE].names), max(config.candidates, *TOP)
        first = jnp.tile(jnp.arange(min(count, titles)), (rows, 1))  # so that enough are ranked
        if tagged is None or TITLE not in tagged.levels:
            return Prior(jnp.full((rows, 1), 1 / titles)), first
        # Good and Turing: a new title is about as likely as one that training shows just once.
        counts = buffers["title_counts"]
        once = jnp.minimum((counts == 1).sum() / jnp.maximum(counts.sum(), 1), 0.9)
        unshown = jnp.maximum(config.unshown, once) * (config.corrector and config.evidence)
        shown = (1 - unshown) * (tagged.has_view & counts.any())[:, None]
        more = shown * title_probabilities(
            tagged.levels[TITLE].logits, tagged.calibration, counts > 0
        )
        chance, slots = jax.lax.top_k(more, min(count, len(counts)))
        best = jnp.where(chance > 0, take(buffers["sampled"], slots), -1)
        offered = distinct(jnp.concatenate([best, first], axis=1))
        return Prior((1 - shown) / titles, more, buffers["slots"]), offered

    def name_titles(
        self,
        outputs: Any,
        prior: Prior,
        offered: Array,
        batch: ViewsBatch,
        corrector: Corrector | None,
    ) -> None:
        config, titles = self.config, len(self.spec.schema.labels[TITLE].names)
        ranking = uncorrected(prior, offered)
        if corrector:
            actors = batch.ids["actors"]
            correction = correct(corrector, prior, offered, actors, config.reach)
            ranking, by_evidence, hits, _, outputs["embedding"] = correction
            plain = uncorrected(prior, ranking.titles)
            most = jnp.where(hits == hits.max(-1, keepdims=True), plain.logits, -jnp.inf)
            simpler: dict[str, Ranking] = {"tagger": plain} if config.tagger else {}
            simpler |= {"rule": plain._replace(logits=most), "evidence": by_evidence}
            outputs["measured"]["answers"] = {k: r.best(1)[0][:, 0] for k, r in simpler.items()}

        candidates, logits = ranking.best(min(max(TOP), titles))
        after = jnp.exp(logits)
        outputs |= {"candidates": candidates, "before": prior.of(candidates), "after": after}
        if corrector:
            support = corrector.catalogue.billing(candidates, actors) >= 0
            outputs |= {"actors": actors, "support": support}
        dense = titles <= MAX_DENSE
        outputs["logits"][TITLE] = logits = ranking.dense(titles) if dense else logits
        outputs["scores"][TITLE] = nn.softmax(logits) if dense else Ranked(candidates, after)
        errors = ranking.loss(class_of(batch.labels[TITLE]))
        outputs["losses"][TITLE] = LossTerm(errors, batch.labelled[TITLE] * 1.0)

    def correction_terms(self, corrector: Corrector, batch: ViewsBatch) -> dict[str, LossTerm]:
        """The corrector trains with all titles equally likely, and never sees stage 1's scores.

        On training samples those are always right, and would teach it to ignore the actors.
        """
        config, seed = self.config, batch.seed
        catalogue, real = corrector.catalogue, batch.example >= 0
        own = jnp.where(batch.labelled[TITLE], class_of(batch.labels[TITLE]), -1)
        own = jnp.where(catalogue.cast_of(own)[1] > 0, own, -1)
        seen = catalogue.rarest_first(batch.ids["actors"])[:, : config.actors]
        title, actors = question(config, catalogue, own, seen, seed)
        offered = distinct(integers(seed, Stream.OFFERED, config.candidates, catalogue.titles))
        flat = Prior(jnp.full((len(seed), 1), 1 / catalogue.titles))
        corrected = correct(corrector, flat, offered, actors, config.training_reach)
        terms = {TITLE: LossTerm(corrected.ranking.loss(title), real * 1.0)}
        if config.tokens == "learned":
            errors, hidden = corrector.masked_nodes(corrected.graph, seed)
            terms["masked"] = LossTerm(errors, hidden * real[:, None])
        return terms

    @nn.nowrap
    def loss(
        self, outputs: dict[str, Any], batch: ViewsBatch, context: Context
    ) -> dict[str, LossTerm]:
        """The network makes them, since they need its weights and the global batch."""
        return outputs["losses"]

    @nn.nowrap
    def inputs_to_normalize(self, batch: ViewsBatch) -> dict[str, tuple[Array, Array]]:
        return tokens_of(batch) if self.config.tagger and self.config.standardize else {}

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
        first = Stage(1 - config.corrector_share, frozen=("corrector",))
        second = Stage(config.corrector_share, frozen=("tagger",))
        return (first,) * config.tagger + (second,) * config.corrector

    @classmethod
    def fit(
        cls, config: FilmTaggerConfig, spec: BatchSpec, labels: LabelCounts, records: object
    ) -> dict[str, np.ndarray]:
        schema = spec.schema
        buffers = catalogue_arrays(schema.tables) if config.corrector else {}
        if config.tagger and TITLE in schema.labels:
            sampled = sampled_titles(schema)
            slots = np.full(len(schema.labels[TITLE].names), -1)
            slots[sampled] = np.arange(len(sampled))
            own = {
                "sampled": sampled,
                "slots": slots,
                "title_counts": labels[TITLE].sum(0)[sampled],
            }
            buffers |= {name: array.astype(np.int32) for name, array in own.items() if len(sampled)}
        return buffers

    @classmethod
    def couples_batch(cls, config: FilmTaggerConfig) -> bool:
        return config.tagger and config.similarity == "triplet"

    @classmethod
    def metrics(cls, scores: Any, truth: np.ndarray, group: LabelGroup) -> Metrics:
        return tagging_metrics(scores, truth, group.multi)

    @classmethod
    def extra_metrics(cls, inferred: dict[str, Any]) -> Metrics:
        return {**extra_metrics(inferred)}

    @classmethod
    def explain(
        cls, config: FilmTaggerConfig, spec: BatchSpec, example: Example
    ) -> Sequence[Figure]:
        return explain(config, spec, example)
