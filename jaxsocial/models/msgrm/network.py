"""MSGRM from a batch to its loss, in the order of the paper's equations.

The paper labels clips. The heads for people and pairs, in `heads.py`, are ours.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.records import Level
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.graph import Scale, cosine_distances, person_object
from jaxsocial.graph.band import Band, reach_of
from jaxsocial.layers.attention import GatedAttention
from jaxsocial.layers.dense import FeatureStats, StandardizedDense
from jaxsocial.layers.geometry import box_geometry, solitary_geometry
from jaxsocial.layers.lstm import LSTM
from jaxsocial.layers.multi_scale import MultiScaleGCN, Nodes
from jaxsocial.layers.operator_layers import BuiltGraph, ClipGraphs, MultiScaleOperator
from jaxsocial.layers.pooling import dropout, masked_pool
from jaxsocial.models.base import Context, Model, Outputs, Stage
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.fine_tuning import Backbone, fine_tuning_stages, pretrained_groups
from jaxsocial.models.graph_layers import operator_mode, operator_outputs
from jaxsocial.models.msgrm.appearance import as_changes, with_features_dropped
from jaxsocial.models.msgrm.config import MSGRMConfig
from jaxsocial.models.msgrm.explain import explain
from jaxsocial.models.msgrm.heads import PairLayer
from jaxsocial.operators.adapter import Operator, choose_operator
from jaxsocial.operators.builder import Builder, choose_builder
from jaxsocial.operators.common import node_attrs
from jaxsocial.plugins.source import Sources

Frames = Float[Array, "batch frames width"]

_GROUP_OF = {
    "appearance": "inputs",
    "geometry": "inputs",
    "query": "attention",
    "object_head": "head",
    "person_head": "head",
    "pair_head": "head",
    "pairs": "head",
}


class MSGRM(Model):
    """The multi-scale graph reasoning model, which recognises social relations in video.

    Besides the usual outputs, it gives the `edges` within each frame and the objects' `attention`.

    Attributes:
        operator: what replaces the GCN, if anything.
        builder: what replaces the person-object graph, if anything.
    """

    config: MSGRMConfig
    operator: Operator | None = None
    builder: Builder | None = None

    Config = MSGRMConfig
    levels = ("clip", "person", "pair")
    param_groups = ("inputs", "graph", "builder", "lstm", "attention", "head", "backbone")

    @nn.compact
    def __call__(self, batch: SceneBatch, context: Context) -> Outputs:
        config, stats, labels_clips = self.config, context.stats, bool(self.classes("clip"))
        if config.backbone.name:
            batch = Backbone(config.backbone, self.backend, name="backbone")(batch)
            batch = batch._replace(precomputed=self.precompute(batch))  # now from features
        batch = as_changes(batch) if config.changes else batch
        if config.feature_dropout:
            batch = with_features_dropped(batch, config.feature_dropout)

        nodes = None if config.inputs == "none" else self.embed(batch, stats)
        needs_frames = config.lstm and (labels_clips or config.lstm_in_head)
        sequence = self.read_frames(batch, stats, nodes) if needs_frames else None
        states, outputs = (None, {}) if nodes is None else self.reason(nodes, batch, context)
        logits = {}
        if labels_clips:
            outputs |= self.classify_clips(batch, nodes, states, sequence)
            logits = outputs["logits"]
        if self.spec.labels_people:
            assert nodes is not None and states is not None
            outputs.setdefault("embedding", masked_pool(states, self.is_person(batch), (1, 2)))
            logits |= self.classify_people(batch, nodes, states, sequence, stats)
        return outputs | {"logits": {name: logits[name] for name in self.spec.schema.labels}}

    def embed(self, batch: SceneBatch, stats: Mapping[str, FeatureStats]) -> Nodes:
        """Returns each box's node, from its appearance, its geometry or both."""
        width, total = self.config.width, jnp.zeros((), self.backend.dtype)
        if self.config.inputs != "geometry" and batch.box_features is not None:
            layer = StandardizedDense(width, self.backend, name="appearance")
            table, indices = batch.box_features
            rows = Rows(table, jnp.where(batch.mask, indices, -1))
            # Rows pass no gradient to their table, and a backbone needs one.
            features = rows.take() if self.config.backbone.name else rows
            total += layer(features, stats.get("appearance"))
        if "geometry" in stats:
            geometry = stats["geometry"].standardize(self.geometry(batch))
            dense = nn.Dense(width, precision="highest", name="geometry")
            total += dense(geometry).astype(total.dtype)
        return jnp.where(batch.mask[..., None], nn.relu(total), 0)

    def read_frames(
        self, batch: SceneBatch, stats: Mapping[str, FeatureStats], nodes: Nodes | None
    ) -> Frames:
        """Runs the LSTM on frame features or, in a dataset without them, each frame's mean node."""
        frames = batch.frame_features
        if frames is None:
            assert nodes is not None
            frames = masked_pool(nodes, batch.mask, (2,))
        lstm = LSTM(self.config.width, self.backend, name="lstm")
        return lstm(frames, batch.frame_mask, stats.get("frames"))

    def adjacency(self, batch: SceneBatch) -> Band:
        """Returns the person-object graph of equations 1 and 2."""
        config = self.config
        if not config.graph:
            return person_object.self_loops(batch.mask)
        track = batch.track[..., : self.spec.people]
        links = person_object.link_people(
            batch.precomputed, track, rule=config.links, tau=config.tau
        )
        return person_object.person_object_graph(links, batch.mask)

    def reason(self, nodes: Nodes, batch: SceneBatch, context: Context) -> tuple[Nodes, Outputs]:
        """Returns the states of equations 3 and 4, and the outputs that describe the graph."""
        config, backend, people = self.config, self.backend, self.spec.people
        scales = sliding_scales(config, self.spec.frames)
        graphs = ClipGraphs(self.adjacency(batch), batch.mask, {})
        if self.operator or self.builder:
            graphs = graphs._replace(attrs=node_attrs(batch.boxes, batch.track, batch.mask, people))
        if self.builder:
            graphs = BuiltGraph(self.builder, name="builder")(nodes, graphs)
        adjacency, outputs = graphs.adjacency, {}
        if adjacency.ndim == 5:  # a band, and not a builder's dense matrix
            outputs["edges"] = adjacency[..., reach_of(adjacency), :]
        if not self.operator:
            gcn = MultiScaleGCN(config.layers, scales, config.propagation, backend, name="graph")
            return gcn(nodes, adjacency, batch.mask), outputs
        within = None if self.builder else people
        layers = MultiScaleOperator(
            self.operator, config.layers, scales, within, backend, name="graph"
        )
        reasoned = layers(nodes, graphs, operator_mode(batch, context))
        return reasoned.states, outputs | operator_outputs(reasoned)

    def classify_clips(
        self, batch: SceneBatch, nodes: Nodes | None, states: Nodes | None, sequence: Frames | None
    ) -> Outputs:
        """Returns the clips' `logits` and `embedding`, and the objects' `attention`."""
        config, classes = self.config, self.classes("clip")
        parts, objects, outputs = [], None, {}
        if nodes is not None and states is not None:
            people = self.is_person(batch)
            others = batch.mask & ~people
            persons = masked_pool(states, people, (1, 2), config.pooling)
            if self.spec.objects and config.attention:  # equations 5 and 6
                gates = classes if config.gates == "class" else 1
                attend = GatedAttention(gates, self.backend, name="attention")
                attended = attend(nodes, states, self.query(sequence), people, others)
                outputs["attention"], objects = attended.gates, attended.context
                persons = attended.subjects if config.pooling == "mean" else persons
            elif self.spec.objects:
                objects = masked_pool(states, others, (1, 2))[:, None]
            parts.append(persons)
        if sequence is not None and (config.lstm_in_head or nodes is None):
            parts.append(masked_pool(sequence, batch.frame_mask, (1,)))

        # Equations 7 and 8: each class sees the objects through its gate.
        pooled = jnp.concatenate(parts, axis=-1)
        shared = dropout(pooled, config.dropout, batch.seed, stream=0)
        logits = nn.Dense(classes, precision="highest", name="head")(shared)
        if objects is not None:
            shape = (config.width, classes)
            kernel = self.param("object_head", nn.initializers.lecun_normal(), shape)
            logits += (dropout(objects, config.dropout, batch.seed, stream=1) * kernel.T).sum(-1)
            pooled = jnp.concatenate([pooled, objects.mean(1)], axis=-1)
        return outputs | {"logits": self.split_logits(logits, "clip"), "embedding": pooled}

    def classify_people(
        self,
        batch: SceneBatch,
        nodes: Nodes,
        states: Nodes,
        sequence: Frames | None,
        stats: Mapping[str, FeatureStats],
    ) -> dict[str, Array]:
        """Returns the logits of each box and of each pair. This is ours."""
        # A GCN gives the people of a frame much the same state, so the heads read the nodes too.
        config, parts = self.config, [nodes, states]
        logits: dict[str, Array] = {}
        if sequence is not None and config.lstm_in_head:
            parts.append(jnp.broadcast_to(sequence[:, :, None], nodes.shape))
        inputs: dict[Level, Array] = {"person": jnp.concatenate(parts, axis=-1)}
        if self.classes("pair"):
            layer = PairLayer(config.width, self.spec.people, self.backend, name="pairs")
            inputs["pair"] = layer(inputs["person"], batch, stats.get("pairs"))
        for stream, (level, x) in enumerate(inputs.items(), start=2):
            if classes := self.classes(level):
                head = nn.Dense(classes, precision="highest", name=f"{level}_head")
                x = dropout(x, config.dropout, batch.seed, stream)
                logits |= self.split_logits(head(x), level)
        return logits

    def query(self, sequence: Frames | None) -> Float[Array, " batch #frames width"] | None:
        """Returns the attention's query: each frame's LSTM output, or a projection of them all."""
        if sequence is None:
            return None
        if self.config.query == "frame":
            return sequence
        flattened = sequence.reshape(len(sequence), 1, -1)
        return nn.Dense(self.config.width, dtype=sequence.dtype, name="query")(flattened)

    @nn.nowrap
    def classes(self, level: Level) -> int:
        """Returns the number of classes in all label groups of a level."""
        labels = self.spec.schema.labels.values()
        return sum(len(group.names) for group in labels if group.level == level)

    @nn.nowrap
    def is_person(self, batch: SceneBatch) -> Bool[Array, "batch frames slots"]:
        """Returns which slots hold a person."""
        return batch.mask & (jnp.arange(self.spec.slots) < self.spec.people)

    @nn.nowrap
    def geometry(self, batch: SceneBatch) -> Float[Array, "batch frames slots features"]:
        """Returns the features of each box that need no pixels."""
        features = solitary_geometry if self.config.blind else box_geometry
        return features(batch.boxes, batch.track, batch.mask, self.spec.people)

    @property
    def keeps_batch_stats(self) -> bool:
        has_layers = self.config.layers > 0 and self.config.inputs != "none"
        return has_layers and self.operator is not None and self.operator.has_batch_stats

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
        if batch.pairs is not None and batch.pair_features is not None:
            values["pairs"] = batch.pair_features.take(), batch.pairs[..., 0] >= 0
        return values

    @nn.nowrap
    def precompute(self, batch: SceneBatch) -> person_object.Distances:
        """Returns how unlike people of nearby frames look, or else 0 on a track and 1 off it."""
        people, reach = self.spec.people, self.config.reach
        if batch.box_features is None or self.config.inputs == "geometry":
            return 1.0 - person_object.same_track(batch.track[..., :people], reach)
        table, indices = batch.box_features
        return cosine_distances(Rows(table, indices[..., :people]).take(), reach)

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
        if config.inputs == "none" and spec.labels_people:
            raise UserError(
                "model.inputs=none leaves nothing that tells people apart. Name only the label "
                "groups of clips in data.labels."
            )
        operator, builder = None, None
        if config.builder.lower() != "person_object" or config.builder_args:
            clip = (spec.frames, spec.slots, config.width)
            builder = choose_builder(
                config.builder, config.builder_args, sources, clip, config.reach, backend.dtype
            )
        builder = builder if config.graph else None
        if config.operator.lower() != "gcn" or config.operator_args:
            sizes = config.width, backend.dtype, builder.features if builder else 0
            operator = choose_operator(config.operator, config.operator_args, sources, *sizes)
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
        return is_gate or path[0].endswith("head")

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


def sliding_scales(config: MSGRMConfig, frames: int) -> tuple[Scale, ...]:
    """Returns the window and the stride of each scale, for clips of so many frames."""
    windows = config.windows or [math.ceil(frames / scale) for scale in config.scales]
    strides = config.strides or [math.ceil(window / config.overlap) for window in windows]
    if not windows or len(strides) != len(windows):
        raise UserError(
            f"Give at least one of model.scales, and one of model.strides for each window: got "
            f"windows {list(windows)} and strides {list(strides)}."
        )
    for window, stride in zip(windows, strides, strict=True):
        if stride > window:
            raise UserError(
                f"model.strides: {stride} is longer than its window of {window}, which would skip "
                f"frames. Use at most {window}."
            )
    return tuple(map(Scale, windows, strides))
