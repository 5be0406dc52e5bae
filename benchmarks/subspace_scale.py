"""The time and memory of the subspace model's step, as its synthetic dataset grows.

python -m benchmarks.subspace_scale FOLDER [--clips 2000 200000]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.product import ENDLESS, Stepper
from benchmarks.subspace_clips import write_clips
from jaxsocial.config.files import load_config
from jaxsocial.data.store import Dataset

WARM_UP = 3


def measure(dataset: Dataset, placement: str, steps: int) -> str:
    """Returns a line with the step's time and memory."""
    config = load_config("subspace/paper", {"data.placement": placement, "train.steps": ENDLESS})
    stepper = Stepper(config, dataset)
    stepper.run(WARM_UP)
    start = np.array([time.perf_counter(), time.process_time()])
    stepper.run(steps)
    wall, cpu = (np.array([time.perf_counter(), time.process_time()]) - start) * 1e3 / steps
    stepper.rest()
    stepper.close()
    temporaries = stepper.compiled.steps[0].memory_analysis().temp_size_in_bytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return (
        f"{len(dataset):,} clips: {wall:.1f} ms a step ({cpu:.1f} of CPU time), "
        f"{temporaries / 1e6:.0f} MB of temporaries, "
        f"{stepper.state.examples.nbytes / 1e6:.0f} MB of free vectors, peak {peak:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the datasets, which are deleted afterwards")
    parser.add_argument("--clips", type=int, nargs="+", default=[2000, 200_000])
    parser.add_argument("--placement", default="stream")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    for clips in sorted(options.clips):  # the peak is the process's
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            write_clips(Path(folder) / "data", clips)
            dataset = Dataset(Path(folder) / "data")
            print(measure(dataset, options.placement, options.steps), flush=True)


if __name__ == "__main__":
    main()
