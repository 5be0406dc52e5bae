"""The film tagger: three levels of labels from image and text, corrected by a graph of casts."""

import numpy as np

from jaxsocial.data.layout import Layout
from jaxsocial.errors import UserError
from jaxsocial.graph.target import Target
from jaxsocial.metrics.tagging import tagging_metrics
from jaxsocial.models.contract import LabelCounts, Model, Stage
from jaxsocial.models.film_tagger.catalogue import catalogue_arrays
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig
from jaxsocial.models.film_tagger.findings import explain, measures
from jaxsocial.models.film_tagger.network import FilmTagger, sampled_titles
from jaxsocial.plugins.source import Sources


def build(
    config: FilmTaggerConfig, layout: Layout, target: Target, sources: Sources | None = None
) -> FilmTagger:
    schema = layout.schema
    if not (config.tagger or config.corrector):
        raise UserError("model.tagger and model.corrector are both false. Keep one of the stages.")
    if config.tagger and not schema.views:
        raise UserError(
            "The dataset has no images or texts to tag. Train the preset film_tagger/corrector, "
            "or set model.tagger=false."
        )
    if config.corrector and not ("cast" in schema.tables and TITLE in schema.labels):
        raise UserError(
            "The corrector needs the label group 'title' and a catalogue of casts. Prepare the "
            "dataset with catalogue=FILE, or set model.corrector=false."
        )
    if not config.tagger and len(schema.labels) > 1:
        raise UserError("The corrector alone names only titles. Set data.labels=title.")
    if TITLE in schema.labels and schema.labels[TITLE].multi:
        raise UserError("A sample has one 'title'. Rename that label group, which has several.")
    return FilmTagger(config, layout, target)


def stages(config: FilmTaggerConfig) -> tuple[Stage, ...]:
    first = Stage(1 - config.corrector_share, frozen=("corrector",))
    second = Stage(config.corrector_share, frozen=("tagger",))
    return (first,) * config.tagger + (second,) * config.corrector


def fit(
    config: FilmTaggerConfig, layout: Layout, labels: LabelCounts, records: object
) -> dict[str, np.ndarray]:
    schema = layout.schema
    fitted = catalogue_arrays(schema.tables) if config.corrector else {}
    if config.tagger and TITLE in schema.labels:
        sampled = sampled_titles(schema)
        slots = np.full(len(schema.labels[TITLE].names), -1)
        slots[sampled] = np.arange(len(sampled))
        own = {"sampled": sampled, "slots": slots, "title_counts": labels[TITLE].sum(0)[sampled]}
        fitted |= {name: array.astype(np.int32) for name, array in own.items() if len(sampled)}
    return fitted


MODEL = Model(
    FilmTaggerConfig,
    build,
    groups=("tagger", "corrector"),
    reads_views=True,
    stages=stages,
    fit=fit,
    couples_batch=lambda config: config.tagger and config.similarity == "triplet",
    metrics=lambda scores, truth, group: tagging_metrics(scores, truth, group.multi),
    measures=measures,
    explain=explain,
)
