"""Distributions over all titles of a catalogue, held without an array of them all."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxsocial.models.film_tagger.catalogue import Titles, take

MIN_PROB = 1e-30


class Prior(NamedTuple):
    """Stage 1's probability of every title: a floor for all, and more for those it knows."""

    floor: Float[Array, "batch 1"]
    sampled: Float[Array, "batch sampled"] | None = None  # added for the titles that have samples
    columns: Int32[Array, " titles"] | None = None  # a title's column of `sampled`, or -1

    def of(self, titles: Titles) -> Float[Array, "batch titles"]:
        """Returns the probabilities of these titles, and 0 for padding."""
        prob = self.floor
        if self.sampled is not None and self.columns is not None:
            column = take(self.columns, titles)
            prob += (column >= 0) * jnp.take_along_axis(self.sampled, column, axis=1, mode="clip")
        return jnp.where(titles >= 0, jnp.maximum(prob, MIN_PROB), 0)


class Ranking(NamedTuple):
    """The logits of a few listed titles. Every other title's logit is the log of its prior."""

    prior: Prior
    titles: Titles
    logits: Float[Array, "batch titles"]  # -inf for padding

    @classmethod
    def from_prior(cls, prior: Prior, titles: Titles) -> "Ranking":
        """Returns the ranking that leaves the prior as it is."""
        # The logarithm of an empty slot's 0 would have no finite derivative.
        logits = jnp.log(jnp.where(titles >= 0, prior.of(titles), 1))
        return cls(prior, titles, jnp.where(titles >= 0, logits, -jnp.inf))

    @property
    def log_normalizer(self) -> Float[Array, "batch 1"]:
        """The log-sum-exp of the logits of all titles."""
        unlisted = jnp.maximum(1 - self.prior.of(self.titles).sum(-1, keepdims=True), MIN_PROB)
        logits = jnp.concatenate([self.logits, jnp.log(unlisted)], axis=1)
        return jax.nn.logsumexp(logits, axis=1, keepdims=True)

    def cross_entropy(self, truth: Int32[Array, " batch"]) -> Float[Array, " batch"]:
        """Returns the negative log probability of the true titles."""
        is_truth = self.titles == truth[:, None]
        listed = jnp.where(is_truth, self.logits, 0).sum(-1)
        unlisted = jnp.log(self.prior.of(truth[:, None])[:, 0])
        return self.log_normalizer[:, 0] - jnp.where(is_truth.any(-1), listed, unlisted)

    def top_k(self, k: int) -> tuple[Titles, Float[Array, "batch k"]]:
        """Returns the best listed titles and their log probabilities."""
        logits, indices = jax.lax.top_k(self.logits, k)
        return jnp.take_along_axis(self.titles, indices, axis=1), logits - self.log_normalizer

    def dense(self, count: int) -> Float[Array, "batch count"]:
        """Returns the logits of all `count` titles."""
        rows = len(self.titles)
        logits = jnp.log(self.prior.of(jnp.broadcast_to(jnp.arange(count), (rows, count))))
        columns = jnp.where(self.titles >= 0, self.titles, count)
        return logits.at[jnp.arange(rows)[:, None], columns].set(self.logits, mode="drop")
