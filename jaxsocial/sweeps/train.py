"""Trains what a plan has left: each program once compiled, in as many chunks as memory needs."""

import math
from dataclasses import replace
from typing import Any

import jax

from jaxsocial import settings
from jaxsocial.data.resident import ResidentLoader
from jaxsocial.data.store import Dataset
from jaxsocial.progress import log
from jaxsocial.sweeps.plan import Job, Plan
from jaxsocial.training import devices
from jaxsocial.training.loop import Member, fit
from jaxsocial.training.placement import training_program
from jaxsocial.training.program import Program
from jaxsocial.training.run import Run
from jaxsocial.training.step import Task

MOST_TOGETHER = 64  # members on a device


def train_sweep(plan: Plan) -> None:
    log.info(plan.describe())
    plan.sweep.write()
    # All begin first, so that a sweep killed while it overwrites keeps none of the old results.
    left = [(task, [_begin(plan, task, job) for job in jobs]) for task, jobs in plan.programs]
    total, done, previous = sum(len(members) for _, members in left), 0, None
    for task, members in left:
        program = fitting_program(task, plan.dataset, len(members))
        _hand_over_data(previous, program)
        size, previous = program.members, program
        for start in range(0, len(members), size):
            chunk = members[start : start + size]
            log.info(f"Runs {done + 1} to {done + len(chunk)} of {total}.")
            program.members, done = len(chunk), done + len(chunk)  # a short chunk is padded
            for member, result in zip(chunk, fit(program, chunk), strict=True):
                if result["diverged"]:
                    log.warning(f"{member.run.path.name} diverged after step {result['step']}.")


def fitting_program(task: Task, dataset: Dataset, count: int) -> Program:
    """The program for equal chunks of `count` members. It streams only if no chunk is so small
    that it fits beside the data."""
    limit, asked = devices.memory_limit(), task.config.data.placement
    for placement in ("device", "stream") if asked == "auto" else (asked,):
        placed = replace(task, config=settings.replace(task.config, {"data.placement": placement}))
        most = MOST_TOGETHER * jax.device_count()
        while most:
            size = math.ceil(count / math.ceil(count / most))
            program = training_program(placed, dataset, size)
            data = _bytes(program.loader.resident_shapes())
            if data >= limit:
                break
            if program.step_bytes < limit:
                return program
            share = (limit - data) / max(program.step_bytes - data, 1)
            most = min(max(int(size * share), 1), size - 1)
    return program


def _begin(plan: Plan, task: Task, job: Job) -> Member:
    run = Run.begin(job.path, job.config, plan.dataset, task.layout, plan.overwrite, task.sources)
    return Member(run, job.splits)


def _hand_over_data(old: Program | None, new: Program) -> None:
    """The device never holds two copies, and equal layouts read the dataset only once."""
    tables = vars(old).pop("resident", None) if old else None
    if old and tables and isinstance(new.loader, ResidentLoader):
        same = old.task.layout == new.task.layout
        if same and old.loader.feature_dtype == new.loader.feature_dtype:
            everywhere = jax.NamedSharding(new.mesh, jax.P())
            tables = jax.device_put(tables._replace(invariants=None), everywhere)
            new.resident = new.loader.with_invariants(tables, everywhere)


def _bytes(shapes: Any) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in jax.tree.leaves(shapes))
