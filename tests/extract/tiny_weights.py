"""Tiny networks with random weights, as folders in the hub's format. Needs no PyTorch.

from tests.extract.tiny_weights import tiny_options
prepare("videos", source, out, tiny_options(tmp_path))
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RESNET_WIDTH = 16
VGG_WIDTH = 12


def tiny_options(folder) -> dict:
    """Writes a detector and a backbone under `folder`, and gives the extraction keys for them."""
    return {
        "detector": str(write_detr(Path(folder) / "detr")),
        "backbone": str(write_resnet(Path(folder) / "resnet")),
        "frames": 4,
        "threshold": 0.0,
        "detector_size": 64,
        "backbone_size": 32,
        "crop_size": 32,
    }


def write_resnet(folder):
    return _Tensors().resnet("").save(folder)


def write_vgg(folder):
    tensors = _Tensors()
    for stage in range(5):
        tensors.layer(f"features.{3 * stage}", 4, 4 if stage else 3, 3, 3)
    tensors.layer("pre_logits.fc1", VGG_WIDTH, 4, 7, 7)
    tensors.layer("pre_logits.fc2", VGG_WIDTH, VGG_WIDTH, 1, 1)
    return tensors.save(folder)


def write_detr(folder, width=16):
    tensors = _Tensors().resnet("model.backbone.conv_encoder.model.")
    tensors.layer("model.input_projection", width, RESNET_WIDTH, 1, 1, gain=0.2)
    tensors["model.query_position_embeddings.weight"] = 4 * tensors.rng.normal(size=(12, width))
    for half, parts in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        layer = f"model.{half}.layers.0"
        tensors.layer(f"{layer}.fc1", 32, width).layer(f"{layer}.fc2", width, 32)
        for part in parts:
            for projection in ("q", "k", "v", "out"):
                tensors.layer(f"{layer}.{part}.{projection}_proj", width, width)
        for part in (*parts, "final"):
            tensors.norm(f"{layer}.{part}_layer_norm", width)
    tensors.norm("model.decoder.layernorm", width)
    # Opposite rows make each query a person or a cup, so that both kinds turn up.
    row = tensors.rng.normal(size=width)
    tensors["class_labels_classifier.weight"] = np.outer([-0.2, 0.2, 0], row)
    tensors["class_labels_classifier.bias"] = np.array([0.75, -0.75, 0])
    for i, outputs in enumerate((width, width, 4)):
        tensors.layer(f"bbox_predictor.layers.{i}", outputs, width)
    return tensors.save(folder, encoder_attention_heads=2, id2label={0: "cup", 1: "person"})


class _Tensors(dict):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def layer(self, name, *shape, gain=1.4, bias=True):
        self[f"{name}.weight"] = self.rng.normal(0, gain / np.prod(shape[1:]) ** 0.5, shape)
        if bias:
            self[f"{name}.bias"] = self.rng.normal(0, 0.05, shape[0])
        return self

    def norm(self, name, width):
        self[f"{name}.weight"], self[f"{name}.bias"] = np.ones(width), np.zeros(width)

    def conv(self, name, norm, outputs, inputs, size):
        self.layer(name, outputs, inputs, size, size, bias=False).norm(norm, outputs)
        self[f"{norm}.running_mean"] = np.zeros(outputs)
        self[f"{norm}.running_var"] = np.ones(outputs)

    def resnet(self, prefix, width=RESNET_WIDTH):
        self.conv(f"{prefix}conv1", f"{prefix}bn1", width, 3, 7)
        for stage in range(1, 5):
            block = f"{prefix}layer{stage}.0"
            for i in (1, 2):
                self.conv(f"{block}.conv{i}", f"{block}.bn{i}", width, width, 3)
            if stage > 1:
                self.conv(f"{block}.downsample.0", f"{block}.downsample.1", width, width, 1)
        return self

    def save(self, folder, **config):
        folder.mkdir(parents=True, exist_ok=True)
        save_file({k: v.astype(np.float32) for k, v in self.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder
