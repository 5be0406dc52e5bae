"""The batches that a model is given. Values outside the masks are arbitrary."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Float32, Int32, UInt8, UInt32

from jaxsocial.core.rows import Rows


class SceneBatch(NamedTuple):
    """A batch of padded scenes. In each frame, people take the first slots and objects the rest.

    Labels of clips are `[batch, classes]`, of people `[batch, frames, slots, classes]`, and of
    pairs `[batch, frames, pairs, classes]`. Scores have the same shapes. Features of boxes and
    pairs are `Rows`: a table and an index into it, which `take()` turns into an array.
    """

    frame_mask: Bool[Array, "batch frames"]
    mask: Bool[Array, "batch frames slots"]
    boxes: Float32[Array, "batch frames slots 4"]  # corners in pixels
    track: Int32[Array, "batch frames slots"]
    size: Float32[Array, "batch 2"]  # the frames' width and height
    box_features: Rows | None  # [batch, frames, slots, features]
    frame_features: Float[Array, "batch frames features"] | None
    labels: dict[str, Bool[Array, "batch ... classes"]]
    labelled: dict[str, Bool[Array, "batch ..."]]  # false for padding too
    seed: UInt32[Array, " batch"]  # 0 outside training
    precomputed: Any = None  # what the model's `precompute` returned
    pairs: Int32[Array, "batch frames pairs 2"] | None = None  # two slots; -1: no pair
    pair_features: Rows | None = None  # [batch, frames, pairs, features]
    images: UInt8[Array, "batch frames height width 3"] | None = None  # stretched from `size`
    example: Int32[Array, " batch"] | None = None  # the dataset's row; -1: padding


class ViewsBatch(NamedTuple):
    """A batch of padded `Views` records. `present` says which vectors a sample has."""

    vectors: dict[str, Float[Array, "batch count width"]]
    present: dict[str, Bool[Array, "batch count"]]
    ids: dict[str, Int32[Array, "batch count"]]  # rows of the table of that name; -1: none
    labels: dict[str, Bool[Array, "batch classes"]]
    labelled: dict[str, Bool[Array, " batch"]]  # false for padding too
    seed: UInt32[Array, " batch"]  # 0 outside training
    example: Int32[Array, " batch"]  # the dataset's row; -1: padding
    precomputed: Any = None  # what the model's `precompute` returned


Batch = SceneBatch | ViewsBatch
