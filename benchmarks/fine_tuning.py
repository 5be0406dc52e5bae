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

import jaxsocial
from benchmarks.product import Stepper
from jaxsocial.config.fields import parse_pairs
from jaxsocial.config.files import load_config
from jaxsocial.config.schema import Config
from jaxsocial.data.store import Dataset, is_dataset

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
    """Runs the steps of `jaxsocial train` on all clips, and returns what each stage did."""
    traced = []
    with closing(Stepper(config, dataset, rows=np.arange(len(dataset)))) as stepper:
        loss, weights = _loss(stepper), _backbone_weights(stepper)
        lengths = np.diff(stepper.run_params.bounds[0]).tolist()
        for number, stage in enumerate(stepper.compiled.fns.stages):
            stepper.stage, began = number, time.process_time()
            stepper.run(lengths[number])
            seconds = (time.process_time() - began) / lengths[number]
            old_loss, old_weights = loss, weights
            loss, weights = _loss(stepper), _backbone_weights(stepper)
            moved = {
                group: float(np.linalg.norm(weights[group] - old) / np.linalg.norm(old))
                for group, old in old_weights.items()
            }
            traced.append(Traced(stage.frozen, (old_loss, loss), moved, seconds))
    return traced


def _loss(stepper: Stepper) -> float:
    [inferred] = stepper.compiled.infer_rows(stepper.state.params, stepper.run_params, stepper.rows)
    terms = inferred["terms"].values()
    return float(
        sum(np.sum(x * weights, where=weights > 0) / weights.sum() for x, weights in terms)
    )


def _backbone_weights(stepper: Stepper) -> dict[str, np.ndarray]:
    return {
        group: np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)])
        for group, params in stepper.state.params.items()
        if "backbone" in group
    }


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
