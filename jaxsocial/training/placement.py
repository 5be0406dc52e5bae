"""Puts a dataset as near to the step as it fits."""

import jax
from jax.sharding import Mesh

from jaxsocial.data.resident import ResidentLoader
from jaxsocial.data.store import Dataset
from jaxsocial.data.streamed import StreamedLoader
from jaxsocial.progress import log
from jaxsocial.training import devices
from jaxsocial.training.program import Program
from jaxsocial.training.step import Task


def training_program(
    task: Task, dataset: Dataset, members: int, mesh: Mesh | None = None
) -> Program:
    """On the device if the compiled step says that all of it fits there, and streamed if not."""
    mesh, placement = mesh or devices.make_mesh(members), task.config.data.placement
    resident = Program(task, ResidentLoader, dataset, members, mesh)
    if placement == "device":
        return resident
    if placement == "auto":
        tables = jax.tree.leaves(resident.loader.resident_shapes())
        size, limit = (
            sum(table.size * table.dtype.itemsize for table in tables),
            devices.memory_limit(),
        )
        if size < limit and resident.step_bytes < limit:
            return resident
        log.info(
            f"Streaming: {size / 1e9:.1f} GB of data and the step exceed {limit / 1e9:.1f} GB."
        )
    return Program(task, StreamedLoader, dataset, members, mesh)
