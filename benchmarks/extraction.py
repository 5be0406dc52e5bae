"""Times video to features against a batched PyTorch pipeline, on synthetic H.264 videos.

python -m benchmarks.extraction --out extraction.json
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import av
import jax
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.twins.extraction import Detr, TorchExtractor, pool, resnet50
from jaxsocial.config.fields import parse_pairs
from jaxsocial.extract.config import ExtractionConfig, extraction_config
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.detect import FrameOutputs
from jaxsocial.extract.pipeline import Extractor
from jaxsocial.extract.prefetch import prefetch_clips
from jaxsocial.runtime.resources import available_cores

BITS_A_PIXEL = 0.1  # 2.8 Mbit/s at 720p and 30 frames a second


def encode_video(path: Path, frames: int, height: int) -> None:
    """Writes a drifting texture with three moving patches, with x264's default frame types."""
    width, rng = height * 16 // 9 // 2 * 2, np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(0, 256, (height // 12, width // 12, 3), np.uint8))
    texture = np.asarray(coarse.resize((width + frames, height), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
        encoder = stream.codec_context
        encoder.width, encoder.height = width, height
        encoder.bit_rate = int(BITS_A_PIXEL * width * height * 30)
        for t in range(frames):
            image = texture[:, t : t + width].copy()
            for patch in range(3):
                left = int(width * 0.4 * (1 + np.sin(t / 40 + 2 * patch)))
                image[height // 4 :, left : left + width // 8] = texture[
                    height // 4 :, : width // 8
                ]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


def write_random_weights(network: torch.nn.Module, path: Path) -> str:
    """Saves a network's random weights as safetensors, and returns their path."""
    for name, tensor in network.state_dict().items():
        if name.endswith("bn3.weight"):
            tensor.fill_(0.3)  # keeps activations near 1 through the residual blocks
    save_file(network.state_dict(), path)
    return str(path)


def disagreement(
    outputs: FrameOutputs, twin: TorchExtractor, pixels: torch.Tensor
) -> dict[str, float]:
    """Returns the mean errors on the same pixels, against the twin's query nearest each box."""
    _, chances, candidates, maps = twin.outputs(pixels)
    boxes, category, score, filled, box_features, frame_features = (
        torch.tensor(np.asarray(x, np.float32), device=twin.device)
        for x in (*outputs.detections, outputs.box_features, outputs.frame_features)
    )
    filled, frame = filled.bool(), torch.arange(len(boxes), device=twin.device)[:, None]
    distance, nearest = (boxes[:, :, None] - candidates[:, None]).abs().amax(-1).min(-1)
    with torch.inference_mode():
        pooled = pool(maps, boxes, (1, 1), 14).flatten(2)

    def relative(ours: torch.Tensor, theirs: torch.Tensor) -> float:
        return float((ours - theirs).norm() / theirs.norm())

    return {
        "boxes": float(distance[filled].mean()),
        "scores": relative(score[filled], chances[frame, nearest, category.long()][filled]),
        "box_features": relative(box_features[filled], pooled[filled]),
        "frame_features": relative(frame_features, maps.float().mean((2, 3))),
    }


def in_turn(sides: dict[str, Callable[[], object]], frames: int, repeats: int) -> dict:
    """Returns each side's sampled frames a second, and the ratio of the medians."""
    rates = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            rates[name].append(frames / (time.perf_counter() - start))
    result = {
        name: {"median": float(np.median(runs)), "min": min(runs), "max": max(runs)}
        for name, runs in rates.items()
    }
    return result | {"ratio": result["jaxsocial"]["median"] / result["pytorch"]["median"]}


_PEAK = """
import resource, sys
from jaxsocial.extract.decode import Clip, read_frames
from jaxsocial.extract.sampling import canvas
read_frames(Clip(sys.argv[1]), int(sys.argv[2]), lambda size: canvas(size, int(sys.argv[3])))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def decoding_peak(path: Path, config: ExtractionConfig) -> float:
    """Returns the peak MiB of decoding in a fresh process. Later shapes ignore the length."""
    command = [sys.executable, "-c", _PEAK, path, str(config.frames), str(config.frame_size)]
    # A direct child would start from this process's peak.
    return float(subprocess.check_output(["sh", "-c", '"$@"; exit $?', "sh", *command]))


def measure(args: argparse.Namespace, folder: Path) -> dict:
    """Returns the speeds, the disagreement and the memory of extraction, on videos in `folder`."""
    torch.manual_seed(0)
    options = parse_pairs(args.keys)
    for key, network in (("detector", Detr), ("backbone", resnet50)):
        if key not in options:
            options[key] = write_random_weights(network(), folder / f"{key}.safetensors")
    config = extraction_config({"threshold": 0} | options)
    short, long = folder / "short.mp4", folder / "long.mp4"
    encode_video(short, args.length, args.height)
    paths = [shutil.copy(short, folder / f"{i}.mp4") for i in range(args.clips)]

    def clips() -> list[Clip]:
        for path in paths:
            path.touch()  # so that no repeat finds the file's index already read
        return [Clip(path) for path in paths]

    def peaks() -> dict[str, float]:
        encode_video(long, 10 * args.length, args.height)
        return {path.stem: decoding_peak(path, config) for path in (short, long)}

    with ThreadPoolExecutor(1) as background:  # ends before anything is timed
        memory = background.submit(peaks)
        ours = Extractor(config)
        frames = next(prefetch_clips(clips(), config)).pixels
        pixels = np.stack([frames[i % len(frames)] for i in range(ours.batch_size)])
        on_device, start = jax.device_put(pixels), time.perf_counter()
        outputs = jax.device_get(ours.detect_and_embed(on_device))
        first_batch = time.perf_counter() - start
        twin = TorchExtractor(config, ours.batch_size, args.compile)
        on_twin = torch.tensor(pixels, device=twin.device)
        errors = disagreement(outputs, twin, on_twin)
        mine, theirs = list(ours.scenes(clips()[:4])), list(twin.scenes(paths))
    a, b = (scenes[0].frame_features.astype(np.float32) for scenes in (mine, theirs))
    errors["frame_features_from_file"] = float(np.linalg.norm(a - b) / np.linalg.norm(b))
    # From a file the scalers differ: the decoder's here, and PyTorch's there.
    limits = dict.fromkeys(errors, 0.05 if twin.on_gpu else 0.005) | {
        "frame_features_from_file": 0.1
    }

    batches = 10 if twin.on_gpu else 3
    stages = {
        "video_to_features": {
            "jaxsocial": lambda: deque(ours.scenes(clips()), 0),
            "pytorch": lambda: deque(twin.scenes(paths), 0),
        },
        "decoding_only": {
            "jaxsocial": lambda: deque(prefetch_clips(clips(), config), 0),
            "pytorch": lambda: deque(twin.decode(paths), 0),
        },
    }
    device_only = {
        "jaxsocial": lambda: jax.block_until_ready(
            [ours.detect_and_embed(on_device) for _ in range(batches)]
        ),
        "pytorch": lambda: [twin.detect_and_embed(on_twin) for _ in range(batches)][
            -1
        ].frame_features.cpu(),
    }
    total = args.clips * config.frames
    rates = {name: in_turn(sides, total, args.repeats) for name, sides in stages.items()}
    rates["device_only"] = in_turn(device_only, batches * ours.batch_size, args.repeats)
    return {
        "device": jax.devices()[0].device_kind,
        "cores": available_cores(),
        "versions": {"jax": jax.__version__, "torch": torch.__version__, "av": av.__version__},
        "videos": f"synthetic: {args.clips} x {args.length} frames of {args.height}p H.264",
        "keys": args.keys,
        "torch_compile": args.compile,
        "batch_size": ours.batch_size,
        "first_batch_seconds": first_batch,
        "errors": errors,
        "agree": all(errors[name] <= limit for name, limit in limits.items()),
        "frames_per_second": rates,
        "decoding_peak_mib": memory.result(),
    }


def main() -> None:
    """Runs the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "keys", nargs="*", help="extraction keys; without detector= or backbone=, random weights"
    )
    parser.add_argument("--clips", type=int, default=64 if torch.cuda.is_available() else 2)
    parser.add_argument("--length", type=int, default=150, help="frames in a video")
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="torch.compile the twin's networks")
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = measure(args, Path(folder))
    text = json.dumps(result, indent=2)
    print(text)
    if args.out:
        args.out.write_text(text + "\n")
    if not result["agree"]:
        sys.exit("The two sides disagree, so the ratios do not count.")


if __name__ == "__main__":
    main()
