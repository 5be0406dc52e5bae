"""Video to features in batched PyTorch, with the networks and the work of the default recipe."""

import dataclasses
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import jax
import ml_dtypes
import numpy as np
import timm
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops

from jaxsocial.backbones.weights import load_weights
from jaxsocial.data.records import Scene
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.extract.decode import Frames
from jaxsocial.extract.detect import DUPLICATE_IOU, Detections, FrameOutputs
from jaxsocial.extract.sampling import canvas, spread
from jaxsocial.extract.slots import build_scene
from jaxsocial.runtime.resources import available_cores

WIDTH, HEADS, PERSON = 256, 8, 1


def resnet50() -> nn.Module:
    """Returns a ResNet-50 that gives its last feature map."""
    return timm.create_model("resnet50", num_classes=0, global_pool="", zero_init_last=False)


def _named(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


def _layer(*attentions: str) -> nn.ModuleDict:
    layer = _named(fc1=nn.Linear(WIDTH, 2048), fc2=nn.Linear(2048, WIDTH))
    for name in attentions:
        layer[name] = _named(**{f"{p}_proj": nn.Linear(WIDTH, WIDTH) for p in (*"qkv", "out")})
    layer.update({f"{name}_layer_norm": nn.LayerNorm(WIDTH) for name in (*attentions, "final")})
    return layer


def _attend(layer: nn.ModuleDict, name: str, x: Tensor, *qkv: Tensor) -> Tensor:
    heads = (
        layer[name][f"{p}_proj"](y).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        for p, y in zip("qkv", qkv, strict=True)
    )
    mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    return layer[f"{name}_layer_norm"](x + layer[name].out_proj(mixed))


def _feed(layer: nn.ModuleDict, x: Tensor) -> Tensor:
    return layer.final_layer_norm(x + layer.fc2(layer.fc1(x).relu_()))


class Detr(nn.Module):
    """A port of facebook/detr-resnet-50 without padding masks, so that attention is fused."""

    def __init__(self) -> None:
        super().__init__()
        decoder = nn.ModuleList(_layer("self_attn", "encoder_attn") for _ in range(6))
        self.model = _named(
            backbone=_named(conv_encoder=_named(model=resnet50())),
            input_projection=nn.Conv2d(2048, WIDTH, 1),
            query_position_embeddings=nn.Embedding(100, WIDTH),
            encoder=_named(layers=nn.ModuleList(_layer("self_attn") for _ in range(6))),
            decoder=_named(layers=decoder, layernorm=nn.LayerNorm(WIDTH)),
        )
        self.class_labels_classifier = nn.Linear(WIDTH, 92)
        box_layers = nn.ModuleList(nn.Linear(WIDTH, width) for width in (WIDTH, WIDTH, 4))
        self.bbox_predictor = _named(layers=box_layers)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.model.input_projection(self.model.backbone.conv_encoder.model(images))
        memory = maps.flatten(2).transpose(1, 2)
        axes = (torch.arange(1, n + 1, device=maps.device) / n for n in maps.shape[2:])
        rates = 2 * math.pi * 1e-4 ** (torch.arange(64, device=maps.device) / 64)
        angles = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[..., None] * rates
        position = torch.stack([angles.sin(), angles.cos()], -1).view(-1, WIDTH).to(maps.dtype)
        for layer in self.model.encoder.layers:
            placed = memory + position
            memory = _feed(layer, _attend(layer, "self_attn", memory, placed, placed, memory))
        queries, keys = self.model.query_position_embeddings.weight, memory + position
        x = queries.new_zeros(len(images), *queries.shape)
        for layer in self.model.decoder.layers:
            placed = x + queries
            x = _attend(layer, "self_attn", x, placed, placed, x)
            x = _feed(layer, _attend(layer, "encoder_attn", x, x + queries, keys, memory))
        x = self.model.decoder.layernorm(x)
        first, second, third = self.bbox_predictor.layers
        boxes = third(second(first(x).relu()).relu()).float().sigmoid()
        corners = ops.box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1)
        return self.class_labels_classifier(x).float().softmax(-1)[..., :-1], corners


def _loaded(network: nn.Module, source: str) -> nn.Module:
    """Returns `network` with the weights at `source`, and batch norms folded into convolutions."""
    stored = load_weights(source).tensors
    fresh = network.eval().state_dict()
    names = (name for name in fresh if not name.endswith("num_batches_tracked"))
    network.load_state_dict(fresh | {name: torch.tensor(stored[name]) for name in names})
    for parent in list(network.modules()):
        for (name, conv), (after, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, after, nn.Identity())
    return network


def _resize(images: Tensor, side: int) -> Tensor:
    size = canvas((images.shape[3], images.shape[2]), side)[::-1]
    if images.shape[2:] == size:
        return images
    scaled = functional.interpolate(images, size, mode="bilinear", antialias=True)
    return scaled.contiguous(memory_format=torch.channels_last)


def pool(maps: Tensor, boxes: Tensor, size: tuple[int, int], samples: int) -> Tensor:
    """Returns the RoIAlign of boxes that are given as fractions of the frame."""
    rois = functional.pad(boxes, (1, 0))
    rois[..., 0] = torch.arange(len(maps), device=maps.device)[:, None]
    rois[..., 1::2] *= maps.shape[3]
    rois[..., 2::2] *= maps.shape[2]
    pooled = ops.roi_align(maps.float(), rois.flatten(0, 1), size, 1.0, samples, aligned=True)
    return pooled.unflatten(0, boxes.shape[:2])


def _colours(images: Tensor, boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    middles = torch.stack([x1.lerp(x2, 0.25), y1, x1.lerp(x2, 0.75), y2], -1)
    bands = pool(images, middles, (32, 8), 2).reshape(*boxes.shape[:2], 3, 4, 64, 1)
    shares = (1 - (bands * (3 / 255) - torch.arange(4, device=bands.device)).abs()).relu()
    counts = torch.einsum("fnspr,fnspg,fnspb->fnsrgb", *shares.unbind(2))
    return (counts.flatten(2) / 256).sqrt()


def _select(probabilities: Tensor, boxes: Tensor, config: ExtractionConfig) -> Detections:
    """Suppresses duplicates greedily for the whole batch, without waiting for the host."""
    score, category = probabilities.max(-1)
    near, far = boxes[..., :2], boxes[..., 2:]
    sides = far[:, None].minimum(far[:, :, None]) - near[:, None].maximum(near[:, :, None])
    shared, area = (torch.mul(*x.unbind(-1)) for x in (sides.relu(), far - near))
    duplicate = shared > DUPLICATE_IOU * (area[:, None] + area[:, :, None] - shared)
    frame, picks, filled = torch.arange(len(boxes), device=boxes.device), [], []
    for kind, slots in ((category == PERSON, config.people), (category != PERSON, config.objects)):
        scores = torch.where(kind & (score > config.threshold) & (area > 0), score, -1)
        for _ in range(slots):
            top, best = scores.max(-1)
            scores = scores.masked_fill(duplicate[frame, best], -1)
            picks.append(best)
            filled.append(top >= 0)
    kept = frame[:, None], torch.stack(picks, 1)
    return Detections(boxes[kept], category[kept], score[kept], torch.stack(filled, 1))


class TorchExtractor:
    """An extractor for videos of one size, with `config.frames` or more and a true header."""

    def __init__(self, config: ExtractionConfig, batch_size: int, compiled: bool = False) -> None:
        torch.backends.cudnn.benchmark = True
        self.config, self.batch_size = config, batch_size
        self.on_gpu = torch.cuda.is_available()
        self.device, self.dtype = ("cuda", torch.bfloat16) if self.on_gpu else ("cpu", torch.float)
        self.detector, self.backbone = (
            _loaded(network, source).to(self.device, self.dtype, memory_format=torch.channels_last)
            for network, source in ((Detr(), config.detector), (resnet50(), config.backbone))
        )
        statistics = [timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD]
        self._mean, self._std = 255 * torch.tensor(statistics, device=self.device)[..., None, None]
        self._uploads = torch.cuda.Stream() if self.on_gpu else None
        self.networks = torch.compile(self._networks) if compiled else self._networks

    def _networks(self, images: Tensor, small: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images, small = (((x - self._mean) / self._std).to(self.dtype) for x in (images, small))
        return *self.detector(images), self.backbone(small)

    @torch.inference_mode()
    def outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the scaled frames, each query's class probabilities and box, and the maps."""
        images = pixels.permute(0, 3, 1, 2).to(torch.half if self.on_gpu else torch.float)
        images = _resize(images, self.config.detector_size)
        return images, *self.networks(images, _resize(images, self.config.backbone_size))

    @torch.inference_mode()
    def detect_and_embed(self, pixels: Tensor) -> FrameOutputs:
        """Returns each frame's boxes and features."""
        images, probabilities, boxes, maps = self.outputs(pixels)
        detections = _select(probabilities, boxes, self.config)
        colours = _colours(images, detections.boxes[:, : self.config.people])
        features = pool(maps, detections.boxes, (1, 1), 14).flatten(2), maps.mean((2, 3))
        return FrameOutputs(detections, colours, *(x.bfloat16() for x in features))

    def decode(self, paths: Iterable[Path]) -> Iterator[Frames]:
        """Yields each video's sampled frames, in order."""
        cores, pending = available_cores(), deque()
        with ThreadPoolExecutor(cores) as threads:
            for path in paths:
                pending.append(threads.submit(self._decode, path))
                if len(pending) > 3 * cores:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _decode(self, path: Path) -> Frames:
        with av.open(str(path)) as container:
            stream, scaler = container.streams.video[0], VideoReformatter()
            codec = stream.codec_context
            codec.thread_count = 1
            numbers = spread(stream.frames, self.config.frames)
            rows = {number: row for row, number in enumerate(numbers.tolist())}
            shape = (len(rows), codec.height, codec.width, 3)
            pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=self.on_gpu)
            for number, frame in zip(range(max(rows) + 1), container.decode(stream), strict=False):
                if number in rows:
                    rgb = scaler.reformat(frame, format="rgb24", threads=1)
                    pixels.numpy()[rows[number]] = rgb.to_ndarray()
            return Frames((codec.width, codec.height), numbers, pixels)

    def scenes(self, paths: Iterable[Path]) -> Iterator[Scene]:
        """Yields each video's scene, in order."""
        decoded, running = self.decode(paths), deque()
        clips_a_batch = max(self.batch_size // self.config.frames, 1)
        while clips := list(itertools.islice(decoded, clips_a_batch)):
            running.append(self._start(clips))
            if len(running) > 2:
                yield from self._finish(*running.popleft())
        while running:
            yield from self._finish(*running.popleft())

    def _start(self, clips: list[Frames]) -> tuple[list[Frames], list[FrameOutputs], object]:
        done = None
        if self.on_gpu:
            with torch.cuda.stream(self._uploads):  # copies overlap the batch before
                pixels = torch.cat([clip.pixels.cuda(non_blocking=True) for clip in clips])
            torch.cuda.current_stream().wait_stream(self._uploads)
            pixels.record_stream(torch.cuda.current_stream())
        else:
            pixels = torch.cat([clip.pixels for clip in clips])
        parts = [self.detect_and_embed(batch) for batch in pixels.split(self.batch_size)]
        parts = jax.tree.map(lambda x: x.to("cpu", non_blocking=True), parts)
        if self.on_gpu:
            done = torch.cuda.current_stream().record_event()
        return [dataclasses.replace(clip, pixels=[]) for clip in clips], parts, done

    def _finish(
        self, clips: list[Frames], parts: list[FrameOutputs], done: object
    ) -> Iterator[Scene]:
        if done:
            done.synchronize()
        outputs = jax.tree.map(
            lambda *x: _to_numpy(torch.cat(x)).reshape(len(clips), -1, *x[0].shape[1:]), *parts
        )
        for i, clip in enumerate(clips):
            yield build_scene(clip, jax.tree.map(operator.itemgetter(i), outputs))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
