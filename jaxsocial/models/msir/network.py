"""MSIR in the order of the paper: people's features, the two branches, the heads and the loss.

Both branches reason within a frame. Calls into `boxes_only` and `cues` are ours, and do nothing
with the default settings on a dataset that has appearance.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxsocial import graph
from jaxsocial.core import rng
from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.graph.sub_groups import squash
from jaxsocial.layers import pooling
from jaxsocial.layers.dense import FeatureStats, StandardizedDense
from jaxsocial.layers.operator_layers import ClipGraphs, Mode, MultiScaleOperator
from jaxsocial.layers.pooling import Seeds, masked_pool
from jaxsocial.layers.tracks import number_tracks, track_sums
from jaxsocial.models.base import (
    Context,
    LabelCounts,
    LossTerm,
    Model,
    Outputs,
    Stage,
    further_losses,
)
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.fine_tuning import Backbone, fine_tuning_stages, pretrained_groups
from jaxsocial.models.graph_layers import operator_mode, operator_outputs
from jaxsocial.models.msir import boxes_only
from jaxsocial.models.msir.boxes_only import Mask, Nodes, max_over_people, node_dense
from jaxsocial.models.msir.config import MSIRConfig, Stream
from jaxsocial.models.msir.cues import Frames, People, box_cues
from jaxsocial.models.msir.explain import explain
from jaxsocial.operators.adapter import Operator, choose_operator
from jaxsocial.operators.common import NodeAttrs, node_attrs
from jaxsocial.plugins.source import Sources

Centres = Float32[Array, "batch frames people 2"]  # in frame widths
Adjacency = Float32[Array, "batch frames people people"]

_dropout = partial(pooling.dropout, uniform=rng.uniform)


class SubGroups(nn.Module):
    """The sub-group branch (section 3.2)."""

    config: MSIRConfig
    backend: Backend

    @nn.compact
    def __call__(
        self, x: Nodes, centres: Centres, centre_stats: FeatureStats, mask: Mask, kept: Mask
    ) -> tuple[Nodes, Outputs]:
        """Returns each person's state, and the `groups` and `relations` behind it.

        `kept` is `mask` without the nodes that dropout removes from the relation matrix.
        """
        config, backend = self.config, self.backend
        positions = centre_stats.standardize(centres)
        hidden = nn.relu(node_dense(config.position_width, backend, "position")(positions))
        features = x + node_dense(config.width, backend, "position_out")(hidden)
        similarity = graph.cosine_similarities(features, mask)

        by_distance = config.division == "distance"
        affinity = -graph.squared_distances(centres, mask) if by_distance else similarity
        largest = graph.divide_sub_groups(affinity, mask, max(config.scales), config.dilation)
        divisions = {size: largest[..., :size] for size in config.scales}
        relations = self.relation_matrix(similarity, positions, kept)

        gcn = partial(
            graph.sub_group_gcn,
            node_dense(config.width, backend, "between", use_bias=False)(x),
            relations,
            normalize=config.normalize,
            pool_first=config.pool_first,
            unroll=backend.platform != "cpu",
            backend=backend,
        )
        aggregated = jnp.stack([gcn(divisions[size]) for size in config.scales])
        states = nn.relu(node_dense(config.width, backend, "star", use_bias=False)(aggregated))
        groups = {
            f"k={size}": (members[..., None] == jnp.arange(mask.shape[-1])).any(-2)
            for size, members in divisions.items()
        }
        return states.mean(0), {"groups": groups, "relations": relations}

    def relation_matrix(self, similarity: Adjacency, positions: Centres, mask: Mask) -> Adjacency:
        """Returns the relations of equations 1 to 4. A masked node has no row and no column."""
        config = self.config
        if config.relations == "ones":
            return (mask[..., :, None] & mask[..., None, :]).astype(jnp.float32)
        alpha: float | Array = 1.0 if config.relations == "similarity" else 0.0
        if config.relations == "both":
            alpha = squash(self.param("theta", nn.initializers.zeros, ()))
        return graph.relation_matrix(
            similarity, positions, mask, alpha=alpha, threshold=config.threshold
        )


class Individuals(nn.Module):
    """The individual branch (section 3.3). With an `operator` in place of G X W, it is ours."""

    config: MSIRConfig
    backend: Backend
    operator: Operator | None = None

    @nn.compact
    def __call__(
        self, x: Nodes, centres: Centres, mask: Mask, attrs: NodeAttrs, mode: Mode
    ) -> tuple[Nodes, Outputs]:
        """Returns each person's state ReLU(G X W), and the graph G as the output `individual`."""
        near = graph.squared_distances(centres, mask) <= self.config.reach**2
        near &= mask[..., :, None] & mask[..., None, :]
        # A softmax, which needs no shift because a cosine is at most 1.
        adjacency = jnp.where(near, jnp.exp(graph.cosine_similarities(x, mask)), 0)
        adjacency /= jnp.maximum(adjacency.sum(-1, keepdims=True), 1e-6)
        if self.operator is None:
            dense = node_dense(self.config.width, self.backend, "gcn", use_bias=False)
            return nn.relu(dense(adjacency.astype(x.dtype) @ x)), {"individual": adjacency}
        each_frame = (graph.Scale(1, 1),)
        layer = MultiScaleOperator(self.operator, 1, each_frame, None, self.backend, name="graph")
        reasoned = layer(x, ClipGraphs(adjacency[..., None, :], mask, attrs), mode)
        return reasoned.states, {"individual": adjacency, **operator_outputs(reasoned)}


class MSIR(Model):
    """Recognises a group's activity and each person's action (Zhu et al., 2024).

    Besides the usual outputs, it gives the `individual` graph, the `relations` and the `groups`.
    """

    config: MSIRConfig
    operator: Operator | None = None  # None: the paper's G X W

    Config = MSIRConfig
    levels = ("clip", "person")
    param_groups = ("backbone", "inputs", "teams", "individuals", "sub_groups", "head")

    @nn.compact
    def __call__(self, batch: SceneBatch, context: Context) -> Outputs:
        config, batch = self.config, _without_objects(batch, self.spec.people)
        frames = None
        if context.training and config.train_frames and config.train_frames < self.spec.frames:
            frames = boxes_only.sample_frames(batch.mask, config.train_frames, batch.seed)
        appearance = self.embed_appearance(batch, frames, context) if self.reads_appearance else 0
        if not context.deterministic:
            batch = batch._replace(boxes=boxes_only.augment_boxes(batch, config))
        if config.mirror_average and not context.training:  # then there is no appearance
            outputs = self.recognize(0, boxes_only.append_mirror_images(batch), None, context)
            return boxes_only.average_mirror_images(outputs, self.spec.schema.labels)
        return self.recognize(appearance, batch, frames, context)

    def recognize(
        self, appearance: Nodes | int, batch: SceneBatch, frames: Frames, context: Context
    ) -> Outputs:
        """Runs the paper's network on these frames of each clip. `appearance` may be 0."""
        config, mask = self.config, _take_frames(batch.mask, frames)
        x = self.embed(appearance, batch, frames, context)
        centres, attrs = _take_frames(_centres(batch), frames), {}
        if self.operator:
            attrs = node_attrs(batch.boxes, batch.track, batch.mask, self.spec.people)
            attrs = {name: _take_frames(values, frames) for name, values in attrs.items()}

        individuals = Individuals(config, self.backend, self.operator, name="individuals")
        states, outputs = individuals(x, centres, mask, attrs, operator_mode(batch, context))
        outputs["tracks"] = batch.precomputed
        if config.scales:
            kept = mask
            if not context.deterministic:
                kept = drop_nodes(mask, config.node_dropout, batch.seed)
            branch = SubGroups(config, self.backend, name="sub_groups")
            group_states, details = branch(x, centres, context.stats["centre"], mask, kept)
            states += group_states
            outputs |= details
        if config.residual:  # ours
            states += x

        by_max = config.pooling == "max"
        pooled = max_over_people(states, mask) if by_max else masked_pool(states, mask, (2,))
        outputs["embedding"] = masked_pool(pooled, mask.any(2), (1,))
        if not context.deterministic:
            pooled = _dropout(pooled, config.dropout, batch.seed, Stream.GROUP_DROPOUT)
            states = _dropout(states, config.dropout, batch.seed, Stream.PERSON_DROPOUT)
        outputs["logits"], outputs["has_logits"] = self.classify(states, pooled, batch, frames)
        return outputs

    def embed(self, x: Nodes | int, batch: SceneBatch, frames: Frames, context: Context) -> Nodes:
        """Returns each person's feature, from their appearance `x` and their cues."""
        mask = _take_frames(batch.mask, frames)
        if self.reads_geometry:
            x += self.embed_cues(batch, frames, context)
        nodes = jnp.where(mask[..., None], nn.relu(x), 0)
        for layer in range(self.config.team_layers):
            sides = People.from_batch(batch).in_frames(frames).on_the_right
            nodes = boxes_only.TeamLayer(self.backend, name=f"teams_{layer}")(nodes, sides, mask)
        return nodes

    def embed_appearance(self, batch: SceneBatch, frames: Frames, context: Context) -> Nodes:
        """Projects the boxes' features, which come from the backbone or from the dataset."""
        config = self.config
        features: Array | Rows
        if config.backbone.name:
            backbone = Backbone(config.backbone, self.backend, name="backbone")
            images, boxes = _take_frames(batch.images, frames), _take_frames(batch.boxes, frames)
            features = backbone.regions(batch._replace(images=images), boxes)
        else:
            assert batch.box_features is not None
            table, indices = batch.box_features
            features = Rows(table, _take_frames(indices, frames))
        dense = StandardizedDense(config.width, self.backend, name="appearance")
        return dense(features, context.stats.get("appearance"))

    def embed_cues(self, batch: SceneBatch, frames: Frames, context: Context) -> Nodes:
        """Passes the boxes' geometry through an MLP. This is ours."""
        config = self.config
        cues = box_cues(People.from_batch(batch), frames, config)
        cues = context.stats["geometry"].standardize(cues)
        if not context.deterministic:
            cues = _dropout(cues, config.cue_dropout, batch.seed, Stream.CUE_DROPOUT)
        hidden = nn.relu(node_dense(config.width, self.backend, "geometry")(cues))
        return node_dense(config.width, self.backend, "geometry_out")(hidden)

    def classify(
        self,
        states: Nodes,
        pooled: Float[Array, "batch frames width"],
        batch: SceneBatch,
        frames: Frames,
    ) -> tuple[dict[str, Array], Bool[Array, "batch frames slots"]]:
        """Returns the logits, averaged over a clip's frames or along a person's track.

        The second result says which boxes have logits: those whose track appears in `frames`.
        """
        mask, tracks = _take_frames(batch.mask, frames), batch.precomputed

        def sum_along_tracks(values: Array) -> Array:
            values = jnp.where(mask[..., None], values, 0)
            sums = track_sums(values, _take_frames(tracks, frames), tracks)
            return jnp.pad(sums, [(0, 0), (0, 0), (0, self.spec.objects), (0, 0)])

        logits, track_lengths = {}, sum_along_tracks(jnp.ones((*mask.shape, 1)))
        for number, (name, group) in enumerate(self.spec.schema.labels.items()):
            head = nn.Dense(len(group.names), precision="highest", name=f"head_{number}")
            if group.level == "person":
                logits[name] = sum_along_tracks(head(states)) / jnp.maximum(track_lengths, 1)
            else:
                is_soft = self.config.pooling == "soft"
                by_frame = boxes_only.soft_pool(head(states), mask) if is_soft else head(pooled)
                logits[name] = masked_pool(by_frame, mask.any(2), (1,))
        return logits, track_lengths[..., 0] > 0

    @nn.nowrap
    def loss(self, outputs: Outputs, batch: SceneBatch, context: Context) -> dict[str, LossTerm]:
        """Returns equation 9. A person counts once, however many of their boxes have a label."""
        terms, people, tracks = {}, self.spec.people, outputs["tracks"]
        for name, group in self.spec.schema.labels.items():
            logits, labels = outputs["logits"][name], batch.labels[name]
            weights = batch.labelled[name].astype(jnp.float32)
            if group.level == "person":
                logits, labels = logits[:, :, :people], labels[:, :, :people]
                weights = (weights * outputs["has_logits"])[..., :people]
                weights /= jnp.maximum(track_sums(weights, tracks, tracks), 1)
            values, weights = self.label_loss(name, logits, labels, weights, context)
            if group.level == "person":
                values = self.config.action_weight * values
            terms[name] = LossTerm(values, weights)
        return terms | further_losses(outputs)

    @nn.nowrap
    def inputs_to_normalize(self, batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
        """Returns the boxes' centres, and their stored features and cues if those are read."""
        batch = _without_objects(batch, self.spec.people)
        inputs = {"centre": _centres(batch)}
        if self.reads_appearance and batch.box_features is not None:
            inputs["appearance"] = batch.box_features.take()
        if self.reads_geometry:
            inputs["geometry"] = box_cues(People.from_batch(batch), None, self.config)
        return {name: (values, batch.mask) for name, values in inputs.items()}

    @nn.nowrap
    def precompute(self, batch: SceneBatch) -> Int32[Array, "batch frames people"]:
        """Numbers the people's tracks."""
        people = self.spec.people
        return number_tracks(batch.track[..., :people], batch.mask[..., :people])

    @property
    def reads_appearance(self) -> bool:
        """Whether a backbone or stored features describe people."""
        is_available = self.config.backbone.name or self.spec.schema.box_width
        return bool(is_available) and self.config.inputs != "geometry"

    @property
    def reads_geometry(self) -> bool:
        """Whether cues from their boxes describe people."""
        return self.config.inputs == "both" or not self.reads_appearance

    @property
    def keeps_batch_stats(self) -> bool:
        return self.operator is not None and self.operator.has_batch_stats

    @classmethod
    def create(
        cls, config: MSIRConfig, spec: BatchSpec, backend: Backend, sources: Sources
    ) -> Self:
        operator = None
        if config.operator.lower() != "gcn" or config.operator_args:
            sizes = config.width, backend.dtype
            operator = choose_operator(config.operator, config.operator_args, sources, *sizes)
        model = cls(config, spec, backend, operator)
        if config.backbone.name and config.inputs == "geometry":
            raise UserError("model.inputs=geometry reads no pixels. Set model.backbone.name=null.")
        if config.mirror_average and model.reads_appearance:
            raise UserError(
                "model.mirror_average mirrors boxes alone. Set it to false, or "
                "model.inputs=geometry."
            )
        return model

    @classmethod
    def plugins(cls, config: MSIRConfig) -> dict[str, str]:
        return {"model.operator": config.operator}

    @classmethod
    def sample_weights(cls, config: MSIRConfig, labels: LabelCounts) -> np.ndarray | None:
        """Balances the first label group, which is that of the clips where they have one."""
        counts = next(iter(labels.values()))
        return counts @ (1 / np.maximum(counts.sum(0), 1)) if config.balance else None

    @classmethod
    def group_of(cls, name: str) -> str:
        if name.startswith(("appearance", "geometry")):
            return "inputs"
        return name.partition("_")[0] if name.startswith(("teams_", "head_")) else name

    @classmethod
    def reads_features(cls, config: MSIRConfig) -> bool:
        return config.inputs != "geometry"

    @classmethod
    def stages(cls, config: MSIRConfig) -> tuple[Stage, ...]:
        return fine_tuning_stages(config.backbone)

    @classmethod
    def reads_pixels(cls, config: MSIRConfig) -> bool:
        return bool(config.backbone.name)

    @classmethod
    def pretrained(cls, config: MSIRConfig) -> Mapping[str, Callable[[], Any]]:
        return pretrained_groups(backbone=config.backbone)

    @classmethod
    def explain(cls, config: MSIRConfig, spec: BatchSpec, example: Example) -> Sequence[Figure]:
        return explain(config, spec, example)


def drop_nodes(mask: Mask, rate: float | Array, seed: Seeds) -> Mask:
    """Returns `mask` after node dropout, which spares the examples with seed 0."""
    kept = rng.uniform(seed, Stream.NODE_DROPOUT, mask.shape[1:]) >= rate
    return mask & (kept | (seed == 0)[:, None, None])


def _without_objects(batch: SceneBatch, people: int) -> SceneBatch:
    """Returns the people's slots alone, with nothing in the empty ones."""
    mask, features = batch.mask[..., :people], batch.box_features
    if features is not None:
        table, indices = features
        features = Rows(table, jnp.where(mask, indices[..., :people], -1))
    boxes = jnp.where(mask[..., None], batch.boxes[:, :, :people], 0)
    track = batch.track[..., :people]
    return batch._replace(mask=mask, boxes=boxes, track=track, box_features=features)


def _centres(batch: SceneBatch) -> Centres:
    width = jnp.maximum(batch.size[:, 0, None, None, None], 1)
    return (batch.boxes[..., :2] + batch.boxes[..., 2:]) / (2 * width)


def _take_frames(values: Any, frames: Frames) -> Array:
    return values if frames is None else jax.vmap(lambda clip, index: clip[index])(values, frames)
