"""Trains what a plan has left: each program once compiled, in as many chunks as memory needs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax

from jaxsocial.config import fields
from jaxsocial.data.loading.resident import ResidentLoader
from jaxsocial.data.store import Dataset
from jaxsocial.runs.run import clear_report
from jaxsocial.runtime import devices, distributed
from jaxsocial.runtime.progress import Advance, log, progress
from jaxsocial.sweeps.plan import Plan
from jaxsocial.training.callbacks import Callback
from jaxsocial.training.commands import NewRun, begin_runs, claimed
from jaxsocial.training.faults import full_memory
from jaxsocial.training.grid import Member
from jaxsocial.training.loop import fit
from jaxsocial.training.placement import placements, training_program
from jaxsocial.training.program import Program
from jaxsocial.training.step import Task

# Members on a device at a time. A CPU is busy with one, and slows once they outgrow its cache.
MAX_TOGETHER, MAX_TOGETHER_ON_CPU = 64, 2


def train_sweep(plan: Plan, callbacks: Sequence[Callback] = ()) -> None:
    log.info(plan.describe())
    distributed.assert_equal(
        [[job.path.name for job in jobs] for _, jobs in plan.programs], "the runs to train"
    )
    with claimed(plan.sweep.path):
        if plan.overwrite:
            distributed.run_on_host0(lambda: clear_report(plan.sweep.path))
        distributed.run_on_host0(plan.sweep.write)
        # All begin first, so that a sweep killed while it overwrites keeps none of the old results.
        left = [_begin(plan, task, jobs) for task, jobs in plan.programs]
        if not any(left):
            return
        previous = None
        with progress("Runs", sum(map(len, left))) as advance:
            for (task, _), total, members in zip(plan.programs, plan.totals, left, strict=True):
                if members:
                    previous = _fit_all(plan.dataset, task, members, total, previous, advance)


def _fit_all(
    dataset: Dataset,
    task: Task,
    members: list[Member],
    total: int,
    previous: Program | None,
    advance: Advance,
) -> Program:
    # Rounding may depend on a chunk's size, so a CPU resumes with that of the unbroken sweep.
    count = total if task.backend.platform == "cpu" else len(members)
    with full_memory(task):
        program = fitting_program(task, dataset, count)
        _hand_over_data(previous, program)
        size = program.members
        for start in range(0, len(members), size):
            _fit_chunk(program, members[start : start + size])
            advance(program.members)
    return program


def fitting_program(task: Task, dataset: Dataset, count: int) -> Program:
    """The program for `count` members in equal chunks. It streams only if not one member fits
    beside the data."""
    limit, asked = devices.memory_limit(), task.config.data.placement
    together = MAX_TOGETHER_ON_CPU if task.backend.platform == "cpu" else MAX_TOGETHER
    for placement in placements(task, jax.device_count()):
        placed = replace(task, config=fields.replace(task.config, {"data.placement": placement}))
        most = together * jax.device_count()
        while most:
            size = math.ceil(count / math.ceil(count / most))
            program = training_program(placed, dataset, size)
            data = program.data_bytes
            if data >= limit:
                break
            if program.step_bytes < limit:
                if placement == "stream" != asked and not task.spec.schema.image_size:
                    log.info("Streaming: the data does not fit on the device beside one run.")
                return program
            share = (limit - data) / (program.step_bytes - data)
            most = min(max(int(size * share), 1), size - 1)
    return training_program(task, dataset, 1)  # nothing fits: as `train` would go on, or refuse


def _begin(plan: Plan, task: Task, jobs: list[NewRun]) -> list[Member]:
    """Those still to train: a requeued job, or one that ended since the plan, has done some."""
    runs = begin_runs(task, plan.dataset, jobs, plan.overwrite)
    places = distributed.run_on_host0(lambda: [n for n, run in enumerate(runs) if not run.result])
    return [Member(runs[n], runs[n].splits(plan.dataset)) for n in places]


def _fit_chunk(program: Program, members: list[Member]) -> None:
    program.members = len(members)  # a short last chunk is padded to the compiled size
    for member, result in zip(members, fit(program, members), strict=True):
        if result["diverged"]:
            log.warning(f"{member.run.path.name} diverged after step {result['step']}.")


def _hand_over_data(old: Program | None, new: Program) -> None:
    """The device never holds two copies, and equal layouts read the dataset only once."""
    tables = vars(old).pop("resident", None) if old else None
    if old and tables and isinstance(new.loader, ResidentLoader):
        same = old.task.spec == new.task.spec and type(old.loader) is type(new.loader)
        if same and old.loader.compute_dtype == new.loader.compute_dtype:
            shapes = new.loader.resident_shapes()
            moved = {
                k: jax.device_put(tables[k], shapes[k].sharding)
                for k in new.loader.collator.tables()
            }
            new.resident = new.loader.with_invariants(moved)
