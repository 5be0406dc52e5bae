"""The whole network: what it sees of an image, and which pairs it scores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from jaxsocial.core.backend import Backend
from jaxsocial.core.rng import hash32
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.records import LabelGroup, Record
from jaxsocial.data.spec import BatchSpec
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.layers.filled import map_filled
from jaxsocial.layers.pooling import masked_pool
from jaxsocial.metrics import Metrics
from jaxsocial.models.base import Context, LabelCounts, LossTerm, Model, Stage
from jaxsocial.models.dual_glance import geometry, inputs, sampling
from jaxsocial.models.dual_glance.config import (
    FIRST_GROUPS,
    SECOND_GROUPS,
    DualGlanceConfig,
    backbones,
    check,
    is_staged,
    stages,
)
from jaxsocial.models.dual_glance.explain import explain, metrics
from jaxsocial.models.dual_glance.glances import FirstGlance, Regions, SecondGlance
from jaxsocial.models.dual_glance.inputs import first_parts
from jaxsocial.models.dual_glance.sampling import draw_pairs
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.fine_tuning import Backbone, pretrained_groups
from jaxsocial.plugins.source import Sources

LEAST_BLOCK = 32  # pairs that are scored together outside training


class Images(NamedTuple):
    """What all pairs of an image share. Each frame of a batch is an image."""

    boxes: Float32[Array, "images slots 4"]
    mask: Bool[Array, "images slots"]
    numbers: Float32[Array, "images slots numbers"]
    people: Float[Array, "images people features"] | None
    whole: dict[str, Float[Array, "images features"]]
    regions: Float[Array, "images slots width"] | None  # None: no second glance


class Pairs(NamedTuple):
    slots: Int32[Array, "images pairs 2"]
    union: Float[Array, "images pairs features"] | None


class DualGlance(Model):
    config: DualGlanceConfig
    parts: tuple[str, ...] = ()  # that the first glance sees

    Config = DualGlanceConfig
    levels = ("pair",)
    param_groups = FIRST_GROUPS + SECOND_GROUPS

    def setup(self) -> None:
        config, dtype = self.config, self.backend.dtype
        classes = sum(len(group.names) for group in self.spec.schema.labels.values())
        self.first = FirstGlance(config, classes, dtype)
        self.regions = Regions(config, dtype)
        self.second = SecondGlance(config, classes)
        for group, backbone in backbones(config).items():
            setattr(self, group, Backbone(backbone, self.backend))

    def __call__(self, batch: SceneBatch, context: Context) -> dict[str, Any]:
        stats = dict(context.stats)
        config = self.config
        outputs: dict[str, Any] = {}
        assert batch.pairs is not None
        if context.training:
            drawn = draw_pairs(batch, dict(context.buffers), config.pairs)
            batch = inputs.with_pairs(batch, drawn.pairs, drawn.place)
            outputs = {"drawn": drawn.place, "share": drawn.weight}
        first_alone = is_staged(config) and context.stage == 0
        images, pairs = self.look(batch, stats, config.second_glance and not first_alone)
        if context.training:
            first_moves = first_alone or not is_staged(config)
            seed = jnp.repeat(batch.seed, batch.mask.shape[1]) if first_moves else None
            seen = self.glances(images, pairs, seed)
        else:
            seed = None if context.deterministic else jnp.repeat(batch.seed, batch.mask.shape[1])
            seen = self.every_pair(images, pairs, seed, ("first", "second", "attention"))
            if config.first_glance:  # a pass of its own, which the compiler drops if it is unused
                seen |= self.every_pair(images._replace(regions=None), pairs, None, ("top",))

        seen = {key: x.reshape(*batch.mask.shape[:2], *x.shape[1:]) for key, x in seen.items()}
        outputs["logits"] = self.split_logits(jnp.add(seen.get("first", 0), seen.get("second", 0)))
        if context.training:
            return outputs
        outputs["scores"] = jax.tree.map(nn.softmax, outputs["logits"])
        if "first" in seen:
            outputs["first_glance"] = jax.tree.map(nn.softmax, self.split_logits(seen["first"]))
            outputs["pair_embeddings"] = seen["top"]
            outputs["embedding"] = masked_pool(seen["top"], batch.pairs[..., 0] >= 0, (1, 2))
        elif images.regions is not None:
            regions = images.regions.reshape(*batch.mask.shape, -1)
            outputs["embedding"] = masked_pool(regions, batch.mask, (1, 2))
        if "attention" in seen:
            outputs["attention"] = seen["attention"]
        return outputs

    def look(
        self, batch: SceneBatch, stats: dict[str, FeatureStats], at_regions: bool
    ) -> tuple[Images, Pairs]:
        parts = [*self.parts, *["regions"] * at_regions]
        if networks := {group: getattr(self, group) for group in backbones(self.config)}:
            seen = inputs.from_pixels(batch, parts, networks, self.spec.people)
        else:
            seen = inputs.from_features(batch, parts, stats, self.backend.dtype)
        mean, std = stats["boxes"]
        seen["numbers"] = (inputs.box_numbers(batch, self.config, self.spec) - mean) / std
        seen |= {"boxes": inputs.clean_boxes(batch), "mask": batch.mask, "pairs": batch.pairs}
        seen = {key: x.reshape(-1, *x.shape[2:]) for key, x in seen.items()}

        regions = self.regions(seen.get("regions"), seen["numbers"]) if at_regions else None
        whole = {part: x for part, x in seen.items() if part in ("image", "scene")}
        return (
            Images(
                seen["boxes"], seen["mask"], seen["numbers"], seen.get("people"), whole, regions
            ),
            Pairs(seen["pairs"], seen.get("union")),
        )

    def glances(
        self, images: Images, pairs: Pairs, seed: UInt32[Array, " images"] | None = None
    ) -> dict[str, Array]:
        """S1, alpha S2 and the attention of ordered pairs."""
        config, slots, seen = self.config, jnp.maximum(pairs.slots, 0), {}

        def of_both(x: Float[Array, "images slots width"]) -> Float[Array, "images pairs 2 width"]:
            return x.at[np.arange(len(x))[:, None, None], slots].get(mode="promise_in_bounds")

        def side_by_side(x: Array) -> Array:
            return of_both(x).reshape(*slots.shape[:2], -1)

        both, top, numbers, relations = of_both(images.boxes), None, None, None
        one, other = jnp.unstack(both, axis=2)
        if config.first_glance:
            appearance = {k: x[:, None].repeat(slots.shape[1], 1) for k, x in images.whole.items()}
            if images.people is not None:
                appearance["people"] = side_by_side(images.people)
            if pairs.union is not None:
                appearance["union"] = pairs.union
            if "boxes" in self.parts:
                numbers = side_by_side(images.numbers)
                if config.relative:
                    numbers = jnp.concatenate([numbers, 2 * geometry.relation(one, other)], axis=-1)
            top, seen["first"] = self.first(appearance, numbers, seed)
            seen["top"] = top
        if images.regions is not None:
            context = geometry.context_of(slots, both, images.boxes, images.mask, config.tau)
            if config.relative:
                each = [
                    geometry.relation(p[:, :, None], images.boxes[:, None]) for p in (one, other)
                ]
                relations = 2 * jnp.concatenate(each, axis=-1)
            seen["second"], seen["attention"] = self.second(images.regions, context, top, relations)
        return seen

    def every_pair(
        self,
        images: Images,
        pairs: Pairs,
        seed: UInt32[Array, " images"] | None,
        keys: Sequence[str],
    ) -> dict[str, Array]:
        """Returns these `keys` of `glances`, averaged over the two orders of each pair."""
        count, max_pairs = pairs.slots.shape[:2]
        # This call makes the weights and gives the shapes. The compiler drops its work.
        widths = {k: x.shape[-1] for k, x in self.glances(images, pairs).items() if k in keys}

        def score(differentiable: Any, fixed: Any, indices: Array) -> Array:
            (params, images, union), (mask, slots, seed, settings) = differentiable, fixed
            image, pair = jnp.divmod(indices, max_pairs)
            low, high = slots[image, pair].min(-1), slots[image, pair].max(-1)
            both_orders = Pairs(
                jnp.stack([low, high, high, low], axis=-1).reshape(-1, 2, 2),
                None if union is None else union[image, pair][:, None].repeat(2, axis=1),
            )
            if seed is not None:  # each pair gets a dropout mask of its own
                seed = jnp.where(seed[image] == 0, 0, hash32(seed[image], pair.astype("u4")) | 1)
            network = self.clone(parent=None, config=replace(self.config, **settings))
            shared = jax.tree.map(lambda x: x[image], images._replace(mask=mask))
            seen: Any = network.apply(
                {"params": params}, shared, both_orders, seed, method="glances"
            )
            return jnp.concatenate([seen[key].mean(1) for key in widths], axis=-1)

        settings = {"tau": self.config.tau, "dropout": self.config.dropout}  # these may be traced
        differentiable = self.variables["params"], images._replace(mask=None), pairs.union
        fixed = jax.tree.map(jnp.asarray, (images.mask, pairs.slots, seed, settings))
        filled = pairs.slots[..., 0].ravel() >= 0
        if self.backend.custom_gradients:  # most slots are padding, which then costs nothing
            seen = map_filled(score, max(count, LEAST_BLOCK), differentiable, fixed, filled)
        else:
            seen = score(differentiable, fixed, jnp.arange(len(filled)))
            seen = jnp.where(filled[:, None], seen, 0)
        ends = np.cumsum([*widths.values()])
        parts = jnp.split(seen.reshape(count, max_pairs, -1), ends[:-1], axis=-1)
        return dict(zip(widths, parts, strict=True))

    @nn.nowrap
    def loss(
        self, outputs: dict[str, Any], batch: SceneBatch, context: Context
    ) -> dict[str, LossTerm]:
        """Cross-entropy of the pairs that were drawn or, outside training, of all."""
        terms = {}
        for name, logits in outputs["logits"].items():
            labels, weights = batch.labels[name], batch.labelled[name].astype(jnp.float32)
            if (drawn := outputs.get("drawn")) is not None:
                labels = jnp.take_along_axis(labels, drawn[..., None], axis=2)
                weights = jnp.take_along_axis(weights, drawn, axis=2) * outputs["share"][..., None]
            terms[name] = self.label_loss(name, logits, labels, weights, context)
        return terms

    @nn.nowrap
    def inputs_to_normalize(self, batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
        numbers = inputs.box_numbers(batch, self.config, self.spec)
        return {"boxes": (numbers, batch.mask), **inputs.stored_features(batch)}

    @classmethod
    def create(
        cls, config: DualGlanceConfig, spec: BatchSpec, backend: Backend, sources: Sources
    ) -> Self:
        check(config)
        return cls(config, spec, backend, first_parts(config, spec))

    @classmethod
    def stages(cls, config: DualGlanceConfig) -> tuple[Stage, ...]:
        return stages(config)

    @classmethod
    def fit(
        cls,
        config: DualGlanceConfig,
        spec: BatchSpec,
        labels: LabelCounts,
        records: Iterable[Record],
    ) -> dict[str, np.ndarray]:
        return sampling.class_weights(config, labels)

    @classmethod
    def sample_weights(cls, config: DualGlanceConfig, labels: LabelCounts) -> np.ndarray | None:
        return sampling.image_weights(config, labels)

    @classmethod
    def reads_pixels(cls, config: DualGlanceConfig) -> bool:
        return bool(backbones(config))

    @classmethod
    def pretrained(cls, config: DualGlanceConfig) -> Mapping[str, Callable[[], Any]]:
        return pretrained_groups(**backbones(config))

    @classmethod
    def metrics(cls, scores: np.ndarray, truth: np.ndarray, group: LabelGroup) -> Metrics:
        return metrics(scores, truth, group)

    @classmethod
    def explain(
        cls, config: DualGlanceConfig, spec: BatchSpec, example: Example
    ) -> Sequence[Figure]:
        return explain(config, spec, example)
