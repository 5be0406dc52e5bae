"""Dual-Glance in the order of the paper: the first glance, the context, and the second glance."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from jaxsocial.core.backend import Backend
from jaxsocial.core.boxes import iou
from jaxsocial.core.rng import hash32
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.records import LabelGroup, Record
from jaxsocial.data.spec import BatchSpec
from jaxsocial.layers.dense import Dense
from jaxsocial.layers.filled import map_filled
from jaxsocial.layers.pooling import dropout, masked_pool
from jaxsocial.metrics import Metrics
from jaxsocial.models.base import Context, LabelCounts, LossTerm, Model, Outputs, Stage
from jaxsocial.models.dual_glance import inputs, sampling
from jaxsocial.models.dual_glance.config import (
    FIRST_GROUPS,
    SECOND_GROUPS,
    DualGlanceConfig,
    backbones,
    check,
    is_staged,
)
from jaxsocial.models.dual_glance.explain import explain, metrics
from jaxsocial.models.dual_glance.relative import relative_geometry
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.fine_tuning import Backbone, pretrained_groups
from jaxsocial.plugins.source import Sources

Top = Float[Array, "images pairs width"]  # the paper's v_top
Logits = Float32[Array, "images pairs classes"]
Mask = Bool[Array, "images slots"]
Seeds = UInt32[Array, " images"] | None  # None: no dropout

MIN_CHUNK = 32  # pairs that are scored together outside training


class Images(NamedTuple):
    """What all pairs of an image share. Each frame of a batch is an image."""

    boxes: Float32[Array, "images slots 4"]
    geometry: Float32[Array, "images slots features"]
    people: Float[Array, "images people features"] | None
    whole: dict[str, Float[Array, "images features"]]  # the parts `image` and `scene`
    regions: Float[Array, "images slots width"] | None  # None: no second glance


class Pairs(NamedTuple):
    """Ordered pairs of people, and the features of their union boxes."""

    slots: Int32[Array, "images pairs 2"]
    union: Float[Array, "images pairs features"] | None


class FirstGlance(nn.Module):
    """Looks at the pair: both people, their union and the geometry of their boxes."""

    config: DualGlanceConfig
    classes: int
    backend: Backend

    @nn.compact
    def __call__(
        self,
        appearance: dict[str, Float[Array, "images pairs _"]],
        geometry: Float32[Array, "images pairs features"] | None,
        seed: Seeds,
    ) -> tuple[Top, Logits]:
        """Returns v_top and S1."""
        config, parts = self.config, dict(appearance)
        if geometry is not None:
            project = nn.Dense(config.box_width, precision="highest", name="boxes")
            parts["boxes"] = nn.relu(project(geometry))
        for layer in range(config.layers):
            dense = Dense(config.width, self.backend, backward="rows", name=f"layer{layer}")
            top = nn.relu(dense(parts))
            parts = {"kernel": top}
        x = top if seed is None else dropout(top, config.dropout, seed, stream=0)
        head = nn.Dense(self.classes, dtype=self.backend.dtype, name="head")
        return top, head(x).astype(jnp.float32)


class Regions(nn.Module):
    """Embeds the boxes of an image, once for all its pairs."""

    config: DualGlanceConfig
    backend: Backend

    @nn.compact
    def __call__(
        self,
        appearance: Float[Array, "images slots _"] | None,
        geometry: Float32[Array, "images slots features"],
    ) -> Float[Array, "images slots width"]:
        """Returns each v_i. With `relative`, the second glance adds to it and applies the ReLU."""
        config, regions = self.config, jnp.zeros((), self.backend.dtype)
        if appearance is not None:
            if config.context_backbone.name and appearance.shape[-1] == config.width:
                regions += appearance  # the backbone's last layer, as in the paper
            else:
                dense = Dense(config.width, self.backend, backward="rows", name="appearance")
                regions += dense({"kernel": appearance})
        if appearance is None or config.relative:
            project = nn.Dense(config.width, precision="highest", name="boxes")
            regions += project(geometry).astype(self.backend.dtype)
        return regions if config.relative else nn.relu(regions)


def context_regions(
    pairs: Int32[Array, "images pairs 2"],
    pair_boxes: Float32[Array, "images pairs 2 4"],
    boxes: Float32[Array, "images slots 4"],
    mask: Mask,
    tau: float | Array,
) -> Bool[Array, "images pairs slots"]:
    """Returns R = {c : max(IoU(c, b1), IoU(c, b2)) < tau}, without the two people themselves."""
    is_apart = iou(pair_boxes[..., None, :], boxes[:, None, None]) < tau
    is_other = pairs[..., None] != jnp.arange(mask.shape[-1])
    return mask[:, None] & (is_apart & is_other).all(2)


class SecondGlance(nn.Module):
    """Looks at the context regions, with attention that the first glance steers."""

    config: DualGlanceConfig
    classes: int

    @nn.compact
    def __call__(
        self,
        regions: Float[Array, "images slots width"],
        in_context: Bool[Array, "images pairs slots"],
        top: Top | None,
        relations: Float32[Array, "images pairs slots features"] | None,
    ) -> tuple[Logits, Float32[Array, "images pairs slots"]]:
        """Returns alpha S2, and each region's attention."""
        width, dtype, v = self.config.width, regions.dtype, regions[:, None]
        if relations is not None:  # ours
            project = nn.Dense(width, use_bias=False, dtype=dtype, name="relations")
            v = nn.relu(v + project(relations))
        attention = in_context.astype(jnp.float32)
        if self.config.attention:
            h = v
            if top is not None:
                w = self.param("w", nn.initializers.ones, (width,))
                h = nn.relu(v + (w * top).astype(dtype)[:, :, None])
            gate = self.param("gate", nn.initializers.normal(0.1 / width**0.5), (width,))
            bias = self.param("gate_bias", nn.initializers.zeros, ())
            attention *= nn.sigmoid((h * gate).sum(-1) + bias)

        # It starts at zero, so this glance changes no probability until it has trained.
        head = self.param("head", nn.initializers.zeros, (width, self.classes))
        bias = self.param("head_bias", nn.initializers.zeros, (self.classes,))
        # W (a v) = a (W v), and W v is the same for all pairs of an image.
        s = attention[..., None] * (v @ head.astype(dtype)) + bias
        s2 = _log1p_sum_exp(s, in_context[..., None])
        return self.param("alpha", nn.initializers.ones, ()) * s2, attention


class DualGlance(Model):
    """Names the relation of each pair of people (Li et al., 2017).

    Outside training it also gives the `first_glance`'s scores, the `pair_embeddings` (v_top) and
    each pair's `attention` over the regions.

    Attributes:
        parts: what the first glance sees.
    """

    config: DualGlanceConfig
    parts: tuple[str, ...] = ()

    Config = DualGlanceConfig
    levels = ("pair",)
    param_groups = FIRST_GROUPS + SECOND_GROUPS

    def setup(self) -> None:
        config = self.config
        classes = sum(len(group.names) for group in self.spec.schema.labels.values())
        self.first = FirstGlance(config, classes, self.backend)
        self.regions = Regions(config, self.backend)
        self.second = SecondGlance(config, classes)
        for group, backbone in backbones(config).items():
            setattr(self, group, Backbone(backbone, self.backend))

    def __call__(self, batch: SceneBatch, context: Context) -> Outputs:
        if context.training:
            return self.score_drawn_pairs(batch, context)
        return self.score_all_pairs(batch, context)

    def glances(
        self, images: Images, mask: Mask, pairs: Pairs, seed: Seeds = None
    ) -> dict[str, Array]:
        """Returns `top` (v_top), `first` (S1), `second` (alpha S2) and `attention` of each pair."""
        config, slots, results = self.config, jnp.maximum(pairs.slots, 0), {}

        def gather(x: Float[Array, "images slots _"]) -> Float[Array, "images pairs 2 _"]:
            return x.at[np.arange(len(x))[:, None, None], slots].get(mode="promise_in_bounds")

        def side_by_side(x: Float[Array, "images slots _"]) -> Float[Array, "images pairs _"]:
            return gather(x).reshape(*slots.shape[:2], -1)

        pair_boxes, top, geometry, relations = gather(images.boxes), None, None, None
        box1, box2 = jnp.unstack(pair_boxes, axis=2)
        if config.first_glance:
            appearance = {k: x[:, None].repeat(slots.shape[1], 1) for k, x in images.whole.items()}
            if images.people is not None:
                appearance["people"] = side_by_side(images.people)
            if pairs.union is not None:
                appearance["union"] = pairs.union
            if "boxes" in self.parts:
                geometry = side_by_side(images.geometry)
                if config.relative:
                    geometry = jnp.concatenate([geometry, relative_geometry(box1, box2)], axis=-1)
            top, results["first"] = self.first(appearance, geometry, seed)
            results["top"] = top
        if images.regions is not None:
            in_context = context_regions(slots, pair_boxes, images.boxes, mask, config.tau)
            if config.relative:
                boxes = images.boxes[:, None]
                each = [relative_geometry(box[:, :, None], boxes) for box in (box1, box2)]
                relations = jnp.concatenate(each, axis=-1)
            second = self.second(images.regions, in_context, top, relations)
            results["second"], results["attention"] = second
        return results

    def embed(
        self, batch: SceneBatch, context: Context, with_regions: bool
    ) -> tuple[Images, Mask, Pairs]:
        """Returns the arguments of `glances`."""
        assert batch.pairs is not None
        parts = (*self.parts, "regions") if with_regions else self.parts
        if networks := {group: getattr(self, group) for group in backbones(self.config)}:
            features = inputs.from_pixels(batch, parts, networks, self.spec.people)
        else:
            features = inputs.from_features(batch, parts, context.stats, self.backend.dtype)
        geometry = inputs.box_geometry(batch, self.config, self.spec)
        geometry = context.stats["boxes"].standardize(geometry)

        features = {part: _merge_frames(x) for part, x in features.items()}
        geometry, boxes = _merge_frames(geometry), _merge_frames(inputs.masked_boxes(batch))
        regions = self.regions(features.get("regions"), geometry) if with_regions else None
        whole = {part: x for part, x in features.items() if part in ("image", "scene")}
        images = Images(boxes, geometry, features.get("people"), whole, regions)
        pairs = Pairs(_merge_frames(batch.pairs), features.get("union"))
        return images, _merge_frames(batch.mask), pairs

    def score_drawn_pairs(self, batch: SceneBatch, context: Context) -> Outputs:
        """Scores a balanced draw of pairs, with the glances that the training stage needs."""
        config, staged = self.config, is_staged(self.config)
        first_alone, first_frozen = staged and context.stage == 0, staged and context.stage != 0
        drawn = sampling.draw_pairs(batch, context.buffers, config.pairs)
        batch = sampling.with_pairs(batch, drawn)
        embedded = self.embed(batch, context, config.second_glance and not first_alone)
        seed = None if first_frozen else _image_seeds(batch)
        results = _split_frames(self.glances(*embedded, seed), batch)
        return {"logits": self.sum_glances(results), "drawn": drawn}

    def score_all_pairs(self, batch: SceneBatch, context: Context) -> Outputs:
        """Scores every pair, as the mean of its two orders."""
        assert batch.pairs is not None
        is_pair = batch.pairs[..., 0] >= 0
        images, mask, pairs = self.embed(batch, context, self.config.second_glance)
        seed = None if context.deterministic else _image_seeds(batch)
        results = self.average_orders(images, mask, pairs, seed, ("first", "second", "attention"))
        if self.config.first_glance:  # a separate pass, which the compiler drops if it is unused
            without_regions = images._replace(regions=None)
            results |= self.average_orders(without_regions, mask, pairs, None, ("top",))
        results = _split_frames(results, batch)

        outputs: Outputs = {"logits": self.sum_glances(results)}
        outputs["scores"] = jax.tree.map(nn.softmax, outputs["logits"])
        if self.config.first_glance:
            outputs["first_glance"] = jax.tree.map(nn.softmax, self.split_logits(results["first"]))
            outputs["pair_embeddings"] = results["top"]
            outputs["embedding"] = masked_pool(results["top"], is_pair, (1, 2))
        else:
            regions = _split_frames(images.regions, batch)
            outputs["embedding"] = masked_pool(regions, batch.mask, (1, 2))
        if self.config.second_glance:
            outputs["attention"] = results["attention"]
        return outputs

    @nn.nowrap
    def sum_glances(self, results: dict[str, Array]) -> dict[str, Array]:
        """Returns S = S1 + alpha S2 for each label group."""
        return self.split_logits(jnp.add(results.get("first", 0), results.get("second", 0)))

    def average_orders(
        self, images: Images, mask: Mask, pairs: Pairs, seed: Seeds, keys: Sequence[str]
    ) -> dict[str, Array]:
        """Returns these `keys` of `glances`, averaged over the two orders of each pair.

        Most pair slots are padding, so only the filled ones are computed.
        """
        image_count, max_pairs = pairs.slots.shape[:2]
        # This call makes the weights and gives the shapes. The compiler drops its work.
        widths = {k: x.shape[-1] for k, x in self.glances(images, mask, pairs).items() if k in keys}

        def score(differentiable: Any, fixed: Any, indices: Array) -> Array:
            (params, images, union), (mask, slots, seed, settings) = differentiable, fixed
            image, pair = jnp.divmod(indices, max_pairs)
            low, high = slots[image, pair].min(-1), slots[image, pair].max(-1)
            both_orders = Pairs(
                jnp.stack([low, high, high, low], axis=-1).reshape(-1, 2, 2),
                None if union is None else union[image, pair][:, None].repeat(2, axis=1),
            )
            if seed is not None:  # each pair gets its own dropout mask
                seed = jnp.where(seed[image] == 0, 0, hash32(seed[image], pair.astype("u4")) | 1)
            network = self.clone(parent=None, config=replace(self.config, **settings))
            shared = jax.tree.map(lambda x: x[image], (images, mask))
            results: Any = network.apply(
                {"params": params}, *shared, both_orders, seed, method="glances"
            )
            return jnp.concatenate([results[key].mean(1) for key in widths], axis=-1)

        settings = {"tau": self.config.tau, "dropout": self.config.dropout}  # these may be traced
        differentiable = self.variables["params"], images, pairs.union
        fixed = jax.tree.map(jnp.asarray, (mask, pairs.slots, seed, settings))
        filled, chunk = pairs.slots[..., 0].ravel() >= 0, max(image_count, MIN_CHUNK)
        joined = map_filled(score, chunk, differentiable, fixed, filled, self.backend)
        ends = np.cumsum([*widths.values()])
        parts = jnp.split(joined.reshape(image_count, max_pairs, -1), ends[:-1], axis=-1)
        return dict(zip(widths, parts, strict=True))

    @nn.nowrap
    def loss(self, outputs: Outputs, batch: SceneBatch, context: Context) -> dict[str, LossTerm]:
        """Returns the cross-entropy of the drawn pairs or, outside training, of all pairs."""
        terms, drawn = {}, outputs.get("drawn")
        for name, logits in outputs["logits"].items():
            labels, weights = batch.labels[name], batch.labelled[name].astype(jnp.float32)
            if drawn is not None:
                labels = jnp.take_along_axis(labels, drawn.indices[..., None], axis=2)
                weights = jnp.take_along_axis(weights, drawn.indices, axis=2)
                weights *= drawn.frame_weights[..., None]
            terms[name] = self.label_loss(name, logits, labels, weights, context)
        return terms

    @nn.nowrap
    def inputs_to_normalize(self, batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
        """Returns the geometry of the boxes, and all stored features."""
        geometry = inputs.box_geometry(batch, self.config, self.spec)
        return {"boxes": (geometry, batch.mask), **inputs.stored_features(batch)}

    @classmethod
    def create(
        cls, config: DualGlanceConfig, spec: BatchSpec, backend: Backend, sources: Sources
    ) -> Self:
        check(config)
        return cls(config, spec, backend, inputs.first_parts(config, spec))

    @classmethod
    def stages(cls, config: DualGlanceConfig) -> tuple[Stage, ...]:
        """Trains the first glance alone, and then the second while the first is frozen."""
        frozen = tuple(group for group, backbone in backbones(config).items() if not backbone.share)
        if not is_staged(config):
            return (Stage(frozen=frozen),)
        return (
            Stage(config.first_share, frozen=SECOND_GROUPS + frozen),
            Stage(1 - config.first_share, frozen=FIRST_GROUPS + frozen),
        )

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


def _log1p_sum_exp(s: Float32[Array, "... slots classes"], mask: Array) -> Array:
    """Returns log(1 + sum exp s) over the masked slots, without overflow."""
    s = jnp.where(mask, s, -jnp.inf)
    peak = jax.lax.stop_gradient(s.max(-2, initial=0))
    return peak + jnp.log(jnp.exp(-peak) + jnp.exp(s - peak[..., None, :]).sum(-2))


def _image_seeds(batch: SceneBatch) -> UInt32[Array, " images"]:
    return jnp.repeat(batch.seed, batch.mask.shape[1])


def _merge_frames(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])


def _split_frames(tree: Any, batch: SceneBatch) -> Any:
    return jax.tree.map(lambda x: x.reshape(*batch.mask.shape[:2], *x.shape[1:]), tree)
