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
from jaxsocial.training.placement import training_program

from benchmarks.subspace_clips import write_clips
from jaxsocial.config.files import load_config
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset
from jaxsocial.runtime.devices import local_backend
from jaxsocial.training.constants import constants_of, fit_buffers
from jaxsocial.training.step import Task

WARM_UP = 3


def measure(dataset: Dataset, placement: str, steps: int) -> str:
    config = load_config("subspace/paper", {"data.placement": placement})
    spec = BatchSpec.of(config.data, dataset.schema, dataset.index)
    task, rows = (
        Task(config, spec, local_backend(config.train.precision, config.train.kernels)),
        np.arange(len(dataset)),
    )
    program = training_program(task, dataset, 1)
    buffers = fit_buffers(config, task.spec, dataset, rows)
    constants = program.stack([constants_of(config, len(rows), {}, buffers)])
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
