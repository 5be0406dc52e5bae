"""MSGRM from a batch to its loss, in the order of the paper's equations."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.layout import Layout
from jaxsocial.errors import UserError
from jaxsocial.graph import person_object
from jaxsocial.graph.band import Band, reach_of
from jaxsocial.graph.rows import Rows
from jaxsocial.graph.target import Target
from jaxsocial.layers.attention import GatedAttention
from jaxsocial.layers.geometry import box_geometry
from jaxsocial.layers.losses import cross_entropy, probabilities
from jaxsocial.layers.lstm import LSTM
from jaxsocial.layers.multi_scale import MultiScaleGCN, Nodes
from jaxsocial.layers.plugged import BuiltGraph, MultiScaleOperator
from jaxsocial.layers.pooling import dropout, masked_pool
from jaxsocial.layers.standardized import Moments, StandardizedDense
from jaxsocial.models.backbone import (
    Backbone,
)
from jaxsocial.models.contract import Context, Term
from jaxsocial.models.msgrm.appearance import as_changes, with_features_dropped
from jaxsocial.models.msgrm.config import MSGRMConfig, sliding_scales
from jaxsocial.operators.builder import Builder, choose_builder
from jaxsocial.operators.facts import node_facts
from jaxsocial.operators.operator import Operator, choose_operator
from jaxsocial.plugins.source import Sources, read_sources


class MSGRM(nn.Module):
    config: MSGRMConfig
    layout: Layout
    target: Target
    operator: Operator | None = None  # None: the GCN
    builder: Builder | None = None  # None: the person-object graph

    @nn.compact
    def __call__(
        self, batch: SceneBatch, moments: dict[str, Moments], context: Context | None = None
    ) -> dict[str, Any]:
        config = self.config
        classes = [len(group.names) for group in self.layout.schema.labels.values()]
        outputs: dict[str, Any] = {}
        parts, objects = [], None
        if config.backbone.name:
            batch = Backbone(config.backbone, self.target, name="backbone")(batch)
            batch = batch._replace(invariants=self.invariants(batch))  # now from features
        batch = as_changes(batch) if config.changes else batch
        if config.feature_dropout:
            batch = with_features_dropped(batch, config.feature_dropout)

        nodes = None if config.inputs == "none" else self.embed(batch, moments)
        sequence = self.read_frames(batch, moments, nodes) if config.lstm else None
        if nodes is not None:
            states, adjacency = self.reason(nodes, batch)
            if adjacency.ndim == 5:  # a band, and not a builder's dense matrix
                outputs["edges"] = adjacency[..., reach_of(adjacency), :]
            people = batch.mask & (jnp.arange(self.layout.slots) < self.layout.people)
            others = batch.mask & ~people
            persons = masked_pool(states, people, (1, 2), config.pooling)
            if self.layout.objects and config.attention:  # equations 5 and 6
                gates = sum(classes) if config.gates == "class" else 1
                attend = GatedAttention(gates, self.target, name="attention")
                seen = attend(nodes, states, self.query(sequence), people, others)
                outputs["attention"], objects = seen.gates, seen.context
                persons = seen.subjects if config.pooling == "mean" else persons
            elif self.layout.objects:
                objects = masked_pool(states, others, (1, 2))[:, None]
            parts.append(persons)
        if sequence is not None and (config.lstm_in_head or nodes is None):
            parts.append(masked_pool(sequence, batch.frame_mask, (1,)))

        # Equations 7 and 8: a class sees the objects through its own gate.
        shared = dropout(jnp.concatenate(parts, axis=-1), config.dropout, batch.seed, stream=0)
        logits = nn.Dense(sum(classes), precision="highest", name="head")(shared)
        if objects is not None:
            shape = (config.width, sum(classes))
            kernel = self.param("object_head", nn.initializers.lecun_normal(), shape)
            logits += (dropout(objects, config.dropout, batch.seed, stream=1) * kernel.T).sum(-1)

        outputs["logits"], outputs["scores"] = {}, {}
        for name, group in self.layout.schema.labels.items():
            own, logits = logits[:, : len(group.names)], logits[:, len(group.names) :]
            outputs["logits"][name] = own
            outputs["scores"][name] = probabilities(own, multi=group.multi)
        return outputs

    def embed(self, batch: SceneBatch, moments: dict[str, Moments]) -> Nodes:
        width, total = self.config.width, jnp.zeros((), self.target.dtype)
        if self.config.inputs != "geometry" and batch.box_features is not None:
            layer = StandardizedDense(width, self.target, name="appearance")
            table, at = batch.box_features
            rows = Rows(table, jnp.where(batch.mask, at, -1))
            # Rows pass no gradient to their table, and a backbone needs one.
            features = rows.take() if self.config.backbone.name else rows
            total += layer(features, moments.get("appearance"))
        if "geometry" in moments:
            mean, deviation = moments["geometry"]
            geometry = (self.geometry(batch) - mean) / deviation
            total += nn.Dense(width, precision="highest", name="geometry")(geometry).astype(
                total.dtype
            )
        return jnp.where(batch.mask[..., None], nn.relu(total), 0)

    def read_frames(
        self, batch: SceneBatch, moments: dict[str, Moments], nodes: Nodes | None
    ) -> Float[Array, "batch frames width"]:
        """The LSTM reads frame features or, in a dataset without them, each frame's mean box."""
        frames = batch.frame_features
        if frames is None:
            assert nodes is not None
            frames = masked_pool(nodes, batch.mask, (2,))
        lstm = LSTM(self.config.width, self.target, name="lstm")
        return lstm(frames, batch.frame_mask, moments.get("frames"))

    def reason(self, nodes: Nodes, batch: SceneBatch) -> tuple[Nodes, Band]:
        """Equations 3 and 4."""
        config, mask, adjacency = self.config, batch.mask, self.adjacency(batch)
        scales = sliding_scales(config, self.layout.frames)
        facts = node_facts(batch.boxes, batch.track, self.layout.people)
        if self.builder and config.graph:
            build = BuiltGraph(self.builder, name="builder")
            adjacency = build(nodes, mask, facts | {"band": adjacency})
        if self.operator:
            layers = MultiScaleOperator(self.operator, config.layers, scales, name="graph")
            return layers(nodes, adjacency, mask, facts), adjacency
        gcn = MultiScaleGCN(config.layers, scales, config.propagation, self.target, name="graph")
        return gcn(nodes, adjacency, mask), adjacency

    def adjacency(self, batch: SceneBatch) -> Band:
        """Equations 1 and 2."""
        config = self.config
        if not config.graph:
            return person_object.self_loops(batch.mask)
        track = batch.track[..., : self.layout.people]
        links = person_object.link_people(
            batch.invariants, track, rule=config.links, tau=config.tau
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
    def loss(self, outputs: dict[str, Any], batch: SceneBatch) -> dict[str, Term]:
        """Equation 9, for each label group."""
        return {
            name: Term(
                cross_entropy(outputs["logits"][name], batch.labels[name], multi=group.multi),
                batch.labelled[name].astype(jnp.float32),
            )
            for name, group in self.layout.schema.labels.items()
        }

    @nn.nowrap
    def geometry(self, batch: SceneBatch) -> Float[Array, "batch frames slots features"]:
        return box_geometry(batch.boxes, batch.track, batch.mask, self.layout.people)

    @nn.nowrap
    def standardized(self, batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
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
    def invariants(self, batch: SceneBatch) -> person_object.Distances:
        """How unlike people of nearby frames look. Without appearance: 0 on a track, else 1."""
        people, reach = self.layout.people, self.config.reach
        if batch.box_features is None or self.config.inputs == "geometry":
            return 1.0 - person_object.same_track(batch.track[..., :people], reach)
        table, at = batch.box_features
        return person_object.cosine_distances(Rows(table, at[..., :people]).take(), reach)


def plugins(config: MSGRMConfig) -> dict[str, str]:
    return {"model.operator": config.operator, "model.builder": config.builder}


def network(
    config: MSGRMConfig, layout: Layout, target: Target, sources: Sources | None = None
) -> MSGRM:
    sliding_scales(config, layout.frames)
    has_frames = layout.schema.frame_width or config.backbone.name
    if config.inputs == "none" and not (config.lstm and has_frames):
        raise UserError(
            "model.inputs=none leaves only the LSTM, which needs model.lstm=true and a dataset "
            "with frame features."
        )
    sources = read_sources(plugins(config)) if sources is None else sources
    clip = (layout.frames, layout.slots, config.width)
    operator = choose_operator(config.operator, config.operator_args, sources, clip, target.dtype)
    builder = choose_builder(
        config.builder, config.builder_args, sources, clip, config.reach, target.dtype
    )
    return MSGRM(config, layout, target, operator, builder)
