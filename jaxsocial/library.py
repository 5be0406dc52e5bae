"""What a user's own training loop needs: a new model, and a dataset's batches for it."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int

from jaxsocial.config.schema import Config
from jaxsocial.data.batch import Batch
from jaxsocial.data.folds import Splits, are_among, groups_of, split_rows, stored_splits
from jaxsocial.data.loading.sampler import BatchIndices, training_plans
from jaxsocial.data.records import SPLITS, Records
from jaxsocial.data.store import Dataset
from jaxsocial.data.store.reader import clip_frames, clip_seconds
from jaxsocial.errors import UserError, unknown
from jaxsocial.extract.retimed import at_rate_of
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.prediction.batching import RecordBatcher, with_rows
from jaxsocial.prediction.model import BoundModel
from jaxsocial.runs.code import current_sources
from jaxsocial.runtime.caches import cache_compilations
from jaxsocial.runtime.devices import DATA
from jaxsocial.training.constants import (
    batch_moments,
    batch_spec,
    combine_moments,
    fit_buffers,
    sample_of,
)
from jaxsocial.training.warm_start import SourceRun

BATCHES_AHEAD = 2
Rows = Int[np.ndarray, " examples"]


@cache_compilations()
def build_model(config: Config, dataset: Dataset) -> BoundModel:
    """Returns the model that `train` would begin with, fitted on the dataset's training split."""
    spec, rows = batch_spec(config, dataset), split_rows(dataset, config.data)["train"]
    path = config.train.init_from
    source = SourceRun(path, config, spec, dataset) if path else None
    warm_start = source.load() if source else None
    model = BoundModel(
        config,
        spec,
        current_sources(config),
        clip_seconds=clip_seconds(dataset),
        clip_frames=clip_frames(dataset),
        inherited=source.run.seen_digests() if source else None,
    )
    model.stats = _measure_stats(model, dataset, sample_of(rows))
    model.buffers = fit_buffers(config, spec, dataset, rows)
    if warm_start:
        from_labels = fit_buffers(config, spec, dataset, rows, max_records=0)
        model.stats = warm_start.stats(model.stats)
        model.buffers = warm_start.buffers(model.buffers, from_labels)
    model.params = model.init(jax.random.key(np.uint32(config.seed)))
    for group, load in model.module.pretrained(config.model).items():
        model.params[group] = jax.device_put(load())
    if warm_start:
        model.params = jax.device_put(warm_start.params(model.params))
    return model


def batches(
    dataset: Dataset | str | Path,
    model: BoundModel,
    split: str = "train",
    *,
    batch_size: int | None = None,
    seed: int | None = None,
    epoch: int = 0,
    training: bool | None = None,
) -> Iterator[Batch]:
    """Returns one epoch of batches for `model.apply` and `model.loss`, with each example once.

    Every array has the batch axis first. `batch.example` holds the dataset's rows. The last batch
    is padded to the same size with examples of no weight, whose `example` is -1.

    Args:
        dataset: a prepared dataset, or its path.
        model: from `build` or `load`. Its config chooses the fold, frames and augmentation.
        split: `train`, `validation`, `test` or `all`.
        batch_size: by default the config's `train.batch_size`.
        seed: with `epoch`, decides the order and all else that is random. By default the config's.
        epoch: counts from 0.
        training: whether to shuffle, augment and turn dropout on. By default only for `train`.
    """
    if not isinstance(model, BoundModel):
        raise UserError("batches needs a model from jaxsocial.build or jaxsocial.load.")
    dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
    config, source = model.config, dataset.schema
    batch_size = config.train.batch_size if batch_size is None else batch_size
    seed = config.seed if seed is None else seed
    training = split == "train" if training is None else training
    for name, value, low in (("batch_size", batch_size, 1), ("seed", seed, 0), ("epoch", epoch, 0)):
        if not isinstance(value, int | np.integer) or not low <= value < 2**32:
            raise UserError(
                f"{name} must be a whole number from {low} to 2**32 - 1, not {value!r}."
            )
    if not source.labels and not training:  # it can still be scored and embedded
        source = replace(source, labels=model.spec.schema.labels)
    model.spec.check_dataset(dataset.path, source)

    rows = _rows_of(split, dataset, model)
    if training:  # an epoch is one step whose batch is all rows
        [plan] = training_plans([rows], [seed], np.array([[epoch]]), len(rows))
        order = BatchIndices(plan.example[0], plan.seed[0])
    else:
        order = _in_order(rows)
    spec = model.spec.widened(dataset.index.people.max(), dataset.index.frame_pairs.max())
    batcher = RecordBatcher(spec, config.data, model.backend.dtype, source)
    return _read(at_rate_of(spec.schema, dataset), batcher, order, batch_size)


def _rows_of(split: str, dataset: Dataset, model: BoundModel) -> Rows:
    if split == "all":
        return np.arange(len(dataset))
    if split not in SPLITS:
        raise unknown("split", split, [*SPLITS, "all"], str(dataset.path))
    rows = _splits(dataset, model)[split]
    if not len(rows):
        raise UserError(
            f"{dataset.path} has no '{split}' examples for this model. Choose another split."
        )
    return rows


def _splits(dataset: Dataset, model: BoundModel) -> Splits:
    """Returns a run's splits of its own dataset, and otherwise those that `train` would make.

    Clips that a run, or the `train.init_from` of a built model, has seen never count as held out,
    in any dataset.
    """
    run, config = model.run, model.config.data
    if run and run.fingerprint == dataset.fingerprint:
        return run.splits(dataset)
    trained = validated = np.zeros(len(dataset), bool)
    if digests := run.seen_digests() if run else model.inherited:
        trained, validated = (are_among(dataset.digests, part) for part in digests)
    # Another dataset may lack the fold, or use its name for other clips.
    if config.fold not in groups_of(dataset.index) or (run and not trained.any()):
        config = replace(config, fold=None)
    splits = stored_splits(dataset.index)
    if config.fold is not None or len(splits["train"]):
        splits = split_rows(dataset, config)
    validation, test = splits["validation"], splits["test"]
    return splits | {
        "validation": validation[~trained[validation]],
        "test": test[~(trained | validated)[test]],
    }


def _in_order(rows: Rows) -> BatchIndices:
    return BatchIndices(rows.astype(np.int32), np.zeros(len(rows), np.uint32))


def _read(
    records: Records, batcher: RecordBatcher, order: BatchIndices, size: int
) -> Iterator[Batch]:
    """Yields the examples of `order` in batches, which other threads prepare in the meantime."""
    import grain

    def read(number: int) -> Batch:
        rows, seeds = (column[number * size : (number + 1) * size] for column in order)
        padding = (0, size - len(rows))
        indices = BatchIndices(np.pad(rows, padding, constant_values=-1), np.pad(seeds, padding))
        return batcher.dense(batcher.pad([records[row] for row in rows.tolist()], indices), indices)

    options = grain.ReadOptions(num_threads=BATCHES_AHEAD, prefetch_buffer_size=BATCHES_AHEAD)
    numbers = grain.MapDataset.range(math.ceil(len(order.example) / size))
    with closing(iter(numbers.map(read).to_iter_dataset(options))) as iterator:
        yield from iterator


def _measure_stats(model: BoundModel, dataset: Dataset, rows: Rows) -> dict[str, FeatureStats]:
    """Returns the statistics of the model's inputs in these rows."""
    module, train = model.module, model.config.train
    batcher = RecordBatcher(model.spec, model.config.data, model.backend.dtype)

    def moments(batch: Batch) -> object:
        batch = with_rows(batch)
        batch = batch._replace(precomputed=module.precompute(batch))
        return batch_moments(module.inputs_to_normalize(batch))

    # `batch_moments` sums along the trainer's axis of devices, which here has length 1.
    measure = jax.jit(jax.vmap(moments, None, None, axis_name=DATA, axis_size=1))
    if not jax.eval_shape(measure, jax.eval_shape(batcher.zeros)):
        return {}
    size = math.ceil(train.batch_size / train.accumulate)
    parts = map(measure, _read(dataset, batcher, _in_order(rows), min(size, len(rows))))
    return combine_moments([jax.device_get(part) for part in parts])
