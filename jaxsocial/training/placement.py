"""Puts a dataset as near to the step as it fits."""

from jax.sharding import Mesh

from jaxsocial.data.loading.base import Loader
from jaxsocial.data.loading.resident import ResidentLoader, ShardedLoader
from jaxsocial.data.loading.streamed import StreamedLoader
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.runtime import devices
from jaxsocial.runtime.progress import log
from jaxsocial.training.program import Program
from jaxsocial.training.step import Task

LOADERS: dict[str, type[Loader]] = {
    "device": ResidentLoader,
    "sharded": ShardedLoader,
    "stream": StreamedLoader,
}


def placements(task: Task, mesh_size: int) -> list[str]:
    """Where the task's data may lie, the nearest first."""
    asked = task.config.data.placement
    if task.spec.schema.image_size:
        if asked not in ("auto", "stream"):
            raise UserError("Encoded frames are always streamed. Leave data.placement unset.")
        return ["stream"]
    if asked != "auto":
        return [asked]
    return [name for name in LOADERS if name != "sharded" or mesh_size > 1]


def training_program(
    task: Task, dataset: Dataset, members: int, mesh: Mesh | None = None
) -> Program:
    """With the nearest placement at which the compiled step says that everything fits."""
    mesh, limit = mesh or devices.make_mesh(members), devices.memory_limit()
    names = placements(task, mesh.size)
    for name in names:
        program = Program(task, LOADERS[name], dataset, members, mesh)
        if task.config.data.placement != "auto":
            return program
        if program.data_bytes < limit and program.step_bytes < limit:
            if name != names[0]:
                verb = "Streaming" if name == "stream" else "Sharding the data"
                log.info(f"{verb}: the data and the step exceed {limit / 1e9:.1f} GB on a device.")
            return program
    raise UserError(
        f"A step needs {program.step_bytes / 1e9:.1f} GB on each device, which has "
        f"{limit / 1e9:.1f} GB to give. {memory_mend(task, program.step_bytes / limit)}"
    )


def memory_mend(task: Task, excess: float = 1.0) -> str:
    """What to do about a step that needs `excess` times the memory that there is."""
    train = task.config.train
    parts = max(int(train.accumulate * excess) + 1, 2 * train.accumulate)
    smaller = "train.batch_size, data.frames or the model's width."
    if task.model.couples_batch(task.config.model) or parts > train.batch_size:
        return f"Lower {smaller}"
    return f"Set train.accumulate={parts}, which keeps the results. Or lower {smaller}"
