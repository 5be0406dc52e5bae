"""Pretrained image and text networks in Flax, which read PyTorch's weights.

`resnet`, `vgg`, `inception`, `detr` and `clip` each define a network, and a `read_*` function that
infers its size from the tensors that `weights` loads. `pretrained` gives frozen networks for
extraction, and `trainable` gives the weights in the form that is fine-tuned.
"""
