"""The command line. It only parses, calls `api` and prints."""

import io
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsocial import api
from jaxsocial.errors import EXIT_USAGE, InputsFailed, UserError
from jaxsocial.runtime.caches import cache_all_compilations
from jaxsocial.sources import FORMATS

MAX_LISTED = 100
UNDEFINED = "undefined"

app = typer.Typer(
    help="Graph reasoning about people in video.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would take longer to import than all the rest of --help
)

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what --out holds.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Config = Annotated[str, typer.Argument(help="A YAML file, or a preset such as msgrm/sriv.")]
Data = Annotated[str, typer.Option(help="A dataset made by prepare.")]
Baseline = Annotated[
    str | None, typer.Option(help="The row to compare with: a variant's name, or KEY=VALUE.")
]


@app.command()
def demo(
    out: Annotated[str | None, typer.Option(help="Keep the dataset and runs here.")] = None,
    as_json: Json = False,
) -> None:
    """Train MSGRM and a graph-free baseline on synthetic scenes."""
    _show(api.demo(out), as_json, _comparison)


@app.command()
def prepare(
    format: Annotated[str, typer.Argument(help=f"One of: {', '.join(FORMATS)}.")],
    out: Annotated[str, typer.Option(help="The dataset to make.")],
    rest: Annotated[list[str] | None, typer.Argument(metavar="[SOURCE] [KEY=VALUE]...")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Make a dataset."""
    _show(api.prepare(format, *rest or [], out=out, overwrite=overwrite), as_json)


@app.command()
def inspect(path: str, as_json: Json = False) -> None:
    """Describe a dataset, a run, a sweep, a video or an image."""
    _show(api.inspect(path), as_json)


@app.command()
def train(
    config: Config,
    data: Data,
    out: Annotated[str, typer.Option(help="The run to make, or to resume.")],
    settings: Settings = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a model. The same command resumes it."""
    result = api.train(config, *settings or [], data=data, out=out, overwrite=overwrite)
    _show(result, as_json, _scores)


@app.command()
def sweep(
    config: Config,
    data: Data,
    out: Annotated[str, typer.Option(help="The sweep to make, resume or extend.")],
    settings: Settings = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,C", help="Add or replace an axis.")
    ] = None,
    baseline: Baseline = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Train all runs anew.")] = False,
    as_json: Json = False,
) -> None:
    """Train a grid of settings, seeds and folds. The same command resumes it."""
    options: dict[str, Any] = {"grid": grid or [], "baseline": baseline, "overwrite": overwrite}
    _show(api.sweep(config, *settings or [], data=data, out=out, **options), as_json, _table)


@app.command()
def report(
    path: Annotated[str, typer.Argument(metavar="RUN_OR_SWEEP")],
    baseline: Baseline = None,
    as_json: Json = False,
) -> None:
    """Write results as CSV, Markdown, LaTeX and an HTML page."""
    result = api.report(path, baseline=baseline)
    _show(result, as_json, lambda result: [*_table(result), "", *result["files"]])


@app.command()
def evaluate(
    run: str,
    data: Annotated[str | None, typer.Option(help="By default, the run's own dataset.")] = None,
    split: Annotated[str | None, typer.Option(help="train, validation, test or all.")] = None,
    as_json: Json = False,
) -> None:
    """Measure a run's best checkpoint."""
    result = api.evaluate(run, data=data, split=split)
    _show(result, as_json, _scores)


@app.command()
def predict(
    run: str,
    inputs: Annotated[
        list[str], typer.Argument(help="Videos, photos, files of features, folders or datasets.")
    ],
    render: Annotated[
        str | None, typer.Option(metavar="DIR", help="Draw the answers, and write a page.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the answers as .json or .csv.")
    ] = None,
    boxes: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Your own boxes, in place of the detector's: a table, COCO or AlphaPose JSON, "
            "MOT or YOLO text, or a folder of them. KEY=VALUE arguments say how to read them.",
        ),
    ] = None,
    segment: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Score a video in segments of this length, or whole with 0. By default, a long "
            "video is cut to the length of the training clips.",
        ),
    ] = None,
    stride: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="From one segment to the next. By default, its length."
        ),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Run a trained model on your own files. It goes on past a bad one."""
    settings = [word for word in inputs if "=" in word and not Path(word).exists()]
    settings = [word for word in settings if boxes or word.startswith("fps=")]
    options = {"render": render, "out": out, "boxes": boxes, "segment": segment, "stride": stride}
    paths = [word for word in inputs if word not in settings]
    try:
        result = api.predict(run, *paths, box_settings=settings, overwrite=overwrite, **options)
    except InputsFailed as failed:
        if failed.result["predictions"]:
            _show(failed.result, as_json, _predictions)
        raise
    _show(result, as_json, _predictions)


@app.command()
def export(
    run: str,
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to write the model.")],
    people: Annotated[
        int | None, typer.Option(help="The most in a frame, for a run that labels people or pairs.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Save a trained model that runs with JAX alone."""
    result = api.export(run, out=out, people=people, overwrite=overwrite)
    _show(result, as_json, lambda result: _outline({**result, "labels": None, "extraction": None}))


def _outline(tree: dict[str, Any], indent: str = "") -> list[str]:
    """Returns a result as indented lines, without its empty values."""
    lines = []
    for key, value in tree.items():
        if isinstance(value, dict):
            lines += [f"{indent}{key}:", *_outline(value, indent + "  ")] if value else []
        elif isinstance(value, list | tuple):
            listed = ", ".join(map(str, value[:MAX_LISTED]))
            if len(value) > MAX_LISTED:
                listed += f", ... ({len(value):,} in all)"
            lines += [f"{indent}{key}: {listed}"] if value else []
        elif value is not None:
            lines.append(f"{indent}{key}: {round(value, 4) if isinstance(value, float) else value}")
    return lines


def _scores(result: api.Result) -> list[str]:
    """Returns the lines of a result of `train` or `evaluate`, whose metrics may be null or none."""
    shown = {**result, "predictions": None}
    for key in ("metrics", "validation"):
        metrics = (result.get(key) or {}).items()
        shown[key] = {name: UNDEFINED if value is None else value for name, value in metrics}
    if result["split"] is None:
        shown["metrics"] = "none, as nothing was held out for validation or testing"
    return _outline(shown)


def _predictions(result: api.Result) -> list[str]:
    from jaxsocial.prediction.text import lines_of

    lines = [line for prediction in result["predictions"] for line in lines_of(prediction)]
    return lines + (["", f"Open {result['page']}"] if "page" in result else [])


def _comparison(result: api.Result) -> list[str]:
    def cell(value: float | None) -> str:
        return UNDEFINED if value is None else f"{value:.3f}"

    rows = [
        f"{name:<22}{cell(value):>10}{cell(result['baseline'][name]):>16}"
        for name, value in result["metrics"].items()
    ]
    return [f"{'Synthetic test clips':<22}{'MSGRM':>10}{'without graph':>16}", *rows]


def _table(result: api.Result) -> list[str]:
    from jaxsocial.reports.formats import terminal
    from jaxsocial.reports.tables import group_tables, overview

    tables = [overview(result), *group_tables(result)]
    return [line for table in tables for line in ("", *terminal(table))][1:]


def _show(
    result: api.Result, as_json: bool, lines: Callable[[api.Result], list[str]] = _outline
) -> None:
    if _is_first_host():
        print(json.dumps(result) if as_json else "\n".join(lines(result)))


def _is_first_host() -> bool:
    from jaxsocial.runtime import distributed

    return distributed.is_first()


def main() -> None:
    """Runs the command line. A user's mistake ends it with one message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    cache_all_compilations()
    try:
        app(prog_name="jaxsocial")
    except (UserError, OSError) as error:
        messages = error.messages if isinstance(error, InputsFailed) else [error]
        for message in messages if _is_first_host() else ():
            print(f"Error: {message}", file=sys.stderr)
        sys.exit(EXIT_USAGE)
