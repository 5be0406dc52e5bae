"""Trains what a plan has left. Each step is compiled once, for as many groups as memory needs."""

from collections.abc import Sequence

import jax

from jaxsocial.runs.run import clear_report
from jaxsocial.runtime import distributed
from jaxsocial.runtime.progress import Advance, log, progress
from jaxsocial.sweeps.plan import Compilation, SweepPlan
from jaxsocial.training.commands import begin_runs, explain_full_memory, lock_run_dir
from jaxsocial.training.compile import ResidentCache, compile_training
from jaxsocial.training.loop import RunSpec, fit
from jaxsocial.training.writer import Callback, check_callbacks

# A CPU is busy with one run, and slows once several outgrow its cache.
MAX_RUNS_PER_ACCELERATOR, MAX_RUNS_PER_CPU = 64, 2


def train_sweep(plan: SweepPlan, callbacks: Sequence[Callback] = ()) -> None:
    """Writes the sweep's manifest, and trains or resumes each run that has no result.

    Each of the `callbacks` gets the events of all those runs, which `Event.run` tells apart.
    """
    check_callbacks(callbacks)
    log.info(plan.describe())
    names = [[run.path.name for run in compilation.runs] for compilation in plan.compilations]
    distributed.assert_equal(names, "the runs to train")
    with lock_run_dir(plan.sweep.path):
        if plan.overwrite:
            distributed.run_on_host0(lambda: clear_report(plan.sweep.path))
        distributed.run_on_host0(plan.sweep.write)
        # All begin first, so that a sweep killed while it overwrites keeps none of the old results.
        unfinished = [_begin(plan, compilation) for compilation in plan.compilations]
        if not any(unfinished):
            return
        cache = ResidentCache()
        with progress("Runs", sum(map(len, unfinished))) as advance:
            for compilation, specs in zip(plan.compilations, unfinished, strict=True):
                if specs:
                    _fit_in_groups(plan, compilation, specs, cache, callbacks, advance)


def _begin(plan: SweepPlan, compilation: Compilation) -> list[RunSpec]:
    """Begins the runs, and returns those without a result: another job may have finished some."""
    runs = begin_runs(compilation.fns, plan.dataset, compilation.runs, plan.overwrite)
    indices = distributed.run_on_host0(lambda: [i for i, run in enumerate(runs) if not run.result])
    return [RunSpec(runs[index], runs[index].splits(plan.dataset)) for index in indices]


def _fit_in_groups(
    plan: SweepPlan,
    compilation: Compilation,
    specs: list[RunSpec],
    cache: ResidentCache,
    callbacks: Sequence[Callback],
    advance: Advance,
) -> None:
    fns = compilation.fns
    is_cpu = fns.backend.platform == "cpu"
    # Rounding may depend on a group's size, so a CPU resumes with that of the unbroken sweep.
    runs = compilation.total if is_cpu else len(specs)
    max_group = jax.device_count() * (MAX_RUNS_PER_CPU if is_cpu else MAX_RUNS_PER_ACCELERATOR)
    with explain_full_memory(fns.config):
        compiled = compile_training(fns, plan.dataset, runs, max_group=max_group, cache=cache)
        size = compiled.sharding.runs
        for start in range(0, len(specs), size):
            group = specs[start : start + size]  # a short last one is padded
            for spec, result in zip(group, fit(compiled, group, callbacks), strict=True):
                if result["diverged"]:
                    log.warning(f"{spec.run.path.name} diverged after step {result['step']}.")
            advance(len(group))
