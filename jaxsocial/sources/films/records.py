"""Turns samples into views records, for `prepare` and `predict` alike."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxsocial.data.records import Schema, View, Views
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import IMAGE_SUFFIXES
from jaxsocial.runtime.progress import log
from jaxsocial.sources.films.options import FilmOptions
from jaxsocial.sources.films.samples import VIEWS, Sample

CHUNK = 256  # samples that are embedded together


def views_of(samples: Sequence[Sample], options: FilmOptions) -> dict[str, View]:
    views = {}
    for name in VIEWS:
        if own := [sample.own[name] for sample in samples if name in sample.own]:
            views[name] = View(own[0].shape[1], min(max(map(len, own)), options.frames))
    if stills := [s.image.path.suffix.lower() in IMAGE_SUFFIXES for s in samples if s.image]:
        views["image"] = View(_clip(options.clip).width, 1 if all(stills) else options.frames)
    if any(sample.text for sample in samples):
        views["text"] = View(_clip(options.clip).width)
    return views


def records_of(samples: Sequence[Sample], schema: Schema) -> Iterator[Views]:
    """Without labels. CLIP loads only if a sample needs it."""
    extraction: Any = schema.extraction
    for start in range(0, len(samples), CHUNK):
        chunk = samples[start : start + CHUNK]
        vectors = [dict(sample.own) for sample in chunk]
        for name in extraction["embedded"]:
            inputs = {i: own for i, sample in enumerate(chunk) if (own := getattr(sample, name))}
            if inputs:
                clip, given = _clip(extraction["clip"]), list(inputs.values())
                is_text = name == "text"
                made = clip.texts(given) if is_text else clip.pictures(given, extraction["frames"])
                for i, own in zip(inputs, made, strict=True):
                    vectors[i][name] = own
        for sample, own in zip(chunk, vectors, strict=True):
            fitted = {k: _fitted(own[k], v, sample) for k, v in schema.views.items() if k in own}
            yield Views(fitted, _actors(sample, schema))


def _fitted(vectors: np.ndarray, view: View, sample: Sample) -> np.ndarray:
    if vectors.shape[1] != view.width:
        raise UserError(
            f"{sample.where}: Its embedding has {vectors.shape[1]} numbers, and the others have "
            f"{view.width}. Make them all with one model."
        )
    if len(vectors) <= view.most:
        return vectors
    # The model reads only the mean direction of the frames, so nothing is lost.
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return (vectors / lengths).mean(0, keepdims=True)


def _actors(sample: Sample, schema: Schema) -> dict[str, np.ndarray]:
    if not sample.known:
        return {}
    if len(sample.known) > (room := schema.ids["actors"]):
        log.warning(f"{sample.where}: The run reads only the first {room} of its actors.")
    return {"actors": np.array(sample.known[:room], np.int32)}


def _clip(source: str) -> Any:
    from jaxsocial.sources.films.embedder import embedder  # imports JAX

    return embedder(source)
