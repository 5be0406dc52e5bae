"""MSIR from a batch to its loss: people's features, the two branches, and the two heads."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.augment import mirrored_boxes, mirrored_classes
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats, StandardizedDense
from jaxsocial.layers.pooling import masked_pool
from jaxsocial.models.base import Context, LabelCounts, LossTerm, Model, Stage
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.fine_tuning import Backbone, fine_tuning_stages, pretrained_groups
from jaxsocial.models.msir import chance
from jaxsocial.models.msir.branches import Individuals, Nodes, SubGroups, Teams, masked_max
from jaxsocial.models.msir.config import MSIRConfig
from jaxsocial.models.msir.dense import Dense
from jaxsocial.models.msir.explain import explain
from jaxsocial.models.msir.geometry import Frames, People, describe
from jaxsocial.plugins.source import Sources


class MSIR(Model):
    config: MSIRConfig

    Config = MSIRConfig
    levels = ("clip", "person")
    param_groups = ("backbone", "inputs", "teams", "individuals", "sub_groups", "head")

    @nn.compact
    def __call__(self, batch: SceneBatch, context: Context) -> dict[str, Any]:
        stats = dict(context.stats)
        config, training, random = self.config, context.training, not context.deterministic
        batch, frames = _people_alone(batch, self.spec.people), None
        if training and config.train_frames and config.train_frames < self.spec.frames:
            frames = chance.some_frames(batch.mask, config.train_frames, batch.seed)
        x = self.look(batch, frames, stats) if self.reads_appearance else 0
        if random:
            batch = batch._replace(boxes=chance.disturbed(batch, config))
        if twice := config.mirror_average and not training:
            batch = _beside_mirror_images(batch)
        if self.reads_geometry:
            x += self.measure(batch, frames, stats["geometry"], random)

        mask, centres = _at(batch.mask, frames), _at(_centres(batch), frames)
        x = jnp.where(mask[..., None], nn.relu(x), 0)
        for layer in range(config.team_layers):
            right = _people(batch).at(frames).on_the_right
            x = Teams(self.backend, name=f"teams_{layer}")(x, right, mask)
        states, individual = Individuals(config, self.backend, name="individuals")(x, centres, mask)
        outputs: dict[str, Any] = {}
        if config.scales:
            kept = chance.nodes_kept(mask, config.node_dropout, batch.seed) if random else mask
            branch = SubGroups(config, self.backend, name="sub_groups")
            between, outputs = branch(x, centres, stats["centre"], mask, kept)
            states += between
        states += x if config.residual else 0

        logits, seen = self.classify(states, batch, frames, random)
        outputs |= {"individual": individual, "logits": logits, "seen": seen}
        outputs["tracks"] = batch.precomputed
        by_max = config.pooling == "max"
        pooled = masked_max(states, mask) if by_max else masked_pool(states, mask, (2,))
        outputs["embedding"] = masked_pool(pooled, mask.any(2), (1,))
        return self.averaged(outputs) if twice else outputs

    def look(self, batch: SceneBatch, frames: Frames, stats: dict[str, FeatureStats]) -> Nodes:
        """People's appearance, from the backbone or from stored features."""
        config = self.config
        if config.backbone.name:
            shown = batch._replace(images=_at(batch.images, frames))
            backbone = Backbone(config.backbone, self.backend, name="backbone")
            features: Any = backbone.regions(shown, _at(batch.boxes, frames))
        else:
            assert batch.box_features is not None
            features = batch.box_features._replace(at=_at(batch.box_features.at, frames))
        layer = StandardizedDense(config.width, self.backend, name="appearance")
        return layer(features, stats.get("appearance"))

    def measure(
        self, batch: SceneBatch, frames: Frames, usual: FeatureStats, training: bool
    ) -> Nodes:
        """People's geometry, through an MLP."""
        cues = (self.geometry(batch, frames) - usual.mean) / usual.std
        if training:
            cues = chance.dropped(cues, self.config.cue_dropout, batch.seed, "cues")
        dense = partial(Dense, self.config.width, dtype=self.backend.dtype)
        return dense(name="geometry_out")(nn.relu(dense(name="geometry")(cues)))

    def classify(
        self, states: Nodes, batch: SceneBatch, frames: Frames, training: bool
    ) -> tuple[dict[str, Array], Array]:
        """Logits, averaged over a clip's frames or a person's track; and whose track was seen."""
        config, mask, logits = self.config, _at(batch.mask, frames), {}
        by_max = config.pooling == "max"
        pooled = masked_max(states, mask) if by_max else masked_pool(states, mask, (2,))
        if training:
            pooled = chance.dropped(pooled, config.dropout, batch.seed, "group")
            states = chance.dropped(states, config.dropout, batch.seed, "people")

        def of_frames(head: nn.Module) -> Array:
            if config.pooling != "soft":
                return head(pooled)
            return nn.logsumexp(jnp.where(mask[..., None], head(states), -1e9), axis=2)

        def along_tracks(values: Array) -> Array:
            sums = _track_sums(jnp.where(mask[..., None], values, 0), batch.precomputed, frames)
            return jnp.pad(sums, [(0, 0), (0, 0), (0, self.spec.objects), (0, 0)])

        seen = along_tracks(jnp.ones((*mask.shape, 1)))
        for number, (name, group) in enumerate(self.spec.schema.labels.items()):
            head = nn.Dense(len(group.names), precision="highest", name=f"head_{number}")
            if group.level == "clip":
                logits[name] = masked_pool(of_frames(head), mask.any(2), (1,))
            else:
                logits[name] = along_tracks(head(states)) / jnp.maximum(seen, 1)
        return logits, seen[..., 0] > 0

    @nn.nowrap
    def averaged(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Of the batch's first half, with logits averaged with those of its mirror images."""
        plain = jax.tree.map(lambda x: x[: len(x) // 2], outputs)
        for name, group in self.spec.schema.labels.items():
            own, mirrored = jnp.split(outputs["logits"][name], 2)
            plain["logits"][name] = (own + mirrored_classes(mirrored, group)) / 2
        return plain

    @nn.nowrap
    def loss(
        self, outputs: dict[str, Any], batch: SceneBatch, context: Context
    ) -> dict[str, LossTerm]:
        """Equation 9. A person counts once, however many of their boxes have a label."""
        terms, people = {}, self.spec.people
        for name, group in self.spec.schema.labels.items():
            logits, labels = outputs["logits"][name], batch.labels[name]
            weights = batch.labelled[name].astype(jnp.float32)
            if group.level == "person":
                logits, labels = logits[:, :, :people], labels[:, :, :people]
                weights = (weights * outputs["seen"])[..., :people]
                weights /= jnp.maximum(_track_sums(weights, outputs["tracks"]), 1)
            values, weights = self.label_loss(name, logits, labels, weights, context)
            if group.level == "person":
                values = self.config.action_weight * values
            terms[name] = LossTerm(values, weights)
        return terms

    @nn.nowrap
    def geometry(self, batch: SceneBatch, frames: Frames = None) -> Float[Array, "... features"]:
        return describe(_people(batch), frames, self.config)

    @nn.nowrap
    def inputs_to_normalize(self, batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
        batch = _people_alone(batch, self.spec.people)
        values = {"centre": _centres(batch)}
        if self.reads_appearance and batch.box_features is not None:
            values["appearance"] = batch.box_features.take()
        if self.reads_geometry:
            values["geometry"] = self.geometry(batch)
        return {name: (own, batch.mask) for name, own in values.items()}

    @nn.nowrap
    def precompute(self, batch: SceneBatch) -> Int32[Array, "batch frames people"]:
        """Each box's track, numbered below frames x people. An untracked box has its own."""
        track, mask = (x[..., : self.spec.people] for x in (batch.track, batch.mask))
        alone = -1 - jnp.arange(track[0].size).reshape(track.shape[1:])
        ids = jnp.where(mask & (track >= 0), track, alone).reshape(len(track), -1)
        return jax.vmap(jnp.searchsorted)(jnp.sort(ids), ids).reshape(track.shape)

    @property
    def reads_appearance(self) -> bool:
        has_some = self.config.backbone.name or self.spec.schema.box_width
        return bool(has_some) and self.config.inputs != "geometry"

    @property
    def reads_geometry(self) -> bool:
        return self.config.inputs == "both" or not self.reads_appearance

    @classmethod
    def create(
        cls, config: MSIRConfig, spec: BatchSpec, backend: Backend, sources: Sources
    ) -> Self:
        made = cls(config, spec, backend)
        if config.backbone.name and config.inputs == "geometry":
            raise UserError("model.inputs=geometry reads no pixels. Set model.backbone.name=null.")
        if config.mirror_average and made.reads_appearance:
            raise UserError(
                "model.mirror_average mirrors boxes alone. Set it to false, or "
                "model.inputs=geometry."
            )
        return made

    @classmethod
    def sample_weights(cls, config: MSIRConfig, labels: LabelCounts) -> np.ndarray | None:
        """By the first label group, which is the clips' own where they have one."""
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


def _people_alone(batch: SceneBatch, people: int) -> SceneBatch:
    """Without objects, and with nothing in empty slots."""
    mask, features = batch.mask[..., :people], batch.box_features
    return batch._replace(
        mask=mask,
        boxes=jnp.where(mask[..., None], batch.boxes[:, :, :people], 0),
        track=batch.track[..., :people],
        box_features=features
        and Rows(features.table, jnp.where(mask, features.at[..., :people], -1)),
    )


def _beside_mirror_images(batch: SceneBatch) -> SceneBatch:
    mirrored = mirrored_boxes(batch)
    same = ("mask", "track", "size", "seed", "precomputed")
    doubled: Any = {key: jnp.concatenate([getattr(batch, key)] * 2) for key in same}
    return batch._replace(boxes=jnp.concatenate([batch.boxes, mirrored]), **doubled)


def _people(batch: SceneBatch) -> People:
    return People.of(batch.boxes, batch.mask, batch.track, batch.size)


def _centres(batch: SceneBatch) -> Array:
    width = jnp.maximum(batch.size[:, 0, None, None, None], 1)
    return (batch.boxes[..., :2] + batch.boxes[..., 2:]) / (2 * width)


def _at(values: Any, frames: Frames) -> Array:
    return values if frames is None else jax.vmap(lambda own, at: own[at])(values, frames)


def _track_sums(values: Array, tracks: Array, frames: Frames = None) -> Array:
    """For every box of the clip, the sum of its track's `values`, which are of these `frames`."""

    def of_clip(values: Array, own: Array, every: Array) -> Array:
        return jnp.zeros((every.size, *values.shape[2:])).at[own].add(values)[every]

    return jax.vmap(of_clip)(values, _at(tracks, frames), tracks)
