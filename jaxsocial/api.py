"""The commands as functions, each of which returns what its command prints with `--json`.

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
    from jaxsocial.data.store import Dataset
    from jaxsocial.prediction.inputs import Input
    from jaxsocial.prediction.model import BoundModel
    from jaxsocial.training.writer import Callback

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
    """Makes a dataset in `out`, and returns its description.

    Args:
        format: one of `sources.FORMATS`, such as `videos` or `boxes`.
        source: the file or folder to read, if the format has one.
        settings: the format's settings. Keywords are settings too.
        out: the dataset to make.
        overwrite: whether to replace a dataset that is there.
    """
    from jaxsocial.sources.prepare import prepare

    if isinstance(source, Mapping) or (
        isinstance(source, str) and "=" in source and not Path(source).exists()
    ):  # a format without a source, and its first setting
        return prepare(format, None, out, _merged(source, *settings, keywords), overwrite)
    return prepare(format, source, out, _merged(*settings, keywords), overwrite)


def inspect(path: "Dataset | str | Path") -> Result:
    """Describes a dataset, a run, a sweep, a video, a folder of frames or an image."""
    from jaxsocial.data.store import Dataset, is_dataset

    if isinstance(path, Dataset) or is_dataset(path):
        return _opened(path).describe()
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
    data: "Dataset | str | Path",
    out: str | Path,
    overwrite: bool = False,
    callbacks: "Sequence[Callback]" = (),
    **keywords: Any,
) -> Result:
    """Trains a run, or resumes the one in `out`, and returns the test of its best checkpoint.

    Args:
        config: a YAML file, or a preset such as `msgrm/sriv`.
        settings: changes to the config. Keywords are settings too.
        data: a prepared dataset, or its path.
        out: the run's folder.
        overwrite: whether to start again, in place of resuming.
        callbacks: functions that are called with each event of training.
    """
    from jaxsocial.config.files import load_config
    from jaxsocial.runtime import distributed
    from jaxsocial.training.commands import train_run

    with distributed.scope():
        resolved = load_config(config, _merged(*settings, keywords))
        return train_run(resolved, _opened(data), out, overwrite, callbacks)


def sweep(
    config: str | Path,
    *settings: Settings,
    data: "Dataset | str | Path",
    out: str | Path,
    grid: Mapping[str, Any] | Sequence[str] = (),
    baseline: str | None = None,
    overwrite: bool = False,
    callbacks: "Sequence[Callback]" = (),
    **keywords: Any,
) -> Result:
    """Trains the runs of a grid that `out` lacks, and returns the `rows` of its table.

    `grid` is `{"seed": [0, 1, 2]}` or `["seed=0,1,2"]`. `baseline` names the row to compare with,
    as a variant's name or `KEY=VALUE`. The other arguments are those of `train`.
    """
    from jaxsocial.reports.results import summarize
    from jaxsocial.runtime import distributed
    from jaxsocial.sweeps.folder import read_sweep
    from jaxsocial.sweeps.plan import make_plan
    from jaxsocial.sweeps.spec import read_grid
    from jaxsocial.sweeps.train import train_sweep

    with distributed.scope():
        spec = read_grid(config, _merged(*settings, keywords), _named(grid), baseline)
        plan = make_plan(spec, _opened(data), to_path(out), overwrite)
        train_sweep(plan, callbacks)
        return distributed.run_on_host0(lambda: summarize(read_sweep(plan.sweep.path)))


def report(path: str | Path, *, baseline: str | None = None) -> Result:
    """Writes the tables and the page of a run or a sweep into its `report` folder.

    Returns what `sweep` returns, and the `files`.
    """
    from jaxsocial.reports.files import write_report

    return write_report(to_path(path), baseline)


def evaluate(
    run: str | Path, *, data: "Dataset | str | Path | None" = None, split: str | None = None
) -> Result:
    """Returns the `metrics` of a run's best checkpoint, and each clip's `predictions`.

    By default it scores the run's own dataset, on the test split or else the validation split.
    On other `data`, clips that the run was trained or validated on are left out.
    """
    from jaxsocial.data.store import Dataset
    from jaxsocial.runs.run import Run
    from jaxsocial.runtime import distributed
    from jaxsocial.training.evaluate import evaluate_run

    with distributed.scope():
        return evaluate_run(Run(run), data.path if isinstance(data, Dataset) else data, split)


def build(
    config: str | Path, *settings: Settings, data: "Dataset | str | Path", **keywords: Any
) -> "BoundModel":
    """Returns an untrained model, with the weights and statistics that `train` would begin with.

    Args:
        config: a YAML file, or a preset such as `msgrm/sriv`.
        settings: changes to the config. Keywords, such as `seed=0`, are settings too.
        data: a prepared dataset or its path, which gives the sizes, labels and statistics.
    """
    from jaxsocial.config.files import load_config
    from jaxsocial.library import build_model

    return build_model(load_config(config, _merged(*settings, keywords)), _opened(data))


def load(run: str | Path) -> "BoundModel":
    """Returns the model of a run's best checkpoint. It needs no dataset."""
    from jaxsocial.prediction.model import BoundModel
    from jaxsocial.runs.run import Run

    return BoundModel.load(Run(run))


def predict(run: str | Path, *inputs: "Input", **options: Any) -> Result:
    """Returns the `predictions` for videos, photos, files of features, records and datasets.

    The `options` are those of the command, such as `render`, `boxes` and `segment`.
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
    """Trains MSGRM with and without its graph on synthetic scenes, and returns the metrics.

    `out` keeps the dataset, both runs, and a test clip to predict, as `clip.npz`.
    """
    from jaxsocial.data.records import Scene
    from jaxsocial.data.store import Dataset, is_dataset
    from jaxsocial.sources.features.scene_file import write_scene

    if out is None:
        with tempfile.TemporaryDirectory(prefix="jaxsocial-demo-") as folder:
            return demo(folder)
    data, run, baseline = (to_path(out) / name for name in ("dataset", "msgrm", "no_graph"))
    if not is_dataset(data):
        prepare("synthetic", out=data)
    with_graph = train("msgrm/demo", data=data, out=run)
    without = train("msgrm/demo", "model.graph=false", data=data, out=baseline)
    if not (clip := to_path(out) / "clip.npz").exists():
        dataset = Dataset(data)
        scene = dataset[dataset.index.split.tolist().index("test")]
        assert isinstance(scene, Scene)
        write_scene(clip, scene)
    return {
        "step": with_graph["checkpoint"],
        "metrics": with_graph["metrics"],
        "baseline": without["metrics"],
    }


def _opened(data: "Dataset | str | Path") -> "Dataset":
    from jaxsocial.data.store import Dataset

    return data if isinstance(data, Dataset) else Dataset(data)


def _merged(*settings: Settings) -> dict[str, Any]:
    """Returns all settings by dotted key. Later ones win."""
    from jaxsocial.config.fields import flatten, parse_pairs

    parts = [parse_pairs([s]) if isinstance(s, str) else flatten(s) for s in settings]
    return _named({key: value for part in parts for key, value in part.items()})


def _named(value: Any) -> Any:
    """Returns settings or a grid with names in place of classes, such as a user's operators."""
    if isinstance(value, Mapping):
        return {key: _named(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_named, value))
    if isinstance(value, type):
        from jaxsocial.plugins.classes import name_of

        return name_of(value)
    return value
