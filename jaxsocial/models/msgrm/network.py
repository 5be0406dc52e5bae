"""MSGRM from a batch to its loss, in the order of the paper's equations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.graph import cosine_distances, person_object
from jaxsocial.graph.band import Band, reach_of
from jaxsocial.layers.attention import GatedAttention
from jaxsocial.layers.dense import FeatureStats, StandardizedDense
from jaxsocial.layers.geometry import box_geometry
from jaxsocial.layers.lstm import LSTM
from jaxsocial.layers.multi_scale import BuiltGraph, MultiScaleGCN, MultiScaleOperator, Nodes
from jaxsocial.layers.pooling import dropout, masked_pool
from jaxsocial.models.base import Context, Model, Stage
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.fine_tuning import Backbone, fine_tuning_stages, pretrained_groups
from jaxsocial.models.msgrm.appearance import as_changes, with_features_dropped
from jaxsocial.models.msgrm.config import MSGRMConfig, sliding_scales
from jaxsocial.models.msgrm.explain import explain
from jaxsocial.operators.adapter import Builder, Operator, choose_builder, choose_operator
from jaxsocial.operators.common import node_facts
from jaxsocial.plugins.source import Sources

_GROUP_OF = {
    "appearance": "inputs",
    "geometry": "inputs",
    "query": "attention",
    "object_head": "head",
}


class MSGRM(Model):
    config: MSGRMConfig
    operator: Operator | None = None  # None: the GCN
    builder: Builder | None = None  # None: the person-object graph

    Config = MSGRMConfig
    param_groups = ("inputs", "graph", "builder", "lstm", "attention", "head", "backbone")

    @nn.compact
    def __call__(self, batch: SceneBatch, context: Context) -> dict[str, Any]:
        stats = dict(context.stats)
        config = self.config
        classes = [len(group.names) for group in self.spec.schema.labels.values()]
        outputs: dict[str, Any] = {}
        parts, objects = [], None
        if config.backbone.name:
            batch = Backbone(config.backbone, self.backend, name="backbone")(batch)
            batch = batch._replace(precomputed=self.precompute(batch))  # now from features
        batch = as_changes(batch) if config.changes else batch
        if config.feature_dropout:
            batch = with_features_dropped(batch, config.feature_dropout)

        nodes = None if config.inputs == "none" else self.embed(batch, stats)
        sequence = self.read_frames(batch, stats, nodes) if config.lstm else None
        if nodes is not None:
            states, adjacency = self.reason(nodes, batch)
            if adjacency.ndim == 5:  # a band, and not a builder's dense matrix
                outputs["edges"] = adjacency[..., reach_of(adjacency), :]
            people = batch.mask & (jnp.arange(self.spec.slots) < self.spec.people)
            others = batch.mask & ~people
            persons = masked_pool(states, people, (1, 2), config.pooling)
            if self.spec.objects and config.attention:  # equations 5 and 6
                gates = sum(classes) if config.gates == "class" else 1
                attend = GatedAttention(gates, self.backend, name="attention")
                seen = attend(nodes, states, self.query(sequence), people, others)
                outputs["attention"], objects = seen.gates, seen.context
                persons = seen.subjects if config.pooling == "mean" else persons
            elif self.spec.objects:
                objects = masked_pool(states, others, (1, 2))[:, None]
            parts.append(persons)
        if sequence is not None and (config.lstm_in_head or nodes is None):
            parts.append(masked_pool(sequence, batch.frame_mask, (1,)))

        # Equations 7 and 8: a class sees the objects through its own gate.
        pooled = jnp.concatenate(parts, axis=-1)
        shared = dropout(pooled, config.dropout, batch.seed, stream=0)
        logits = nn.Dense(sum(classes), precision="highest", name="head")(shared)
        if objects is not None:
            shape = (config.width, sum(classes))
            kernel = self.param("object_head", nn.initializers.lecun_normal(), shape)
            logits += (dropout(objects, config.dropout, batch.seed, stream=1) * kernel.T).sum(-1)
            pooled = jnp.concatenate([pooled, objects.mean(1)], axis=-1)
        return outputs | {"logits": self.split_logits(logits), "embedding": pooled}

    def embed(self, batch: SceneBatch, stats: dict[str, FeatureStats]) -> Nodes:
        width, total = self.config.width, jnp.zeros((), self.backend.dtype)
        if self.config.inputs != "geometry" and batch.box_features is not None:
            layer = StandardizedDense(width, self.backend, name="appearance")
            table, at = batch.box_features
            rows = Rows(table, jnp.where(batch.mask, at, -1))
            # Rows pass no gradient to their table, and a backbone needs one.
            features = rows.take() if self.config.backbone.name else rows
            total += layer(features, stats.get("appearance"))
        if "geometry" in stats:
            mean, std = stats["geometry"]
            geometry = (self.geometry(batch) - mean) / std
            total += nn.Dense(width, precision="highest", name="geometry")(geometry).astype(
                total.dtype
            )
        return jnp.where(batch.mask[..., None], nn.relu(total), 0)

    def read_frames(
        self, batch: SceneBatch, stats: dict[str, FeatureStats], nodes: Nodes | None
    ) -> Float[Array, "batch frames width"]:
        """The LSTM reads frame features or, in a dataset without them, each frame's mean box."""
        frames = batch.frame_features
        if frames is None:
            assert nodes is not None
            frames = masked_pool(nodes, batch.mask, (2,))
        lstm = LSTM(self.config.width, self.backend, name="lstm")
        return lstm(frames, batch.frame_mask, stats.get("frames"))

    def reason(self, nodes: Nodes, batch: SceneBatch) -> tuple[Nodes, Band]:
        """Equations 3 and 4."""
        config, mask, adjacency = self.config, batch.mask, self.adjacency(batch)
        scales = sliding_scales(config, self.spec.frames)
        facts = node_facts(batch.boxes, batch.track, self.spec.people)
        if self.builder and config.graph:
            build = BuiltGraph(self.builder, name="builder")
            adjacency = build(nodes, mask, facts | {"band": adjacency})
        if self.operator:
            layers = MultiScaleOperator(self.operator, config.layers, scales, name="graph")
            return layers(nodes, adjacency, mask, facts), adjacency
        gcn = MultiScaleGCN(config.layers, scales, config.propagation, self.backend, name="graph")
        return gcn(nodes, adjacency, mask), adjacency

    def adjacency(self, batch: SceneBatch) -> Band:
        """Equations 1 and 2."""
        config = self.config
        if not config.graph:
            return person_object.self_loops(batch.mask)
        track = batch.track[..., : self.spec.people]
        links = person_object.link_people(
            batch.precomputed, track, rule=config.links, tau=config.tau
        )
        return person_object.person_object_graph(links, batch.mask)

    def query(self, sequence: Array | None) -> Float[Array, "batch frames_or_1 1 width"] | None:
        if sequence is None:
            return None
        if self.config.query == "frame":
            return sequence
        flattened = sequence.reshape(len(sequence), 1, -1)
        return nn.Dense(self.config.width, dtype=sequence.dtype, name="query")(flattened)

    @nn.nowrap
    def geometry(self, batch: SceneBatch) -> Float[Array, "batch frames slots features"]:
        return box_geometry(batch.boxes, batch.track, batch.mask, self.spec.people)

    @nn.nowrap
    def inputs_to_normalize(self, batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
        inputs, values = self.config.inputs, {}
        batch = as_changes(batch) if self.config.changes else batch
        if inputs in ("appearance", "both") and batch.box_features is not None:
            values["appearance"] = batch.box_features.take(), batch.mask
        stands_in = inputs == "appearance" and not (values or self.config.backbone.name)
        if inputs in ("geometry", "both") or stands_in:
            values["geometry"] = self.geometry(batch), batch.mask
        if self.config.lstm and batch.frame_features is not None:
            values["frames"] = batch.frame_features, batch.frame_mask
        return values

    @nn.nowrap
    def precompute(self, batch: SceneBatch) -> person_object.Distances:
        """How unlike people of nearby frames look. Without appearance: 0 on a track, else 1."""
        people, reach = self.spec.people, self.config.reach
        if batch.box_features is None or self.config.inputs == "geometry":
            return 1.0 - person_object.same_track(batch.track[..., :people], reach)
        table, at = batch.box_features
        return cosine_distances(Rows(table, at[..., :people]).take(), reach)

    @classmethod
    def create(
        cls, config: MSGRMConfig, spec: BatchSpec, backend: Backend, sources: Sources
    ) -> Self:
        sliding_scales(config, spec.frames)
        has_frames = spec.schema.frame_width or config.backbone.name
        if config.inputs == "none" and not (config.lstm and has_frames):
            raise UserError(
                "model.inputs=none leaves only the LSTM, which needs model.lstm=true and a dataset "
                "with frame features."
            )
        clip = (spec.frames, spec.slots, config.width)
        operator = choose_operator(
            config.operator, config.operator_args, sources, clip, backend.dtype
        )
        builder = choose_builder(
            config.builder, config.builder_args, sources, clip, config.reach, backend.dtype
        )
        return cls(config, spec, backend, operator, builder)

    @classmethod
    def plugins(cls, config: MSGRMConfig) -> dict[str, str]:
        return {"model.operator": config.operator, "model.builder": config.builder}

    @classmethod
    def group_of(cls, name: str) -> str:
        return _GROUP_OF.get(name, name)

    @classmethod
    def is_head(cls, path: tuple[str, ...]) -> bool:
        is_gate = path[0] == "attention" and path[-1] != "query_weight"
        return is_gate or cls.group_of(path[0]) == "head"

    @classmethod
    def stages(cls, config: MSGRMConfig) -> tuple[Stage, ...]:
        return fine_tuning_stages(config.backbone)

    @classmethod
    def reads_pixels(cls, config: MSGRMConfig) -> bool:
        return bool(config.backbone.name)

    @classmethod
    def pretrained(cls, config: MSGRMConfig) -> Mapping[str, Callable[[], Any]]:
        return pretrained_groups(backbone=config.backbone)

    @classmethod
    def explain(cls, config: MSGRMConfig, spec: BatchSpec, example: Example) -> Sequence[Figure]:
        return explain(config, spec, example)
