"""Datasets, and the way from a record on disk to a batch in a training step.

A *record* is one example without padding: a `Scene` (the boxes of a clip or photo) or a `Views`
(named vectors). A *row* is a record's number in its dataset. One record travels as follows.

1. `store.Dataset` reads the record's bytes from disk and decodes them. Its `Schema` says what all
   records share, and its `Index` lists them without reading them (`records`).
2. `folds.split_rows` decides whether the row is for training, validation or testing. It keeps
   copies of a training clip out of the other splits, and knows them by the digests of `copies`.
3. `spec.BatchSpec` fixes the padded shape of a run's batches: frames, people, objects and pairs.
4. `loading.sampler` maps the run's seed and the step to the rows of a batch, with a seed for each.
5. A loader of `loading` brings those rows to the devices, where its collator pads them into a
   `SceneBatch` or `ViewsBatch` (`batch`).
6. `augment` mirrors, zooms and recolours a training scene, inside the compiled step.

`records`, `store`, `folds`, `copies` and `spec` do not import JAX, so `prepare` starts quickly.
"""
