"""Turns a dataset's records into the batches of a compiled step.

`sampler` decides which rows are in each batch, and gives each a seed: the `BatchIndices`. A
`Loader` only fetches them, so all three in `loaders` give the same batches:

- `ResidentLoader` copies the whole dataset to every device once. For each step the host
  sends only the indices, and the step gathers its batch. This is the fastest.
- `ShardedLoader` does the same with the features divided among the devices.
- `StreamedLoader` reads each batch's records from disk, a few steps in advance. It is for
  datasets that do not fit on the devices, and for encoded frames.

Loaders move arrays and know nothing of their meaning. A collator of `collate` lays out the records
as those arrays, and makes the batch of them.
"""
