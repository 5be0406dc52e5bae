"""Times all that users call, as a command and from Python, at a usual size and at ten times that.

python -m benchmarks.commands [--only prepare train ...] [--out commands.json]

All data is synthetic. Each case first runs once untimed at the usual size, so libraries are
imported, weights are downloaded and the compilation cache holds that size's programs. From Python
it is the second call in a process; a command pays for a process of its own.
"""

import argparse
import itertools
import json
import logging
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from typer.testing import CliRunner

import jaxsocial
from benchmarks import made_up
from benchmarks.product import machine
from jaxsocial.cli import app

Case = Callable[[int], list[str]]  # from a factor of size to a command; OUT is a fresh path
OUT = "OUT"
# For each model: a format, and a preset that trains on it.
MODELS = {
    "msgrm": ("synthetic", "msgrm/demo"),
    "msir": ("volleyball", "msir/volleyball_boxes"),
    "dual_glance": ("pisc", "dual_glance/pisc_boxes"),
    "film_tagger": ("films", "film_tagger/corrector"),
    "subspace": ("multiview", "subspace/tabular"),
}
STEPS, SEEDS, FILES, SECONDS = 30, 2, 10, 4


class Cases:
    """The commands to time, at a `scale` of their usual size. Their inputs are made on demand."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.sources = folder, {}

    def each(self) -> Iterator[tuple[str, str, Case]]:
        """Yields each case's name, its usual size in words, and its command."""
        for name, (_, count) in made_up.WRITERS.items():
            yield (
                f"prepare {name}",
                f"{count:,} records",
                lambda scale, n=name: self.prepare(n, scale),
            )
        for name in MODELS:
            yield (
                f"train {name}",
                f"{STEPS} steps, 2,000 records",
                lambda scale, n=name: self.train(n, scale),
            )
        for name in MODELS:
            yield f"evaluate {name}", "2,000 records", lambda scale, n=name: self.evaluate(n, scale)
        yield "sweep", f"{SEEDS} runs of {STEPS} steps", self.sweep
        yield (
            "report",
            f"{SEEDS} runs",
            lambda scale: ["report", self.made(self.sweep(scale), f"sweep{scale}")],
        )
        yield "predict features", f"{FILES} files", self.predict_features
        yield (
            "predict --render",
            f"{FILES} files",
            lambda scale: [*self.predict_features(scale), "--render", OUT],
        )
        yield "predict video", f"{SECONDS} s in segments of 2", self.predict_video

    def prepare(self, format: str, scale: int) -> list[str]:
        writer, count = made_up.WRITERS[format]
        if (format, scale) not in self.sources:
            (folder := self.folder / f"{format}{scale}-files").mkdir()
            self.sources[format, scale] = writer(folder, count * scale)
        return ["prepare", format, *self.sources[format, scale], "--out", OUT]

    def dataset(self, format: str, scale: int) -> str:
        return self.made(self.prepare(format, scale), f"{format}{scale}")

    def train(self, model: str, scale: int) -> list[str]:
        format, preset = MODELS[model]
        data = self.dataset(format, scale)
        return ["train", preset, "--data", data, "--out", OUT, f"train.steps={STEPS * scale}"]

    def evaluate(self, model: str, scale: int) -> list[str]:
        return [
            "evaluate",
            self.made(self.train(model, scale), f"{model}{scale}-run"),
            "--split",
            "all",
        ]

    def sweep(self, scale: int) -> list[str]:
        seeds = ",".join(map(str, range(SEEDS * scale)))
        return ["sweep", *self.train("msgrm", 1)[1:], "--grid", f"seed={seeds}"]

    def predict_features(self, scale: int) -> list[str]:
        from jaxsocial.data.store import Dataset
        from jaxsocial.sources.features.scene_file import write_scene

        if not (folder := self.folder / f"scenes{scale}").exists():
            folder.mkdir()
            dataset = Dataset(self.dataset("synthetic", 1))
            for row in range(FILES * scale):
                write_scene(folder / f"{row}.npz", dataset[row])
        return ["predict", self.made(self.train("msgrm", 1), "msgrm1-run"), str(folder)]

    def predict_video(self, scale: int) -> list[str]:
        training = ["train", "msgrm/demo", "--data", self.dataset("videos", 1), "train.steps=2"]
        if not (video := self.folder / f"long{scale}.mp4").exists():
            made_up.write_video(video, 30 * SECONDS * scale)
        run = self.made([*training, "--out", OUT], "videos-run")
        return ["predict", run, str(video), "--segment", "2"]

    def made(self, command: list[str], name: str) -> str:
        """Returns the path of what a command makes, and runs it if that is not there yet."""
        if not (path := self.folder / name).exists():
            in_python(filled(command, path))
        return str(path)


def filled(command: list[str], out: Path) -> list[str]:
    """Returns the command with `out` in place of `OUT`."""
    return [str(out) if word == OUT else word for word in command]


def in_python(command: list[str]) -> None:
    """Runs a command in this process."""
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    if result.exit_code:
        raise jaxsocial.UserError(f"{shlex.join(command)}: {result.output}")


def as_command(command: list[str]) -> None:
    """Runs a command in a new process."""
    subprocess.run([sys.executable, "-m", "jaxsocial", *command], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="beginnings of cases' names")
    parser.add_argument("--out", type=Path)
    options, rows = parser.parse_args(), []
    logging.getLogger("jaxsocial").disabled = True
    print("| case | usual size | command, s | at 10x | Python, s | at 10x |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        fresh = (Path(folder, f"out{number}") for number in itertools.count())
        for name, size, case in Cases(Path(folder)).each():
            if not name.startswith(tuple(options.only)):
                continue
            in_python(filled(case(1), next(fresh)))
            seconds = {}
            for way, scale in itertools.product((as_command, in_python), (1, 10)):
                command, start = filled(case(scale), next(fresh)), time.perf_counter()
                way(command)
                seconds[f"{way.__name__}_{scale}x"] = time.perf_counter() - start
            rows.append({"case": name, "size": size, **seconds})
            times = " | ".join(f"{value:.1f}" for value in seconds.values())
            print(f"| `{name}` | {size} | {times} |", flush=True)
    if options.out:
        options.out.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
