"""The time and memory of the subspace model's step, as its synthetic dataset grows.

python -m benchmarks.subspace_scale FOLDER [--clips 2000 200000]
"""

import argparse
import itertools
import resource
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.subspace_clips import write_clips
from jaxsocial.config import load_config
from jaxsocial.data.layout import Layout
from jaxsocial.data.store import Dataset
from jaxsocial.training.constants import constants_of, fitted_on
from jaxsocial.training.devices import local_target
from jaxsocial.training.placement import training_program
from jaxsocial.training.step import Task

WARM_UP = 3


def measure(dataset: Dataset, placement: str, steps: int) -> str:
    config = load_config("subspace/paper", {"data.placement": placement})
    layout = Layout.of(config.data, dataset.schema, dataset.index)
    task, rows = Task(config, layout, local_target(config.train)), np.arange(len(dataset))
    program = training_program(task, dataset, 1)
    fitted = fitted_on(task, config, dataset, rows)
    constants = program.stack([constants_of(config, len(rows), {}, fitted)])
    state, (step,) = program.start(constants), program.steps
    inputs, times = program.training_inputs([rows], [0], [0], WARM_UP + steps), []
    for count in (WARM_UP, steps):
        times = [time.perf_counter(), time.process_time()]
        for batch in itertools.islice(inputs, count):
            state, report = jax.block_until_ready(step(state, constants, program.resident, batch))
    wall, cpu = (np.array([time.perf_counter(), time.process_time()]) - times) * 1e3 / steps
    inputs.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return (
        f"{len(rows):,} clips: {wall:.1f} ms a step ({cpu:.1f} of CPU time), loss "
        f"{float(report.loss[0]):.2f}, {step.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB "
        f"of temporaries, {state.examples.nbytes / 1e6:.0f} MB of free vectors, peak {peak:.2f} GB"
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
