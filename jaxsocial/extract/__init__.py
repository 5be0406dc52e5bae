"""Turns videos and images into scenes: sampled frames with boxes, tracks and features.

`pipeline.Extractor` is the entry point, and `config` holds its settings. One clip goes as follows.

1. `selection` chooses the frames to decode, and the instants that they stand for.
2. `clips` decodes them, through `decode` and `media`, into a `DecodedClip`. If the user gave boxes
   (`given`), they are attached here.
3. `prefetch` batches the frames of several clips for the programs of `detect`, which find people
   and objects and compute their features.
4. `slots` turns those padded outputs into a `Scene`, in which `tracks` links the people over time.
5. `resample` moves the scene to the chosen instants, if the video has another frame rate.

`rates` finds the frame rate of a new dataset, and `retimed` adapts a stored dataset to a run's.
"""
