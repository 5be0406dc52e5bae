"""Writes synthetic files in every format of `prepare`. A writer returns the arguments for them."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image

random = np.random.default_rng(0)
# Two frames of each clip, so that a CPU's networks leave the rest of the path in view.
FEW_FRAMES = ["frames=2", "detector_size=224", "backbone_size=224"]


def corners(count: int) -> list[list[int]]:
    """Returns random boxes, as x1, y1, x2, y2."""
    low = random.integers(0, 300, (count, 2))
    return np.hstack([low, low + random.integers(30, 150, (count, 2))]).tolist()


def write_lines(path: Path, lines: list[str]) -> str:
    """Writes a text file, and returns its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return str(path)


def write_video(path: Path, frames: int = 30) -> Path:
    """Writes a video of a random picture that moves sideways."""
    picture = random.integers(0, 255, (18, 32, 3), np.uint8).repeat(20, 0).repeat(20, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, width=640, height=360)
        for frame in range(frames):
            moved = av.VideoFrame.from_ndarray(np.roll(picture, 3 * frame, 1))
            container.mux(stream.encode(moved))
        container.mux(stream.encode())
    return path


def write_videos(folder: Path, names: list[str]) -> list[str]:
    """Writes videos that all differ, since copies of a clip would stay in one split."""
    for name in names:
        write_video(folder / name)
    return names


def videos(folder: Path, count: int) -> list[str]:
    names = write_videos(folder, [f"{n}.mp4" for n in range(count)])
    rows = [f"{name},{'ab'[n % 2]}" for n, name in enumerate(names)]
    return [write_lines(folder / "clips.csv", ["path,label", *rows]), *FEW_FRAMES]


def ut_interaction(folder: Path, count: int) -> list[str]:
    write_videos(folder, [f"{n}_{n % 10 + 1}_{n % 6}.avi" for n in range(count)])
    return [str(folder), *FEW_FRAMES]


def video_views(folder: Path, count: int) -> list[str]:
    names = write_videos(folder, [f"{n}.mp4" for n in range(count)])
    rows = [f"{name},{n % 2},2" for n, name in enumerate(names)]
    return [
        write_lines(folder / "tags.txt", rows),
        "frames=2",
        "stretches=1",
        "trajectory_frames=4",
    ]


def synthetic(folder: Path, count: int) -> list[str]:
    return [f"clips={count}"]


def features(folder: Path, count: int) -> list[str]:
    values = random.random((count, 16, 5, 32), np.float32)
    people, labels = [True, True, False, False, False], random.integers(2, size=count)
    np.savez(folder / "clips.npz", box_features=values, is_person=people, labels=labels)
    return [str(folder / "clips.npz")]


def boxes(folder: Path, count: int) -> list[str]:
    rows = [
        f"{n}.mp4,{row // 4},{row % 4},{','.join(map(str, box))},{'ab'[n % 2]},{'cd'[row % 2]}"
        for n in range(count)
        for row, box in enumerate(corners(12))
    ]
    header = "path,frame,track,x1,y1,x2,y2,label,action"
    return [write_lines(folder / "boxes.csv", [header, *rows]), "pixels=false"]


def volleyball(folder: Path, count: int) -> list[str]:
    for video in range(50):
        players = (
            " ".join(f"{x} {y} 50 120 standing" for x, y, *_ in corners(12))
            for _ in range(count // 50)
        )
        lines = [f"{100 + n}.jpg {'lr'[n % 2]}_set {row}" for n, row in enumerate(players)]
        write_lines(folder / f"{video}/annotations.txt", lines)
    return [str(folder), "pixels=false"]


def collective(folder: Path, count: int) -> list[str]:
    for sequence in range(1, 41):
        rows = [
            "\t".join(map(str, [1 + 10 * frame, *box, 2 + sequence % 5, 1, track, 1]))
            for frame in range(count // 40)
            for track, box in enumerate(corners(5))
        ]
        write_lines(folder / f"{sequence}_annotations.txt", rows)
    return [str(folder), "pixels=false"]


def pisc(folder: Path, count: int) -> list[str]:
    info = [{"id": n, "imgW": 640, "imgH": 480, "bbox": corners(3)} for n in range(count)]
    labels = {n: {"1 2": 1 + n % 6, "1 3": 1, "2 3": 6} for n in range(count)}
    files = {"annotation_image_info": info, "relationship": labels}
    for split, ids in _splits(count, ("train", "val", "test")):
        files[f"relationship_split/relation_{split}idx"] = ids
    for name, content in files.items():
        write_lines(folder / f"{name}.json", [json.dumps(content)])
    return [str(folder), "pixels=false"]


def pair_lists(folder: Path, count: int) -> list[str]:
    for split, ids in _splits(count, ("train", "valid", "test")):
        start = f"PIPA_fine_relation_{split}"
        pairs = [[[*pair, n % 16] for pair in itertools.combinations(range(3), 2)] for n in ids]
        write_lines(folder / f"{start}_images.txt", [f"{n}.jpg" for n in ids])
        write_lines(folder / f"{start}_bbox.json", [json.dumps([corners(3) for _ in ids])])
        write_lines(folder / f"{start}_relation.json", [json.dumps(pairs)])
    return [str(folder), "pixels=false"]


def films(folder: Path, count: int) -> list[str]:
    casts = random.integers(4 * count, size=(count, 8))
    rows = [f'Title {n},"{", ".join(f"Actor {a}" for a in row)}"' for n, row in enumerate(casts)]
    return [write_lines(folder / "titles.csv", ["title,cast", *rows])]


def film_samples(folder: Path, count: int) -> list[str]:
    """Writes pictures and texts for CLIP to embed, some past its length, and a catalogue."""
    rows = []
    for n in range(count):
        Image.fromarray(random.integers(0, 255, (48, 32, 3), np.uint8)).save(folder / f"{n}.png")
        text = "A fox crosses the river. " * (1 + 2 * n)
        rows.append(f"{n}.png,{text},{('drama', 'comedy')[n % 2]},Title {n % 4}")
    samples = write_lines(folder / "samples.csv", ["image,text,genre,title", *rows])
    return [samples, f"catalogue={films(folder, 4)[0]}"]


def multiview(folder: Path, count: int) -> list[str]:
    header = ["@relation made_up", *(f"@attribute f{n} numeric" for n in range(100))]
    header += [*(f"@attribute label{n} {{0,1}}" for n in range(6)), "@data"]
    values = np.hstack([random.random((count, 100)).round(5), random.random((count, 6)) < 0.3])
    labels = [f'<label name="label{n}"></label>' for n in range(6)]
    write_lines(folder / "set.xml", ["<labels>", *labels, "</labels>"])
    rows = [",".join(f"{value:g}" for value in row) for row in values]
    return [write_lines(folder / "set.arff", header + rows)]


def _splits(count: int, names: tuple[str, ...]) -> list[tuple[str, list[int]]]:
    parts = np.split(np.arange(count), [count * 8 // 10, count * 9 // 10])
    return [(name, part.tolist()) for name, part in zip(names, parts, strict=True)]


# Each format's writer, and its usual number of records.
WRITERS: dict[str, tuple[Callable[[Path, int], list[str]], int]] = {
    **{writer.__name__: (writer, 2000) for writer in (synthetic, features, boxes, volleyball)},
    **{w.__name__: (w, 2000) for w in (collective, pisc, pair_lists, films, multiview)},
    **{writer.__name__: (writer, 4) for writer in (videos, ut_interaction, video_views)},
}
