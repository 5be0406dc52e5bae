"""Uses the installed jaxsocial: the demo, every format of `prepare`, and every model.

    use_everything.py bare      without extras: all that needs none, and the message of each extra
    use_everything.py extras    in the same folder, once the extras are installed: all the rest

It writes its own small inputs into the working directory, and downloads the default networks.
"""

import importlib
import json
import logging
import pkgutil
import runpy
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxsocial
from jaxsocial.config.files import load_config, presets
from jaxsocial.data.store import Dataset
from jaxsocial.models import MODELS
from jaxsocial.sources import FORMATS
from jaxsocial.sources.features.scene_file import write_scene

REPOSITORY = Path(__file__).resolve().parents[1]
# By its path, since importing `benchmarks` would put the checkout before the install.
MADE_UP = runpy.run_path(str(REPOSITORY / "benchmarks/made_up.py"))
WRITERS = MADE_UP["WRITERS"] | {"films": (MADE_UP["film_samples"], 12)}
MAX_RECORDS = 200
# The extra that the made-up files of a format need.
NEEDS = {"video_views": "video-views", "multiview": "tables", "films": "clip"}
# A format, a preset that trains on it, and the file to predict; None is the dataset's first scene.
TRAININGS = [
    ("videos", "msgrm/demo", "0.mp4"),
    ("volleyball", "msir/volleyball_boxes", None),
    ("pisc", "dual_glance/pisc_boxes", None),
    ("films", "film_tagger/default", "samples.csv"),
    ("multiview", "subspace/tabular", "set.arff"),
]


def check_package() -> None:
    assert Path(jaxsocial.__file__).is_relative_to(sys.prefix), jaxsocial.__file__
    for module in pkgutil.walk_packages(jaxsocial.__path__, "jaxsocial."):
        if module.name != "jaxsocial.__main__":
            importlib.import_module(module.name)
    configs = [load_config(preset) for preset in presets()]
    assert len(configs) == len(list(REPOSITORY.glob("configs/*/*.yaml")))


def check_coverage() -> None:
    if missing := set(FORMATS) - set(WRITERS):
        sys.exit(f"Add a writer for {sorted(missing)} to benchmarks/made_up.py.")
    if missing := set(MODELS) - {load_config(preset).model.name for _, preset, _ in TRAININGS}:
        sys.exit(f"Add a training of {sorted(missing)} to {Path(__file__).name}.")


def check_demo() -> None:
    command = [Path(sys.executable).with_name("jaxsocial"), "demo", "--json"]
    demo = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert demo["metrics"]["accuracy"] > 0.9 > 0.5 > demo["baseline"]["accuracy"], demo


def write_inputs(format: str, folder: Path) -> tuple[list[str], int]:
    """Returns the arguments of `prepare` for made-up files, and their number of records."""
    write, count = WRITERS[format]
    count = min(count, MAX_RECORDS)
    folder.mkdir(parents=True)
    return write(folder.absolute(), count), count


def check_prepare(format: str) -> None:
    arguments, count = write_inputs(format, Path(format, "files"))
    splits = jaxsocial.prepare(format, *arguments, out=f"{format}/data")["splits"]
    assert sum(splits.values()) == count, splits
    print(f"prepare {format}: {splits}", flush=True)


def check_refused(extra: str, call: Callable[[], object]) -> None:
    try:
        call()
    except jaxsocial.UserError as error:
        assert str(error).count(f'pip install ".[{extra}]"') == 1, error
        print(f"refused: {error}", flush=True)
    else:
        sys.exit(f"This worked without the extra '{extra}': {call}")


def check_missing_extras() -> None:
    """Checks each extra's message, and that these formats still read the files that need none."""
    prepare = partial(jaxsocial.prepare, out="bare/refused")
    for format, extra in NEEDS.items():
        arguments, _ = write_inputs(format, Path("bare", format))
        check_refused(extra, partial(prepare, format, *arguments))
    jaxsocial.prepare("films", *MADE_UP["films"](Path("bare"), 20), out="bare/catalogue")
    pictures = "bare/films/samples.csv", "columns.text=none"
    jaxsocial.prepare("films", *pictures, out="bare/pictures")

    np.savez("bare/set.npz", x=np.arange(60.0).reshape(20, 3), labels=np.arange(20) % 2)
    jaxsocial.prepare("multiview", "bare/set.npz", out="bare/arrays")
    settings = "train.steps=4", "train.batch_size=4"
    jaxsocial.train("subspace/tabular", *settings, data="bare/arrays", out="bare/run")
    header = Path("bare/new.mat")
    header.write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    check_refused("tables", partial(prepare, "multiview", header))
    check_refused("tables", partial(jaxsocial.predict, "bare/run", header))


def check_model(format: str, preset: str, file: str | None) -> None:
    data, run = f"{format}/data", f"{format}/run"
    result = jaxsocial.train(preset, "train.steps=4", "train.batch_size=4", data=data, out=run)
    assert result["step"] == 4, result
    path = Path(format, "files", file or "scene.npz")
    if file is None:
        write_scene(path, Dataset(data)[0])
    result = jaxsocial.predict(run, path, render=f"{format}/page")
    scores = np.array([*result["predictions"][0]["scores"].values()])
    assert len(scores) > 1 and scores.min() >= 0 and 0 < scores.max() <= 1, scores
    assert Path(result["page"]).is_file()
    print(f"train and predict {preset}: {len(result['predictions'])} predictions", flush=True)


def main(stage: str) -> None:
    print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}, {stage}", flush=True)
    logging.getLogger("jaxsocial").setLevel(logging.ERROR)
    has_extras = {"bare": False, "extras": True}[stage]
    if has_extras:
        check_package()
    else:
        check_coverage()
        check_demo()
        check_missing_extras()
    formats = [format for format in FORMATS if (format in NEEDS) == has_extras]
    for format in formats:
        check_prepare(format)
    for format, preset, file in TRAININGS:
        if format in formats:
            check_model(format, preset, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
