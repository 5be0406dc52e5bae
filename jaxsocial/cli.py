"""The command line. It only parses, calls `api` and prints."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsocial import api
from jaxsocial.errors import UserError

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
Data = Annotated[Path, typer.Option(help="A dataset made by prepare.")]
Baseline = Annotated[
    str | None, typer.Option(help="The row to compare with: a variant's name, or KEY=VALUE.")
]


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the dataset and runs here.")] = None,
    as_json: Json = False,
) -> None:
    """Train MSGRM and a graph-free baseline on synthetic scenes."""
    _show(api.demo(out), as_json, _comparison)


@app.command()
def prepare(
    format: Annotated[str, typer.Argument(help="videos, features, ut_interaction or synthetic.")],
    out: Annotated[Path, typer.Option(help="The dataset to make.")],
    rest: Annotated[list[str] | None, typer.Argument(metavar="[SOURCE] [KEY=VALUE]...")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Make a dataset."""
    _show(api.prepare(format, *rest or [], out=out, overwrite=overwrite), as_json)


@app.command()
def inspect(path: Path, as_json: Json = False) -> None:
    """Describe a dataset, a run, a sweep, a video or an image."""
    _show(api.inspect(path), as_json)


@app.command()
def train(
    config: Config,
    data: Data,
    out: Annotated[Path, typer.Option(help="The run to make, or to resume.")],
    settings: Settings = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a model. The same command resumes it."""
    _show(api.train(config, *settings or [], data=data, out=out, overwrite=overwrite), as_json)


@app.command()
def sweep(
    config: Config,
    data: Data,
    out: Annotated[Path, typer.Option(help="The sweep to make, resume or extend.")],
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
    path: Annotated[Path, typer.Argument(metavar="RUN_OR_SWEEP")],
    baseline: Baseline = None,
    as_json: Json = False,
) -> None:
    """Write results as CSV, Markdown, LaTeX and an HTML page."""
    result = api.report(path, baseline=baseline)
    _show(result, as_json, lambda result: [*_table(result), "", *result["files"]])


@app.command()
def evaluate(
    run: Path,
    data: Annotated[Path | None, typer.Option(help="By default, the run's own dataset.")] = None,
    split: Annotated[str | None, typer.Option(help="train, validation, test or all.")] = None,
    as_json: Json = False,
) -> None:
    """Measure a run's best checkpoint."""
    result = api.evaluate(run, data=data, split=split)
    _show(result, as_json, lambda result: _outline({**result, "predictions": None}))


@app.command()
def predict(run: Path, inputs: list[Path], as_json: Json = False) -> None:
    """Score videos, folders of frames, photos or .npz files of features."""
    _show(api.predict(run, *inputs), as_json, _ranked_scores)


def _outline(tree: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in tree.items():
        if isinstance(value, dict):
            lines += [f"{indent}{key}:", *_outline(value, indent + "  ")] if value else []
        elif isinstance(value, list | tuple):
            lines += [f"{indent}{key}: {', '.join(map(str, value))}"] if value else []
        elif value is not None:
            lines.append(f"{indent}{key}: {round(value, 4) if isinstance(value, float) else value}")
    return lines


def _ranked_scores(result: api.Result) -> list[str]:
    lines = []
    for prediction in result["predictions"]:
        ranked = sorted(prediction["scores"].items(), key=lambda item: -item[1])
        lines += [prediction["input"], *(f"  {score:.3f}  {label}" for label, score in ranked)]
    return lines


def _comparison(result: api.Result) -> list[str]:
    rows = [
        f"{name:<22}{value:>8.3f}{result['baseline'][name]:>16.3f}"
        for name, value in result["metrics"].items()
    ]
    return [f"{'Synthetic test clips':<22}{'MSGRM':>8}{'without graph':>16}", *rows]


def _table(result: api.Result) -> list[str]:
    from jaxsocial.reports.formats import terminal
    from jaxsocial.reports.tables import overview

    return terminal(overview(result))


def _show(
    result: api.Result, as_json: bool, lines: Callable[[api.Result], list[str]] = _outline
) -> None:
    print(json.dumps(result) if as_json else "\n".join(lines(result)))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="jaxsocial")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
