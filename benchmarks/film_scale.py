"""Times the film tagger on a synthetic catalogue of 100,000 titles and 500,000 actors.

python -m benchmarks.film_scale [--preset film_tagger/paper] [key=value ...]

Each command runs in a process of its own, so its time includes starting and compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def write_films(
    folder: Path, titles: int, actors: int, shown: int, samples: int, width: int
) -> dict:
    """Arguments of `prepare films`. All actors have a role, and a few have hundreds."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    roles = np.concatenate([np.arange(actors), (actors * random.random(actors) ** 2).astype(int)])
    title_of = np.sort(np.r_[np.arange(titles), random.integers(titles, size=len(roles) - titles)])
    casts = np.split(random.permutation(roles), title_of.searchsorted(np.arange(1, titles)))
    names = [";".join(f"Actor {n}" for n in cast.tolist()) for cast in casts]
    lines = (f"Title {n},{cast}\n" for n, cast in enumerate(names))
    (folder / "catalogue.csv").write_text("title,cast\n" + "".join(lines))

    of_sample = np.arange(samples) % shown
    seen = (";".join(names[t].split(";")[: random.integers(4)]) for t in of_sample)
    rows = (
        f"Title {t},type {t % 3},genre {t % 8},{own}\n"
        for t, own in zip(of_sample, seen, strict=True)
    )
    (folder / "samples.csv").write_text("title,type,genre,actors\n" + "".join(rows))
    files = {key: folder / f"{key}.npy" for key in ("image_embeddings", "text_embeddings")}
    for file in files.values():
        centres = random.normal(0, 0.1, (shown, width))
        np.save(file, random.normal(centres[of_sample]).astype(np.float32))
    return {"source": folder / "samples.csv", "catalogue": folder / "catalogue.csv", **files}


def timed(*arguments: object) -> dict:
    start = time.perf_counter()
    command = [sys.executable, "-m", "jaxsocial", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    print(
        f"{arguments[0]:9} {time.perf_counter() - start:6.1f} s, "
        f"{used.ru_utime + used.ru_stime:6.1f} s of CPU, at most {used.ru_maxrss / 2**20:.2f} GiB",
        flush=True,
    )
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--preset", default="film_tagger/default")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as work:
        data, run = Path(work, "data"), Path(work, "run")
        files = write_films(Path(work), 100_000, 500_000, shown=240, samples=2400, width=1024)
        source = files.pop("source")
        print(
            timed(
                "prepare", "films", source, "--out", data, *(f"{k}={v}" for k, v in files.items())
            )["tables"]
        )
        timed("train", args.preset, "--data", data, "--out", run, "train.steps=40", *args.settings)
        print({k: v for k, v in timed("evaluate", run)["metrics"].items() if "title" in k})


if __name__ == "__main__":
    main()
