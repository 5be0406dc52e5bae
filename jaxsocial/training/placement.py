"""Puts a dataset as near to the step as it fits."""

import jax
from jax.sharding import Mesh

from jaxsocial.data.resident import ResidentLoader
from jaxsocial.data.store import Dataset
from jaxsocial.data.streamed import StreamedLoader
from jaxsocial.errors import UserError
from jaxsocial.progress import log
from jaxsocial.training import devices
from jaxsocial.training.program import Program
from jaxsocial.training.step import Task


def training_program(
    task: Task, dataset: Dataset, members: int, mesh: Mesh | None = None
) -> Program:
    """On the device if the compiled step says that all of it fits there, and streamed if not."""
    mesh, placement = mesh or devices.make_mesh(members), task.config.data.placement
    resident, streamed = (
        Program(task, loader, dataset, members, mesh) for loader in (ResidentLoader, StreamedLoader)
    )
    if placement != "auto":
        return resident if placement == "device" else streamed
    tables, limit = jax.tree.leaves(resident.loader.resident_shapes()), devices.memory_limit()
    size = sum(table.size * table.dtype.itemsize for table in tables)
    if size < limit and resident.step_bytes < limit:
        return resident
    if streamed.step_bytes > limit:
        raise UserError(
            f"A step needs {streamed.step_bytes / 1e9:.1f} GB on each device, which has "
            f"{limit / 1e9:.1f} GB to give. Lower train.batch_size, data.frames or model.width."
        )
    log.info(f"Streaming: {size / 1e9:.1f} GB of data and the step exceed {limit / 1e9:.1f} GB.")
    return streamed
