"""Trains each scene model through pretrained backbones, on the few real frames at hand.

    python -m benchmarks.fine_tuning DATA_FOLDER

For each stage it prints the loss on the training clips, before and after, and how far each
backbone moved. It fails unless the loss falls, and the backbones move just where they are not
frozen. So few clips are learned by heart: this checks the machinery, and is no result.
"""

import argparse
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxsocial.training.grid import measure_moments
from jaxsocial.training.placement import training_program

import jaxsocial
from jaxsocial.config.fields import parse_pairs
from jaxsocial.config.files import load_config
from jaxsocial.config.schema import Config
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.runtime.devices import make_mesh
from jaxsocial.training.commands import task_for
from jaxsocial.training.constants import constants_of, fit_buffers
from jaxsocial.training.evaluation import infer_rows

FRAMES_ALONE = "keep_frames=true pixels=false"
AUGMENTED = "data.zoom=0.1 data.shift=0.05 data.colour=0.1"
# The format, its source and options; the preset, and what makes it small enough for a CPU.
CASES = {
    "msir": (
        "volleyball",
        "volleyball/sample",
        "skip_missing=true image_size=320,180",
        "msir/volleyball",
        "model.width=128 train.batch_size=1",
    ),
    "dual_glance": (
        "pisc",
        "pisc",
        "skip_missing=true image_size=96,96 context=8 detector_size=256",
        "dual_glance/pisc",
        "model.width=128 model.context_backbone.dense=false model.dropout=0 train.batch_size=4 "
        "model.person_backbone.name=resnet18 model.person_backbone.crop_size=64 "
        "model.union_backbone.name=resnet18 model.union_backbone.crop_size=64",
    ),
    "msgrm": (
        "ut_interaction",
        "ut_interaction/segmented_set1",
        "frames=4 image_size=128,96 detector_size=256",
        "msgrm/ut_interaction",
        "model.backbone.name=resnet18 model.backbone.stages=3 model.inputs=appearance "
        "data.frames=4 train.batch_size=3 train.weight_decay=0 train.learning_rates.backbone=1e-4",
    ),
}


class Traced(NamedTuple):
    """What one stage did."""

    frozen: tuple[str, ...]
    losses: tuple[float, float]  # of all clips, without augmentation or dropout
    moved: dict[str, float]  # for each backbone, the norm of its change over its own norm
    seconds: float  # of CPU time, a step

    @property
    def is_right(self) -> bool:
        return all((far == 0) == (group in self.frozen) for group, far in self.moved.items())


def trace(config: Config, dataset: Dataset) -> list[Traced]:
    """Runs the steps of `jaxsocial train` on all clips."""
    task, rows = task_for(config, dataset), np.arange(len(dataset))
    program = training_program(task, dataset, 1, make_mesh(1, jax.devices()[:1]))
    [stats], buffers = (
        measure_moments(program, [rows]),
        fit_buffers(config, task.spec, dataset, rows),
    )
    own = constants_of(config, len(rows), stats, buffers)
    constants = program.stack([own])
    state, traced = program.start(constants), []

    def look() -> tuple[float, dict[str, np.ndarray]]:
        terms = infer_rows(program, state.params, constants, [rows])[0]["terms"].values()
        loss = sum(np.sum(x * weights, where=weights > 0) / weights.sum() for x, weights in terms)
        groups = {k: jax.tree.leaves(v) for k, v in state.params.items() if "backbone" in k}
        return float(loss), {k: np.concatenate(list(map(np.ravel, v))) for k, v in groups.items()}

    loss, weights = look()
    for stage, step, begin, end in zip(
        task.stages, program.steps, own.bounds[:-1], own.bounds[1:], strict=True
    ):
        began = time.process_time()
        with closing(program.training_inputs([rows], [0], [begin], int(end - begin))) as inputs:
            for batch in inputs:
                state, _ = jax.block_until_ready(step(state, constants, program.resident, batch))
        seconds = (time.process_time() - began) / (end - begin)
        (before, earlier), (loss, weights) = (loss, weights), look()
        norm = np.linalg.norm
        moved = {k: float(norm(weights[k] - old) / norm(old)) for k, old in earlier.items()}
        traced.append(Traced(stage.frozen, (before, loss), moved, seconds))
    return traced


def prepared(model: str, data: Path, out: Path) -> Dataset:
    format, source, options, _, _ = CASES[model]
    if not is_dataset(out):
        with tempfile.TemporaryDirectory() as few:
            if format == "ut_interaction":  # the first sequence has one clip of each class
                for video in (data / source).glob("*_1_*.avi"):
                    shutil.copy(video, few)
            folder = few if format == "ut_interaction" else data / source
            jaxsocial.prepare(format, folder, *f"{FRAMES_ALONE} {options}".split(), out=out)
    return Dataset(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds volleyball, pisc and ut_interaction")
    parser.add_argument("settings", nargs="*", help="key=value, for every model")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keep", type=Path, help="a folder in which the datasets stay")
    args = parser.parse_args()
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for model in args.models:
            dataset = prepared(model, args.data, (args.keep or Path(scratch)) / model)
            *_, preset, small = CASES[model]
            settings: Any = f"train.steps=40 {AUGMENTED} {small}".split() + args.settings
            stages = trace(load_config(preset, parse_pairs(settings)), dataset)
            for number, (_, (before, after), moved, seconds) in enumerate(stages, 1):
                print(
                    f"{model}, {len(dataset)} clips, stage {number}: loss {before:.3f} to "
                    f"{after:.3f}, {seconds:.2f} CPU s a step; moved: "
                    + ", ".join(f"{group} {far:.2g}" for group, far in moved.items()),
                    flush=True,
                )
            if not (stages[-1].losses[1] < stages[0].losses[0] and all(s.is_right for s in stages)):
                failed.append(model)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
