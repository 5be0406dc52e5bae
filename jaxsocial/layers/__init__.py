"""Flax layers and array functions that the models share.

- `dense`, `convolution`, `lstm`, `transformer`: the usual layers, with faster backward passes.
- `multi_scale`, `operator_layers`: layers in sliding windows, of the GCN and of any operator.
- `attention`: gates on the nodes of a clip.
- `geometry`, `roi_align`: features of boxes, from their coordinates or from a feature map.
- `filled`: runs a costly function on the filled slots alone.
- `pooling`, `tracks`, `norms`, `losses`: masked pooling and dropout, sums along tracks, lengths of
  vectors, and cross-entropy.

A `*_kernel` module holds the Pallas kernels that replace a plain formula on a GPU. Layers choose
among such equivalent forms by their `Backend`.
"""
