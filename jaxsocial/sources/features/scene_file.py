"""Writes a scene as the .npz file that `prepare features` and `predict` read."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.core.groups import rank_in_group
from jaxsocial.data.records import Scene
from jaxsocial.runtime.paths import write_whole


def write_scene(path: Path, scene: Scene) -> None:
    """Writes a scene's boxes and features, without its labels, pairs and images."""
    slot = rank_in_group(scene.frame)

    def padded(values: np.ndarray) -> np.ndarray:
        shape = (scene.num_frames, slot.max(initial=0) + 1, *values.shape[1:])
        array = np.zeros(shape, values.dtype)
        array[scene.frame, slot] = values
        return array

    keys = ("boxes", "is_person", "category", "track", "score")
    arrays: dict[str, Any] = {key: padded(getattr(scene, key)) for key in keys}
    arrays |= {"mask": padded(np.ones(len(slot), bool)), "size": scene.size}
    if scene.box_features is not None:
        arrays["box_features"] = padded(scene.box_features.astype(np.float32))
    if scene.frame_features is not None:
        arrays["frame_features"] = scene.frame_features.astype(np.float32)
    file = io.BytesIO()
    np.savez(file, **arrays)
    write_whole(path, file.getvalue())
