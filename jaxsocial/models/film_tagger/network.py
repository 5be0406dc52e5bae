"""The two stages as one network."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.layout import Layout
from jaxsocial.data.records import Schema
from jaxsocial.graph.target import Target
from jaxsocial.layers.losses import cross_entropy, probabilities
from jaxsocial.layers.standardized import Moments
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.metrics.tagging import TOP
from jaxsocial.models.contract import Context, Term
from jaxsocial.models.film_tagger.catalogue import Catalogue, distinct, take
from jaxsocial.models.film_tagger.chance import Stream, integers
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig
from jaxsocial.models.film_tagger.corrector import Corrector
from jaxsocial.models.film_tagger.objective import class_of, tagging_terms
from jaxsocial.models.film_tagger.ranking import Prior, Ranking, correct, question, uncorrected
from jaxsocial.models.film_tagger.tagger import Tagged, Tagger, title_probabilities, tokens_of

MOST_DENSE = 1000  # titles; of more, only the best are kept


def sampled_titles(schema: Schema) -> np.ndarray:
    """Those that stage 1 has a class for. Its cost follows them, and not the catalogue."""
    return schema.tables.get("sampled", np.arange(len(schema.labels[TITLE].names)))


class FilmTagger(nn.Module):
    config: FilmTaggerConfig
    layout: Layout
    target: Target

    @nn.compact
    def __call__(
        self, batch: ViewsBatch, moments: dict[str, Moments], context: Context
    ) -> dict[str, Any]:
        config, groups = self.config, self.layout.schema.labels
        if context.training and (context.stage or not config.tagger):
            return {"losses": self.correction_terms(batch, context)}
        tagged = self.tag(batch, moments) if config.tagger else None
        if context.training and tagged:
            return {"losses": tagging_terms(config, groups, tagged, batch, context)}

        outputs: dict[str, Any] = {"scores": {}, "losses": {}, "measured": {"features": {}}}
        for name, level in tagged.levels.items() if tagged else ():
            multi = groups[name].multi
            if name != TITLE:
                outputs["scores"][name] = probabilities(level.logits, multi=multi)
                errors = cross_entropy(level.logits, batch.labels[name], multi=multi)
                outputs["losses"][name] = Term(errors, batch.labelled[name] * 1.0)
            if not multi:
                features = jnp.concatenate([level.features, level.similar], axis=1)
                outputs["measured"]["features"][name] = features
        if TITLE in groups:
            self.name_titles(outputs, *self.prior(tagged, batch, context), batch, context)
        return outputs

    def tag(self, batch: ViewsBatch, moments: dict[str, Moments]) -> Tagged:
        schema = self.layout.schema
        sizes = {
            name: len(sampled_titles(schema) if name == TITLE else group.names)
            for name, group in schema.labels.items()
        }
        classes = tuple((name, size) for name, size in sizes.items() if size)
        return Tagger(self.config, classes, self.target.dtype, name="tagger")(batch, moments)

    def corrector(self, context: Context) -> Corrector:
        catalogue = Catalogue.of(self.layout.schema.tables, context.fitted)
        return Corrector(self.config, catalogue, self.target.dtype, name="corrector")

    def prior(
        self, tagged: Tagged | None, batch: ViewsBatch, context: Context
    ) -> tuple[Prior, Array]:
        """Stage 1's view of the titles, and its candidates."""
        config, fitted, rows = self.config, context.fitted, len(batch.example)
        titles, count = len(self.layout.schema.labels[TITLE].names), max(config.candidates, *TOP)
        first = jnp.tile(jnp.arange(min(count, titles)), (rows, 1))  # so that enough are ranked
        if tagged is None or TITLE not in tagged.levels:
            return Prior(jnp.full((rows, 1), 1 / titles)), first
        # Good and Turing: a new title is about as likely as one that training shows just once.
        counts = fitted["title_counts"]
        once = jnp.minimum((counts == 1).sum() / jnp.maximum(counts.sum(), 1), 0.9)
        unshown = jnp.maximum(config.unshown, once) * (config.corrector and config.evidence)
        shown = (1 - unshown) * (tagged.has_view & counts.any())[:, None]
        more = shown * title_probabilities(tagged, counts > 0)
        chance, slots = jax.lax.top_k(more, min(count, len(counts)))
        best = jnp.where(chance > 0, take(fitted["sampled"], slots), -1)
        offered = distinct(jnp.concatenate([best, first], axis=1))
        return Prior((1 - shown) / titles, more, fitted["slots"]), offered

    def name_titles(
        self, outputs: Any, prior: Prior, offered: Array, batch: ViewsBatch, context: Context
    ) -> None:
        config, titles = self.config, len(self.layout.schema.labels[TITLE].names)
        ranking = uncorrected(prior, offered)
        if config.corrector:
            corrector, actors = self.corrector(context), batch.ids["actors"]
            ranking, by_evidence, hits, _ = correct(corrector, prior, offered, actors, config.reach)
            plain = uncorrected(prior, ranking.titles)
            most = jnp.where(hits == hits.max(-1, keepdims=True), plain.logits, -jnp.inf)
            simpler: dict[str, Ranking] = {"tagger": plain} if config.tagger else {}
            simpler |= {"rule": plain._replace(logits=most), "evidence": by_evidence}
            outputs["measured"]["answers"] = {k: r.best(1)[0][:, 0] for k, r in simpler.items()}

        candidates, after = ranking.best(min(max(TOP), titles))
        outputs |= {"candidates": candidates, "before": prior.of(candidates), "after": after}
        if config.corrector:
            support = corrector.catalogue.billing(candidates, actors) >= 0
            outputs |= {"actors": actors, "support": support}
        dense = titles <= MOST_DENSE
        outputs["scores"][TITLE] = ranking.dense(titles) if dense else Ranked(candidates, after)
        errors = ranking.loss(class_of(batch.labels[TITLE]))
        outputs["losses"][TITLE] = Term(errors, batch.labelled[TITLE] * 1.0)

    def correction_terms(self, batch: ViewsBatch, context: Context) -> dict[str, Term]:
        """The corrector trains with all titles equally likely, and never sees stage 1's scores.

        On training samples those are always right, and would teach it to ignore the actors.
        """
        config, corrector, seed = self.config, self.corrector(context), batch.seed
        catalogue, real = corrector.catalogue, batch.example >= 0
        own = jnp.where(batch.labelled[TITLE], class_of(batch.labels[TITLE]), -1)
        own = jnp.where(catalogue.cast_of(own)[1] > 0, own, -1)
        seen = catalogue.rarest_first(batch.ids["actors"])[:, : config.actors]
        title, actors = question(config, catalogue, own, seen, seed)
        offered = distinct(integers(seed, Stream.OFFERED, config.candidates, catalogue.titles))
        flat = Prior(jnp.full((len(seed), 1), 1 / catalogue.titles))
        corrected = correct(corrector, flat, offered, actors, config.training_reach)
        terms = {TITLE: Term(corrected.ranking.loss(title), real * 1.0)}
        if config.tokens == "learned":
            errors, hidden = corrector.masked_nodes(corrected.graph, seed)
            terms["masked"] = Term(errors, hidden * real[:, None])
        return terms

    @nn.nowrap
    def loss(self, outputs: dict[str, Any], batch: ViewsBatch) -> dict[str, Term]:
        """The network makes them, since they need its weights and the global batch."""
        return outputs["losses"]

    @nn.nowrap
    def standardized(self, batch: ViewsBatch) -> dict[str, tuple[Array, Array]]:
        return tokens_of(batch) if self.config.tagger and self.config.standardize else {}

    @nn.nowrap
    def invariants(self, batch: ViewsBatch) -> None:
        return None
