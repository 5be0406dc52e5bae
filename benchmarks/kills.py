"""Kills prepare, train and sweep at random moments, and compares the ends with unbroken ones.

Each attempt is forked from a process that has done the imports, and is sent SIGKILL after its first
write: half of them after a random time, and half at a random operation on a file. Every other job
overwrites an older result. Data is synthetic.

python -m benchmarks.kills --kills 100 --out kills.json
"""

import argparse
import hashlib
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxsocial import cli
from jaxsocial.data.store.reader import Dataset, is_dataset
from jaxsocial.data.store.writer import DatasetWriter
from jaxsocial.runs.run import JOB

FORK = multiprocessing.get_context("fork")
IMPORTED = ("jaxsocial.sweeps.train", "jaxsocial.models.msgrm", "jaxsocial.sources.prepare")
IMPORTED += ("jaxsocial.reports.results", "tensorflow_datasets.core", "tensorboardX")
MODEL = ["msgrm/demo", "model.width=8", "model.layers=1", "model.scales=[2]", "model.dropout=0.1"]
MODEL += ["train.batch_size=8", "train.log_every=7"]
MAX_KILLS = 6  # of one job, which is then left to end
# A kill's place is the first of these whose file, or function in a file, is on any thread's stack.
PLACES = {
    "creating or overwriting a run": "runs/run.py:begin",
    "pruning checkpoints": "runs/checkpoints.py:_prune",
    "writing a checkpoint": "runs/checkpoints.py:save",
    "writing metrics": "runs/metric_log.py",
    "testing and writing the result": "training/loop.py:_test",
    "validating": "training/loop.py:_checkpoint",
    "training steps": "training/loop.py:train",
    "restoring a checkpoint": "runs/checkpoints.py",
    "loading data or compiling": "jaxsocial/training/",
    "joining and publishing clips": "sources/job.py:_join",
    "making and saving clips": "sources/job.py",
}


class Moment(NamedTuple):
    operations: float  # on the job's files
    seconds: float  # after that many


NEVER = Moment(float("inf"), 0)


def commands(data: Path, quick: bool) -> dict[str, list[str]]:
    steps = 40 if quick else 600
    model = [*MODEL, "--data", str(data), f"train.checkpoint_every={steps // 5}"]
    model += ["model.lstm=false", "model.graph=false"] * quick
    return {
        "prepare": ["prepare", "synthetic", f"clips={60 if quick else 4000}", "frames=4"],
        "train": ["train", *model, f"train.steps={steps}"],
        "sweep": ["sweep", *model, f"train.steps={steps // 2}", "--grid", "seed=0,1,2"],
    }


def attempt(arguments: list[str], out: Path, moment: Moment) -> dict[str, Any]:
    """Runs the command until it ends or the moment comes. Says where it was, or what it took."""
    note = out.parent.with_name("note.json")
    note.unlink(missing_ok=True)
    process = FORK.Process(target=_command, args=(arguments, out, moment, note))
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"{' '.join(arguments)} failed:\n{note.with_name('log').read_text()}")
    return json.loads(note.read_text())


def _command(arguments: list[str], out: Path, moment: Moment, note: Path) -> None:
    times: list[float] = []  # of operations
    noting, armed = threading.Lock(), threading.Lock()

    def kill() -> None:
        noting.acquire()
        note.write_text(json.dumps({"place": _place()}))
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(event: str, details: tuple[Any, ...]) -> None:
        opens_to_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        # rmtree names what it removes relative to a descriptor.
        if (opens_to_write or changes) and str(details[0]).startswith((str(out), *"d_0123456789")):
            times.append(time.monotonic())
            if len(times) > moment.operations and armed.acquire(blocking=False):
                if not moment.seconds:
                    kill()
                timer = threading.Timer(moment.seconds, kill)
                timer.daemon = True
                timer.start()

    with note.with_name("log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["jaxsocial", *arguments, "--out", str(out)]
    sys.addaudithook(watch)
    try:
        cli.main()
    finally:
        noting.acquire()
        note.write_text(json.dumps(Moment(len(times), time.monotonic() - times[0])._asdict()))


def _place() -> str:
    frames = [f for top in sys._current_frames().values() for f, _ in traceback.walk_stack(top)]
    stacks = " ".join(f"{frame.f_code.co_filename}:{frame.f_code.co_name}" for frame in frames)
    return next((place for place, mark in PLACES.items() if mark in stacks), "opening or closing")


def progress(out: Path, job: str | None) -> dict[str, float]:
    """What must never fall: the finished clips, and the last whole checkpoint of each of the runs.

    Runs that `job` has yet to overwrite do not count.
    """
    draft = DatasetWriter(out)
    joins = draft.is_publishing() or (is_dataset(out) and not draft.parts.folder.exists())
    reached: dict[str, float] = {} if joins else {"clips": len(draft.parts.look())}
    for listing in out.rglob("kept.json"):
        run, kept = listing.parent.parent, json.loads(listing.read_text())
        if json.loads((run / "jaxsocial_run.json").read_text())["job"] != job:
            continue
        for step, checksums in kept["checksums"].items():
            for name, checksum in checksums.items():
                if zlib.crc32((listing.parent / step / name).read_bytes()) != checksum:
                    sys.exit(f"{listing.parent / step} is listed, and damaged.")
        reached[run.name] = kept.get("latest", 0) + (run / "result.json").exists()
    return reached


def outcome(out: Path) -> dict[str, str]:
    """Digests of all that a job leaves, but for times and the bookkeeping of formats."""
    if is_dataset(out):
        dataset = Dataset(out)
        records = [vars(dataset[row]) for row in range(len(dataset))]
        return {"records": _digest([dataset.fingerprint, vars(dataset.index), records])}
    parts: dict[Path, Any] = {}
    for file in out.rglob("*"):
        if file.name == "kept.json":
            kept = json.loads(file.read_text())
            trees = [orbax.load(file.parent / str(kept[which])) for which in ("latest", "best")]
            parts[file] = [trees, sorted(os.listdir(file.parent))]
        elif file.name == "result.json":
            parts[file] = json.loads(file.read_text()) | {"examples_per_second": 0}
        elif file.is_file() and not {"checkpoints", "tensorboard"} & set(file.parts):
            parts[file] = "" if file.name == "jaxsocial_run.json" else file.read_bytes()
    return {str(file.relative_to(out)): _digest(part) for file, part in parts.items()}


def _digest(tree: Any) -> str:
    leaves = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    return hashlib.sha256(b"".join(leaves)).hexdigest()


def forked(function: Callable[[Path], Any], out: Path) -> Any:
    """This process starts none of JAX's or Orbax's threads, which a fork would not carry over."""
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(function, out).result()


def torture(
    folder: Path, arguments: list[str], kills: int, chance: random.Random
) -> dict[str, Any]:
    whole, out = folder / "whole/out", folder / "job/out"
    whole.parent.mkdir(parents=True)
    os.environ.pop(JOB, None)
    unbroken = attempt(arguments, whole, NEVER)
    if kills > MAX_KILLS:  # timed again, now that its programs are in the cache
        unbroken = attempt([*arguments, "--overwrite"], whole, NEVER)
    wanted, places, equal = forked(outcome, whole), list[str](), list[bool]()
    while len(places) < kills:
        shutil.rmtree(out.parent, ignore_errors=True)
        out.parent.mkdir()
        job = os.environ[JOB] = f"job{len(equal)}"
        if overwrites := len(equal) % 2:
            shutil.copytree(whole, out)
        moments = [_moment(n, unbroken, chance) for n in range(min(MAX_KILLS, kills - len(places)))]
        places += _carry_through(arguments, out, moments, job if overwrites else None)
        got = forked(outcome, out)
        for name in sorted(dict(got.items() ^ wanted.items())):
            print(f"{arguments[0]}, {job}: {name} differs", file=sys.stderr)
        equal.append(got == wanted)
    return {"kills": kills, "jobs": len(equal), "equal": sum(equal), "places": Counter(places)}


def _moment(earlier: int, unbroken: dict[str, float], chance: random.Random) -> Moment:
    share = chance.random() / (1 + earlier / 4)  # less is left to do after each kill
    by_time = Moment(0, share * unbroken["seconds"])
    return chance.choice([by_time, Moment(int(share * unbroken["operations"]), 0)])


def _carry_through(
    arguments: list[str], out: Path, moments: list[Moment], overwriting: str | None
) -> list[str]:
    """Repeats one command until it ends. Gives the places of the kills."""
    places, reached = [], dict[str, float]()
    for moment in [*moments, NEVER]:
        ended = attempt(arguments + ["--overwrite"] * bool(overwriting), out, moment)
        before, reached = reached, progress(out, overwriting)
        for name, count in before.items():
            if reached.get(name, count if name == "clips" else 0) < count:
                sys.exit(f"{arguments[0]} lost progress: {name} was at {count}.")
        if "place" not in ended:
            break
        places.append(ended["place"])
        if not overwriting and is_dataset(out) and not DatasetWriter(out).is_publishing():
            break  # it was done, and a dataset that exists is refused
    return places


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="Tiny jobs, for the tests.")
    parser.add_argument("--out", type=Path, help="Write the counts here, as JSON.")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_disable_most_optimizations", options.quick)
    for module in IMPORTED:
        importlib.import_module(module)
    chance, found = random.Random(options.seed), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        data = folder / "small/data"
        attempt(["prepare", "synthetic", "clips=80", "frames=4"], data, NEVER)
        for n, (kind, arguments) in enumerate(commands(data, options.quick).items()):
            kills = len(range(2 - n, options.kills, 3))
            found[kind] = torture(folder / kind, arguments, kills, chance)
            print(kind, json.dumps(found[kind]), flush=True)
    if options.out:
        options.out.write_text(json.dumps(found, indent=2))
    if any(own["equal"] < own["jobs"] for own in found.values()):
        sys.exit("A killed job ended otherwise than the unbroken one.")


if __name__ == "__main__":
    main()
