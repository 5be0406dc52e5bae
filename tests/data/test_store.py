import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jaxsocial.data.records import SPLITS, LabelGroup, Scene, Schema
from jaxsocial.data.store import MANIFEST, Dataset, Entry, write_dataset
from jaxsocial.errors import UserError

GROUPS = {"mood/tone": LabelGroup(("a", "b", "c"), True), "act": LabelGroup(("x", "y"), False)}
SCHEMA = Schema(GROUPS, box_width=5, frame_width=3, feature_dtype="bfloat16", extraction={"k": 1})


def scene(seed, boxes=6, frames=4, dtype=ml_dtypes.bfloat16):
    rng = np.random.default_rng(seed)
    corner = rng.random((boxes, 2), np.float32)
    labels = {"mood/tone": rng.random(3) < 0.5, "act": np.arange(2) == seed % 2}
    return Scene(
        size=(64, 48),
        source_frames=3 * np.arange(frames, dtype=np.int32),
        frame=np.sort(rng.integers(frames, size=boxes, dtype=np.int32)),
        boxes=np.hstack([corner, corner + 1]),
        is_person=rng.random(boxes) < 0.5,
        category=rng.integers(9, size=boxes, dtype=np.int32),
        track=rng.integers(-1, 3, size=boxes, dtype=np.int32),
        score=rng.random(boxes, np.float32),
        box_features=rng.normal(size=(boxes, 5)).astype(dtype),
        frame_features=rng.normal(size=(frames, 3)).astype(dtype),
        labels=labels if seed % 3 else {"act": labels["act"]},
    )


def entries(count=9, **kwargs):
    # Clip 0 has no boxes, and the odd lengths of names and flags shift what follows them.
    return [
        Entry("é" * i + "n", SPLITS[i * i % 4 % 3], "g" * (i % 3), scene(i, i**3, i + 1, **kwargs))
        for i in range(count)
    ]


def write(path, rows, schema=SCHEMA, **kwargs):
    write_dataset(path, schema, iter(rows), total=len(rows), **kwargs)
    return Dataset(path)


def assert_same(got, want):
    for field in fields(Scene):
        a, b = getattr(got, field.name), getattr(want, field.name)
        np.testing.assert_equal(a, b)
        assert not isinstance(a, np.ndarray) or (a.dtype == b.dtype and a.flags.aligned)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_scenes_come_back_exactly_in_any_thread(tmp_path, dtype):
    rows, schema = entries(dtype=dtype), replace(SCHEMA, feature_dtype=np.dtype(dtype).name)
    dataset = pickle.loads(pickle.dumps(write(tmp_path / "d", rows, schema)))
    assert dataset.schema == schema and list(dataset.schema.labels) == list(GROUPS)
    order = np.random.default_rng(0).integers(len(rows), size=200)
    with ThreadPoolExecutor(8) as pool:
        for row, got in zip(order, pool.map(dataset.__getitem__, order), strict=True):
            assert_same(got, rows[row].scene)
    assert len(list(dataset)) == len(rows)


def test_index_and_description(tmp_path):
    rows = entries()
    dataset = write(tmp_path / "d", rows)
    for i, (name, split, group, s) in enumerate(rows):
        people = max(sum((s.frame == t) & s.is_person) for t in range(s.num_frames))
        objects = max(sum((s.frame == t) & ~s.is_person) for t in range(s.num_frames))
        want = [name, split, group, s.num_frames, len(s.frame), people, objects, 0, 0, 0]
        assert [column[i] for column in vars(dataset.index).values()] == want
    described = json.loads(json.dumps(dataset.describe()))
    assert described["splits"] == {"train": 5, "validation": 4}
    assert described["labels"] == {"mood/tone": ["a", "b", "c"], "act": ["x", "y"]}


def test_plain_tfds_reads_it(tmp_path):
    import tensorflow_datasets as tfds

    rows = entries()
    write(tmp_path / "d", rows)
    sources = tfds.builder_from_directory(tmp_path / "d").as_data_source()
    assert set(sources) == {"train", "validation"}
    for split, source in sources.items():
        for record, row in zip(source, [r for r in rows if r.split == split], strict=True):
            assert (record["name"].decode(), record["group"].decode()) == (row.name, row.group)
            for key in ("box_features", "frame_features", "boxes", "frame", "is_person", "track"):
                np.testing.assert_array_equal(record[key], getattr(row.scene, key), strict=True)
            assert record["labelled"].tolist() == [key in row.scene.labels for key in GROUPS]
            np.testing.assert_array_equal(record["labels"][3:], row.scene.labels["act"])


def test_reading_imports_neither_tfds_nor_jax(tmp_path):
    write(tmp_path / "d", entries(2))
    code = (
        "import sys; from jaxsocial.data.store import Dataset; Dataset(sys.argv[1])[0];"
        "assert not {'tensorflow_datasets', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "d"], check=True)


def test_fingerprint_follows_content_and_not_place(tmp_path):
    first, *rest = rows = entries(3)
    fingerprint = write(tmp_path / "a", rows).fingerprint
    assert write(tmp_path / "deep" / "b", rows).fingerprint == fingerprint
    assert Dataset(shutil.move(tmp_path / "a", tmp_path / "moved")).fingerprint == fingerprint
    changed = [
        first._replace(split="test"),
        first._replace(group="other"),
        first._replace(scene=replace(first.scene, frame_features=-first.scene.frame_features)),
        first._replace(scene=replace(first.scene, labels={"act": np.array([False, True])})),
    ]
    others = {write(tmp_path / str(i), [row, *rest]).fingerprint for i, row in enumerate(changed)}
    others.add(write(tmp_path / "s", rows, replace(SCHEMA, extraction={"k": 2})).fingerprint)
    assert len(others - {fingerprint}) == 5


def test_overwriting_needs_asking_and_a_complete_successor(tmp_path):
    path = tmp_path / "d"
    write(path, entries(2))
    with pytest.raises(UserError, match="--overwrite"):
        write(path, entries(3))

    def interrupted():
        yield from entries(3)
        raise KeyboardInterrupt

    for target in (path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            write_dataset(target, SCHEMA, interrupted(), total=4, overwrite=True)
    assert len(Dataset(path)) == 2
    assert len(write(path, entries(3), overwrite=True)) == 3
    assert list(tmp_path.iterdir()) == [path]


def test_overwriting_spares_other_files(tmp_path):
    write(tmp_path / "d", entries(2))
    (tmp_path / "d" / "notes.txt").write_text("mine")
    for path, message in [("d", "notes.txt"), ("d/notes.txt", "not a jax"), (".", "not a jax")]:
        with pytest.raises(UserError, match=message):
            write(tmp_path / path, entries(3), overwrite=True)
    assert (tmp_path / "d" / "notes.txt").read_text() == "mine"


def spoiled(value, shape=(6, 5)):
    features = np.ones(shape, ml_dtypes.bfloat16)
    features[-1, -1] = value
    return features


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[({"box_features": spoiled(v)}, "NaN") for v in (np.nan, -np.nan, np.inf, -np.inf)],
        ({"box_features": spoiled(0, (6, 4))}, r"shape \(6, 4\), expected \(6, 5\)"),
        ({"box_features": np.ones((6, 5))}, "float64"),
        ({"frame_features": None}, "no 'frame_features'"),
        ({"boxes": np.full((6, 4), np.nan)}, "'boxes' holds NaN"),
        ({"boxes": np.tile([5.0, 5, 2, 2], (6, 1))}, "corners"),
        ({"frame": np.arange(6)}, "ascend"),
        ({"frame": np.array([0, 2, 1, 2, 3, 3])}, "ascend"),
        ({"source_frames": np.arange(100_001)}, "100,001 frames"),
        ({"labels": {"act": np.ones(2, bool)}}, "exactly one"),
        ({"labels": {"act": np.ones(3, bool)}}, "2 values"),
        ({"labels": {"acts": np.ones(2, bool)}}, "Did you mean 'act'"),
    ],
)
def test_a_bad_scene_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(UserError, match=f"^bad.mp4: .*{message}"):
        write(tmp_path / "d", [Entry("bad.mp4", "train", "", replace(scene(1), **change))])
    assert not list(tmp_path.iterdir())


def test_the_largest_finite_features_are_kept(tmp_path):
    for i, sign in enumerate((1, -1)):
        extreme = replace(scene(1), box_features=spoiled(sign * 3.38e38))
        assert_same(write(tmp_path / str(i), [Entry("n", "test", "", extreme)])[0], extreme)


def test_what_is_no_dataset_or_a_newer_one_is_refused(tmp_path):
    for path, message in [(tmp_path, "not a jaxsocial dataset"), (tmp_path / "d", "not exist")]:
        with pytest.raises(UserError, match=message):
            Dataset(path)
    write(tmp_path / "d", entries(2))
    (tmp_path / "d" / MANIFEST).write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        Dataset(tmp_path / "d")


@pytest.mark.parametrize("pattern", ["index.npz", MANIFEST, "scenes-train*"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_file_is_reported(tmp_path, pattern, kept):
    (file,) = write(tmp_path / "d", entries(3)).path.glob(pattern)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(UserError, match="damaged"):
        Dataset(tmp_path / "d")


def test_a_flipped_bit_deep_in_a_shard_is_reported(tmp_path):
    rows = [Entry(f"c{i}", "train", "", scene(i, boxes=3000)) for i in range(3)]
    (file,) = write(tmp_path / "d", rows).path.glob("scenes-train*")
    content = bytearray(file.read_bytes())
    content[content.index(rows[2].scene.box_features.tobytes()[:32])] ^= 1
    file.write_bytes(content)
    with pytest.raises(UserError, match=r"damaged.*c2"):
        Dataset(tmp_path / "d")[2]


def test_every_file_is_verified(tmp_path):
    schema = replace(SCHEMA, tables={"label_vectors.act": np.eye(2)})
    for name, seed in (("d", 0), ("other", 3)):
        rows = [Entry(f"c{i}", SPLITS[i % 3], f"g{seed}", scene(seed + i)) for i in range(6)]
        write_dataset(tmp_path / name, schema, rows, total=6)
    files = sorted((tmp_path / "d").iterdir())
    assert len(files) == 9
    for file in files:
        content, others = file.read_bytes(), (tmp_path / "other" / file.name).read_bytes()
        edited = content.replace(b'"x"', b'"z"') if file.name == MANIFEST else content + b" "
        for changed in {edited, others} - {content}:
            file.write_bytes(changed)
            with pytest.raises(UserError, match="damaged"):
                Dataset(tmp_path / "d")
        file.unlink()
        with pytest.raises(UserError, match=r"damaged|not a jaxsocial dataset"):
            Dataset(tmp_path / "d")
        file.write_bytes(content)
    assert len(Dataset(tmp_path / "d")) == 6


def test_a_mounted_bucket_that_renames_no_folder(tmp_path, monkeypatch):
    def rename(source, target):
        if source.is_dir():
            raise OSError(errno.ENOTSUP, "Operation not supported")
        os.rename(source, target)

    monkeypatch.setattr(Path, "rename", rename)
    for count in (9, 3):
        write_dataset(tmp_path / "d", SCHEMA, entries(count), total=count, overwrite=True)
        assert len(Dataset(tmp_path / "d")) == count and os.listdir(tmp_path) == ["d"]
