"""The programs that run on the device. They take a batch of frames and give boxes and features."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Bool, Float, Float32, Int32, Real, UInt8

from jaxsocial.backbones.detr import DETR
from jaxsocial.backbones.pretrained import Backbone, Pretrained, load_backbone
from jaxsocial.core.boxes import iou
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.extract.sampling import canvas
from jaxsocial.layers.roi_align import pool_regions

DUPLICATE_IOU = 0.75  # people who embrace overlap less; two boxes on one person, more


class Detections(NamedTuple):
    """The detected boxes of a frame, in slots: people and then objects, each by falling score."""

    boxes: Float32[Array, "slots 4"]  # x1, y1, x2, y2 as fractions of the frame
    category: Int32[Array, " slots"]
    score: Float32[Array, " slots"]
    filled: Bool[Array, " slots"]


def select_boxes(
    logits: Float32[Array, "queries classes+1"],
    boxes: Float32[Array, "queries 4"],
    *,
    person: int,
    people: int,
    objects: int,
    threshold: float,
    proposals: bool = False,
) -> Detections:
    """Returns the most confident people and objects above `threshold`, without near-duplicates.

    This is greedy non-maximum suppression within each kind. `person` is the detector's class of
    people. With `proposals`, objects are kept whatever their confidence.
    """
    probabilities = jax.nn.softmax(logits)[:, :-1]
    score, category = probabilities.max(-1), probabilities.argmax(-1)
    boxes = jnp.clip(boxes, 0, 1)
    confident = (score > threshold) | (proposals & (category != person))
    usable = confident & (boxes[:, 2:] > boxes[:, :2]).all(-1)
    # Both kinds are picked in one loop, whose length is the number of slots and not of queries.
    kinds = jnp.stack([category == person, category != person])

    def pick(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = scores.argmax(-1)
        suppressed = iou(boxes[best][:, None], boxes[None]) > DUPLICATE_IOU
        suppressed |= jnp.arange(len(boxes))[None] == best[:, None]
        return jnp.where(suppressed, -1, scores), (best, scores.max(-1) >= 0)

    scores = jnp.where(kinds & usable[None], score[None], -1)
    _, picks = jax.lax.scan(pick, scores, length=max(people, objects), unroll=8)
    best, filled = (jnp.concatenate([x[:people, 0], x[:objects, 1]]) for x in picks)
    return Detections(boxes[best], category[best], score[best], filled)


Images = Real[Array, "batch height width 3"]
Maps = Float[Array, "batch h w channels"]
Boxes = Float32[Array, "batch slots 4"]


class Networks(NamedTuple):
    """The pretrained networks of `detect_and_embed`. Without a backbone it only detects."""

    detector: Pretrained[DETR]
    backbone: Backbone | None
    box_backbone: Backbone | None


class FrameOutputs(NamedTuple):
    """The results of `detect_and_embed`. Every array has a row for each frame."""

    detections: Detections
    colours: Float32[Array, "batch people colours"]
    box_features: BFloat16[Array, "batch slots box_width"] | None
    frame_features: BFloat16[Array, "batch frame_width"] | None


def load_backbones(
    config: ExtractionConfig, dtype: DTypeLike
) -> tuple[Backbone | None, Backbone | None]:
    """Returns the backbones for frames and for boxes. One that is not needed is None."""
    backbone, box_backbone = (
        load_backbone(name, dtype, stage) if name and config.pixels else None
        for name, stage in ((config.backbone, config.stage), (config.box_backbone, None))
    )
    return backbone, box_backbone


def detect_and_embed(
    networks: Networks, pixels: UInt8[Array, "batch height width 3"], config: ExtractionConfig
) -> FrameOutputs:
    """Returns each frame's boxes and features. No frame depends on the rest of its batch."""
    detector, backbone, box_backbone = networks
    images = pixels.astype(detector.dtype)  # bfloat16 holds 0 to 255 exactly
    select = functools.partial(
        select_boxes,
        person=detector.module.person,
        people=config.people,
        objects=config.context or config.objects,
        threshold=config.threshold,
        proposals=config.context > 0,
    )
    detections = jax.vmap(select)(*detector(_shrink(images, config.detector_size, config)))
    colours = jax.vmap(_frame_histograms)(images, detections.boxes[:, : config.people])
    if backbone is None:
        return FrameOutputs(detections, colours, None, None)
    maps, frame_features = embed_frames(backbone, images, config)
    box_features = embed_boxes(
        box_backbone, images, maps, detections.boxes, detections.filled, config
    )
    return FrameOutputs(detections, colours, box_features, frame_features)


def embed_frames(
    backbone: Backbone, images: Images, config: ExtractionConfig
) -> tuple[Maps, BFloat16[Array, "batch frame_width"]]:
    """Returns each frame's feature map and feature vector."""
    maps, features = backbone(_shrink(images.astype(backbone.dtype), config.backbone_size, config))
    return maps, features.astype(jnp.bfloat16)


def embed_boxes(
    box_backbone: Backbone | None,
    images: Images,
    maps: Maps,
    boxes: Boxes,
    filled: Bool[Array, "batch slots"],
    config: ExtractionConfig,
) -> BFloat16[Array, "batch slots box_width"]:
    """Returns each box's features: from its crop with a `box_backbone`, and else from `maps`.

    `boxes` are fractions of the frame, and `filled` says which slots hold one.
    """
    if box_backbone is None:
        # One bin of 14 x 14 samples is the mean of the usual 7 x 7 bins of 2 x 2.
        pool = functools.partial(pool_regions, size=(config.bands, 1), samples=14)
        features = jax.vmap(pool)(maps, boxes).reshape(*filled.shape, -1)
    else:
        features = _embed_crops(box_backbone, images.astype(maps.dtype), boxes, filled, config)
    return features.astype(jnp.bfloat16)


def colour_histograms(pixels: Images, boxes: Boxes) -> Float32[Array, "batch slots colours"]:
    """Returns a unit vector that describes the colours in each box, for tracking."""
    return jax.vmap(_frame_histograms)(pixels.astype(jnp.float32), boxes)


def _shrink(images: Images, side: int, config: ExtractionConfig) -> Images:
    if side == config.frame_size:
        return images
    width, height = canvas((images.shape[2], images.shape[1]), side)
    shape = (len(images), height, width, 3)
    return jax.image.resize(images, shape, "linear", precision=jax.lax.Precision.DEFAULT)


def _frame_histograms(
    image: Float[Array, "height width 3"], boxes: Float32[Array, "people 4"]
) -> Float32[Array, "people colours"]:
    """Returns colour histograms of four bands down each person's middle, as unit vectors.

    Clothes tell neighbours apart better than a coarse feature map does, and cost no network.
    """
    margin = (boxes[:, 2:3] - boxes[:, :1]) * jnp.array([[0.25, 0, -0.25, 0]])
    bands = pool_regions(image, boxes + margin, (32, 8)).reshape(len(boxes), 4, -1, 3, 1)
    levels = jnp.arange(4.0).reshape(1, 1, 1, 1, 4)
    weights = jnp.maximum(1 - jnp.abs(bands.astype(jnp.float32) * (3 / 255) - levels), 0)
    counts = jnp.einsum("nspr,nspg,nspb->nsrgb", *jnp.unstack(weights, axis=3))
    return jnp.sqrt(counts.reshape(len(boxes), -1) / (32 * 8))


def _embed_crops(
    network: Backbone,
    images: Images,
    boxes: Boxes,
    filled: Bool[Array, "batch slots"],
    config: ExtractionConfig,
) -> Float[Array, "batch slots width"]:
    """Runs `network` on each filled slot's crop. Empty slots, often the majority, are skipped."""
    batch, slots = filled.shape
    order = jnp.argsort(~filled.ravel()).reshape(slots, batch)
    crop = jax.vmap(functools.partial(pool_regions, size=(config.crop_size, config.crop_size)))

    def embed(chunk: Array, features: Array) -> Array:
        frame, slot = jnp.divmod(order[chunk], slots)
        crops = crop(images[frame], boxes[frame, slot][:, None])[:, 0]
        return features.at[frame, slot].set(network(crops)[1])

    features = jnp.zeros((batch, slots, network.module.width), network.dtype)
    return jax.lax.fori_loop(0, (filled.sum() + batch - 1) // batch, embed, features)
