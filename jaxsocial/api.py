"""The commands as functions. Each returns what its command prints with `--json`.

Settings come as `"key=value"` strings, as mappings, or as keywords:
`train("msgrm/demo", "train.steps=50", {"model.width": 16}, seed=1, data=..., out=...)`.
Imports wait until a function needs them, which keeps the command line quick to start.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsocial.runtime.paths import to_path

if TYPE_CHECKING:
    from jaxsocial.prediction.model import BoundModel

Result = dict[str, Any]
Settings = str | Mapping[str, Any]


def prepare(
    format: str,
    source: str | Path | Mapping[str, Any] | None = None,
    *settings: Settings,
    out: str | Path,
    overwrite: bool = False,
    **keywords: Any,
) -> Result:
    """Makes a dataset from files in one of `sources.FORMATS`, and describes it."""
    from jaxsocial.sources.prepare import prepare

    if isinstance(source, Mapping) or (
        isinstance(source, str) and "=" in source and not Path(source).exists()
    ):  # a format without a source, and its first setting
        return prepare(format, None, out, _merged(source, *settings, keywords), overwrite)
    return prepare(format, source, out, _merged(*settings, keywords), overwrite)


def inspect(path: str | Path) -> Result:
    """Describes a dataset, a run, a sweep, a video, a folder of frames or an image."""
    from jaxsocial.data.store import Dataset, is_dataset

    if is_dataset(path):
        return Dataset(path).describe()
    from jaxsocial.runs.run import Run, is_run
    from jaxsocial.sweeps.folder import is_sweep, read_sweep

    if is_run(path):
        return Run(path).describe()
    if is_sweep(path):
        return read_sweep(path).describe()
    from jaxsocial.extract.decode import probe

    return probe(to_path(path))


def train(
    config: str | Path,
    *settings: Settings,
    data: str | Path,
    out: str | Path,
    overwrite: bool = False,
    **keywords: Any,
) -> Result:
    """Trains a run, or resumes the one in `out`, and tests its best checkpoint."""
    from jaxsocial.config.files import load_config
    from jaxsocial.data.store import Dataset
    from jaxsocial.runtime import distributed
    from jaxsocial.training.commands import train_run

    with distributed.scope():
        resolved = load_config(config, _merged(*settings, keywords))
        return train_run(resolved, Dataset(data), out, overwrite)


def sweep(
    config: str | Path,
    *settings: Settings,
    data: str | Path,
    out: str | Path,
    grid: Mapping[str, Any] | Sequence[str] = (),
    baseline: str | None = None,
    overwrite: bool = False,
    **keywords: Any,
) -> Result:
    """Trains the runs of a grid that `out` lacks, and gives the `rows` of its table.

    `grid` is `{"seed": [0, 1, 2]}` or `["seed=0,1,2"]`.
    """
    from jaxsocial.data.store import Dataset
    from jaxsocial.reports.results import summarize
    from jaxsocial.runtime import distributed
    from jaxsocial.sweeps.folder import read_sweep
    from jaxsocial.sweeps.plan import make_plan
    from jaxsocial.sweeps.spec import read_grid
    from jaxsocial.sweeps.train import train_sweep

    with distributed.scope():
        asked = read_grid(config, _merged(*settings, keywords), grid, baseline)
        plan = make_plan(asked, Dataset(data), to_path(out), overwrite)
        train_sweep(plan)
        return distributed.run_on_host0(lambda: summarize(read_sweep(plan.sweep.path)))


def report(path: str | Path, *, baseline: str | None = None) -> Result:
    """Writes the tables and the page of a run or a sweep into its `report` folder.

    Gives what `sweep` gives, and the `files`.
    """
    from jaxsocial.reports.files import write_report

    return write_report(to_path(path), baseline)


def evaluate(
    run: str | Path, *, data: str | Path | None = None, split: str | None = None
) -> Result:
    """Metrics of a run's best checkpoint, and each clip's `predictions`.

    By default on the run's own dataset, and on its test split or else its validation split.
    On other `data`, clips that the run was trained or validated on are left out.
    """
    from jaxsocial.runs.run import Run
    from jaxsocial.runtime import distributed
    from jaxsocial.training.evaluate import evaluate_run

    with distributed.scope():
        return evaluate_run(Run(run), data, split)


def load(run: str | Path) -> "BoundModel":
    """A trained run, whose `predict(*inputs)` gives the list of predictions."""
    from jaxsocial.prediction.model import BoundModel
    from jaxsocial.runs.run import Run

    return BoundModel.load(Run(run))


def predict(run: str | Path, *inputs: str | Path, **options: Any) -> Result:
    """Answers for videos, photos, files of features and folders of them.

    The `options` are those of `Predictor.result`, such as `render`, `boxes` and `segment`.
    """
    return load(run).result(*inputs, **options)


def export(
    run: str | Path, *, out: str | Path, people: int | None = None, overwrite: bool = False
) -> Result:
    """Writes a run's best checkpoint for `jax.export`, to be called without jaxsocial."""
    from jaxsocial.prediction.export import export_run
    from jaxsocial.runs.run import Run

    return export_run(Run(run), to_path(out), people, overwrite)


def demo(out: str | Path | None = None) -> Result:
    """MSGRM and the same model without its graph, on synthetic scenes.

    `out` keeps the dataset, both runs, and a test clip to predict, as `clip.npz`.
    """
    from jaxsocial.data.store import Dataset, is_dataset
    from jaxsocial.sources.features.scene_file import write_scene

    if out is None:
        with tempfile.TemporaryDirectory(prefix="jaxsocial-demo-") as folder:
            return demo(folder)
    data, run, baseline = (to_path(out) / name for name in ("dataset", "msgrm", "no_graph"))
    if not is_dataset(data):
        prepare("synthetic", out=data)
    ours = train("msgrm/demo", data=data, out=run)
    theirs = train("msgrm/demo", "model.graph=false", data=data, out=baseline)
    if not (clip := to_path(out) / "clip.npz").exists():
        dataset = Dataset(data)
        write_scene(clip, dataset[dataset.index.split.tolist().index("test")])
    return {"step": ours["checkpoint"], "metrics": ours["metrics"], "baseline": theirs["metrics"]}


def _merged(*settings: Settings) -> dict[str, Any]:
    from jaxsocial.config.fields import flatten, parse_pairs

    parts = [parse_pairs([s]) if isinstance(s, str) else flatten(s) for s in settings]
    return {key: value for part in parts for key, value in part.items()}
